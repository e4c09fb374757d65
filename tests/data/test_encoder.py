import json
import random
import string
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers, trainers
from tokenizers import Tokenizer as Backend
from tokenizers import pre_tokenizers as pre

from marin_dagster.core import UserError
from marin_dagster.data import Ingest, Tokenize, Tokenizer, read_documents
from marin_dagster.data.cache import TokenCache
from marin_dagster.data.cuts import Cuts
from marin_dagster.data.encoder import PieceEncoder
from marin_dagster.data.tables import string_array
from marin_dagster.data.tokenizer import TextTokenizer

ATOMS = [
    *"aeKsStdZ019'''.<=->_;`  \t\r\n\n\x00\x0b\x0c\x1c\x1f\x7f",
    *"\x85\xa0\u1680\u180e\u2000\u2003\u200b\u2028\u2029\u202f\u205f\u3000\ufeff",
    *"\u0301\u0338\u212a\u037e\u1fef\u017f\u03a3\u0130\u00a8\u1100\u1161\u0663\u00b2\u2167é▁р狐。\U0001f600\U00011f04",
    *["'re", "'ll", "  ", "\r\n", "123", "</s>", "<tool>", "a-b", "K a", "-é"],
]
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTES = pre.ByteLevel(add_prefix_space=False)


def split(pattern):
    return pre.Sequence([pre.Split(Regex(pattern), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)])


# The pre-tokenizer, the normalizer, ordinary added tokens, and whether there are safe cuts.
DEFINITIONS = {
    "gpt-2": (BYTES, None, [], True),
    "prefix space": (pre.ByteLevel(add_prefix_space=True), None, ["<tool>"], True),
    "smollm": (pre.Sequence([pre.Digits(individual_digits=True), BYTES]), None, [], True),
    "neox": (BYTES, normalizers.NFC(), ["  ", "   ", "a-b", "s>a"], True),
    "llama 3": (split(LLAMA_3), None, [], True),
    "qwen": (split(LLAMA_3.replace("{1,3}", "")), normalizers.NFC(), [AddedToken("K a", normalized=False)], True),
    "metaspace": (pre.Metaspace(prepend_scheme="first"), None, ["<tool>"], True),
    "bert": (pre.BertPreTokenizer(), normalizers.BertNormalizer(), [], True),
    "whitespace": (pre.Whitespace(), normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()]), [], True),
    "unsplit metaspace": (pre.Metaspace(split=False), None, [], False),
    "no regex": (pre.ByteLevel(add_prefix_space=False, use_regex=False), None, [], False),
    "another regex": (split(r"\S+ ?"), None, [], False),
    "prepend": (BYTES, normalizers.Prepend("▁"), [], False),
    "greedy token": (BYTES, None, [AddedToken("<tool>", rstrip=True)], False),
    "composed token": (BYTES, normalizers.NFC(), ["-é"], False),
    "kelvin token": (BYTES, normalizers.NFC(), ["K a"], False),
}


def hostile(seed, count):
    generator = random.Random(seed)
    return ["".join(generator.choices(ATOMS, k=generator.randrange(30))) for _ in range(count)]


def memorising(name, texts):
    """Each word of these texts is one token, so that any other split shows."""
    pre_tokenizer, normalizer, added, _ = DEFINITIONS[name]
    backend = Backend(models.WordLevel(unk_token="?"))
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    backend.train_from_iterator(
        texts, trainers.WordLevelTrainer(vocab_size=10**6, special_tokens=["?"], show_progress=False)
    )
    backend.add_special_tokens(["</s>"])
    backend.add_tokens(added)
    backend.encode_special_tokens = True
    return backend


def assert_same_tokens(backend, texts):
    tokenizer = TextTokenizer(backend.to_str(), eos_token="</s>")
    encoder = PieceEncoder(tokenizer)
    wanted = [row.ids for row in backend.encode_batch_fast(texts, add_special_tokens=False)]
    array = string_array([text.encode() for text in texts])
    for skipped in (0, 1):  # The second time, its pieces are known.
        found = [np.frombuffer(row, tokenizer.dtype).tolist() for row in encoder.encode(array[skipped:])]
        assert [text for text, a, b in zip(texts[skipped:], found, wanted[skipped:], strict=True) if a != b] == []


@pytest.mark.parametrize("name", DEFINITIONS)
def test_pieces_give_the_librarys_tokens(name, monkeypatch):
    monkeypatch.setattr("marin_dagster.data.encoder.WINDOW_BYTES", 1001)
    monkeypatch.setattr("marin_dagster.data.encoder._KNOWN_PIECES", 3000)
    has_cuts = DEFINITIONS[name][-1]
    texts = hostile(name, 1500 if has_cuts else 50)
    backend = memorising(name, texts)
    assert bool(Cuts(json.loads(backend.to_str()))) == has_cuts
    assert_same_tokens(backend, texts)


@settings(max_examples=60)
@given(
    st.sampled_from([name for name, definition in DEFINITIONS.items() if definition[-1]]),
    st.lists(st.lists(st.sampled_from(ATOMS) | st.characters(codec="utf-8")).map("".join), min_size=1),
)
def test_any_unicode_gives_the_librarys_tokens(name, texts):
    assert_same_tokens(memorising(name, texts), texts)


def test_a_text_that_cannot_be_cut_has_a_limit(build, dataset, tokenizer_folder, monkeypatch):
    monkeypatch.setattr("marin_dagster.data.encoder.WINDOW_BYTES", 100)
    monkeypatch.setattr("marin_dagster.data.encoder.LONGEST_PIECE_BYTES", 1000)
    tokenizer, texts = Tokenizer.pretrained(tokenizer_folder()), ["some words " * 500, "x" * 1000]
    assert build(Tokenize("fine", documents=dataset(texts), tokenizer=tokenizer)).result["tokens"] == 6502
    with pytest.raises(UserError, match=r"Document 'd2' has more than .* split_bytes"):
        build(Tokenize("long", documents=dataset([*texts, "x" * 1001]), tokenizer=tokenizer))


def test_a_marker_that_is_an_ordinary_token_stays_out_of_the_text(build, dataset, tokenizer_folder):
    folder = tokenizer_folder(specials=[])
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["</s>"])
    backend.save(str(folder / "tokenizer.json"))
    texts = ["plain", "one </s> two</s>", "plain again"]
    cache = TokenCache(build(Tokenize("tokens", documents=dataset(texts), tokenizer=Tokenizer.pretrained(folder))))
    assert [row["tokens"][:-1] for row in cache.documents()] == cache.tokenizer.encode_batch(texts)
    assert cache.token_counts()[cache.eos_id] == 3


@pytest.mark.integration
@pytest.mark.parametrize("source", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "bpe"])
def test_real_text_gives_the_librarys_tokens(build, dataset, shared_data, source):
    corpus = build(Ingest("corpus", source=shared_data / "corpus"))
    texts = [document["text"] for number, document in enumerate(read_documents(corpus)) if number % 40 == 0]
    texts += [text for text in hostile(source, 2000) if text.strip()]
    documents = dataset(texts)
    tokenizer = Tokenizer.bpe("bpe", documents, 4096) if source == "bpe" else Tokenizer.pretrained(source)
    cache = TokenCache(build(Tokenize("tokens", documents=documents, tokenizer=tokenizer)))
    opening = int(cache.bos_id is not None)
    assert [row["tokens"][opening:-1] for row in cache.documents()] == cache.tokenizer.encode_batch(texts)


@pytest.mark.integration
def test_a_document_of_64_mib_takes_under_2_gb(build, store, tmp_path, tokenizer_folder):
    generator = random.Random(0)
    words = ["".join(generator.choices(string.ascii_lowercase, k=7)) for _ in range(50_000)]
    (tmp_path / "long.txt").write_text(" ".join(generator.choices(words, k=(8 << 20) - 1)))
    build(Ingest("long", source=tmp_path / "long.txt"))
    script = """
import resource, sys
from marin_dagster import Store, Stored, Tokenize, Tokenizer, build
step = Tokenize("tokens", documents=Stored("long"), tokenizer=Tokenizer.pretrained(sys.argv[2]))
tokens = build(step, Store(sys.argv[1]), inline=True).result["tokens"]
print(tokens, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""
    command = [sys.executable, "-c", script, store.root.url, tokenizer_folder()]
    tokens, peak = map(int, subprocess.check_output(command).split()[-2:])
    assert tokens == (64 << 20) - 8
    assert peak < 2e9
