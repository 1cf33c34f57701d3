"""The paper's attention as C++ kernels, on CPU. Each Cell stands in for a portable one, and is tested equal to it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import mindspore as ms
from mindspore import Tensor, nn

from txl.kernels import operators
from txl.kernels.operators import LINE, PANEL, round_up
from txl.model.dropout import WithDropout
from txl.model.view import View
from txl.model.weights import Weights, buffer

if TYPE_CHECKING:
    from txl.model.attention import Attention


class FusedAttend(nn.Cell):
    """`Attend`, without ever storing the scores."""

    def __init__(self, weights: Weights, name: str, positions: nn.Cell, kernels: Path) -> None:
        super().__init__(auto_prefix=False)
        self.positions, self.no_memory = positions, Tensor([0.0], ms.float32)
        self.fused = WithDropout(operators.attention(kernels), weights.architecture.dropatt, f"{name}.probabilities")

    def construct(self, q_BQF: Tensor, kv_BM2F: Tensor | None, kv_BQ2F: Tensor, view: View) -> Tensor:
        r_PF, _ = self.positions(view["positions_P"])
        biases = (self.positions.content_bias, self.positions.position_bias)
        sight = (view["history_B"], view["reach_1"], view["dropout_keys_B"])
        return self.fused(q_BQF, self.no_memory if kv_BM2F is None else kv_BM2F, kv_BQ2F, r_PF, *biases, *sight)


class FusedLayerCache(nn.Cell):
    """`LayerCache`, with keys and positions in panels of columns, and values padded."""

    def __init__(
        self, kernels: Path, attention: Attention, shape: tuple[int, int, int, int], distances: int, name: str
    ) -> None:
        super().__init__(auto_prefix=False)
        heads, streams, slots, width = shape
        self.attention = attention
        self.fused, self.fill = operators.cached_attention(kernels), operators.fill_cache(kernels)
        self.keys = buffer(f"{name}.keys", (heads, streams, slots // PANEL, width, PANEL))
        self.values = buffer(f"{name}.values", (heads, streams, slots, round_up(width, LINE)))
        self.positions = buffer(f"{name}.positions", (heads, distances // PANEL, width, PANEL))

    def construct(self, q_BQF: Tensor, kv_BQ2F: Tensor, view: View) -> Tensor:
        biases = (self.attention.attend.content_bias, self.attention.attend.position_bias)
        sight = (view["cursor"], view["history_B"], view["reach_1"])
        return self.fused(q_BQF, kv_BQ2F, self.keys, self.values, self.positions, *biases, *sight)

    def prime(self, positions_P: Tensor, zeros_11D: Tensor) -> Tensor:
        r_PF, _ = self.attention.positions(positions_P)  # type: ignore[misc]
        return self.fill(self.attention.remembered(zeros_11D), r_PF, self.keys, self.values, self.positions)
