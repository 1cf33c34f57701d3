from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tests.data.helpers import SPLITS, corpus_at, prose, put, symbols_of, tarred, zipped
from txl.config import Config
from txl.data import Vocabulary, open_corpus, resolve_clusters, standard_size
from txl.data.standard import STANDARD
from txl.errors import InputError

TEXTS = {split: prose(300, seed) for seed, split in enumerate(SPLITS)}
BILLION = "1-billion-word-language-modeling-benchmark-r13output"
WORD_LIST = {"1b_word_vocab.txt": "<S> 9\n<UNK> 8\nfox 3\nthe 2\n" + "".join(f"w{n} 1\n" for n in range(30))}


def published_and_authors_files(dataset):
    if dataset in ("enwik8", "text8"):
        raw = prose().encode() if dataset == "enwik8" else b" the quick brown fox jumps" * 31
        n = len(raw) // 20
        parts = dict(zip(SPLITS, (raw[: -2 * n], raw[-2 * n : -n], raw[-n:]), strict=True))
        spell = (lambda b: "\n" if b == 10 else str(b)) if dataset == "enwik8" else lambda b: chr(b).replace(" ", "_")
        return {dataset: raw}, {f"{split}.txt": " ".join(map(spell, part)) for split, part in parts.items()}
    name = "ptb.{}.txt" if dataset == "ptb" else "wiki.{}.tokens"
    return {name.format(s): text for s, text in TEXTS.items()}, {f"{s}.txt": text for s, text in TEXTS.items()}


@pytest.mark.setting("dataset", "datadir")
@pytest.mark.parametrize("dataset", ["enwik8", "text8", "ptb", "wt2", "wt103"])
def test_every_layout_gives_the_ids_of_the_authors_rules(dataset, tmp_path, caplog):
    published, authors = published_and_authors_files(dataset)
    expected = {}
    for split in SPLITS:
        text = authors[f"{split}.txt"].lower() if dataset == "ptb" else authors[f"{split}.txt"]
        end = [] if dataset.endswith("8") else ["<eos>"]
        expected[split] = [symbol for line in text.splitlines() for symbol in line.split() + end]
    counted = Counter(s for split in (["train"] if dataset == "wt103" else SPLITS) for s in expected[split])
    order = list(dict.fromkeys(end + [symbol for symbol, _ in counted.most_common()]))

    folder = STANDARD[dataset].names[-1]
    nested = {f"{folder}/{name}": content for name, content in published.items()}
    places = [
        put(tmp_path / "a", published),
        put(tmp_path / "b c é", authors),
        put(tmp_path / "d", nested),
        put(tmp_path / "e", {f"{folder}.zip": zipped(nested)}),
        put(tmp_path / "f", {"x.tar.gz": tarred(published)}) / "x.tar.gz",
        *([tmp_path / "a" / dataset] if dataset in published else []),
    ]
    corpora = [corpus_at(place, dataset) for place in places]
    for corpus in corpora:
        assert list(corpus.vocabulary.symbols) == order
        assert {split: symbols_of(corpus, split) for split in SPLITS} == expected
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    assert "scores will not compare" in caplog.text


def test_a_copy_of_official_size_gets_no_notice_and_text8s_splits_are_stripped(tmp_path, monkeypatch, caplog):
    sizes = {"train": 90, "valid": 5, "test": 5}
    monkeypatch.setitem(STANDARD, "text8", replace(STANDARD["text8"], sizes=sizes, n_token=3))
    corpus = corpus_at(put(tmp_path, {"text8": " abab" * 20}), "text8")
    assert [len(corpus.split(split)) for split in SPLITS] == [89, 4, 4]
    assert "compare" not in caplog.text


def test_lm1b_follows_its_word_list_and_shuffles_whole_sentences(tmp_path):
    files = {f"{BILLION}/training-monolingual.tokenized.shuffled/news.en-0000{n}": prose(300, n) for n in (1, 2)}
    files[f"{BILLION}/heldout-monolingual.tokenized.shuffled/news.en.heldout-00000-of-00050"] = "the cat\nfox\n"
    corpus = corpus_at(put(tmp_path / "a", files | WORD_LIST), "lm1b")
    packed = corpus_at(put(tmp_path / "b", {f"{BILLION}.tar.gz": tarred(files)} | WORD_LIST), "lm1b")
    assert packed.fingerprint == corpus.fingerprint
    assert corpus.split("valid")[:].tolist() == corpus.split("test")[:].tolist() == [0, 3, 1, 0, 0, 2, 0]

    def sentences(ids):
        return corpus.vocabulary.decode(ids[:]).splitlines()

    epoch = corpus.epoch(1, 0)
    assert sorted(sentences(epoch)) == sorted(sentences(corpus.split("train")))
    assert sentences(epoch) == sentences(packed.epoch(1, 0))
    assert len({tuple(sentences(ids)) for ids in (epoch, corpus.epoch(1, 1), corpus.epoch(2, 0))}) == 3
    np.testing.assert_array_equal(np.concatenate([epoch[at : at + 37] for at in range(0, len(epoch), 37)]), epoch[:])
    with pytest.raises(InputError, match="lacks 1b_word_vocab"):
        corpus_at(put(tmp_path / "c", files), "lm1b")


def test_a_given_vocabulary_is_kept_and_needs_only_the_split_asked_for(tmp_path):
    vocabulary = Vocabulary.from_symbols(["<eos>", "b", "<unk>", "a"], "wt103")
    config = Config(dataset="wt103", datadir=str(put(tmp_path, {"wiki.test.tokens": "a new b\n"})))
    corpus = open_corpus(config, vocabulary, splits=("test",))
    assert corpus.split("test")[:].tolist() == [3, 2, 1, 0]
    assert corpus.unknown_share("test") == 0.25
    with pytest.raises(InputError, match="lacks the train split"):
        open_corpus(config)


def test_the_demo_is_megabytes_of_alike_splits_and_encodes_any_prompt():
    corpus = open_corpus(Config())
    shares = [np.bincount(ids := corpus.split(split)[:], minlength=256) / len(ids) for split in SPLITS]
    assert 2e6 < len(corpus.split("train")) < 8e6
    assert all(np.abs(share - shares[0]).sum() < 0.1 for share in shares)
    assert len(corpus.vocabulary) == standard_size("demo")
    assert corpus.vocabulary.decode(corpus.vocabulary.encode("三\0\r\n🦊")) == "三\0\r\n🦊"


def test_clusters_are_as_given_else_the_papers_else_by_counts():
    def clusters(n_token, counts=None, **settings):
        config = resolve_clusters(Config(adaptive=True, **settings), n_token, counts)
        return config.cutoffs, config.tie_projs

    assert clusters(267735, dataset="wt103") == ((20000, 40000, 200000), (False, True, True, True))
    assert clusters(793470, dataset="lm1b") == ((60000, 100000, 640000), (False,) * 4)
    assert clusters(6, np.array([80, 11, 4, 3, 1, 1])) == ((2, 4), (False, True, True))
    with pytest.raises(InputError, match="--cutoffs 5"):
        clusters(10, cutoffs=(5, 10))


@pytest.mark.parametrize(
    "dataset, counts", [("enwik8", [199, 3697045, 205618, 204734]), ("wt2", [18328, 245569, 97939, 119707])]
)
def test_real_corpora_have_the_authors_counts(shared, dataset, counts):
    corpus = corpus_at(shared / "data", dataset)
    assert [len(corpus.vocabulary), *(len(corpus.split(split)) for split in SPLITS)] == counts


def test_real_wikitext_103_is_evaluable_without_its_training_split(shared, caplog):
    folder = shared / "data" / "wikitext-103"
    words = (folder / "dict.txt").read_text(encoding="utf-8").split()[:-14:2]
    vocabulary = Vocabulary.from_symbols(["<eos>", "<unk>", *words], "wt103")
    corpus = open_corpus(Config(dataset="wt103", datadir=str(folder)), vocabulary, splits=("valid", "test"))
    assert (len(corpus.split("valid")), len(corpus.split("test"))) == (217646, 245569)
    assert "compare" not in caplog.text
