"""What the user should know about a corpus. Notices are stored with its ids, so that the cache repeats them."""

from collections.abc import Collection, Iterator
from itertools import islice


class Notices:
    """The same notice about many files is given once."""

    def __init__(self) -> None:
        self._files: dict[str, list[str]] = {}

    def add(self, text: str, about: str | None = None) -> None:
        self._files.setdefault(text, []).extend([about] if about else [])

    def __iter__(self) -> Iterator[str]:
        return (f"{listed(names)}: {text}" if names else text for text, names in self._files.items())


def listed(names: Collection[str], most: int = 5) -> str:
    """`a, b and 3 more`."""
    shown = ", ".join(map(printable, islice(names, most)))
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def printable(text: str) -> str:
    """With escapes for whatever a terminal would act on."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
