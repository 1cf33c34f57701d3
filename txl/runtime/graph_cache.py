"""Where compiled graphs are kept. MindSpore reuses whatever it finds there, so the folder's name must say it all."""

import hashlib
from dataclasses import asdict
from pathlib import Path

from txl.config.cache import cache_folder
from txl.config.schema import Config

# Settings that no graph depends on, and that commonly differ between the starts of one run.
HOST_ONLY = {"train_url", "datadir", "data_url", "restart", "restart_dir", "stop_step", "max_minutes", "log_interval"}


def graph_folder(config: Config, *context: object) -> Path:
    """A folder of its own for these settings, this source of txl, and whatever else the caller's graphs depend on."""
    settings = {name: value for name, value in asdict(config).items() if name not in HOST_ONLY}
    digest = hashlib.sha256(repr((settings, context)).encode())
    for source in sorted(Path(__file__).parent.parent.rglob("*")):
        if source.suffix in (".py", ".cc", ".cpp", ".h"):
            digest.update(source.read_bytes())
    return cache_folder("graphs").absolute() / digest.hexdigest()[:32]
