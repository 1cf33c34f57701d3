"""How a layer learns where its tokens are: one Cell for each `attn_type` that has weights for it."""

from mindspore import Tensor, nn, ops

from txl.model.backend import Backend
from txl.model.basics import Linear
from txl.model.weights import Weights


class SinusoidRelative(nn.Cell):
    """attn_type 0, the paper's (section 3.3): a projected sinusoid for each distance, and the biases u and v."""

    has_scores = False

    def __init__(self, weights: Weights, layer: int, backend: Backend) -> None:
        super().__init__(auto_prefix=False)
        rows = layer if weights.architecture.untie_r else slice(None)
        self.content_bias = weights.take("r_w_bias", rows)
        self.position_bias = weights.take("r_r_bias", rows)
        self.project = Linear(backend, weights.take(f"layers.{layer}.dec_attn.r_net.weight"))

    def construct(self, sinusoids_PD: Tensor) -> tuple[Tensor, None]:
        return self.project(sinusoids_PD), None


class LearnedRelative(nn.Cell):
    """attn_type 1 (after Shaw et al., 2018): a learned key and a learned score for each distance."""

    has_scores = True

    def __init__(self, weights: Weights, layer: int, backend: Backend) -> None:
        super().__init__(auto_prefix=False)
        self.content_bias = weights.take("r_w_bias", layer)
        self.position_bias = None
        self.keys = weights.take("r_emb", layer)
        self.scores = weights.take("r_bias", layer)

    def construct(self, rows_P: Tensor) -> tuple[Tensor, Tensor]:
        return ops.gather(self.keys, rows_P, 0).reshape(rows_P.shape[0], -1), ops.gather(self.scores, rows_P, 0)


class LearnedAbsolute(nn.Cell):
    """attn_type 3 (after Al-Rfou et al., 2018): a learned vector for each place, added to the layer's input."""

    def __init__(self, weights: Weights, layer: int) -> None:
        super().__init__(auto_prefix=False)
        self.table = weights.take("r_emb", layer)

    def construct(self, x_BQD: Tensor, from_end_BQ: Tensor) -> Tensor:
        return x_BQD + ops.gather(self.table, self.table.shape[0] - 1 - from_end_BQ, 0).reshape(x_BQD.shape)


# Each maps encoded distances to (keys_PF, scores_PH if it has_scores). Either of its two biases may be None.
RELATIVE: dict[int, type[nn.Cell]] = {
    0: SinusoidRelative,
    1: LearnedRelative,
}
