"""The loss of each line of a text."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from txl.config import Span
from txl.data import Vocabulary
from txl.data.batches.streams import SPARE, Stream, Tails
from txl.errors import InputError
from txl.inference.reader import Reader

logger = logging.getLogger(__name__)

SORTED_BATCHES = 32  # lines of like length share a batch, within this many batches' worth


@dataclass(frozen=True, eq=False)
class Score:
    """`ids` are the line's scored tokens, `losses` theirs in nats, and `unknown` counts the unknown symbol."""

    text: str
    ids: np.ndarray
    losses: np.ndarray
    unknown: int

    @property
    def tokens(self) -> int:
        return len(self.ids)

    @property
    def total(self) -> float:
        return float(self.losses.sum(dtype=np.float64))

    @property
    def loss(self) -> float:
        """The mean; NaN for a line with no token."""
        return self.total / self.tokens if self.tokens else math.nan


def encode_lines(vocabulary: Vocabulary, lines: Sequence[str]) -> list[np.ndarray]:
    """All at once, so that a line that cannot be encoded is refused before any result."""
    encoded = []
    for number, line in enumerate(lines, 1):
        try:
            encoded.append(vocabulary.encode_line(line))
        except InputError as error:
            raise InputError(f"Line {number}: {error}") from error
    report_unknown(vocabulary, (line for line, ids in zip(lines, encoded, strict=True) if vocabulary.unknown_id in ids))
    return encoded


def report_unknown(vocabulary: Vocabulary, texts: Iterable[str]) -> None:
    scheme, known = vocabulary.scheme, vocabulary.index
    unknown = [symbol for text in texts for symbol in scheme.cut(scheme.adapt(text, known)) if symbol not in known]
    if unknown:
        examples = ", ".join(map(repr, list(dict.fromkeys(unknown))[:10]))
        logger.warning(
            "%d token(s) are not in the vocabulary, and count as %s: %s.", len(unknown), scheme.unknown, examples
        )


def fitted_span(span: Span, longest: int, zero_memory: bool) -> Span:
    """A span that gives lone lines the same losses, without computing over rows that none of them reaches."""
    enough = 2 ** max(5, longest.bit_length())  # a power of two, so that another call may find its graph compiled
    mem_len = span.mem_len if zero_memory else min(span.mem_len, enough)
    return replace(span, tgt_len=min(span.tgt_len, enough), mem_len=mem_len, ext_len=min(span.ext_len, enough))


def losses_alone(reader: Reader, vocabulary: Vocabulary, lines: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """Each line from empty memory, after `line_start`."""
    return losses_of_texts(reader, [np.append(vocabulary.line_start, line) for line in lines])


def losses_of_texts(reader: Reader, texts: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """Of each text's ids but the first, from empty memory."""
    step = SORTED_BATCHES * reader.streams
    for start in range(0, len(texts), step):
        numbers = sorted(range(start, min(start + step, len(texts))), key=lambda number: len(texts[number]))
        losses: dict[int, np.ndarray] = {}
        for first in range(0, len(numbers), reader.streams):
            batch = numbers[first : first + reader.streams]
            edges = np.cumsum([0, *(len(texts[number]) for number in batch)]).tolist()
            streams = [Stream(*pair) for pair in itertools.pairwise(edges)] + [SPARE] * (reader.streams - len(batch))
            ids = np.concatenate([texts[number] for number in batch])
            parts = [part for _, part in reader.losses(ids, streams, tails=_tails(reader))]
            losses_BX = np.concatenate(parts or [np.zeros((reader.streams, 0), np.float32)], axis=-1)
            losses |= {number: losses_BX[..., row, : streams[row].targets].copy() for row, number in enumerate(batch)}
        yield from (losses[number] for number in sorted(losses))


def losses_in_context(reader: Reader, vocabulary: Vocabulary, lines: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """The lines as one stream. Where a line's end is not itself the next one's start, `line_start` goes between."""
    opens_each = vocabulary.scheme.line_end is None or vocabulary.scheme.name == "lm1b"
    openings = [[vocabulary.line_start] * (opens_each or number == 0) for number in range(len(lines))]
    ids = np.concatenate([part for pair in zip(openings, lines, strict=True) for part in pair]).astype(np.int32)
    segments = reader.losses(ids, [Stream(0, len(ids))], tails=_tails(reader))
    losses = itertools.chain([0.0], (loss for _, losses_1T in segments for loss in losses_1T[0]))  # one for each id
    for opening, line in zip(openings, lines, strict=True):
        yield np.fromiter(itertools.islice(losses, len(opening), len(opening) + len(line)), np.float32)


def _tails(reader: Reader) -> Tails:
    """Of a size that does not depend on the text, so that batches share their graphs."""
    cutoffs = tuple(reader.model.architecture.cutoffs)
    return Tails(cutoffs, (-(-reader.streams * reader.span.tgt_len // 4),) * len(cutoffs))
