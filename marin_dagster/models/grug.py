"""The GrugMoE model: its layers stacked along a `layer` axis and scanned, so that one layer is compiled."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from haliax import NamedArray
from jax import Array
from jax.typing import DTypeLike

from marin_dagster.models.base import Aux, LanguageModel
from marin_dagster.models.grug_config import GrugMoe
from marin_dagster.models.grug_layers import Balance, GatedNorm, Layer

# By field name; every other weight is a "matrix".
_GROUPS = {
    "embedding": "vector",
    "gain": "vector",
    "head_gate": "vector",
    "router": "vector",
    "router_bias": "state",
    "head": "head",
}
_CONSTANT_INIT = {"gain": 1.0, "head_gate": 0.0, "router_bias": 0.0}


def _blank(**sizes: int) -> NamedArray:
    return NamedArray(jax.ShapeDtypeStruct(tuple(sizes.values()), jnp.float32), tuple(sizes))


class GrugMoeModel(LanguageModel):
    config: GrugMoe = eqx.field(static=True)
    embedding: NamedArray
    embedding_norm: GatedNorm
    layers: Layer  # Each weight has a leading `layer` axis.
    final_norm: GatedNorm
    head: NamedArray

    @classmethod
    def blank(cls, config: GrugMoe) -> Self:
        """The model's structure, with shapes in place of arrays."""
        return cls(
            config=config,
            embedding=_blank(vocab=config.vocab_size, embed=config.width),
            embedding_norm=GatedNorm(config, _blank),
            layers=Layer(config, partial(_blank, layer=config.layers)),
            final_norm=GatedNorm(config, _blank),
            head=_blank(embed=config.width, vocab=config.vocab_size),
        )

    @classmethod
    def init(cls, config: GrugMoe, *, key: Array) -> Self:
        std = config.init_std or 0.5 / config.width**0.5

        def draw(name: str, blank: jax.ShapeDtypeStruct) -> Array:
            if (constant := _CONSTANT_INIT.get(name.rpartition(".")[2])) is not None:
                return jnp.full(blank.shape, constant, jnp.float32)
            # Keyed by name, so that variants run with one seed start from the same weights where they share them.
            own_key = jax.random.fold_in(key, zlib.crc32(name.encode()))
            return std * jax.random.truncated_normal(own_key, -3, 3, blank.shape, jnp.float32)

        return cls.blank(config).map_weights(draw)

    def map_weights(self, fn: Callable[[str, Any], Any]) -> Self:
        """Replaces each raw array by `fn(name, array)`, with names such as "layers.attention.query"."""

        def visit(path: tuple, array: Any) -> Any:
            return fn(jax.tree_util.keystr(path[:-1], simple=True, separator="."), array)

        return jax.tree.map_with_path(visit, self)

    def hidden(self, tokens: Array, segment_ids: Array, *, dtype: DTypeLike, training: bool) -> tuple[Array, Aux]:
        config = self.config
        # An id outside the vocabulary gives NaN, not some other token's embedding.
        embedded = self.embedding.array.at[tokens].get(mode="fill", wrap_negative_indices=False)
        x = self.embedding_norm(hax.named(embedded.astype(dtype), ("batch", "position", "embed")), config)

        def run_layer(x: NamedArray, layer: Layer, is_long: NamedArray) -> tuple[NamedArray, Balance | None]:
            return layer(hax.auto_sharded(x), segment_ids, is_long.array, config, training)

        is_long = hax.named(jnp.asarray([config.is_long(i) for i in range(config.layers)]), ("layer",))
        x, balance = hax.scan(run_layer, "layer")(x, self.layers, is_long)
        hidden = self.final_norm(x, config).array
        if balance is None:
            return hidden, Aux({})
        load = balance.load.array
        return hidden, Aux({"max_expert_load": load.max(), "min_expert_load": load.min()}, balance.next_bias)

    def head_matrix(self) -> Array:
        return self.head.array

    def z_loss(self) -> float:
        return self.config.z_loss

    def after_step(self, aux: Aux) -> Self:
        return eqx.tree_at(lambda model: model.layers.experts.router_bias, self, aux.state)

    def parameter_groups(self) -> Self:
        return self.map_weights(lambda name, _: _GROUPS.get(name.rpartition(".")[2], "matrix"))
