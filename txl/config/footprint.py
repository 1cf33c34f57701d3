"""Refusing work that this machine's memory cannot hold, before any of it is taken.

Each count is of values that must exist at one time, so it is a floor: what is refused could never have run.
"""

import logging
import math
import resource
from pathlib import Path
from typing import Any

import psutil

from txl.config.limits import LENGTHS, attention_scores, least_parameters, model_sizes, named
from txl.config.span import Span, training_span, validation_span
from txl.errors import InputError

logger = logging.getLogger(__name__)

CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def machine_bytes() -> int:
    """The most that this process could get: memory and swap, within its container's limit and its own."""
    stated = (path.read_text().strip() for path in CONTAINER_LIMITS if path.is_file())
    memory = min([psutil.virtual_memory().total, *(int(limit) for limit in stated if limit.isdecimal())])
    own, swap = resource.getrlimit(resource.RLIMIT_AS)[0], psutil.swap_memory().total
    return int(memory + swap if own == resource.RLIM_INFINITY else min(memory + swap, own))


def check_weights_fit(architecture: Any) -> None:
    """Weights start in the host's memory, whatever the device."""
    sizes = model_sizes(architecture, architecture.n_token)
    check_fits("This model", {sizes: least_parameters(architecture, architecture.n_token)})


def check_reading_fits(architecture: Any, span: Span, streams: int, *, native: bool) -> None:
    """On CPU. `native` says that the C++ kernels run, which store no attention scores."""
    n_token = architecture.n_token
    parts = {
        model_sizes(architecture, n_token): least_parameters(architecture, n_token),
        f"batch_size {streams}, {named(span, LENGTHS)}": streams * _to_read(architecture, span, native),
    }
    check_fits("Reading", parts)


def check_training_fits(config: Any, n_token: int, tokens: int, *, device: str, ranks: int) -> None:
    """`tokens` is the size of the training split. A card's memory is not checked."""
    if device == "CPU":
        native = config.kernels != "graph" and not config.fp16
        has_moments = config.optim in ("adam", "adamw", "lamb") and not config.shard_optimizer
        # Weights and gradients, and the optimizer's two moments.
        model = {model_sizes(config, n_token): least_parameters(config, n_token) * (4 if has_moments else 2)}
        step = _to_train(config, n_token, math.ceil(config.batch_size / ranks), native)
        advice = " batch_chunk and recompute shrink a step without changing its result."
        check_fits("Training", model | {named(config, ("batch_size", *LENGTHS, "n_layer")): step}, advice)
        validation = math.ceil(config.eval_batch_size / ranks) * _to_read(config, validation_span(config), native)
        check_fits("Validation", {named(config, ("eval_batch_size", "eval_tgt_len", "mem_len")): validation})
    if config.batch_size * config.tgt_len > 2 * tokens:
        logger.warning(
            "batch_size %d times tgt_len %d is over twice the training split's %s tokens, so most of each step is "
            "padding. Lower one of them.",
            config.batch_size,
            config.tgt_len,
            f"{tokens:,}",
        )


def _to_read(model: Any, span: Span, native: bool) -> int:
    """For one stream: every layer's keys and values, and the widest result of one layer."""
    cache = model.n_layer * (span.mem_len + span.window) * 2 * model.n_head * model.d_head
    return int(cache + max(span.window * model.d_inner, 0 if native else attention_scores(model, span)))


def _to_train(config: Any, n_token: int, streams: int, native: bool) -> int:
    """Every stream's memory, and what one chunk keeps for its backward pass."""
    span, heads = training_span(config), config.n_head * config.d_head
    layer = span.window * (2 * config.d_model + 2 * heads + config.d_inner) + (span.mem_len + span.window) * 2 * heads
    layer += 0 if native else attention_scores(config, span)
    logits = config.sample_softmax if config.sample_softmax > 0 else (*config.cutoffs, n_token)[0]
    kept = layer * (1 if config.recompute else config.n_layer) + span.tgt_len * min(logits, n_token)
    memory = config.n_layer * span.mem_len * config.d_model
    values = streams * memory + math.ceil(streams / config.batch_chunk) * kept
    return int(values // 2 if config.fp16 else values)


def check_fits(work: str, parts: dict[str, int], advice: str = "") -> None:
    """`parts` counts float32 values, under the settings that decide each count."""
    needed, present = 4 * sum(parts.values()), machine_bytes()
    if needed > present:
        raise InputError(
            f"{work} needs at least {needed / 2**30:,.1f} GiB of memory, and there are {present / 2**30:,.1f} GiB "
            f"here. Most of it is for {max(parts, key=parts.__getitem__)}. Lower one of them.{advice}"
        )
