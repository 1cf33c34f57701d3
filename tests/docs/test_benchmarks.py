"""The commands under benchmarks/, at sizes that show only that they work."""

import bz2
import os
import runpy
import subprocess
import sys

import pytest

from tests.cli.test_every_preset import write_corpus
from tests.conftest import ROOT


def output(script, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / script, *arguments]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_manual_has_the_present_cost_estimates():
    for table, page in zip(output("cost.py").split("\n\n"), ("evidence", "cards"), strict=True):
        assert table in (ROOT / f"docs/{page}.md").read_text("utf-8")


def test_the_compressors_get_the_bytes_that_a_model_is_scored_on(tmp_path):
    write_corpus("enwik8", tmp_path)
    raw = (tmp_path / "enwik8").read_bytes()
    train, test = (part.replace(b"\n", b"") for part in (raw[: -2 * (len(raw) // 20)], raw[-(len(raw) // 20) :]))

    bpc = runpy.run_path(str(ROOT / "benchmarks/compressors.py"))["timed_bpc"](tmp_path)

    added = len(bz2.compress(train + test)) - len(bz2.compress(train))
    assert bpc["`bzip2 -9`"][1] == 8 * added / len(test)


@pytest.mark.slow
def test_the_study_reports_draws_and_does_not_repeat_its_work(tmp_path):
    pytest.importorskip("matplotlib")
    write_corpus("text", tmp_path)
    (tmp_path / "enwik8").write_bytes((tmp_path / "book.txt").read_bytes() * 10)
    arguments = ("--enwik8", tmp_path / "enwik8", "--out", tmp_path / "study", "--seeds", "1", "--steps", "2")

    report = output("study.py", *arguments)

    assert all(row in report for row in ("| absolute, no memory |", "| 512 |"))
    assert (tmp_path / "study/memory.png").exists() and (tmp_path / "study/training.png").exists()
    assert output("study.py", *arguments) == report
