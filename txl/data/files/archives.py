"""Unpacking zip and tar archives, within limits."""

import shutil
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from txl.data.files.content import (
    BLOCK,
    COMPRESSED_SUFFIXES,
    check_size,
    damaged,
    naming_damage,
    open_bytes,
    refuse_stand_in,
    stored_head,
)
from txl.errors import InputError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", *(f".tar{suffix}" for suffix in COMPRESSED_SUFFIXES))
MAX_MEMBERS, MAX_DEPTH = 100_000, 16

Member = tuple[PurePosixPath, IO[bytes] | None]  # a link or a device has no content


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def unpack(archive: Path, folder: Path) -> list[str]:
    """Write an archive's regular files under `folder`, and return the names of its links and devices."""
    head, others = stored_head(archive), []
    refuse_stand_in(archive, head)
    folder.mkdir()
    try:
        with naming_damage(archive):
            for name, content in _zip_members(archive) if head.startswith(b"PK") else _tar_members(archive):
                if content is None:
                    others.append(str(name))
                    continue
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with content, (folder / name).open("wb") as file:
                    shutil.copyfileobj(content, file, BLOCK)
    except (FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        raise damaged(archive, error) from error
    return others


def _zip_members(archive: Path) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as opened:
        members = [member for member in opened.infolist() if not member.is_dir()]
        _check_limits(archive, sum(member.file_size for member in members), len(members))
        for member in members:
            is_link = stat.S_ISLNK(member.external_attr >> 16)
            try:
                yield _safe_name(archive, member.filename), None if is_link else opened.open(member)
            except RuntimeError as error:  # a password, or a method that Python lacks
                raise InputError(f"{archive} cannot be opened ({error}). Unpack it and pass the folder.") from error


def _tar_members(archive: Path) -> Iterator[Member]:
    with open_bytes(archive) as file, tarfile.open(fileobj=file, mode="r|", bufsize=1 << 16) as opened:
        total = 0
        for count, member in enumerate(opened, 1):
            total += member.size
            _check_limits(archive, total, count)
            name = _safe_name(archive, member.name)
            if not member.isdir():
                yield name, opened.extractfile(member) if member.isreg() else None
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


def _check_limits(archive: Path, unpacked: int, members: int) -> None:
    check_size(archive, unpacked)
    if members > MAX_MEMBERS:
        raise InputError(
            f"{archive} unpacks to more than the limit of {MAX_MEMBERS:,} files. If you trust it, unpack it yourself."
        )
