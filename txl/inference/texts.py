"""Lines to score and prompts, from a file or a pipe, read as corpora are."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from txl.data.text.plain import is_json_lines, read_json_lines, read_text
from txl.errors import InputError

STDIN = "-"


def read_lines(name: str, encoding: str | None = None, text_key: str | None = None) -> list[str]:
    """Every line, empty ones too, without its end; of JSON Lines, every record's text."""
    with _rereadable(name) as path:
        if text_key or is_json_lines(path):
            return [record.decode()[:-1] for record in read_json_lines(path, encoding, text_key or "text")]
        return b"".join(read_text(path, encoding)).decode().split("\n")[:-1]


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
