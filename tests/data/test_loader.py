import math
from collections import Counter
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marin_dagster.core import UserError
from marin_dagster.data import Tokenize, Tokenizer
from marin_dagster.data.cache import TokenCache
from marin_dagster.data.loader import Cursor, DataPosition, MixtureLoader
from marin_dagster.data.order import Interleaving, permute

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=50)
BOS, EOS = 256, 257


@pytest.fixture
def cache_of(build, dataset, tokenizer_folder):
    folder = tokenizer_folder()

    def cache_of(texts, bos_token=""):
        documents, tokenizer = dataset(texts), Tokenizer.pretrained(folder, bos_token=bos_token)
        return TokenCache(build(Tokenize(f"{documents.name}-tokens", documents=documents, tokenizer=tokenizer)))

    return cache_of


@seeded
@given(st.integers(1, 300), st.text(max_size=3))
def test_permute_is_a_bijection(size, key):
    assert sorted(permute(index, size, key) for index in range(size)) == list(range(size))


def test_permute_shuffles_evenly():
    firsts = Counter((permute(0, 5, str(key)), permute(1, 5, str(key))) for key in range(4000))
    assert len(firsts) == 20
    assert 150 < min(firsts.values()) <= max(firsts.values()) < 250
    order = [permute(index, 5000, "key") for index in range(5000)]
    assert abs(np.corrcoef(order, range(5000))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


@seeded
@given(st.lists(st.integers(1, 1000), min_size=1, max_size=12), st.integers(0, 10**15), st.integers(1, 400))
def test_any_window_tracks_the_weights_and_skips_nothing(weights, start, length):
    interleaving = Interleaving([Fraction(weight) for weight in weights], "key")
    draws = [interleaving.locate(position) for position in range(start, start + length)]
    for component, weight in enumerate(weights):
        drawn = [number for owner, number in draws if owner == component]
        assert abs(len(drawn) - length * Fraction(weight, sum(weights))) <= math.ceil(math.log2(len(weights)))
        assert set(np.diff(drawn)) <= {1}


def test_a_weight_of_one_in_100_000_is_sampled_at_that_rate(cache_of):
    rare, common = cache_of(["r" * 30]), cache_of(["c" * 30])
    loader = MixtureLoader([(rare, 1e-5), (common, 0.99999)], seq_len=30, seed=0)
    counts = Counter(loader._interleaving.locate(position)[0] for position in range(300_000))
    assert counts[loader.caches.index(rare)] == 3


def test_the_order_is_fixed_for_ever_even_at_a_trillion_tokens():
    # The loader needs a cache's sizes alone to order it, and no test can write a cache this large.
    sizes = {"num_tokens": 10**12, "bos_id": None, "eos_id": 0, "tokenizer_digest": "t"}
    caches = [(SimpleNamespace(digest=digest, **sizes), weight) for digest, weight in (("a", 1), ("b", 2))]
    loader = MixtureLoader(caches, seq_len=128, seed=7)
    located = [loader.locate(position) for position in (0, 1, 2, 10**13)]
    assert [(component, first / 128) for component, [(first, _)] in located] == [
        (1, 5799134135),
        (0, 4538165476),
        (1, 1470686802),
        (0, 6507955796),
    ]


@pytest.mark.parametrize("bos_token", ["", "<s>"])
def test_each_epoch_holds_every_sequence_once_in_a_new_order(cache_of, texts, bos_token, small_shards):
    small_shards()
    cache = cache_of(texts, bos_token)
    loader = MixtureLoader([(cache, 1)], seq_len=16, seed=0)
    [size] = loader.pieces_per_epoch
    targets = cache.read(1 if bos_token else 0, cache.num_tokens)
    assert 0 <= len(targets) - size * 16 < 16
    first, second = (loader.batch(epoch * size, size).targets.tolist() for epoch in (0, 1))
    assert sorted(first) == sorted(second) == sorted(targets[: size * 16].reshape(size, 16).tolist())
    assert first != second
    assert first != MixtureLoader([(cache, 1)], seq_len=16, seed=1).batch(0, size).targets.tolist()


def test_without_bos_the_eos_before_a_document_opens_its_segment(cache_of):
    cache = cache_of(["ab", "c"])
    a, b, c = cache.tokenizer.encode("abc")
    batch = MixtureLoader([(cache, 1)], seq_len=5, seed=0).batch(0, 1)
    assert [array[0].tolist() for array in batch] == [
        [EOS, a, b, EOS, c],
        [a, b, EOS, c, EOS],
        [0, 0, 0, 1, 1],
        [1] * 5,
    ]
    assert [array.dtype for array in batch] == [np.int32, np.int32, np.int32, np.float32]


def test_a_bos_opens_its_segment_and_is_never_a_trained_target(cache_of):
    cache = cache_of(["ab", "c"], "<s>")
    a, b, c = cache.tokenizer.encode("abc")
    assert [array[0].tolist() for array in MixtureLoader([(cache, 1)], seq_len=6, seed=0).batch(0, 1)] == [
        [BOS, a, b, EOS, BOS, c],
        [a, b, EOS, BOS, c, EOS],
        [0, 0, 0, 0, 1, 1],
        [1, 1, 1, 0, 1, 1],
    ]


def test_data_depends_on_neither_batch_size_nor_how_the_mixture_is_written(cache_of, texts):
    a, b, unused = cache_of(texts[:20]), cache_of(texts[20:]), cache_of(["short"])
    whole = MixtureLoader([(a, 1), (b, 3)], seq_len=8, seed=3).batch(0, 300)
    for mixture in ([(b, 0.3), (a, 0.1)], [(b, 1), (unused, 0), (a, 1), (cache_of(texts[20:]), 2)]):
        parts = [MixtureLoader(mixture, seq_len=8, seed=3).batch(*span) for span in ((0, 7), (7, 0), (7, 293))]
        np.testing.assert_equal([np.concatenate(arrays) for arrays in zip(*parts, strict=True)], list(whole))


def test_bad_mixtures_are_refused(cache_of):
    cache = cache_of(["nine byte"])
    for weight in (-1, float("nan"), float("inf"), "1", None):
        with pytest.raises(UserError, match=f"The weight of {cache.name} is"):
            MixtureLoader([(cache, weight)], seq_len=4, seed=0)
    for mixture in ([], [(cache, 0)]):
        with pytest.raises(UserError, match="mixture is empty"):
            MixtureLoader(mixture, seq_len=4, seed=0)
    with pytest.raises(UserError, match="10 tokens, too few for one sequence of 11"):
        MixtureLoader([(cache, 1)], seq_len=11, seed=0)
    with pytest.raises(UserError, match="different tokenizers"):
        MixtureLoader([(cache, 1), (cache_of(["nine byte"], "<s>"), 1)], seq_len=4, seed=0)


@pytest.mark.parametrize("bos_token", ["", "<s>"])
@settings(max_examples=25)
@given(
    legs=st.lists(st.tuples(st.integers(1, 40), st.integers(0, 9), st.integers(0, 3), st.integers(1, 3)), max_size=4)
)
def test_no_change_of_length_or_mixture_skips_or_repeats_a_target(cache_of, texts, bos_token, legs):
    caches = [cache_of(texts, bos_token), cache_of(texts[::-1], bos_token)]
    position, read = DataPosition(), {cache.digest: [] for cache in caches}
    for seq_len, count, *weights in [(8, 4, 1, 1), *legs]:
        loader = MixtureLoader(list(zip(caches, weights, strict=True)), seq_len=seq_len, seed=0, start=position)
        batch = loader.batch(position.sequences, count)
        for row, pairs in enumerate(np.stack([batch.tokens, batch.targets], axis=-1).tolist()):
            read[loader.caches[loader.locate(position.sequences + row)[0]].digest] += pairs
        position = DataPosition.from_json(loader.position_at(position.sequences + count).to_json())
    for cache in caches:
        pairs = read[cache.digest]
        unbroken = MixtureLoader([(cache, 1)], seq_len=8, seed=0).batch(0, len(pairs) // 8 + 1)
        assert pairs == np.stack([unbroken.tokens, unbroken.targets], axis=-1).reshape(-1, 2)[: len(pairs)].tolist()


@given(pieces=st.integers(1, 30), legs=st.lists(st.tuples(st.integers(0, 90), st.integers(0, 3)), max_size=5))
def test_new_seeds_keep_what_was_read_and_each_epoch_whole(pieces, legs):
    cursor = Cursor(0, 8, 0)
    for targets, seed in legs:
        before = cursor._replace(targets=cursor.targets + targets)
        cursor = before.with_seed(seed)
        for begun in range(-(-cursor.targets // 8)):
            assert cursor.piece_at(begun, pieces, "digest") == before.piece_at(begun, pieces, "digest")
    for epoch in range(60 // pieces + 1):
        order = [cursor.piece_at(epoch * pieces + index, pieces, "digest") for index in range(pieces)]
        assert sorted(order) == list(range(pieces))


def test_a_document_never_runs_across_two_pieces(cache_of):
    cache = cache_of(["abcdefghijklmnopqrstuvwxyz" * 9])
    batch = MixtureLoader([(cache, 1)], seq_len=10, seed=0, shuffle_len=4).batch(0, 2)
    assert batch.segment_ids.tolist() == [[0] * 4 + [1] * 4 + [2] * 2, [0] * 2 + [1] * 4 + [2] * 4]
    together = MixtureLoader([(cache, 1)], seq_len=4, seed=0, shuffle_len=8).batch(0, 2)
    assert together.tokens[1, 0] == together.targets[0, -1]
