"""`shard_vocabulary`: each rank holds a share of every cluster's rows, and works on it for all ranks' text."""

from txl.training.sharding.lockstep import ShardedEvaluator, ShardedFeed
from txl.training.sharding.parts import shard_vocabulary

__all__ = ["ShardedEvaluator", "ShardedFeed", "shard_vocabulary"]
