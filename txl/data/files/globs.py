"""The globs of --train_files, --valid_files and --test_files: matching them, and proposing them."""

import re
import shlex
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import PurePosixPath

from txl.data.files.names import SPLITS

MOST_LISTED = 20


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    """`*` stays within a name and `**` crosses folders. A pattern that fits a folder takes all that it holds."""
    if pattern in names:  # a name may have brackets of its own
        return [pattern]
    parts = PurePosixPath(re.sub(r"\*\*(?=[^/*])", "**/*", pattern)).parts
    return [name for name in names if _fits(parts, name.split("/"))]


def _fits(pattern: Sequence[str], name: Sequence[str]) -> bool:
    if not pattern or not name:
        return not pattern
    if pattern[0] == "**":
        return any(_fits(pattern[1:], name[depth:]) for depth in range(len(name)))
    return fnmatchcase(name[0], pattern[0]) and _fits(pattern[1:], name[1:])


def as_flags(files: Mapping[str, Sequence[str]], names: Sequence[str]) -> str:
    """The flags, ready to paste, that pick each split's `files` from `names`."""
    flags, held_out = [], {name for split in SPLITS[1:] for name in files.get(split, ())}
    for split in filter(files.get, SPLITS):
        offered = [name for name in names if name not in held_out] if split == "train" else names
        flags.append(f"--{split}_files {shlex.quote(_pattern(files[split], offered))}")
    return " ".join(flags)


def _pattern(files: Sequence[str], names: Sequence[str]) -> str:
    if len(files) > 2:
        start = _escaped(_common_start(files))
        end = _escaped(_common_start([name.rpartition("/")[2][::-1] for name in files])[::-1])
        for pattern in (f"{start}*", f"{start}*{end}", f"**/*{end}"):
            if set(matching(pattern, names)) == set(files):
                return pattern
    return ",".join([*map(_escaped, files[:MOST_LISTED]), *["..."] * (len(files) > MOST_LISTED)])


def _common_start(texts: Sequence[str]) -> str:
    return "".join(chars[0] for chars in takewhile(lambda chars: len(set(chars)) == 1, zip(*texts, strict=False)))


def _escaped(name: str) -> str:
    """A comma would end the pattern."""
    return "".join(char if char.isprintable() and char not in ", [*" else "?" for char in name)
