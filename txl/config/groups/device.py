"""Where a run computes, and in what precision."""

from dataclasses import dataclass
from typing import Any

from txl.config.setting import Conditions, setting
from txl.errors import InputError


@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    """Device, precision and memory use"""

    device_target: str = setting("auto", "where to run", choices=("auto", "Ascend", "GPU", "CPU"), free=True)
    device_id: int | None = setting(None, "the card, when there is one process", least=0, free=True)
    mode: str = setting("graph", "compiled, or step by step for debugging", choices=("graph", "pynative"), free=True)
    kernels: str = setting(
        "auto", "C++ kernels on CPU, or the portable graph", choices=("auto", "native", "graph"), free=True
    )
    jit_level: str | None = setting(
        None, "MindSpore's optimisation level; above O0 for Ascend only", choices=("O0", "O1", "O2"), free=True
    )
    max_device_memory: str | None = setting(None, "most card memory to take, such as 30GB", free=True)
    precision_mode: str | None = setting(None, "Ascend's precision mode; unset: chosen by chip")
    deterministic: bool = setting(False, "deterministic operators on cards", free=True)
    compile_cache: bool = setting(False, "keep compiled graphs for the next start", free=True)
    fp16: bool = setting(False, "matrix products in float16, with float32 weights")
    bf16: bool = setting(False, "matrix products in bfloat16, where the device has it")
    tf32: bool = setting(False, "float32 products in TF32 on GPU, or HF32 on Ascend: faster, and coarser")
    static_loss_scale: float | None = setting(None, "a fixed loss scale", above=0)
    dynamic_loss_scale: bool | None = setting(None, "adapt the loss scale; unset: on for float16 products")
    batch_chunk: int = setting(1, "accumulate gradients over this many parts of the batch", least=1, free=True)
    recompute: bool = setting(False, "recompute each layer in the backward pass, to save memory", free=True)
    shard_optimizer: bool = setting(False, "each rank keeps only its share of the optimizer state", free=True)
    shard_vocabulary: bool = setting(False, "each rank keeps and scores only its share of the words", free=True)


CONDITIONS: Conditions = (
    ("precision_mode", "device_target Ascend or auto", lambda c: c.device_target in ("Ascend", "auto")),
    ("max_device_memory", "a device_target other than CPU", lambda c: c.device_target != "CPU"),
    ("shard_vocabulary", "the full softmax, not sample_softmax", lambda c: c.sample_softmax <= 0),
    ("jit_level compile_cache recompute", "mode graph", lambda c: c.mode == "graph"),
)


def check(config: Any) -> None:
    if config.batch_chunk > config.batch_size:
        raise InputError(f"batch_chunk is {config.batch_chunk}. It must be at most batch_size ({config.batch_size}).")
    if len(precisions := [name for name in ("fp16", "bf16", "tf32") if getattr(config, name)]) > 1:
        raise InputError(f"{precisions[0]} and {precisions[1]} are both on. Choose one.")
    if config.static_loss_scale and config.dynamic_loss_scale:
        raise InputError("static_loss_scale and dynamic_loss_scale are both set. Choose one.")
