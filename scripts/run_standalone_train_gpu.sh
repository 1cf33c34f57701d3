#!/usr/bin/env bash
# ModelZoo's form of run_standalone_gpu.sh.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/python.sh"

usage="Usage: bash run_standalone_train_gpu.sh DEVICE_ID DATA_DIR DATA_NAME TRAIN_URL CONFIG_PATH [flags]"
(($# >= 5)) && [[ " ${*:1:5}" != *" --"* ]] || fail "$usage"
exec_txl launch --device_target GPU --ranks 1 --nnodes 1 train \
    --device_id "$1" --datadir "$2" --dataset "$3" --train_url "$4" --config "$5" "${@:6}"
