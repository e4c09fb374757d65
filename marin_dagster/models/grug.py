"""The GrugMoE model. Its layers are stacked along a `layer` axis and scanned."""

import math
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
_SMALL_WEIGHT = 2**21  # Entries.
_UNROLLED_LAYERS = 4  # Up to here, unrolling adds little to compilation and takes about 15% off a step on CPU.


def _blank(**sizes: int) -> NamedArray:
    return NamedArray(jax.ShapeDtypeStruct(tuple(sizes.values()), jnp.float32), tuple(sizes))


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path[:-1], simple=True, separator=".")  # The last step enters the NamedArray.


def _field(name: str) -> str:
    return name.rpartition(".")[2]


def _truncated_normals(key: Array, shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
    """Unit normals cut at ±3. Keys follow names, so variants run with one seed agree on the weights they share."""

    def draw(salt: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.truncated_normal(jax.random.fold_in(key, salt), -3, 3, shape, jnp.float32)

    salts = {name: zlib.crc32(name.encode()) for name in shapes}
    # Each generator takes half a second to compile, so small weights share one. Large ones are drawn in their own
    # shape, which lets the compiler shard them.
    small = {name: math.prod(shape) for name, shape in shapes.items() if math.prod(shape) <= _SMALL_WEIGHT}
    drawn = {name: draw(jnp.uint32(salts[name]), shape) for name, shape in shapes.items() if name not in small}
    if small:
        stacked = jnp.asarray([salts[name] for name in small], jnp.uint32)
        rows = jax.lax.map(partial(draw, shape=(max(small.values()),)), stacked)
        drawn |= {name: rows[i, :size].reshape(shapes[name]) for i, (name, size) in enumerate(small.items())}
    return drawn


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
        blank = cls.blank(config)
        shapes = {name: array.shape for name, array in blank.weights().items()}
        constants = {name: _CONSTANT_INIT[_field(name)] for name in shapes if _field(name) in _CONSTANT_INIT}
        normals = _truncated_normals(key, {name: shapes[name] for name in shapes if name not in constants})
        std = config.init_std or 0.5 / config.width**0.5
        return blank.map_weights(
            lambda name, _: (
                std * normals[name] if name in normals else jnp.full(shapes[name], constants[name], "float32")
            )
        )

    def weights(self) -> dict[str, Any]:
        """The raw arrays, under names such as "layers.attention.query"."""
        return {_name(path): array for path, array in jax.tree.leaves_with_path(self)}

    def map_weights(self, fn: Callable[[str, Any], Any]) -> Self:
        """Replaces each raw array by `fn(name, array)`."""
        return jax.tree.map_with_path(lambda path, array: fn(_name(path), array), self)

    def hidden(self, tokens: Array, segment_ids: Array, *, dtype: DTypeLike, training: bool) -> tuple[Array, Aux]:
        config = self.config
        # An id outside the vocabulary gives NaN, not some other token's embedding.
        embedded = self.embedding.array.at[tokens].get(mode="fill", wrap_negative_indices=False)
        x = self.embedding_norm(hax.named(embedded.astype(dtype), ("batch", "position", "embed")), config)

        def run_layer(x: NamedArray, layer: Layer, is_long: NamedArray) -> tuple[NamedArray, Balance | None]:
            return layer(hax.auto_sharded(x), segment_ids, is_long.array, config, training)

        is_long = hax.named(jnp.asarray([config.is_long(i) for i in range(config.layers)]), ("layer",))
        unroll = config.layers if config.layers <= _UNROLLED_LAYERS else 1
        x, balance = hax.scan(run_layer, "layer", unroll=unroll)(x, self.layers, is_long)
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
        return self.map_weights(lambda name, _: _GROUPS.get(_field(name), "matrix"))
