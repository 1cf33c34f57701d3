"""How likely a continuation is, given its context."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from txl.config import Span
from txl.data import Vocabulary
from txl.data.batches.streams import Segment
from txl.errors import InputError
from txl.inference.reader import Head, Reader
from txl.inference.score import losses_of_texts, report_unknown
from txl.model.transformer import MemTransformerLM


@dataclass(frozen=True)
class Continuation:
    """`loss` is the sum over its `tokens`, in nats. `greedy` says whether each was the model's first choice."""

    loss: float
    tokens: int
    greedy: bool


class Judge(Reader):
    """Where a Reader gives losses, [B, T], it gives [2, B, T]: those, and 1 for each target that came second."""

    def __init__(self, model: MemTransformerLM, span: Span, streams: int) -> None:
        super().__init__(model, span, streams)
        self._judge = self.ending_in(_Verdicts(model))

    def segment_losses(self, segment: Segment, tail_rows: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack([part.asnumpy() for part in self.run(self._judge, segment, segment.targets_BT)])


class _Verdicts(Head):
    def construct(self, hidden_BTD: Tensor, targets_BT: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        log_probs_BTV = self.softmax.log_probs(hidden_BTD)
        own_BT = ops.gather_d(log_probs_BTV, 2, targets_BT.reshape(*targets_BT.shape, 1)).reshape(targets_BT.shape)
        return -own_BT, ops.cast(own_BT < ops.ReduceMax()(log_probs_BTV, 2), ms.float32)


def encode_pairs(vocabulary: Vocabulary, pairs: Sequence[tuple[str, str]]) -> list[tuple[np.ndarray, int]]:
    """Each pair's ids, and how many of them are context. A token that straddles the border is scored."""
    encoded = []
    for number, pair in enumerate(pairs, 1):
        if not isinstance(pair, tuple | list) or [type(text) for text in pair] != [str, str]:
            raise InputError(f"Pair {number} is not two strings. Give a list of (context, continuation).")
        context, whole = vocabulary.encode(pair[0]), vocabulary.encode("".join(pair))
        shared = min(len(context), len(whole))
        given = int(np.append(context[:shared] != whole[:shared], True).argmax())
        encoded.append((whole, given) if given else (np.append(vocabulary.line_start, whole), 1))
    unknown = (pair for pair, (ids, _) in zip(pairs, encoded, strict=True) if vocabulary.unknown_id in ids)
    report_unknown(vocabulary, map("".join, unknown))
    return encoded


def judged(judge: Judge, encoded: Sequence[tuple[np.ndarray, int]]) -> Iterator[Continuation]:
    for (ids, given), found in zip(encoded, losses_of_texts(judge, [ids for ids, _ in encoded]), strict=True):
        losses, misses = found.reshape(2, -1)[:, given - 1 :]
        yield Continuation(float(losses.sum(dtype=np.float64)), len(ids) - given, not misses.any())
