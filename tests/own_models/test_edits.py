"""A copy of txl, edited in place as a researcher would, and run compiled with every fast path allowed."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import txl
from tests.conftest import ROOT
from tests.helpers import column, tiny_run
from txl.cli.main import main
from txl.storage import open_checkpoint

# The plain model, step by step, is the definition of what the edit means.
TRAIN_BOTH_WAYS = """
import json, sys, txl
settings = json.loads(sys.argv[1])
txl.train(settings, mode="graph", train_url="fast")
txl.train(settings, mode="pynative", train_url="plain")
print(json.dumps(txl.load("fast", mode="pynative").evaluate().loss))
"""
COMMENT_AT_STEP_1 = """
import json, pathlib, sys, txl
train = txl.train
import mindspore

class Comment(mindspore.Callback):
    def on_train_step_end(self, run_context):
        for path in [*pathlib.Path("txl").rglob("*.py"), pathlib.Path("gated.py")]:
            path.write_text("# a comment\\n" * 7 + path.read_text())

train(json.loads(sys.argv[1]), callbacks=[Comment()], mode="graph", model="gated.py:GatedLM", eval_interval=2)
"""
EDITS = {
    "FeedForward": ("transformer.py", {"ops.relu(": "ops.gelu("}),
    "Attention": (
        "attention.py",
        {
            "import Tensor, ops": "import Tensor, nn, ops",
            "self.output = ": "self.extra = nn.Dense(model, model)\n        self.output = ",
            "self.query(x_BQD)": "self.query(self.extra(x_BQD))",
        },
    ),
    "Memory": ("memory.py", {"moved_on(state[0], x_BQD,": "moved_on(state[0], x_BQD * 0.5,"}),
}


@pytest.fixture
def checkout(tmp_path, library):
    for name in ("txl", "configs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return tmp_path


def python(folder, *words):
    environment = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def losses(run):
    return [column(run, event=event) for event in ("train", "valid", "test")]


@pytest.mark.parametrize("part", EDITS)
def test_an_edit_takes_effect_in_training_validation_and_evaluation(checkout, part, capsys):
    name, replacements = EDITS[part]
    source = (checkout / "txl/model" / name).read_text()
    for old, new in replacements.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    (checkout / "txl/model" / name).write_text(source)
    settings = tiny_run(checkout / "stock")
    txl.train(settings)

    done = python(checkout, "-c", TRAIN_BOTH_WAYS, json.dumps(settings))

    for fast, plain, stock in zip(*(losses(checkout / run) for run in ("fast", "plain", "stock")), strict=True):
        np.testing.assert_allclose(fast, plain, atol=2e-5)
        assert np.abs(np.subtract(fast, stock)).max() > 2e-4
    assert json.loads(done.stdout.splitlines()[-1]) == pytest.approx(
        column(checkout / "fast", event="test")[0], abs=1e-5
    )
    assert done.stdout.count(f"run as written: {part}.") == 1
    assert "Fast paths: C++ kernels" in done.stdout
    assert (checkout / "fast/provenance/start-0001/model" / name).read_text() == source

    capsys.readouterr()
    status, said = main(["eval", "--ckpt_path", str(checkout / "fast"), "--mode", "pynative"]), capsys.readouterr().err
    if part == "Attention":
        state = open_checkpoint(checkout / "fast").state()
        assert np.abs(state["optimizer.mean.layers.0.attention.extra.weight"]).min() > 0
        assert status == 2 and "layers.0.attention.extra" in said
    else:
        assert status == 0 and f"source has changed since this checkpoint was saved, in {part}" in said


def test_a_job_outlives_edits_to_the_files_that_it_started_from(checkout):
    shutil.copy(ROOT / "examples/gated_feed_forward.py", checkout / "gated.py")
    done = python(checkout, "-c", COMMENT_AT_STEP_1, json.dumps(tiny_run(checkout / "run")))
    assert (checkout / "gated.py").read_text().startswith("# a comment")
    assert "End of training" in done.stdout

    # Comments are no change of source.
    model = txl.load(checkout / "run", model=f"{checkout}/gated.py:GatedLM", mode="pynative")
    assert model.evaluate().loss == pytest.approx(column(checkout / "run", event="test")[0], abs=1e-5)


def test_the_compile_cache_never_gives_one_variant_another_s_graph(checkout):
    source = (ROOT / "examples/gated_feed_forward.py").read_text()
    for name, text in {"first": source, "second": source.replace("ops.sigmoid", "ops.tanh")}.items():
        (checkout / "idea.py").write_text(text)
        settings = tiny_run(checkout / name, model=f"{checkout}/idea.py:GatedLM", stop_step=2)
        flags = [f"--{key}={value}" for key, value in (settings | {"mode": "graph", "compile_cache": True}).items()]
        assert "compile_cache is off" in python(checkout, "-m", "txl", "train", *flags).stderr
    txl.train(settings, train_url=str(checkout / "plain"))

    np.testing.assert_allclose(column(checkout / "second"), column(checkout / "plain"), atol=1e-5)
    assert abs(column(checkout / "second")[0] - column(checkout / "first")[0]) > 1e-3
