"""Progress for people: a line every log_interval steps, and a bar on a terminal."""

import logging
import sys
import time

from mindspore import Callback, RunContext
from tqdm import tqdm

from txl.callbacks.journal import Record
from txl.callbacks.progress import Training
from txl.inference.evaluate import format_score, score_of

logger = logging.getLogger(__name__)


class Log(Callback):
    def __init__(self, trainer: Training, metric: str, record: Record) -> None:
        self.trainer, self.metric, self.record = trainer, metric, record
        self._bar: tqdm | None = None
        self._last_line = self._now()
        self._first_step: tuple[float, int, int] | None = None

    def __enter__(self) -> "Log":
        if sys.stdout.isatty():
            total, done = self.trainer.config.max_step, self.trainer.progress.step
            self._bar = tqdm(total=total, initial=done, unit="step", file=sys.stdout, dynamic_ncols=True, leave=False)
            for handler in logging.getLogger("txl").handlers:
                handler.addFilter(self._make_room)
        self._last_line = self._now()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()
            for handler in logging.getLogger("txl").handlers:
                handler.removeFilter(self._make_room)

    def on_train_step_end(self, run_context: RunContext) -> None:
        trainer = self.trainer
        self._first_step = self._first_step or self._now()
        if trainer.progress.step % trainer.config.log_interval == 0:
            self.record(self._write_line())
            trainer.progress.reset_means()
        elif trainer.progress.step == trainer.config.max_step:
            self._write_line()
        if self._bar is not None:
            self._bar.update()

    def on_train_end(self, run_context: RunContext) -> None:
        if self.trainer.progress.step > self._last_line[1]:
            self._write_line()

    def _write_line(self) -> dict[str, object]:
        """Log the steps since the last line, and return their row of metrics."""
        trainer, progress = self.trainer, self.trainer.progress
        trainer.settle()
        now = self._now()
        seconds, steps, tokens = (new - old for new, old in zip(now, self._last_line, strict=True))
        self._last_line = now
        loss, norm = progress.means()
        score = format_score(loss, self.metric)
        remaining = self._pace(seconds / steps) * (trainer.config.max_step - progress.step)
        fields = [
            f"epoch {trainer.epoch + 1:3d} step {progress.step:>8d}",
            f"lr {trainer.rate:.3g}",
            f"ms/step {1000 * seconds / steps:5.2f}",
            f"tokens/s {tokens / seconds:.0f}",
            f"loss {loss:5.2f}",
            score,
            *([f"skipped {progress.skipped}"] if progress.skipped else []),
            f"remaining {tqdm.format_interval(remaining)}",
        ]
        logger.info("| %s", " | ".join(fields))
        if self._bar is not None:
            self._bar.set_postfix_str(" ".join(score.split()), refresh=False)
        return {
            "event": "train",
            "step": progress.step,
            "epoch": trainer.epoch + 1,
            "loss": loss,
            self.metric: score_of(loss, self.metric),
            "lr": trainer.rate,
            "grad_norm": norm,
            "loss_scale": trainer.loss_scale,
            "skipped": progress.skipped,
            "ranks": trainer.ranks.size,
            "tokens_per_s": tokens / seconds,
        }

    def _pace(self, fallback: float) -> float:
        """Seconds a step since the first, which also compiled."""
        now, first = self._now(), self._first_step
        return (now[0] - first[0]) / (now[1] - first[1]) if first and now[1] > first[1] else fallback

    def _now(self) -> tuple[float, int, int]:
        return time.perf_counter(), self.trainer.progress.step, self.trainer.tokens

    def _make_room(self, record: logging.LogRecord) -> bool:
        if self._bar is not None:
            self._bar.clear()
        return True
