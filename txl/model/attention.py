"""Multi-head attention over memory and segment (sections 3.2 and 3.3)."""

from mindspore import Tensor, ops

from txl.model.architecture import Architecture
from txl.model.basics import Linear, Part, Product
from txl.model.dropout import Dropout
from txl.model.positions import Positions
from txl.model.view import View, distances, masked


class Attention(Part):
    """Returns the block's change. Queries come from the segment; keys and values from memory and segment."""

    def __init__(self, architecture: Architecture, positions: Positions) -> None:
        super().__init__()
        model, heads = architecture.d_model, architecture.n_head * architecture.d_head
        self.query = Linear(model, heads)
        self.key_value = Linear(model, heads, stacked=2)
        self.attend = Attend(architecture, positions)
        self.output = Linear(heads, model)

    def construct(self, x_BQD: Tensor, memory_BMD: Tensor | None, view: View) -> Tensor:
        x_BQD = ops.cast(x_BQD, self.precision)
        # Projecting memory apart from the segment spares the gradient with respect to it.
        kv_BM2F = None if memory_BMD is None else self.key_value(memory_BMD)
        return self.output(self.attend(self.query(x_BQD), kv_BM2F, self.key_value(x_BQD), view))


class Attend(Part):
    """Scores, softmax and weighted sum."""

    def __init__(self, architecture: Architecture, positions: Positions) -> None:
        super().__init__()
        self.n_head, self.positions = architecture.n_head, positions
        self.dropout = Dropout(architecture.dropatt, stream_axis=1)
        self.weigh = Product(transpose=False)

    def construct(self, q_BQF: Tensor, kv_BM2F: Tensor | None, kv_BQ2F: Tensor, view: View) -> Tensor:
        kv_BK2F = kv_BQ2F if kv_BM2F is None else ops.cat((kv_BM2F, kv_BQ2F), 1)
        k_HBKE, v_HBKE = split_keys_and_values(kv_BK2F, self.n_head)
        scores_HBQK = self.positions(split_heads(q_BQF, self.n_head), k_HBKE, view)
        return self.mix(masked(scores_HBQK, distances(q_BQF.shape[1], kv_BK2F.shape[1]), view), v_HBKE, view)

    def mix(self, scores_HBQK: Tensor, v_HBKE: Tensor, view: View) -> Tensor:
        probabilities_HBQK = self.dropout(ops.softmax(scores_HBQK, -1), view)
        return merge_heads(self.weigh(probabilities_HBQK, v_HBKE))


def split_heads(x_BQF: Tensor, n_head: int) -> Tensor:
    return x_BQF.reshape(*x_BQF.shape[:2], n_head, -1).transpose(2, 0, 1, 3)


def merge_heads(x_HBQE: Tensor) -> Tensor:
    return x_HBQE.transpose(1, 2, 0, 3).reshape(*x_HBQE.shape[1:3], -1)


def split_keys_and_values(kv_BK2F: Tensor, n_head: int) -> tuple[Tensor, Tensor]:
    return ops.split(split_heads(kv_BK2F, 2 * n_head), n_head, 0)
