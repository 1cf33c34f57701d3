#!/usr/bin/env bash
# ModelZoo's form of run_distribute_ascend.sh. As there, batch_size is each card's.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/python.sh"

usage="Usage: bash run_distribute_train_ascend.sh DEVICE_NUM RANK_TABLE_FILE DATA_DIR DATA_NAME TRAIN_URL CONFIG_PATH [flags]"
(($# >= 6)) && [[ " ${*:1:6}" != *" --"* ]] || fail "$usage"
exec_txl launch --device_target Ascend --ranks "$1" --rank_table "$2" --batch_per_rank train \
    --datadir "$3" --dataset "$4" --train_url "$5" --config "$6" "${@:7}"
