import random
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from marin_dagster import HashedNgrams, PooledTransformer, Quality, QualityClassifier, Tokenizer, UserError, plan
from marin_dagster.data.quality.agreement import auc, spearman
from tests.data.dedup.planting import WORDS

TINY = PooledTransformer(
    buckets=512, context=64, window=8, embedding=16, width=16, layers=1, heads=2, batch_size=16, learning_rate=0.01
)


def text(rng, goodness, words=80):
    return " ".join(rng.choice(WORDS[:40] if rng.random() < goodness else WORDS[40:80]) for _ in range(words))


def labelled(count, seed=0):
    rng = random.Random(seed)
    return [{"text": text(rng, n % 5 / 4), "label": n % 5 + 1, "source": "ab"[n % 2]} for n in range(count)]


def verdicts(step, store):
    return {verdict.gate: verdict.passed for verdict in plan([step], store)[-1].verdicts}


@pytest.mark.parametrize("model", [HashedNgrams(buckets=4096), TINY], ids=["ngrams", "transformer"])
def test_a_classifier_learns_and_reads_the_whole_document(model, build, records, table, store, small_shards):
    classifier = QualityClassifier("classifier", labels=records(labelled(300)), model=model)
    result = build(classifier).result
    assert min(result["auc"], result["spearman"]) > 0.9
    assert all(verdicts(classifier, store).values())

    rng = random.Random(1)
    start = text(rng, 0.5, 2000)
    texts = [
        f"{start} {text(rng, 1, 2000)}",
        f"{start} {text(rng, 0, 2000)}",
        "!",
        *(one["text"] for one in labelled(9)),
    ]
    step = Quality("quality", documents=records(texts), scorer=classifier)
    whole = build(step)
    scores = table(whole, "attributes")["quality"]
    assert scores[0] > scores[1] + 0.2
    assert scores.is_between(0, 1).all()
    small_shards()
    assert build(replace(step, documents=replace(step.documents, salt="cut"), salt="cut")).digest == whole.digest


def test_the_transformer_takes_a_tokenizer_and_is_cheap(build, records):
    labels = records(labelled(200))
    model = replace(TINY, tokenizer=Tokenizer.bpe("tokenizer", [labels], vocab_size=600))
    assert build(QualityClassifier("classifier", labels=labels, model=model)).result["auc"] > 0.9
    assert PooledTransformer().flops_per_token < 1e6


def test_labels_read_the_same_however_they_were_saved(build, tmp_path):
    frame = pl.DataFrame(labelled(60)).drop("source")
    words = ["spam", "poor", "fair", "good", "great"]

    def auc_of(name, content, **options):
        (tmp_path / name).write_bytes(content)
        model = HashedNgrams(buckets=64)
        artifact = build(QualityClassifier("classifier", labels=tmp_path / name, model=model, **options))
        return (artifact.path / "model.safetensors").read_bytes(), artifact.result["auc"]

    excel = frame.select(Text="text", Label=pl.format("{},0", "label")).write_csv(separator=";")
    named = frame.with_columns(pl.col("label").replace_strict(dict(enumerate(map(str.title, words), 1))))
    clean = auc_of("a.jsonl", frame.write_ndjson().encode())
    assert auc_of("b.csv", f"Labels\r\n{excel}".encode("utf-16")) == clean
    assert auc_of("c.csv", named.write_csv().encode(), scale=words) == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": "good"}, "record 'd7' has the label 'good', which is not a number"),
        ({"label": 55}, "record 'd7' has the label 55, apart from the others"),
        ({"label": -1}, "record 'd7' has the label -1, apart from the others, which run from 1 to 5"),
        ({"label": None}, "record 'd7' has no 'label'"),
    ],
)
def test_bad_labels_are_named(build, records, change, message):
    rows = labelled(40)
    rows[7] |= change
    with pytest.raises(UserError, match=message):
        build(QualityClassifier("classifier", labels=records(rows)))


def test_scores_that_only_tell_the_source_are_flagged(build, records, store):
    rows = [{**one, "source": "good" if one["label"] > 2 else "bad"} for one in labelled(200) if one["label"] in (1, 5)]
    classifier = QualityClassifier("classifier", labels=records(rows))
    assert build(classifier).result["auc"] == 1
    assert not verdicts(classifier, store)["goes_beyond_source"]

    raw = records([{"text": "x" * (n + 1 if n % 2 else 50), "source": "ab"[n % 2]} for n in range(100)])
    step = Quality("quality", documents=raw, scorer=lambda text: len(text) / 100)
    (flag,) = build(step).metrics["flags"]
    assert "near-constant within 'a'" in flag
    assert verdicts(step, store) == {"varies_within_sources": False, "goes_beyond_source": True}


def test_a_scorer_is_measured_only_on_labels_that_it_has_not_seen(build, records):
    labels = records(labelled(100))
    classifier = QualityClassifier("classifier", labels=labels, model=HashedNgrams(buckets=4096))
    metrics = build(Quality("quality", documents=labels, scorer=classifier, labels=labels)).metrics
    result = build(classifier).result
    assert (metrics["labelled"], metrics["auc"]) == (result["held_out"], pytest.approx(result["auc"]))
    with pytest.raises(UserError, match="gave 7 for the document 'd0'"):
        build(Quality("quality", documents=labels, scorer=lambda text: 7))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), max_size=30))
def test_auc_and_spearman_agree_with_the_libraries(pairs):
    scores, labels = np.array([(0, 0), (1, 4), *pairs]).T / 4
    assert auc(scores, labels) == pytest.approx(roc_auc_score(labels >= 0.5, scores))
    assert spearman(scores, labels) == pytest.approx(spearmanr(scores, labels).statistic)
