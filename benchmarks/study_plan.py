"""The study's design: models that differ only in memory and positions, and the ways in which each is scored."""

from dataclasses import dataclass
from typing import Any

SEGMENT = 32  # short, so that a model without memory often lacks context
SHARED = dict(
    dataset="enwik8",
    n_layer=4,
    d_model=128,
    n_head=4,
    d_head=32,
    d_inner=512,
    batch_size=32,
    tgt_len=SEGMENT,
    eval_tgt_len=SEGMENT,
    lr=0.002,
)
STEPS = 3000
MEMORIES = (0, 16, 32, 64, 128, 256, 512)
FARTHEST_TRAINED = 2 * SEGMENT - 1
STRIDE = 4  # of the sliding window, the paper's way to score a model without memory


@dataclass(frozen=True)
class Arm:
    label: str
    attn_type: int
    mem_len: int

    def scorings(self) -> dict[str, dict[str, Any]]:
        """Flags of `txl eval`, by name. Each names a sweep of `mem_len`, or one score."""
        sweep = {"mem_len": ",".join(map(str, MEMORIES if self.attn_type == 0 else [0]))}
        scorings: dict[str, dict[str, Any]] = {"plain": sweep}
        if self.mem_len:
            scorings["clamped"] = sweep | {"clamp_len": FARTHEST_TRAINED}
        if not self.mem_len:
            scorings["sliding"] = {"tgt_len": STRIDE, "ext_len": SEGMENT - STRIDE, "batch_size": 40}
        return scorings


ARMS = {
    "xl": Arm("Transformer-XL: relative, memory", attn_type=0, mem_len=SEGMENT),
    "relative": Arm("relative, no memory", attn_type=0, mem_len=0),
    "absolute": Arm("absolute, no memory", attn_type=2, mem_len=0),
}
