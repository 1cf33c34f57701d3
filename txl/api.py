"""What the commands call, for Python programs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mindspore import Callback

from txl.config import Config, load_config
from txl.training import run


def train(
    config: Config | Mapping[str, Any] | str | Path = "tiny", callbacks: Sequence[Callback] = (), **settings: Any
) -> run.Outcome:
    """Train or resume, as `txl train` does. `config` is a preset's name, a YAML file or a mapping of settings.

    `callbacks` run after each step's logging, validation and saving.
    """
    return run.train(load_config(config, **settings), callbacks)
