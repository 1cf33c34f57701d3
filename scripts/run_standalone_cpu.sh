#!/usr/bin/env bash
# Trains on one CPU process.
#
#   bash scripts/run_standalone_cpu.sh PRESET [flags]
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/python.sh"

exec_txl launch --device_target CPU --ranks 1 --nnodes 1 train "$@"
