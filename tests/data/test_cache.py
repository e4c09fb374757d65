import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers

from marin_dagster.core import Output, Store, UserError, step
from marin_dagster.data import ExactDedup, Holdout, Ingest, Tokenize, Tokenizer, cache_writer
from marin_dagster.data.cache import TokenCache
from marin_dagster.data.loader import MixtureLoader
from marin_dagster.launch import build as build_in

# A change here means that a kind's output changed: bump its version along with the digest.
GOLDEN = {
    ("ingest", 1): "50a18e10b34dfd31ca41147140cff231809b1afef0aa1ed386729a9ed19747ae",
    ("exact-dedup", 1): "cac15c4f9f9fdc85be3dd7301009415b7baf9948bd5a5504da26415cc6d922a1",
    ("holdout", 1): "83e39704c7e52b9f38fb527af42f5b821c6c07568927a2d97b0131ac6aa281c3",
    ("bpe-tokenizer", 1): "c97a69261948187fb3563abdcbb5e3cfd42e7a0921601cbb9fb50defce4e3bf7",
    ("tokenize", 1): "336fe6389478c41712f251c2b76d5a177c2be9edf7b091776d8b38a5f337ed12",
    ("pretrained-tokenizer", 1): "1c26f377cfa38a745371022551fd6a33f4c6939714b8a3dfb1f284a0776a75a5",
}


def whole_path(raw):
    unique = ExactDedup("unique", inputs=[raw, raw])
    train, _ = Holdout.split("split", unique, fraction=0.2)
    bpe = Tokenizer.bpe("bpe", [train], 300, sample_bytes=2000)
    return [raw, unique, train, bpe, Tokenize("tokens", documents=train, tokenizer=bpe)]


def word_tokenizer(words, unknown):
    backend = Backend(models.WordLevel({word: index for index, word in enumerate(words)}, unknown))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return backend


def test_golden_digests(build, dataset, texts, tokenizer_folder):
    pretrained = Tokenizer.pretrained(tokenizer_folder(tokenizer_config={"bos_token": "<s>"}))
    steps = [*whole_path(dataset([*texts, " "], split_bytes=100)), pretrained]
    assert {(step.kind, step.version): build(step).digest for step in steps} == GOLDEN


@pytest.mark.parametrize(("bos_token", "opening"), [("<s>", [256]), ("", [])])
def test_a_cache_holds_its_documents(build, dataset, texts, tokenizer_folder, small_shards, bos_token, opening):
    small_shards()
    tokenizer = Tokenizer.pretrained(tokenizer_folder(), bos_token=bos_token)
    cache = TokenCache(build(Tokenize("tokens", documents=dataset(texts), tokenizer=tokenizer)))
    documents = list(cache.documents())
    assert [(row["source_id"], row["text"], row["bytes"]) for row in documents] == [
        (f"d{index}", text, len(text.encode())) for index, text in enumerate(texts)
    ]
    assert [row["tokens"] for row in documents] == [[*opening, *cache.tokenizer.encode(text), 257] for text in texts]

    stream = [token for row in documents for token in row["tokens"]]
    assert (cache.num_documents, cache.num_tokens, cache.num_bytes) == (40, len(stream), len("".join(texts).encode()))
    assert cache.token_counts().tolist() == np.bincount(stream).tolist()
    assert cache.tokenizer_digest == cache.tokenizer.digest
    for start in range(0, len(stream) + 1, 97):
        for stop in (start, min(start + 700, len(stream)), len(stream)):
            assert cache.read(start, stop).tolist() == stream[start:stop]
    with pytest.raises(IndexError):
        cache.read(0, len(stream) + 1)


@pytest.mark.parametrize(("vocab_size", "width"), [(65536, 2), (65537, 4)])
def test_the_highest_ids_round_trip(build, dataset, tokenizer_folder, vocab_size, width):
    backend = word_tokenizer(["</s>", *(f"w{index}" for index in range(1, vocab_size))], "w1")
    tokenizer = Tokenizer.pretrained(tokenizer_folder(backend, specials=["</s>"]))
    documents = dataset([f"w65535 w{vocab_size - 1}"])
    cache = TokenCache(build(Tokenize("tokens", documents=documents, tokenizer=tokenizer)))
    assert (cache.dtype.itemsize, cache.read(0, 3).tolist()) == (width, [65535, vocab_size - 1, 0])


def test_text_that_encodes_to_a_marker_is_refused(build, dataset, tokenizer_folder):
    tokenizer = Tokenizer.pretrained(tokenizer_folder(word_tokenizer(["</s>", "known"], "</s>"), specials=["</s>"]))
    with pytest.raises(UserError, match="document 'd1' encodes to '</s>'"):
        build(Tokenize("tokens", documents=dataset(["known", "known strange"]), tokenizer=tokenizer))


def test_the_digest_ignores_workers_and_shards(dataset, texts, tokenizer_folder, tmp_path, small_shards):
    inputs = {"documents": dataset(texts), "tokenizer": Tokenizer.pretrained(tokenizer_folder())}
    one = build_in(Tokenize("one", **inputs), Store(tmp_path / "one"), inline=True)
    small_shards()
    two = build_in(Tokenize("two", **inputs, workers=2), Store(tmp_path / "two"), inline=True)
    assert len(two.files) > len(one.files)
    assert two.digest == one.digest
    assert list(TokenCache(two).documents()) == list(TokenCache(one).documents())


def test_finished_shards_survive_a_failure(build, dataset, texts, tokenizer_folder, small_shards, monkeypatch):
    small_shards()
    inputs = {"documents": dataset(texts), "tokenizer": Tokenizer.pretrained(tokenizer_folder())}
    whole, write, written = build(Tokenize("whole", **inputs, salt="whole")), cache_writer.write_token_shard, []

    def fail_once(*arguments):
        written.append(write(*arguments))
        if len(written) == 3:
            raise OSError("disk full")
        return written[-1]

    monkeypatch.setattr(cache_writer, "write_token_shard", fail_once)
    with pytest.raises(Exception, match="disk full"):
        build(Tokenize("tokens", **inputs))
    resumed = build(Tokenize("tokens", **inputs))
    assert (resumed.digest, resumed.metrics["resumed_shards"]) == (whole.digest, 2)
    assert len(written) == 1 + sum(name.startswith("tokens/") for name in whole.files)
    assert TokenCache(resumed).token_counts().tolist() == TokenCache(whole).token_counts().tolist()


def test_rows_and_tokens_are_counted_by_source(build, tmp_path, tokenizer_folder):
    records = [{"text": "abc", "source": "web"}, {"text": "de"}, {"text": "fghi", "source": "web"}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    documents = Ingest("notes", source=tmp_path / "in.jsonl")
    cache = build(Tokenize("tokens", documents=documents, tokenizer=Tokenizer.pretrained(tokenizer_folder())))
    assert cache.metrics["sources"] == {
        "notes": {"read": 1, "kept": 1, "removed": {}, "tokens": 3},
        "web": {"read": 2, "kept": 2, "removed": {}, "tokens": 9},
    }
    index = pq.ParquetFile(cache.path.local / "index/part-000000.parquet").read()
    assert index["source"].to_pylist() == ["web", "notes", "web"]


def test_an_empty_dataset_is_refused(build, tokenizer_folder):
    @step(produces="documents", version=1)
    def nothing(ctx):
        return Output(content="nothing", result={"documents": 0, "bytes": 0})

    tokenizer, empty = Tokenizer.pretrained(tokenizer_folder()), nothing("empty")
    for declared in (Tokenize("tokens", documents=empty, tokenizer=tokenizer), Tokenizer.bpe("bpe", empty)):
        with pytest.raises(UserError, match="There are no documents in empty"):
            build(declared)


def test_a_shortened_shard_is_never_read_as_good(build, dataset, texts):
    artifact = build(whole_path(dataset(texts))[-1])
    cache, shard = TokenCache(artifact), (artifact.path / "tokens/part-000000.bin").local
    content = shard.read_bytes()
    shard.unlink()
    shard.write_bytes(content[:-2])
    with pytest.raises(UserError, match="shorter than its ledger"):
        cache.read(0, cache.num_tokens)


@pytest.mark.integration
def test_the_whole_path_on_s3_equals_the_local_one(build, s3_store, dataset, texts, tmp_path, small_shards):
    small_shards()
    raw = dataset(texts, files=3)
    local = [build(step) for step in whole_path(raw)]
    bucket = s3_store.root / "incoming"
    (bucket / "jsonl").upload(tmp_path / raw.name)
    steps = whole_path(Ingest("raw", source=f"{bucket.url}/jsonl/*.jsonl", workers=2))
    remote = [build_in(step, s3_store, inline=True) for step in steps]
    assert [artifact.digest for artifact in remote] == [artifact.digest for artifact in local]

    here, there = TokenCache(local[-1]), TokenCache(remote[-1])
    assert not there.is_local
    assert list(there.documents()) == list(here.documents())
    np.testing.assert_equal(*(MixtureLoader([(cache, 1)], seq_len=16, seed=0).batch(5, 60) for cache in (here, there)))

    pinned = build(Tokenizer.pretrained((remote[-1].path / "tokenizer").url))
    assert pinned.digest == local[-2].digest
    parquet = build(Ingest("again", source=(remote[0].path / "documents").url))
    assert parquet.result == local[0].result
