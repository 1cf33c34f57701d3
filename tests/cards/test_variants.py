"""Every optimizer, precision and variant of the model, from the first step to the closing test."""

import pytest

from tests.cards.measure import STEPS, WARM_STEPS, measure_step
from tests.cards.standin import DEVICES
from tests.helpers import TINY
from txl.config.schema import SETTINGS

pytestmark = pytest.mark.slow

BASE = TINY | {"batch_size": 4, "eval_tgt_len": 6, "dropout": 0.1, "dropatt": 0.1}
BASE |= {"max_step": WARM_STEPS + STEPS, "warmup_step": 0, "max_eval_steps": 2}

# Compiling is the cost, so each optimizer also carries some of the model's variants.
VARIANTS = {
    "adam": {"cutoffs": [4], "div_val": 2, "same_length": True, "clamp_len": 4, "batch_chunk": 2},
    "adamw": {"weight_decay": 0.1, "cutoffs": [4, 9], "zero_memory": True, "varlen": True},
    "lamb": {"weight_decay": 0.1, "attn_type": 1, "pre_lnorm": True},
    "sgd": {"mom": 0.5, "sample_softmax": 4, "attn_type": 2, "mem_len": 0, "clip_by": "value"},
    "adagrad": {"attn_type": 3, "mem_len": 0, "ext_len": 2, "recompute": True},
}


def sound_step(device, **settings):
    step = measure_step(device, "tiny", BASE | settings)
    assert step.whole_run.faults == []
    # A branch, a dynamic shape or an operator on the host would each read something back.
    assert step.trace.matching("download") == []
    return step.trace


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optim", SETTINGS["optim"].rule.choices)
def test_each_optimizer_and_variant_stays_on_the_card(device, optim):
    assert sound_step(device, optim=optim, **VARIANTS.get(optim, {})).products


@pytest.mark.parametrize(("precision", "shown"), [("fp16", "f16"), ("tf32", "tf32")])
def test_a_gpus_products_have_the_precision(precision, shown):
    assert {line.split()[1] for line in sound_step("GPU", **{precision: True}).products} == {shown}


@pytest.mark.parametrize(("precision", "shown"), [("fp16", " f16["), ("bf16", " bf16["), ("tf32", "math=3")])
def test_an_ascends_products_have_the_precision(precision, shown):
    planned = sound_step("Ascend", **{precision: True}).matching("aclnnMatmulGetWorkspaceSize")
    assert planned and all(shown in line for line in planned)


def test_the_first_910_clears_its_overflow_flag_before_the_step_and_after_reading_it(monkeypatch):
    monkeypatch.setenv("STANDIN_CHIP", "Ascend910A")
    step = measure_step("Ascend", "tiny", BASE | {"jit_level": "O0"})  # its own default needs CANN's graph engine
    flag_calls = [line.split()[0] for line in step.trace.matching(r"aclop:NPU\w+FloatStatus")]
    assert ["Clear" in name for name in flag_calls] == [True, False, True]
