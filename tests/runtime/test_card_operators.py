"""The graphs that Ascend and GPU would get hold only operators known to run there. docs/cards.md has the limits."""

import json
import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.helpers import TINY
from tests.runtime.known_operators import KNOWN

# These structure a graph, and are no kernels.
PLUMBING = {"Depend", "Load", "MakeTuple", "Partial", "Return", "Switch", "TupleGetItem", "UpdateState", "make_list"}

BASE = TINY | {"eval_tgt_len": 6, "batch_size": 4, "dropout": 0.1, "dropatt": 0.1}
ADAPTIVE = {"cutoffs": [4], "div_val": 2}


def operators_in(graphs):
    return set(re.findall(r"^\s*%\d+\(.*?\) = (?:PrimFunc_)?([A-Za-z]\w*)\(", graphs, re.MULTILINE)) - {"call"}


def faults_in(graphs, device):
    faults = sorted(operators_in(graphs) - PLUMBING - KNOWN[device])
    faults += ["float64"] * ("Tensor[Float64]" in graphs)
    faults += ["a dynamic shape"] * bool(re.search(r"Tensor\[\w+\]+, \([\d, ]*-[12]", graphs))
    return faults


def compile_for(folder, device, chip, settings):
    command = [sys.executable, "-m", "tests.runtime.card_graphs", folder, device, chip, json.dumps(BASE | settings)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    graphs = "".join(path.read_text() for path in folder.rglob("*validate*.ir"))
    print(device, chip, sorted(operators_in(graphs) - PLUMBING))
    assert {"AllReduce", "DropoutGrad", "ScatterUpdate"} <= operators_in(graphs), "a graph is missing"
    return graphs


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "settings",
    [
        ADAPTIVE | {"fp16": True, "same_length": True, "clamp_len": 4},
        slow({"optim": "lamb", "weight_decay": 0.1, "shard_optimizer": True, "attn_type": 1, "pre_lnorm": True}),
        slow({"optim": "sgd", "mom": 0.5, "sample_softmax": 4, "attn_type": 2, "mem_len": 0, "clip_by": "value"}),
        slow({"optim": "adagrad", "attn_type": 3, "mem_len": 0, "ext_len": 2, "recompute": True}),
        slow({"optim": "adamw", "weight_decay": 0.1, "cutoffs": [4, 9], "zero_memory": True, "varlen": True}),
    ],
)
def test_gpu_and_the_910b_know_every_operator(tmp_path, settings):
    # txl builds one graph for both: it tells them apart only by the first 910's traits.
    graphs = compile_for(tmp_path, "GPU", "", settings)
    assert (faults_in(graphs, "GPU"), faults_in(graphs, "Ascend")) == ([], [])


@pytest.mark.slow
def test_the_first_910_clears_and_reads_its_overflow_flag(tmp_path):
    graphs = compile_for(tmp_path, "Ascend", "ascend910", {})
    assert graphs.count("NPUClearFloatStatusV2(") == 2  # before the step, and after the flag is read
    assert graphs.count("NPUGetFloatStatusV2(") == 1
    assert faults_in(graphs, "Ascend") == []


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("%1(x) = PrimFunc_DropoutExt(%0)", "DropoutExt"),
        ("%1(x) = PyExecute(%0)", "PyExecute"),
        ("%1(x) = Custom(%0)", "Custom"),
        (": (<Tensor[Float64], (2)>) -> (<Tensor[Float32], (2)>)", "float64"),
        (": (<Tensor[Bool], (4)>) -> (<Tensor[Int64], (3, -1)>)", "a dynamic shape"),
    ],
)
def test_the_audit_notices(line, fault):
    assert faults_in(line, "GPU") == [fault]
