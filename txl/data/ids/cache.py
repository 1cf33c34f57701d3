"""Prepared corpora, keyed by the content of their files and the settings that shape their ids."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from txl.config.cache import cache_folder
from txl.data.files.content import BLOCK
from txl.errors import InputError

VERSION = 1  # raise it whenever the same files and settings would give other ids or another layout
SIZES_FILE = "sizes.json"
# An edit this soon after the last may leave a file's times unchanged, so they are not yet trusted.
TRUST_TIMES_AFTER = 2.0


def prepared(files: Sequence[Path], settings: object, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills, built now unless a whole one exists. Many processes may ask at once."""
    stamps = _stamps(files)
    key = _digest([VERSION, _content_digest(files, stamps), settings])[:32]
    folder = _root() / key
    if _is_whole(folder):
        return folder
    with locked(key):
        if _is_whole(folder):
            return folder
        for leftover in _root().glob(f"{key}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        draft = Path(tempfile.mkdtemp(prefix=f"{key}.draft-", dir=_root()))
        try:
            build(draft)
            if _stamps(files) != stamps:
                raise InputError("The corpus's files changed while they were read. Run again once they are complete.")
            _seal(draft)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


@contextlib.contextmanager
def locked(name: str) -> Iterator[None]:
    """Wait for other processes that hold this name. The lock ends with its process, however that ends."""
    with _subfolder("locks").joinpath(name).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _root() -> Path:
    return cache_folder("corpora")


def _subfolder(name: str) -> Path:
    (_root() / name).mkdir(parents=True, exist_ok=True)
    return _root() / name


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _stamps(files: Sequence[Path]) -> list[tuple[str, int, int, int, int]]:
    stats = ((str(file), file.stat()) for file in files)
    return [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def _content_digest(files: Sequence[Path], stamps: list[tuple[str, int, int, int, int]]) -> str:
    """Hash the files' names and content, unless a note says what files with these very stamps hashed to."""
    note = _root() / "digests" / _digest(stamps)
    if note.is_file() and len(noted := note.read_text()) == 64:
        return noted
    trusted = all(time.time() - changed / 1e9 > TRUST_TIMES_AFTER for *_, changed in stamps)
    top = os.path.commonpath([file.parent for file in files])
    digest = hashlib.sha256()
    for path, (_, _, size, _, _) in zip(files, stamps, strict=True):
        digest.update(json.dumps([str(path.relative_to(top)), size]).encode())
        with path.open("rb") as file:
            while block := file.read(BLOCK):
                digest.update(block)
    if trusted:
        with contextlib.suppress(OSError):  # a read-only cache is only slower
            _subfolder("digests").joinpath(note.name).write_text(digest.hexdigest())
    return digest.hexdigest()


def _seal(folder: Path) -> None:
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    (folder / SIZES_FILE).write_text(json.dumps(sizes))
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    folder.chmod(_root().stat().st_mode)  # a draft is private, but a cache may be shared


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / SIZES_FILE).read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False
