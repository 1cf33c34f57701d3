"""The learning rate, as a function of the step."""

import math

from txl.config import Config
from txl.errors import InputError
from txl.storage.shelf import name_of


def learning_rate(config: Config, step: int, decays: int = 0) -> float:
    """The rate of the update that follows `step` finished ones. `decays` counts dev_perf's plateaus so far."""
    lr, warmup = config.lr, config.warmup_step
    if config.scheduler == "inv_sqrt":
        if step > warmup:
            return lr / math.sqrt(step)
        return lr * step / warmup**1.5 if warmup else lr
    if (flat := config.flat_part_end) is not None and step > flat:
        lr = config.eta_min + (lr - config.eta_min) * (config.max_step - step) / (config.max_step - flat)
    if step < warmup:
        return lr * (config.warmup_ratio + (1 - config.warmup_ratio) * step / warmup)
    if config.scheduler == "cosine":
        return config.eta_min + (lr - config.eta_min) * (1 + math.cos(math.pi * step / config.max_step)) / 2
    if config.scheduler in ("constant", "wsd"):
        return lr
    if config.scheduler == "piecewise":
        decays = sum(step >= boundary for boundary in config.decay_steps)
    return max(lr * config.decay_rate**decays, config.lr_min)


def check_extension(stored: Config, step: int, max_step: int) -> None:
    """Refuse to lengthen a run of `stored` settings at `step`, if its rate has begun to fall for the end."""
    if max_step > stored.max_step and (flat := stored.flat_part_end) is not None and step > flat:
        way = f"Extend it in a new folder: --restart --restart_dir OLD/checkpoints/{name_of(flat)} --train_url NEW."
        raise InputError(
            f"The run is at step {step}, and its rate has been falling since step {flat}, so it cannot take "
            f"max_step {max_step}.\n{way if flat else 'It had no flat part. Start anew, perhaps with --pretrained.'}"
        )
