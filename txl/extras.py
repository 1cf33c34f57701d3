"""Optional dependencies, imported on use."""

import importlib
import shlex
import sys
from pathlib import Path
from types import ModuleType

from txl.errors import InputError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module}, which could not be imported ({error}). Run: {_install_command(extra)}"
        ) from error


def _install_command(extra: str) -> str:
    """It names txl, so that pip keeps txl's bound on NumPy, and this Python, where txl is or will be installed."""
    checkout = Path(__file__).resolve().parent.parent
    package = checkout if (checkout / "configs").is_dir() and (checkout / "pyproject.toml").is_file() else None
    target = ["--editable", f"{package}[{extra}]"] if package else [f"txl[{extra}]"]
    return shlex.join([sys.executable, "-m", "pip", "install", *target])
