"""Files that a command is to write, checked before the slow work."""

import os
from pathlib import Path

from txl.errors import InputError


def new_file(name: str | Path) -> Path:
    if "://" in str(name):
        raise InputError("This file is written to a local path, not to a URL. Copy it there afterwards.")
    path = Path(name).expanduser()
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and is never overwritten. Delete it, or choose another name.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"Cannot write {path}: {path.parent} is not a folder that you can write to.")
    return path
