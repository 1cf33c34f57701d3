"""Finding the field or column that holds the text."""

from collections.abc import Sequence

from txl.errors import InputError


def find_field(names: Sequence[str], key: str) -> list[int]:
    """The places of `key`, or failing that of `key` in another letter case or with spaces around it."""
    exact = [place for place, name in enumerate(names) if name == key]
    return exact or [place for place, name in enumerate(names) if name.strip().casefold() == key.casefold()]


def one_field(names: Sequence[str], key: str, where: str, kind: str) -> int:
    places = find_field(names, key)
    if len(places) > 1:
        raise InputError(f"{where} has {len(places)} {kind}s named {key!r}. Rename all but the text's.")
    if not places:
        shown = [name[:40] for name in names[:10]]
        raise InputError(f"{where} has no {kind} {key!r}, only {shown}. Name the text's with --text_key.")
    return places[0]
