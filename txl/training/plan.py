"""What a run would be, told without starting it."""

from pathlib import Path

from txl.config import Config
from txl.data import open_corpus, resolve_clusters, standard_size
from txl.data.batches.streams import training_streams
from txl.inference.build import outline_model
from txl.storage import stage_data
from txl.training.opening import full_list, parameter_counts
from txl.training.settings import pretrained_checkpoint


def dry_run(config: Config) -> str:
    """A standard corpus is read only if datadir names a copy; else its official vocabulary's size stands in."""
    n_token, counts, vocabulary, read = standard_size(config.dataset), None, None, []
    if config.pretrained and not config.filter_weight:
        with pretrained_checkpoint(config) as checkpoint:
            vocabulary = checkpoint.vocabulary
    if n_token is None or (config.datadir and Path(config.datadir).expanduser().exists()):
        corpus = open_corpus(stage_data(config), vocabulary)
        training_streams(len(corpus.epoch(config.seed, 0)), config.batch_size)
        vocabulary, counts, read = corpus.vocabulary, corpus.counts, [corpus.summary()]
    n_token = n_token if vocabulary is None else len(vocabulary)
    assert n_token is not None
    config = resolve_clusters(config, n_token, counts)
    return "\n".join([full_list(config, n_token), *read, parameter_counts(outline_model(config, n_token))])
