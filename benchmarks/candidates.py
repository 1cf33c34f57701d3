"""Two parts that the modern block could have, for the ablation in ablation.py."""

from typing import Any

from mindspore import Tensor, ops

import txl
from txl import parts


class Attention(parts.Attention):
    def __init__(self, architecture: parts.Architecture, positions: parts.Positions) -> None:
        super().__init__(architecture, positions)
        self.output.weight.role = "last"


class ConvolvedAttention(Attention):
    """Each channel of the input is mixed with its two predecessors (So et al., 2021)."""

    def __init__(self, architecture: parts.Architecture, positions: parts.Positions) -> None:
        super().__init__(architecture, positions)
        self.last, self.second_last = (parts.weight(architecture.d_model, role="bias") for _ in range(2))

    def construct(self, x_BQD: Tensor, memory_BMD: Tensor, view: parts.View) -> Tensor:
        remembered_BMD = ops.stop_gradient(self.convolved(ops.zeros_like(memory_BMD[:, :2]), memory_BMD))
        return super().construct(self.convolved(memory_BMD[:, -2:], x_BQD), remembered_BMD, view)

    def convolved(self, before_B2D: Tensor, x_BXD: Tensor) -> Tensor:
        rows = ops.cat((before_B2D, x_BXD), 1)
        return x_BXD + rows[:, 1:-1] * self.last + rows[:, :-2] * self.second_last


class ConvolvedLM(txl.MemTransformerLM):
    attention_type = ConvolvedAttention


class MixedAttention(Attention):
    """Attends over a learned mix of its own values and the first layer's (Zhou et al., 2024)."""

    def __init__(self, architecture: parts.Architecture, positions: parts.Positions) -> None:
        super().__init__(architecture, positions)
        self.beyond_half = parts.weight(1, role="bias")

    def mixed(self, kv_BX2F: Tensor, first_BX2F: Tensor) -> Tensor:
        (k_BXF, v_BXF), first_BXF = ops.Split(2, 2)(kv_BX2F), ops.Split(2, 2)(first_BX2F)[1]
        return ops.cat((k_BXF, v_BXF + (0.5 + self.beyond_half) * (first_BXF - v_BXF)), 2)


class ValueResidualLM(txl.MemTransformerLM):
    attention_type = MixedAttention

    def construct(self, tokens_BQ: Tensor, memory: Any, view: parts.View) -> tuple[Tensor, tuple[Tensor, ...]]:
        x_BQD, inputs, first = self.embed(tokens_BQ, view), [], []
        for n in range(len(self.layers)):
            layer, attention = self.layers[n], self.layers[n].attention
            inputs.append(x_BQD)
            y_BQD = layer.attention_sum.before(x_BQD)
            kv = [attention.key_value(layer.attention_sum.before(memory[n])), attention.key_value(y_BQD)]
            if n == 0:
                first = kv
            else:
                kv = [attention.mixed(kv[0], first[0]), attention.mixed(kv[1], first[1])]
            change_BQD = attention.output(attention.attend(attention.query(y_BQD), kv[0], kv[1], view))
            x_BQD = layer.transform(layer.attention_sum(x_BQD, change_BQD, view), view)
        return self.finish(x_BQD, view), tuple(inputs)
