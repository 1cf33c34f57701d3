"""Finding a preset or a settings file, and reading its YAML as text values."""

import codecs
from pathlib import Path
from typing import Any

import yaml

from txl.config.values import nearest_hint
from txl.errors import InputError

MOST_BYTES = 64 * 1024
MOST_DEPTH = 4
SUFFIXES = (".yaml", ".yml")
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def presets() -> dict[str, Path]:
    """Each preset's file. A wheel carries the checkout's configs/ inside this package."""
    here = Path(__file__).resolve().parent
    folder = here / "presets" if (here / "presets").is_dir() else here.parent.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_settings(name: str, beside: Path | None = None) -> Path:
    """The file that `name` means: a path (from the folder `beside`, if given), else a preset."""
    path = (beside or Path()) / Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    known = presets()
    stem = name.removesuffix(".yaml").replace("-", "_").lower()
    for preset in (stem, f"{stem}_base", f"{stem}_small"):
        if preset in known:
            return known[preset]
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a settings file, such as a run's config.yaml.")
    if path.suffix in SUFFIXES:
        raise InputError(f"The settings file {path} does not exist. The presets are: {', '.join(known)}.")
    raise InputError(f"{name!r} is no preset or file.{nearest_hint(name, known)} The presets are: {', '.join(known)}.")


def read_settings(path: Path) -> dict[str, Any]:
    """The file's keys, each with its text or list of texts. YAML's own guesses at types are never used."""
    text = _read_text(path)
    try:
        _check_depth(text)
        documents = [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value]
        if not documents:
            raise InputError("it holds no settings.")
        for later in documents[1:]:
            _check_is_commentary(later)
        return _entries(documents[0])
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark if error.context and "scanning" in error.context else error.problem_mark
        where = f"line {mark.line + 1}: " if mark else ""
        raise InputError(f"{path}: {where}{error.problem}. Write one `key: value` a line, unindented.") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not a YAML text file: {str(error).splitlines()[0]}.") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if len(raw) > MOST_BYTES:
        raise InputError(f"{path} is over {MOST_BYTES // 1024} KiB, so it is not a settings file.")
    encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if raw.startswith(mark)), "utf-8-sig")
    # Another encoding does no harm in a comment. In a value, `_text` refuses the replacement character.
    text = raw.decode(encoding, errors="replace")
    if text.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run: git lfs pull")
    if text.lstrip().lower().startswith(("<!doctype", "<html")):
        raise InputError(f"{path} is a web page, not a settings file. Download the raw file.")
    return text.replace("\t", " ")  # PyYAML refuses tabs even before a comment


def _check_depth(text: str) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MOST_DEPTH:
            raise InputError(f"it nests more than {MOST_DEPTH} deep. Settings are flat: one `key: value` a line.")


def _check_is_commentary(document: yaml.Node) -> None:
    """ModelZoo's later documents hold help texts and allowed choices. A setting there must not be lost in silence."""
    for key, value in _entries(document).items():
        if isinstance(value, str) and (value.lower() in ("true", "false") or _is_number(value)):
            raise InputError(f"{key} comes after a `---` line, where settings are not read. Remove that line.")


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _entries(document: yaml.Node) -> dict[str, Any]:
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"line {_line(document)}: write one `key: value` a line, with a space after the colon.")
    entries: dict[str, Any] = {}
    for key_node, node in document.value:
        key = _text(key_node, "a key")
        if key in entries:
            raise InputError(f"line {_line(key_node)}: {key} is given twice. Keep one.")
        is_list = isinstance(node, yaml.SequenceNode)
        entries[key] = [_text(item, key) for item in node.value] if is_list else _text(node, key)
    return entries


def _text(node: yaml.Node, owner: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise InputError(f"line {_line(node)}: {owner} is nested. Settings are flat: one `key: value` a line.")
    if "\N{REPLACEMENT CHARACTER}" in node.value:
        raise InputError(f"line {_line(node)} is not UTF-8. Save the file as UTF-8.")
    return str(node.value)


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
