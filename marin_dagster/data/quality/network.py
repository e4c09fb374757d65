"""The pooled transformer's parameters and forward pass."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from marin_dagster.data.quality.configs import PooledTransformer


def initial(config: PooledTransformer, vocab_size: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    width = config.width

    def normal(rows: int, columns: int, std: float) -> np.ndarray:
        return random.standard_normal((rows, columns), np.float32) * np.float32(std)

    def linear(name: str, inputs: int, outputs: int, gain: float = 1.0) -> dict[str, np.ndarray]:
        return {f"{name}.weight": normal(inputs, outputs, gain / inputs**0.5), f"{name}.bias": np.zeros(outputs, "f4")}

    # Embeddings start small, so that what a few steps teach about a word is not lost in its random start.
    arrays = {"embedding": normal(vocab_size, config.embedding, 0.005)}
    arrays |= {"position": normal(config.context // config.window, width, 0.02)}
    arrays |= linear("input", 3 * config.embedding, width) | linear("output", width, 1, 0.0)
    for layer in range(config.layers):
        gain = (2 * config.layers) ** -0.5
        arrays |= linear(f"{layer}.qkv", width, 3 * width) | linear(f"{layer}.mix", width, width, gain)
        arrays |= linear(f"{layer}.up", width, 4 * width) | linear(f"{layer}.down", 4 * width, width, gain)
    return arrays


def logits(config: PooledTransformer, arrays: Mapping[str, Any], tokens: jax.Array, sizes: jax.Array) -> jax.Array:
    """[rows], from tokens [rows, context], of which the first `sizes` [rows] count. Rows do not affect each other."""
    rows, windows = len(tokens), config.context // config.window

    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ arrays[f"{name}.weight"] + arrays[f"{name}.bias"]

    is_token = (jnp.arange(config.context)[None] < sizes[:, None]).reshape(rows, windows, config.window, 1)
    counts = is_token.sum(2)
    embedded = arrays["embedding"][tokens.reshape(rows, windows, config.window)]
    pools = [
        embedded.sum(2, where=is_token) / jnp.maximum(counts, 1),
        embedded.max(2, where=is_token, initial=-1e4),
        embedded.min(2, where=is_token, initial=1e4),
    ]
    x = linear("input", jnp.concatenate([_norm(jnp.where(counts > 0, pool, 0)) for pool in pools], -1))
    x += arrays["position"]
    visible = (counts > 0).reshape(rows, 1, 1, windows)
    for layer in range(config.layers):
        qkv = linear(f"{layer}.qkv", _norm(x)).reshape(rows, windows, 3 * config.heads, -1)
        query, key, value = jnp.split(qkv, 3, axis=2)
        attended = jax.nn.dot_product_attention(query, key, value, mask=visible)
        x += linear(f"{layer}.mix", attended.reshape(x.shape))
        x += linear(f"{layer}.down", jax.nn.gelu(linear(f"{layer}.up", _norm(x))))
    # By tokens, so that a last window of one word does not count like a full one.
    pooled = (_norm(x) * counts).sum(1) / jnp.maximum(sizes, 1)[:, None]
    return linear("output", pooled)[:, 0]


def _norm(x: jax.Array) -> jax.Array:
    """RMS norm. A linear map follows each, so a gain of its own would add nothing."""
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-8)
