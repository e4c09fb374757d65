"""Attention on GPU, through cuDNN's packed layout, in which each document is a sequence of its own.

That layout needs Hopper or later and a fixed limit on the documents in a row, since cuDNN keeps softmax statistics
for each at full length. A batch that it cannot describe takes the portable kernel.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

# jax.nn.dot_product_attention has no packed layout, only a [length, length] mask.
from jax._src.cudnn import fused_attention_stablehlo as fused

from marin_kernels.portable_attention import portable_attention

MOST_DOCUMENTS = 64


def packing(segment_ids: Array, most: int) -> tuple[Array, Array, Array]:
    """Lengths [batch, most] and offsets [batch, most + 1], both padded with -1, and whether they describe the batch."""
    length = segment_ids.shape[1]
    steps = jnp.diff(segment_ids, axis=1)
    document = jnp.pad(jnp.cumsum(steps != 0, axis=1), ((0, 0), (1, 0)))
    edges = jnp.sum(document[:, None, :] < jnp.arange(most + 1)[None, :, None], axis=2, dtype=jnp.int32)
    counts = document[:, -1:] + 1
    lengths = jnp.where(edges[:, :-1] < length, jnp.diff(edges, axis=1), -1)
    offsets = jnp.where(jnp.arange(most + 1)[None, :] <= counts, edges, -1)
    # Only ids that never fall are sure to give each document one unbroken run.
    return lengths, offsets, jnp.all(counts <= most) & jnp.all(steps >= 0)


def cudnn_attention(
    q: Array, k: Array, v: Array, segment_ids: Array, window: int | None, scale: float, block: int | None
) -> Array:
    lengths, offsets, fits = packing(segment_ids, MOST_DOCUMENTS)

    def packed(q: Array, k: Array, v: Array) -> Array:
        return fused.dot_product_attention(
            q,
            k,
            v,
            q_seqlen=lengths,
            kv_seqlen=lengths,
            q_offsets=offsets,
            kv_offsets=offsets,
            scale=scale,
            mask_type=fused.MaskType.PADDING_CAUSAL,
            sliding_window_length=window,
        )

    @jax.checkpoint  # So that the usual branch need not fill this one's saved values with zeros.
    def portable(q: Array, k: Array, v: Array) -> Array:
        return portable_attention(q, k, v, segment_ids, jnp.int32(window or q.shape[1]), scale, block)

    return lax.cond(fits, packed, portable, q, k, v)
