"""The bytes of a corpus's files: gzip, archives, and files that are not what their names say."""

import gzip
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from txl.errors import InputError

BLOCK = 1 << 20
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# Text packs about fourfold. A file may unpack to MAX_RATIO times its size, or to SIZE_ALLOWANCE if that is more.
MAX_RATIO, SIZE_ALLOWANCE = 100, 256 << 20
MAX_MEMBERS, MAX_DEPTH = 100_000, 16

_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError)
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head>|error>)", re.IGNORECASE)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an office document",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ\0": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\x1f\x8b\x08": "compressed twice",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF file",
}


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def refuse_stand_in(path: Path, head: bytes) -> None:
    """Name what a failed clone or download left in place of the file."""
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    if _WEB_PAGE.match(head) and not {".html", ".htm"} & set(path.suffixes):
        raise InputError(
            f"{path} is an HTML page, probably a server's error page, not the data. Delete it and fetch it again. "
            "(To train on web pages, name them *.html.)"
        )


def read_bytes(path: Path) -> Iterator[bytes]:
    """The content of a plain or gzip file, in blocks."""
    packed = head_of(path).startswith(b"\x1f\x8b")
    total = 0
    try:
        with gzip.open(path) if packed else path.open("rb") as file:
            while block := file.read(BLOCK):
                if not total:
                    refuse_stand_in(path, block)
                    _refuse_other_formats(path, block)
                total += len(block)
                _check_size(path, total)
                yield block
    except _DAMAGE as error:
        raise _damaged(path, error) from error


def unpack(archive: Path, folder: Path) -> Path:
    """Write an archive's regular files, and nothing else, under `folder`."""
    head = head_of(archive)
    refuse_stand_in(archive, head)
    folder.mkdir()
    try:
        for name, content in _zip_members(archive) if head.startswith(b"PK") else _tar_members(archive):
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            with content, target.open("wb") as file:
                shutil.copyfileobj(content, file, BLOCK)
    except (*_DAMAGE, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        raise _damaged(archive, error) from error
    return folder


def _zip_members(archive: Path) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    with zipfile.ZipFile(archive) as opened:
        members = [member for member in opened.infolist() if not member.is_dir()]
        _check_size(archive, sum(member.file_size for member in members), len(members))
        for member in members:
            try:
                yield _safe_name(archive, member.filename), opened.open(member)
            except RuntimeError as error:  # a password, or a method that Python lacks
                raise InputError(f"{archive} cannot be opened ({error}). Unpack it and pass the folder.") from error


def _tar_members(archive: Path) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    with tarfile.open(archive) as opened:
        total = 0
        for count, member in enumerate(opened, 1):
            total += member.size
            _check_size(archive, total, count)
            name = _safe_name(archive, member.name)
            if member.isreg() and (content := opened.extractfile(member)):
                yield name, content
        # tarfile takes a cut between two members for the end, and gzip checks its sum only at the very end.
        assert opened.fileobj is not None
        if not opened.fileobj.read(BLOCK):
            raise EOFError("its end marker is missing")


def _safe_name(archive: Path, name: str) -> PurePosixPath:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise InputError(f"{archive} holds {name!r}, a path that leads outside its folder. Use another copy.")
    if len(path.parts) > MAX_DEPTH:
        raise InputError(f"{archive} nests folders beyond the limit of {MAX_DEPTH}. Unpack it and pass the folder.")
    return path


def _check_size(path: Path, unpacked: int, members: int = 1) -> None:
    if unpacked > max(SIZE_ALLOWANCE, MAX_RATIO * path.stat().st_size):
        limit = f"{MAX_RATIO} times its size"
    elif members > MAX_MEMBERS:
        limit = f"{MAX_MEMBERS:,} files"
    else:
        return
    raise InputError(f"{path} unpacks to more than the limit of {limit}. If you trust it, unpack it yourself.")


def _refuse_other_formats(path: Path, head: bytes) -> None:
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise InputError(f"{path} is {what}, not text. Unpack or export it as plain text, gzip or JSON Lines.")
    if head[257:263] in (b"ustar\0", b"ustar "):
        raise InputError(f"{path} is a tar archive, not text. Unpack it and pass the folder.")


def _damaged(path: Path, error: Exception) -> InputError:
    cause = str(error).partition("\n")[0].rstrip(":")
    return InputError(f"{path} is a truncated or damaged archive ({cause}). Delete it and fetch it again.")
