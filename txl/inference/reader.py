"""Feeds text to a model with frozen weights, segment by segment."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from txl.config import Span
from txl.data.batches.streams import Readable, Segment, Stream, Tails, cut_segment, spread
from txl.errors import InputError
from txl.model.cache import Cache, Prime
from txl.model.transformer import MemTransformerLM
from txl.runtime.entry import EntryCell


class BaseReader(ABC):
    """Reads `streams` streams side by side, and keeps the time spent on compiling apart."""

    def __init__(self, model: MemTransformerLM, span: Span, streams: int) -> None:
        self.model, self.span, self.streams = model, span, streams
        self.compile_seconds = 0.0
        self._compiled: set[tuple[object, ...]] = set()

    @abstractmethod
    def begin(self) -> None:
        """Start on a new text."""

    @abstractmethod
    def segment_losses(self, segment: Segment, tail_rows: Sequence[np.ndarray]) -> Tensor:
        """Score the next segment, and move past it."""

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
            yield segment, np.where(segment.real_BT, self.segment_losses(segment, tails.rows(segment)).asnumpy(), 0)

    def _call(self, cell: nn.Cell, *arrays: np.ndarray | Tensor) -> Any:
        inputs = [Tensor(array) if isinstance(array, np.ndarray) else array for array in arrays]
        graph = (id(cell), *(array.shape for array in arrays))
        if graph not in self._compiled and ms.get_context("mode") == ms.GRAPH_MODE:
            began = time.perf_counter()
            cell.compile(*inputs)
            self._compiled.add(graph)
            self.compile_seconds += time.perf_counter() - began
        return cell(*inputs)


class Reader(BaseReader):
    """Holds the cache of `streams` streams. It has its own memory, so it never disturbs training."""

    def __init__(self, model: MemTransformerLM, span: Span, streams: int) -> None:
        super().__init__(model, span, streams)
        self.cache = Cache(model, span, streams)
        self._prime, self._losses = Prime(self.cache), _Losses(self.cache)
        self._cursor = 0

    def begin(self) -> None:
        """Start on a new text, with the model's present weights."""
        self._call(self._prime)
        self._cursor = 0

    def segment_losses(self, segment: Segment, tail_rows: Sequence[np.ndarray]) -> Tensor:
        return self.run(self._losses, segment, segment.targets_BT, *tail_rows)

    def run(self, cell: nn.Cell, segment: Segment, *more: np.ndarray) -> Tensor:
        """Call a Cell that takes the cache's arguments and then `more`, and move past the segment."""
        cursor = np.array([self._cursor], np.int32)
        self._cursor = (self._cursor + int(segment.length_B.max())) % self.cache.slots
        return self._call(cell, segment.tokens_BQ, segment.position_B, segment.length_B, cursor, *more)


class Inspector(Reader):
    """Gives the model's outputs at every position of one text."""

    def __init__(self, model: MemTransformerLM, span: Span) -> None:
        super().__init__(model, span, 1)
        self.hidden_states, self.log_probs = self.cache, _LogProbs(self.cache)

    def read(self, output: nn.Cell, ids: np.ndarray) -> np.ndarray:
        """One row for each id. `output` is `hidden_states` or `log_probs`."""
        text, streams, rows = np.append(ids, 0), [Stream(0, len(ids) + 1)], []  # the last id needs a target too
        self.begin()
        for position in range(0, len(ids), self.span.tgt_len):
            segment = cut_segment(text, streams, self.span, position, self.span.tgt_len)
            rows.append(self.run(output, segment).asnumpy()[0])
        return np.concatenate(rows)[: len(ids)]


class _LogProbs(nn.Cell):
    def __init__(self, cache: Cache) -> None:
        super().__init__(auto_prefix=False)
        self.cache, self.softmax = cache, cache.model.softmax

    def construct(self, tokens_BQ: Tensor, position_B: Tensor, length_B: Tensor, cursor: Tensor) -> Tensor:
        return self.softmax.log_probs(self.cache(tokens_BQ, position_B, length_B, cursor))


class _Losses(EntryCell):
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
