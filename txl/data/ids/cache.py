"""Prepared corpora, keyed by the content of their files and the settings that shape their ids."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from txl.config.cache import cache_folder
from txl.data.text.source import blocks_of
from txl.disk import building, erase, locked
from txl.errors import InputError

VERSION = 1  # raise it whenever the same text and settings would give other ids or another layout
SIZES_FILE = "sizes.json"
# Seconds. An edit this soon after the last may leave a file's times unchanged.
TRUST_TIMES_AFTER = 2.0

Stamps = list[tuple[str, int, int, int, int]]


class Digest(NamedTuple):
    """Of some files' names and content, as they were when they had these stamps."""

    value: str
    stamps: Stamps


def prepared(files: Sequence[Path], digest: Digest, settings: object, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills, built now unless a whole one exists. Many processes may ask at once."""
    key = _hash([VERSION, digest.value, settings])[:32]
    folder = _root() / key
    if _is_whole(folder):
        return folder
    with locked(_subfolder(f"locks/corpus-{key}")):
        if _is_whole(folder):
            return folder
        for leftover in list(_root().glob(f"*{key}*")):  # of a process that was killed
            erase(leftover)
        with building(folder) as draft:
            draft.mkdir()
            build(draft)
            if _stamps(files) != digest.stamps:
                raise InputError("The corpus's files changed while they were read. Run again once they are complete.")
            (draft / SIZES_FILE).write_text(json.dumps({path.name: path.stat().st_size for path in draft.iterdir()}))
            draft.chmod(_root().stat().st_mode)  # a cache may be shared
    return folder


def content_digest(files: Sequence[Path]) -> Digest:
    """Hash the files, unless a note says what files with these very stamps hashed to."""
    stamps = _stamps(files)
    note = _root() / "digests" / _hash(stamps)
    if note.is_file() and len(noted := note.read_text()) == 64:
        return Digest(noted, stamps)
    trusted = all(time.time() - changed / 1e9 > TRUST_TIMES_AFTER for *_, changed in stamps)
    top = os.path.commonpath([file.parent for file in files])
    digest = hashlib.sha256()
    for path, (_, _, size, _, _) in zip(files, stamps, strict=True):
        digest.update(json.dumps([str(path.relative_to(top)), size]).encode())
        for block in blocks_of(path):
            digest.update(block)
    if trusted:
        with contextlib.suppress(OSError):  # a read-only cache is only slower
            _subfolder("digests").joinpath(note.name).write_text(digest.hexdigest())
    return Digest(digest.hexdigest(), stamps)


def _root() -> Path:
    return cache_folder("corpora")


def _subfolder(name: str) -> Path:
    (_root() / name).mkdir(parents=True, exist_ok=True)
    return _root() / name


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _stamps(files: Sequence[Path]) -> Stamps:
    stats = ((str(file), file.stat()) for file in files)
    return [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / SIZES_FILE).read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False
