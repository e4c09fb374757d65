"""A classifier's files, and the scorer that they make."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from functools import partial

import numpy as np
import safetensors.numpy

from marin_dagster.core import Context, StorePath
from marin_dagster.data.quality import ngrams
from marin_dagster.data.quality.configs import HashedNgrams, PooledTransformer
from marin_dagster.data.tokenizer import TextTokenizer


def fit_classifier(
    ctx: Context, config: HashedNgrams | PooledTransformer, texts: Iterable[str], labels: np.ndarray, seed: int
) -> None:
    """Writes all that `load_classifier` needs under `ctx.out`."""
    settings = {field.name: getattr(config, field.name) for field in fields(config)}
    if isinstance(config, HashedNgrams):
        settings |= {"model": "hashed-ngrams"}
        arrays = ngrams.fit(ctx, config, texts, labels)
    else:
        from marin_dagster.data.quality import transformer

        tokenizer = None
        if config.tokenizer is not None:
            tokenizer = TextTokenizer.load(ctx.input(config.tokenizer).path / "tokenizer")
            tokenizer.save(ctx.out / "tokenizer")
        settings |= {"model": "pooled-transformer", "tokenizer": tokenizer is not None}
        arrays = transformer.fit(ctx, config, tokenizer, texts, labels, seed)
    (ctx.out / "model.json").write_text(json.dumps(settings, indent=1, sort_keys=True))
    (ctx.out / "model.safetensors").write_bytes(safetensors.numpy.save(arrays))


def load_classifier(folder: StorePath) -> Callable[[Sequence[str]], np.ndarray]:
    """A function from one or more texts to their scores."""
    settings = json.loads((folder / "model.json").read_text())
    arrays = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    if settings.pop("model") == "hashed-ngrams":
        return partial(ngrams.score, HashedNgrams(**settings), arrays)
    from marin_dagster.data.quality import transformer

    tokenizer = TextTokenizer.load(folder / "tokenizer") if settings.pop("tokenizer") else None
    return transformer.Scorer(PooledTransformer(**settings), tokenizer, arrays)


def save_seen(folder: StorePath, texts: np.ndarray) -> None:
    """The hashes of the texts that it was trained on, which no later measurement may use."""
    (folder / "seen.safetensors").write_bytes(safetensors.numpy.save({"texts": np.unique(texts)}))


def load_seen(folder: StorePath) -> np.ndarray:
    return safetensors.numpy.load((folder / "seen.safetensors").read_bytes())["texts"]
