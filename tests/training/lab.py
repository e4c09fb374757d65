"""What a lab would write: a model and an optimiser of its own. They compile in a fraction of GrugMoE's time."""

import json
import random
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import Mock

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

from marin_dagster.core import plan
from marin_dagster.data import Ingest, Tokenize, Tokenizer
from marin_dagster.models import GrugMoe, ModelConfig
from marin_dagster.models.base import Aux, LanguageModel
from marin_dagster.training import MuonH, Optimizer, Train
from marin_dagster.training.feed import Feed
from marin_dagster.training.metrics import read_metrics


@dataclass(frozen=True, kw_only=True)
class Bigram(ModelConfig):
    breaks_at: int | None = None  # The step whose activations are NaN.

    def init(self, *, key):
        weights = 0.1 * jax.random.normal(key, (2, self.vocab_size, self.width))
        return BigramModel(self, weights[0], weights[1].T, jnp.zeros((), jnp.int32))

    def flops_per_token(self):
        return 2 * self.width * self.vocab_size

    def parameter_count(self):
        return 2 * self.width * self.vocab_size


class BigramModel(LanguageModel):
    config: Bigram = eqx.field(static=True)
    embedding: jax.Array
    head: jax.Array
    steps_taken: jax.Array

    def hidden(self, tokens, segment_ids, *, dtype, training):
        poison = jnp.where(self.steps_taken + 1 == (self.config.breaks_at or -1), jnp.nan, 0)
        return (self.embedding[tokens] + poison).astype(dtype), Aux({}, self.steps_taken + 1)

    def head_matrix(self):
        return self.head

    def after_step(self, aux):
        return BigramModel(self.config, self.embedding, self.head, aux.state)

    def parameter_groups(self):
        return BigramModel(self.config, "vector", "head", "state")


@dataclass(frozen=True, kw_only=True)
class Sgd(Optimizer):
    learning_rate: float

    def peak_learning_rate(self, run):
        return self.learning_rate

    def transform(self, run, groups):
        return optax.sgd(self.schedule(run, self.learning_rate), momentum=0.9)


def token_cache(folder, name="words", *, seed=0, vocab_size=300, tokenizer=None):
    """Sentences from a small grammar, which a few steps are enough to start learning."""
    rng = random.Random(seed)
    slots = ["the a every", "cat dog heron otter", "sees follows avoids", "rivers stones shadows lanterns"]
    texts = [" ".join(rng.choice(slot.split()) for slot in slots * rng.randint(2, 9)) + "." for _ in range(200)]
    file = folder / f"{name}.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    documents = Ingest(name, source=str(file))
    tokenizer = tokenizer or Tokenizer.bpe(f"{name}-tokenizer", documents=[documents], vocab_size=vocab_size)
    return Tokenize(f"{name}-tokens", documents=documents, tokenizer=tokenizer)


def bigram_run(data, **overrides):
    """12 steps of 64 tokens."""
    model = Bigram(vocab_size=320, seq_len=16, width=8)
    return Train("bigram", **{"model": model, "data": data, "tokens": 768, "batch_size": 4, **overrides})


def grug_run(data, **overrides):
    """24 steps of 128 tokens, with checkpoints after 8 and 16."""
    model = GrugMoe.cpu(32, vocab_size=320, seq_len=32, window=8, experts=4)
    optimizer = MuonH(learning_rate=0.03, adam_learning_rate=0.01)
    settings = {"model": model, "tokens": 3072, "batch_size": 4, "optimizer": optimizer, "checkpoint_every": 1024}
    return Train("grug", data=data, **{**settings, **overrides})


class Fault(Exception):
    pass


@contextmanager
def in_loader(step, action):
    """Calls `action` when that step's batch is loaded, which is a few steps ahead of training."""
    real = Feed.rows

    def rows(feed, taken, wanted):
        if taken == step - 1:
            action()
        return real(feed, taken, wanted)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Feed, "rows", rows)
        yield


@contextmanager
def loader_fails_in(step):
    with in_loader(step, Mock(side_effect=Fault)), pytest.raises(Fault):
        yield


def children(run, store):
    return store.children(plan([run], store)[-1].key, run.name)


def mathematics(artifact):
    timings = ("tokens_per_second", "data_wait_seconds")
    return [{name: value for name, value in row.items() if name not in timings} for row in read_metrics(artifact)]


def losses(artifact):
    return [row["loss"] for row in read_metrics(artifact)]
