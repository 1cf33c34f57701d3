"""Combinations of settings that have no meaning, refused before any work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from txl.config.model_checks import check_clusters, check_positions, check_span, is_relative, learns_places
from txl.config.span import testing_span, training_span, validation_span
from txl.config.values import shown
from txl.errors import InputError

if TYPE_CHECKING:
    from txl.config.schema import Config

# Settings that act only under a condition: their names, the condition in words, and its test.
CONDITIONS: tuple[tuple[str, str, Callable[[Any], object]], ...] = (
    ("datadir data_url", "a dataset other than demo (text for your own files)", lambda c: c.dataset != "demo"),
    ("tokenizer text_key held_out", "dataset text", lambda c: c.dataset == "text"),
    ("encoding", "a dataset other than demo", lambda c: c.dataset != "demo"),
    ("min_freq lower_case", "tokenizer word", lambda c: c.dataset == "text" and c.tokenizer == "word"),
    ("tokenizer_model", "tokenizer sentencepiece", lambda c: c.dataset == "text" and c.tokenizer == "sentencepiece"),
    (
        "vocab_size",
        "tokenizer word, or sentencepiece with no tokenizer_model",
        lambda c: c.dataset == "text" and c.tokenizer in ("word", "sentencepiece") and not c.tokenizer_model,
    ),
    ("cutoffs div_val", "adaptive", lambda c: c.adaptive),
    ("init_range", "init uniform", lambda c: c.init == "uniform"),
    ("proj_init_std", "div_val above 1, or a d_embed other than d_model", lambda c: _has_projections(c)),
    ("test_mem_len test_same_length", "attn_type 0 or 1", is_relative),
    ("clamp_len test_clamp_len", "attn_type 0, 1 or 2", lambda c: not learns_places(c)),
    ("untie_r", "attn_type 0", lambda c: c.attn_type == 0),
    ("mom", "optim sgd", lambda c: c.optim == "sgd"),
    ("clip_by", "clip above 0", lambda c: c.clip > 0),
    ("warmup_ratio", "warmup_step, and no inv_sqrt", lambda c: c.warmup_step > 0 and c.scheduler != "inv_sqrt"),
    ("eta_min", "scheduler cosine", lambda c: c.scheduler == "cosine"),
    ("decay_rate", "scheduler dev_perf or piecewise", lambda c: c.scheduler in ("dev_perf", "piecewise")),
    (
        "lr_min",
        "scheduler dev_perf or piecewise (cosine ends at eta_min)",
        lambda c: c.scheduler in ("dev_perf", "piecewise"),
    ),
    ("decay_steps", "scheduler piecewise", lambda c: c.scheduler == "piecewise"),
    ("patience", "scheduler dev_perf", lambda c: c.scheduler == "dev_perf"),
    ("restart_dir", "restart", lambda c: c.restart),
    ("filter_weight", "pretrained", lambda c: c.pretrained),
    ("precision_mode", "device_target Ascend or auto", lambda c: c.device_target in ("Ascend", "auto")),
    ("max_device_memory", "a device_target other than CPU", lambda c: c.device_target != "CPU"),
    ("jit_level compile_cache recompute", "mode graph", lambda c: c.mode == "graph"),
)


def idle_settings(values: Any) -> dict[str, str]:
    """The settings that would have no effect, each with what it needs. `values` has every setting as an attribute."""
    return {name: need for names, need, holds in CONDITIONS if not holds(values) for name in names.split()}


def check_combinations(config: Config) -> None:
    check_positions(config)
    if config.varlen and not is_relative(config):
        raise InputError(f"attn_type {config.attn_type} has absolute positions, so fixed lengths. Leave varlen off.")
    _check_effects(config)
    _check_clusters(config)
    _check_schedule(config)
    _check_run(config)
    if config.test_mem_len == 0 and config.test_same_length:
        raise InputError("test_mem_len is 0, which leaves same_length nothing to see. Set test_same_length to false.")
    for span_of in (training_span, validation_span, testing_span):
        check_span(config, span_of(config))


def _has_projections(values: Any) -> bool:
    return (values.adaptive and values.div_val > 1) or values.d_embed not in (None, values.d_model)


def _check_effects(config: Config) -> None:
    idle = idle_settings(config)
    for field in fields(config):
        if field.name in idle and getattr(config, field.name) != field.default:
            raise InputError(
                f"{field.name} has no effect here: it needs {idle[field.name]}. Set that, or leave it out."
            )


def _check_clusters(config: Config) -> None:
    if config.adaptive and config.sample_softmax > 0:
        raise InputError("sample_softmax and adaptive are two ways to save on the softmax. Choose one.")
    _check_rising("cutoffs", config.cutoffs)
    if config.cutoffs or not config.adaptive:  # else the corpus decides the clusters, and they are checked then
        check_clusters(config)


def _check_schedule(config: Config) -> None:
    if config.scheduler == "piecewise" and not config.decay_steps:
        raise InputError("scheduler piecewise needs decay_steps, such as --decay_steps 10000,20000.")
    _check_rising("decay_steps", config.decay_steps)
    for floor in ("eta_min", "lr_min"):
        if getattr(config, floor) > config.lr:
            raise InputError(f"{floor} is {getattr(config, floor)}. It must be at most lr ({config.lr}).")


def _check_run(config: Config) -> None:
    if config.batch_chunk > config.batch_size:
        raise InputError(f"batch_chunk is {config.batch_chunk}. It must be at most batch_size ({config.batch_size}).")
    if config.fp16 and config.bf16:
        raise InputError("fp16 and bf16 are both on. Choose one.")
    if config.static_loss_scale and config.dynamic_loss_scale:
        raise InputError("static_loss_scale and dynamic_loss_scale are both set. Choose one.")
    if config.restart and not config.restart_dir:
        raise InputError("restart needs restart_dir. To resume a run in its own folder, just repeat its command.")


def _check_rising(name: str, values: tuple[int, ...]) -> None:
    if any(before >= after for before, after in pairwise(values)):
        raise InputError(f"{name} is {shown(values)}. Each must be above the one before.")
