"""Experts in plain JAX: the (token, expert) pairs are sorted by expert and cut into blocks of one expert each.

Loops run over the blocks that exist. An expert's rows go first into large blocks, which multiply fastest, and what is
left into small ones, which waste the least padding. Blocks too small to keep a device busy are multiplied several at
a time. Where experts have few rows each, fetching their weights would cost as much as the products, so every expert's
first block goes into one batched product with the weights as they lie, and the loop takes only the overflow.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from marin_kernels.blocks import block_size, cut_into_blocks, round_up, sort_pairs

ACTIVATIONS = "expert_activations"  # A name for `jax.checkpoint` policies.
_LARGE, _SMALL = 512, 128  # Rows.
_FEW = 16  # With fewer rows to an expert, as in decoding, it matters more that idle experts are never read.
_BUSY = {False: 2**24, True: 2**35}  # Multiplications that are worth one call, by `large_blocks`.


class _Pass(NamedTuple):
    block: int  # Rows.
    lanes: int | None  # Blocks at a time. None is one round, with a lane for each expert.


class _Work(NamedTuple):
    """One pass's blocks. All but `rounds` are [most rounds, lanes]."""

    rounds: Array
    expert: Array | None
    start: Array
    left: Array


def portable_experts(
    x: Array, chosen: Array, weights: Array, matrices: tuple[Array, ...], block: int | None, rows: float, large: bool
) -> Array:
    """`rows` is how many of the pairs are expected to have an expert."""
    experts, width, expert_width = matrices[0].shape
    mean = rows / experts

    def looped(size: int, blocks: float) -> _Pass:
        """With few enough lanes that a last round with idle ones is a small part of the whole."""
        return _Pass(size, max(1, min(math.ceil(_BUSY[large] / (size * width * expert_width)), int(blocks) // 8)))

    if block or mean < _FEW:
        size = block or block_size(rows, experts)
        passes = [looped(size, rows / size)]
    elif mean < _LARGE:
        first = round_up(int(mean + math.sqrt(mean)), 8)  # One standard deviation of even routing.
        passes = [_Pass(first, None), looped(round_up(int(mean / 2), 8), experts / 4)]
    else:
        passes = [looped(_LARGE, rows / _LARGE), looped(_SMALL, 2 * experts)]
    return _experts(tuple(passes), x, chosen, weights, *matrices)


def _divide(passes: tuple[_Pass, ...], sizes: Array, rows: int) -> list[_Work]:
    first_rows, work = jnp.cumsum(sizes) - sizes, []
    for one in passes:
        if one.lanes is None:
            taken = jnp.minimum(sizes, one.block)
            work.append(_Work(jnp.int32(1), None, first_rows[None], taken[None]))
        elif one is passes[-1]:
            work.append(
                _in_rounds(taken := sizes, first_rows, one.block, one.lanes, rows // one.block + min(rows, len(sizes)))
            )
        else:
            taken = sizes // one.block * one.block
            work.append(_in_rounds(taken, first_rows, one.block, one.lanes, rows // one.block))
            rows = min(rows, len(sizes) * (one.block - 1))
        first_rows, sizes = first_rows + taken, sizes - taken
    return work


def _in_rounds(sizes: Array, first_rows: Array, block: int, lanes: int, most: int) -> _Work:
    """An idle lane repeats the last real block's expert, and has no rows."""
    blocks = cut_into_blocks(sizes, most * block, block)
    start = blocks.start + (first_rows - jnp.cumsum(sizes) + sizes)[blocks.group]
    index = jnp.arange(round_up(most, lanes)).reshape(-1, lanes)
    real = jnp.minimum(index, jnp.maximum(blocks.total - 1, 0))
    left = jnp.where(index < blocks.total, blocks.left[real], 0)
    return _Work(-(-blocks.total // lanes), blocks.group[real], start[real], left)


def _each_round(work: _Work, run: Callable[[Any, Any], Any], carry: Any) -> Any:
    return run(0, carry) if work.expert is None else lax.fori_loop(0, work.rounds, run, carry)


def _matmul(a: Array, b: Array, a_axis: int = 2, b_axis: int = 1) -> Array:
    """Lane by lane."""
    if len(a) == 1:
        axes: Any = (((a_axis - 1,), (b_axis - 1,)), ((), ()))
        return lax.dot_general(a[0], b[0].astype(a.dtype), axes, preferred_element_type=jnp.float32)[None]
    axes = (((a_axis,), (b_axis,)), ((0,), (0,)))
    return lax.dot_general(a, b.astype(a.dtype), axes, preferred_element_type=jnp.float32)


def _round(order: Array, work: _Work, i: Array, block: int) -> tuple[Array, Array, Array | None]:
    """Its pairs and which of them are real, both [lanes, block], and its experts."""
    real = jnp.arange(block)[None, :] < work.left[i][:, None]
    place = jnp.minimum(work.start[i][:, None] + jnp.where(real, jnp.arange(block)[None, :], 0), len(order) - 1)
    return _take(order, place), real, None if work.expert is None else work.expert[i]


def _take(rows: Array, index: Array | None) -> Array:
    if index is None:
        return rows
    if index.shape == (1,):
        return lax.dynamic_slice_in_dim(rows, index[0], 1)
    return rows.at[index].get(mode="promise_in_bounds")


def _add(total: Array, rows: Array, index: Array | None) -> Array:
    if index is None:
        return rows  # That pass comes first.
    if index.shape == (1,):
        return lax.dynamic_update_slice_in_dim(total, _take(total, index) + rows, index[0], axis=0)
    return total.at[index].add(rows, mode="promise_in_bounds")


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _experts(passes: tuple[_Pass, ...], x: Array, chosen: Array, weights: Array, *matrices: Array) -> Array:
    return _forward(passes, x, chosen, weights, *matrices)[0]


def _forward(
    passes: tuple[_Pass, ...], x: Array, chosen: Array, weights: Array, *matrices: Array
) -> tuple[Array, tuple]:
    gate, up, down = matrices
    order, sizes = sort_pairs(chosen, len(gate))

    def run_round(block: int, work: _Work, i: Array, carry: tuple) -> tuple:
        out, buffers = carry
        pair, real, expert = _round(order, work, i, block)
        token, weight = pair // weights.shape[1], jnp.where(real, _take(weights.reshape(-1), pair), 0)[..., None]
        inputs = _take(x, token)
        gated, lifted = _matmul(inputs, _take(gate, expert)), _matmul(inputs, _take(up, expert))
        hidden = (jax.nn.silu(gated) * lifted * weight).astype(x.dtype)
        pairs = zip(buffers, (gated, lifted), strict=False)
        buffers = [lax.dynamic_update_index_in_dim(buffer, value.astype(x.dtype), i, axis=0) for buffer, value in pairs]
        return _add(out, _matmul(hidden, _take(down, expert)), token), buffers

    out, kept = jnp.zeros(x.shape, jnp.float32), []
    for one, work in zip(passes, _divide(passes, sizes, chosen.size), strict=True):
        # Overflow is rare, and its buffers would have to be large enough for all the rows. It is computed again.
        is_overflow = passes[0].lanes is None and one.lanes is not None
        buffers = [] if is_overflow else [jnp.zeros((*work.start.shape, one.block, gate.shape[2]), x.dtype)] * 2
        out, buffers = _each_round(work, partial(run_round, one.block, work), (out, buffers))
        kept.append((work, buffers))
    named = jax.tree.map(partial(checkpoint_name, name=ACTIVATIONS), (order, kept))
    return out.astype(x.dtype), (*named, x, weights, gate, up, down)


def _backward(passes: tuple[_Pass, ...], saved: tuple, d_out: Array) -> tuple:
    order, kept, x, weights, gate, up, down = saved

    def run_round(block: int, kept: tuple, i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        (work, buffers), (d_x, d_weights, d_gate, d_up, d_down) = kept, carry
        pair, real, expert = _round(order, work, i, block)
        token, weight = pair // weights.shape[1], jnp.where(real, _take(weights.reshape(-1), pair), 0)[..., None]
        inputs, d_outputs = _take(x, token), _take(d_out, token)
        saved = [buffer[i].astype(jnp.float32) for buffer in buffers]
        gated, lifted = saved or (_matmul(inputs, _take(matrix, expert)) for matrix in (gate, up))

        hidden, pull_back = jax.vjp(lambda g, u: jax.nn.silu(g) * u, gated, lifted)
        d_weighted = _matmul(d_outputs, _take(down, expert), 2, 2)
        d_gated, d_lifted = (d.astype(x.dtype) for d in pull_back(d_weighted * weight))
        d_inputs = _matmul(d_gated, _take(gate, expert), 2, 2) + _matmul(d_lifted, _take(up, expert), 2, 2)
        return (
            _add(d_x, d_inputs, token),
            _add(d_weights, jnp.where(real, jnp.sum(d_weighted * hidden, axis=-1), 0), pair),
            _add(d_gate, _matmul(inputs, d_gated, 1, 1), expert),
            _add(d_up, _matmul(inputs, d_lifted, 1, 1), expert),
            _add(d_down, _matmul((hidden * weight).astype(x.dtype), d_outputs, 1, 1), expert),
        )

    primals = (x, weights.reshape(-1), gate, up, down)
    totals = tuple(jnp.zeros(primal.shape, jnp.float32) for primal in primals)
    for one, own in zip(passes, kept, strict=True):
        totals = _each_round(own[0], partial(run_round, one.block, own), totals)
    d_x, d_weights, *d_experts = (total.astype(primal.dtype) for total, primal in zip(totals, primals, strict=True))
    return d_x, None, d_weights.reshape(weights.shape), *d_experts


_experts.defvjp(_forward, _backward)
