"""The learning rate, as a function of the step."""

import math

from txl.config import Config


def learning_rate(config: Config, step: int, decays: int = 0) -> float:
    """The rate of the update that follows `step` finished ones. `decays` counts dev_perf's plateaus so far."""
    lr, warmup = config.lr, config.warmup_step
    if config.scheduler == "inv_sqrt":
        if step > warmup:
            return lr / math.sqrt(step)
        return lr * step / warmup**1.5 if warmup else lr
    if config.scheduler == "wsd" and step > (flat := flat_part_end(config)):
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


def flat_part_end(config: Config) -> int:
    """The step after which wsd's rate starts to fall. Up to it, a run does not depend on max_step."""
    return config.max_step - max(1, round(config.cooldown * config.max_step))


def why_not_extended(stored: Config, step: int, max_step: int) -> str | None:
    """Why a run of `stored` settings that has finished `step` may not take this `max_step`. None if it may."""
    if max_step < stored.max_step:
        return f"max_step was {stored.max_step} and is now {max_step}. It may only rise."
    if max_step > stored.max_step and stored.scheduler == "wsd" and step > (flat := flat_part_end(stored)):
        return (
            f"The run is at step {step}, and its rate has been falling since step {flat}, so it cannot take "
            f"max_step {max_step}. Extend it from its checkpoint of step {flat}, in a new folder: "
            "--restart --restart_dir CHECKPOINT --train_url NEW."
        )
    return None
