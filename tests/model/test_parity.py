"""Against values from the paper's own code. parity/README.md says how they were made."""

import json
from pathlib import Path

import numpy as np
import pytest

import txl
from tests.helpers import cached_losses, gradients_of_step, make_trainer, take_step, use_mode
from txl.model.reference import reference_losses

PARITY = Path(__file__).with_name("parity")
CASES = """post_lnorm pre_lnorm long_memory short_memory no_memory same_length_clamp odd_heads extended_context
untied projected adaptive_div1 adaptive_div1_projected adaptive_div2_tied adaptive_div2_untied attn_type1 attn_type2
attn_type3""".split()
# Compiling is slow, so by default only the most different cases are compiled.
COMPILED = ("adaptive_div2_tied", "attn_type1")
WAYS = [
    *((name, "pynative", "native") for name in CASES),
    *((name, "pynative", "graph") for name in CASES),
    *(pytest.param(name, "graph", "auto", marks=[] if name in COMPILED else pytest.mark.slow) for name in CASES),
    *(pytest.param(name, "graph", "graph", marks=pytest.mark.slow) for name in CASES),
]


def load_case(name):
    cases = json.loads((PARITY / "cases.json").read_text())
    assert list(cases) == CASES
    arrays = dict(np.load(PARITY / f"{name}.npz"))
    weights = {key.removeprefix("weights/"): value for key, value in arrays.items() if key.startswith("weights/")}
    return cases[name], weights, arrays


@pytest.mark.parametrize("name", CASES)
def test_token_losses_and_parameter_counts_match(name):
    case, weights, arrays = load_case(name)
    use_mode()
    model = txl.MemTransformerLM(**case["model"])
    txl.load_state(model, weights)

    np.testing.assert_allclose(txl.token_losses(model, arrays["tokens"]), arrays["nll"], atol=2e-5, rtol=0)
    np.testing.assert_allclose(cached_losses(model, arrays["tokens"]), arrays["nll"], atol=2e-5, rtol=0)
    assert sum(weight.size for weight in model.trainable_params()) == case["n_params"]
    assert model.weights.count() == case["n_params"]


@pytest.mark.parametrize("name", CASES)
def test_the_float64_reference_matches(name):
    case, weights, arrays = load_case(name)
    losses = reference_losses(case["model"], weights, arrays["tokens"])
    np.testing.assert_allclose(losses, arrays["nll"], atol=1e-6, rtol=0)


@pytest.mark.parametrize(("name", "mode", "kernels"), WAYS)
def test_gradients_match(request, name, mode, kernels):
    case, weights, arrays = load_case(name)
    if kernels == "native":
        request.getfixturevalue("library")
    _, gradients = gradients_of_step(case["model"], weights, arrays["tokens"], 2, mode=mode, kernels=kernels)

    expected = {key.removeprefix("grads/"): value for key, value in arrays.items() if key.startswith("grads/")}
    assert gradients.keys() <= expected.keys()
    assert sum(gradient.size for gradient in gradients.values()) == case["n_params"]
    for tensor, gradient in gradients.items():
        np.testing.assert_allclose(gradient, expected[tensor], atol=1e-5, rtol=0, err_msg=tensor)


@pytest.mark.parametrize("kernels", ["native", "graph"])
@pytest.mark.parametrize("mode", ["pynative", pytest.param("graph", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["post_lnorm", "pre_lnorm", "long_memory", "adaptive_div2_tied"])
def test_twelve_updates_match(request, name, mode, kernels):
    if kernels == "native":
        request.getfixturevalue("library")
    case, weights, arrays = load_case(name)
    trainer = make_trainer(case["model"], weights, arrays["train/tokens"], mode=mode, kernels=kernels, **case["train"])

    reports = np.array([take_step(trainer) for _ in range(12)])

    np.testing.assert_allclose(reports[:, 0], arrays["train/loss"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(reports[:, 1], arrays["train/grad_norm"], rtol=1e-3)
