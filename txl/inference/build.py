"""From settings to a model that suits the device."""

import numpy as np

from txl.config import Config
from txl.kernels import find_kernels
from txl.model.backend import Backend
from txl.model.shapes import Architecture
from txl.model.transformer import MemTransformerLM
from txl.model.weights import State
from txl.runtime import Runtime


def build_model(
    config: Config, n_token: int, runtime: Runtime, state: State | None = None, step: int = 0
) -> MemTransformerLM:
    """`step` is where training resumes: cards reseed their dropout by it, so that masks do not repeat."""
    card_seed = int(np.random.default_rng([config.seed, step, runtime.ranks.rank]).integers(1, 2**31))
    backend = Backend(
        product_dtype="float16" if config.fp16 else "bfloat16" if config.bf16 else "float32",
        kernels=find_kernels(config.kernels, runtime.device, float32=not (config.fp16 or config.bf16)),
        dropout_seed=None if runtime.device == "CPU" else card_seed,
        recompute=config.recompute,
    )
    return MemTransformerLM(state=state, backend=backend, **Architecture.arguments(config, n_token))
