"""From a corpus's files to token ids. Importing this package does not import MindSpore."""

from txl.data.clusters import resolve_clusters
from txl.data.corpus import Corpus, open_corpus
from txl.data.ids import Ids
from txl.data.standard import standard_size
from txl.data.vocabulary import Vocabulary

__all__ = ["Corpus", "Ids", "Vocabulary", "open_corpus", "resolve_clusters", "standard_size"]
