"""Rows sorted by group, and cut into blocks that each belong to one group."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Blocks(NamedTuple):
    total: Array  # [] how many of the entries below are real
    group: Array  # [most blocks]
    start: Array  # [most blocks] first row
    left: Array  # [most blocks] rows left to this group, from `start` on


def sort_pairs(chosen: Array, groups: int) -> tuple[Array, Array]:
    """The flat indices of `chosen` in a stable order by id, and each group's size. Ids from `groups` up come last."""
    index = jnp.arange(chosen.size, dtype=jnp.int32)
    ids, order = lax.sort((chosen.reshape(-1).astype(jnp.int32), index), num_keys=1, is_stable=True)
    return order, jnp.diff(jnp.searchsorted(ids, jnp.arange(groups + 1, dtype=jnp.int32))).astype(jnp.int32)


def rank_in_group(ids: Array, groups: int) -> tuple[Array, Array]:
    """How many earlier entries have each entry's id, and each group's size. It needs no sort."""
    member = jax.nn.one_hot(ids, groups, dtype=jnp.int32)
    so_far = jnp.cumsum(member, axis=0)
    return jnp.sum(member * (so_far - 1), axis=1), so_far[-1]


def cut_into_blocks(sizes: Array, rows: int, block: int) -> Blocks:
    counts = (sizes + block - 1) // block
    ends, last_rows = jnp.cumsum(counts), jnp.cumsum(sizes)
    ids = jnp.arange(rows // block + min(len(sizes), rows), dtype=jnp.int32)
    group = jnp.minimum(jnp.sum(ids[:, None] >= ends[None, :], axis=1, dtype=jnp.int32), len(sizes) - 1)
    start = (last_rows - sizes)[group] + (ids - (ends - counts)[group]) * block
    return Blocks(ends[-1], group, start, last_rows[group] - start)


def block_size(rows: float, groups: int) -> int:
    """Large blocks multiply faster but waste more rows at the end of each group."""
    mean = rows / groups
    blocks = math.ceil(mean / min(max(128, mean / 8), 512))
    # Two standard deviations of headroom, so that a typical group does not spill into one more block.
    return 8 * math.ceil((mean + 2 * math.sqrt(mean)) / blocks / 8)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_axis(array: Array, axis: int, multiple: int, value: int = 0) -> Array:
    """Pads the end of one axis to a multiple."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths, constant_values=value)


def tile_of(size: int, most: int) -> int:
    """The largest multiple of 128, up to `most`, that divides `size` once that is padded to a multiple of 128."""
    return max(tile for tile in range(128, most + 1, 128) if round_up(size, 128) % tile == 0)
