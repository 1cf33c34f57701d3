"""The Compressive Transformer (Rae et al., 2020, arXiv:1911.05507): what leaves memory is compressed, not forgotten.

txl train --config tiny --model examples/compressive.py:CompressiveLM --compressed_len 64 --train_url runs/compressive

Further axes: C compressed rows, and S = T / compression_rate, the new ones of a segment.
"""

from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

import txl
from txl import parts

State = tuple[Tensor, ...]


@dataclass(frozen=True, kw_only=True)
class CompressiveArchitecture(parts.Architecture):
    compressed_len: int = parts.setting(64, "compressed rows that each layer keeps", least=1)
    compression_rate: int = parts.setting(2, "rows of memory that become one compressed row", least=1)
    compression: str = parts.setting("convolution", "how rows are joined", choices=("convolution", "mean"))


class CompressiveMemory(parts.Memory):
    """Its state is (compressed_BCD, memory_BMD)."""

    def __init__(self, architecture: CompressiveArchitecture) -> None:
        super().__init__(architecture)
        self.kept, self.rate, width = architecture.compressed_len, architecture.compression_rate, architecture.d_model
        # A convolution whose width is its stride is a linear map of the rows that it joins.
        self.convolve = parts.Linear(self.rate * width, width) if architecture.compression == "convolution" else None

    def empty(self, streams: int, span: parts.Span) -> tuple[np.ndarray, ...]:
        if span.tgt_len % self.rate or span.mem_len % self.rate or span.ext_len or not span.mem_len:
            raise txl.InputError(
                f"tgt_len is {span.tgt_len}, mem_len {span.mem_len} and ext_len {span.ext_len}. A compressive memory "
                f"needs the first two to be positive multiples of compression_rate ({self.rate}), and no ext_len."
            )
        return np.zeros((streams, self.kept, self.architecture.d_model), np.float32), *super().empty(streams, span)

    def size(self, span: parts.Span) -> int:
        return self.kept + span.mem_len

    def filled(self, passed_B: Tensor, mem_len: int) -> Tensor:
        compressed_B = ops.minimum(ops.maximum(passed_B - mem_len, 0) // self.rate, self.kept)
        return ops.minimum(passed_B, mem_len) + compressed_B

    def recall(self, state: State, view: parts.View) -> Tensor:
        return ops.cat(state, 1)

    def remember(self, state: State, x_BTD: Tensor, view: parts.View) -> State:
        length = ops.amax(view["length_B"])
        compressed_BCD = parts.moved_on(state[0], self.compress(self.leaving(state, x_BTD)), length // self.rate)
        return compressed_BCD, parts.moved_on(state[1], x_BTD, length)

    def leaving(self, state: State, x_BTD: Tensor) -> Tensor:
        """The T oldest rows, which a whole segment pushes out of memory."""
        return ops.cat((state[1], x_BTD), 1)[:, : x_BTD.shape[1]]

    def compress(self, old_BTD: Tensor) -> Tensor:
        streams, rows, width = old_BTD.shape
        if self.convolve is None:
            return old_BTD.reshape(streams, rows // self.rate, self.rate, width).mean(2)
        return ops.cast(self.convolve(old_BTD.reshape(streams, rows // self.rate, -1)), ms.float32)


class CompressiveLM(txl.MemTransformerLM):
    architecture_type, memory_type = CompressiveArchitecture, CompressiveMemory
    statistics = ("reconstruction_loss",)

    def __init__(self, **settings: object) -> None:
        super().__init__(**settings)
        self.n_head, self.scale = self.architecture.n_head, self.architecture.d_head**-0.5
        self.dot, self.weigh = parts.Product(transpose=True), parts.Product(transpose=False)

    def measure(self, inputs: State, memory: tuple[State, ...], hidden_BTD: Tensor, view: parts.View) -> dict:
        """How far attention to the compressed rows is from attention to the rows themselves.

        No gradient reaches a memory's state, so this loss alone trains the convolution, and it trains nothing else.
        """
        errors = []
        for n in range(len(self.layers)):
            layer, x_BTD = self.layers[n], ops.stop_gradient(inputs[n])
            old_BTD = layer.memory.leaving(memory[n], x_BTD)
            new_BSD = layer.memory.compress(old_BTD)
            error_BTF = self.by_content(layer, x_BTD, old_BTD) - self.by_content(layer, x_BTD, new_BSD)
            errors.append((error_BTF * error_BTF).mean(2))
        # The rows that leave are text only once memory is full, and only if the segment has no padding.
        real_B = ops.logical_and(view["position_B"] >= memory[0][1].shape[1], view["length_B"] == hidden_BTD.shape[1])
        return {"reconstruction_loss": ops.stack(errors).mean(0) * ops.cast(real_B, ms.float32).reshape(-1, 1)}

    def by_content(self, layer: parts.Layer, x_BTD: Tensor, rows_BKD: Tensor) -> Tensor:
        """The layer's attention with no positions and no mask, and with its weights held still."""
        q_BTF = self.dot(x_BTD, ops.stop_gradient(layer.attention.query.weight))
        kv_BK2F = self.dot(rows_BKD, ops.stop_gradient(layer.attention.key_value.weight))
        k_HBKE, v_HBKE = ops.split(parts.split_heads(kv_BK2F, 2 * self.n_head), self.n_head, 0)
        scores_HBTK = self.dot(parts.split_heads(q_BTF, self.n_head) * self.scale, k_HBKE)
        return ops.cast(parts.merge_heads(self.weigh(ops.softmax(scores_HBTK, -1), v_HBKE)), ms.float32)
