"""The host's side of training: it feeds the compiled step, reads its reports, and saves and restores its state."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from txl.callbacks.progress import Progress
from txl.config import Config
from txl.data.batches.feed import Feed
from txl.errors import TxlError
from txl.model.recurrence import Memory
from txl.model.transformer import MemTransformerLM
from txl.runtime import Runtime, cached_graph
from txl.training.schedule import learning_rate
from txl.training.step import Accumulate, TrainStep
from txl.training.update import Report

logger = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 50  # a dynamic scale falls from its largest value to 1 in half as many


class Trainer:
    def __init__(
        self, model: MemTransformerLM, config: Config, runtime: Runtime, feed: Feed, progress: Progress
    ) -> None:
        self.model, self.config, self.ranks, self.feed, self.progress = model, config, runtime.ranks, feed, progress
        self.step_cell = TrainStep(model, config, runtime)
        self.rate, self.epoch, self.loss_scale = 0.0, 0, 1.0  # of the latest step
        self.tokens = 0  # trained on since this process began, over all ranks
        self._accumulate = Accumulate()
        self._stream_numbers = feed.stream_numbers[self.ranks.rank]
        empty_memory = self.step_cell.backward.loss.recurrence.empty_memory
        self._memories: list[Memory] = [empty_memory(len(numbers)) for numbers in self._stream_numbers]
        self._unread: list[Tensor] = []
        self._first = True

    def fit(self, last_step: int, callbacks: Sequence[ms.Callback]) -> None:
        """Train until `last_step`, or until a callback asks to stop."""
        dataset = self.feed.dataset(range(self.progress.step, last_step), self.ranks.rank)
        # Sink mode would hide steps from the callbacks, and a step's input is only a few kilobytes.
        ms.Model(_Network(self)).train(1, dataset, [_CountSteps(self.progress), *callbacks], dataset_sink_mode=False)

    def step(self, *columns: Tensor) -> Tensor:
        """One update from one row of the dataset. It does not wait for the device."""
        progress, cell = self.progress, self.step_cell
        self.rate = learning_rate(self.config, progress.step, progress.decays)
        rate = Tensor(self.rate, ms.float32)
        if len(self._memories) == 1:
            with cached_graph(self._graph_key(columns)) if self._first else nullcontext():
                report, self._memories[0] = cell(rate, _variable(self._memories[0]), *columns)
        else:
            width, total = len(columns) // len(self._memories), None
            for n, memory in enumerate(self._memories):
                with cached_graph(self._graph_key(columns)) if self._first and n == 0 else nullcontext():
                    sums, self._memories[n] = cell.backward(_variable(memory), *columns[n * width : (n + 1) * width])
                total = sums if total is None else self._accumulate(_variable(total), _variable(sums))
            report = cell.update(rate, _variable(total[2:]), total[0], total[1], total[0].reshape(1))  # type: ignore[index]
        place = self.feed.timetable.place(progress.step)
        self.epoch, self._first = place.epoch, False
        self.tokens += place.length * self.config.batch_size
        progress.step += 1
        self._unread.append(report)
        return report

    def _graph_key(self, columns: Sequence[Tensor]) -> str:
        return repr((self.model.architecture, self.model.backend, [column.shape for column in columns]))

    def settle(self) -> None:
        """Wait for the steps under way, and bring `progress` up to date. It raises if the run has diverged."""
        progress, reports, self._unread = self.progress, self._unread, []
        for step, report in enumerate(reports, progress.step - len(reports) + 1):
            loss, norm, applied, self.loss_scale, _ = Report.of(report)
            progress.count_step(loss, norm, applied)
            if not applied and not self.step_cell.loss_scale.tolerates_overflow:
                raise _diverged(f"The {'gradient' if math.isfinite(loss) else 'loss'} of step {step} is not finite.")
            if progress.skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
                raise _diverged(f"Step {step} is the {MOST_SKIPS_IN_A_ROW}th in a row to overflow.")

    def state(self, *, copy: bool = True) -> dict[str, np.ndarray]:
        """All that a resumed run needs besides weights and progress, whatever its ranks. Every rank must call this."""
        state = self.step_cell.update.state(copy=copy)
        numbers = self.feed.stream_numbers.ravel()
        for layer in range(len(self._memories[0])):
            rows = self.ranks.gather(np.concatenate([memory[layer].asnumpy() for memory in self._memories]))
            by_number = np.argsort(numbers)[-self.config.batch_size :]  # the spare rows, -1, sort first
            state[f"memory.{layer}"] = rows.reshape(len(numbers), *rows.shape[2:])[by_number]
        return state

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        assert self._first, "a graph that has run may keep its old scalars"
        self.step_cell.update.restore(state)
        layers = range(len(self._memories[0]))
        # A spare row gets the last stream's memory, which does no harm: it has no targets.
        self._memories = [tuple(Tensor(state[f"memory.{n}"][rows]) for n in layers) for rows in self._stream_numbers]


def _variable(tensors: Sequence[Tensor] | None) -> tuple[Tensor, ...]:
    """Graph mode takes a plain tuple for a constant, and would compile again for each new value."""
    return ms.mutable(tuple(tensors)) if tensors else ()


def _diverged(cause: str) -> TxlError:
    return TxlError(
        f"{cause} It reached neither the weights nor a checkpoint.\n"
        "Train in a new folder with a lower lr, a longer warmup_step or, in float16, a dynamic or lower loss scale."
    )


class _Network(nn.Cell):
    """What `Model.train` calls. The trainer adds what no dataset can know ahead: the memory and the rate."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(auto_prefix=False)
        self.model, self.trainer = trainer.model, trainer

    def __call__(self, *columns: Tensor) -> Tensor:
        return self.trainer.step(*columns)[0]


class _CountSteps(ms.Callback):
    """Makes `cur_step_num` the run's own step, where MindSpore would start a resumed run at 1."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def on_train_begin(self, run_context: ms.RunContext) -> None:
        run_context.original_args().cur_step_num = self.progress.step
