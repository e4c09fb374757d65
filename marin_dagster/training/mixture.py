"""A run's token caches, checked against each other and against the model."""

from dataclasses import dataclass

from marin_dagster.core import Context, UserError
from marin_dagster.data.cache import TokenCache
from marin_dagster.data.loader import MixtureLoader
from marin_dagster.data.tokenizer import TextTokenizer
from marin_dagster.training.train import Train


@dataclass(frozen=True, kw_only=True)
class Mixture:
    loader: MixtureLoader
    tokenizer: TextTokenizer
    epochs: dict[str, float]  # Passes over each cache in the whole run, by its name.


def open_mixture(train: Train, ctx: Context) -> Mixture:
    components = [(TokenCache(ctx.input(cache)), weight) for cache, weight in train.mixture.items()]
    # The loader refuses mixed tokenizers, and orders the caches by digest.
    loader = MixtureLoader(components, seq_len=train.model.seq_len, seed=int(train.seed))
    first = loader.caches[0]
    if first.vocab_size > train.model.vocab_size:
        raise UserError(
            f"The tokenizer of {first.name} has {first.vocab_size:,} tokens, but the model of {train.name} has "
            f"room for {train.model.vocab_size:,}. Give the model vocab_size={first.vocab_size}."
        )
    sequences = train.steps * train.sequences_per_step
    shares = zip(loader.caches, loader.weights, loader.sequences_per_epoch, strict=True)
    epochs = {cache.name: weight * sequences / per_epoch for cache, weight, per_epoch in shares}
    return Mixture(loader=loader, tokenizer=first.tokenizer, epochs=epochs)
