"""An estimate of one rank's peak memory in training, and the savings that would make a run fit.

It counts what the stock layers keep for their backward pass. `benchmarks/cards.py` compares it with MindSpore's
own account.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from txl.config import Config, training_span
from txl.model.transformer import MemTransformerLM
from txl.training.bundles import LARGEST_JOINED, MOST_VALUES
from txl.training.cost import scored_rows

GIB = 2**30
HEADROOM = 1.1  # for the estimate's error, and for a pool that is never quite full
SLOTS = {"adagrad": 1, "muon": 1, "sgd": 1}  # tensors that an optimizer keeps for each weight; else 2
CPU_PROCESS_GIB, CPU_LAYER_GIB = 0.5, 0.04  # MindSpore itself, and what compiling a layer leaves behind


@dataclass(frozen=True)
class Sizes:
    config: Config
    device: str
    ranks: int
    weights: list[int]  # the values in each that a rank holds
    clusters: list[tuple[float, int]]

    @classmethod
    def of(cls, config: Config, model: MemTransformerLM, counts: np.ndarray | None, device: str, ranks: int) -> "Sizes":
        weights = []
        for piece in model.weights.pieces:
            whole = np.broadcast_to(0, model.weights.shapes[piece.name])[piece.rows].size
            shared_out = config.shard_vocabulary and piece.name.startswith(("word_emb.emb_layers", "crit.out_layers"))
            weights.append(whole // ranks if shared_out else whole)
        return cls(config, device, ranks, weights, scored_rows(config, model.architecture.n_token, counts))

    def peak_gib(self) -> float:
        config, gradients = self.config, 4 * sum(self.weights)
        slots = SLOTS.get(config.optim, 2) / (self.ranks if config.shard_optimizer else 1)
        memory = config.n_layer * config.mem_len * config.d_model * self._bytes  # of one stream
        lasting = gradients * (1 + slots) + memory * self._streams * (config.batch_chunk + 1)
        earlier_chunks = gradients * min(2, config.batch_chunk - 1)
        peak = lasting + max(self._pass() + earlier_chunks, gradients + max(self._update(), earlier_chunks * 1.5))
        return peak / GIB + (CPU_PROCESS_GIB + CPU_LAYER_GIB * config.n_layer) * (self.device == "CPU")

    @property
    def _streams(self) -> int:
        """Of one chunk."""
        return math.ceil(self.config.batch_size / self.ranks / self.config.batch_chunk)

    @property
    def _bytes(self) -> int:
        return 2 if self.config.fp16 or self.config.bf16 else 4

    @property
    def _native(self) -> bool:
        return self.device == "CPU" and self.config.kernels != "graph" and not self.config.fp16

    def _pass(self) -> float:
        """As the backward pass begins: what all layers have kept, and the widest work of the softmax or a layer."""
        config, span, size = self.config, training_span(self.config), self._bytes
        heads, keys, rows = config.n_head * config.d_head, span.mem_len + span.window, self._streams * span.window
        scores = 0 if self._native else rows * config.n_head * keys
        mask = {"GPU": 1 if size == 4 else 2, "Ascend": 1 / 8, "CPU": 0}[self.device] * (config.dropout > 0)
        row = (2 * size + 8 + 2 * mask) * config.d_model + size * (3 * heads + config.d_inner)
        layer = (
            rows * row + self._streams * keys * 2 * heads * size + scores * (size + (size + 1) * (config.dropatt > 0))
        )
        kept = layer * config.n_layer
        if config.recompute:  # each layer's input, and a card's masks
            masks = rows * (2 * config.d_model + config.d_inner) * (config.dropout > 0) + scores * (config.dropatt > 0)
            kept = 1.3 * layer + config.n_layer * (rows * 4 * config.d_model + masks * (self.device != "CPU"))
        logits = [4 * self._streams * span.tgt_len * min(1, 1.2 * share) * words for share, words in self.clusters]
        halves = 2 * sum(self.weights) * (size == 2)
        return kept + halves + max(2 * scores * size, sum(logits) + (1 if self._native else 2) * max(logits))

    def _update(self) -> float:
        """The copies that the optimizer works on."""
        if self._native:
            return 4 * max(self.weights)
        joined = min(MOST_VALUES[self.device], sum(size for size in self.weights if size <= LARGEST_JOINED))
        return 4 * (5 if self.device == "Ascend" else 2) * max(joined, *self.weights)


def savings_that_fit(sizes: Sizes, gib: float) -> tuple[str, float] | None:
    """The flags, and the peak with them. Chunks come first, as `recompute` adds a third to the arithmetic."""
    config, streams = sizes.config, math.ceil(sizes.config.batch_size / sizes.ranks)
    even = sorted({math.ceil(streams / rows) for rows in range(1, streams + 1)})
    for recompute in (config.recompute, True) if config.mode == "graph" else (False,):
        for chunks in (count for count in even if count >= config.batch_chunk):
            peak = replace(sizes, config=replace(config, batch_chunk=chunks, recompute=recompute)).peak_gib()
            if peak * HEADROOM <= gib:
                return f"--batch_chunk {chunks} --recompute {str(recompute).lower()}", peak
    return None


def advice(sizes: Sizes, gib: float) -> str:
    if found := savings_that_fit(sizes, gib):
        return f"With {found[0]}, it needs about {found[1]:.2f} of {gib:.3g} GiB, for the same result."
    return (
        f"No batch_chunk or recompute fits it in {gib:.3g} GiB. Try fp16 or bf16, shorter lengths, or more ranks with "
        "shard_optimizer and shard_vocabulary."
    )


def advice_after_running_out(sizes: Sizes, gib: float) -> str:
    """The present settings have just failed, whatever the estimate says of them."""
    return f"This run needs about {sizes.peak_gib():.2f} GiB.\n{advice(sizes, min(gib, sizes.peak_gib()))}"
