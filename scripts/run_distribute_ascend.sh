#!/usr/bin/env bash
# Trains on every visible Ascend card, or on RANK_SIZE of them. `txl launch --help` lists the launcher's flags.
#
#   bash scripts/run_distribute_ascend.sh PRESET [flags]
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/python.sh"

exec_txl launch --device_target Ascend train "$@"
