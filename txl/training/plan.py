"""What a run would be, told without starting it."""

from pathlib import Path

from txl.config import Config, config_to_dict
from txl.data import open_corpus, resolve_clusters, standard_size
from txl.model.shapes import architecture_of
from txl.storage import stage_data

RULE = "=" * 100


def describe(config: Config, n_token: int) -> str:
    """The settings and the parameter counts, with which every run opens."""
    architecture = architecture_of(config, n_token)
    settings = {**config_to_dict(config), "n_token": n_token}
    return "\n".join(
        [
            RULE,
            *(f"    - {name} : {value}" for name, value in settings.items()),
            RULE,
            f"#params = {architecture.count_parameters()}",
            f"#non emb params = {architecture.count_parameters('layers.')}",
        ]
    )


def dry_run(config: Config) -> str:
    """A standard corpus is read only if datadir names a copy; else its official vocabulary's size stands in."""
    n_token, counts = standard_size(config.dataset), None
    if n_token is None or (config.datadir and Path(config.datadir).expanduser().exists()):
        corpus = open_corpus(stage_data(config))
        n_token, counts = len(corpus.vocabulary), corpus.counts
    return describe(resolve_clusters(config, n_token, counts), n_token)
