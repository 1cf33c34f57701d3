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
    if step < warmup:
        return lr * (config.warmup_ratio + (1 - config.warmup_ratio) * step / warmup)
    if config.scheduler == "cosine":
        return config.eta_min + (lr - config.eta_min) * (1 + math.cos(math.pi * step / config.max_step)) / 2
    if config.scheduler == "constant":
        return lr
    if config.scheduler == "piecewise":
        decays = sum(step >= boundary for boundary in config.decay_steps)
    return max(lr * config.decay_rate**decays, config.lr_min)
