import dataclasses
from pathlib import Path

import numpy as np
import pytest

from marin_dagster.core import Files, UserError
from marin_dagster.data.filters.blocks import Block
from marin_dagster.data.filters.steps import Annotate


class Weighted:
    def __init__(self, weight):
        self.weight = float(Path(weight).read_text())

    def __call__(self, texts):
        return np.array([len(text) for text in texts], np.float32) * self.weight


def describe(texts):
    for text in texts:
        number = int(text)
        yield {
            "half": number / 2 if number % 2 else number // 2,
            "late": "x" if number > 90 else None,
            "odd": np.bool_(number % 2),
        }


def test_a_number_for_each_text_from_a_model_in_a_file(build, records, table, tmp_path):
    (tmp_path / "weight").write_text("0.5")
    function = Block(Weighted, weight=Files(tmp_path / "weight"))
    artifact = build(Annotate("a", documents=records(["a", "abc"]), function=function, column="size"))
    assert table(artifact, "attributes")["size"].to_list() == [0.5, 1.5]


def test_dicts_give_typed_columns_whatever_the_shards_and_workers(build, records, table, small_shards):
    raw = records(map(str, range(100)))
    whole = build(Annotate("a", documents=raw, function=describe))
    assert whole.result["columns"] == {"half": "Float64", "late": "String", "odd": "Boolean"}
    assert table(whole, "attributes").drop("id", "source").rows()[90:92] == [(45, None, False), (45.5, "x", True)]
    assert whole.metrics["nulls"] == {"half": 0, "late": 91, "odd": 0}
    assert whole.digest == "c94de71d942afb1f4935820ca44fb068a0e7195e8026ef33c2c629990daf7558"
    small_shards()
    cut = build(
        Annotate("a", documents=dataclasses.replace(raw, salt="cut"), function=describe, batch_size=3, workers=2)
    )
    assert cut.digest == whole.digest
    assert len(cut.files) > 2


def test_none_and_nan_are_null(build, records, table):
    artifact = build(Annotate("a", documents=records("abc"), function=lambda texts: [None, float("nan"), 1]))
    assert table(artifact, "attributes")["score"].to_list() == [None, None, 1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("len", "Give a function"),
        (len, "returned a int. It is given a list of texts"),
        (lambda text: text.count("a") / len(text.split()), r"given a list of texts\) failed on the document 'd0'"),
        (lambda texts: [1 / (text != "17") for text in texts], "the document 'd17': ZeroDivisionError"),
        (
            lambda texts: [1 for text in texts if text != "17"],
            "19 values for 20 texts, in the batch from 'd0' to 'd19'",
        ),
        (lambda texts: [text if text == "17" else 1 for text in texts], "'score' is '17' for 'd17', but was a number"),
        (lambda texts: [{"b" if text == "17" else "a": 1} for text in texts], r"keys \['b'\] for 'd17'"),
        (lambda texts: np.zeros((len(texts), 2)), "'score' is a list for 'd0'"),
        (lambda texts: [{0: 1}] * len(texts), "the key 0 for 'd0'"),
        (lambda texts: [{"text": 1}] * len(texts), "cannot be called 'text'"),
        (lambda texts: [2**60 + 1] * len(texts), "too large"),
        (lambda texts: [{"a": 1, "b": None}] * len(texts), "nothing but None under 'b'"),
    ],
)
def test_mistakes_are_named(build, records, function, message):
    with pytest.raises(UserError, match=message):
        build(Annotate("a", documents=records(map(str, range(20))), function=function))
