"""The worked example in docs/architecture.md, applied to a copy of the source."""

import os
import re
import shutil
import subprocess
import sys

from tests.conftest import ROOT
from tests.docs.pages import blocks

TRIAL = """
import pathlib, numpy as np, txl
from tests.helpers import TINY, gradients_of_step, random_state, tiny_run

assert txl.train(tiny_run(pathlib.Path("run").absolute(), attn_type=4, stop_step=2)).step == 2
assert txl.train(tiny_run(pathlib.Path("run").absolute(), attn_type=4)).step == 4

settings = {**TINY, "n_token": 20, "attn_type": 4}
state, tokens = random_state(settings), np.random.default_rng(0).integers(20, size=(2, 19))
loss, gradients = gradients_of_step(settings, state, tokens, 1)
assert np.abs(gradients["r_bucket"][0, :4]).max() > 1e-5
cached = txl.token_losses(txl.MemTransformerLM(state=state, **settings), tokens)
np.testing.assert_allclose(cached[:, 6:12].mean(), loss, atol=1e-5)
"""


def apply(patch, folder):
    for name, hunk in re.findall(r"^--- (\S+)\n((?:[ +].*\n)+)", patch, re.M):
        lines = hunk.splitlines(keepends=True)
        before, after = ("".join(line[1:] for line in lines if line[0] in marks) for marks in (" ", " +"))
        source = (folder / name).read_text("utf-8")
        assert source.count(before) == 1, f"{name} no longer has one place for:\n{hunk}"
        (folder / name).write_text(source.replace(before, after), "utf-8")


def test_the_variant_trains_resumes_and_scores_alike_with_memory_and_with_the_cache(tmp_path):
    shutil.copytree(ROOT / "txl", tmp_path / "txl", ignore=shutil.ignore_patterns("__pycache__"))
    (patch,) = blocks(ROOT / "docs/architecture.md", "diff")
    apply(patch, tmp_path)

    environment = os.environ | {"PYTHONPATH": os.pathsep.join((str(tmp_path), str(ROOT)))}
    done = subprocess.run([sys.executable, "-c", TRIAL], cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
