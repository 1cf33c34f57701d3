"""SwiGLU (Shazeer, 2020, arXiv:2002.05202) in place of the feed-forward block.

txl train --config tiny --model examples/gated_feed_forward.py:GatedLM --train_url runs/gated
"""

from mindspore import Tensor, ops

import txl
from txl import parts


class GatedFeedForward(parts.Part):
    def __init__(self, architecture: parts.Architecture) -> None:
        super().__init__()
        inner = max(1, 2 * architecture.d_inner // 3)  # three maps of this width weigh as much as the stock two
        self.gate = parts.Linear(architecture.d_model, inner)
        self.widen = parts.Linear(architecture.d_model, inner)
        self.dropout = parts.Dropout(architecture.dropout)
        self.narrow = parts.Linear(inner, architecture.d_model)

    def construct(self, x_BQD: Tensor, view: parts.View) -> Tensor:
        gate = self.gate(x_BQD)
        return self.narrow(self.dropout(gate * ops.sigmoid(gate) * self.widen(x_BQD), view))


class GatedLM(txl.MemTransformerLM):
    feed_forward_type = GatedFeedForward
