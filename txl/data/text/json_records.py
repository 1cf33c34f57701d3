"""The texts in JSON Lines or in a JSON array, a batch at a time."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from operator import itemgetter
from pathlib import Path

from txl.data.files.content import BLOCK
from txl.data.text.fields import find_field, one_field
from txl.data.text.plain import decode, line_batches
from txl.errors import InputError

_NOT_RECORDS = {"```": "a Markdown code fence", "//": "a comment", "#": "a comment"}
_DECODER = json.JSONDecoder(strict=False)  # people leave tabs in strings
_NOT_SPACE = re.compile(r"\S")


def read_json(path: Path, encoding: str | None, key: str) -> Iterator[list[str]]:
    blocks = decode(path, encoding)
    first = next(blocks, "")
    blocks = itertools.chain([first], blocks)
    if re.match(r"\s*(\[|\{[ \t]*\n)", first):  # an array, or objects that are spread over lines
        return _Values(blocks, path, key).texts()
    return _read_lines(blocks, path, key)


def first_record(path: Path, encoding: str | None) -> object:
    """What a file would begin with if it were JSON Lines or a JSON array; None if it is neither."""
    blocks = decode(path, encoding)
    text = "".join(itertools.islice(blocks, 16)).lstrip()
    try:
        if text.startswith("["):
            record, end = _DECODER.raw_decode(text := text[1:].lstrip())
            return record if re.match(r"\s*(,|\]\s*$)", text[end:]) else None
        record, end = _DECODER.raw_decode(text)
        return record if re.match(r"[ \t]*\n\s*(\{|$)", text[end:]) else None
    except (ValueError, RecursionError):
        return None


def has_text(record: object, key: str) -> bool:
    return isinstance(record, dict) and bool(find_field(list(record), key))


def _read_lines(blocks: Iterable[str], path: Path, key: str) -> Iterator[list[str]]:
    done = 0
    for lines in line_batches(blocks):
        texts = _at_once(lines, key)
        if texts is None:
            numbered = ((f"{path}, line {number},", line) for number, line in enumerate(lines, done + 1))
            texts = [_text_of(_parse(line, key, where), key, where) for where, line in numbered if line.strip()]
        done += len(lines)
        yield texts


def _at_once(lines: list[str], key: str) -> list[str] | None:
    """Parsing a batch in one call is several times as fast. None if any line needs a closer look."""
    lines = list(filter(None, lines))
    try:
        texts = list(map(itemgetter(key), json.loads("[" + ",\n".join(lines) + "]")))
    except (ValueError, RecursionError, KeyError, TypeError):
        return None
    return texts if len(texts) == len(lines) and set(map(type, texts)) <= {str} else None


def _parse(line: str, key: str, where: str) -> object:
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        raise _invalid(error, line, key, where) from error


def _invalid(error: Exception, line: str, key: str, where: str) -> InputError:
    fault = "nested too deeply or holds a huge number"
    if isinstance(error, json.JSONDecodeError):
        named = (what for start, what in _NOT_RECORDS.items() if line.lstrip().startswith(start))
        fault = next(named, f"not valid JSON ({error.msg.removesuffix(' at')}, at column {error.colno})")
    return InputError(
        f'{where} is {fault}. Give one array of records, or one on each line, such as {{"{key}": "..."}}.'
    )


def _text_of(record: object, key: str, where: str) -> str:
    if isinstance(record, str):
        return record
    if not isinstance(record, dict):
        what = "a JSON array" if isinstance(record, list) else json.dumps(record)
        raise InputError(f'{where} has {what} for a record. Each must be a string, or such as {{"{key}": "..."}}.')
    if key not in record:
        key = list(record)[one_field(list(record), key, where, "field")]
    if not isinstance(record[key], str):
        raise InputError(
            f"{where} has {key!r}: {json.dumps(record[key])[:40]}, not a string. Fix or remove the record."
        )
    return record[key]


class _Values:
    """Reads records one after another from a window that moves over the file, so that an array may be of any size."""

    def __init__(self, blocks: Iterator[str], path: Path, key: str) -> None:
        self._blocks, self._path, self._key = blocks, path, key
        self._window, self._at, self._lines_before = "", 0, 0

    def texts(self) -> Iterator[list[str]]:
        in_array = self._take("[")
        batch, size = [], 0
        while self._next_character() and not (in_array and self._window[self._at] == "]"):
            batch.append(self._text())
            if (size := size + len(batch[-1]) + 1) > BLOCK:
                yield batch
                batch, size = [], 0
            if in_array and not self._take(","):
                break
        if in_array and not self._take("]"):
            fault = "lacks a comma between two records" if self._next_character() else "ends within the array"
            raise InputError(f"{self._where()} {fault}. Mend the file, or fetch it again if it was cut short.")
        if self._next_character():
            raise InputError(f"{self._where()} goes on after the array. Give one array, or one object on each line.")
        yield batch

    def _text(self) -> str:
        while True:
            try:
                record, end = _DECODER.raw_decode(self._window, self._at)
                break
            except (ValueError, RecursionError) as error:
                if isinstance(error, json.JSONDecodeError):
                    # At the window's end, a record may only be unfinished.
                    unfinished = error.pos > len(self._window) - 16 or error.msg.startswith("Unterminated")
                    if unfinished and self._widen():
                        continue
                    self._at = error.pos
                raise _invalid(error, self._window[self._at : self._at + 3], self._key, self._where()) from error
        text = record.get(self._key) if isinstance(record, dict) else record
        if not isinstance(text, str):
            try:
                text = _text_of(record, self._key, "")
            except InputError as error:  # counting lines for every record would be slow
                raise InputError(f"{self._where()}{error}") from None
        self._at = end
        return text

    def _take(self, character: str) -> bool:
        found = self._next_character() == character
        self._at += found
        return found

    def _next_character(self) -> str:
        while not (found := _NOT_SPACE.search(self._window, self._at)):
            if not self._widen():
                return ""
        self._at = found.start()
        return found[0]

    def _widen(self) -> bool:
        """Drop what was read, and at least double the rest, so that a long record is parsed only a few times."""
        more = "".join(itertools.islice(filter(None, self._blocks), 1 + (len(self._window) - self._at) // BLOCK))
        if more:
            self._lines_before += self._window.count("\n", 0, self._at)
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _where(self) -> str:
        line = self._lines_before + self._window.count("\n", 0, self._at) + 1
        return f"{self._path}, line {line},"
