"""The parts of a GrugMoE layer. Activations have the axes (batch, position, embed).

Every matrix is stored [..., in, out] with its heads merged into one axis, which is the matrix that Muon sees.
A constructor takes `blank`, which makes a placeholder from axis sizes; `GrugMoeModel.init` and the loader fill them.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from haliax import NamedArray
from jax import Array

from marin_dagster.models.grug_config import NORM_RANK, GrugMoe
from marin_dagster.models.routing import balancing_bias, expert_load, route
from marin_kernels import attention, expert_mlp

Blank = Callable[..., NamedArray]


@jax.custom_vjp
def _matmul(rows: Array, weight: Array) -> Array:
    return rows @ weight.astype(rows.dtype)


def _matmul_backward(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    """Autodiff would compute (d_outᵀ·rows)ᵀ, whose transposed copies cost a tenth of a step or more on CPU."""
    rows, weight = saved
    d_weight = jax.lax.dot_general(rows, d_out, (((0,), (0,)), ((), ())), preferred_element_type=weight.dtype)
    return d_out @ weight.astype(rows.dtype).T, d_weight


_matmul.defvjp(lambda rows, weight: (_matmul(rows, weight), (rows, weight)), _matmul_backward)


def _project(x: NamedArray, weight: NamedArray) -> NamedArray:
    """Contracts the last axis of `x` with the first of `weight`."""
    *leading, size = x.array.shape
    out = _matmul(x.array.reshape(-1, size), weight.array).reshape(*leading, -1)
    return hax.auto_sharded(hax.named(out, (*x.axis_names[:-1], weight.axis_names[1])))


def _rms(x: Array, eps: float) -> Array:
    """Over the last axis, in float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


class GatedNorm(eqx.Module):
    gain: NamedArray
    down: NamedArray
    up: NamedArray

    def __init__(self, config: GrugMoe, blank: Blank) -> None:
        self.gain = blank(embed=config.width)
        self.down = blank(embed=config.width, norm_rank=NORM_RANK)
        self.up = blank(norm_rank=NORM_RANK, embed=config.width)

    def __call__(self, x: NamedArray, config: GrugMoe) -> NamedArray:
        normed = (hax.named(_rms(x.array, config.norm_eps), x.axis_names) * self.gain).astype(x.dtype)
        return normed * hax.nn.sigmoid(_project(hax.nn.silu(_project(normed, self.down)), self.up))


class Attention(eqx.Module):
    query: NamedArray
    key: NamedArray
    value: NamedArray
    output: NamedArray
    head_gate: NamedArray

    def __init__(self, config: GrugMoe, blank: Blank) -> None:
        self.query = blank(embed=config.width, head_features=config.heads * config.head_dim)
        self.key = blank(embed=config.width, kv_features=config.kv_heads * config.head_dim)
        self.value = blank(embed=config.width, kv_features=config.kv_heads * config.head_dim)
        self.output = blank(head_features=config.heads * config.head_dim, embed=config.width)
        self.head_gate = blank(embed=config.width, heads=config.heads)

    def __call__(self, x: NamedArray, segment_ids: Array, is_long: Array, config: GrugMoe) -> NamedArray:
        """`is_long` is traced, so that one compiled layer serves both kinds."""
        batch, length = segment_ids.shape
        q, k, v = (
            _project(x, weight).array.reshape(batch, length, -1, config.head_dim)
            for weight in (self.query, self.key, self.value)
        )
        if config.pko:
            k = jnp.where(is_long, _offset_keys(k, segment_ids), k)
        # At position 0 the rotation is the identity, which is how long layers go without RoPE.
        positions = jnp.arange(length) if config.long_rope else jnp.where(is_long, 0, jnp.arange(length))
        q, k = (_half_rope(_rms(heads, 1e-6), positions, config.rope_base).astype(x.dtype) for heads in (q, k))
        window = jnp.where(is_long, length, min(config.window, length))
        y = attention(q, k, v, segment_ids, window=window, scale=config.qk_mult * config.head_dim**-0.5)
        gates = 2 * jax.nn.sigmoid(_project(x, self.head_gate).array)
        y = (_exclude_own_value(y, v) * gates[..., None]).astype(x.dtype)
        return _project(hax.named(y.reshape(batch, length, -1), ("batch", "position", "head_features")), self.output)


def _offset_keys(k: Array, segment_ids: Array) -> Array:
    """PKO: the second half of each key comes from the previous token, and is zero at a document's start."""
    own, passed_on = jnp.split(k, 2, axis=-1)
    continues = (segment_ids[:, 1:] == segment_ids[:, :-1])[:, :, None, None]
    received = jnp.pad(jnp.where(continues, passed_on[:, :-1], 0), ((0, 0), (1, 0), (0, 0), (0, 0)))
    return jnp.concatenate([own, received], axis=-1)


def _half_rope(x: Array, positions: Array, base: float) -> Array:
    """Rotates the first quarter of each head against the second, and leaves the other half alone."""
    quarter = x.shape[-1] // 4
    frequencies = jnp.asarray([base ** (-j / quarter) for j in range(quarter)], jnp.float32)
    angles = (positions[:, None].astype(jnp.float32) * frequencies[None, :])[None, :, None, :]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second, rest = jnp.split(x, [quarter, 2 * quarter], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def _exclude_own_value(y: Array, v: Array) -> Array:
    """XSA: removes from each head's output its component along the token's own value."""
    grouped = y.reshape(*v.shape[:3], -1, v.shape[3]).astype(jnp.float32)
    own = v[:, :, :, None, :].astype(jnp.float32)
    along = jnp.sum(grouped * own, axis=-1, keepdims=True) / (jnp.sum(own * own, axis=-1, keepdims=True) + 1e-6)
    return (grouped - along * own).reshape(y.shape)


class SharedExpert(eqx.Module):
    gate: NamedArray
    up: NamedArray
    down: NamedArray

    def __init__(self, config: GrugMoe, blank: Blank) -> None:
        self.gate = blank(embed=config.width, mlp=config.shared_width)
        self.up = blank(embed=config.width, mlp=config.shared_width)
        self.down = blank(mlp=config.shared_width, embed=config.width)

    def __call__(self, x: NamedArray) -> NamedArray:
        return _project(hax.nn.silu(_project(x, self.gate)) * _project(x, self.up), self.down)


class Balance(NamedTuple):
    load: NamedArray  # Tokens per expert in this step, as a multiple of an even share.
    next_bias: NamedArray


class RoutedExperts(eqx.Module):
    router: NamedArray
    router_bias: NamedArray
    gate: NamedArray
    up: NamedArray
    down: NamedArray

    def __init__(self, config: GrugMoe, blank: Blank) -> None:
        # The router's axis has a name of its own: it stays whole when the experts are spread over devices.
        self.router = blank(embed=config.width, route=config.experts)
        self.router_bias = blank(route=config.experts)
        self.gate = blank(expert=config.experts, embed=config.width, expert_mlp=config.expert_width)
        self.up = blank(expert=config.experts, embed=config.width, expert_mlp=config.expert_width)
        self.down = blank(expert=config.experts, expert_mlp=config.expert_width, embed=config.width)

    def __call__(self, x: NamedArray, config: GrugMoe, training: bool) -> tuple[NamedArray, Balance | None]:
        tokens = x.array.reshape(-1, config.width)
        scores = jnp.matmul(tokens.astype(jnp.float32), self.router.array, precision="highest")
        routing = route(scores, self.router_bias.array, config.active_experts)
        y = expert_mlp(tokens, routing.chosen, routing.weights, self.gate.array, self.up.array, self.down.array)
        balance = None
        if training:
            load = expert_load(routing.chosen, config.experts)
            next_bias = balancing_bias(scores, routing, config.balance_tokens)
            balance = Balance(hax.named(load, ("route",)), hax.named(next_bias, ("route",)))
        return hax.named(y.reshape(x.array.shape), x.axis_names), balance


class Layer(eqx.Module):
    attention_norm: GatedNorm
    attention: Attention
    mlp_norm: GatedNorm
    experts: RoutedExperts
    shared: SharedExpert | None

    def __init__(self, config: GrugMoe, blank: Blank) -> None:
        self.attention_norm = GatedNorm(config, blank)
        self.attention = Attention(config, blank)
        self.mlp_norm = GatedNorm(config, blank)
        self.experts = RoutedExperts(config, blank)
        self.shared = SharedExpert(config, blank) if config.shared_width else None

    def __call__(
        self, x: NamedArray, segment_ids: Array, is_long: Array, config: GrugMoe, training: bool
    ) -> tuple[NamedArray, Balance | None]:
        x = x + self.attention(self.attention_norm(x, config), segment_ids, is_long, config)
        normed = self.mlp_norm(x, config)
        y, balance = self.experts(normed, config, training)
        return x + (y if self.shared is None else y + self.shared(normed)), balance
