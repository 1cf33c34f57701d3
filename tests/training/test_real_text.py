"""Whole runs on real corpora, through the commands."""

import json

import pytest

import txl
from txl.cli.main import main

pytestmark = pytest.mark.slow

SMALL = {"n_layer": 2, "d_model": 128, "n_head": 4, "d_head": 32, "d_inner": 512, "dropout": 0.1}
LENGTHS = {"tgt_len": 64, "mem_len": 64, "eval_tgt_len": 64, "batch_size": 32}


def test_a_small_model_learns_enwik8_as_well_as_the_papers_code_and_eval_repeats_its_figure(shared, tmp_path, capsys):
    corpus = {"dataset": "enwik8", "datadir": str(shared / "data/enwik8"), "train_url": str(tmp_path / "run")}
    test = txl.train({**SMALL, **LENGTHS, **corpus, "lr": 0.003, "warmup_step": 100, "max_step": 1000}).test
    capsys.readouterr()

    assert main(["eval", "--ckpt_path", str(tmp_path / "run"), "--json"]) == 0

    again = json.loads(capsys.readouterr().out)
    assert test.bpc <= 2.73  # the paper's code gives 2.678 to 2.699, and 2.754 with no memory
    assert (again["loss"], again["tokens"]) == (test.loss, 204_733)


def test_float16_learns_as_well_as_float32(shared, tmp_path):
    corpus = {"dataset": "enwik8", "datadir": str(shared / "data/enwik8")}
    run = {**SMALL, **LENGTHS, **corpus, "lr": 0.003, "warmup_step": 100, "max_step": 1000}
    full, half = (txl.train(run, fp16=fp16, train_url=str(tmp_path / str(fp16))).test.bpc for fp16 in (False, True))

    assert 0 < abs(half - full) <= 0.03


@pytest.mark.parametrize("tokenizer", ["char", "sentencepiece"])
def test_chinese_text_trains_and_decodes(shared, tmp_path, tokenizer):
    corpus = {"dataset": "text", "datadir": str(shared / "data/sanguo"), "train_url": str(tmp_path / "run")}
    test = txl.train(
        {**SMALL, **LENGTHS, **corpus, "lr": 0.003, "max_step": 50}, tokenizer=tokenizer, adaptive=True
    ).test

    vocabulary, text = txl.load(tmp_path / "run").vocabulary, (shared / "data/sanguo/sanguo.txt").read_text("utf-8-sig")
    assert vocabulary.decode(vocabulary.encode(text[:5000])) == text[:5000]
    assert test.ppl < len(vocabulary) / 3 and test.bits_per_byte < 4
