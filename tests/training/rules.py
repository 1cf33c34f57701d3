"""The update rules in NumPy, on stored tensors."""

import numpy as np

RATE = 0.05


def muon_step(weight, direction, rate, decay):
    """Through the singular values, where txl multiplies matrices."""
    left, values, right = np.linalg.svd(direction, full_matrices=False)
    values = values / (np.linalg.norm(values, axis=-1, keepdims=True) + 1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    stretch = np.sqrt(max(1, weight.shape[-2] / weight.shape[-1]))
    return (1 - rate * decay) * weight - rate * stretch * (left * values[..., None, :]) @ right


def numpy_update(config, name, weight, gradient, slots, t):
    optim, peak, decay = config.optim, config.lr, config.weight_decay
    if optim == "muon" and not (name.startswith("layers.") and weight.ndim == 2):
        optim, peak, decay = "adamw", config.adam_lr or 0.15 * peak, config.adam_weight_decay
    if name.startswith("word_emb.emb_layers"):
        peak = config.embedding_lr or peak
    rate, decay = RATE * peak / config.lr, 0 if "bias" in name or "norm" in name else decay
    if optim in ("adam", "sgd", "adagrad"):
        gradient = gradient + decay * weight
    first, second = slots.get(name, (0, 0))
    if optim == "muon":
        mu, shape = config.muon_momentum, (3 if "qkv" in name else 1, -1, weight.shape[1])
        slots[name] = mu * first + (1 - mu) * gradient, 0
        ahead = (1 - mu) * gradient + mu * slots[name][0]
        return muon_step(weight.reshape(shape), ahead.reshape(shape), rate, decay).reshape(weight.shape)
    if optim == "sgd":
        slots[name] = config.mom * first + gradient, 0
        return weight - rate * slots[name][0]
    if optim == "adagrad":
        slots[name] = 0, second + gradient**2
        return weight - rate * gradient / (np.sqrt(slots[name][1]) + 1e-10)
    beta1, beta2 = config.beta1, config.beta2
    first, second = slots[name] = beta1 * first + (1 - beta1) * gradient, beta2 * second + (1 - beta2) * gradient**2
    direction = first / (1 - beta1**t) / (np.sqrt(second / (1 - beta2**t)) + (1e-6 if optim == "lamb" else 1e-8))
    if optim != "adam":
        direction = direction + decay * weight
    norm = min(np.linalg.norm(weight), config.lamb_max_norm or np.inf)
    return weight - rate * (norm / np.linalg.norm(direction) if optim == "lamb" and norm else 1) * direction


def numpy_clip(config, gradients):
    if config.clip_by == "value":
        return {name: np.clip(gradient, -config.clip, config.clip) for name, gradient in gradients.items()}
    norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
    factor = min(1, config.clip / (norm + 1e-6)) if config.clip else 1
    return {name: gradient * factor for name, gradient in gradients.items()}
