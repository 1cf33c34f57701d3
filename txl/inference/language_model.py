"""A trained model, ready to use. `txl.load` returns one."""

import logging
import secrets
from typing import Any

import numpy as np

from txl.config import testing_span
from txl.data import open_corpus
from txl.inference.build import build_model
from txl.inference.evaluate import Evaluation, Evaluator
from txl.inference.generate import Generation, Writer
from txl.inference.overrides import (
    CORPUS,
    LENGTHS,
    Overrides,
    checked_overrides,
    on_this_machine,
    with_corpus,
    with_lengths,
)
from txl.inference.sampling import Sampling
from txl.runtime import start
from txl.storage import Checkpoint, stage_data

logger = logging.getLogger(__name__)


class LanguageModel:
    def __init__(self, checkpoint: Checkpoint, given: Overrides) -> None:
        self.config = config = with_corpus(on_this_machine(checkpoint.config, given), given)
        self.vocabulary, self.step = checkpoint.vocabulary, checkpoint.step
        self.span = with_lengths(config, testing_span(config), given)
        self.batch_size: int = given.get("batch_size") or config.test_batch_size or config.eval_batch_size
        self.runtime = start(config)
        self.network = build_model(config, len(self.vocabulary), self.runtime, checkpoint.weights())

    def evaluate(self, split: str = "test", *, max_eval_steps: int = -1, **settings: Any) -> Evaluation:
        given = checked_overrides(settings, (*CORPUS, *LENGTHS, "batch_size"))
        span = with_lengths(self.config, self.span, given)
        corpus = open_corpus(stage_data(with_corpus(self.config, given)), self.vocabulary, splits=[split])
        evaluator = Evaluator(self.network, span, given.get("batch_size", self.batch_size), self.runtime)
        return evaluator.evaluate(corpus, split, max_eval_steps)

    def stream(
        self, prompt: str = "", length: int = 200, *, samples: int = 1, seed: int | None = None, **sampling: Any
    ) -> Generation:
        seed = secrets.randbelow(2**31) if seed is None else seed
        ids = self.vocabulary.encode(prompt)
        ids = ids if len(ids) else np.array([self.vocabulary.line_start], np.int32)
        writer = Writer(self.network, self.span, min(samples, self.batch_size))
        return Generation(
            writer, self.vocabulary, ids, length=length, samples=samples, sampling=Sampling(**sampling), seed=seed
        )

    def generate(self, prompt: str = "", length: int = 200, **options: Any) -> str:
        return "".join(piece for _, piece in self.stream(prompt, length, **options))
