"""The one rule for which files are data, and of which split. docs/data.md states it."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from txl.config import Config
from txl.data.files.formats import TEXT, named_format, without_compression
from txl.data.files.globs import as_flags, matching
from txl.data.files.listing import LINK, NOT_TEXT, list_files, set_aside
from txl.data.files.names import EVAL, MIXED, SHARD, SPLITS, Hint, Strength, hints_of, is_split_word
from txl.data.notices import Notices, listed, printable
from txl.errors import InputError

UNNAMED, UNASKED = "named for no one split", "matched by no --train_files, --valid_files or --test_files"

Files = dict[str, list[str]]  # the names in each split, in name order


@dataclass(frozen=True)
class Selection:
    """Text that nothing marks as held out counts as `train`."""

    files: Files
    left_out: dict[str, str]  # each with the reason
    notices: list[str]


class UnmatchedError(InputError):
    """A glob matches no file."""


class _Ambiguous(Exception):
    """The names allow more than one reading. `files` is the likeliest."""

    def __init__(self, doubt: str, files: Mapping[str, Sequence[str]]) -> None:
        self.doubt, self.files = doubt, files


def select(
    path: Path, config: Config, needed: Collection[str], unpacked: Path | None = None, links: Iterable[str] = ()
) -> Selection:
    """The files of a folder, of a lone file, or of an archive that lies `unpacked` but for its `links`."""
    folder, notices = unpacked or path, Notices()
    if folder.is_dir():
        names, unread = list_files(folder)
        aside = set_aside(folder, names, config.encoding, config.raw_bytes)
    else:
        folder, names, unread, aside = path.parent, [path.name], {}, {}
    unread |= dict.fromkeys(links, LINK)
    data = [name for name in names if name not in aside]
    hints = _hints(data, _own_name(path, data) if unpacked else "")
    patterns = {split: globs for split in SPLITS if (globs := getattr(config, f"{split}_files"))}
    suffices = patterns.keys() >= set(needed)  # then evaluation asks nothing of the other splits
    asked = _asked(path, patterns, needed if suffices else patterns, names, aside, hints, notices)
    taken = {name for each in asked.values() for name in each}
    rest = {name: hints[name] for name in data if name not in taken}
    if not asked and not rest:
        raise _no_data(path, aside | unread)
    try:
        if "train" in asked:
            found = _held_out_by_name(rest, asked)
        elif path.is_file() and not unpacked:
            found = {"train": list(rest)} if rest else {}
        else:
            found = _by_name(folder, rest)
            _check_one_corpus(found, rest)
    except _Ambiguous as error:
        if not suffices:
            raise InputError(
                f"{path} can be split in more than one way: {error.doubt}.\nChoose with --train_files, "
                f"--valid_files and --test_files, for example: {as_flags({**error.files, **asked}, data)}"
            ) from None
        found = {}
    files, reason = found | asked, UNASKED if asked else UNNAMED
    if not suffices and "train" not in asked:
        _check_nothing_unreadable(path, files, hints, aside | unread)

    used = {name for each in files.values() for name in each}
    left_out = {name: aside.get(name, reason) for name in names if name not in used} | unread
    _notice_held_out_names(files.get("train", []), hints, notices)
    _notice_missing_shards(used, notices)
    return Selection({split: files[split] for split in SPLITS if split in files}, left_out, list(notices))


def _own_name(archive: Path, names: Sequence[str]) -> str:
    """The folder that an archive was made of. As the name of `datadir` itself, its name says nothing."""
    top = names[0].partition("/")[0] if names else ""
    wraps = all(name.startswith(f"{top}/") for name in names)
    return f"{top}/" if wraps and (not is_split_word(top) or archive.name.startswith(f"{top}.")) else ""


def _hints(names: Sequence[str], ignored: str) -> dict[str, list[Hint]]:
    """The folders that hold all the files count only if they are plain, and nothing inside them is."""
    hints = hints_of(names)
    shared = os.path.commonpath([os.path.dirname(name) for name in names]) if names else ""
    inner = {name: [hint for hint in hints[name] if len(hint.home) >= len(shared)] for name in names}
    if any(map(_plain, inner.values())):
        return inner
    outer = [hint for name in names[:1] for hint in _plain(hints[name]) if hint.home or not ignored]
    return {name: outer + inner[name] for name in names}


def _plain(hints: Iterable[Hint]) -> list[Hint]:
    return [hint for hint in hints if hint.strength == Strength.PLAIN]


def _decisive(hints: Sequence[Hint]) -> Hint | None:
    """The strongest hint, and of equals the innermost."""
    return max(reversed(hints), key=lambda hint: hint.strength, default=None)


def _is_held_out(hints: Sequence[Hint]) -> bool:
    return any(hint.split not in ("train", MIXED) for hint in _plain(hints))


def _asked(
    path: Path,
    patterns: Mapping[str, Sequence[str]],
    required: Collection[str],
    names: Sequence[str],
    aside: Collection[str],
    hints: Mapping[str, list[Hint]],
    notices: Notices,
) -> Files:
    """What the flags match. A glob takes what is not data, or for training what is held out, only if that is all."""
    files: Files = {}
    top = names[0].partition("/")[0] if names else ""
    for split in reversed([split for split in SPLITS if split in patterns]):
        chosen: set[str] = set()
        for pattern in (pattern.removeprefix(f"{path}/") for pattern in patterns[split]):
            found = matching(pattern, names)
            if not found and path.is_file() and all(name.startswith(f"{top}/") for name in names):
                found = matching(f"{top}/{pattern}", names)  # the glob that fits the folder fits its archive
            if not found and split in required:
                raise UnmatchedError(
                    f"{split}_files {pattern!r} matches no file in {path}, which holds {listed(names) or 'none'}. "
                    "Give a glob relative to it; ** crosses folders."
                )
            found = [name for name in found if name not in aside] or found
            if split == "train":
                found = [name for name in found if not _is_held_out(hints.get(name, []))] or found
            chosen.update(found)
        if split == "train":
            chosen.difference_update(*files.values())
            if not chosen and split in required:
                raise InputError(f"All that train_files matches in {path} is held out by another flag. Narrow that.")
        if chosen:
            files[split] = [name for name in names if name in chosen]
    if both := sorted(set(files.get("valid", ())) & set(files.get("test", ()))):
        notices.add("in both the validation and the test split, so the test score is not held out.", listed(both))
    return files


def _held_out_by_name(hints: Mapping[str, list[Hint]], asked: Files) -> Files:
    """Beside --train_files, a split without a flag keeps the files that plainly name it."""
    named = {name: _plain(each)[-1] for name, each in hints.items() if _is_held_out(each)}
    files = _grouped({name: hint.split for name, hint in named.items()})
    files = {split: each for split, each in files.items() if split in SPLITS[1:] and split not in asked}
    for split, each in files.items():
        if len({named[name].home for name in each}) > 1:
            near = os.path.dirname(asked["train"][0])
            nearby = _grouped({name: hint.split for name, hint in named.items() if hint.home == near})
            raise _Ambiguous(f"several folders have a {split} split ({listed(each)})", files | nearby)
    return files


def _by_name(folder: Path, hints: Mapping[str, list[Hint]]) -> Files:
    named = {name: hint for name, each in hints.items() if (hint := _decisive(each))}
    bare = [name for name in hints if name not in named]
    plain = {hint.split for hint in _plain(named.values())}
    likeliest = _grouped({name: named[name].split if name in named else "train" for name in hints})

    for name, each in hints.items():
        if _is_held_out(each) and any(hint.split == "train" for hint in _plain(each)):
            raise _Ambiguous(f"{printable(name)} is named for training and for a held-out split", likeliest)
    # Among plain names, or a shelf of other titles, a split's word in a title is only a word.
    least = Strength.DOUBTFUL if not plain and (len(bare) > 1 or len(hints) == 1) else Strength.PHRASE
    titles = [name for name, hint in named.items() if hint.strength < least]
    splits = {name: hint.split for name, hint in named.items() if hint.strength >= least}
    unnamed = [name for name in hints if name not in splits]
    held_out = [name for name, split in splits.items() if split != "train"]
    files = _grouped(splits)

    if plain:
        doubts = [name for name in titles if named[name].split not in (*splits.values(), "train")]
    elif not held_out:
        return {"train": list(hints)} if hints else {}
    else:
        doubts = held_out if unnamed or any(named[name].strength < Strength.DOUBTFUL for name in splits) else []
    complete = "train" in files and len(files) > 1
    if doubts := doubts or [name for name in held_out if splits[name] == MIXED and not complete]:
        raise _Ambiguous(f"{listed(doubts)} may or may not be held out", likeliest)
    if not unnamed:
        return files
    if "train" not in files:
        return files | {"train": unnamed}
    if not complete:
        raise _Ambiguous(f"{listed(unnamed)} may or may not belong with {listed(files['train'])}", files)
    if len(files) < len(SPLITS) and len(unnamed) > len(splits) and _size(folder, unnamed) > _size(folder, splits):
        raise _Ambiguous(f"most of the text is in files that name no split ({listed(unnamed)})", likeliest)
    return files


def _grouped(splits: Mapping[str, str]) -> Files:
    """`eval` is the test split, as on the Hub; beside a test split it is validation, and beside both neither."""
    files = defaultdict(list)
    for name, split in splits.items():
        files[split].append(name)
    if EVAL in files and (vacant := [split for split in ("test", "valid") if split not in files]):
        files[vacant[0]] = files[EVAL]
    return {split: files[split] for split in SPLITS if split in files}


def _size(folder: Path, names: Iterable[str]) -> int:
    return sum((folder / name).stat().st_size for name in names)


def _check_one_corpus(files: Files, hints: Mapping[str, list[Hint]]) -> None:
    """Refuse several corpora side by side, as a Hub repository's configurations are, and one in several forms."""
    homes: dict[str, Files] = defaultdict(lambda: defaultdict(list))
    forms: dict[tuple[str, str], list[str]] = defaultdict(list)
    for split, names in files.items():
        for name in names:
            homes[hint.home if (hint := _decisive(hints[name])) else ""][split].append(name)
            forms[split, str(without_compression(name).with_suffix(""))].append(name)
    whole = [home for home, splits in homes.items() if "train" in splits and len(splits) > 1]
    if len(whole) > 1:
        raise _Ambiguous(f"{listed([home or '.' for home in whole])} each hold splits of their own", homes[whole[0]])
    # `a.c` and `a.h` are two texts, but `a.txt` and `a.txt.gz`, or `a.csv`, are one.
    twins = [
        names
        for names in forms.values()
        if len(names) > 1
        and (len(set(map(without_compression, names))) < len(names) or {*map(named_format, names)} - {TEXT, None})
    ]
    if twins:
        others = {name for names in twins for name in names[1:]}
        firsts = {split: [name for name in names if name not in others] for split, names in files.items()}
        raise _Ambiguous(f"{listed(twins[0])} may be the same text", firsts)


def _check_nothing_unreadable(
    path: Path, files: Files, hints: Mapping[str, list[Hint]], left_out: Mapping[str, str]
) -> None:
    """Beside splits that are named, one that cannot be read must not give way to a cut of the training text."""
    if not any(map(_plain, hints.values())):
        return
    unreadable = [name for name, reason in left_out.items() if reason == LINK or reason.startswith(NOT_TEXT)]
    for name, each in hints_of(unreadable).items():
        for split in ({hint.split for hint in _plain(each)[-1:]} - files.keys()) & set(SPLITS):
            raise InputError(
                f"{printable(name)} in {path} is named for the {split} split, but is {left_out[name]}. Put its text "
                f"there in a format that txl reads, name other files with --{split}_files, or move it away."
            )


def _no_data(path: Path, left_out: Mapping[str, str]) -> InputError:
    worst_first = sorted(left_out.items(), key=lambda item: not item[1].startswith(NOT_TEXT))
    only = f", only {listed([f'{name} ({reason})' for name, reason in worst_first])}" if left_out else ""
    return InputError(
        f"{path} holds no text files{only}. Point --datadir at a text file, an archive or their folder."
        + " --train_files takes a file whatever its name, and --raw_bytes whatever its content." * bool(left_out)
    )


def _notice_held_out_names(training: Sequence[str], hints: Mapping[str, list[Hint]], notices: Notices) -> None:
    for name in training:
        if (hint := _decisive(hints.get(name, []))) and hint.split != "train":
            notices.add("taken as training text, though the name has a held-out split's word.", name)


def _notice_missing_shards(names: Iterable[str], notices: Notices) -> None:
    shards = defaultdict(set)
    for name in sorted(names):
        if shard := SHARD.search(name):
            shards[f"{name[: shard.start()]}*-of-{shard[2]}", int(shard[2])].add(shard[1])
    for (series, total), numbers in shards.items():
        if len(numbers) < total:
            notices.add(f"only {len(numbers):,} of these {total:,} shards are read.", series)
