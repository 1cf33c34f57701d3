"""The device, the ranks and their collectives. Importing this package does not import MindSpore."""

from txl.runtime.environment import planned_ranks, quiet_framework
from txl.runtime.failures import device_errors
from txl.runtime.graph_cache import cached_graph
from txl.runtime.ranks import Ranks
from txl.runtime.session import Runtime, serve_if_scheduler, start

__all__ = [
    "Ranks",
    "Runtime",
    "cached_graph",
    "device_errors",
    "planned_ranks",
    "quiet_framework",
    "serve_if_scheduler",
    "start",
]
