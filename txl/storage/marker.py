"""run.json, which says that a folder is a run, and of which format."""

import json
import uuid
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from txl.disk import refuse_newer
from txl.errors import InputError
from txl.storage.checkpoint import MANIFEST
from txl.storage.shelf import CHECKPOINTS

FORMAT_VERSION = 1
MARKER = "run.json"
PROVENANCE = "provenance"  # a folder of small files, which each start adds to before the run begins
# What launchers, schedulers and shells put in a job's folder before the job starts. A run never touches these.
_BYSTANDERS = (".*", "logs", "lost+found", "*.log", "*.out", "*.err")


def new_marker() -> bytes:
    return json.dumps({"format": "txl-run", "format_version": FORMAT_VERSION, "id": uuid.uuid4().hex}).encode() + b"\n"


def run_id(content: bytes | None, where: object) -> str | None:
    """The id in a marker, or None if `content` is not one."""
    try:
        marker = json.loads(content or b"")
        if marker["format"] != "txl-run":
            return None
        version = int(marker["format_version"])
    except (ValueError, KeyError, TypeError):
        return None
    refuse_newer(f"The run {where}", version, FORMAT_VERSION)
    return str(marker["id"]) if str(marker.get("id", "")).isalnum() else None


def local_run_id(folder: Path) -> str | None:
    path = folder / MARKER
    return run_id(path.read_bytes(), folder) if path.is_file() else None


def is_run(folder: Path) -> bool:
    """A run whose marker was lost in copying is still a run."""
    return local_run_id(folder) is not None or any(folder.glob(f"{CHECKPOINTS}/step-*/{MANIFEST}"))


def refuse_strangers(names: Iterable[str], where: object) -> None:
    """Refuse to start a run among somebody's files."""
    harmless = (*_BYSTANDERS, PROVENANCE)
    strangers = sorted(name for name in names if not any(fnmatch(name, pattern) for pattern in harmless))
    if MANIFEST in strangers:
        raise InputError(f"{where} is a checkpoint, not a run. Give it as --restart_dir or --pretrained instead.")
    if strangers:
        raise InputError(
            f"{where} is not a txl run, and holds other files ({', '.join(strangers[:3])}). "
            "Choose a new or empty folder with --train_url."
        )
