"""From a step's gradients to new weights: all-reduce, clipping and the optimizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from txl.config import Config
from txl.kernels import operators
from txl.model.transformer import MemTransformerLM
from txl.runtime import Runtime
from txl.training.optimizers import Gradients, build_optimizer
from txl.training.parallel import Shards, SumOverRanks
from txl.training.precision import LossScale


class Report(NamedTuple):
    """What one step tells the host. It leaves the device as one tensor, so that reading it is one transfer."""

    loss: float
    grad_norm: float
    applied: bool
    loss_scale: float  # of the next step
    measures: list[float]

    @classmethod
    def of(cls, packed: Tensor) -> "Report":
        loss, grad_norm, applied, loss_scale, *measures = packed.asnumpy().tolist()
        return cls(loss, grad_norm, bool(applied), loss_scale, measures)


class Update(nn.Cell):
    """Applies the step's gradients, unless they are not finite. `Report.of` reads what it returns."""

    def __init__(
        self, model: MemTransformerLM, config: Config, runtime: Runtime, loss_scale: LossScale, kernels: Path | None
    ) -> None:
        super().__init__(auto_prefix=False)
        pieces, ranks = model.weights.pieces, runtime.ranks
        weights = [piece.parameter for piece in pieces]
        self.sum_over_ranks = SumOverRanks() if ranks.size > 1 else None
        self.shards = Shards(weights, ranks) if config.shard_optimizer and ranks.size > 1 else None
        self.optimizer = build_optimizer(
            config, pieces, weights if self.shards is None else self.shards.shards, kernels
        )
        self.sum_of_squares = operators.sum_of_squares(kernels) if kernels else SumOfSquares()
        self.loss_scale, self.weights = loss_scale, model.weights
        self.most_norm = config.clip if config.clip_by == "norm" else 0.0
        self.most_value = config.clip if config.clip_by == "value" else 0.0

    def construct(
        self, rate: Tensor, gradients: Gradients, loss: Tensor, overflows: Tensor, measures: Tensor
    ) -> Tensor:
        """All but the rate are this rank's shares of sums. `measures` is a vector that is only reported."""
        if self.sum_over_ranks is not None:  # so all ranks reach the same verdict below
            loss, overflows, measures, *summed = self.sum_over_ranks((loss, overflows, measures, *gradients))
            gradients = tuple(summed)
        unscale = 1 / self.loss_scale.factor
        norm = ops.sqrt(ops.stack([self.sum_of_squares(gradient) for gradient in gradients]).sum()) * unscale
        finite = ops.logical_and(ops.isfinite(loss + norm), overflows < 0.5)
        if self.shards is not None:
            gradients = self.shards(gradients)
        gradients, factor = self.clipped(gradients, norm, unscale)
        if self.optimizer.skips_by_itself or finite:
            self.optimizer(gradients, factor, rate, finite)
        if self.shards is not None:
            self.shards.publish()
        return ops.cat((ops.stack((loss, norm, ops.cast(finite, ms.float32), self.loss_scale(finite))), measures))

    def clipped(self, gradients: Gradients, norm: Tensor, unscale: Tensor) -> tuple[Gradients, Tensor]:
        """Gradients and a factor for them, which the optimizer may apply without a pass of its own."""
        if self.most_value:
            most = self.most_value / unscale
            return tuple([ops.minimum(ops.maximum(gradient, -most), most) for gradient in gradients]), unscale
        return gradients, unscale * ops.minimum(self.most_norm / (norm + 1e-6), 1.0) if self.most_norm else unscale

    def state(self, *, copy: bool = True) -> dict[str, np.ndarray]:
        """The optimizer's and the loss scale's state, whole, whatever the ranks. Every rank must call this."""
        state = {scalar.name: scalar.asnumpy() for scalar in self._scalars()}
        for slot, parameters in self.optimizer.slots.items():
            values = [parameter.asnumpy() for parameter in parameters]
            whole = self.weights.join(values if self.shards is None else self.shards.wholes_of(values), copy=copy)
            state.update({f"optimizer.{slot}.{name}": value for name, value in whole.items()})
        return state

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        for scalar in self._scalars():
            scalar.set_data(Tensor(state[scalar.name]))
        for slot, parameters in self.optimizer.slots.items():
            whole = {piece.name: state[f"optimizer.{slot}.{piece.name}"] for piece in self.weights.pieces}
            for parameter, value in zip(parameters, self.weights.split(whole), strict=True):
                parameter.set_data(Tensor(value if self.shards is None else self.shards.share_of(value)))

    def _scalars(self) -> list[Parameter]:
        return [self.optimizer.updates, self.loss_scale.factor, self.loss_scale.calm_steps]


class SumOfSquares(nn.Cell):
    def construct(self, x: Tensor) -> Tensor:
        return (x * x).sum()  # ops.square is far slower on CPU
