"""What all corpora have in common once found: files that identify them, and a way to write out their splits."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from txl.data.files.content import BLOCK
from txl.data.report import Report


@dataclass(frozen=True)
class Source:
    path: Path | None  # where the user keeps it
    files: list[Path]  # all that `write` reads
    write: Callable[[Path], Report]  # leaves each split's plain text in a folder, in a file of the split's name
    roles: object = None  # how the files are used, where their names alone do not say
    known: Report | None = None  # what the folder's listing shows, which may change while the text does not


def blocks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(BLOCK), b"")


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
