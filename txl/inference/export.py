"""A model for use outside txl: the portable graph as MINDIR or ONNX, or the weights as a MindSpore .ckpt."""

from collections.abc import Callable, Sequence

import numpy as np
from mindspore import nn, ops

from txl.config import Span
from txl.model.recurrence import Recurrence
from txl.model.transformer import MemTransformerLM

TOLERANCE = 1e-3

Runner = Callable[..., Sequence[np.ndarray]]


class Step(nn.Cell):
    """(tokens, position, length, memory) -> (log_probs, next_memory). With mem_len 0, neither has a memory."""

    def __init__(self, model: MemTransformerLM, span: Span) -> None:
        super().__init__(auto_prefix=False)
        self.recurrence, self.softmax, self.layers = Recurrence(model, span), model.softmax, len(model.layers)

    def construct(self, tokens, position, length, memory=None):
        if memory is None:
            return self.softmax.log_probs(self.recurrence(tokens, position, length, ())[0])
        hidden_BTD, rows = self.recurrence(tokens, position, length, tuple([memory[n] for n in range(self.layers)]))
        return self.softmax.log_probs(hidden_BTD), ops.stack(rows)
