#!/usr/bin/env bash
# Scores a run or checkpoint in one process, or in RANK_SIZE of them.
#
#   bash scripts/run_eval.sh RUN_OR_CHECKPOINT [flags]
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/python.sh"

exec_txl launch --ranks "${RANK_SIZE:-1}" eval "$@"
