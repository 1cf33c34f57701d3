"""Keeping a compiled graph for the next start.

MindSpore files cached graphs by the order in which they were compiled, and reuses whatever it finds: a changed
setting, or an evaluation compiled ahead of the training step, would silently run the wrong graph. So a process
caches one graph, which the caller marks, in a folder whose name holds all that the graph depends on.
"""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from txl.config.cache import cache_folder
from txl.config.schema import Config

log = logging.getLogger(__name__)

# Settings that no graph depends on, and that commonly differ between the starts of one run.
HOST_ONLY = {"train_url", "datadir", "data_url", "restart", "restart_dir", "stop_step", "max_minutes", "log_interval"}

_folder: Path | None = None
_chosen_before = False


def graph_folder(config: Config, *context: object) -> Path:
    """A folder of its own for these settings, this source of txl, and whatever else the caller's graphs depend on."""
    settings = {name: value for name, value in asdict(config).items() if name not in HOST_ONLY}
    digest = hashlib.sha256(repr((settings, context)).encode())
    for source in sorted(Path(__file__).parent.parent.rglob("*")):
        if source.suffix in (".py", ".cc", ".cpp", ".h"):
            digest.update(source.read_bytes())
    return cache_folder("graphs").absolute() / digest.hexdigest()[:32]


def choose_graph_folder(folder: Path | None) -> None:
    """Say where the next `cached_graph` goes, if anywhere. MindSpore reads the path once in a process."""
    global _folder, _chosen_before
    os.environ["MS_COMPILER_CACHE_ENABLE"] = "0"
    if folder and _chosen_before:
        log.warning("compile_cache serves only the first run of a process, so this one compiles afresh.")
        folder = None
    if folder:
        os.environ["MS_COMPILER_CACHE_PATH"] = str(folder)
    _folder, _chosen_before = folder, True


@contextmanager
def cached_graph() -> Iterator[None]:
    """With `compile_cache`, keep or reuse the graph that is compiled inside. Only the first such block counts."""
    global _folder
    os.environ["MS_COMPILER_CACHE_ENABLE"] = "1" if _folder else "0"
    _folder = None
    try:
        yield
    finally:
        os.environ["MS_COMPILER_CACHE_ENABLE"] = "0"
