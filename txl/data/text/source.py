"""What all corpora have in common once found: files that identify them, and a way to write out their splits."""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

SPLITS = ("train", "valid", "test")


@dataclass(frozen=True)
class Source:
    path: Path | None  # where the user keeps it
    files: list[Path]  # all that `write` reads
    write: Callable[[Path], None]  # leaves each split's plain text in a folder, in a file of the split's name
    roles: object = None  # how the files are used, where their names alone do not say


def write_blocks(path: Path, blocks: Iterable[bytes]) -> int:
    with path.open("wb") as file:
        file.writelines(blocks)
        return file.tell()


def move_tail(path: Path, start: int, target: Path) -> None:
    """Cut a file in two, moving everything from `start` on to `target`."""
    with path.open("r+b") as file, target.open("wb") as tail:
        file.seek(start)
        shutil.copyfileobj(file, tail)
        file.truncate(start)
