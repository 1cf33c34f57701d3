"""Files as people save them, read as clean text: UTF-8, no BOM, and every line ended by one line feed."""

import codecs
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from txl.config.files import BYTE_ORDER_MARKS
from txl.data.files.content import BLOCK, read_bytes
from txl.errors import InputError

_NOT_RECORDS = {"[": "a JSON array", "```": "a Markdown code fence", "//": "a comment", "#": "a comment"}


def evident_encoding(head: bytes) -> str | None:
    """What a BOM says, or the zero bytes of UTF-16 without one."""
    for bom, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(bom):
            return encoding
    even, odd = head[0:4096:2], head[1:4096:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > len(high) / 2 > 10 * low.count(0):
            return encoding
    return None


def read_text(path: Path, encoding: str | None) -> Iterator[bytes]:
    """A file's clean text, in blocks that end between words."""
    return whole_lines(text.encode() for text in _decode(path, encoding))


def _decode(path: Path, encoding: str | None) -> Iterator[str]:
    blocks = read_bytes(path)
    first = next(blocks, b"")
    encoding = evident_encoding(first) or encoding or "utf-8"
    decoder = io.IncrementalNewlineDecoder(_decoder(encoding), translate=True)
    position, line, last = 0, 1, "\n"
    for block in itertools.chain([first], blocks, [b""]):
        position += len(block)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                position -= len(error.object) - error.start
                line += error.object[: error.start].count(b"\n")
            raise _not_text(path, encoding, f"byte {position} (line {line}) cannot be decoded") from error
        if "\0" in text:
            line += text.partition("\0")[0].count("\n")
            raise _not_text(path, encoding, f"line {line} has a zero byte (if it is a stray one, remove it)")
        # Files that were joined have a BOM at the start of a later line too.
        text = (last + text).replace("\n\ufeff", "\n")[1:]
        line += text.count("\n")
        last = text[-1:] or last
        yield text
    if last != "\n":
        yield "\n"


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding)  # refuses codecs that are not for text
        return codecs.getincrementaldecoder(encoding)()
    except LookupError as error:
        raise InputError(f"encoding={encoding!r} is not known. Try utf-8, cp1252, gb18030 or shift_jis.") from error


def _not_text(path: Path, encoding: str, fault: str) -> InputError:
    return InputError(
        f"{path} is not {encoding.upper()} text: {fault}. "
        "Name its encoding with --encoding, such as cp1252, gb18030, shift_jis or utf-16-le."
    )


def whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Move each block's end back to a line end. A line longer than a block is cut at a space, else a character."""
    held = b""
    for block in blocks:
        held += block
        if len(held) > BLOCK:
            end = held.rfind(b"\n") + 1 or max(held.rfind(b" "), 0) or character_start(held, len(held) - 1)
            yield held[:end]
            held = held[end:]
    if held:
        yield held


def character_start(data: bytes, position: int) -> int:
    """The start of the UTF-8 character at `position`."""
    return next((at for at in range(position, max(position - 4, -1), -1) if data[at] & 0xC0 != 0x80), position)


def is_json_lines(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".jsonlines", ".json"))


def read_json_lines(path: Path, encoding: str | None, key: str) -> Iterator[bytes]:
    """The clean text of each record, which always ends a line."""
    for number, line in enumerate(_lines(_decode(path, encoding)), 1):
        if line.strip():
            text = _record_text(line, key, f"{path}, line {number}").replace("\r\n", "\n").replace("\r", "\n")
            try:
                yield text.removesuffix("\n").encode() + b"\n"
            except UnicodeEncodeError as error:
                raise InputError(f"{path}, line {number}, has half of a \\u surrogate pair. Remove it.") from error


def _lines(texts: Iterable[str]) -> Iterator[str]:
    unfinished: list[str] = []
    for text in texts:
        *ended, rest = text.split("\n")
        for line in ended:
            yield "".join([*unfinished, line])
            unfinished = []
        unfinished.append(rest)


def _record_text(line: str, key: str, where: str) -> str:
    form = f'JSON Lines has one whole object on each line, such as {{"{key}": "..."}}.'
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        named = (what for start, what in _NOT_RECORDS.items() if line.lstrip().startswith(start))
        fault = next(named, f"not valid JSON ({error.msg}, at column {error.colno})")
        raise InputError(f"{where}, is {fault}. {form}") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{where}, is nested too deeply or holds a huge number. {form}") from error
    if isinstance(record, str):
        return record
    if not isinstance(record, dict):
        raise InputError(f"{where}, is {'a JSON array' if isinstance(record, list) else 'no object'}. {form}")
    if key not in record:
        raise InputError(f"{where}, has no field {key!r}, only {list(record)[:10]}. Name the text's with --text_key.")
    if not isinstance(record[key], str):
        raise InputError(f"{where}: {key!r} is {json.dumps(record[key])[:40]}, not a string. Fix or remove the record.")
    return record[key]
