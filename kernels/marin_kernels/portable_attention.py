"""Attention in plain JAX, in memory linear in length.

Each block of queries visits key blocks from its own back to the first that its window and its documents reach,
keeping a running softmax. The backward pass recomputes each block's probabilities from the saved log-sum-exp.
A query always sees itself, so no row of the softmax is empty.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

_BLOCK = 128
_SHORT = 512  # Up to this length, keeping the probabilities is cheaper than recomputing them.


def portable_attention(
    q: Array, k: Array, v: Array, segment_ids: Array, reach: Array, scale: float, block: int | None
) -> Array:
    """`reach` is the window. It may be traced, so one compiled layer serves windows of every size."""
    batch, length, heads, head_dim = q.shape
    kv_heads = k.shape[2]
    is_short = length <= (block or _SHORT)
    block = min(length, block or _BLOCK)
    blocks = -(-length // block)

    def split(x: Array) -> Array:
        """To [batch, blocks, kv_heads, group·block, head_dim]: the heads of a group share one matmul."""
        x = jnp.pad(x, ((0, 0), (0, blocks * block - length), (0, 0), (0, 0)))
        x = x.reshape(batch, blocks, block, kv_heads, -1, head_dim).transpose(0, 1, 3, 4, 2, 5)
        return x.reshape(batch, blocks, kv_heads, -1, head_dim)

    # Padding lies in the future of every real query.
    segments = jnp.pad(segment_ids, ((0, 0), (0, blocks * block - length)), mode="edge").reshape(batch, blocks, block)
    rows = (split(q), split(k), split(v), segments)
    out = _in_strips(scale, reach, *rows) if is_short else lax.map(lambda row: _blocked(scale, reach, *row), rows)
    out = out.reshape(batch, blocks, kv_heads, -1, block, head_dim).transpose(0, 1, 4, 2, 3, 5)
    return out.reshape(batch, blocks * block, heads, head_dim)[:, :length]


def _matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _contract(axis: int, a: Array, b: Array) -> Array:
    """Along one axis of both, without the transposed copy that `.mT` costs on CPU."""
    leading, contracted = tuple(range(a.ndim - 2)), (a.ndim + axis,)
    axes = ((contracted, contracted), (leading, leading))
    return lax.dot_general(a.astype(b.dtype), b, axes, preferred_element_type=jnp.float32)


_inner, _outer = partial(_contract, -1), partial(_contract, -2)  # a·bᵀ and aᵀ·b


def _scores(scale: float, window: Array, q: Array, k: Array, segments: Array, i: Array | int, j: Array | int) -> Array:
    """Query block i against key block j: [kv_heads, group·block, block], -inf where masked."""
    block = segments.shape[1]
    distance = (i - j) * block + jnp.arange(block)[:, None] - jnp.arange(block)[None, :]
    visible = (distance >= 0) & (distance < window) & (segments[i][:, None] == segments[j][None, :])
    visible = jnp.tile(visible, (q.shape[2] // block, 1))
    return jnp.where(visible[None], _inner(q[i], k[j]) * scale, -jnp.inf)


def _in_strips(scale: float, window: Array, q: Array, k: Array, v: Array, segments: Array) -> Array:
    """Each query block against all the keys up to its own, for the whole batch at once."""
    batch, blocks, block = segments.shape
    k, v = (x.swapaxes(1, 2).reshape(batch, x.shape[2], blocks * block, -1) for x in (k, v))
    strips = []
    for i, queries in enumerate(jnp.unstack(q, axis=1)):
        end = (i + 1) * block
        distance = jnp.arange(i * block, end)[:, None] - jnp.arange(end)[None, :]
        same = segments[:, i, :, None] == segments.reshape(batch, 1, -1)[..., :end]
        visible = jnp.tile(((distance >= 0) & (distance < window))[None] & same, (1, q.shape[3] // block, 1))
        strips.append(_strip(scale, visible[:, None], queries, k[:, :, :end], v[:, :, :end]))
    return jnp.stack(strips, axis=1)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _strip(scale: float, visible: Array, q: Array, k: Array, v: Array) -> Array:
    return _strip_forward(scale, visible, q, k, v)[0]


def _strip_forward(scale: float, visible: Array, q: Array, k: Array, v: Array) -> tuple[Array, tuple]:
    probs = jax.nn.softmax(jnp.where(visible, _inner(q, k) * scale, -jnp.inf))
    out = _matmul(probs, v).astype(q.dtype)
    return out, (q, k, v, probs, out)


def _strip_backward(scale: float, saved: tuple, d_out: Array) -> tuple:
    q, k, v, probs, out = saved
    expected = jnp.sum(d_out.astype(jnp.float32) * out, axis=-1, keepdims=True)
    d_scores = probs * (_inner(d_out, v) - expected) * scale
    return None, *(d.astype(q.dtype) for d in (_matmul(d_scores, k), _outer(d_scores, q), _outer(probs, d_out)))


_strip.defvjp(_strip_forward, _strip_backward)


def _first_blocks(window: Array, segments: Array) -> Array:
    """For each query block, a key block before which it sees nothing."""
    blocks, block = segments.shape
    low, high = segments.min(axis=1), segments.max(axis=1)
    # Comparing ranges of ids is exact when ids ascend, and safe when they do not.
    by_document = jnp.argmax((low[:, None] <= high[None, :]) & (low[None, :] <= high[:, None]), axis=1)
    return jnp.maximum(by_document, (jnp.arange(blocks) * block - window + 1) // block)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _blocked(scale: float, window: Array, q: Array, k: Array, v: Array, segments: Array) -> Array:
    return _forward(scale, window, q, k, v, segments)[0]


def _forward(scale: float, window: Array, q: Array, k: Array, v: Array, segments: Array) -> tuple[Array, tuple]:
    first = _first_blocks(window, segments)

    def query_block(i: Array) -> tuple[Array, Array]:
        def key_block(back: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, peak, total = carry
            scores = _scores(scale, window, q, k, segments, i, i - back)
            new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            exps, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            return out * decay + _matmul(exps, v[i - back]), new_peak, total * decay + exps.sum(axis=-1, keepdims=True)

        # The diagonal block comes first, so the peak is finite from then on.
        zeros = jnp.zeros((*q.shape[1:3], 1), jnp.float32)
        empty = (jnp.zeros(q.shape[1:], jnp.float32), zeros - jnp.inf, zeros)
        out, peak, total = lax.fori_loop(0, i - first[i] + 1, key_block, empty)
        return (out / total).astype(q.dtype), peak + jnp.log(total)

    out, log_total = lax.map(query_block, jnp.arange(len(q)))
    return out, (window, q, k, v, segments, first, out, log_total)


def _backward(scale: float, saved: tuple, d_out: Array) -> tuple:
    window, q, k, v, segments, first, out, log_total = saved
    expected = jnp.sum(d_out.astype(jnp.float32) * out, axis=-1, keepdims=True)

    def add(total: Array, term: Array, j: Array) -> Array:
        return lax.dynamic_update_index_in_dim(total, total[j] + term, j, axis=0)

    def query_block(d_kv: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        def key_block(j: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            d_q, d_k, d_v = carry
            probs = jnp.exp(_scores(scale, window, q, k, segments, i, j) - log_total[i])
            d_scores = probs * (_inner(d_out[i], v[j]) - expected[i]) * scale
            return (
                d_q + _matmul(d_scores, k[j]),
                add(d_k, _outer(d_scores, q[i]), j),
                add(d_v, _outer(probs, d_out[i]), j),
            )

        d_q, d_k, d_v = lax.fori_loop(first[i], i + 1, key_block, (jnp.zeros(q.shape[1:], jnp.float32), *d_kv))
        return (d_k, d_v), d_q

    zeros = jnp.zeros(k.shape, jnp.float32)
    (d_k, d_v), d_q = lax.scan(query_block, (zeros, zeros), jnp.arange(len(q)))
    return None, d_q.astype(q.dtype), d_k.astype(k.dtype), d_v.astype(v.dtype), None


_blocked.defvjp(_forward, _backward)
