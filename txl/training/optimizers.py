"""The update rules, with PyTorch's constants: MindSpore's optimizers place epsilon and start their sums otherwise."""

from collections.abc import Sequence
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from txl.config import Config
from txl.kernels import operators
from txl.model.weights import Piece

Gradients = tuple[Tensor, ...]
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class Optimizer(nn.Cell):
    """Updates `weights`: one Parameter for each of the model's pieces, whole or this rank's shard of it."""

    skips_by_itself = False  # otherwise it must be called only for a step that applies

    def __init__(self, config: Config, pieces: Sequence[Piece], weights: Sequence[Parameter]) -> None:
        super().__init__(auto_prefix=False)
        self.weights = ParameterTuple(weights)
        self.decays = tuple(config.weight_decay if piece.role in ("weight", "projection") else 0.0 for piece in pieces)
        self.updates = Parameter(Tensor(0, ms.int32), name="optimizer.updates", requires_grad=False)
        self.slots: dict[str, ParameterTuple] = {}

    def slot(self, name: str) -> ParameterTuple:
        """A number kept for each weight, starting at 0. Checkpoints store it under `name`."""
        self.slots[name] = ParameterTuple(
            Parameter(Tensor(np.zeros(weight.shape, np.float32)), name=f"{name}.{weight.name}", requires_grad=False)
            for weight in self.weights
        )
        return self.slots[name]

    def construct(self, gradients: Gradients, factor: Tensor, rate: Tensor, applies: Tensor) -> Tensor:
        """One update from `factor` times the gradients."""
        updates = self.count(applies)
        self.apply_all(tuple([gradient * factor for gradient in gradients]), rate, updates)
        return updates

    def count(self, applies: Tensor) -> Tensor:
        updates = self.updates + ops.cast(applies, ms.int32)
        ops.assign(self.updates, updates)
        return ops.cast(updates, ms.float32)

    def apply_all(self, gradients: Gradients, rate: Tensor, updates: Tensor) -> bool:
        raise NotImplementedError

    def with_l2(self, n: int, gradient: Tensor) -> Tensor:
        return gradient + self.decays[n] * self.weights[n] if self.decays[n] else gradient


class Adam(Optimizer):
    """Adam, and AdamW, whose decay bypasses the moments (Loshchilov and Hutter, 2019)."""

    skips_by_itself = True  # a branch in the graph would make the host wait for the card in every step

    def __init__(self, config: Config, pieces: Sequence[Piece], weights: Sequence[Parameter]) -> None:
        super().__init__(config, pieces, weights)
        self.decoupled = config.optim == "adamw"
        self.mean, self.square = self.slot("mean"), self.slot("square")
        self.beta1, self.beta2 = Tensor(BETA1, ms.float32), Tensor(BETA2, ms.float32)
        self.adam = ops.Adam()

    def construct(self, gradients: Gradients, factor: Tensor, rate: Tensor, applies: Tensor) -> Tensor:
        updates, skips = ops.maximum(self.count(applies), 1.0), ops.logical_not(applies)
        power1, power2 = ops.pow(self.beta1, updates), ops.pow(self.beta2, updates)
        epsilon = EPSILON * ops.sqrt(1 - power2)  # the operator adds it before the bias correction
        # With betas of 1, a rate of 0 and a finite gradient, the operator changes nothing.
        skipped = ops.cast(skips, ms.float32)
        beta1, beta2, rate = ops.maximum(self.beta1, skipped), ops.maximum(self.beta2, skipped), rate * (1 - skipped)
        for n in range(len(gradients)):
            weight, gradient = self.weights[n], ops.masked_fill(gradients[n] * factor, skips, 0.0)
            if not self.decoupled:
                gradient = self.with_l2(n, gradient)
            elif self.decays[n]:
                ops.assign(weight, weight * (1 - rate * self.decays[n]))
            self.adam(weight, self.mean[n], self.square[n], power1, power2, rate, beta1, beta2, epsilon, gradient)
        return updates


class FusedAdam(Adam):
    """`Adam` as a C++ kernel, which also scales the gradient and skips a bad step, in one pass over each weight."""

    def __init__(self, config: Config, pieces: Sequence[Piece], weights: Sequence[Parameter], kernels: Path) -> None:
        super().__init__(config, pieces, weights)
        self.fused = operators.adam(kernels)
        decays = [(0, decay) if self.decoupled else (decay, 0) for decay in self.decays]
        self.constants = tuple(operators.constants(BETA1, BETA2, EPSILON, *pair) for pair in decays)

    def construct(self, gradients: Gradients, factor: Tensor, rate: Tensor, applies: Tensor) -> Tensor:
        updates = self.count(applies)
        step = ops.stack((factor, rate, updates, ops.cast(applies, ms.float32)))
        for n in range(len(gradients)):
            self.fused(self.weights[n], self.mean[n], self.square[n], gradients[n], step, self.constants[n])
        return updates


class Lamb(Optimizer):
    """Adam's direction, rescaled to each stored tensor's own norm (You et al., 2020)."""

    def __init__(self, config: Config, pieces: Sequence[Piece], weights: Sequence[Parameter]) -> None:
        super().__init__(config, pieces, weights)
        self.mean, self.square = self.slot("mean"), self.slot("square")
        self.beta1, self.beta2 = Tensor(BETA1, ms.float32), Tensor(BETA2, ms.float32)
        names = list(dict.fromkeys(piece.name for piece in pieces))
        self.tensor_count = len(names)
        self.tensor_of = Tensor(np.array([names.index(piece.name) for piece in pieces], np.int32))
        sharded = weights[0] is not pieces[0].parameter
        self.sum_over_ranks = ops.AllReduce() if sharded else None

    def apply_all(self, gradients: Gradients, rate: Tensor, updates: Tensor) -> bool:
        correction1, correction2 = 1 - ops.pow(self.beta1, updates), 1 - ops.pow(self.beta2, updates)
        directions, squares = [], []
        for n in range(len(gradients)):
            mean = self.beta1 * self.mean[n] + (1 - self.beta1) * gradients[n]
            square = self.beta2 * self.square[n] + (1 - self.beta2) * ops.square(gradients[n])
            ops.assign(self.mean[n], mean)
            ops.assign(self.square[n], square)
            directions.append(self.with_l2(n, mean / correction1 / (ops.sqrt(square / correction2) + 1e-6)))
            squares.append(ops.stack((ops.square(self.weights[n]).sum(), ops.square(directions[n]).sum())))
        by_tensor = ops.unsorted_segment_sum(ops.stack(squares), self.tensor_of, self.tensor_count)
        if self.sum_over_ranks is not None:
            by_tensor = self.sum_over_ranks(by_tensor)
        norms = ops.sqrt(ops.gather(by_tensor, self.tensor_of, 0))
        measurable = ops.minimum(norms[:, 0], norms[:, 1]) > 0
        trust = ops.select(measurable, norms[:, 0] / ops.maximum(norms[:, 1], 1e-30), ops.ones_like(norms[:, 0]))
        for n in range(len(gradients)):
            ops.assign(self.weights[n], self.weights[n] - rate * trust[n] * directions[n])
        return True


class Sgd(Optimizer):
    def __init__(self, config: Config, pieces: Sequence[Piece], weights: Sequence[Parameter]) -> None:
        super().__init__(config, pieces, weights)
        self.momentum = config.mom
        self.velocity = self.slot("velocity") if config.mom else None

    def apply_all(self, gradients: Gradients, rate: Tensor, updates: Tensor) -> bool:
        for n in range(len(gradients)):
            direction = self.with_l2(n, gradients[n])
            if self.velocity is not None:
                direction = self.momentum * self.velocity[n] + direction
                ops.assign(self.velocity[n], direction)
            ops.assign(self.weights[n], self.weights[n] - rate * direction)
        return True


class Adagrad(Optimizer):
    def __init__(self, config: Config, pieces: Sequence[Piece], weights: Sequence[Parameter]) -> None:
        super().__init__(config, pieces, weights)
        self.square_sum = self.slot("square_sum")

    def apply_all(self, gradients: Gradients, rate: Tensor, updates: Tensor) -> bool:
        for n in range(len(gradients)):
            gradient = self.with_l2(n, gradients[n])
            square_sum = self.square_sum[n] + ops.square(gradient)
            ops.assign(self.square_sum[n], square_sum)
            ops.assign(self.weights[n], self.weights[n] - rate * gradient / (ops.sqrt(square_sum) + 1e-10))
        return True


def build_optimizer(
    config: Config, pieces: Sequence[Piece], weights: Sequence[Parameter], kernels: Path | None
) -> Optimizer:
    rule = {"adam": Adam, "adamw": Adam, "lamb": Lamb, "sgd": Sgd, "adagrad": Adagrad}[config.optim]
    return FusedAdam(config, pieces, weights, kernels) if kernels and rule is Adam else rule(config, pieces, weights)
