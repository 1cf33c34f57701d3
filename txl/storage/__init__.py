"""What txl keeps: checkpoints, run folders and their remote copies. Nothing here imports MindSpore."""

from txl.storage.checkpoint import Checkpoint, write_checkpoint
from txl.storage.locate import is_checkpoint, open_checkpoint, read_metrics
from txl.storage.run import Run, open_run
from txl.storage.staging import stage_data

__all__ = [
    "Checkpoint",
    "Run",
    "is_checkpoint",
    "open_checkpoint",
    "open_run",
    "read_metrics",
    "stage_data",
    "write_checkpoint",
]
