"""The arithmetic of a training step: its matrix products, without those that are masked or recomputed."""

from itertools import pairwise

import numpy as np

from txl.config import Config
from txl.model.transformer import MemTransformerLM


def step_flops(config: Config, model: MemTransformerLM, counts: np.ndarray | None) -> float:
    """Over all ranks. `counts` are the ids' in the training text, if it is at hand."""
    architecture, heads, queries = model.architecture, config.n_head * config.d_head, config.tgt_len + config.ext_len
    maps = {piece.parameter.name: piece.parameter.size for piece in model.weights.pieces if piece.blocks}
    of_memory, of_positions = (sum(maps[path] for path in maps if name in path) for name in ("key_value", "positions"))
    products = 3 if config.block == "paper" and config.attn_type < 2 else 2
    attention = config.n_layer * products * heads * (config.mem_len + queries / 2)
    softmax = sum(
        share * (architecture.width(k) * rows + architecture.is_projected(k) * architecture.width(k) * config.d_model)
        for k, (share, rows) in enumerate(scored_rows(config, architecture.n_token, counts))
    )
    # A product costs 2 operations a weight, and as much for each gradient. Memory and positions take none themselves.
    stream = 6 * queries * (sum(maps.values()) - of_positions + attention) + 4 * config.mem_len * of_memory
    return config.batch_size * (stream + 6 * config.tgt_len * softmax) + 4 * (config.mem_len + queries) * of_positions


def scored_rows(config: Config, n_token: int, counts: np.ndarray | None) -> list[tuple[float, int]]:
    """For each cluster: the share of targets that are scored against it, and its words."""
    if config.sample_softmax > 0:
        return [(1, config.sample_softmax)]
    if counts is None or not counts.any():  # Zipf's law, which steepens among rare words
        ranks = np.arange(1, n_token + 1)
        counts = 1 / ranks / np.maximum(1, ranks / 15_000) ** 0.6
    clusters = pairwise((0, *config.cutoffs, n_token))
    return [(counts[start:stop].sum() / counts.sum() if start else 1, stop - start) for start, stop in clusters]
