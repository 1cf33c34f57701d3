#!/usr/bin/env bash
# Trains on every visible GPU, or on RANK_SIZE of them. `txl launch --help` lists the launcher's flags.
#
#   bash scripts/run_distribute_gpu.sh PRESET [flags]
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/python.sh"

exec_txl launch --device_target GPU train "$@"
