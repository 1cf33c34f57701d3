"""Finding and splitting the user's own text."""

import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from txl.config import Config
from txl.data.files.content import BLOCK, head_of, is_archive, is_hidden, read_bytes, unpack
from txl.data.ids.schemes import Bytes
from txl.data.ids.vocabulary import Vocabulary
from txl.data.text.plain import character_start, evident_encoding, is_json_lines, read_json_lines, read_text
from txl.data.text.source import SPLITS, Source, move_tail, write_blocks
from txl.errors import InputError

logger = logging.getLogger(__name__)

_SPLIT_OF_WORD = {"training": "train", "val": "valid", "validation": "valid", "dev": "valid"} | {s: s for s in SPLITS}


def find_own(config: Config, vocabulary: Vocabulary | None, splits: Sequence[str]) -> Source:
    path = Path(config.datadir or "data/text").expanduser().absolute()
    if not path.exists():
        raise InputError(f"{path} does not exist. Point --datadir at a text file, or at a folder of them.")
    exact = isinstance(vocabulary.scheme, Bytes) if vocabulary else config.tokenizer == "byte"
    listed = {"archive": [path]} if is_archive(path) else _files_by_split(path)
    files = list(itertools.chain(*listed.values()))

    def write(folder: Path) -> None:
        found = _files_by_split(_top(unpack(path, folder / "unpacked"))) if is_archive(path) else listed
        if not vocabulary:  # with one, the settings are a checkpoint's, made for other files
            _refuse_idle_settings(config, found)
        _write(config, path, found, splits, folder, exact)
        shutil.rmtree(folder / "unpacked", ignore_errors=True)

    if config.tokenizer_model and not vocabulary:
        files.append(Path(config.tokenizer_model).expanduser().absolute())
        if not files[-1].is_file():
            raise InputError(f"tokenizer_model {files[-1]} does not exist. Name a sentencepiece .model file.")
    return Source(path, files, write, roles={role: len(each) for role, each in listed.items()})


def _top(folder: Path) -> Path:
    """Step past the folders that only wrap an archive's content."""
    inner = [path for path in folder.iterdir() if not is_hidden(path.name)]
    return _top(inner[0]) if len(inner) == 1 and inner[0].is_dir() else folder


def _files_by_split(path: Path) -> dict[str, list[Path]]:
    """Text that is not split already counts as `train`."""
    if not path.is_dir():
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Save the text to one, and point --datadir at that.")
        return {"train": [path]}
    files = _text_files(path)
    named: dict[str, list[Path]] = {}
    for file in files:
        words = re.split(r"[-_.]", file.relative_to(path).parts[0].lower())
        if len(splits := {_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD}) == 1:
            named.setdefault(splits.pop(), []).append(file)
    unnamed = sorted(set(files).difference(*named.values()))
    if unnamed and not ("train" in named and len(named) > 1):
        return {"train": files}
    _report_skipped("are named for no split", unnamed)
    return named


def _text_files(folder: Path) -> list[Path]:
    texts: list[Path] = []
    others: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        # A link to a folder above would never end.
        here = Path(parent).resolve()
        folders[:] = [name for name in folders if not (is_hidden(name) or here.is_relative_to((here / name).resolve()))]
        for path in (Path(parent, name) for name in names if not is_hidden(name)):
            (texts if _is_text(path) else others).append(path)
    if not texts:
        raise InputError(f"{folder} holds no text files. Point --datadir at a text file, an archive or their folder.")
    _report_skipped("are not text", sorted(others))
    return sorted(texts)


def _raise(error: OSError) -> None:
    raise error


def _is_text(path: Path) -> bool:
    if not path.is_file() or is_archive(path) or path.suffix in (".model", ".vocab"):
        return False
    if path.suffix.lower() in (".txt", ".gz") or is_json_lines(path):
        return True
    head = head_of(path)
    return b"\0" not in head or evident_encoding(head) is not None


def _report_skipped(why: str, files: Sequence[Path]) -> None:
    if files:
        logger.warning("Leaving out %d file(s) that %s, such as %s.", len(files), why, files[0])


def _refuse_idle_settings(config: Config, found: dict[str, list[Path]]) -> None:
    if len(found) == len(SPLITS) and config.held_out != Config.held_out:
        raise InputError(f"held_out has no effect, as {config.datadir} is already split in three. Leave it out.")
    if config.text_key != Config.text_key and not any(map(is_json_lines, itertools.chain(*found.values()))):
        raise InputError(f"text_key has no effect, as {config.datadir} has no file named *.jsonl. Rename the files.")


def _write(
    config: Config, path: Path, found: dict[str, list[Path]], splits: Sequence[str], folder: Path, exact: bool
) -> None:
    lacking = [split for split in splits if split not in found]
    if lacking and "train" not in found:
        raise InputError(f"{path} has no {lacking[0]} split. Add a file such as {lacking[0]}.txt.")
    for split, files in found.items():
        if split in splits or (lacking and split == "train"):
            write_blocks(folder / split, (block for file in files for block in _read(config, file, exact)))
    if "train" in found and (folder / "train").exists():
        size = (folder / "train").stat().st_size
        if not size:
            raise InputError(f"The training text in {path} is empty. Supply text, or copy the files again.")
        cut = [split for split in ("test", "valid") if split not in found]
        for shares, split in enumerate(cut, 1):
            share = int(size * config.held_out)
            start = _border(folder / "train", size - shares * share, reach=min(share // 2, BLOCK))
            move_tail(folder / "train", start, folder / split)
        if cut:
            logger.info("Holding out the end of the text: %g%% for %s.", 100 * config.held_out, " and for ".join(cut))


def _read(config: Config, path: Path, exact: bool) -> Iterator[bytes]:
    if is_json_lines(path):
        return read_json_lines(path, config.encoding, config.text_key)
    head = head_of(path)
    if re.match(rb'\s*\{.*"%s"\s*:' % re.escape(config.text_key.encode()), head):
        logger.warning("%s looks like JSON Lines, but is read as plain text. If it is, name it *.jsonl.", path)
    if not exact or config.encoding:
        return read_text(path, config.encoding)
    if (encoding := evident_encoding(head)) and encoding != "utf-8":
        logger.warning("%s is %s, and is read byte for byte. --encoding %s converts it.", path, encoding, encoding)
    return read_bytes(path)


def _border(path: Path, position: int, reach: int) -> int:
    """The last line end within `reach` before `position`; failing that a word's end, or a character's."""
    start = max(position - max(reach, 3), 0)
    with path.open("rb") as file:
        file.seek(start)
        before = file.read(position - start + 1)
    end = before[:-1].rfind(b"\n") + 1 or before[:-1].rfind(b" ") + 1 or character_start(before, len(before) - 1)
    return start + end
