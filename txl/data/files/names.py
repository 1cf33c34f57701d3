"""What the names of files and folders say about splits. The words are the Hugging Face Hub's, and a few more."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from txl.data.files.formats import without_compression

SPLITS = ("train", "valid", "test")
EVAL = "eval"  # held out, but people mean either split by it
MIXED = "mixed"  # as `train_val`
SHARD = re.compile(r"(\d+)-of-(\d+)(-[0-9a-f]{8,})?")

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training", "训练集"), "train"),
    **dict.fromkeys(("valid", "validation", "validate", "val", "dev", "验证集"), "valid"),
    **dict.fromkeys(("test", "testing", "devtest", "测试集"), "test"),
    **dict.fromkeys(("eval", "evaluation", "heldout", "holdout"), EVAL),
}
_DATA_WORDS = frozenset("data dataset set split text txt corpus file part shard chunk domain raw my for".split())
_SMALL_WORDS = frozenset("the a an of to and in on at from with by is out".split())


class Strength(IntEnum):
    TITLE = 0  # the-acid-test
    PHRASE = 1  # Crash Test Dummies
    DOUBTFUL = 2  # wiki_test
    PLAIN = 3  # test_01, wiki.test.tokens


@dataclass(frozen=True)
class Hint:
    """A split's word in the name of a file or of a folder above it."""

    split: str
    strength: Strength
    home: str  # the folder that holds the name
    other_words: tuple[str, ...]


def hints_of(names: Sequence[str]) -> dict[str, list[Hint]]:
    """Each file's hints, from the outermost folder inwards. Names that differ only in the split are plain."""
    places = {name: _places(name) for name in names}
    words = {place: _words(place[1]) for each in places.values() for place in each}
    hints = {place: hint for place in words if (hint := _hint(*place, words[place]))}
    unnamed = {(place[0], words[place]) for place in words if place not in hints}
    siblings = defaultdict(set)
    for hint in hints.values():
        siblings[hint.home, hint.other_words].add(hint.split)
    for place, hint in hints.items():
        family = hint.home, hint.other_words
        if len(siblings[family]) > 1 or (hint.split != "train" and family in unnamed):
            hints[place] = replace(hint, strength=Strength.PLAIN)
    return {name: [hints[place] for place in places[name] if place in hints] for name in names}


def is_split_word(name: str) -> bool:
    return name.lower() in _SPLIT_OF_WORD


def _places(name: str) -> list[tuple[str, str]]:
    """The name of each folder and of the file, with the path that leads to it."""
    *folders, file = name.split("/")
    path = without_compression(file)
    parts = [*folders, path.name if is_split_word(path.suffix[1:]) else path.stem]  # as in `corpus.test`
    return [("/".join(folders[:depth]), part) for depth, part in enumerate(parts)]


def _words(name: str) -> tuple[str, ...]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", SHARD.sub("", name)).lower()
    name = re.sub(r"(held|hold)[-_ ]out", r"\1out", name)
    name = re.sub(r"(train|training|valid|val|dev|test)(?=(set|data|val)(?![a-z]))", r"\1 ", name)
    return tuple(re.findall(r"[^\W\d_]+", name))


def _hint(home: str, name: str, words: tuple[str, ...]) -> Hint | None:
    splits = {_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD}
    if not splits:
        return None
    others = tuple(word for word in words if word not in _SPLIT_OF_WORD)
    return Hint(splits.pop() if len(splits) == 1 else MIXED, _strength(name, words, others), home, others)


def _strength(name: str, words: tuple[str, ...], others: tuple[str, ...]) -> Strength:
    telling = {word for word in others if word not in _DATA_WORDS and not (len(word) == 1 and word.isascii())}
    fields = [is_split_word(field) for field in name.split(".")]
    if not telling or SHARD.search(name) or fields[0]:
        return Strength.PLAIN
    if telling <= _SMALL_WORDS and _DATA_WORDS & set(others):  # the_test_set
        return Strength.PLAIN
    if telling & _SMALL_WORDS or words[0] == "a":
        return Strength.TITLE
    if any(fields):
        return Strength.PLAIN
    inside = words[0] in telling and words[-1] in telling and re.fullmatch(r"[^\W\d_]{3,}(-[^\W\d_]{3,})+", name)
    return Strength.PHRASE if " " in name or inside else Strength.DOUBTFUL
