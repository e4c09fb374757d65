"""Routed SwiGLU experts on one device, at a cost that follows the active FLOPs and not the number of experts."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from marin_kernels.backends import PORTABLE, Backends
from marin_kernels.blocks import rank_in_group, round_up
from marin_kernels.fp8 import fp8_grouped_matmul
from marin_kernels.grouped import grouped_matmul
from marin_kernels.portable_experts import ACTIVATIONS, portable_experts


def expert_mlp_reference(x: Array, chosen: Array, weights: Array, gate: Array, up: Array, down: Array) -> Array:
    """Runs every expert on every token and keeps the chosen results."""
    hidden = jax.nn.silu(jnp.einsum("td,edi->tei", x, gate)) * jnp.einsum("td,edi->tei", x, up)
    shares = jnp.einsum("tk,tke->te", weights, jax.nn.one_hot(chosen, len(gate), dtype=weights.dtype))
    return jnp.einsum("te,ted->td", shares, jnp.einsum("tei,eid->ted", hidden, down))


def expert_mlp(
    x: Array,
    chosen: Array,
    weights: Array,
    gate: Array,
    up: Array,
    down: Array,
    amax: Array | None = None,
    *,
    block: int | None = None,
    fill: float = 1.0,
    backends: Backends = PORTABLE,
) -> Array:
    """For each token, the sum over its chosen experts e of weight · (silu(x·gate[e]) ⊙ x·up[e])·down[e].

    Args:
        x: [tokens, width]. Its dtype is the compute dtype; products accumulate in float32.
        chosen: [tokens, active] expert ids. The id `experts`, one past the last, is no expert and costs nothing.
        weights: [tokens, active].
        gate, up: [experts, width, expert_width].
        down: [experts, expert_width, width].
        amax: [3, 3] to multiply in FP8: a row each for gate, up and down, as in `fp8_matmul`.
        block: rows per matmul in the portable kernel. Any routing gives the right result with any block.
        fill: the share of `chosen` that is expected to name an expert. It too affects only speed.
    """
    if x.ndim != 2 or chosen.ndim != 2 or chosen.shape != weights.shape or len(chosen) != len(x):
        raise ValueError(
            "expected x [tokens, width] with chosen and weights [tokens, active], "
            f"got {x.shape}, {chosen.shape} and {weights.shape}"
        )
    if gate.ndim != 3 or gate.shape[1] != x.shape[1] or not gate.shape == up.shape == down.mT.shape:
        raise ValueError(
            f"expected gate and up [experts, {x.shape[1]}, expert_width] with down [experts, expert_width, "
            f"{x.shape[1]}], got {gate.shape}, {up.shape} and {down.shape}"
        )
    if block is not None and block < 1:
        raise ValueError(f"block must be at least 1, got {block}")
    if chosen.size == 0:
        return jnp.zeros_like(x)
    if amax is None and backends.experts == "portable":
        return portable_experts(x, chosen, weights, (gate, up, down), block, fill * chosen.size, backends.large_blocks)
    if amax is None and backends.experts == "reference":
        return expert_mlp_reference(x, chosen, weights, gate, up, down).astype(x.dtype)
    return _in_sorted_rows(backends, x, chosen, weights, (gate, up, down), amax)


class Slots(NamedTuple):
    """A one-to-one placing of (token, expert) pairs in rows. An index past the end means none."""

    of_pair: Array  # [tokens, active]
    pair: Array  # [rows] an index into the flattened [tokens, active]


def fill_slots(of_pair: Array, rows: int) -> Slots:
    pairs = jnp.arange(of_pair.size, dtype=jnp.int32)
    # Those without a row get distinct indices too, which lets the compiler scatter in any order.
    target = jnp.where(of_pair.reshape(-1) < rows, of_pair.reshape(-1), rows + pairs)
    return Slots(
        of_pair, jnp.full(rows, of_pair.size, jnp.int32).at[target].set(pairs, mode="drop", unique_indices=True)
    )


def take_rows(rows: Array, index: Array) -> Array:
    return rows.at[index].get(mode="fill", fill_value=0)


@jax.custom_vjp
def spread(x: Array, slots: Slots) -> Array:
    """Each row gets its token. It is the transpose of `collect`, so both passes gather and neither scatters."""
    return take_rows(x, slots.pair // slots.of_pair.shape[1])


@jax.custom_vjp
def collect(rows: Array, slots: Slots) -> Array:
    """Each token gets the sum of its rows."""
    return take_rows(rows, slots.of_pair).sum(axis=1, dtype=jnp.float32).astype(rows.dtype)


spread.defvjp(lambda x, slots: (spread(x, slots), slots), lambda slots, d: (collect(d, slots), None))
collect.defvjp(lambda rows, slots: (collect(rows, slots), slots), lambda slots, d: (spread(d, slots), None))


def _in_sorted_rows(
    backends: Backends, x: Array, chosen: Array, weights: Array, matrices: tuple[Array, ...], amax: Array | None
) -> Array:
    experts, fused = len(matrices[0]), backends.experts.startswith("fused") and amax is None
    tile = 128 if fused else 1
    rank, counts = rank_in_group(chosen.reshape(-1), experts)
    sizes, rows = -(-counts // tile) * tile, round_up(chosen.size + experts * (tile - 1), 512 if fused else 1)
    starts = jnp.append(jnp.cumsum(sizes) - sizes, rows)
    slots = fill_slots(starts[chosen] + rank.reshape(chosen.shape), rows)

    def multiply(index: int, inputs: Array) -> Array:
        if amax is None:
            return grouped_matmul(inputs, matrices[index], sizes, backends=backends)
        return fp8_grouped_matmul(inputs, matrices[index], sizes, amax[index], backends=backends)

    inputs = spread(x, slots)
    if fused:
        from marin_kernels.fused_swiglu import grouped_swiglu

        hidden = grouped_swiglu(inputs, matrices[0], matrices[1], sizes, backends=backends)
    else:
        gated, lifted = map(partial(checkpoint_name, name=ACTIVATIONS), (multiply(0, inputs), multiply(1, inputs)))
        hidden = jax.nn.silu(gated.astype(jnp.float32)) * lifted
    weight = spread(weights.reshape(-1, 1), Slots(slots.of_pair.reshape(-1, 1), slots.pair))
    return collect(multiply(2, (hidden * weight).astype(x.dtype)), slots)
