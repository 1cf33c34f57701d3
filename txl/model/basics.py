"""Matrix products in the chosen precision, and LayerNorm."""

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from txl.model.backend import Backend
from txl.model.weights import Weights


class Product(nn.Cell):
    """`a @ b`, or `a @ b.T`, of float32 tensors. Only inside it may the precision be lower."""

    def __init__(self, backend: Backend, *, transpose: bool, batched: bool = False) -> None:
        super().__init__(auto_prefix=False)
        self.precision = getattr(ms, backend.product_dtype)
        self.multiply = (ops.BatchMatMul if batched else ops.MatMul)(transpose_b=transpose)

    def construct(self, a: Tensor, b: Tensor) -> Tensor:
        return ops.cast(self.multiply(ops.cast(a, self.precision), ops.cast(b, self.precision)), ms.float32)


class Linear(nn.Cell):
    """Maps the last axis. The weight is [out, in], or [in, out] without `transpose`."""

    def __init__(
        self, backend: Backend, weight: Parameter, bias: Parameter | None = None, transpose: bool = True
    ) -> None:
        super().__init__(auto_prefix=False)
        self.weight, self.bias = weight, bias
        self.product = Product(backend, transpose=transpose)
        self.add_bias = ops.BiasAdd()

    def construct(self, x: Tensor) -> Tensor:
        rows = self.product(x.reshape(-1, x.shape[-1]), self.weight)
        if self.bias is not None:
            rows = self.add_bias(rows, self.bias)
        return rows.reshape(x.shape[:-1] + (-1,))


class LayerNorm(nn.Cell):
    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__(auto_prefix=False)
        self.gain, self.bias = weights.take(f"{name}.weight"), weights.take(f"{name}.bias")
        self.normalize = ops.LayerNorm(-1, -1, weights.architecture.layer_norm_eps)

    def construct(self, x: Tensor) -> Tensor:
        return self.normalize(x, self.gain, self.bias)[0]
