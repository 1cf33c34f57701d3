#!/usr/bin/env bash
# Makes .venv, with txl installed editable. Does nothing when that is up to date.
#
#   bash scripts/setup.sh [EXTRA ...]      the extras are in pyproject.toml: gpu, torch, remote, plot, dev and others
#
# If the active Python has MindSpore, .venv borrows all of its packages and adds only what is missing.
# A visible GPU that has no CUDA 11 gets the extra gpu. CUDA_VISIBLE_DEVICES= hides it.
set -euo pipefail
source "$(dirname -- "${BASH_SOURCE[0]}")/python.sh"

venv_python=$VENV/bin/python
lender_file=$VENV/txl-lender        # the Python whose packages .venv borrows; empty if none
installed_file=$VENV/txl-installed  # a line for each extra that is up to date
extras=(test "$@")

known=$(sed -n '/^\[project.optional-dependencies\]/,/^$/s/ = \[.*//p' "$ROOT/pyproject.toml")
for extra in "$@"; do
    grep -qxF -- "$extra" <<< "$known" || fail "There is no extra named '$extra'. Choose from: ${known//$'\n'/ }."
done

sees_gpu() {
    [ "$(uname -m)" = x86_64 ] && [ -n "${CUDA_VISIBLE_DEVICES-all}" ] && [ "${CUDA_VISIBLE_DEVICES-}" != -1 ] &&
        [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]
}

has_cuda_11() {
    [[ $("${CUDA_HOME:-/nowhere}/bin/nvcc" --version 2>/dev/null) == *"release 11."[1-9]* ]] &&
        "$ACTIVE_PYTHON" -c 'from ctypes import CDLL; CDLL("libcudart.so.11.0"); CDLL("libcudnn.so.8")' 2>/dev/null
}

if [[ " $* " != *" gpu "* ]] && sees_gpu && ! has_cuda_11; then
    extras+=(gpu)
    gpu_notice="A GPU is visible, so this adds CUDA 11's libraries, 3 GB. To do without, set CUDA_VISIBLE_DEVICES=''."
fi

make_venv() {
    local lender=$1
    require_supported "$ACTIVE_PYTHON"
    if [ -e "$VENV" ] && [ ! -e "$lender_file" ]; then
        echo "Moving .venv, which this script did not make, to .venv-old-$$."
        mv "$VENV" "$VENV-old-$$"
    fi
    echo "Making .venv with $("$ACTIVE_PYTHON" -V)${lender:+, on the MindSpore in $lender}."
    if ! "$ACTIVE_PYTHON" -m venv --clear "$VENV"; then
        rm -rf "$VENV"
        fail "Python could not make .venv. On Debian or Ubuntu, install python3-venv."
    fi
    if [ -n "$lender" ]; then
        # --system-site-packages would skip a lender that is itself a virtual environment.
        "$ACTIVE_PYTHON" -c '
import site
for folder in [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages():
    print("import site; site.addsitedir(%a)" % folder)
' > "$("$venv_python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/lender.pth"
    fi
    echo "$lender" > "$lender_file"
}

pip_install() {
    "$venv_python" -m pip install --quiet --disable-pip-version-check "$@" || {
        echo "error: pip failed; its message is above. Mend that, and run this again." >&2
        echo "With MindSpore already installed, 'python train.py' needs no set-up and no network." >&2
        exit 1
    }
}

# txl's requirements but for MindSpore itself, which pip must not be given the chance to replace.
other_requirements() {
    "$venv_python" -I - "$@" <<'PYTHON'
import re, sys
from importlib.metadata import requires

for line in requires("txl"):
    extra = re.search(r"""extra == ['"](.+?)['"]""", line)
    if not line.startswith("mindspore") and (not extra or extra[1] in sys.argv[1:]):
        print(line.replace(extra[0], "python_version >= '3'") if extra else line)
PYTHON
}

has_foreign_mindspore() {
    has_mindspore "$venv_python" || return 1
    [ -z "$(cat "$lender_file" 2>/dev/null)" ] || return 0
    local version
    version=$("$venv_python" -c 'import importlib.metadata as m; print(m.version("mindspore"))' 2>/dev/null)
    ! grep -qxF "mindspore==$version" "$ROOT/constraints.txt"
}

lender=
if has_mindspore "$ACTIVE_PYTHON"; then
    prefix=$("$ACTIVE_PYTHON" -c 'import os, sys; print(os.path.realpath(sys.prefix))')
    [ "$prefix" -ef "$VENV" ] || lender=$prefix
fi
if [ -n "$lender" ] && [ "$lender" != "$(cat "$lender_file" 2>/dev/null)" ]; then
    make_venv "$lender"
elif ! "$venv_python" -c '' 2>/dev/null; then
    make_venv "$lender"
fi

state=$( (echo "$ROOT" && cat "$ROOT/pyproject.toml" "$ROOT/constraints.txt") | cksum)
wanted=$(printf "$state %s\n" "${extras[@]}")
if [ -e "$installed_file" ] && ! grep -qvxFf "$installed_file" <<< "$wanted" && has_mindspore "$venv_python"; then
    exit 0
fi

require_supported "$venv_python"
cd "$ROOT"
[ -z "${gpu_notice:-}" ] || echo "$gpu_notice"
if has_foreign_mindspore; then
    echo "Installing txl beside the MindSpore that is already there."
    pip_install --no-deps --editable .
    other_requirements "${extras[@]}" > "$VENV/txl-requirements"
    pip_install --requirement "$VENV/txl-requirements"
else
    echo "Installing txl and MindSpore into .venv. The first time, this takes about 3 GB and a few minutes."
    pip_install --constraint constraints.txt --editable ".[$(IFS=, && echo "${extras[*]}")]"
fi
echo "$wanted" >> "$installed_file"
echo "Ready. To use the txl command and the extras, run: source .venv/bin/activate"
