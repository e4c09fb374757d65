"""Trains and applies the pooled transformer.

A document is cut into equal spans that fit the context, and its score is the mean of theirs. Every call has one
shape, so there is one compilation, and a span's arithmetic is the same whatever shares its batch.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import jax
import numpy as np

from marin_dagster.core import Context, UserError
from marin_dagster.data.quality.configs import PooledTransformer
from marin_dagster.data.quality.network import initial, logits
from marin_dagster.data.quality.words import hash_words, into_buckets
from marin_dagster.data.tokenizer import TextTokenizer
from marin_dagster.models.runtime import configure_jax

SCORED_ROWS = 32


def encode(config: PooledTransformer, tokenizer: TextTokenizer | None, texts: Iterable[str]) -> Iterator[np.ndarray]:
    if tokenizer is None:
        for words in hash_words(texts):
            yield from np.split(into_buckets(words.hashes, config.buckets), np.cumsum(words.counts)[:-1])
        return
    remaining = iter(texts)
    while some := list(islice(remaining, 64)):
        yield from (np.array(ids, np.int32) for ids in tokenizer.encode_batch(some))


class Scorer:
    def __init__(
        self, config: PooledTransformer, tokenizer: TextTokenizer | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        configure_jax()
        self._config, self._tokenizer, self._arrays = config, tokenizer, jax.device_put(dict(arrays))

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        config, spans, counts = self._config, [], []
        for tokens in encode(config, self._tokenizer, texts):
            counts.append(_span_count(config, len(tokens)))
            spans += np.array_split(tokens, counts[-1])
        batches = (spans[start : start + SCORED_ROWS] for start in range(0, len(spans), SCORED_ROWS))
        scores = [_scores(config, self._arrays, *_padded(config, batch, SCORED_ROWS)) for batch in batches]
        owners = np.repeat(np.arange(len(texts)), counts)
        return np.bincount(owners, np.concatenate(scores)[: len(spans)]) / counts


@partial(jax.jit, static_argnums=0)
def _scores(config: PooledTransformer, arrays: Any, tokens: Any, sizes: Any) -> jax.Array:
    return jax.nn.sigmoid(logits(config, arrays, tokens, sizes))


def fit(
    ctx: Context,
    config: PooledTransformer,
    tokenizer: TextTokenizer | None,
    texts: Iterable[str],
    labels: np.ndarray,
    seed: int,
) -> dict[str, np.ndarray]:
    """Each epoch takes one span from a random place in each document. Tokens are kept on local disk."""
    import optax

    configure_jax()
    offsets = [0]
    with (ctx.scratch / "tokens").open("wb") as file:
        for encoded in encode(config, tokenizer, texts):
            file.write(encoded.astype(np.int32).tobytes())
            offsets.append(offsets[-1] + len(encoded))
    stored = np.memmap(ctx.scratch / "tokens", np.int32, "r")

    random = np.random.default_rng(seed)
    steps = math.ceil(config.epochs * len(labels) / config.batch_size)
    warmup = steps // 10
    schedule = optax.warmup_cosine_decay_schedule(0.0, config.learning_rate, warmup, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.01))

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(arrays: Any, state: Any, tokens: Any, sizes: Any, targets: Any) -> tuple[Any, Any, jax.Array]:
        def loss(arrays: Any) -> jax.Array:
            return optax.sigmoid_binary_cross_entropy(logits(config, arrays, tokens, sizes), targets).mean()

        value, gradients = jax.value_and_grad(loss)(arrays)
        changes, state = optimizer.update(gradients, state, arrays)
        return optax.apply_updates(arrays, changes), state, value

    def span(document: int) -> np.ndarray:
        tokens = stored[offsets[document] : offsets[document + 1]]
        size = math.ceil(len(tokens) / _span_count(config, len(tokens)))
        # Starts beyond either end are pulled back, or a document's first and last words would hardly be seen.
        start = np.clip(random.integers(-(size // 2), len(tokens) - size + size // 2 + 1), 0, len(tokens) - size)
        return tokens[start : start + size]

    arrays = jax.device_put(initial(config, tokenizer.vocab_size if tokenizer else config.buckets, random))
    state = jax.jit(optimizer.init)(arrays)
    order = np.concatenate([random.permutation(len(labels)) for _ in range(config.epochs)])
    for step, documents in enumerate(np.resize(order, (steps, config.batch_size)), 1):
        batch = _padded(config, [span(document) for document in documents], config.batch_size)
        arrays, state, value = update(arrays, state, *batch, labels[documents].astype(np.float32))
        if not math.isfinite(value):
            raise UserError(f"{ctx.name}: the loss is {float(value)} at step {step}. Lower learning_rate.")
        ctx.progress(step, steps, unit="steps", loss=float(value))
    return jax.device_get(arrays)


def _span_count(config: PooledTransformer, tokens: int) -> int:
    return max(1, math.ceil(tokens / config.context))


def _padded(config: PooledTransformer, spans: Sequence[np.ndarray], rows: int) -> tuple[np.ndarray, np.ndarray]:
    tokens, sizes = np.zeros((rows, config.context), np.int32), np.zeros(rows, np.int32)
    for row, span in enumerate(spans):
        tokens[row, : len(span)], sizes[row] = span, len(span)
    return tokens, sizes
