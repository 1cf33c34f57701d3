"""Memory for frozen weights: keys, values and projected positions are computed once, and kept in place."""

from functools import partial

import numpy as np
from mindspore import Tensor, nn, ops

from txl.config import Span
from txl.config.model_checks import is_relative
from txl.kernels.operators import PANEL, round_up
from txl.model.attention import Attention, split_keys_and_values
from txl.model.fused import FusedLayerCache
from txl.model.transformer import MemTransformerLM
from txl.model.view import SpanReader, View, blocked, encode_distances, farthest_distance, from_end
from txl.model.weights import buffer


class Cache(SpanReader):
    """Reads segments as `Recurrence` does, and gives the same hidden states, with far less work.

    Each layer's keys and values lie in a ring of at least K slots. A window is written at the cursor, over the oldest
    rows, and the caller then moves the cursor on by the segment's length. A window may be shorter than the span's.
    """

    def __init__(self, model: MemTransformerLM, span: Span, streams: int) -> None:
        architecture = model.architecture
        super().__init__(architecture, span)
        self.model = model
        kernels = None if model.layers[0].attention.fused is None else model.backend.kernels
        unit = PANEL if kernels else 1
        self.slots = round_up(span.mem_len + span.window, unit)
        self.slot_K = Tensor(np.arange(self.slots, dtype=np.int32))
        self.distances = round_up(min(self.slots, farthest_distance(architecture, span) + 1), unit)
        self.positions_P = encode_distances(
            architecture, span, self.distances if is_relative(architecture) else self.slots
        )
        shape = (architecture.n_head, streams, self.slots, architecture.d_head)
        ring = partial(FusedLayerCache, kernels) if kernels else LayerCache
        rings = [ring(layer.attention, shape, self.distances, f"cache.{n}") for n, layer in enumerate(model.layers)]
        self.rings = nn.CellList(rings, auto_prefix=False)

    def construct(self, tokens_BQ: Tensor, position_B: Tensor, length_B: Tensor, cursor: Tensor) -> Tensor:
        """The segment's hidden states, [B, T, D]. `position_B` and `length_B` are as in `Recurrence`."""
        query_Q = self.slot_K[: tokens_BQ.shape[1]]
        history_B = self.history(position_B)
        # A later row of the window appears as a distance beyond the history, and so is hidden.
        distance_QK = ((query_Q + cursor + self.slots).reshape(-1, 1) - self.slot_K) % self.slots
        view: View = {
            "history_B": history_B,
            "reach_1": self.reach_1,
            "blocked_1BQK": blocked(distance_QK, query_Q, history_B, self.reach),
            "from_end_BQ": from_end(query_Q, length_B, self.ext_len),
            "positions_P": self.positions_P,
            "dropout_keys_B": None,
            "cursor": cursor,
            "lookup_QK": ((query_Q + 1) * self.distances - 1).reshape(-1, 1)
            - ops.minimum(distance_QK, self.distances - 1),
        }
        hidden_BQD = self.model(tokens_BQ, [self.rings[n] for n in range(len(self.rings))], view)[0]
        return hidden_BQD[:, self.ext_len :] if self.ext_len else hidden_BQD


class Prime(nn.Cell):
    """Fills a cache from the model's present weights. Call it before the first pass, and when they have changed."""

    def __init__(self, cache: Cache) -> None:
        super().__init__(auto_prefix=False)
        self.rings, self.positions_P = cache.rings, cache.positions_P
        self.zeros_11D = Tensor(np.zeros((1, 1, cache.model.architecture.d_model), np.float32))

    def construct(self) -> bool:
        for n in range(len(self.rings)):
            self.rings[n].prime(self.positions_P, self.zeros_11D)
        return True


class LayerCache(nn.Cell):
    def __init__(self, attention: Attention, shape: tuple[int, int, int, int], distances: int, name: str) -> None:
        super().__init__(auto_prefix=False)
        heads, streams, self.slots, width = shape
        self.attention = attention
        # Stored as rows, for ScatterUpdate. On CPU, the operators that index several axes copy the whole ring.
        self.ring_shape, rows = shape, (heads * streams * self.slots, width)
        self.keys, self.values = buffer(f"{name}.keys", rows), buffer(f"{name}.values", rows)
        positions = attention.positions
        scored = positions is not None and positions.has_scores
        self.r_HPE = None if positions is None else buffer(f"{name}.positions", (heads, distances, width))
        self.r_score_H1P = buffer(f"{name}.scores", (heads, 1, distances)) if scored else None
        self.first_row_HB1 = Tensor(np.arange(0, rows[0], self.slots, dtype=np.int32).reshape(heads, streams, 1))
        self.slot_K = Tensor(np.arange(self.slots, dtype=np.int32))
        self.write = ops.ScatterUpdate()

    def construct(self, q_BQF: Tensor, kv_BQ2F: Tensor, view: View) -> Tensor:
        k_HBQE, v_HBQE = split_keys_and_values(kv_BQ2F, self.attention.n_head)
        slot_Q = (self.slot_K[: q_BQF.shape[1]] + view["cursor"]) % self.slots
        self.write(self.keys, self.first_row_HB1 + slot_Q, k_HBQE)
        self.write(self.values, self.first_row_HB1 + slot_Q, v_HBQE)
        k_HBKE, v_HBKE = ops.reshape(self.keys, self.ring_shape), ops.reshape(self.values, self.ring_shape)
        return self.attention.attend(q_BQF, k_HBKE, v_HBKE, self.r_HPE, self.r_score_H1P, view)

    def prime(self, positions_P: Tensor, zeros_11D: Tensor) -> bool:
        # The rings start as a memory of zeros would, which only zero_memory lets a query see.
        k_H11E, v_H11E = split_keys_and_values(self.attention.remembered(zeros_11D), self.attention.n_head)
        ops.assign(self.keys, ops.broadcast_to(k_H11E, self.ring_shape).reshape(self.keys.shape))
        ops.assign(self.values, ops.broadcast_to(v_H11E, self.ring_shape).reshape(self.values.shape))
        if self.r_HPE is not None:
            r_HPE, r_score_H1P = self.attention.position_heads(positions_P)
            ops.assign(self.r_HPE, r_HPE)
            if r_score_H1P is not None:
                ops.assign(self.r_score_H1P, r_score_H1P)
        return True
