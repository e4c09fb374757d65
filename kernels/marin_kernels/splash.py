"""Attention on TPU, through JAX's Splash kernel. It skips blocks in the future and beyond the window."""

import jax
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from marin_kernels.blocks import pad_axis, tile_of

_BLOCK = 512


def splash_attention(
    q: Array, k: Array, v: Array, segment_ids: Array, window: int | None, scale: float, *, interpret: bool
) -> Array:
    _, length, heads, head_dim = q.shape
    # Padded positions lie in the future of every real one, and padded channels are zero.
    q, k, v = (pad_axis(pad_axis(x, 1, 128), 3, 128).swapaxes(1, 2) for x in (q * scale, k, v))
    segments = pad_axis(segment_ids, 1, 128)
    shape, block = (segments.shape[1],) * 2, tile_of(length, _BLOCK)
    mask = splash.CausalMask(shape) if window is None else splash.LocalMask(shape, (window - 1, 0), 0)
    blocks = dict.fromkeys(("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), block)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**blocks),  # type: ignore[arg-type]
        interpret=interpret,
    )
    out = jax.vmap(kernel)(q, k, v, splash.SegmentIds(segments, segments))
    return out.swapaxes(1, 2)[:, :length, :, :head_dim]
