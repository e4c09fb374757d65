"""Dropless SwiGLU experts whose cost follows the active FLOPs, not the number of experts.

The (token, expert) pairs are sorted by expert and cut into blocks that each belong to one expert. A loop runs over
the blocks that exist, so an expert with no tokens costs nothing and only one expert's weights are in hand at a time.

The sorted rows are not padded. An expert's last block runs on into the next expert's rows and gives them zero
weight; what it saves for those rows is overwritten, because blocks run in order. That order also fixes every sum.
Each block adds its results straight into the output, which on CPU is faster than gathering from a
[tokens·active, width] buffer afterwards, and saves that buffer.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


def expert_mlp_reference(x: Array, chosen: Array, weights: Array, gate: Array, up: Array, down: Array) -> Array:
    """Runs every expert on every token and keeps the chosen results."""
    hidden = jax.nn.silu(jnp.einsum("td,edi->tei", x, gate)) * jnp.einsum("td,edi->tei", x, up)
    outputs = jnp.einsum("tei,eid->ted", hidden, down)
    return jnp.einsum("tk,tkd->td", weights, jnp.take_along_axis(outputs, chosen[:, :, None], axis=1))


def expert_mlp(
    x: Array, chosen: Array, weights: Array, gate: Array, up: Array, down: Array, *, block: int | None = None
) -> Array:
    """For each token, the sum over its chosen experts e of weight · (silu(x·gate[e]) ⊙ x·up[e])·down[e].

    Args:
        x: [tokens, width]. Its dtype is the compute dtype; products accumulate in float32.
        chosen: [tokens, active] expert ids, each in [0, experts).
        weights: [tokens, active].
        gate, up: [experts, width, expert_width].
        down: [experts, expert_width, width].
        block: rows per matmul. The default suits roughly even routing; any routing gives the right result.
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
    return _experts(block or _block_size(chosen.size, len(gate)), x, chosen, weights, gate, up, down)


def _block_size(rows: int, experts: int) -> int:
    """Large blocks multiply faster but waste more rows at the end of each expert."""
    mean = rows / experts
    blocks = math.ceil(mean / min(max(128, mean / 8), 512))
    # Two standard deviations of headroom, so that a typical expert does not spill into one more block.
    return 8 * math.ceil((mean + 2 * math.sqrt(mean)) / blocks / 8)


class _Layout(NamedTuple):
    pair: Array  # [rows + block] sorted row -> index into the flattened [tokens, active]
    blocks: Array  # [] how many of the entries below are real
    expert: Array  # [most blocks]
    start: Array  # [most blocks] first sorted row
    size: Array  # [most blocks] rows left to this expert, from `start` on


def _layout(chosen: Array, experts: int, block: int) -> _Layout:
    rows = chosen.size
    index = jnp.arange(rows, dtype=jnp.int32)
    sorted_experts, pair = lax.sort((chosen.reshape(-1).astype(jnp.int32), index), num_keys=1, is_stable=True)
    edges = jnp.searchsorted(sorted_experts, jnp.arange(experts + 1, dtype=jnp.int32))
    counts = (jnp.diff(edges) + block - 1) // block
    ends = jnp.cumsum(counts)
    ids = jnp.arange(rows // block + min(experts, rows), dtype=jnp.int32)
    expert = jnp.minimum(jnp.sum(ids[:, None] >= ends[None, :], axis=1), experts - 1)
    start = edges[expert] + (ids - (ends - counts)[expert]) * block
    size = edges[expert + 1] - start
    return _Layout(jnp.pad(pair, (0, block)), ends[-1], expert, start, size)


def _matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b.astype(a.dtype), preferred_element_type=jnp.float32)


def _block_rows(layout: _Layout, weights: Array, i: Array, block: int) -> tuple[Array, Array, Array]:
    """Block i's pairs, their tokens, and their weights as a column."""
    pair = lax.dynamic_slice_in_dim(layout.pair, layout.start[i], block)
    weight = jnp.where(jnp.arange(block) < layout.size[i], _take(weights.reshape(-1), pair), 0)
    return pair, pair // weights.shape[1], weight[:, None].astype(jnp.float32)


def _take(rows: Array, index: Array) -> Array:
    return rows.at[index].get(mode="promise_in_bounds")


def _add_rows(total: Array, rows: Array, index: Array) -> Array:
    return total.at[index].add(rows, mode="promise_in_bounds")


def _add_expert(total: Array, term: Array, expert: Array) -> Array:
    return lax.dynamic_update_index_in_dim(total, total[expert] + term, expert, axis=0)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _experts(block: int, x: Array, chosen: Array, weights: Array, gate: Array, up: Array, down: Array) -> Array:
    return _forward(block, x, chosen, weights, gate, up, down)[0]


def _forward(
    block: int, x: Array, chosen: Array, weights: Array, gate: Array, up: Array, down: Array
) -> tuple[Array, tuple]:
    layout = _layout(chosen, len(gate), block)

    def run_block(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, all_gated, all_lifted = carry
        expert, start = layout.expert[i], layout.start[i]
        _, token, weight = _block_rows(layout, weights, i, block)
        inputs = _take(x, token)
        gated, lifted = _matmul(inputs, gate[expert]), _matmul(inputs, up[expert])
        hidden = (jax.nn.silu(gated) * lifted * weight).astype(x.dtype)
        return (
            _add_rows(out, _matmul(hidden, down[expert]), token),
            lax.dynamic_update_slice_in_dim(all_gated, gated.astype(x.dtype), start, axis=0),
            lax.dynamic_update_slice_in_dim(all_lifted, lifted.astype(x.dtype), start, axis=0),
        )

    saved = jnp.zeros((len(layout.pair), gate.shape[2]), x.dtype)
    out, gated, lifted = lax.fori_loop(0, layout.blocks, run_block, (jnp.zeros(x.shape, jnp.float32), saved, saved))
    return out.astype(x.dtype), (layout, x, weights, gate, up, down, gated, lifted)


def _backward(block: int, saved: tuple, d_out: Array) -> tuple:
    layout, x, weights, gate, up, down, all_gated, all_lifted = saved

    def run_block(i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        d_x, d_weights, d_gate, d_up, d_down = carry
        expert, start = layout.expert[i], layout.start[i]
        pair, token, weight = _block_rows(layout, weights, i, block)
        inputs, d_outputs = _take(x, token), _take(d_out, token)
        gated = lax.dynamic_slice_in_dim(all_gated, start, block).astype(jnp.float32)
        lifted = lax.dynamic_slice_in_dim(all_lifted, start, block).astype(jnp.float32)

        hidden, pull_back = jax.vjp(lambda g, u: jax.nn.silu(g) * u, gated, lifted)
        d_weighted = _matmul(d_outputs, down[expert].T)
        d_weight = jnp.where(jnp.arange(block) < layout.size[i], jnp.sum(d_weighted * hidden, axis=1), 0)
        d_gated, d_lifted = (d.astype(x.dtype) for d in pull_back(d_weighted * weight))
        return (
            _add_rows(d_x, _matmul(d_gated, gate[expert].T) + _matmul(d_lifted, up[expert].T), token),
            _add_rows(d_weights, d_weight, pair),
            _add_expert(d_gate, _matmul(inputs.T, d_gated), expert),
            _add_expert(d_up, _matmul(inputs.T, d_lifted), expert),
            _add_expert(d_down, _matmul((hidden * weight).astype(x.dtype).T, d_outputs), expert),
        )

    primals = (x, weights.reshape(-1), gate, up, down)
    totals = lax.fori_loop(0, layout.blocks, run_block, tuple(jnp.zeros(p.shape, jnp.float32) for p in primals))
    d_x, d_weights, *d_experts = (total.astype(p.dtype) for total, p in zip(totals, primals, strict=True))
    return d_x, None, d_weights.reshape(weights.shape), *d_experts


_experts.defvjp(_forward, _backward)
