#!/usr/bin/env bash
# ModelZoo's form of run_eval.sh. As there, it scores the validation and test splits.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/python.sh"

usage="Usage: bash run_eval_gpu.sh DATA_DIR DATA_NAME CKPT_PATH CONFIG_PATH [DEVICE_ID] [flags]"
(($# >= 4)) && [[ " ${*:1:4}" != *" --"* ]] || fail "$usage"
if [[ ${5:--} != -* ]]; then set -- "${@:1:4}" --device_id "${@:5}"; fi
exec_txl launch --device_target GPU --ranks 1 --nnodes 1 eval --split all \
    --datadir "$1" --dataset "$2" --ckpt_path "$3" --config "$4" "${@:5}"
