#!/usr/bin/env bash
# Sets up if needed, and runs the tests. Arguments go to pytest: `-m slow` selects the slow tests.
# Tests of an optional extra skip until `bash scripts/setup.sh EXTRA` has installed it.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/python.sh"

export CUDA_VISIBLE_DEVICES=  # the tests need no card, and `txl doctor` is what tests one
bash "$ROOT/scripts/setup.sh"
cd "$ROOT"
exec "$VENV/bin/python" -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal "$@"
