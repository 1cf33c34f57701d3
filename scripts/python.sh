# Sourced by the other scripts. Sets ROOT (the checkout) and PYTHON: the active Python if it has MindSpore, else
# .venv's. TXL_PYTHON names another interpreter as the active one.
# shellcheck shell=bash

ROOT=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
VENV=$ROOT/.venv
ACTIVE_PYTHON=${TXL_PYTHON:-$(command -v python || true)}
if [ -z "${TXL_PYTHON:-}" ] && ! "$ACTIVE_PYTHON" -c 'import importlib.util' 2>/dev/null; then
    ACTIVE_PYTHON=$(command -v python3 || true)  # `python` is missing, or is Python 2
fi

fail() {
    echo "error: $*" >&2
    exit 2
}

has_mindspore() {
    # A folder that merely has the name, such as a source checkout, has no origin.
    "$1" -c 'import importlib.util as u, sys; s = u.find_spec("mindspore"); sys.exit(not (s and s.origin))' 2>/dev/null
}

require_supported() {
    "$1" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' 2>/dev/null ||
        fail "txl needs Python 3.10, 3.11 or 3.12, and the active one is $("$1" -V 2>&1 | grep ^Python || echo missing)." \
            "Activate one of those, or name it: TXL_PYTHON=python3.11 bash scripts/setup.sh"
}

# Becomes the `txl` command of this checkout, whether or not it is installed.
exec_txl() {
    [ -x "$(command -v "$PYTHON")" ] || fail "No Python here has MindSpore. Run: bash $ROOT/scripts/setup.sh"
    require_supported "$PYTHON"
    PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH} exec "$PYTHON" -m txl "$@"
}

if has_mindspore "$ACTIVE_PYTHON"; then PYTHON=$ACTIVE_PYTHON; else PYTHON=$VENV/bin/python; fi
