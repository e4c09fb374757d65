"""The engine's two layouts: a forest of shared prefixes for scoring, and a paged cache for generation.

Both put all tokens in one batch row. Each is made from a pytree of index arrays and a stage's `pools`, and is given
`ignore_window` as a plain bool.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from marin_dagster.inference.builtin.attention import attend_blocks
from marin_dagster.models.layout import Layout

PAGE = 64  # Tokens. A page is the unit of allocation and of sharing, and one block of attention.
FOREST_BLOCK = 64
ROUTES = jnp.int16  # The dtype of the pools that hold experts' ids, and of no other.
_NO_WINDOW = 2**30


class Forest(NamedTuple):
    """Tokens in depth-first order, so that a token's descendants follow it without a gap. All are [tokens]."""

    positions: Any
    parents: Any  # -1 for a root
    ends: Any  # One past its last descendant.


class Pages(NamedTuple):
    """Rows of consecutive tokens of one sequence each. Page 0 takes what padding writes, and nothing real reads it."""

    positions: Any  # [rows, tokens], -1 for padding
    tables: Any  # [rows, context / PAGE]: the sequence's pages


class ForestLayout(Layout):
    def __init__(self, forest: Forest, pools: list[Array]) -> None:
        self.forest, self.positions, self.pools = forest, forest.positions, pools

    def attend(
        self, q: Array, k: Array, v: Array, *, scale: float, window: int | None = None, ignore_window: Any = False
    ) -> Array:
        (_, length, heads, channels), kv_heads, size = q.shape, k.shape[2], FOREST_BLOCK
        reach = _NO_WINDOW if window is None or ignore_window else window
        keys, values = (x.reshape(-1, 1, size, kv_heads, channels).swapaxes(2, 3) for x in (k, v))
        index, positions, ends = (x.reshape(-1, size) for x in (jnp.arange(length), self.positions, self.forest.ends))
        # [queries' block, keys' block]. Between a shared prefix and a branch lie other branches, which are passed over.
        first, least = index[:, :1], positions.min(axis=1, keepdims=True)
        needed = (
            (first >= first.T) & (ends.max(axis=1)[None, :] > first) & (positions.max(axis=1)[None, :] > least - reach)
        )
        order = jnp.argsort(~needed, axis=1, stable=True)

        def attend_block(block: tuple[Array, Array]) -> Array:
            own, queries = block

            def fetch(step: Array) -> tuple[Array, Array, Array]:
                other = order[own, step]
                query, gap = index[own][:, None], positions[own][:, None] - positions[other][None, :]
                visible = (index[other][None, :] <= query) & (query < ends[other][None, :]) & (gap < reach)
                return keys[other], values[other], visible[None]

            return attend_blocks(queries, kv_heads, scale, needed[own].sum(), fetch)

        blocks = jnp.arange(length // size), q.reshape(-1, 1, size, heads, channels)
        return lax.map(attend_block, blocks).reshape(q.shape)

    def earlier(self, x: Array, by: int = 1) -> Array:
        for _ in range(by):
            x = x.at[:, self.forest.parents].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return x


class PagedLayout(Layout):
    """Whatever a token shows to later ones is first written to a pool, so rows of one sequence can run together.

    The n-th such write of a stage goes to its n-th pool. A pool that is missing is made, with one page, which is how
    their shapes are found.
    """

    def __init__(self, pages: Pages, pools: list[Array], *, keeps_routes: bool = False) -> None:
        self.pages, self.pools, self._written, self._keeps_routes = pages, list(pools), 0, keeps_routes
        self.positions = jnp.maximum(pages.positions, 0).reshape(-1)

    def attend(
        self, q: Array, k: Array, v: Array, *, scale: float, window: int | None = None, ignore_window: Any = False
    ) -> Array:
        (positions, tables), keys, values = self.pages, self._write(k[0]), self._write(v[0])
        reach = _NO_WINDOW if window is None or ignore_window else window
        # Each row starts at the first page that its own window reaches.
        skipped = jnp.maximum(positions[:, 0] - reach + 1, 0) // PAGE

        def fetch(step: Array) -> tuple[Array, Array, Array]:
            place = skipped + step
            gap = positions[:, :, None] - (place[:, None, None] * PAGE + jnp.arange(PAGE)[None, None, :])
            page = jnp.take_along_axis(tables, place[:, None], axis=1, mode="clip")[:, 0]
            key, value = (pool.at[page].get(mode="promise_in_bounds") for pool in (keys, values))
            # A page's later slots hold what its last owner left, and a weight of 0 would not hide a NaN there.
            is_written = (gap >= 0).any(axis=1)[:, None, :, None]
            return key, jnp.where(is_written, value, 0), (gap >= 0) & (gap < reach)

        steps = (positions.max(axis=1) // PAGE + 1 - skipped).max()
        queries = q.reshape(*positions.shape, *q.shape[2:])
        return attend_blocks(queries, k.shape[2], scale, steps, fetch).reshape(q.shape)

    def earlier(self, x: Array, by: int = 1) -> Array:
        pool, wanted = self._write(x.reshape(x.shape[1], 1, -1)), self.pages.positions - by
        page, slot = self._locate(wanted)
        return jnp.where(wanted.reshape(-1, 1) >= 0, pool[page, 0, slot], 0).reshape(x.shape)

    def route(self, chosen: Array) -> Array:
        """In the cache, the routes of a shared prefix are shared along with its keys."""
        if self._keeps_routes:
            self._write(chosen.reshape(-1, 1, chosen.shape[-1]).astype(ROUTES))
        return chosen

    def _write(self, x: Array) -> Array:
        """Stores [tokens, heads, channel] in the next pool, [pages, heads, PAGE, channel], and returns that."""
        if self._written == len(self.pools):
            self.pools.append(jnp.zeros((1, x.shape[1], PAGE, x.shape[2]), x.dtype))
        page, slot = (index[:, None] for index in self._locate(self.pages.positions))
        pool = self.pools[self._written].at[page, jnp.arange(x.shape[1])[None, :], slot].set(x)
        self.pools[self._written], self._written = pool, self._written + 1
        return pool

    def _locate(self, positions: Array) -> tuple[Array, Array]:
        page = jnp.take_along_axis(self.pages.tables, positions // PAGE, axis=1, mode="clip")
        return jnp.where(positions >= 0, page, 0).reshape(-1), (positions % PAGE).reshape(-1)
