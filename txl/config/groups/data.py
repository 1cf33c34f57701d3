"""Which text is read, and how it becomes tokens."""

from dataclasses import dataclass

from txl.config.setting import Conditions, setting

DATASETS = ("demo", "enwik8", "text8", "ptb", "wt2", "wt103", "lm1b", "text")


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Data"""

    dataset: str = setting("demo", "the corpus; `text` is your own files", choices=DATASETS)
    datadir: str | None = setting(None, "the corpus's file, archive or folder; unset: data/DATASET", free=True)
    data_url: str | None = setting(None, "a remote corpus (s3://, obs://, ...), staged locally", free=True)
    tokenizer: str = setting("byte", "how own text is cut", choices=("byte", "char", "word", "sentencepiece"))
    tokenizer_model: str | None = setting(None, "your sentencepiece .model; unset: train one", free=True)
    vocab_size: int | None = setting(None, "most symbols for `word` and `sentencepiece`", least=2)
    min_freq: int = setting(1, "rarer words become <unk>, for `word`", least=1)
    lower_case: bool = setting(False, "lower-case the text, for `word`")
    encoding: str | None = setting(None, "the text's encoding; unset: UTF-8, or what a BOM says")
    text_key: str = setting("text", "the field that holds the text in JSON Lines")
    held_out: float = setting(0.05, "share of unsplit own text for validation, and again for test", above=0, below=0.5)


CONDITIONS: Conditions = (
    ("datadir data_url", "a dataset other than demo (text for your own files)", lambda c: c.dataset != "demo"),
    ("tokenizer text_key held_out", "dataset text", lambda c: c.dataset == "text"),
    ("encoding", "a dataset other than demo", lambda c: c.dataset != "demo"),
    ("min_freq lower_case", "tokenizer word", lambda c: c.dataset == "text" and c.tokenizer == "word"),
    ("tokenizer_model", "tokenizer sentencepiece", lambda c: c.dataset == "text" and c.tokenizer == "sentencepiece"),
    (
        "vocab_size",
        "tokenizer word, or sentencepiece with no tokenizer_model",
        lambda c: c.dataset == "text" and c.tokenizer in ("word", "sentencepiece") and not c.tokenizer_model,
    ),
)
