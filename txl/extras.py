"""Optional dependencies, imported on use."""

import importlib
from types import ModuleType

from txl.errors import InputError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module}, which could not be imported ({error}). "
            f"In txl's checkout, run: pip install '.[{extra}]'"
        ) from error
