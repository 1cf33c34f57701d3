#!/usr/bin/env bash
# Trains on two CPU processes, or on RANK_SIZE of them. `txl launch --help` lists the launcher's flags.
#
#   bash scripts/run_distribute_cpu.sh PRESET [flags]
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/python.sh"

exec_txl launch --device_target CPU train "$@"
