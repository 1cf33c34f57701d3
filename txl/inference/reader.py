"""Feeds text to a model with frozen weights, segment by segment."""

import time
from collections.abc import Iterator, Sequence

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from txl.config import Span
from txl.data.streams import Readable, Segment, Stream, Tails, cut_segment, spread
from txl.errors import InputError
from txl.model.cache import Cache, Prime
from txl.model.transformer import MemTransformerLM


class Reader:
    """Holds the cache of `streams` streams. It has its own memory, so it never disturbs training."""

    def __init__(self, model: MemTransformerLM, span: Span, streams: int) -> None:
        self.model, self.span, self.streams = model, span, streams
        self.cache = Cache(model, span, streams)
        self.compile_seconds = 0.0
        self._prime, self._losses = Prime(self.cache), _Losses(self.cache)
        self._compiled: set[tuple[object, ...]] = set()
        self._cursor = 0

    def begin(self) -> None:
        """Start on a new text, with the model's present weights."""
        self._call(self._prime)
        self._cursor = 0

    def run(self, cell: nn.Cell, segment: Segment, *more: np.ndarray) -> Tensor:
        """Call a Cell that takes the cache's arguments and then `more`, and move past the segment."""
        cursor = np.array([self._cursor], np.int32)
        self._cursor = (self._cursor + int(segment.length_B.max())) % self.cache.slots
        return self._call(cell, segment.tokens_BQ, segment.position_B, segment.length_B, cursor, *more)

    def losses(
        self, ids: Readable, streams: Sequence[Stream], most_segments: int | None = None, tails: Tails | None = None
    ) -> Iterator[tuple[Segment, np.ndarray]]:
        """Each segment of the streams, from empty memory, with its targets' losses: [B, T], 0 for padding."""
        span = self.span
        positions = range(0, max(stream.targets for stream in streams), span.tgt_len)[:most_segments]
        sample = (cut_segment(ids, streams, span, positions[n], span.tgt_len) for n in spread(len(positions)))
        tails = tails or Tails.fitted(self.model.architecture.cutoffs, sample)
        self.begin()
        for position in positions:
            segment = cut_segment(ids, streams, span, position, span.tgt_len)
            losses_BT = self.run(self._losses, segment, segment.targets_BT, *tails.rows(segment)).asnumpy()
            yield segment, np.where(segment.real_BT, losses_BT, 0)

    def _call(self, cell: nn.Cell, *arrays: np.ndarray) -> Tensor:
        inputs = [Tensor(array) for array in arrays]
        graph = (id(cell), *(array.shape for array in arrays))
        if graph not in self._compiled and ms.get_context("mode") == ms.GRAPH_MODE:
            began = time.perf_counter()
            cell.compile(*inputs)
            self._compiled.add(graph)
            self.compile_seconds += time.perf_counter() - began
        return cell(*inputs)


class _Losses(nn.Cell):
    def __init__(self, cache: Cache) -> None:
        super().__init__(auto_prefix=False)
        self.cache, self.softmax = cache, cache.model.softmax

    def construct(
        self, tokens_BQ: Tensor, position_B: Tensor, length_B: Tensor, cursor: Tensor, targets_BT: Tensor, *rows: Tensor
    ) -> Tensor:
        return self.softmax(self.cache(tokens_BQ, position_B, length_B, cursor), targets_BT, rows)


def token_losses(model: MemTransformerLM, tokens: np.ndarray) -> np.ndarray:
    """The loss in nats of each id but a row's first: [B, n] -> [B, n - 1].

    Rows are read in segments of the model's tgt_len, with memory carried from empty, and no dropout.
    """
    ids = np.asarray(tokens.asnumpy() if isinstance(tokens, Tensor) else tokens)
    if ids.ndim != 2 or ids.shape[0] < 1 or ids.shape[1] < 2 or ids.dtype.kind not in "iu":
        raise InputError(f"tokens must be integers of shape [streams, 2 or more], not {ids.dtype} {list(ids.shape)}.")
    if ids.min() < 0 or ids.max() >= model.architecture.n_token:
        raise InputError(f"tokens must lie from 0 to {model.architecture.n_token - 1}, not {ids.min()} to {ids.max()}.")
    rows, length = ids.shape
    streams = [Stream(row * length, (row + 1) * length) for row in range(rows)]
    parts = [losses for _, losses in Reader(model, model.span, rows).losses(ids.ravel(), streams)]
    return np.concatenate(parts, axis=1)[:, : length - 1]
