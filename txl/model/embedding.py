"""The adaptive embedding (Baevski and Auli, 2018): rarer words may have narrower vectors."""

import mindspore as ms
from mindspore import Tensor, nn, ops

from txl.model.backend import Backend
from txl.model.basics import Linear
from txl.model.weights import Weights


class AdaptiveEmbedding(nn.Cell):
    def __init__(self, weights: Weights, backend: Backend) -> None:
        super().__init__(auto_prefix=False)
        architecture = weights.architecture
        self.scale = architecture.d_model**0.5
        clusters = range(len(architecture.clusters))
        self.clusters = nn.CellList([ClusterEmbedding(weights, k, backend) for k in clusters], auto_prefix=False)

    def construct(self, tokens_BQ: Tensor) -> Tensor:
        x_BQD = self.clusters[0](tokens_BQ)
        for k in range(1, len(self.clusters)):
            x_BQD = x_BQD + self.clusters[k](tokens_BQ)
        return x_BQD * self.scale


class ClusterEmbedding(nn.Cell):
    """The vectors of one cluster's tokens, and zeros for all others, so that no shape depends on the text."""

    def __init__(self, weights: Weights, cluster: int, backend: Backend) -> None:
        super().__init__(auto_prefix=False)
        architecture = weights.architecture
        table, rows = architecture.table_of(cluster)
        self.first_id, self.alone = architecture.clusters[cluster][0], not architecture.cutoffs
        self.table = weights.take(f"word_emb.emb_layers.{table}.weight", rows)
        projected = architecture.is_projected(cluster)
        self.project = Linear(backend, weights.take(f"word_emb.emb_projs.{table}")) if projected else None

    def construct(self, tokens_BQ: Tensor) -> Tensor:
        if self.alone:
            vectors = ops.gather(self.table, tokens_BQ, 0)
        else:
            rows_BQ = ops.minimum(ops.maximum(tokens_BQ - self.first_id, 0), self.table.shape[0] - 1)
            ours_BQ = ops.cast(ops.equal(rows_BQ + self.first_id, tokens_BQ), ms.float32)
            vectors = ops.gather(self.table, rows_BQ, 0) * ops.expand_dims(ours_BQ, 2)
        return vectors if self.project is None else self.project(vectors)
