"""What a dry run foretells."""

import re

import pytest

from txl.cli.main import main

MEASURED_GIB = {"GPU": 9.94, "GPU --fp16": 5.84, "Ascend --bf16": 5.64}  # enwik8_base, by benchmarks/cards.py


@pytest.fixture
def plan(capsys):
    def printed(flags):
        assert main(["train", "--dry_run", *flags.split()]) == 0
        out = capsys.readouterr().out
        return {name: float(value) for name, value in re.findall(r"#([\w ]+) = (\S+)", out)} | {"text": out}

    return printed


@pytest.mark.parametrize("device", MEASURED_GIB)
def test_the_peak_is_near_mindspores_own_account_with_no_card_at_hand(plan, device):
    assert plan(f"--config enwik8 --device_target {device}")["peak memory"] == pytest.approx(MEASURED_GIB[device], 0.1)


def test_tokens_epochs_and_flops_are_counted(plan):
    found = plan("--config enwik8 --n_layer 1 --max_step 1000 --batch_size 10 --tgt_len 100 --mem_len 0")
    assert (found["tokens"], found["epochs"]) == (10**6, 0.0111)
    each_token = 6 * (4 * 512**2 + 2 * 512 * 2048 + 3 * 512 * 50 + 512 * 204) + 4 * 512**2 / 10
    assert found["FLOPs"] == pytest.approx(each_token * 10**6, rel=0.003)


@pytest.mark.parametrize(("limit", "recomputes"), [(8, "false"), (1.15, "true")])
def test_the_savings_that_it_names_do_fit(plan, limit, recomputes):
    flags = f"--config enwik8 --max_device_memory {limit}GB --batch_size {22 if limit > 2 else 4}"
    savings = re.search(r"With (--batch_chunk \d+ --recompute (\w+))", plan(flags)["text"])
    after = plan(f"{flags} {savings[1]}")
    assert savings[2] == recomputes and after["peak memory"] < limit and "It fits" in after["text"]


def test_more_ranks_and_sharding_lower_the_peak_and_some_runs_never_fit(plan, monkeypatch):
    flags = "--config wt103 --n_layer 2 --device_target GPU"
    assert "No batch_chunk or recompute fits" in plan(f"{flags} --max_device_memory 1GB")["text"]
    alone = plan(flags)["peak memory"]
    monkeypatch.setenv("RANK_SIZE", "8")
    assert alone > plan(flags)["peak memory"] > plan(f"{flags} --shard_vocabulary")["peak memory"]
