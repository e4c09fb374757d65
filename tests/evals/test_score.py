import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from marin_dagster.core import Files, HubFiles, UserError
from marin_dagster.evals import Score
from marin_dagster.evals.scores import read_scores

TEXTS = ["red apple blue", "süß crème\u2028<|endoftext|>", ""]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def test_tokens_match_the_reference_logits(build, jsonl, shared_data):
    folder = shared_data / "reference" / "grugmoe-tiny"
    expected = load_file(folder / "expected.safetensors")
    records, wanted = [], []
    for ids, segments, logits in zip(*(expected[name] for name in ("input_ids", "segment_ids", "logits")), strict=True):
        logprobs = logits - np.log(np.exp(logits.astype(np.float64)).sum(-1, keepdims=True))
        for segment in np.unique(segments):
            (at,) = np.nonzero(segments == segment)
            records.append({"tokens": ids[at].tolist()})
            wanted.append(logprobs[at[:-1], ids[at[1:]]])
    scores = read_scores(build(Score("score", model=folder, source=jsonl("records.jsonl", records))))
    assert len(scores) == 3
    for score, logprobs in zip(scores, wanted, strict=True):
        np.testing.assert_allclose(score["logprobs"], logprobs, atol=1e-4)
        assert score["nll"] == pytest.approx(-logprobs.sum(), abs=1e-3)
        assert score["bytes"] is None

    with pytest.raises(UserError, match=r"text.jsonl, line 2: text needs a tokenizer"):
        build(Score("text", model=folder, source=jsonl("text.jsonl", [{"tokens": [1]}, {"text": "a"}])))


def test_golden_output(build, jsonl, reference_model):
    source = jsonl("records.jsonl", [{"text": "héllo"}, {"tokens": [255, *"héllo".encode()]}, {"tokens": [7]}])
    text, tokens, context_only = read_scores(build(Score("score", model=reference_model, source=source)))
    assert text == tokens
    assert (text["bytes"], text["nll"]) == (6, pytest.approx(34.1303, abs=1e-3))
    assert context_only == {"nll": 0, "bytes": 0, "logprobs": []}


def test_text_is_conditioned_on_eos_and_scores_no_eos(lab, jsonl, checkpoint, plain_logprobs):
    source = jsonl("records.jsonl", [{"text": text} for text in TEXTS])
    scores = read_scores(lab.build(Score("score", model=lab.model, source=source)))
    for text, score in zip(TEXTS, scores, strict=True):
        ids = checkpoint.tokenizer.encode(text)
        rows = plain_logprobs([checkpoint.tokenizer.eos_id, *ids])
        np.testing.assert_allclose(score["logprobs"], rows[range(len(ids)), ids], atol=1e-4)
        assert score["bytes"] == len(text.encode())
    assert json.dumps(scores[-1]) == '{"nll": 0.0, "bytes": 0, "logprobs": []}'


@pytest.mark.parametrize(
    "saved",
    [
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n \r\n").encode(),
        gzip.compress(LINES.rstrip().encode()),
    ],
    ids=["bom", "utf-16", "crlf-and-blank-lines", "gzip"],
)
def test_files_as_people_save_them(lab, tmp_path, saved):
    (tmp_path / "clean.jsonl").write_bytes(LINES.encode())
    (tmp_path / "saved.jsonl").write_bytes(saved)
    clean, other = (lab.build(Score(n, model=lab.model, source=tmp_path / f"{n}.jsonl")) for n in ("clean", "saved"))
    assert other.key != clean.key
    assert other.digest == clean.digest


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "invalid JSON"),
        ('"text"', "the record is not a JSON object"),
        ('{"body": "a"}', "the record has neither `text` nor `tokens`"),
        ('{"text": 5}', "`text` is 5, not a string"),
        ('{"tokens": []}', "`tokens` must be a list"),
        ('{"tokens": [1, 352]}', "token 352 is outside"),
        ('{"tokens": [-1, 3]}', "token -1 is outside"),
        ('{"tokens": [1, 2.5]}', "2.5 in `tokens` is not an id"),
        ('{"tokens": [1, true]}', "true in `tokens` is not an id"),
    ],
)
def test_bad_records_name_file_and_line(lab, tmp_path, line, message):
    (tmp_path / "bad.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n')
    with pytest.raises(UserError, match=f"bad.jsonl, line 3: {message}"):
        lab.build(Score("bad", model=lab.model, source=tmp_path / "bad.jsonl"))


def test_an_empty_file_is_an_error(lab, jsonl):
    with pytest.raises(UserError, match=r"empty\.jsonl holds no records"):
        lab.build(Score("empty", model=lab.model, source=jsonl("empty.jsonl", [])))


def test_a_model_is_a_folder_if_it_can_be_and_else_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models/tiny").mkdir(parents=True)
    for model, kind in [("models/tiny", Files), ("./absent", Files), (Path("a/b"), Files), ("owner/name", HubFiles)]:
        assert isinstance(Score("score", model=model, source="a.jsonl").model, kind)


def test_a_folder_that_holds_no_model(build, jsonl, tmp_path):
    with pytest.raises(UserError, match="not a model in Hugging Face format"):
        build(Score("score", model=tmp_path / "data", source=jsonl("data/a.jsonl", [{"text": "a"}])))
