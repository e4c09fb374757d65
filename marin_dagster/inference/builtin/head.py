"""From hidden states to scores and sampled tokens. Logits stay on the device, a block of rows at a time."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from marin_dagster.inference.served import Request, TokenScores, join_scores
from marin_dagster.models.tiles import tiled, tiled_matmul, untiled

BLOCK, _SMALL_BLOCK, _LEAST_ROWS = 256, 32, 8


class _Draws(NamedTuple):
    temperature: Any
    top_k: Any
    top_p: Any
    seed: Any  # [rows, 2]
    index: Any  # Of the token in its completion.


class Head:
    """Only the first `known` ids are ever generated: a model's vocabulary may be padded past its tokenizer's.

    With `as_sampled`, a generated token's scores are of the distribution that it was drawn from.
    """

    def __init__(self, matrix: Array, known: int, *, as_sampled: bool = False) -> None:
        self.matrix, self._known, self._size, self._as_sampled = tiled(matrix), known, matrix.shape[1], as_sampled

    def score(self, hidden: np.ndarray, targets: Sequence[int], top: int) -> TokenScores:
        parts, done = [], 0
        # A product of many rows copies the tiles into a plain matrix, so the blocks share one copy.
        plain = untiled(self.matrix) if len(hidden) > 2 * BLOCK else self.matrix
        while done < len(hidden):
            size = BLOCK if len(hidden) - done > BLOCK // 2 else _SMALL_BLOCK
            rows, ids = hidden[done : done + size], np.asarray(targets[done : done + size], np.int32)
            matrix = plain if size == BLOCK else self.matrix
            parts.append(_cut(_score(matrix, _padded(rows, size), _padded(ids, size), top), len(rows)))
            done += size
        return join_scores(parts, top)

    def choose(
        self, hidden: np.ndarray, requests: Sequence[Request], indices: Sequence[int]
    ) -> tuple[np.ndarray, TokenScores]:
        """The next token of each request, and its scores. A draw depends only on the seed, the index and the logits."""
        size, vocabulary = max(_LEAST_ROWS, 1 << (len(hidden) - 1).bit_length()), self._size
        sampled, draws = [request for request in requests if request.temperature > 0], None
        if sampled:
            draws = _Draws(
                np.array([request.temperature for request in requests], np.float32),
                np.array([min(request.top_k or vocabulary, vocabulary) for request in requests], np.int32),
                np.array([request.top_p for request in requests], np.float32),
                np.array([divmod(request.seed % 2**64, 2**32) for request in requests], np.uint32),
                np.array(indices, np.uint32),
            )
            draws = _Draws(*(_padded(column, size) for column in draws))
        narrowed = any(request.top_k or request.top_p < 1 for request in sampled)
        top = max(request.top for request in requests)
        tokens, scores = _choose(
            self.matrix, _padded(hidden, size), draws, self._known, narrowed, top, self._as_sampled
        )
        return np.asarray(tokens)[: len(hidden)], _cut(scores, len(hidden))


def _padded(rows: np.ndarray, size: int) -> np.ndarray:
    return np.concatenate([rows, np.zeros((size - len(rows), *rows.shape[1:]), rows.dtype)])


def _cut(scores: TokenScores, rows: int) -> TokenScores:
    return jax.tree.map(lambda column: np.asarray(column)[:rows], scores)


def _argmax(x: Array) -> Array:
    """As two plain reductions, which a CPU vectorises. With NaN it is the last index."""
    index = jnp.arange(x.shape[1], dtype=jnp.float32)[None, :]
    return jnp.where(x == x.max(axis=1, keepdims=True), index, x.shape[1] - 1).min(axis=1).astype(jnp.int32)


def _scores_of(logits: Array, targets: Array, top: int) -> TokenScores:
    total = jax.nn.logsumexp(logits, axis=1, keepdims=True)
    columns: list[Any] = [
        (jnp.take_along_axis(logits, targets[:, None], axis=1) - total)[:, 0],
        _argmax(logits) == targets,
    ]
    if top:
        values, ids = lax.top_k(logits, top)
        columns += [ids, values - total, -jnp.sum(jnp.exp(logits - total) * (logits - total), axis=1)]
    return TokenScores(*columns)


@functools.partial(jax.jit, static_argnames="top")
def _score(matrix: Array, hidden: Array, targets: Array, top: int) -> TokenScores:
    return _scores_of(tiled_matmul(hidden, matrix), targets, top)


@functools.partial(jax.jit, static_argnames=("known", "narrowed", "top", "as_sampled"))
def _choose(
    matrix: Array, hidden: Array, draws: _Draws | None, known: int, narrowed: bool, top: int, as_sampled: bool
) -> tuple[Array, TokenScores]:
    logits = tiled_matmul(hidden, matrix)
    ranked = logits[:, :known]
    if draws is not None:
        is_sampled = draws.temperature[:, None] > 0
        scaled = (ranked - ranked.max(axis=1, keepdims=True)) / jnp.maximum(draws.temperature[:, None], 1e-9)
        if narrowed:
            scaled = _keep_best(scaled, jnp.ones_like(scaled), draws.top_k.astype(jnp.float32))
            nucleus = _keep_best(scaled, jax.nn.softmax(scaled), draws.top_p)
            scaled = jnp.where(draws.top_p[:, None] < 1, nucleus, scaled)
        keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(draws.seed, impl="threefry2x32"), draws.index)
        # The "low" mode has too few bits for its tail to pick tokens much rarer than one in a million.
        noise = jax.vmap(lambda key: jax.random.gumbel(key, (known,), jnp.float32, mode="high"))(keys)
        if as_sampled:
            logits = jnp.where(is_sampled, scaled, ranked)
        ranked = jnp.where(is_sampled, scaled + noise, ranked)
    tokens = _argmax(ranked)
    return tokens, _scores_of(logits, tokens, top)


def _keep_best(scaled: Array, weights: Array, enough: Array) -> Array:
    """Hides all but the fewest best tokens whose weights reach `enough`, ties included. No entry is above 0.

    The cut is found one bit at a time, since sorting a vocabulary costs more than a decoding step on CPU.
    """
    depth = lax.bitcast_convert_type(jnp.abs(scaled), jnp.int32)  # Compares as the distances from the best do.

    def try_bit(bit: Array, cut: Array) -> Array:
        candidate = cut | (1 << (30 - bit))
        return jnp.where(jnp.where(depth < candidate[:, None], weights, 0).sum(axis=1) < enough, candidate, cut)

    cut = lax.fori_loop(jnp.int32(0), jnp.int32(31), try_bit, jnp.zeros(len(scaled), jnp.int32))
    return jnp.where(depth <= cut[:, None], scaled, -jnp.inf)
