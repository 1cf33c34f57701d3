"""The clusters of the adaptive embedding and softmax."""

from dataclasses import replace

import numpy as np

from txl.config import Config
from txl.data.standard import STANDARD
from txl.errors import InputError

# Shares of the training tokens that fall before each cutoff.
COVERAGE = (0.90, 0.97)


def resolve_clusters(config: Config, n_token: int, counts: np.ndarray | None = None) -> Config:
    """Fill in `cutoffs` and `tie_projs` of an adaptive model: as given, else the paper's, else by the counts."""
    if not config.adaptive:
        return config
    cutoffs = config.cutoffs or _default_cutoffs(config.dataset, n_token, counts)
    if cutoffs[-1] >= n_token:
        usable = [cutoff for cutoff in cutoffs if cutoff < n_token] or [max(1, n_token // 4)]
        raise InputError(
            f"cutoffs={list(cutoffs)} must lie below the corpus's vocabulary size, {n_token}. "
            f"Try --cutoffs {','.join(map(str, usable))}."
        )
    tie_projs = config.tie_projs or (False, *[config.dataset != "lm1b"] * len(cutoffs))
    return replace(config, cutoffs=cutoffs, tie_projs=tie_projs)


def _default_cutoffs(dataset: str, n_token: int, counts: np.ndarray | None) -> tuple[int, ...]:
    papers = STANDARD[dataset].cutoffs if dataset in STANDARD else ()
    if papers and papers[-1] < n_token:
        return papers
    if counts is None or not counts.any():
        raise InputError("Choosing cutoffs needs the corpus's training split. Pass --datadir, or give --cutoffs.")
    ends = np.searchsorted(np.cumsum(counts), np.multiply(COVERAGE, counts.sum())) + 1
    return tuple(sorted({int(end) for end in ends.clip(1, max(1, n_token - 1))}))
