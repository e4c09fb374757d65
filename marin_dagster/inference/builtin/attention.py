"""Attention over blocks of keys, with a running softmax. Their number is a value, so it costs no compilation."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

_HIDDEN = -1e30  # Finite, so that a query that has seen no key yet gives no NaN.

Fetch = Callable[[Array], tuple[Array, Array, Array]]
"""A block's keys and values [rows, kv_heads, keys, channel], and which each query sees [rows, queries, keys]."""


def attend_blocks(q: Array, kv_heads: int, scale: float, blocks: Array, fetch: Fetch) -> Array:
    """`q` and the result are [rows, queries, heads, channel].

    A block that a query cannot see leaves its sums exactly as they were, so other rows never change its result.
    """
    rows, queries, heads, channels = q.shape
    group = heads // kv_heads
    grouped = q.reshape(rows, queries, kv_heads, group, channels).swapaxes(1, 2).reshape(rows, kv_heads, -1, channels)

    def add_block(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (peak, total, mixed), (keys, values, visible) = sums, fetch(index)
        visible = jnp.repeat(visible, group, axis=1)[:, None]
        scores = jnp.einsum("rhqc,rhkc->rhqk", grouped, keys, preferred_element_type=jnp.float32)
        scores = jnp.where(visible, scale * scores, _HIDDEN)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, kept = jnp.where(visible, jnp.exp(scores - new_peak), 0), jnp.exp(peak - new_peak)
        added = jnp.einsum("rhqk,rhkc->rhqc", weights.astype(q.dtype), values, preferred_element_type=jnp.float32)
        return new_peak, total * kept + weights.sum(axis=-1, keepdims=True), mixed * kept + added

    column = (*grouped.shape[:3], 1)
    start = (
        jnp.full(column, _HIDDEN, jnp.float32),
        jnp.zeros(column, jnp.float32),
        jnp.zeros(grouped.shape, jnp.float32),
    )
    _, total, mixed = lax.fori_loop(jnp.int32(0), blocks, add_block, start)
    mixed = (mixed / jnp.where(total == 0, 1, total)).astype(q.dtype)
    return mixed.reshape(rows, kv_heads, queries, group, channels).swapaxes(1, 2).reshape(q.shape)
