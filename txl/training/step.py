"""The compiled training step: forward, backward, all-reduce, clipping and the update."""

import mindspore as ms
from mindspore import ParameterTuple, Tensor, nn, ops

from txl.config import Config, training_span
from txl.model.recurrence import Memory, Recurrence
from txl.model.softmax import SampledSoftmax
from txl.model.transformer import MemTransformerLM
from txl.runtime import Runtime
from txl.runtime.entry import EntryCell
from txl.training.optimizers import Gradients
from txl.training.precision import LossScale, OverflowFlag
from txl.training.update import Update


class TrainStep(EntryCell):
    """One update from one chunk. Memory goes in and comes out as a value, and stays on the device."""

    def __init__(self, model: MemTransformerLM, config: Config, runtime: Runtime) -> None:
        super().__init__(auto_prefix=False)
        self.loss_scale = LossScale(config, runtime)
        self.backward = Backward(model, config, runtime, self.loss_scale)
        self.update = Update(model, config, runtime, self.loss_scale, model.backend.kernels)

    def construct(self, rate: Tensor, memory: Memory, *chunk: Tensor) -> tuple[Tensor, Memory]:
        sums, memory = self.backward(memory, *chunk)
        return self.update(rate, sums[2:], sums[0], sums[1], sums[0].reshape(1)), memory


class Loss(nn.Cell):
    def __init__(self, model: MemTransformerLM, config: Config, loss_scale: LossScale) -> None:
        super().__init__(auto_prefix=False)
        self.recurrence = Recurrence(model, training_span(config))
        self.softmax = model.softmax
        self.sampled_softmax = SampledSoftmax(model.softmax) if config.sample_softmax > 0 else None
        self.scale = loss_scale.factor

    def construct(self, memory: Memory, chunk: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Memory]:
        """The scaled loss, the loss, and the next memory. `chunk` holds the columns of a `Chunk`."""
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
