"""A corpus as ids: found, downloaded, encoded and cached as needed."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from txl.config import Config
from txl.config.cache import cache_folder
from txl.data.ids.cache import prepared
from txl.data.ids.encode import COUNTS_FILE, FACTS_FILE, OFFSETS_FILE, encode_splits
from txl.data.ids.stored import Ids, ShuffledSentences, StoredIds, id_type
from txl.data.ids.vocabulary import MODEL_FILE, SYMBOLS_FILE, Vocabulary
from txl.data.standard import STANDARD, WORD_LIST
from txl.data.text.demo import find_demo
from txl.data.text.official import find_standard
from txl.data.text.own import find_own
from txl.data.text.source import SPLITS, Source
from txl.errors import InputError

logger = logging.getLogger(__name__)


class Corpus:
    """The ids of a corpus's splits, and their vocabulary."""

    def __init__(self, folder: Path, dataset: str, source: Path | None, vocabulary: Vocabulary | None) -> None:
        stored = (folder / name for name in (SYMBOLS_FILE, MODEL_FILE) if (folder / name).exists())
        self.vocabulary = vocabulary or Vocabulary.from_files({path.name: path.read_bytes() for path in stored})
        # Free of "..", which would depend on the working folder. A link keeps its name, which tells its format.
        self.source = str(source.parent.resolve() / source.name) if source else None
        self.counts: np.ndarray = np.load(folder / COUNTS_FILE)  # of each id in training; zeros without that split
        self._dataset = dataset
        self._facts = json.loads((folder / FACTS_FILE).read_text())
        self._ids = {name: StoredIds(folder / f"{name}.ids", id_type(len(self.vocabulary))) for name in self._facts}
        self._offsets = np.load(folder / OFFSETS_FILE) if (folder / OFFSETS_FILE).exists() else None

    @property
    def fingerprint(self) -> str:
        """Of the vocabulary and the opened splits' ids, so the same for the same text in any layout or place."""
        parts = [self.vocabulary.fingerprint, *(name + facts["sha256"] for name, facts in self._facts.items())]
        return hashlib.sha256("".join(parts).encode()).hexdigest()

    def split(self, name: str) -> Ids:
        return self._ids[name]

    def epoch(self, seed: int, epoch: int) -> Ids:
        """The training ids of one epoch. Only lm1b is shuffled."""
        if self._offsets is None:
            return self.split("train")
        return ShuffledSentences(self.split("train"), self._offsets, self.vocabulary.line_start, seed, epoch)

    def byte_count(self, name: str) -> int | None:
        """The UTF-8 size of a split of own text, for bits per byte."""
        return self._facts[name]["bytes"] if self._dataset == "text" else None

    def unknown_share(self, name: str) -> float | None:
        """The share of a split's tokens that are the unknown symbol, if the vocabulary has one."""
        unknown = self._facts[name]["unknown"]
        return None if unknown is None else unknown / max(len(self.split(name)), 1)

    def _differences(self) -> list[str]:
        """How this copy of a standard corpus differs in size from the official one."""
        standard = STANDARD.get(self._dataset)
        if not standard or standard.scheme != self.vocabulary.scheme.name:
            return []
        found = []
        for name in self._facts.keys() & standard.sizes.keys():
            size, unit = (self._facts[name]["bytes"], "bytes") if standard.raw else (len(self.split(name)), "tokens")
            if abs(size - standard.sizes[name]) > 2 * standard.raw:  # the authors' files differ by spaces at the ends
                found.append(f"{size:,} {unit} in {name}, not {standard.sizes[name]:,}")
        if abs(len(self.vocabulary) - standard.n_token) > (self._dataset == "lm1b"):  # with or without </S>
            found.append(f"{len(self.vocabulary):,} symbols, not {standard.n_token:,}")
        return sorted(found)


def open_corpus(
    config: Config, vocabulary: Vocabulary | None = None, *, splits: Sequence[str] = SPLITS, download: bool = False
) -> Corpus:
    """The corpus that `config` names, prepared now unless it is in the cache.

    Given a vocabulary, it encodes with that one and needs only `splits`. A missing standard corpus is downloaded
    into the default data/DATASET, and with `download` into any `datadir`.
    """
    needed = [split for split in SPLITS if split in splits or not vocabulary]
    try:
        source = _find(config, vocabulary, needed, download)

        def build(folder: Path) -> None:
            logger.info("Preparing %s%s", config.dataset, f" from {source.path}" if source.path else "")
            source.write(folder)
            encode_splits(folder, needed, config, vocabulary)

        folder = prepared(source.files, [needed, source.roles, _id_settings(config, vocabulary)], build)
        corpus = Corpus(folder, config.dataset, source.path, vocabulary)
    except OSError as error:
        raise InputError(
            f"The corpus could not be prepared: {error}. Its files must be readable, and the cache "
            f"{cache_folder('corpora')} writable and with room to spare; TXL_CACHE moves the cache."
        ) from error
    if differences := corpus._differences():
        logger.warning(
            "This copy of %s differs from the official one (%s), so scores will not compare with published ones.",
            config.dataset,
            "; ".join(differences),
        )
    return corpus


def _find(config: Config, vocabulary: Vocabulary | None, splits: list[str], download: bool) -> Source:
    if config.dataset == "demo":
        return find_demo()
    if config.dataset == "text":
        return find_own(config, vocabulary, splits)
    return find_standard(
        config, [*splits, WORD_LIST] if config.dataset == "lm1b" and not vocabulary else splits, download
    )


def _id_settings(config: Config, vocabulary: Vocabulary | None) -> list[object]:
    """All that decides the ids, besides the files."""
    reading: list[object] = [config.dataset, config.encoding, config.text_key, config.held_out]
    if vocabulary:
        return [*reading, vocabulary.fingerprint]
    return [*reading, config.tokenizer, config.vocab_size, config.min_freq, config.lower_case]
