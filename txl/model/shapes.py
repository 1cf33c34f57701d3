"""What a model stores: each tensor's name, shape and ties. Names are those of the paper's PyTorch code."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from txl.config.model_checks import check_clusters, check_positions, is_relative
from txl.errors import InputError

Role = Literal["weight", "projection", "gain", "bias", "query_bias"]


class Stored(NamedTuple):
    name: str
    shape: tuple[int, ...]
    role: Role  # decides the initial values, and whether weight decay applies
    tied_to: str | None = None


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The arguments of `MemTransformerLM`. Each means what the setting of the same name means."""

    n_token: int
    n_layer: int = 12
    n_head: int = 10
    d_model: int = 500
    d_head: int = 50
    d_inner: int = 1000
    d_embed: int | None = None
    dropout: float = 0.0
    dropatt: float = 0.0
    pre_lnorm: bool = False
    attn_type: int = 0
    cutoffs: Sequence[int] = ()
    div_val: int = 1
    tie_weight: bool = True
    tie_projs: Sequence[bool] = ()
    tgt_len: int = 70
    ext_len: int = 0
    mem_len: int = 0
    same_length: bool = False
    clamp_len: int = -1
    init: str = "normal"
    init_std: float = 0.02
    init_range: float = 0.1
    proj_init_std: float = 0.01
    seed: int = 1111
    layer_norm_eps: float = 1e-5
    untie_r: bool = False
    proj_same_dim: bool = True
    zero_memory: bool = False
    same_length_extra: int = 0

    def __post_init__(self) -> None:
        if any(start >= stop for start, stop in self.clusters):
            raise InputError(
                f"cutoffs={list(self.cutoffs)} must increase and lie between 0 and the vocabulary's {self.n_token}."
            )
        check_clusters(self)
        check_positions(self)

    @staticmethod
    def arguments(settings: object, n_token: int) -> dict[str, Any]:
        """Pick the model's arguments out of anything that has them as attributes."""
        named = {field.name: getattr(settings, field.name) for field in fields(Architecture)[1:]}
        return {"n_token": n_token, **named}

    @property
    def clusters(self) -> list[tuple[int, int]]:
        """The first id and the end of each cluster. Cluster 0 is the head."""
        return list(pairwise((0, *self.cutoffs, self.n_token)))

    @property
    def table_rows(self) -> int:
        """Rows of a learned position table."""
        return self.tgt_len + self.ext_len + self.mem_len

    def width(self, cluster: int) -> int:
        return (self.d_embed or self.d_model) // self.div_val**cluster

    def is_projected(self, cluster: int) -> bool:
        return self.width(cluster) != self.d_model or (self.div_val > 1 and self.proj_same_dim)

    def table_of(self, cluster: int) -> tuple[int, slice]:
        """The table that holds a cluster, and its rows there: with div_val 1 all clusters share table 0."""
        start, stop = self.clusters[cluster]
        return (0, slice(start, stop)) if self.div_val == 1 else (cluster, slice(0, stop - start))

    def tensors(self) -> list[Stored]:
        layers = [tensor for layer in range(self.n_layer) for tensor in self._layer(f"layers.{layer}")]
        return [*self._vocabulary(), *self._positions(), *layers]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """A tied tensor appears once, under its first name."""
        return {tensor.name: tensor.shape for tensor in self.tensors() if tensor.tied_to is None}

    def count_parameters(self, prefix: str = "") -> int:
        return sum(math.prod(shape) for name, shape in self.shapes().items() if name.startswith(prefix))

    def _vocabulary(self) -> Iterator[Stored]:
        sizes = [self.n_token] if self.div_val == 1 else [stop - start for start, stop in self.clusters]
        for k, size in enumerate(sizes):
            table, shape = f"word_emb.emb_layers.{k}.weight", (size, self.width(k))
            yield Stored(table, shape, "weight")
            yield Stored(f"crit.out_layers.{k}.weight", shape, "weight", table if self.tie_weight else None)
            yield Stored(f"crit.out_layers.{k}.bias", (size,), "bias")
            if self.is_projected(k):
                yield Stored(f"word_emb.emb_projs.{k}", (self.d_model, self.width(k)), "projection")
        for k in filter(self.is_projected, range(len(self.clusters))):
            tied_to = f"word_emb.emb_projs.{self.table_of(k)[0]}" if self.tie_projs and self.tie_projs[k] else None
            yield Stored(f"crit.out_projs.{k}", (self.d_model, self.width(k)), "projection", tied_to)
        if self.cutoffs:
            yield Stored("crit.cluster_weight", (len(self.cutoffs), self.width(0)), "weight")
            yield Stored("crit.cluster_bias", (len(self.cutoffs),), "bias")

    def _positions(self) -> Iterator[Stored]:
        heads = (self.n_head, self.d_head)
        if self.attn_type == 0:
            shape = (self.n_layer, *heads) if self.untie_r else heads
            yield Stored("r_w_bias", shape, "query_bias")
            yield Stored("r_r_bias", shape, "query_bias")
        if self.attn_type in (1, 3):
            yield Stored("r_emb", (self.n_layer, self.table_rows, *heads), "weight")
        if self.attn_type == 1:
            yield Stored("r_w_bias", (self.n_layer, *heads), "query_bias")
            yield Stored("r_bias", (self.n_layer, self.table_rows, self.n_head), "bias")

    def _layer(self, layer: str) -> Iterator[Stored]:
        model, heads, inner = self.d_model, self.n_head * self.d_head, self.d_inner
        if is_relative(self):
            yield Stored(f"{layer}.dec_attn.qkv_net.weight", (3 * heads, model), "weight")
        else:
            yield Stored(f"{layer}.dec_attn.q_net.weight", (heads, model), "weight")
            yield Stored(f"{layer}.dec_attn.kv_net.weight", (2 * heads, model), "weight")
        if self.attn_type == 0:
            yield Stored(f"{layer}.dec_attn.r_net.weight", (heads, model), "weight")
        yield Stored(f"{layer}.dec_attn.o_net.weight", (model, heads), "weight")
        for index, shape in ((0, (inner, model)), (3, (model, inner))):
            yield Stored(f"{layer}.pos_ff.CoreNet.{index}.weight", shape, "weight")
            yield Stored(f"{layer}.pos_ff.CoreNet.{index}.bias", shape[:1], "bias")
        for block in ("dec_attn", "pos_ff"):
            yield Stored(f"{layer}.{block}.layer_norm.weight", (model,), "gain")
            yield Stored(f"{layer}.{block}.layer_norm.bias", (model,), "bias")


def architecture_of(settings: object, n_token: int) -> Architecture:
    return Architecture(**Architecture.arguments(settings, n_token))


def state_shapes(settings: object, n_token: int) -> dict[str, tuple[int, ...]]:
    return architecture_of(settings, n_token).shapes()
