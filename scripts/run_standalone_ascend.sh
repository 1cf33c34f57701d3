#!/usr/bin/env bash
# Trains on one Ascend card: --device_id, else DEVICE_ID, else card 0.
#
#   bash scripts/run_standalone_ascend.sh PRESET [flags]
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/python.sh"

exec_txl launch --device_target Ascend --ranks 1 --nnodes 1 train "$@"
