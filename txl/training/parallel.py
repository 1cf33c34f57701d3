"""What ranks exchange inside the step: one fused all-reduce, and with shard_optimizer one all-gather."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from txl.runtime import Ranks


class SumOverRanks(nn.Cell):
    """A collective has a high fixed cost, so all tensors travel as one."""

    def __init__(self) -> None:
        super().__init__(auto_prefix=False)
        self.all_reduce = ops.AllReduce()

    def construct(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        total = self.all_reduce(ops.cat([tensor.reshape(-1) for tensor in tensors]))
        summed, start = [], 0
        for tensor in tensors:
            summed.append(ops.slice(total, (start,), (tensor.size,)).reshape(tensor.shape))
            start += tensor.size
        return tuple(summed)


class Shards(nn.Cell):
    """This rank's equal share of each flattened weight. The optimizer sees only these."""

    def __init__(self, weights: Sequence[Parameter], ranks: Ranks) -> None:
        super().__init__(auto_prefix=False)
        self.ranks, self.rank, self.count = ranks, ranks.rank, ranks.size
        self.weights = ParameterTuple(weights)
        self.shards = ParameterTuple(
            Parameter(Tensor(self.share_of(weight.asnumpy())), name=f"shard.{weight.name}", requires_grad=False)
            for weight in weights
        )
        self.sizes = tuple(int(shard.size) for shard in self.shards)
        self.starts = (0, *accumulate(self.sizes))
        self.padding = Tensor(np.zeros(ranks.size, np.float32))
        self.all_gather = ops.AllGather()

    def construct(self, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """This rank's share of each gradient."""
        padded = [ops.cat((gradient.reshape(-1), self.padding)) for gradient in gradients]
        return tuple([ops.slice(padded[n], (self.rank * self.sizes[n],), (self.sizes[n],)) for n in range(len(padded))])

    def publish(self) -> bool:
        """Rebuild the whole weights from every rank's updated shards."""
        by_rank = self.all_gather(ops.cat([shard * 1 for shard in self.shards])).reshape(self.count, -1)
        for n in range(len(self.weights)):
            flat = ops.slice(by_rank, (0, self.starts[n]), (self.count, self.sizes[n])).reshape(-1)
            ops.assign(self.weights[n], ops.slice(flat, (0,), (self.weights[n].size,)).reshape(self.weights[n].shape))
        return True

    def share_of(self, whole: np.ndarray) -> np.ndarray:
        return np.pad(whole.ravel(), (0, -whole.size % self.count)).reshape(self.count, -1)[self.rank].copy()

    def wholes_of(self, shares: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Undo `share_of` for one array of each weight's shape. Every rank must call this."""
        by_weight = np.split(self.ranks.gather(np.concatenate(shares)), self.starts[1:-1], axis=1)
        return [part.ravel()[: w.size].reshape(w.shape) for part, w in zip(by_weight, self.weights, strict=True)]
