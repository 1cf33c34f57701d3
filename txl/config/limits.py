"""The largest sizes that txl takes on any machine. They lie far above real runs, so they stop only mistakes.

`model` is a `Config` or an `Architecture`.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from txl.config.span import Span, training_span, validation_span
from txl.errors import InputError

_LIMITS = {
    "n_layer n_head batch_chunk": 2**10,
    "d_head": 2**13,
    "d_model d_embed": 2**16,
    "d_inner": 2**18,
    "batch_size eval_batch_size test_batch_size": 2**16,
    "tgt_len ext_len eval_tgt_len test_tgt_len": 2**16,
    "mem_len test_mem_len": 2**18,
    "sample_softmax": 2**20,
    "n_token": 2**26,
}
MOST = {name: most for names, most in _LIMITS.items() for name in names.split()}
MOST_PARAMETERS = 2**35  # 128 GiB in float32, and a rank holds every layer
MOST_SCORES = 2**35  # of one stream in one layer, which no chunking divides
MOST_STEP_TOKENS = 2**26

MODEL_SIZES = ("n_layer", "d_model", "d_embed", "d_inner", "n_head", "d_head")
LENGTHS = ("tgt_len", "mem_len", "ext_len")


def check_size(name: str, value: Any) -> None:
    if name in MOST and value is not None and value > MOST[name]:
        raise InputError(f"{name} is {value}. It must be at most {MOST[name]}.")


def check_limits(config: Any) -> None:
    """Of all that training uses. The test_* settings are left to `txl eval`, so that a stored run always opens."""
    for name in MOST:
        if not name.startswith("test_"):
            check_size(name, getattr(config, name, None))
    check_model(config, n_token=0)
    for span_of in (training_span, validation_span):
        _check_scores(config, span_of(config))
    if (tokens := config.batch_size * (config.tgt_len + config.ext_len)) > MOST_STEP_TOKENS:
        raise _too_many(named(config, ("batch_size", "tgt_len", "ext_len")), tokens, "tokens a step", MOST_STEP_TOKENS)


def check_model(model: Any, n_token: int) -> None:
    check_size("n_token", n_token)
    for name in (*MODEL_SIZES, *LENGTHS):
        check_size(name, getattr(model, name))
    if (count := least_parameters(model, n_token)) > MOST_PARAMETERS:
        raise _too_many(model_sizes(model, n_token), count, "parameters or more", MOST_PARAMETERS)
    _check_scores(model, Span(tgt_len=model.tgt_len, mem_len=model.mem_len, ext_len=model.ext_len))


def check_lengths(model: Any, span: Span) -> None:
    """For reading with other lengths than the model's own."""
    for name in LENGTHS:
        if getattr(span, name) > getattr(model, name) + model.tgt_len:  # validation adds up to tgt_len to a length
            check_size(name, getattr(span, name))
    _check_scores(model, span)


def _check_scores(model: Any, span: Span) -> None:
    if (count := attention_scores(model, span)) > MOST_SCORES:
        sizes = f"n_head {model.n_head}, {named(span, LENGTHS)}"
        raise _too_many(sizes, count, "attention scores for each stream and layer", MOST_SCORES)


def attention_scores(model: Any, span: Span) -> int:
    return int(model.n_head * span.window * (span.mem_len + span.window))


def least_parameters(model: Any, n_token: int) -> int:
    """The layers' matrices and the tables, counted without listing a tensor. `n_token` is 0 while it is unknown."""
    heads = model.n_head * model.d_head
    layer = model.d_model * (4 * heads + 2 * model.d_inner)
    if model.attn_type == 0 and model.block == "paper":
        layer += model.d_model * heads
    elif model.attn_type in (1, 3):
        layer += (model.tgt_len + model.ext_len + model.mem_len) * heads
    clusters = enumerate(pairwise((0, *model.cutoffs, n_token)) if n_token else ())
    tables = sum(
        (stop - start) * ((model.d_embed or model.d_model) // model.div_val**k) for k, (start, stop) in clusters
    )
    ngrams = len(model.ngrams) * model.ngram_rows * model.ngram_width
    return int(model.n_layer * layer + tables * (1 if model.tie_weight else 2) + ngrams)


def model_sizes(model: Any, n_token: int) -> str:
    """All that `least_parameters` grows with, for a message."""
    sizes = named(model, MODEL_SIZES + LENGTHS if model.attn_type in (1, 3) else MODEL_SIZES)
    sizes += f", {named(model, ('ngram_rows', 'ngram_width'))}" * bool(model.ngrams)
    return f"{sizes}, n_token {n_token}" if n_token else sizes


def named(owner: Any, names: Iterable[str]) -> str:
    return ", ".join(f"{name} {getattr(owner, name)}" for name in names if getattr(owner, name))


def _too_many(sizes: str, count: int, things: str, most: int) -> InputError:
    return InputError(f"{sizes} make {count:,} {things}, and the limit is {most:,}. Lower one of them.")
