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
    weighted = [(ctx.input(cache), float(weight)) for cache, weight in train.mixture.items() if weight > 0]
    # Neither names nor the order of the dict are in the key, so neither may decide the order of the data.
    weighted.sort(key=lambda pair: (pair[0].digest, pair[1]))
    components = [(artifact, TokenCache(artifact), weight) for artifact, weight in weighted]

    first, first_cache, _ = components[0]
    for artifact, cache, _ in components:
        if cache.tokenizer_digest != first_cache.tokenizer_digest:
            raise UserError(
                f"{train.name} mixes {first.name} and {artifact.name}, which were made with different tokenizers. "
                "Tokenize all of its data with the same one."
            )
    tokenizer = TextTokenizer.load(first.path / "tokenizer")
    if tokenizer.vocab_size > train.model.vocab_size:
        raise UserError(
            f"The tokenizer of {first.name} has {tokenizer.vocab_size:,} tokens, but the model of {train.name} has "
            f"room for {train.model.vocab_size:,}. Give the model vocab_size={tokenizer.vocab_size}."
        )

    loader = MixtureLoader(
        [(cache, weight) for _, cache, weight in components], seq_len=int(train.model.seq_len), seed=int(train.seed)
    )
    tokens_per_weight = train.size.tokens / sum(weight for _, weight in weighted)
    epochs = {artifact.name: weight * tokens_per_weight / cache.num_tokens for artifact, cache, weight in components}
    return Mixture(loader=loader, tokenizer=tokenizer, epochs=epochs)
