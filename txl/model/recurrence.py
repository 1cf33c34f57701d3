"""Segment-level recurrence (section 3.2), with memory as hidden states: for weights that change, and for export."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from txl.config import Span
from txl.config.model_checks import is_learned, is_relative
from txl.model.dropout import Dropout
from txl.model.transformer import MemTransformerLM
from txl.model.view import SpanReader, View, blocked, encode_distances, from_end

Memory = tuple[Tensor, ...]  # one [B, M, D] for each layer; empty when mem_len is 0


class Recurrence(SpanReader):
    """Reads one segment on top of memory.

    No shape depends on the text. Memory always has M rows, of which a stream's position tells how many are real;
    the extended context is padded on the left, and a short segment on the right.
    """

    def __init__(self, model: MemTransformerLM, span: Span) -> None:
        architecture = model.architecture
        super().__init__(architecture, span)
        self.model = model
        self.query_Q = Tensor(np.arange(span.window, dtype=np.int32))
        self.key_K = Tensor(np.arange(span.mem_len + span.window, dtype=np.int32))
        self.row_M = Tensor(np.arange(span.mem_len, dtype=np.int32)) if span.mem_len else None
        self.positions_P = encode_distances(architecture, span, span.mem_len + span.window + 1)
        rate = architecture.dropout if is_relative(architecture) and not is_learned(architecture) else 0.0
        self.position_dropout = Dropout(rate, "pos_emb", model.backend)

    def empty_memory(self, streams: int) -> Memory:
        architecture = self.model.architecture
        zeros = np.zeros((streams, self.mem_len, architecture.d_model), np.float32)
        return tuple(Tensor(zeros) for _ in range(architecture.n_layer if self.mem_len else 0))

    def construct(
        self,
        tokens_BQ: Tensor,
        position_B: Tensor,
        length_B: Tensor,
        memory: Memory,
        dropout_keys_B: Tensor | None = None,
        shared_key_1: Tensor | None = None,
    ) -> tuple[Tensor, Memory]:
        """The segment's hidden states, [B, T, D], and the next memory.

        `position_B` counts each stream's tokens before this segment, and `length_B` its real tokens in it.
        """
        history_B = self.history(position_B)
        if self.zero_memory:
            begun_B11 = ops.cast(position_B > 0, ms.float32).reshape(-1, 1, 1)
            memory = tuple([rows * begun_B11 for rows in memory])
        distance_QK = self.query_Q.reshape(-1, 1) + self.mem_len - self.key_K
        view: View = {
            "history_B": history_B,
            "reach_1": self.reach_1,
            "blocked_1BQK": blocked(distance_QK, self.query_Q, history_B, self.reach),
            "from_end_BQ": from_end(self.query_Q, length_B, self.ext_len),
            "positions_P": ops.squeeze(self.position_dropout(ops.expand_dims(self.positions_P, 0), shared_key_1), 0),
            "dropout_keys_B": dropout_keys_B,
            "cursor": None,
            "lookup_QK": None,
        }
        hidden_BQD, inputs = self.model(tokens_BQ, memory, view)
        return hidden_BQD[:, self.ext_len :] if self.ext_len else hidden_BQD, self.remember(memory, inputs, length_B)

    def remember(self, memory: Memory, inputs: Memory, length_B: Tensor) -> Memory:
        """Move on by the segment's length, so that memory ends where the next extended context begins."""
        if self.row_M is None:
            return ()
        kept_M = self.row_M + ops.amax(length_B)
        joined = [ops.cat((memory[n], ops.stop_gradient(inputs[n])), 1) for n in range(len(inputs))]
        return tuple([ops.gather(rows_BKD, kept_M, 1) for rows_BKD in joined])
