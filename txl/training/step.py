"""The compiled training step: forward, backward, all-reduce, clipping and the update."""

import mindspore as ms
from mindspore import ParameterTuple, Tensor, nn, ops

from txl.config import Config, training_span
from txl.model.kernels import operators
from txl.model.recurrence import Memory, Recurrence
from txl.model.softmax import SampledSoftmax
from txl.model.transformer import MemTransformerLM
from txl.runtime import Runtime
from txl.runtime.entry import EntryCell
from txl.training.optimizers import Gradients, build_optimizer
from txl.training.parallel import Shards, SumOverRanks
from txl.training.precision import LossScale, OverflowFlag


class TrainStep(EntryCell):
    """One update from one chunk. Memory goes in and comes out as a value, and stays on the device."""

    def __init__(self, model: MemTransformerLM, config: Config, runtime: Runtime) -> None:
        super().__init__(auto_prefix=False)
        self.loss_scale = LossScale(config, runtime)
        self.backward = Backward(model, config, runtime, self.loss_scale)
        self.update = Update(model, config, runtime, self.loss_scale)

    def construct(self, rate: Tensor, memory: Memory, *chunk: Tensor) -> tuple[Tensor, Memory]:
        sums, memory = self.backward(memory, *chunk)
        return self.update(rate, sums), memory


class Loss(nn.Cell):
    def __init__(self, model: MemTransformerLM, config: Config, loss_scale: LossScale) -> None:
        super().__init__(auto_prefix=False)
        self.recurrence = Recurrence(model, training_span(config))
        self.softmax = model.softmax
        self.sampled_softmax = SampledSoftmax(model.softmax) if config.sample_softmax > 0 else None
        self.scale = loss_scale.factor

    def construct(self, memory: Memory, chunk: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Memory]:
        """The scaled loss, the loss, and the next memory. `chunk` holds the columns of `txl.data.feed.Chunk`."""
        tokens_BQ, targets_BT, position_B, length_B, weight_BT, dropout_keys_B, shared_key_1, negatives_S = chunk[:8]
        hidden_BTD, memory = self.recurrence(tokens_BQ, position_B, length_B, memory, dropout_keys_B, shared_key_1)
        if self.sampled_softmax is None:
            losses_BT = self.softmax(hidden_BTD, targets_BT, chunk[8:])
        else:
            losses_BT = self.sampled_softmax(hidden_BTD, targets_BT, negatives_S)
        loss = (losses_BT * weight_BT).sum()
        return loss * self.scale, loss, memory


class Backward(EntryCell):
    """A chunk's share of the step's sums: the loss, an overflow count, and then each piece's scaled gradient."""

    def __init__(self, model: MemTransformerLM, config: Config, runtime: Runtime, loss_scale: LossScale) -> None:
        super().__init__(auto_prefix=False)
        self.loss = Loss(model, config, loss_scale)
        self.weights = ParameterTuple(piece.parameter for piece in model.weights.pieces)
        self.differentiate = ms.grad(self.loss, None, self.weights, has_aux=True)
        self.overflow_flag = OverflowFlag(runtime) if runtime.flags_overflow else None

    def construct(self, memory: Memory, *chunk: Tensor) -> tuple[Gradients, Memory]:
        if self.overflow_flag is not None:
            chunk = (self.overflow_flag.clear_before(chunk[0]), *chunk[1:])
        gradients, (loss, next_memory) = self.differentiate(memory, chunk)
        overflows = ops.zeros_like(loss) if self.overflow_flag is None else self.overflow_flag(gradients)
        # Every row feeds the loss, padding too, so a finite loss vouches for the new memory.
        sound = ops.isfinite(loss)
        memory = tuple([ops.select(sound, next_memory[n], memory[n]) for n in range(len(memory))])
        return (loss, overflows, *gradients), memory


class Accumulate(nn.Cell):
    """Adds up the sums of two chunks, for batch_chunk."""

    def construct(self, first: Gradients, second: Gradients) -> Gradients:
        return tuple([first[n] + second[n] for n in range(len(first))])


class Update(nn.Cell):
    """Applies the step's sums, unless they are not finite. Returns [loss, gradient norm, applied, loss scale]."""

    def __init__(self, model: MemTransformerLM, config: Config, runtime: Runtime, loss_scale: LossScale) -> None:
        super().__init__(auto_prefix=False)
        pieces, ranks = model.weights.pieces, runtime.ranks
        weights = [piece.parameter for piece in pieces]
        self.sum_over_ranks = SumOverRanks() if ranks.size > 1 else None
        self.shards = Shards(weights, ranks) if config.shard_optimizer and ranks.size > 1 else None
        kernels = model.backend.kernels
        self.optimizer = build_optimizer(
            config, pieces, weights if self.shards is None else self.shards.shards, kernels
        )
        self.sum_of_squares = operators.sum_of_squares(kernels) if kernels else SumOfSquares()
        self.loss_scale = loss_scale
        self.most_norm = config.clip if config.clip_by == "norm" else 0.0
        self.most_value = config.clip if config.clip_by == "value" else 0.0

    def construct(self, rate: Tensor, sums: Gradients) -> Tensor:
        if self.sum_over_ranks is not None:
            sums = self.sum_over_ranks(sums)  # so all ranks reach the same verdict below
        loss, overflows, gradients = sums[0], sums[1], sums[2:]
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
        return ops.stack((loss, norm, ops.cast(finite, ms.float32), self.loss_scale(finite)))

    def clipped(self, gradients: Gradients, norm: Tensor, unscale: Tensor) -> tuple[Gradients, Tensor]:
        """Gradients and a factor for them, which the optimizer may apply without a pass of its own."""
        if self.most_value:
            most = self.most_value / unscale
            return tuple([ops.minimum(ops.maximum(gradient, -most), most) for gradient in gradients]), unscale
        return gradients, unscale * ops.minimum(self.most_norm / (norm + 1e-6), 1.0) if self.most_norm else unscale


class SumOfSquares(nn.Cell):
    def construct(self, x: Tensor) -> Tensor:
        return (x * x).sum()  # ops.square is far slower on CPU
