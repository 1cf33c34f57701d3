"""Relative multi-head attention over memory and segment (Dai et al. 2019, sections 3.2 and 3.3)."""

import mindspore as ms
from mindspore import Tensor, nn, ops

from txl.model.backend import Backend
from txl.model.basics import LayerNorm, Linear, Product, Residual
from txl.model.dropout import Dropout
from txl.model.fused import FusedAttend
from txl.model.positions import RELATIVE, SinusoidRelative
from txl.model.view import HIDDEN_SCORE, View
from txl.model.weights import Weights


class Attention(nn.Cell):
    """The attention block, with its residual and LayerNorm."""

    def __init__(self, weights: Weights, layer: int, backend: Backend) -> None:
        super().__init__(auto_prefix=False)
        architecture, name = weights.architecture, f"layers.{layer}.dec_attn"
        self.n_head, self.pre_lnorm = architecture.n_head, architecture.pre_lnorm
        if f"{name}.qkv_net.weight" in weights.tensors:
            width = architecture.n_head * architecture.d_head
            self.query = Linear(backend, weights.take(f"{name}.qkv_net.weight", slice(0, width)))
            self.key_value = Linear(backend, weights.take(f"{name}.qkv_net.weight", slice(width, None)))
        else:
            self.query = Linear(backend, weights.take(f"{name}.q_net.weight"))
            self.key_value = Linear(backend, weights.take(f"{name}.kv_net.weight"))
        relative = RELATIVE.get(architecture.attn_type)
        self.positions = relative(weights, layer, backend) if relative else None
        self.attend = Attend(weights, name, self.positions, backend)
        self.output = Linear(backend, weights.take(f"{name}.o_net.weight"))
        self.norm = LayerNorm(weights, f"{name}.layer_norm", backend)
        self.residual = Residual(weights, f"{name}.o_net", self.norm, backend)
        kernels = backend.kernels if relative is SinusoidRelative else None
        self.fused = FusedAttend(weights, name, self.positions, kernels) if kernels else None

    def construct(self, x_BQD: Tensor, memory: Tensor | nn.Cell | None, view: View) -> Tensor:
        """`memory` is this layer's earlier inputs, [B, M, D], or with frozen weights its `LayerCache`."""
        y_BQD = self.norm(x_BQD) if self.pre_lnorm else x_BQD
        q_BQF, kv_BQ2F = self.query(y_BQD), self.key_value(y_BQD)
        if view["cursor"] is None:
            attended_BQF = self.attend_with_memory(q_BQF, kv_BQ2F, memory, view)
        else:
            attended_BQF = memory(q_BQF, kv_BQ2F, view)  # type: ignore[misc]
        return self.residual(x_BQD, self.output(attended_BQF), view["dropout_keys_B"])

    def remembered(self, memory_BMD: Tensor) -> Tensor:
        """Keys and values of memory. Projecting it apart from the segment spares the gradient with respect to it."""
        return self.key_value(self.norm.of_constant(memory_BMD) if self.pre_lnorm else memory_BMD)

    def attend_with_memory(self, q_BQF: Tensor, kv_BQ2F: Tensor, memory_BMD: Tensor | None, view: View) -> Tensor:
        kv_BM2F = None if memory_BMD is None else self.remembered(memory_BMD)
        if self.fused is not None:
            return self.fused(q_BQF, kv_BM2F, kv_BQ2F, view)
        kv_BK2F = kv_BQ2F if kv_BM2F is None else ops.cat((kv_BM2F, kv_BQ2F), 1)
        k_HBKE, v_HBKE = split_keys_and_values(kv_BK2F, self.n_head)
        r_HPE, r_score_H1P = None, None
        if self.positions is not None:
            r_HPE, r_score_H1P = self.position_heads(view["positions_P"])
        return self.attend(q_BQF, k_HBKE, v_HBKE, r_HPE, r_score_H1P, view)

    def position_heads(self, positions_P: Tensor) -> tuple[Tensor, Tensor | None]:
        r_PF, r_score_PH = self.positions(positions_P)  # type: ignore[misc]
        r_HPE = r_PF.reshape(r_PF.shape[0], self.n_head, -1).transpose(1, 0, 2)
        return r_HPE, None if r_score_PH is None else ops.expand_dims(ops.transpose(r_score_PH, (1, 0)), 1)


class Attend(nn.Cell):
    """Scores, softmax and weighted sum. Heads come first, so that one product scores all streams by distance."""

    def __init__(self, weights: Weights, name: str, positions: nn.Cell | None, backend: Backend) -> None:
        super().__init__(auto_prefix=False)
        self.n_head = weights.architecture.n_head
        self.scale = weights.architecture.d_head**-0.5
        self.content_bias = None if positions is None else positions.content_bias
        self.position_bias = None if positions is None else positions.position_bias
        self.dot = Product(backend, transpose=True, batched=True)
        self.weigh = Product(backend, transpose=False, batched=True)
        self.dropout = Dropout(weights.architecture.dropatt, f"{name}.probabilities", backend, stream_axis=1)
        self.on_card = backend.dropout_seed is not None

    def construct(
        self,
        q_BQF: Tensor,
        k_HBKE: Tensor,
        v_HBKE: Tensor,
        r_HPE: Tensor | None,
        r_score_H1P: Tensor | None,
        view: View,
    ) -> Tensor:
        streams, queries, _ = q_BQF.shape
        q_HBQE = split_heads(q_BQF, self.n_head)
        scores_HBQK = self.dot(self.biased(q_HBQE, self.content_bias), k_HBKE)  # terms (a) and (c)
        if r_HPE is not None:
            q_HNE = self.biased(q_HBQE, self.position_bias).reshape(self.n_head, streams * queries, -1)
            by_distance_HNP = self.dot(q_HNE, r_HPE)  # terms (b) and (d)
            if r_score_H1P is not None:
                by_distance_HNP = by_distance_HNP + r_score_H1P * self.scale
            scores_HBQK = scores_HBQK + by_key(by_distance_HNP.reshape(self.n_head, streams, -1), queries, view)
        scores_HBQK = self.hidden(scores_HBQK, view["blocked_1BQK"])
        probabilities_HBQK = self.dropout(ops.softmax(scores_HBQK, -1), view["dropout_keys_B"])
        return self.weigh(probabilities_HBQK, v_HBKE).transpose(1, 2, 0, 3).reshape(streams, queries, -1)

    def biased(self, q_HBQE: Tensor, bias_HE: Tensor | None) -> Tensor:
        """Scaling the queries costs less than scaling the scores."""
        if bias_HE is not None:
            q_HBQE = q_HBQE + bias_HE.reshape(self.n_head, 1, 1, -1)
        return q_HBQE * self.scale

    def hidden(self, scores_HBQK: Tensor, blocked_1BQK: Tensor) -> Tensor:
        """A card selects, since a float16 sum could overflow. A sum spares the CPU a backward pass, and ONNX has it."""
        if self.on_card:
            return ops.masked_fill(scores_HBQK, blocked_1BQK, HIDDEN_SCORE)
        return scores_HBQK + ops.cast(blocked_1BQK, ms.float32) * HIDDEN_SCORE


def by_key(by_distance_HBX: Tensor, queries: int, view: View) -> Tensor:
    """Turn each query's scores by distance, flattened to X = Q * P, into its scores by key."""
    if view["lookup_QK"] is not None:
        return ops.gather(by_distance_HBX, view["lookup_QK"], 2)
    # The relative shift (appendix B): rows of K + 1 distances, read as rows of K, move one place each.
    heads, streams, _ = by_distance_HBX.shape
    return by_distance_HBX[:, :, queries:].reshape(heads, streams, queries, -1)


def split_heads(x_BQF: Tensor, n_head: int) -> Tensor:
    return x_BQF.reshape(x_BQF.shape[0], x_BQF.shape[1], n_head, -1).transpose(2, 0, 1, 3)


def split_keys_and_values(kv_BK2F: Tensor, n_head: int) -> tuple[Tensor, Tensor]:
    return ops.split(split_heads(kv_BK2F, 2 * n_head), n_head, 0)
