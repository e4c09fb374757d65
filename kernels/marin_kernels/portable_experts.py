"""Dropless SwiGLU experts whose cost follows the active FLOPs, not the number of experts.

The (token, expert) pairs are sorted by expert and cut into blocks that each belong to one expert. A loop runs over
the blocks that exist, so an expert with no tokens costs nothing and only one expert's weights are in hand at a time.

The sorted rows are not padded. An expert's last block runs on into the next expert's rows and gives them zero
weight; what it saves for those rows is overwritten, because blocks run in order. That order also fixes every sum.
Each block adds its results straight into the output, which on CPU is faster than gathering from a
[tokens·active, width] buffer afterwards, and saves that buffer.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from marin_kernels.blocks import Blocks, block_size, cut_into_blocks, sort_pairs

ACTIVATIONS = "expert_activations"  # A name for `jax.checkpoint` policies.


def portable_experts(
    x: Array, chosen: Array, weights: Array, gate: Array, up: Array, down: Array, block: int | None
) -> Array:
    return _experts(block or block_size(chosen.size, len(gate)), x, chosen, weights, gate, up, down)


class _Layout(NamedTuple):
    pair: Array  # [rows + block] sorted row -> index into the flattened [tokens, active]
    blocks: Blocks


def _layout(chosen: Array, experts: int, block: int) -> _Layout:
    pair, sizes = sort_pairs(chosen, experts)
    return _Layout(jnp.pad(pair, (0, block)), cut_into_blocks(sizes, chosen.size, block))


def _matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b.astype(a.dtype), preferred_element_type=jnp.float32)


def _block_rows(layout: _Layout, weights: Array, i: Array, block: int) -> tuple[Array, Array, Array]:
    """Block i's pairs, their tokens, and their weights as a column."""
    pair = lax.dynamic_slice_in_dim(layout.pair, layout.blocks.start[i], block)
    weight = jnp.where(jnp.arange(block) < layout.blocks.left[i], _take(weights.reshape(-1), pair), 0)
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
        expert, start = layout.blocks.group[i], layout.blocks.start[i]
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
    out, gated, lifted = lax.fori_loop(
        0, layout.blocks.total, run_block, (jnp.zeros(x.shape, jnp.float32), saved, saved)
    )
    layout, gated, lifted = jax.tree.map(partial(checkpoint_name, name=ACTIVATIONS), (layout, gated, lifted))
    return out.astype(x.dtype), (layout, x, weights, gate, up, down, gated, lifted)


def _backward(block: int, saved: tuple, d_out: Array) -> tuple:
    layout, x, weights, gate, up, down, all_gated, all_lifted = saved

    def run_block(i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        d_x, d_weights, d_gate, d_up, d_down = carry
        expert, start = layout.blocks.group[i], layout.blocks.start[i]
        pair, token, weight = _block_rows(layout, weights, i, block)
        inputs, d_outputs = _take(x, token), _take(d_out, token)
        gated = lax.dynamic_slice_in_dim(all_gated, start, block).astype(jnp.float32)
        lifted = lax.dynamic_slice_in_dim(all_lifted, start, block).astype(jnp.float32)

        hidden, pull_back = jax.vjp(lambda g, u: jax.nn.silu(g) * u, gated, lifted)
        d_weighted = _matmul(d_outputs, down[expert].T)
        d_weight = jnp.where(jnp.arange(block) < layout.blocks.left[i], jnp.sum(d_weighted * hidden, axis=1), 0)
        d_gated, d_lifted = (d.astype(x.dtype) for d in pull_back(d_weighted * weight))
        return (
            _add_rows(d_x, _matmul(d_gated, gate[expert].T) + _matmul(d_lifted, up[expert].T), token),
            _add_rows(d_weights, d_weight, pair),
            _add_expert(d_gate, _matmul(inputs.T, d_gated), expert),
            _add_expert(d_up, _matmul(inputs.T, d_lifted), expert),
            _add_expert(d_down, _matmul((hidden * weight).astype(x.dtype).T, d_outputs), expert),
        )

    primals = (x, weights.reshape(-1), gate, up, down)
    totals = lax.fori_loop(0, layout.blocks.total, run_block, tuple(jnp.zeros(p.shape, jnp.float32) for p in primals))
    d_x, d_weights, *d_experts = (total.astype(p.dtype) for total, p in zip(totals, primals, strict=True))
    return d_x, None, d_weights.reshape(weights.shape), *d_experts


_experts.defvjp(_forward, _backward)
