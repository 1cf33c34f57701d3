"""Transformer-XL (Dai et al., 2019, arXiv:1901.02860)."""

from collections.abc import Sequence
from typing import Any

from mindspore import Tensor, nn, ops

from txl.config import Span
from txl.config.model_checks import is_learned, is_relative, learns_places
from txl.model.attention import Attention
from txl.model.backend import Backend
from txl.model.basics import Activate, LayerNorm, Linear, Residual
from txl.model.dropout import Dropout
from txl.model.embedding import AdaptiveEmbedding
from txl.model.positions import LearnedAbsolute
from txl.model.shapes import Architecture
from txl.model.softmax import AdaptiveSoftmax
from txl.model.view import View, check_readable
from txl.model.weights import State, Weights


class MemTransformerLM(nn.Cell):
    """The language model. Its keywords are the model settings, with `n_token`; `Architecture` lists them.

    It starts from `state`, or else from random weights. `recurrence.py` and `cache.py` read a text with it.
    """

    def __init__(self, *, state: State | None = None, backend: Backend | None = None, **architecture: Any) -> None:
        super().__init__(auto_prefix=False)
        self.architecture = shape = Architecture(**architecture)
        self.backend = backend = backend or Backend()
        self.span = Span(
            tgt_len=shape.tgt_len,
            mem_len=shape.mem_len,
            ext_len=shape.ext_len,
            same_length=shape.same_length,
            clamp_len=shape.clamp_len,
        )
        check_readable(shape, self.span)
        self.weights = weights = Weights(shape, state)
        self.adds_sinusoids = not is_relative(shape) and not is_learned(shape)

        self.embedding = AdaptiveEmbedding(weights, backend)
        self.input_dropout = Dropout(shape.dropout, "word_emb", backend)
        self.layers = nn.CellList([Layer(weights, n, backend) for n in range(shape.n_layer)], auto_prefix=False)
        self.output_dropout = Dropout(shape.dropout, "output", backend)
        self.softmax = AdaptiveSoftmax(weights, backend)
        weights.close()
        if backend.recompute:
            for layer in self.layers:
                layer.recompute()

    def construct(self, tokens_BQ: Tensor, memory: Sequence[Any], view: View) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The last hidden states, and each layer's input, which is what that layer will remember."""
        x_BQD = self.embedding(tokens_BQ)
        if self.adds_sinusoids:
            x_BQD = x_BQD + ops.gather(view["positions_P"], view["positions_P"].shape[0] - 1 - view["from_end_BQ"], 0)
        x_BQD = self.input_dropout(x_BQD, view["dropout_keys_B"])
        inputs = []
        for n in range(len(self.layers)):
            inputs.append(x_BQD)
            x_BQD = self.layers[n](x_BQD, memory[n] if len(memory) else None, view)
        return self.output_dropout(x_BQD, view["dropout_keys_B"]), tuple(inputs)


class Layer(nn.Cell):
    def __init__(self, weights: Weights, layer: int, backend: Backend) -> None:
        super().__init__(auto_prefix=False)
        self.add_positions = LearnedAbsolute(weights, layer) if learns_places(weights.architecture) else None
        self.attention = Attention(weights, layer, backend)
        self.feed_forward = FeedForward(weights, f"layers.{layer}.pos_ff", backend)

    def construct(self, x_BQD: Tensor, memory: Tensor | nn.Cell | None, view: View) -> Tensor:
        if self.add_positions is not None:
            x_BQD = self.add_positions(x_BQD, view["from_end_BQ"])
        return self.feed_forward(self.attention(x_BQD, memory, view), view["dropout_keys_B"])


class FeedForward(nn.Cell):
    """The position-wise block, with its residual and LayerNorm."""

    def __init__(self, weights: Weights, name: str, backend: Backend) -> None:
        super().__init__(auto_prefix=False)
        self.pre_lnorm, self.norm = weights.architecture.pre_lnorm, LayerNorm(weights, f"{name}.layer_norm", backend)
        self.widen = Linear(backend, weights.take(f"{name}.CoreNet.0.weight"))
        self.activate = Activate(weights, f"{name}.CoreNet.0", backend)
        self.narrow = Linear(backend, weights.take(f"{name}.CoreNet.3.weight"))
        self.residual = Residual(weights, f"{name}.CoreNet.3", self.norm, backend)

    def construct(self, x_BQD: Tensor, dropout_keys_B: Tensor | None) -> Tensor:
        inner = self.activate(self.widen(self.norm(x_BQD) if self.pre_lnorm else x_BQD), dropout_keys_B)
        return self.residual(x_BQD, self.narrow(inner), dropout_keys_B)


def load_state(model: MemTransformerLM, arrays: State) -> None:
    """Replace the model's weights. `arrays` has the names of the paper's PyTorch code."""
    model.weights.load(arrays)
