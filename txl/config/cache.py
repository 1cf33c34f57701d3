"""Where things that can be made again are kept."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cached thing, under TXL_CACHE or the user's cache folder. It may not exist yet."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TXL_CACHE") or user_cache / "txl").expanduser() / kind
