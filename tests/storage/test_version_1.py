"""version_1/ holds a real run that was stopped at step 4 of 6, as the first release wrote it, and its corpus.

Users keep such folders for years. Never write it again or edit it: if a test here fails, mend the code.
"""

import shutil
from pathlib import Path

import pytest

import txl
from tests.helpers import column
from txl.config import load_config
from txl.storage import open_checkpoint, open_run

FROZEN = Path(__file__).with_name("version_1")
LOSSES = [3.324128, 2.773923, 2.804138, 2.627496, 2.943416, 3.260308]  # of all six steps, as that release went on


@pytest.fixture
def home(tmp_path):
    return shutil.copytree(FROZEN, tmp_path / "copy")


def test_a_version_1_run_and_its_checkpoints_open(home):
    best = open_checkpoint(home / "run")
    assert (best.step, best.config.d_model, best.config.tokenizer) == (3, 8, "char")
    assert best.vocabulary.decode(best.vocabulary.encode("cab")) == "cab"
    assert column(home / "run") == pytest.approx(LOSSES[:4], abs=1e-5)
    with open_run(home / "run") as run:
        assert run.latest().step == 4


def test_a_version_1_checkpoint_scores_as_it_did(home):
    model = txl.load(home / "run/checkpoints/step-00000003", mode="pynative", datadir=str(home / "corpus"))
    assert [model.evaluate("valid").loss] == pytest.approx(column(home / "run", event="valid"), abs=1e-5)


def test_a_version_1_run_goes_on_as_it_would_have(home):
    places = {"train_url": str(home / "run"), "datadir": str(home / "corpus")}
    txl.train(load_config(home / "run/config.yaml", stop_step=None, **places))
    assert column(home / "run") == pytest.approx(LOSSES, abs=1e-4)
    assert "Resuming from step 4" in (home / "run/log.txt").read_text()
