"""What general compressors make of the bytes on which a model of enwik8 is scored.

    python benchmarks/compressors.py data/enwik8

zpaq and PPMd are programs: apt-get install zpaq 7zip. One that is absent is left out, with a notice.
"""

import argparse
import bz2
import lzma
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from txl.config import load_config
from txl.data import open_corpus

# The libraries behind the two commands, which write the same streams.
LIBRARIES = {"`xz -9`": partial(lzma.compress, preset=9), "`bzip2 -9`": partial(bz2.compress, compresslevel=9)}
# Each packs the file `text` into `packed.*`. By default both would start afresh partway through a long text:
# zpaq after a block of 64 MiB (`-m511` is -m5 with blocks of 2 GiB), and PPMd when its memory is full.
PROGRAMS = {
    "`zpaq -m5`": "zpaq add packed.zpaq text -m511 -threads 1",
    "PPMd (`7zz`, order 6)": "7zz a packed.7z text -m0=PPMd:o=6:mem=1g",
}


def packed(command: str, text: bytes) -> bytes:
    with TemporaryDirectory() as folder:
        Path(folder, "text").write_bytes(text)
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
        return next(Path(folder).glob("packed.*")).read_bytes()


def compressors() -> dict[str, Callable[[bytes], bytes]]:
    found = dict(LIBRARIES)
    for name, command in PROGRAMS.items():
        if shutil.which(program := command.split()[0]):
            found[name] = partial(packed, command)
        else:
            print(f"notice: {name} is left out, as {program} is not installed.", file=sys.stderr)
    return found


def timed_bpc(enwik8: Path) -> dict[str, tuple[float, float]]:
    """Minutes for both splits, and the bits that a test byte adds after the training text, which a model has read."""
    corpus = open_corpus(load_config(dataset="enwik8", datadir=str(enwik8)), splits=("train", "test"))
    byte_of = bytes(map(int, corpus.vocabulary.symbols)).ljust(256)
    splits = (corpus.split(name) for name in ("train", "test"))
    train, test = (ids[0 : len(ids)].astype("uint8").tobytes().translate(byte_of) for ids in splits)
    found = {}
    for name, compress in compressors().items():
        alone, began = len(compress(train)), time.monotonic()
        both = len(compress(train + test))
        found[name] = (time.monotonic() - began) / 60, 8 * (both - alone) / len(test)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("enwik8", type=Path, help="the corpus's file or folder")
    for label, (minutes, bits) in timed_bpc(parser.parse_args().enwik8).items():
        print(f"| {label} | {minutes:.2f} | {bits:.3f} |")
