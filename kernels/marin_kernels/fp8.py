"""Matmuls in 8 bits with delayed scaling: E4M3 inputs and weights, E5M2 gradients, float32 sums.

`amax` is [3]: the largest magnitudes to expect in the input, the weight and the output's gradient. Larger values
saturate. The last can be seen only in the backward pass, so **the gradient of `amax` is what was seen** of all three.
Never add such gradients: use one `amax` once, or through `replicate_amax`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from marin_kernels.backends import PORTABLE, Backends
from marin_kernels.grouped import Products, contract, products, require_grouped_shapes

FORWARD, GRADIENT = jnp.float8_e4m3fn, jnp.float8_e5m2
_FIRST_GUESS = (32.0, 2.0, 0.1)  # Before anything has been seen. Too high costs less than too low.
_DENSE = Products(
    lambda rows, matrix, _: contract(rows, matrix, 1, 0),
    lambda d_out, matrix, _: contract(d_out, matrix, 1, 1),
    lambda rows, d_out, _: contract(rows, d_out, 0, 0),
)


def fp8_matmul(rows: Array, matrix: Array, amax: Array) -> Array:
    """[rows, in] · [in, out], in the dtype of `rows`."""
    return _scaled(None, rows, matrix, None, amax)


def fp8_grouped_matmul(
    rows: Array, matrices: Array, sizes: Array, amax: Array, *, backends: Backends = PORTABLE
) -> Array:
    """As `grouped_matmul`. All the groups share one scale."""
    require_grouped_shapes(rows, matrices, sizes)
    return _scaled(backends, rows, matrices, sizes.astype(jnp.int32), amax)


@jax.custom_vjp
def expected_amax(history: Array) -> Array:
    """[..., 3] from [..., 3, steps], newest first. Its "gradient" is the history of the next step."""
    seen = history.max(axis=-1)
    return jnp.where(seen > 0, seen, jnp.broadcast_to(jnp.asarray(_FIRST_GUESS, seen.dtype), seen.shape))


expected_amax.defvjp(
    lambda history: (expected_amax(history), history),
    lambda history, seen: (jnp.concatenate([seen[..., None], history[..., :-1]], axis=-1),),
)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def replicate_amax(amax: Array, copies: int) -> Array:
    """[copies, ...], one for each user. What they saw is combined by its maximum."""
    return jnp.broadcast_to(amax, (copies, *amax.shape))


replicate_amax.defvjp(
    lambda amax, copies: (replicate_amax(amax, copies), None), lambda _, __, seen: (seen.max(axis=0),)
)


def quantize(x: Array, amax: Array, dtype: Any) -> tuple[Array, Array]:
    """8-bit values, and the scale to multiply them by."""
    top = float(jnp.finfo(dtype).max)
    scale = jnp.maximum(amax / top, 1e-30)
    return jnp.clip(x.astype(jnp.float32) / scale, -top, top).astype(dtype), scale


def pack_rows(rows: Array, dtype: Any) -> tuple[Array, Array]:
    """Bytes for the wire, and a scale for each row, so that a row's rounding does not depend on its company."""
    values, scales = quantize(rows, jnp.abs(rows).max(axis=-1, keepdims=True).astype(jnp.float32), dtype)
    return lax.bitcast_convert_type(values, jnp.uint8), scales


def unpack_rows(packed: tuple[Array, ...], dtype: Any, to: Any) -> Array:
    return (lax.bitcast_convert_type(packed[0], dtype).astype(jnp.float32) * packed[1]).astype(to)


def _largest(x: Array) -> Array:
    return jnp.abs(x).max().astype(jnp.float32)


def _products(backends: Backends | None) -> Products:
    return _DENSE if backends is None else products(backends, jnp.float32)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scaled(backends: Backends | None, rows: Array, weight: Array, sizes: Array | None, amax: Array) -> Array:
    return _forward(backends, rows, weight, sizes, amax)[0]


def _forward(backends: Backends | None, rows: Array, weight: Array, sizes: Array | None, amax: Array) -> tuple:
    # Rounded first, so that it makes no difference whether the weight has travelled in the compute dtype.
    rounded = weight.astype(rows.dtype)
    left, right = quantize(rows, amax[0], FORWARD), quantize(rounded, amax[1], FORWARD)
    out = _products(backends).forward(left[0], right[0], sizes) * (left[1] * right[1])
    seen = (_largest(rows), _largest(rounded))
    return out.astype(rows.dtype), (left, right, sizes, amax[2], seen, jnp.zeros((), weight.dtype))


def _backward(backends: Backends | None, saved: tuple, d_out: Array) -> tuple:
    left, right, sizes, expected, seen, like_weight = saved
    gradient, scale = quantize(d_out, expected, GRADIENT)
    d_rows = _products(backends).backward(gradient, right[0], sizes) * (scale * right[1])
    d_weight = _products(backends).outer(left[0], gradient, sizes) * (scale * left[1])
    return d_rows.astype(d_out.dtype), d_weight.astype(like_weight.dtype), None, jnp.stack([*seen, _largest(d_out)])


_scaled.defvjp(_forward, _backward)
