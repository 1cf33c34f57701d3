"""Lines to score and prompts, from a file or a pipe, read as corpora are."""

import logging
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from txl.data.files.formats import JSON, TEXT
from txl.data.text.plain import read_text
from txl.data.text.records import declared_format, read_records
from txl.errors import InputError

logger = logging.getLogger(__name__)

STDIN = "-"


def read_lines(name: str, encoding: str | None = None, text_key: str | None = None) -> list[str]:
    """Every line, empty ones too, without its end; of JSON, CSV, Parquet or Arrow, every record's text."""
    with _rereadable(name) as path:
        form = declared_format(path)
        if form == TEXT and not text_key:
            return b"".join(read_text(path, encoding)).decode().split("\n")[:-1]
        form, notice = JSON if form == TEXT else form, partial(logger.warning, "%s: %s", name)
        return [text for batch in read_records(path, form, encoding, text_key or "text", notice) for text in batch]


def read_prompt(name: str, encoding: str | None = None) -> str:
    """The whole text but for one last line end, which editors and `echo` add unasked."""
    with _rereadable(name) as path:
        return b"".join(read_text(path, encoding)).decode().removesuffix("\n")


@contextmanager
def _rereadable(name: str) -> Iterator[Path]:
    """The file itself, or a copy of a pipe: finding a text's format reads its start twice."""
    path = Path(name).expanduser()
    try:
        if name != STDIN and path.is_file():
            yield path
            return
        with tempfile.TemporaryDirectory(prefix="txl-") as folder:
            copy = Path(folder, "stdin" if name == STDIN else path.name)
            with nullcontext(sys.stdin.buffer) if name == STDIN else path.open("rb") as pipe, copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
            try:
                yield copy
            except InputError as error:
                raise InputError(str(error).replace(str(copy), copy.name if name == STDIN else name)) from error
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}. Give a text file, or - for stdin.") from error
