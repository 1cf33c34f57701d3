#!/usr/bin/env bash
# ModelZoo's form of run_distribute_gpu.sh. As there, batch_size is each card's.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/python.sh"

usage="Usage: bash run_distribute_train_gpu.sh DEVICE_NUM VISIBLE_DEVICES DATA_DIR DATA_NAME TRAIN_URL CONFIG_PATH [flags]"
(($# >= 6)) && [[ " ${*:1:6}" != *" --"* ]] || fail "$usage"
exec_txl launch --device_target GPU --ranks "$1" --cards "$2" --batch_per_rank train \
    --datadir "$3" --dataset "$4" --train_url "$5" --config "$6" "${@:7}"
