"""Grouped matmul: consecutive groups of rows, each times a matrix of its own.

Each back end gives the three products of a forward and a backward pass. Rows after the last group give zeros.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from marin_kernels.backends import PORTABLE, Backends
from marin_kernels.blocks import block_size, cut_into_blocks, pad_axis, tile_of


class Products(NamedTuple):
    """Each takes two operands and the groups' sizes, and accumulates in float32."""

    forward: Callable[[Array, Array, Any], Array]  # rows · matrices
    backward: Callable[[Array, Array, Any], Array]  # d_out · matricesᵀ
    outer: Callable[[Array, Array, Any], Array]  # rowsᵀ · d_out


def grouped_matmul_reference(rows: Array, matrices: Array, sizes: Array) -> Array:
    """Multiplies every row by every matrix."""
    ends, index = jnp.cumsum(sizes), jnp.arange(len(rows))[:, None]
    member = (index >= (ends - sizes)[None, :]) & (index < ends[None, :])
    return jnp.einsum("mg,mgn->mn", member.astype(rows.dtype), jnp.einsum("mk,gkn->mgn", rows, matrices))


def grouped_matmul(rows: Array, matrices: Array, sizes: Array, *, backends: Backends = PORTABLE) -> Array:
    """`rows` is [rows, in] and sets the compute dtype, `matrices` [groups, in, out] and `sizes` [groups]."""
    require_grouped_shapes(rows, matrices, sizes)
    return _grouped(backends, rows, matrices, sizes.astype(jnp.int32))


def require_grouped_shapes(rows: Array, matrices: Array, sizes: Array) -> None:
    if rows.ndim != 2 or matrices.ndim != 3 or matrices.shape[:2] != (*sizes.shape, rows.shape[1]):
        raise ValueError(
            "expected rows [rows, in], matrices [groups, in, out] and sizes [groups], "
            f"got {rows.shape}, {matrices.shape} and {sizes.shape}"
        )


def products(backends: Backends, dtype: Any) -> Products:
    """`dtype` is that of the first two products' results."""
    if backends.grouped == "megablox":
        return _megablox(dtype, backends.interpret)
    if backends.grouped == "tokamax":
        return _tokamax(dtype)
    return Products(partial(_by_blocks, dtype, False), partial(_by_blocks, dtype, True), _outer_by_blocks)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _grouped(backends: Backends, rows: Array, matrices: Array, sizes: Array) -> Array:
    return products(backends, rows.dtype).forward(rows, matrices.astype(rows.dtype), sizes)


def grouped_backward(backends: Backends, saved: tuple[Array, Array, Array], d_out: Array) -> tuple[Array, Array, None]:
    rows, matrices, sizes = saved
    product = products(backends, rows.dtype)
    d_rows = product.backward(d_out, matrices.astype(rows.dtype), sizes)
    return d_rows, product.outer(rows, d_out, sizes).astype(matrices.dtype), None


_grouped.defvjp(lambda backends, *operands: (_grouped(backends, *operands), operands), grouped_backward)


def contract(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    """Unlike `@`, it takes operands of two different 8-bit types."""
    return lax.dot_general(a, b, (((a_axis,), (b_axis,)), ((), ())), preferred_element_type=jnp.float32)


def _block_of(rows: Array, start: Array, left: Array, block: int) -> Array:
    taken = lax.dynamic_slice_in_dim(rows, start, block)
    return jnp.where((jnp.arange(block) < left)[:, None], taken, jnp.zeros_like(taken))


def _by_blocks(dtype: Any, transpose: bool, rows: Array, matrices: Array, sizes: Array) -> Array:
    """A group's last block runs on into the next group's rows as zeros, which that group then overwrites."""
    block = block_size(len(rows), len(sizes))
    blocks, padded = cut_into_blocks(sizes, len(rows), block), jnp.pad(rows, ((0, block), (0, 0)))

    def run(i: Array, out: Array) -> Array:
        part = _block_of(padded, blocks.start[i], blocks.left[i], block)
        product = contract(part, matrices[blocks.group[i]], 1, int(transpose))
        return lax.dynamic_update_slice_in_dim(out, product.astype(dtype), blocks.start[i], axis=0)

    empty = jnp.zeros((len(padded), matrices.shape[2 - transpose]), dtype)
    return lax.fori_loop(0, blocks.total, run, empty)[: len(rows)]


def _outer_by_blocks(rows: Array, d_out: Array, sizes: Array) -> Array:
    block = block_size(len(rows), len(sizes))
    blocks, padded = cut_into_blocks(sizes, len(rows), block), [jnp.pad(x, ((0, block), (0, 0))) for x in (rows, d_out)]

    def run(i: Array, out: Array) -> Array:
        left, right = (_block_of(x, blocks.start[i], blocks.left[i], block) for x in padded)
        return lax.dynamic_update_index_in_dim(
            out, out[blocks.group[i]] + contract(left, right, 0, 0), blocks.group[i], 0
        )

    return lax.fori_loop(0, blocks.total, run, jnp.zeros((len(sizes), rows.shape[1], d_out.shape[1]), jnp.float32))


def zero_the_rest(rows: Array, sizes: Array) -> Array:
    """Pallas kernels leave whatever memory held in the rows that no group has."""
    return jnp.where((jnp.arange(len(rows)) < sizes.sum())[:, None], rows, 0)


def _widened(x: Array) -> Array:
    """These libraries take no 8-bit operands. Every such value is exact in bfloat16."""
    return x.astype(jnp.bfloat16) if x.dtype.itemsize == 1 else x


def _megablox(dtype: Any, interpret: bool) -> Products:
    from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm

    def prepared(rows: Array) -> Array:
        return pad_axis(pad_axis(_widened(rows), 0, 128), 1, 128)

    def tiling(rows: Array, columns: int) -> tuple[int, int, int]:
        # Two of each tile and the accumulator must fit in 16 MiB, the least that a TPU offers a kernel.
        most = 1024 if rows.dtype.itemsize == 2 else 512
        return tile_of(len(rows), 512), tile_of(rows.shape[1], most), tile_of(columns, most)

    def multiply(transpose: bool, rows: Array, matrices: Array, sizes: Array) -> Array:
        left, columns = prepared(rows), matrices.shape[2 - transpose]
        right = pad_axis(pad_axis(_widened(matrices), 1, 128), 2, 128)
        out = gmm(left, right, sizes, dtype, tiling(left, columns), transpose_rhs=transpose, interpret=interpret)
        return zero_the_rest(out[: len(rows), :columns], sizes)

    def outer(rows: Array, d_out: Array, sizes: Array) -> Array:
        left = prepared(rows)
        tiles = (*tiling(left, 128)[:2], tile_of(d_out.shape[1], 512))
        out = tgmm(left.T, prepared(d_out), sizes, jnp.float32, tiles, interpret=interpret)
        return out[:, : rows.shape[1], : d_out.shape[1]]

    return Products(partial(multiply, False), partial(multiply, True), outer)


def _tokamax(dtype: Any) -> Products:
    import tokamax
    from absl import flags

    if not flags.FLAGS.is_parsed():
        flags.FLAGS.mark_as_parsed()  # Otherwise tokamax parses this program's command line as its own.

    def general(contracting: tuple[int, int], group_axes: list[int], out: Any, *operands: Array) -> Array:
        axes = lax.RaggedDotDimensionNumbers((([contracting[0]], [contracting[1]]), ([], [])), [0], group_axes)
        left, right, sizes = operands
        return tokamax.ragged_dot_general(_widened(left), _widened(right), sizes, axes, preferred_element_type=out)

    def multiply(axis: int, rows: Array, matrices: Array, sizes: Array) -> Array:
        return zero_the_rest(general((1, axis), [0], dtype, rows, matrices, sizes), sizes)

    return Products(partial(multiply, 1), partial(multiply, 2), partial(general, (0, 0), [], jnp.float32))
