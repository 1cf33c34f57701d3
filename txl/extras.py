"""Optional dependencies, imported on use."""

import importlib
import shlex
import sys
from pathlib import Path
from types import ModuleType

from txl.errors import InputError

CHECKOUT = Path(__file__).resolve().parent.parent  # or site-packages, once installed


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module}, which could not be imported ({error}). Run: {install_command(extra)}"
        ) from error


def install_command(extra: str) -> str:
    """In a checkout that is the set-up script, because pip could replace a vendor's MindSpore."""
    setup, venv = CHECKOUT / "scripts/setup.sh", CHECKOUT / ".venv"
    if not (setup.is_file() and (CHECKOUT / "configs").is_dir()):
        return shlex.join([sys.executable, "-m", "pip", "install", f"txl[{extra}]"])  # named, so txl's bounds hold
    command = shlex.join(["bash", str(setup), extra])
    if Path(sys.prefix).resolve() != venv.resolve():
        command += " && " + shlex.join(["source", str(venv / "bin/activate")])
    return command
