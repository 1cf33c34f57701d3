"""From the splits' plain text to files of ids, in constant memory.

The first pass numbers symbols as they appear and counts them. The vocabulary follows from the counts, and the second
pass replaces each number by its id. The text is thus cut only once.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from txl.config import Config
from txl.data.ids.fit import misfits
from txl.data.ids.huggingface import read_tokenizer
from txl.data.ids.pieces import read_model, train_model
from txl.data.ids.schemes import Bytes, Numbering, Scheme
from txl.data.ids.stored import StoredIds, block_offsets, id_type
from txl.data.ids.vocabulary import Vocabulary, make_scheme
from txl.data.standard import STANDARD, WORD_LIST
from txl.data.text.plain import whole_lines
from txl.data.text.source import blocks_of
from txl.disk import checksum
from txl.errors import InputError

FACTS_FILE, COUNTS_FILE, OFFSETS_FILE = "corpus.json", "counts.npy", "offsets.npy"


def encode_splits(folder: Path, splits: Sequence[str], config: Config, given: Vocabulary | None) -> list[str]:
    """Replace the plain text in `folder` by ids, the vocabulary and the facts that `Corpus` reads. Return notices."""
    for split in splits:
        if not any(block.strip() for block in blocks_of(folder / split)):
            raise InputError(
                f"The {split} split of {config.datadir or config.dataset} is empty. Supply more text, "
                "or copy the files again if they were cut short."
            )
    notices: list[str] = []
    scheme = given.scheme if given else _new_scheme(config, folder, notices)
    if config.dataset == "text":
        notices += misfits(scheme, folder / splits[0], is_users=bool(config.tokenizer_model))
    numbering = Numbering()
    numbering.of(scheme.required if isinstance(scheme, Bytes) else ())
    typed = given if config.dataset == "text" and not isinstance(scheme, Bytes) else None
    tallies = {split: _number(folder / split, scheme, numbering, typed) for split in splits}
    numbering.of(scheme.required)
    tallies = {split: np.pad(tally, (0, len(numbering) - len(tally))) for split, tally in tallies.items()}

    vocabulary = given or Vocabulary(_choose_symbols(config, folder, scheme, numbering, tallies), scheme)
    id_of_number = vocabulary.ids_of(numbering).astype(id_type(len(vocabulary)))
    counts = {
        split: np.bincount(id_of_number, tally, len(vocabulary)).astype(np.int64) for split, tally in tallies.items()
    }
    facts = {
        split: {
            "bytes": (folder / split).stat().st_size,
            "text_sha256": checksum(folder / split) if config.dataset == "text" else None,
            "unknown": None if vocabulary.unknown_id is None else int(counts[split][vocabulary.unknown_id]),
            "sha256": _renumber(folder / split, scheme, id_of_number),
        }
        for split in splits
    }
    for leftover in folder.iterdir():
        if leftover.suffix != ".ids":
            leftover.unlink()
    (folder / FACTS_FILE).write_text(json.dumps(facts))
    np.save(folder / COUNTS_FILE, counts.get("train", np.zeros(len(vocabulary), np.int64)))
    for name, content in vocabulary.to_files().items():
        (folder / name).write_bytes(content)
    if config.dataset == scheme.name == "lm1b" and "train" in splits:
        train = StoredIds(folder / "train.ids", id_of_number.dtype)
        np.save(folder / OFFSETS_FILE, block_offsets(train, vocabulary.line_start))
    return notices


def users_tokenizer(config: Config) -> Path | None:
    """The file that `tokenizer_model` names, or the tokenizer.json in its folder."""
    if not config.tokenizer_model:
        if config.tokenizer == "huggingface":
            raise InputError("tokenizer huggingface needs a tokenizer.json. Name it with --tokenizer_model.")
        return None
    path = Path(config.tokenizer_model).expanduser().absolute()
    path = path / "tokenizer.json" if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"tokenizer_model {path} does not exist. Name a sentencepiece .model or a tokenizer.json.")
    return path


def _new_scheme(config: Config, folder: Path, notices: list[str]) -> Scheme:
    if config.dataset != "text":
        return make_scheme(STANDARD[config.dataset].scheme if config.dataset in STANDARD else "byte")
    if path := users_tokenizer(config):
        is_json = config.tokenizer == "huggingface" or path.suffix.lower() == ".json"
        return read_tokenizer(path) if is_json else read_model(path, notices)
    if config.tokenizer == "sentencepiece":
        return train_model(folder / "train", config.vocab_size)
    return make_scheme(config.tokenizer, config.lower_case)


def _number(path: Path, scheme: Scheme, numbering: Numbering, typed_for: Vocabulary | None) -> np.ndarray:
    """Write the numbers of a text's symbols beside it, and return how often each occurs."""
    tally = np.zeros(0, np.int64)
    with path.with_suffix(".numbers").open("wb") as file:
        for lines in whole_lines(blocks_of(path)):
            if typed_for:  # the user's prose, for a vocabulary that may come from a standard corpus
                lines = scheme.adapt(lines.decode(), typed_for.index).encode()
            numbers = scheme.number(lines, numbering)
            file.write(numbers.tobytes())
            tally = np.pad(tally, (0, len(numbering) - len(tally))) + np.bincount(numbers, minlength=len(numbering))
    return tally


def _renumber(path: Path, scheme: Scheme, id_of_number: np.ndarray) -> str:
    path.unlink()
    digest = hashlib.sha256()
    with path.with_suffix(".ids").open("wb") as file:
        for block in blocks_of(path.with_suffix(".numbers")):
            ids = id_of_number.take(np.frombuffer(block, np.uint8 if isinstance(scheme, Bytes) else np.uint32))
            file.write(ids.data)
            digest.update(ids.data)
    return digest.hexdigest()


def _choose_symbols(
    config: Config, folder: Path, scheme: Scheme, numbering: Numbering, tallies: dict[str, np.ndarray]
) -> list[str]:
    """The vocabulary's symbols, by falling count and then by first appearance."""
    if config.dataset == "lm1b":
        return _listed_words(folder / WORD_LIST, scheme)
    symbols = list(numbering)
    standard = STANDARD.get(config.dataset)
    counts = np.sum([tallies[split] for split in (standard.counted if standard else ["train"])], axis=0)
    order = np.argsort(-counts, kind="stable")
    if standard:
        chosen = dict.fromkeys([*scheme.required, *(symbols[number] for number in order if counts[number])])
        if len(chosen) < len(symbols):  # the authors' loader would stop here; only an unofficial copy gets so far
            chosen.setdefault("<unk>")
        return list(chosen)
    if scheme.name == "word":
        special = numbering.of(scheme.required)
        words = order[(counts[order] >= config.min_freq) & ~np.isin(order, special)]
        kept = np.sort([*special, *words[: config.vocab_size - len(special) if config.vocab_size else None]])
        counts[numbering["<unk>"]] += counts.sum() - counts[kept].sum()
        order = kept[np.argsort(-counts[kept], kind="stable")]
    return [symbols[number] for number in order]


def _listed_words(path: Path, scheme: Scheme) -> list[str]:
    lines = path.read_bytes().decode().split("\n")
    words = dict.fromkeys(line.split()[0] for line in lines if line.strip())
    for symbol in scheme.required:
        if symbol not in words:
            raise InputError(f"{WORD_LIST} lacks {symbol}. Add a line with it, or use the official file.")
    return list(words)
