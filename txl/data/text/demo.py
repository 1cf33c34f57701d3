"""The embedded corpus: the top-level modules of the running Python's standard library."""

import io
import sys
import sysconfig
from pathlib import Path

from txl.data.files.names import SPLITS
from txl.data.report import Report
from txl.data.text.source import Source, write_blocks
from txl.errors import InputError

PASSAGE_BYTES = 8192
# Modules differ a lot in style. Dealing out passages in turn gives each split its share of every kind.
DEAL = ("train",) * 9 + ("valid",) + ("train",) * 9 + ("test",)


def find_demo() -> Source:
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(path for path in library.glob("*.py") if path.stem in sys.stdlib_module_names)
    if not files:
        raise InputError(f"The demo corpus is Python's own source, which {library} lacks. Use --dataset text.")

    def write(folder: Path) -> Report:
        text = io.BytesIO(b"".join(path.read_bytes() for path in files))
        passages = list(iter(lambda: text.read(PASSAGE_BYTES) + text.readline(), b""))
        for split in SPLITS:
            write_blocks(folder / split, (each for at, each in enumerate(passages) if DEAL[at % len(DEAL)] == split))
        return Report()

    origin = [f"passages of {len(files)} of Python's modules"]
    return Source(None, files, write, known=Report({split: origin for split in SPLITS}))
