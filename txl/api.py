"""What the commands call, for Python programs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mindspore import Callback

from txl.config import Config, load_config
from txl.convert import as_checkpoint
from txl.inference.language_model import LanguageModel
from txl.inference.overrides import CORPUS, checked_overrides
from txl.storage import open_checkpoint
from txl.training import run


def train(
    config: Config | Mapping[str, Any] | str | Path = "tiny", callbacks: Sequence[Callback] = (), **settings: Any
) -> run.Outcome:
    """Train or resume, as `txl train` does. `config` is a preset's name, a YAML file or a mapping of settings.

    `callbacks` run after each step's logging, validation and saving.
    """
    return run.train(load_config(config, **settings), callbacks)


def load(path: str | Path, **settings: Any) -> LanguageModel:
    """The model of a run folder (its best checkpoint), a checkpoint folder, their URL, or another tool's file.

    `settings` choose the device, and replace the corpus, lengths and batch size that the checkpoint tests with.
    """
    given = checked_overrides(settings)
    with as_checkpoint(path, **{name: given[name] for name in CORPUS if name in given}) as ours:
        return LanguageModel(open_checkpoint(ours), given)
