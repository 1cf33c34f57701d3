"""Dropout that a resumed run repeats exactly.

On CPU a mask is a pure function of a stream's key, the site and the element's index. The keys come with the
batch and derive from (seed, step, stream), so nothing has to be saved, and ranks and chunks change nothing.
"""

import zlib

import numpy as np
from mindspore import Tensor, nn, ops

from txl.kernels import operators
from txl.model.backend import Backend

_BLOCK = 1 << 15  # elements hashed at a time, to stay in the CPU's cache


class Dropout(nn.Cell):
    """Drops nothing when there are no keys, as in evaluation."""

    def __init__(self, rate: float, site: str, backend: Backend, stream_axis: int = 0) -> None:
        super().__init__(auto_prefix=False)
        self.active = rate > 0
        self.stateful = backend.dropout_seed is not None
        number = site_number(site)
        if backend.dropout_seed is not None:
            # A seed of 0 would mean "seed from the clock".
            self.drop = ops.Dropout(1.0 - rate, max(1, backend.dropout_seed), max(1, number))
        elif self.active and backend.kernels and stream_axis == 0:
            self.drop = WithDropout(operators.dropout(backend.kernels), rate, site)
        elif self.active:
            self.drop = _keyed_dropout(rate, number, stream_axis)

    def construct(self, x: Tensor, keys_B: Tensor | None) -> Tensor:
        if keys_B is None or not self.active:
            return x
        if self.stateful:
            return self.drop(x)[0]
        return self.drop(x, keys_B)


class WithDropout(nn.Cell):
    """Calls a C++ kernel that includes a dropout. The last argument is the keys, or None to drop nothing."""

    def __init__(self, kernel: ops.Custom, rate: float, site: str, *constants: float) -> None:
        super().__init__(auto_prefix=False)
        self.kernel = kernel
        self.dropping = operators.constants(site_number(site), rate, *constants)
        self.keeping = operators.constants(0, 0, *constants)
        self.no_keys = Tensor(np.zeros(1, np.int32))

    def construct(self, *inputs: Tensor | None) -> Tensor:
        if inputs[-1] is None:
            return self.kernel(*inputs[:-1], self.no_keys, self.keeping)
        return self.kernel(*inputs, self.dropping)


def site_number(site: str) -> int:
    return zlib.crc32(site.encode()) >> 1


def drop(x: np.ndarray, keys_B: np.ndarray, rate: float, site: int) -> np.ndarray:
    """The definition of the CPU mask, for `x` with one stream on each row of its first axis."""
    seeds_B = _mix(keys_B.astype(np.uint32) + np.uint32(site * 0x85EBCA6B % 2**32))
    threshold, scale = np.uint32(int(rate * 2**32)), np.float32(1 / (1 - rate))
    source = x.reshape(len(x), -1)
    result = np.empty_like(source)
    for first in range(0, source.shape[1], _BLOCK):
        block = slice(first, min(first + _BLOCK, source.shape[1]))
        counters = np.arange(block.start, block.stop, dtype=np.uint32) * np.uint32(0x9E3779B9)
        for stream, seed in enumerate(seeds_B):
            kept = _mix(counters + seed) >= threshold
            with np.errstate(invalid="ignore", over="ignore"):  # the loss scale deals with an overflowed gradient
                np.multiply(source[stream, block], kept * scale, out=result[stream, block])
    return result.reshape(x.shape)


def _mix(x: np.ndarray) -> np.ndarray:
    """Scramble 32 bits, in place."""
    x ^= x >> 16
    x *= np.uint32(0x7FEB352D)
    x ^= x >> 15
    x *= np.uint32(0x846CA68B)
    x ^= x >> 16
    return x


def _keyed_dropout(rate: float, site: int, stream_axis: int) -> ops.Custom:
    # MindSpore's operators that take a seed and an offset have no CPU kernel, so the graph calls NumPy.
    def apply(x: np.ndarray, keys_B: np.ndarray) -> np.ndarray:
        dropped = drop(x.swapaxes(0, stream_axis), keys_B, rate, site)
        return np.ascontiguousarray(dropped.swapaxes(0, stream_axis))

    def like_x(x: object, keys_B: object) -> object:
        return x

    backward = ops.Custom(apply, like_x, like_x, "pyfunc")

    def bprop(x: Tensor, keys_B: Tensor, out: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return backward(gradient, keys_B), ops.zeros_like(keys_B)

    return ops.Custom(apply, like_x, like_x, "pyfunc", bprop=bprop)
