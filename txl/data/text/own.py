"""The user's own text: each split's files joined, and a split without files cut from the training text's end."""

import codecs
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from txl.config import Config
from txl.data.files.archives import is_archive, unpack
from txl.data.files.content import BLOCK, head_of, read_bytes
from txl.data.files.formats import ARROW, PARQUET, TEXT, encoding_of
from txl.data.files.splits import Files, Selection, select
from txl.data.notices import Notices, listed
from txl.data.report import Report
from txl.data.text.plain import character_start, check_encoding, read_text, refuse_unless_text
from txl.data.text.records import as_lines, format_of, read_records
from txl.data.text.source import Source, move_tail, write_blocks
from txl.errors import InputError

READING = 2  # in the cache's key. Raise it whenever the same files would give other text or other notices


def find_own(config: Config, splits: Sequence[str], exact: bool, for_training: bool) -> Source:
    """With `exact`, plain files are taken byte for byte. Only `for_training` are idle settings refused."""
    path = Path(config.datadir or "data/text").expanduser().absolute()
    if not path.exists():
        raise InputError(f"{path} does not exist. Point --datadir at a text file, or at a folder of them.")
    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Save the text to one, and point --datadir at that.")
    if config.raw_bytes and not exact:
        raise InputError("raw_bytes needs a model whose tokens are bytes, and this one's are not. Leave it out.")
    if config.raw_bytes and (config.encoding or config.text_key != Config.text_key):
        raise InputError("raw_bytes takes files as they are, so encoding and text_key have no effect. Leave them out.")
    check_encoding(config.encoding)

    def write_from(root: Path, selection: Selection, folder: Path) -> Report:
        report = _write(config, path, root, selection.files, splits, folder, exact)
        if for_training:
            _refuse_idle_settings(config, report)
        return report

    def write_archive(folder: Path) -> Report:
        root = folder / "unpacked"
        try:
            selection = select(path, config, splits, root, unpack(path, root))
            report = write_from(root, selection, folder)
        except InputError as error:
            raise type(error)(str(error).replace(str(root), str(path))) from error
        shutil.rmtree(root)
        report.left_out, report.notices = selection.left_out, selection.notices + report.notices
        return report

    if is_archive(path):
        globs = [config.train_files, config.valid_files, config.test_files]
        return Source(path, [path], write_archive, [READING, config.raw_bytes, globs])
    root, selection = path if path.is_dir() else path.parent, select(path, config, splits)
    return Source(
        path,
        [root / name for names in selection.files.values() for name in names],
        partial(write_from, root, selection),
        [READING, config.raw_bytes, selection.files],
        Report(files=selection.files, left_out=selection.left_out, notices=selection.notices),
    )


def _refuse_idle_settings(config: Config, report: Report) -> None:
    names = {name for each in report.files.values() for name in each}
    if not report.cut and config.held_out != Config.held_out:
        raise InputError(f"held_out has no effect, as {config.datadir} is already split in three. Leave it out.")
    if config.text_key != Config.text_key and not report.formats:
        raise InputError(
            f"text_key has no effect, as {config.datadir} is read as plain text. "
            "Name JSON files *.json or *.jsonl, and tables *.csv or *.tsv."
        )
    if config.encoding and all(report.formats.get(name) in (PARQUET, ARROW) for name in names):
        raise InputError("encoding has no effect, as Parquet and Arrow always hold UTF-8. Leave it out.")


def _write(
    config: Config, path: Path, root: Path, files: Files, splits: Sequence[str], folder: Path, exact: bool
) -> Report:
    report, notices = Report(files=files), Notices()
    lacking = [split for split in splits if split not in files]
    if lacking and "train" not in files:
        held = "; ".join(f"{listed(names, 3)} as {split}" for split, names in files.items())
        raise InputError(
            f"{path} has no {lacking[0]} split, only {held}. "
            f"Add a file such as {lacking[0]}.txt, or name one with --{lacking[0]}_files."
        )

    def read(name: str) -> Iterator[bytes]:
        file, notice = root / name, partial(notices.add, about=name)
        if config.raw_bytes:
            return read_bytes(file)
        if (form := format_of(file, config.encoding, config.text_key, notice)) != TEXT:
            report.formats[name] = form
            return as_lines(read_records(file, form, config.encoding, config.text_key, notice))
        return _read_exactly(file, notice) if exact and not config.encoding else read_text(file, config.encoding)

    for split, names in files.items():
        if split in splits or (lacking and split == "train"):
            write_blocks(folder / split, (block for name in names for block in read(name)))
    if (folder / "train").exists():
        size = (folder / "train").stat().st_size
        if not size:
            raise InputError(f"The training text in {path} is empty. Supply text, or copy the files again.")
        report.cut = {split: config.held_out for split in ("test", "valid") if split not in files}
        for shares, split in enumerate(report.cut, 1):
            share = int(size * config.held_out)
            start = _border(folder / "train", size - shares * share, reach=min(share // 2, BLOCK))
            move_tail(folder / "train", start, folder / split)
    report.notices = list(notices)
    return report


def _read_exactly(path: Path, notice: Callable[[str], None]) -> Iterator[bytes]:
    refuse_unless_text(path, None)
    encoding = encoding_of(head_of(path), None).removesuffix("-sig")
    is_utf8, decoder = encoding == "utf-8", codecs.getincrementaldecoder("utf-8")()
    for block in read_bytes(path):
        try:
            if is_utf8:
                decoder.decode(block)
        except UnicodeDecodeError:
            is_utf8 = False
        yield block
    if not is_utf8:
        name = "NAME, such as gb18030 or cp1252," if encoding == "utf-8" else encoding
        notice(f"not UTF-8, and read byte for byte, so prompts will not match it. --encoding {name} converts it.")


def _border(path: Path, position: int, reach: int) -> int:
    """The last line end within `reach` before `position`; failing that a word's end, or a character's."""
    start = max(position - max(reach, 3), 0)
    with path.open("rb") as file:
        file.seek(start)
        before = file.read(position - start + 1)
    end = before[:-1].rfind(b"\n") + 1 or before[:-1].rfind(b" ") + 1 or character_start(before, len(before) - 1)
    return start + end
