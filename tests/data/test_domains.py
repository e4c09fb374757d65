import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score
from tokenizers import Tokenizer, models, pre_tokenizers

from marin_dagster import DomainModel, Domains, StaticEmbedding, Store, TermEmbedding, UserError, launch
from marin_dagster.data.domains.kmeans import balance
from tests.data.dedup.planting import WORDS

VOCABULARY = list(dict.fromkeys(word for word in WORDS if len(word) > 3))[:250]


def about(topics, seed=0):
    """A text for each topic's number. Half of its words are common to all."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(VOCABULARY[200:] + VOCABULARY[50 * n : 50 * n + 50], k=60)) for n in topics]


TOPICS = [n % 4 for n in range(200)]


@pytest.mark.parametrize("centres", [None, 16])
def test_topics_are_found_whatever_the_shards(centres, any_store, records, table, tmp_path, small_shards):
    step = Domains("domains", documents=records(about(TOPICS)), count=4, centres=centres, embedding=TermEmbedding(8))
    whole = launch.build(step, Store(tmp_path / "whole"), inline=True)
    domains = table(whole, "attributes")["domain"]
    assert adjusted_rand_score(TOPICS, domains) == 1
    assert set(whole.metrics["domains"][str(domains[0])]["terms"]) <= set(VOCABULARY[:50])
    small_shards()
    assert launch.build(replace(step, workers=2), any_store, inline=True).digest == whole.digest


def test_no_domain_passes_the_bound(build, records):
    step = Domains("domains", documents=records(about([0] * 850 + [1, 2, 3] * 50)), count=4, max_imbalance=None)
    assert build(step).result["imbalance"] > 1.6
    assert build(replace(step, max_imbalance=1.3)).result["imbalance"] <= 1.3
    assert build(replace(step, max_imbalance=1.5, sample=300)).result["imbalance"] <= 1.5


def test_a_model_gives_other_documents_the_same_domains(build, records, table):
    fitted = records(about(TOPICS))
    model = DomainModel("model", documents=fitted, count=4)
    first = table(build(Domains("first", documents=fitted, model=model)), "attributes")["domain"]
    later = table(build(Domains("later", documents=records([*about(range(4), 1), "?"]), model=model)), "attributes")
    assert later["domain"][:4].equals(first[:4])
    with pytest.raises(UserError, match="count is fixed by `model`"):
        Domains("later", documents=fitted, model=model, count=8)
    with pytest.raises(UserError, match=r"count is 40, but .* has 3 documents"):
        build(Domains("few", documents=records("abc")))


def test_a_static_model_is_used_and_kept(build, records, table, tmp_path):
    from model2vec import StaticModel

    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate([*VOCABULARY, "[UNK]"])}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    # To this model, topics 0 and 1 mean the same, and so do 2 and 3.
    vectors = np.eye(4, dtype=np.float32)[np.arange(251) // 100]
    StaticModel(vectors, tokenizer, config={}).save_pretrained(tmp_path / "static")
    raw, embedding = records(about(TOPICS)), StaticEmbedding.pretrained(tmp_path / "static")
    fitted = build(Domains("domains", documents=raw, count=2, embedding=embedding, workers=2))
    assert adjusted_rand_score([n // 2 for n in TOPICS], table(fitted, "attributes")["domain"]) == 1
    (tmp_path / "static/model.safetensors").unlink()
    assert table(build(Domains("again", documents=raw, model=fitted)), "attributes").equals(table(fitted, "attributes"))


@settings(max_examples=30)
@given(st.integers(0, 999), st.integers(2, 6))
def test_offsets_keep_the_limit_and_alone_decide_the_labels(seed, count):
    rng = np.random.default_rng(seed)
    scores = (rng.integers(0, 1 << 20, (120, count)) + rng.integers(0, 1 << 20, count)).astype(np.int32)
    offsets, labels = balance(scores, limit := 150 // count)
    assert np.bincount(labels).max() <= limit
    assert np.array_equal(labels, (scores - offsets).argmax(axis=1))
