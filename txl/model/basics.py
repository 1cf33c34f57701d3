"""The parts of a layer besides attention. Where a Cell has `fused`, that C++ kernel does the same in one pass."""

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from txl.kernels import operators
from txl.model.backend import Backend
from txl.model.dropout import Dropout, WithDropout
from txl.model.weights import Weights


class Product(nn.Cell):
    """`a @ b`, or `a @ b.T`, of float32 tensors. Only inside it may the precision be lower."""

    def __init__(self, backend: Backend, *, transpose: bool, batched: bool = False) -> None:
        super().__init__(auto_prefix=False)
        self.precision = getattr(ms, backend.product_dtype)
        self.multiply = (ops.BatchMatMul if batched else ops.MatMul)(transpose_b=transpose)
        self.fused = operators.matmul(backend.kernels, transpose=transpose) if backend.kernels and not batched else None

    def construct(self, a: Tensor, b: Tensor) -> Tensor:
        if self.fused is not None:
            return self.fused(a, b)
        if a.ndim > b.ndim:
            return self.rows(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], -1)
        return self.rows(a, b)

    def rows(self, a: Tensor, b: Tensor) -> Tensor:
        return ops.cast(self.multiply(ops.cast(a, self.precision), ops.cast(b, self.precision)), ms.float32)


class Linear(nn.Cell):
    """Maps the last axis. The weight is [out, in], or [in, out] without `transpose`."""

    def __init__(self, backend: Backend, weight: Parameter, transpose: bool = True) -> None:
        super().__init__(auto_prefix=False)
        self.weight, self.product = weight, Product(backend, transpose=transpose)

    def construct(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight)


class LayerNorm(nn.Cell):
    def __init__(self, weights: Weights, name: str, backend: Backend) -> None:
        super().__init__(auto_prefix=False)
        self.gain, self.bias = weights.take(f"{name}.weight"), weights.take(f"{name}.bias")
        self.normalize = ops.LayerNorm(-1, -1, weights.architecture.layer_norm_eps)
        self.ones = Tensor(np.ones(self.gain.shape, np.float32))
        self.zeros = Tensor(np.zeros(self.gain.shape, np.float32))
        self.fused = None
        if backend.kernels and weights.architecture.pre_lnorm:  # otherwise it is a part of `Residual`'s kernel
            self.fused = operators.norm(backend.kernels)
            self.epsilon = operators.constants(weights.architecture.layer_norm_eps)

    def construct(self, x: Tensor) -> Tensor:
        if self.fused is not None:
            return self.fused(x, self.gain, self.bias, self.epsilon)
        return self.normalize(x, self.gain, self.bias)[0]

    def of_constant(self, x: Tensor) -> Tensor:
        """For an `x` that takes no gradient. MindSpore 2.7's PyNative frees it before the gain's gradient reads it."""
        if self.fused is not None:
            return self.construct(x)
        return self.normalize(x, self.ones, self.zeros)[0] * self.gain + self.bias


class Activate(nn.Cell):
    """Finishes the linear map `name`: its bias, ReLU and dropout."""

    def __init__(self, weights: Weights, name: str, backend: Backend) -> None:
        super().__init__(auto_prefix=False)
        rate = weights.architecture.dropout
        self.bias, self.dropout = weights.take(f"{name}.bias"), Dropout(rate, name, backend)
        self.fused = WithDropout(operators.activate(backend.kernels), rate, name) if backend.kernels else None

    def construct(self, x: Tensor, keys_B: Tensor | None) -> Tensor:
        if self.fused is not None:
            return self.fused(x, self.bias, keys_B)
        return self.dropout(ops.relu(add_bias(x, self.bias)), keys_B)


class Residual(nn.Cell):
    """Finishes a block's last linear map, `name`: any bias, dropout, the residual sum, and `norm` unless pre_lnorm."""

    def __init__(self, weights: Weights, name: str, norm: LayerNorm, backend: Backend) -> None:
        super().__init__(auto_prefix=False)
        architecture = weights.architecture
        self.biased, self.norm = f"{name}.bias" in weights.tensors, None if architecture.pre_lnorm else norm
        self.bias = weights.take(f"{name}.bias") if self.biased else Tensor(np.zeros(architecture.d_model, np.float32))
        self.dropout = Dropout(architecture.dropout, name, backend)
        self.fused = None
        if backend.kernels and not architecture.pre_lnorm:
            kernel = operators.add_and_norm(backend.kernels)
            self.fused = WithDropout(kernel, architecture.dropout, name, architecture.layer_norm_eps)

    def construct(self, x_BQD: Tensor, change_BQD: Tensor, keys_B: Tensor | None) -> Tensor:
        if self.fused is not None:
            return self.fused(change_BQD, self.bias, x_BQD, self.norm.gain, self.norm.bias, keys_B)  # type: ignore[union-attr]
        x_BQD = x_BQD + self.dropout(add_bias(change_BQD, self.bias) if self.biased else change_BQD, keys_B)
        return x_BQD if self.norm is None else self.norm(x_BQD)


def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    return ops.bias_add(x.reshape(-1, x.shape[-1]), bias).reshape(x.shape)
