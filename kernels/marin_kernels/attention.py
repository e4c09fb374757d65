"""Causal attention with grouped queries, a sliding window and packed documents."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from marin_kernels.backends import PORTABLE, Backends
from marin_kernels.portable_attention import portable_attention

_LARGE_BLOCK = 1024


def attention_reference(
    q: Array, k: Array, v: Array, segment_ids: Array, *, window: int | Array | None = None, scale: float | None = None
) -> Array:
    """Builds the whole [length, length] matrix for every head."""
    _, length, heads, head_dim = q.shape
    k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
    distance = jnp.arange(length)[:, None] - jnp.arange(length)[None, :]
    in_reach = (distance >= 0) & (distance < (length if window is None else window))
    visible = in_reach[None] & (segment_ids[:, :, None] == segment_ids[:, None, :])
    scores = jnp.einsum("bthd,bshd->bhts", q, k) * (head_dim**-0.5 if scale is None else scale)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf)), v)


def attention(
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array,
    *,
    window: int | Array | None = None,
    ignore_window: bool | Array = False,
    scale: float | None = None,
    block: int | None = None,
    backends: Backends = PORTABLE,
) -> Array:
    """softmax(scale·q·kᵀ)·v, where position t sees the positions t - window < s ≤ t that share its segment id.

    Args:
        q: [batch, length, heads, head_dim]. Head h reads key/value head h // (heads / kv_heads).
        k, v: [batch, length, kv_heads, head_dim].
        segment_ids: [batch, length] integers.
        window: at least 1, or None for no limit. Only the portable kernel takes a traced one.
        ignore_window: may be traced, so that scanned layers can differ in it.
        scale: head_dim^-½ by default.
        block: positions per block, in the portable kernel.
    """
    _check(q, k, v, segment_ids, window=window, block=block)
    if q.size == 0:
        return q
    length = q.shape[1]
    factor = q.shape[3] ** -0.5 if scale is None else scale
    reach = jnp.where(ignore_window, length, length if window is None else window).astype(jnp.int32)
    block = block or (_LARGE_BLOCK if backends.large_blocks else None)
    if backends.attention == "portable":
        return portable_attention(q, k, v, segment_ids, reach, factor, block)
    if backends.attention == "reference":
        return attention_reference(q, k, v, segment_ids, window=reach, scale=factor)

    def with_window(size: int | None) -> Array:
        if backends.attention == "splash":
            from marin_kernels.splash import splash_attention

            return splash_attention(q, k, v, segment_ids, size, factor, interpret=backends.interpret)
        from marin_kernels.cudnn import cudnn_attention

        return cudnn_attention(q, k, v, segment_ids, size, factor, block)

    if window is not None and not isinstance(window, int):
        raise ValueError(f"{backends.attention} is compiled for one window: pass an int, and trace ignore_window")
    if window is None or window >= length:
        return with_window(None)
    if isinstance(ignore_window, bool):
        return with_window(None if ignore_window else window)
    return lax.cond(ignore_window, lambda: with_window(None), lambda: with_window(window))


def _check(q: Array, k: Array, v: Array, segment_ids: Array, **sizes: object) -> None:
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or k.shape != (*q.shape[:2], k.shape[2], q.shape[3]):
        raise ValueError(
            "expected q [batch, length, heads, head_dim] with k and v [batch, length, kv_heads, head_dim], "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    if q.shape[2] % k.shape[2]:
        raise ValueError(f"heads ({q.shape[2]}) must be a multiple of kv_heads ({k.shape[2]})")
    if segment_ids.shape != q.shape[:2]:
        raise ValueError(f"expected segment_ids {q.shape[:2]}, got {segment_ids.shape}")
    for name, value in sizes.items():
        if isinstance(value, int) and value < 1:
            raise ValueError(f"{name} must be at least 1, got {value}")
