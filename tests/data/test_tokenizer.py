import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import models, normalizers, processors

from marin_dagster.core import HubFiles, Store, StorePath, UserError
from marin_dagster.data import Tokenizer
from marin_dagster.data.bpe import even_shares
from marin_dagster.data.tokenizer import TextTokenizer
from marin_dagster.launch import build as build_in


def load(folder):
    return TextTokenizer.load(StorePath(str(folder)))


def stored(artifact):
    return TextTokenizer.load(artifact.path / "tokenizer")


@pytest.fixture
def bpe(build, dataset, texts):
    return stored(build(Tokenizer.bpe("bpe", [dataset(texts)], vocab_size=300)))


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(parts=st.lists(st.text() | st.sampled_from(["<|endoftext|>", " sang a song", "\r\n"])))
def test_bpe_round_trips_any_text_and_counts_its_bytes(bpe, parts):
    text = "".join(parts)
    ids = bpe.encode(text)
    assert bpe.decode(ids) == text
    assert bpe.eos_id not in ids
    assert bpe.token_bytes()[ids].sum() == len(text.encode())


def test_bpe_learns_merges_and_has_one_marker(bpe):
    assert (bpe.vocab_size, bpe.bos_id, bpe.eos_id, bpe.context_id) == (300, None, 0, 0)
    assert len(bpe.encode(" sang a song")) == 3
    assert bpe.token_bytes()[bpe.eos_id] == 0
    with pytest.raises(UserError, match="surrogates"):
        bpe.encode("\ud83d")


def test_bpe_ignores_the_order_and_sharding_of_its_inputs(dataset, texts, tmp_path, small_shards):
    inputs = [dataset(texts[:25]), dataset(texts[25:])]
    first = build_in(Tokenizer.bpe("a", inputs, 300, sample_bytes=1001), Store(tmp_path / "a"), inline=True)
    small_shards()
    second = build_in(Tokenizer.bpe("b", inputs[::-1], 300, sample_bytes=1001), Store(tmp_path / "b"), inline=True)
    assert first.digest == second.digest


def test_the_sample_is_even_across_and_within_inputs(build, dataset):
    assert even_shares([1000, 10, 500], 310) == [150, 10, 150]
    assert even_shares([5, 7], 100) == [5, 7]
    large = dataset([" alpha" * 10] * 500 + [" omega" * 10] * 500)
    artifact = build(Tokenizer.bpe("bpe", [large, dataset([" rhythm" * 10] * 20)], 300, sample_bytes=2000))
    assert 2000 <= artifact.metrics["sampled_bytes"] < 2000 + 60 + 70
    assert len(stored(artifact).encode(" alpha omega rhythm")) == 3


@pytest.mark.parametrize(
    ("files", "markers"),
    [
        ({"tokenizer_config": {"bos_token": "<s>", "eos_token": {"content": "<end>"}}}, (256, 258)),
        ({"special_tokens_map": {"bos_token": {"content": "<s>"}, "eos_token": "<end>"}}, (256, 258)),
        ({"tokenizer_config": {}, "config": {"bos_token_id": 256, "eos_token_id": [258, 257]}}, (256, 258)),
        ({"config": {"bos_token_id": 258, "eos_token_id": 258}}, (None, 258)),
        ({"tokenizer_config": {"bos_token": None, "eos_token": "<end>"}, "config": {"bos_token_id": 256}}, (None, 258)),
        ({}, (None, 257)),
    ],
)
def test_markers_are_found_and_survive_saving(tokenizer_folder, tmp_path, files, markers):
    tokenizer = load(tokenizer_folder(specials=["<s>", "</s>", "<end>"], **files))
    tokenizer.save(StorePath(str(tmp_path / "saved")))
    saved = load(tmp_path / "saved")
    assert (tokenizer.bos_id, tokenizer.eos_id) == (saved.bos_id, saved.eos_id) == markers
    assert saved.digest == tokenizer.digest


def test_an_unknown_eos_is_an_error_until_it_is_stated(build, tokenizer_folder):
    folder = tokenizer_folder(specials=["<stop>"])
    file = (folder / "tokenizer.json").rename(folder / "my vocab.json")
    with pytest.raises(UserError, match=r"does not say which token ends a document.*eos_token="):
        build(Tokenizer.pretrained(file))
    with pytest.raises(UserError, match="'<halt>' is not in the tokenizer's vocabulary"):
        build(Tokenizer.pretrained(file, eos_token="<halt>"))
    assert stored(build(Tokenizer.pretrained(file, eos_token="<stop>"))).eos_id == 256


def test_saved_truncation_padding_and_templates_do_not_reach_the_tokens(tokenizer_folder):
    backend = Backend.from_file(str(tokenizer_folder() / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    plain = load(tokenizer_folder(backend))
    backend.enable_truncation(4)
    backend.enable_padding(length=20, direction="left")
    tokenizer = load(tokenizer_folder(backend))
    assert [len(row) for row in tokenizer.encode_batch(["ten bytes.", "", "<s></s>"])] == [10, 0, 7]
    assert (tokenizer.bos_id, tokenizer.digest) == (256, plain.digest)


def test_only_tokenizer_files_count_and_the_chat_template_is_kept(build, tokenizer_folder):
    folder = tokenizer_folder(tokenizer_config={"chat_template": "{{ old }}"})
    first = build(Tokenizer.pretrained(folder))
    (folder / "model.safetensors").write_bytes(b"weights")
    assert build(Tokenizer.pretrained(folder / "tokenizer.json")).key == first.key
    (folder / "chat_template.jinja").write_text("{{ new }}")
    second = build(Tokenizer.pretrained(folder))
    assert (stored(first).chat_template, stored(second).chat_template) == ("{{ old }}", "{{ new }}")
    assert second.digest != first.digest


def test_files_saved_on_windows_give_the_same_tokenizer(tokenizer_folder):
    folder = tokenizer_folder(tokenizer_config={"bos_token": "<s>"})
    digest = load(folder).digest
    for name, encoding in (("tokenizer.json", "utf-8-sig"), ("tokenizer_config.json", "utf-16")):
        value = json.loads((folder / name).read_bytes())
        (folder / name).write_text(json.dumps(value, indent=4), encoding, newline="\r\n")
    assert load(folder).digest == digest


def test_byte_fallback_tokens_are_one_byte(tokenizer_folder):
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "é", "▁é"]
    backend = Backend(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "é")], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    tokenizer = load(tokenizer_folder(backend))
    assert tokenizer.token_bytes()[tokenizer.encode("三 é ")].tolist() == [1, 1, 1, 3, 1]


def test_a_marker_that_is_also_an_ordinary_piece_stays_text(tokenizer_folder):
    backend = Backend(models.Unigram([("</s>", 0.0), *((letter, -5.0) for letter in "</s>a")], None, False))
    assert load(tokenizer_folder(backend, specials=["</s>"])).encode("a</s>") == [5, 1, 2, 3, 4]


def test_many_threads_load_and_encode_at_once(tokenizer_folder, texts):
    folder = tokenizer_folder()
    shared = load(folder)
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda text: (load(folder).encode(text), shared.encode(text)), texts))
    assert results == [(row, row) for row in shared.encode_batch(texts)]


def test_what_is_not_a_tokenizer_is_refused(tmp_path):
    assert isinstance(Tokenizer.pretrained("openai-community/gpt2").source, HubFiles)
    with pytest.raises(UserError, match="There is no tokenizer at"):
        Tokenizer.pretrained("./missing")
    for attempt in (Tokenizer.pretrained, load):
        with pytest.raises(UserError, match=r"holds no tokenizer\.json"):
            attempt(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(UserError, match=r"not a Hugging Face tokenizer\.json"):
        load(tmp_path)


@pytest.mark.integration
def test_tokenizers_from_the_hub(build):
    gpt2 = stored(build(Tokenizer.pretrained("openai-community/gpt2")))
    assert (gpt2.vocab_size, gpt2.bos_id, gpt2.eos_id) == (50257, None, 50256)
    assert gpt2.encode("Hello world") == [15496, 995]
    smol = stored(build(Tokenizer.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")))
    assert (smol.bos_token, smol.eos_token) == ("<|im_start|>", "<|im_end|>")
    assert "<|im_start|>" in smol.chat_template
    text = "Grüße, 世界! <|im_end|><|endoftext|>\n"
    for tokenizer in (gpt2, smol):
        assert tokenizer.token_bytes()[tokenizer.encode(text)].sum() == len(text.encode())
