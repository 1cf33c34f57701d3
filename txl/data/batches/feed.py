"""What one training step reads, and the GeneratorDataset that deals it out to the ranks."""

from typing import Any, NamedTuple

import numpy as np

from txl.config import Config, training_span
from txl.config.span import fed_span
from txl.data.batches.streams import (
    Readable,
    Rolled,
    Segment,
    Tails,
    Timetable,
    cut_segment,
    deal,
    pick,
    spread,
    training_streams,
)
from txl.data.corpus import Corpus


class Chunk(NamedTuple):
    """The text of one forward and backward pass. The compiled step takes these columns, in this order."""

    tokens_BQ: np.ndarray
    targets_BT: np.ndarray
    position_B: np.ndarray
    length_B: np.ndarray
    weight_BT: np.ndarray  # 1 / (the step's targets over all ranks and chunks), and 0 for padding
    dropout_keys_B: np.ndarray
    shared_key_1: np.ndarray  # for dropout that all streams share
    negatives_S: np.ndarray  # for sample_softmax
    tail_rows: list[np.ndarray]

    def columns(self) -> list[np.ndarray]:
        return [*self[:-1], *self.tail_rows]  # type: ignore[list-item]


class Feed:
    """Each rank owns whole streams, so that its memory is always the text just before."""

    def __init__(self, config: Config, corpus: Corpus, ranks: int = 1) -> None:
        self.config, self.corpus, self.ranks = config, corpus, ranks
        self.span = fed_span(config, training_span(config))
        self.streams = training_streams(len(corpus.epoch(config.seed, 0)), config.batch_size)
        self.timetable = self._timetable()
        # [rank, chunk, row] -> the stream's number, or -1 for a spare row
        self.stream_numbers = (
            deal(config.batch_size, ranks * config.batch_chunk).reshape(config.batch_chunk, ranks, -1).swapaxes(0, 1)
        )
        self._reading = self._timetable()  # the dataset's thread runs ahead of the trainer, so it has its own
        self._epoch: tuple[int, Readable] | None = None
        steps = spread(-(-self.timetable.targets // config.tgt_len))
        groups = self.stream_numbers.reshape(ranks * config.batch_chunk, -1)
        self.tails = Tails.fitted(config.cutoffs, (self._segment(step, group) for step in steps for group in groups))

    def chunks(self, step: int, rank: int = 0) -> list[Chunk]:
        """This rank's part of the step that follows `step` finished ones."""
        config = self.config
        rng = np.random.default_rng([config.seed, step, 0])
        keys = rng.integers(-(2**31), 2**31, 1 + config.batch_size).astype(np.int32)
        size = len(self.corpus.vocabulary)
        log_uniform = np.exp(rng.random(max(1, config.sample_softmax)) * np.log(size + 1))
        negatives_S = np.minimum(log_uniform.astype(np.int32) - 1, size - 1)
        weight = np.float32(1 / (self._reading.place(step).length * config.batch_size))
        chunks = []
        for numbers in self.stream_numbers[rank]:
            segment = self._segment(step, numbers)
            chunks.append(
                Chunk(
                    *segment,
                    segment.real_BT * weight,
                    keys[1 + numbers],
                    keys[:1],
                    negatives_S,
                    self.tails.rows(segment),
                )
            )
        return chunks

    def dataset(self, steps: range, rank: int) -> Any:
        """One pass over `steps`. Shards are dealt in turn, so index step * ranks + rank reaches that rank."""
        from mindspore.dataset import GeneratorDataset

        rows = _Rows(self, steps)
        names = [f"column_{n}" for n in range(len(rows[0]))]
        return GeneratorDataset(
            rows, names, shuffle=False, num_shards=self.ranks, shard_id=rank, python_multiprocessing=False
        )

    def _timetable(self) -> Timetable:
        config = self.config
        return Timetable(self.streams[0].targets, config.tgt_len, config.seed if config.varlen else None)

    def _segment(self, step: int, numbers: np.ndarray) -> Segment:
        place = self._reading.place(step)
        if self._epoch is None or self._epoch[0] != place.epoch:
            ids, rng = (
                self.corpus.epoch(self.config.seed, place.epoch),
                np.random.default_rng([self.config.seed, place.epoch, 1]),
            )
            self._epoch = place.epoch, Rolled(ids, self.streams, rng) if self.config.roll else ids
        return cut_segment(self._epoch[1], pick(self.streams, numbers), self.span, place.position, place.length)


def tokens_in_run(config: Config, size: int) -> tuple[int, float]:
    """The tokens that a whole run trains on, and its epochs, if the training split has `size` ids."""
    targets = training_streams(size, config.batch_size)[0].targets
    if config.varlen:  # whose segments are a fortieth shorter, on average
        read = int(config.max_step * config.tgt_len * 0.975)
    else:
        place = Timetable(targets, config.tgt_len).place(config.max_step)
        read = place.epoch * targets + place.position
    return read * config.batch_size, read / targets


class _Rows:
    def __init__(self, feed: Feed, steps: range) -> None:
        self.feed, self.steps = feed, steps

    def __len__(self) -> int:
        return len(self.steps) * self.feed.ranks

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        offset, rank = divmod(int(index), self.feed.ranks)
        return tuple(column for chunk in self.feed.chunks(self.steps[offset], rank) for column in chunk.columns())

    def __deepcopy__(self, memo: object) -> "_Rows":
        return self  # MindSpore copies a dataset's source, which here would copy open files
