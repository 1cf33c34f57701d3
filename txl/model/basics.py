"""What every other part is made of."""

import sys
from typing import Any, Literal, get_args

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer
from mindspore.nn.utils import no_init_parameters

from txl.errors import InputError
from txl.model.architecture import Architecture
from txl.source import pin

# A role decides a weight's initial values (see `draw` in weights.py), and whether weight decay applies.
# "last" is a weight that starts at zero.
Role = Literal["weight", "projection", "last", "gain", "bias", "query_bias"]


class Part(nn.Cell):
    """A piece of the model. Its products run in `precision`, which is lower under fp16 and bf16."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        pin(getattr(sys.modules.get(cls.__module__), "__file__", None), again=True)

    def __init__(self) -> None:
        super().__init__(auto_prefix=False)
        self.precision = ms.float32


def weight(*shape: int, role: Role = "weight") -> Parameter:
    """A trained Parameter. It gets its values, from the seed or from a checkpoint, once the model is whole."""
    if role not in get_args(Role):
        raise InputError(f"A weight's role is {role!r}. Choose one of: {', '.join(get_args(Role))}.")
    with no_init_parameters():  # so that a model too large for this machine can still be counted
        parameter = Parameter(initializer("zeros", shape, ms.float32))
    parameter.role = role
    return parameter


class Product(Part):
    """`a @ b`, or `a @ b.T`, over the last two axes. A `b` with only two serves all of `a`'s leading axes."""

    def __init__(self, *, transpose: bool) -> None:
        super().__init__()
        self.transpose = transpose

    def construct(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = ops.cast(a, self.precision), ops.cast(b, self.precision)
        if b.ndim > 2:
            return ops.BatchMatMul(False, self.transpose)(a, b)
        rows = a if a.ndim == 2 else a.reshape(-1, a.shape[-1])
        return ops.MatMul(False, self.transpose)(rows, b).reshape(*a.shape[:-1], -1)


class Linear(Part):
    """Maps the last axis. `stacked` such maps, as of keys and values, may share one weight, [stacked * out, in]."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = False, stacked: int = 1) -> None:
        super().__init__()
        self.weight, self.stacked = weight(stacked * outputs, inputs), stacked
        self.bias = weight(stacked * outputs, role="bias") if bias else None
        self.product = Product(transpose=True)

    def construct(self, x: Tensor) -> Tensor:
        y = self.product(x, self.weight)
        return y if self.bias is None else add_bias(y, self.bias)


class LayerNorm(Part):
    """Always in float32."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.gain, self.bias = weight(architecture.d_model, role="gain"), weight(architecture.d_model, role="bias")
        self.epsilon = architecture.layer_norm_eps

    def construct(self, x: Tensor) -> Tensor:
        return ops.LayerNorm(-1, -1, self.epsilon)(ops.cast(x, ms.float32), self.gain, self.bias)[0]


def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    """A plain sum's gradient is far slower on CPU."""
    return ops.BiasAdd()(x.reshape(-1, x.shape[-1]), ops.cast(bias, x.dtype)).reshape(x.shape)
