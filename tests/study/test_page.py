"""docs/studies.md, run as typed. Its commands are fenced as `sh`, since tests/docs would run a sweep at full size."""

import json
import shlex
import shutil
import statistics
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.docs.pages import blocks
from tests.helpers import column, write_text
from txl.cli.main import main

SHRUNK = shlex.split("""
    --dataset text --datadir corpus --n_layer 1 --d_model 8 --n_head 2 --d_head 4 --d_inner 12 --batch_size 2
    --tgt_len 8 --mem_len 8 --eval_tgt_len 8 --max_step 2 --eval_interval 1 --log_interval 1 --mode pynative
    --tensorboard false --jobs 1
""")


def commands(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]


@pytest.mark.parametrize("size", ["shrunk", pytest.param("full", marks=pytest.mark.slow)])
def test_five_commands_lead_from_an_idea_to_a_table_and_a_figure(size, capsys):
    pytest.importorskip("matplotlib")
    opening, *others = map(commands, blocks(ROOT / "docs/studies.md", "sh"))
    _install, copy, sweep, compare, plot = opening
    seeds = 3
    if size == "shrunk":
        write_text(Path("corpus"))
        sweep[sweep.index("seed=1,2,3")], seeds = "seed=1,2", 2
        sweep += SHRUNK
        plot += ["--from_step", "1"]

    def printed(words):
        assert words[0] == "txl" and main(words[1:]) == 0, capsys.readouterr().err
        return capsys.readouterr()

    assert copy[0] == "cp"
    shutil.copy(ROOT / copy[1], copy[2])
    printed(sweep)
    table, notices = printed(compare)
    assert [(line.split()[0], "±" in line) for line in table.splitlines()] == [
        (first, True) for first in ("model", "stock", "GatedLM")
    ]
    assert notices == ""
    printed(plot)
    assert Path("idea.png").read_bytes().startswith(b"\x89PNG")

    stock, gated = rows = [json.loads(line) for line in printed([*compare, "--json"]).out.splitlines()]
    for row in rows:
        scores = [column(path, "bpc", "test")[0] for path in row["paths"]]
        assert (row["runs"], row["mean"]) == (seeds, pytest.approx(statistics.mean(scores)))
        assert row["sd"] == pytest.approx(statistics.stdev(scores))
        assert min(row["sd"], row["seconds"], row["parameters"]) > 0
    assert stock["mean"] != gated["mean"]

    for block in others:
        for words in block:
            assert printed(words).out
