"""The bytes of a file, through one opener for every compression."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from txl.errors import InputError
from txl.extras import require

BLOCK, HEAD = 1 << 20, 4096
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
# Text packs about fourfold. A file may unpack to MAX_RATIO times its size, or to SIZE_ALLOWANCE if that is more.
MAX_RATIO, SIZE_ALLOWANCE = 100, 256 << 20

_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head>|error>)", re.IGNORECASE)


class _Zstd(io.RawIOBase):
    """The library's own reader takes a file that was cut short for a whole one."""

    def __init__(self, path: Path) -> None:
        self._library = require("zstandard", "zstd")
        self._decompressor = self._library.ZstdDecompressor(max_window_size=1 << 31)  # as `zstd --long=31` needs
        self._frame = self._decompressor.decompressobj()
        self._file, self._ready = path.open("rb"), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            # Little goes in at a time, as each byte may come out as 32 kB.
            if not (packed := (self._frame.eof and self._frame.unused_data) or self._file.read(HEAD)):
                if self._frame.eof:
                    return 0
                raise EOFError("it ends within a frame")
            if self._frame.eof:
                self._frame = self._decompressor.decompressobj()
            try:
                self._ready = memoryview(self._frame.decompress(packed))
            except self._library.ZstdError as error:
                raise EOFError(error) from error
        size = min(len(buffer), len(self._ready))
        buffer[:size], self._ready = self._ready[:size], self._ready[size:]
        return size

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()


_OPENERS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda path: io.BufferedReader(_Zstd(path)),
}


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """A plain, gzip, bzip2, xz or zstd file, told apart by its first bytes."""
    opener = _opener(stored_head(path))
    with naming_damage(path), opener(path) if opener else path.open("rb") as file:
        yield file


def _opener(head: bytes) -> Callable[[Path], Any] | None:
    return next((opener for magic, opener in _OPENERS.items() if re.match(magic, head)), None)


def is_compressed(head: bytes) -> bool:
    return _opener(head) is not None


def read_bytes(path: Path) -> Iterator[bytes]:
    """A file's content, in blocks."""
    total = 0
    with open_bytes(path) as file:
        while block := file.read(BLOCK):
            if not total:
                refuse_stand_in(path, block)
            total += len(block)
            check_size(path, total)
            yield block


def head_of(path: Path) -> bytes:
    """How a file's content begins."""
    with open_bytes(path) as file:
        return file.read(HEAD)


def stored_head(path: Path) -> bytes:
    """How a file begins on the disk, compressed or not."""
    with path.open("rb") as file:
        return file.read(HEAD)


def refuse_stand_in(path: Path, head: bytes) -> None:
    """Name what a failed clone or download left in place of the file."""
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    if _WEB_PAGE.match(head) and not {".html", ".htm"} & set(path.suffixes):
        raise InputError(
            f"{path} is an HTML page, probably a server's error page, not the data. Delete it and fetch it again. "
            "(To train on web pages, name them *.html.)"
        )


def check_size(path: Path, unpacked: int) -> None:
    if unpacked > SIZE_ALLOWANCE and unpacked > MAX_RATIO * path.stat().st_size:
        raise InputError(
            f"{path} unpacks to more than the limit of {MAX_RATIO} times its size. If you trust it, unpack it yourself."
        )


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno:  # the system's fault; a library's complaint has no number
            raise
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> InputError:
    cause = str(error).partition("\n")[0].rstrip(":.")
    return InputError(f"{path} is truncated or damaged ({cause}). Delete it and fetch it again.")
