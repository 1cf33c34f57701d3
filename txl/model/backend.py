"""How a model computes, as opposed to what."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Backend:
    product_dtype: str = "float32"  # of matrix products; everything else is float32
    kernels: Path | None = None  # the built C++ kernels, on CPU
    dropout_seed: int | None = None  # set on cards, which use MindSpore's own dropout
    recompute: bool = False
