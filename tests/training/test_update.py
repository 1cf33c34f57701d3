"""Optimizers, clipping and schedules, against NumPy."""

import math

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor

from tests.helpers import TINY, make_trainer, random_state
from txl.callbacks.progress import Progress
from txl.config import load_config
from txl.training.schedule import learning_rate

MODEL = {**TINY, "n_token": 9, "cutoffs": [4]}


def numpy_update(settings, name, weight, gradient, slots, t):
    optim, rate = settings["optim"], 0.05
    decay = 0 if "bias" in name or "norm" in name else settings.get("weight_decay", 0)
    if optim not in ("adamw", "lamb"):
        gradient = gradient + decay * weight
    first, second = slots.get(name, (0, 0))
    if optim == "sgd":
        slots[name] = settings.get("mom", 0) * first + gradient, 0
        return weight - rate * slots[name][0]
    if optim == "adagrad":
        slots[name] = 0, second + gradient**2
        return weight - rate * gradient / (np.sqrt(slots[name][1]) + 1e-10)
    first, second = slots[name] = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
    direction = first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + (1e-6 if optim == "lamb" else 1e-8))
    if optim != "adam":
        direction = direction + decay * weight
    trust = np.linalg.norm(weight) / np.linalg.norm(direction) if optim == "lamb" and weight.any() else 1
    return weight - rate * trust * direction


def numpy_clip(settings, gradients):
    clip = settings.get("clip", 0.25)
    if settings.get("clip_by") == "value":
        return {name: np.clip(gradient, -clip, clip) for name, gradient in gradients.items()}
    norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
    return {name: gradient * (min(1, clip / (norm + 1e-6)) if clip else 1) for name, gradient in gradients.items()}


@pytest.mark.setting("optim", "mom", "weight_decay", "clip", "clip_by")
@pytest.mark.parametrize("mode", ["pynative", pytest.param("graph", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "settings",
    [
        {"optim": "adam"},
        {"optim": "adam", "weight_decay": 0.01, "clip": 0},
        {"optim": "adamw", "weight_decay": 0.3},
        {"optim": "lamb", "weight_decay": 0.3},
        {"optim": "sgd", "clip": 0.4, "clip_by": "value"},
        {"optim": "sgd", "mom": 0.8, "weight_decay": 0.1, "clip": 3},
        {"optim": "adagrad", "weight_decay": 0.01, "clip": 1000},
    ],
    ids=str,
)
def test_updates_equal_numpys(settings, mode):
    state, rng, slots = random_state(MODEL), np.random.default_rng(1), {}
    state["crit.cluster_bias"][:] = 0  # LAMB has no norm to rescale to here
    trainer = make_trainer(MODEL, state, np.zeros((1, 9), int), mode=mode, **settings)
    weights = trainer.model.weights

    for t in range(1, 4):
        gradients = {name: rng.normal(size=value.shape) for name, value in state.items()}
        gradients["r_r_bias"] *= 1e-7  # small enough for epsilon's place to matter
        given = ms.mutable(tuple(Tensor(x.astype("f")) for x in weights.split(gradients)))
        rate, loss, overflows, measures = (Tensor(x, ms.float32) for x in (0.05, 1.0, 0.0, [1.0]))
        trainer.step_cell.update(rate, given, loss, overflows, measures)
        clipped = numpy_clip(settings, gradients)
        state = {name: numpy_update(settings, name, state[name], clipped[name], slots, t) for name in state}

    for name, value in weights.state().items():
        np.testing.assert_allclose(value, state[name], atol=2e-5, err_msg=name)


@pytest.mark.setting("scheduler", "warmup_step", "warmup_ratio", "eta_min", "decay_steps", "decay_rate", "lr_min")
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"scheduler": "constant"}, [2] * 6),
        ({"scheduler": "constant", "warmup_step": 4}, [0, 0.5, 1, 1.5, 2, 2]),
        ({"scheduler": "constant", "warmup_step": 2, "warmup_ratio": 0.5}, [1, 1.5, 2, 2, 2, 2]),
        ({"scheduler": "cosine", "warmup_step": 10}, [0, 0.2, 0.4, 0.6, 0.8, 1]),
        ({"scheduler": "cosine"}, 1 + np.cos(np.pi * np.arange(6) / 6)),
        ({"eta_min": 1, "warmup_step": 2}, [0, 1, 1.75, 1.5, 1.25, 1.5 - math.sqrt(3) / 4]),
        ({"scheduler": "inv_sqrt"}, 2 / np.sqrt([1, 1, 2, 3, 4, 5])),
        ({"scheduler": "inv_sqrt", "warmup_step": 4}, [0, 0.25, 0.5, 0.75, 1, 2 / math.sqrt(5)]),
        (
            {"scheduler": "piecewise", "decay_steps": [2, 4], "decay_rate": 0.1, "lr_min": 0.1},
            [2, 2, 0.2, 0.2, 0.1, 0.1],
        ),
    ],
    ids=str,
)
def test_schedules(settings, expected):
    config = load_config({"lr": 2, "max_step": 6, **settings})
    np.testing.assert_allclose([learning_rate(config, step) for step in range(6)], expected, atol=1e-12)


def test_dev_perf_decays_after_more_than_patience_validations_without_gain():
    config = load_config({"scheduler": "dev_perf", "lr": 8, "patience": 1, "lr_min": 1.5})
    progress, rates = Progress(corpus=""), []
    for loss in (5, 5, 4, 6, 6, 6, math.nan, 6, 6):
        progress.count_validation(loss, config.patience)
        rates.append(learning_rate(config, 1, progress.decays))
    assert rates == [8, 8, 8, 8, 4, 4, 2, 2, 1.5]
    assert progress.best_loss == 4
