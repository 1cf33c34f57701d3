"""T5's positions (Raffel et al., 2020, arXiv:1910.10683): each head learns one score for a bucket of like distances.

txl train --config tiny --model examples/t5_positions.py:T5LM --buckets 16 --train_url runs/t5
"""

from dataclasses import dataclass

import numpy as np
from mindspore import Tensor, ops

import txl
from txl import parts


@dataclass(frozen=True, kw_only=True)
class T5Architecture(parts.Architecture):
    buckets: int = parts.setting(32, "groups of distances; the first half hold one each", least=2)
    last_bucket: int = parts.setting(128, "the distance from which on all share one bucket", least=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.last_bucket <= self.buckets // 2:
            raise txl.InputError(f"last_bucket is {self.last_bucket}. It must be above half of buckets.")


class BucketedPositions(parts.Positions):
    def __init__(self, architecture: T5Architecture) -> None:
        super().__init__(architecture)
        self.scores = parts.weight(architecture.n_head, architecture.buckets, role="bias")

    def share(self, first: parts.Positions) -> None:
        if not self.architecture.untie_r:
            self.scores = first.scores

    def table(self, distances_P: np.ndarray) -> np.ndarray:
        """Each distance's bucket: its own while it is short, and then on a logarithmic scale."""
        buckets, exact = self.architecture.buckets, self.architecture.buckets // 2
        share = np.log(np.maximum(distances_P, exact) / exact) / np.log(self.architecture.last_bucket / exact)
        far = np.minimum(exact + (share * (buckets - exact)).astype(np.int32), buckets - 1)
        return np.where(distances_P < exact, distances_P, far).astype(np.int32)

    def construct(self, q_HBQE: Tensor, k_HBKE: Tensor, view: parts.View) -> Tensor:
        heads, _, queries, _ = q_HBQE.shape
        bucket_QK = parts.by_key(view["positions_P"], queries, k_HBKE.shape[2])
        by_distance_H1QK = ops.gather(self.scores, bucket_QK, 1).reshape(heads, 1, queries, -1)
        return super().construct(q_HBQE, k_HBKE, view) + ops.cast(by_distance_H1QK, self.precision)


class T5LM(txl.MemTransformerLM):
    architecture_type, positions_type = T5Architecture, BucketedPositions
