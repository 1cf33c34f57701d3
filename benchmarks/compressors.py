"""What general compressors make of the bytes on which a model of enwik8 is scored."""

import bz2
import lzma
from functools import partial
from pathlib import Path

from txl.config import load_config
from txl.data import open_corpus

# The libraries behind the two commands, which write the same streams.
COMPRESSORS = {"xz -9": partial(lzma.compress, preset=9), "bzip2 -9": partial(bz2.compress, compresslevel=9)}


def compressed_bpc(enwik8: Path) -> dict[str, float]:
    """Bits for each test byte: alone, and as what they add after the training text, which a model has read too."""
    corpus = open_corpus(load_config(dataset="enwik8", datadir=str(enwik8)), splits=("train", "test"))
    byte_of = bytes(map(int, corpus.vocabulary.symbols)).ljust(256)
    splits = (corpus.split(name) for name in ("train", "test"))
    train, test = (ids[0 : len(ids)].astype("uint8").tobytes().translate(byte_of) for ids in splits)
    bpc = {}
    for name, compress in COMPRESSORS.items():
        bpc[f"`{name}`"] = 8 * len(compress(test)) / len(test)
        bpc[f"`{name}`, after the training text"] = 8 * (len(compress(train + test)) - len(compress(train))) / len(test)
    return bpc
