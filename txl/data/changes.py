"""Whether a corpus is still the one that a run began on. `progress` is a checkpoint's."""

import logging
from collections.abc import Mapping
from typing import Any

from txl.config import Config
from txl.data.corpus import Corpus, open_corpus
from txl.data.files.listing import HIDDEN, NOT_TEXT
from txl.data.notices import listed
from txl.errors import InputError

logger = logging.getLogger(__name__)


def report_changes(corpus: Corpus, config: Config, trained: Config, progress: Mapping[str, Any]) -> None:
    """Give a notice if `corpus`, opened with `config` to be scored, is not what the run that `trained` held out."""
    splits = [split for split in corpus.splits if split != "train"]
    if not splits or any(getattr(config, f"{s}_files") not in ((), getattr(trained, f"{s}_files")) for s in splits):
        return  # the user has chosen the text file by file
    comparable = config.dataset == trained.dataset and "corpus" in progress
    change = _change(corpus, config, progress) if comparable else ""
    if change and config.datadir == trained.datadir:
        logger.warning("The corpus has changed since training: %s. The score may not compare with the run's.", change)
    elif change and not (progress.get("texts") and not _changed_splits(corpus, progress["texts"])):
        logger.warning("This corpus is another than in training, or has changed since: %s.", change)
    if (change or not comparable) and (cut := [split for split in splits if split in corpus.report.cut]):
        logger.warning(
            "The %s split is only %s. `txl eval --file` scores all of a file.", cut[0], corpus.report.origin(cut[0], 1)
        )


def _change(corpus: Corpus, config: Config, progress: Mapping[str, Any]) -> str:
    if texts := progress.get("texts"):
        if changed := _changed_splits(corpus, texts):
            return "; ".join(changed)
        same_files = config.dataset != "text" or texts["files"] == corpus.record["files"]
        return "" if same_files else f"its files differ, though the {' and '.join(corpus.splits)} split is the same"
    # An earlier txl kept only the fingerprint of all three splits. A standard corpus has its own check, by size.
    if config.dataset not in ("text", "demo"):
        return ""
    try:
        whole = open_corpus(config, corpus.vocabulary)
    except InputError:
        return "it no longer has the three splits that the run had"
    if whole.fingerprint == progress["corpus"]:
        return ""
    return "; ".join(["its ids are not the run's", *_read_otherwise(whole)])


def what_changed(corpus: Corpus | None, progress: Mapping[str, Any]) -> str:
    """Sentences to append to the refusal to resume on `corpus`, without the last full stop."""
    if corpus is None:
        return ""
    if texts := progress.get("texts"):
        changed = _changed_splits(corpus, texts)
        return f": {'; '.join(changed)}" if changed else ": the text is the same, but it is cut into other tokens"
    if not (reading := _read_otherwise(corpus)):
        return ""
    return (
        f". If the files are the same, what changed is how they are read: {'; '.join(reading)}. "
        f"The run's scores so far are then of the wrong text. Today's reading is:\n{corpus.summary()}"
    )


def _changed_splits(corpus: Corpus, texts: Mapping[str, Any]) -> list[str]:
    pairs = ((split, texts[split], corpus.record[split]) for split in corpus.splits if split in texts)
    return [
        f"the {split} split had {then['bytes']:,} bytes and now has "
        + ("as many of other text" if then["bytes"] == now["bytes"] else f"{now['bytes']:,}")
        for split, then, now in pairs
        if then["digest"] != now["digest"]
    ]


def _read_otherwise(corpus: Corpus) -> list[str]:
    """Where the txl that kept no record of the splits may have read this corpus wrongly."""
    report = corpus.report
    names = [name for each in report.files.values() for name in each]
    found = []
    if left_out := [name for name, why in report.left_out.items() if why != HIDDEN and not why.startswith(NOT_TEXT)]:
        found.append(f"txl no longer takes {listed(left_out)} for data")
    if binary := [name for name, why in report.left_out.items() if why.startswith(NOT_TEXT) and name.endswith(".bin")]:
        found.append(f"it no longer takes {listed(binary)} for text")
    lines = (".jsonl", ".ndjson", ".jsonlines", ".json")
    if records := [name for name in report.formats if not name.lower().removesuffix(".gz").endswith(lines)]:
        found.append(f"it now reads only the text of the records in {listed(records, 3)}")
    if packed := [name for name in names if name.lower().endswith((".bz2", ".xz", ".zst"))]:
        found.append(f"it now decompresses {listed(packed, 3)}")
    simple = all(names == [f"{split}.txt"] for split, names in report.files.items())
    if corpus.is_own and len(names) > 1 and not simple:
        found.append("it now finds splits by name at any depth, and not in titles")
    return found
