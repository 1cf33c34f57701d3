"""Writing a safetensors file from arrays that lie in parts.

The library wants each array whole, and joining a word table's clusters and moments would take gigabytes.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np


class InParts(NamedTuple):
    """An array, as its rows in order."""

    shape: tuple[int, ...]
    parts: Sequence[np.ndarray]

    def whole(self) -> np.ndarray:
        return np.concatenate([part.ravel() for part in self.parts]).reshape(self.shape)


def write_tensors(arrays: Mapping[str, np.ndarray | InParts], path: Path) -> None:
    split = {name: x if isinstance(x, InParts) else InParts(np.shape(x), [np.asarray(x)]) for name, x in arrays.items()}
    names = sorted(split, key=lambda name: (-split[name].parts[0].itemsize, name))  # so that each is aligned
    header, end = {}, 0
    for name in names:
        shape, parts = split[name]
        start, end, dtype = end, end + sum(part.nbytes for part in parts), parts[0].dtype
        kind = "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        header[name] = {"dtype": kind, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for part in (part for name in names for part in split[name].parts):
            file.write(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).data)
