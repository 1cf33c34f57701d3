"""release_0_1/ holds a run of that release with dropout, dropatt and clusters, and the losses that the release gave.

Never write it again or edit it: if a test here fails, mend the code.
"""

import json
import shutil
from pathlib import Path

import pytest

import txl
from tests.helpers import column

FROZEN = Path(__file__).with_name("release_0_1")
EXPECTED = json.loads((FROZEN / "expected.json").read_text())


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FROZEN, tmp_path / "copy"))


@pytest.mark.parametrize("mode", ["graph", "pynative"])
def test_its_run_resumes_to_the_same_losses(mode):
    outcome = txl.train(EXPECTED["resumed"]["settings"], train_url="run", mode=mode)
    assert "Resuming from step 4" in Path("run/log.txt").read_text()
    assert column("run") == pytest.approx(EXPECTED["resumed"]["train"], abs=2e-5)
    assert outcome.test.loss == pytest.approx(EXPECTED["resumed"]["test"], abs=2e-5)


@pytest.mark.parametrize("case", EXPECTED["seeds"])
def test_a_seed_keeps_its_weights_and_masks(case):
    txl.train(case["settings"], train_url="new", mode="pynative", stop_step=3)
    assert column("new") == pytest.approx(case["train"], abs=2e-5)
