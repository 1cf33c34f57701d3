"""One run, from its settings to its closing test. The same call continues a run that was stopped."""

import logging
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from mindspore import Callback

from txl.callbacks.journal import Record, console, journal
from txl.callbacks.log import Log
from txl.callbacks.profile import Profile
from txl.callbacks.progress import Progress
from txl.callbacks.save import Save
from txl.callbacks.stop import Alarm, Stop
from txl.callbacks.validate import Validate
from txl.config import Config, redact, validation_span
from txl.data import Corpus
from txl.data.batches.feed import Feed
from txl.errors import SAVED_BUT_UNFINISHED
from txl.inference.build import build_model
from txl.inference.evaluate import AbandonedError, Evaluation, Evaluator
from txl.runtime import Runtime, serve_if_scheduler, start
from txl.storage import Run, open_run, stage_data
from txl.training.origin import Origin, find_origin, own_corpus, share_checkpoint
from txl.training.plan import RULE, describe
from txl.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """`status` is the command's exit status, and `test` the closing test of a finished run."""

    status: int
    step: int
    test: Evaluation | None = None


def train(config: Config, callbacks: Sequence[Callback] = ()) -> Outcome:
    began = time.monotonic()
    serve_if_scheduler()
    with console(), ExitStack() as stack:
        config = stage_data(config)
        corpus = own_corpus(config)  # before the ranks meet, so that none waits in a collective for it
        alarm = stack.enter_context(Alarm(config, began))
        runtime = start(config)
        # Entered after the alarm, so that the deadline covers the last uploads.
        run = stack.enter_context(open_run(config.train_url)) if runtime.ranks.rank == 0 else None
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="txl-")))
        origin = find_origin(config, corpus, run, runtime.ranks, scratch)
        config = origin.config
        if outcome := _already_done(origin, run, runtime):
            return outcome

        trainer = _build_trainer(origin, runtime)
        runtime.ranks.barrier()  # all have read the checkpoint, which may be pruned from here on
        if run is not None:
            run.begin(config, origin.step)
        record = stack.enter_context(journal(run, origin.step, config.tensorboard))
        _announce(origin, runtime)

        evaluator = Evaluator(trainer.model, validation_span(config), config.eval_batch_size, runtime)
        validate = Validate(trainer, evaluator, origin.corpus, record, alarm.ringing)
        save = Save(trainer, origin.corpus.vocabulary, run)
        stop = Stop(trainer, alarm, save, polls_are_free=runtime.device == "CPU" and runtime.ranks.size == 1)
        log = Log(trainer, origin.corpus.vocabulary.metric, record)
        profile = [Profile(run.path / "profile")] if config.profile and run is not None else []

        validate.run_if_due()
        save.save()
        last_step = min(config.max_step, config.stop_step or config.max_step)
        if origin.step < last_step and not validate.due:
            logger.info("Compiling the training step" if config.mode == "graph" else "Running step by step")
            trainer.fit(last_step, [*profile, log, validate, save, *callbacks, stop])
            save.save()

        step = trainer.progress.step
        if step == config.max_step and not validate.due:
            best = share_checkpoint(run.best() if run else None, runtime.ranks, scratch)
            assert best is not None
            trainer.model.weights.load(best.weights())
            if test := _test(evaluator, origin.corpus, step, best.step, record, alarm):
                return Outcome(0, step, test)
        unfinished = validate.due or step == config.max_step or (stop.rang and step < last_step)
        logger.info("Saved at step %d in %s. %s", step, redact(config.train_url), _how_to_go_on(config, step))
        return Outcome(SAVED_BUT_UNFINISHED if unfinished else 0, step)


def _build_trainer(origin: Origin, runtime: Runtime) -> Trainer:
    """Every rank starts from the same weights, as all read one checkpoint or draw from one seed."""
    config, corpus, resumed = origin.config, origin.corpus, origin.resumed
    model = build_model(config, len(corpus.vocabulary), runtime, origin.weights(), origin.step)
    progress = Progress(**resumed.progress) if resumed else Progress(corpus=corpus.fingerprint)
    trainer = Trainer(model, config, runtime, Feed(config, corpus, runtime.ranks.size), progress)
    if resumed:
        trainer.restore(resumed.state())
    return trainer


def _already_done(origin: Origin, run: Run | None, runtime: Runtime) -> Outcome | None:
    config, step = origin.config, origin.step
    if step == config.max_step:
        rows = [row for row in run.rows() if (row["event"], row["step"]) == ("test", step)] if run else []
        if row := runtime.ranks.share(rows[-1] if rows else None):
            logger.info("The run in %s is finished. A larger --max_step extends it.", redact(config.train_url))
            test = Evaluation.from_dict(row)
            _report(test, row["best_step"])
            return Outcome(0, step, test)
    elif config.stop_step and step >= config.stop_step:
        logger.info("The run in %s is at step %d. %s", redact(config.train_url), step, _how_to_go_on(config, step))
        return Outcome(0, step)
    return None


def _announce(origin: Origin, runtime: Runtime) -> None:
    config = origin.config
    logger.info("%s", describe(config, len(origin.corpus.vocabulary)))
    per_card = -(-config.batch_size // runtime.ranks.size)
    logger.info("Device: %s; batch_size %d in all, up to %d a rank", runtime.describe(), config.batch_size, per_card)
    if origin.resumed:
        logger.info("Resuming from step %d", origin.step)
        if (earlier := origin.resumed.config.max_step) < config.max_step:
            stretched = " The cosine stretches to the new length, so the rate rises again." * (
                config.scheduler == "cosine"
            )
            logger.warning("The run is extended from max_step %d to %d.%s", earlier, config.max_step, stretched)


def _test(
    evaluator: Evaluator, corpus: Corpus, step: int, best_step: int, record: Record, alarm: Alarm
) -> Evaluation | None:
    try:
        test = evaluator.evaluate(corpus, "test", must_stop=alarm.ringing)
    except AbandonedError:
        return None
    record({"event": "test", "step": step, "best_step": best_step, **test.to_dict()})
    _report(test, best_step)
    return test


def _report(test: Evaluation, best_step: int) -> None:
    conditions = f"| Test of the best checkpoint, step {best_step} | {test.conditions()}"
    logger.info("%s", "\n".join([RULE, conditions, f"| End of training | {test.result()}", RULE]))


def _how_to_go_on(config: Config, step: int) -> str:
    held = config.stop_step and config.stop_step <= step < config.max_step
    return f"Run the same command{' without --stop_step' if held else ''} to continue."
