import json
import random
import shutil

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from marin_dagster import launch
from marin_dagster.core import Store, UserError
from marin_dagster.evals import Evaluate, HeldOutTask
from marin_dagster.evals.held_out import draw, groups
from marin_dagster.evals.summary import read_summary

COUNTING = [" ".join(str(n * n) for n in range(start, start + 90)) for start in (1, 200, 700)]


def items_of(artifact):
    return [json.loads(line) for line in (artifact.path / "items.jsonl").read_text().splitlines()]


@given(st.lists(st.text("ab 語.\n", min_size=20, max_size=400), max_size=12), st.integers(0, 3))
def test_choices_are_real_and_distinct(texts, seed):
    drawn = draw(texts, 30, seed)
    assert drawn == draw(texts[::-1], 30, seed)
    for group in groups(drawn):
        assert len({passage.continuation for passage in group}) == 4
        assert all(any(passage.context + passage.continuation in text for text in texts) for passage in group)


def test_golden_digest_ignores_names_and_order(build, documents):
    squares, letters = documents("squares", COUNTING), documents("letters", [text[::-1] for text in COUNTING])
    task = build(HeldOutTask("task", domains={"b": squares, "a": letters}, items=18))
    reordered = {"a": letters, "b": documents("other", COUNTING[::-1])}
    assert build(HeldOutTask("renamed", domains=reordered, items=18)).digest == task.digest
    assert task.digest == "1307cdb30def65cc26c271cdc0004b53fc904a294044f273cdf9f272cfb84d8a"
    assert build(HeldOutTask("seeded", domains=reordered, items=18, seed=1)).digest != task.digest
    assert [item["domain"] for item in items_of(task)] == list("aaaabbbbaaaabbbb")


def test_ignoring_the_passage_scores_exactly_chance(build, documents):
    items = items_of(build(HeldOutTask("task", domains={"a": documents("a", COUNTING)})))
    for rule in (min, max, lambda choices: choices[0], lambda choices: max(choices, key=lambda c: c.count(" "))):
        assert sum(rule(item["choices"]) == item["choices"][item["gold"]] for item in items) * 4 == len(items) > 0


def test_choices_are_of_like_length(build, documents):
    items = items_of(build(HeldOutTask("task", domains={"a": documents("a", [" ".join(map(str, range(3000)))])})))
    lengths = [{len(choice) for choice in item["choices"]} for item in items]
    assert len(set.union(*lengths)) > 1
    assert all(max(each) - min(each) <= 1 for each in lengths)


def test_text_without_spaces(build, documents):
    generator = random.Random(0)
    text = "".join(chr(0x4E00 + int(generator.random() * 500)) for _ in range(700))
    items = items_of(build(HeldOutTask("task", domains={"zh": documents("zh", [text])})))
    assert len(items) == 4
    assert all(item["context"] + item["choices"][item["gold"]] in text for item in items)


@pytest.mark.parametrize("texts", [["short"] * 9, ["a" * 5000], ["one passage that is long enough, but alone"]])
def test_too_little_text(build, documents, texts):
    with pytest.raises(UserError, match="Hold out more text"):
        build(HeldOutTask("task", domains={"a": documents("a", texts)}))


def test_a_trained_model_beats_chance_in_a_moved_store(lab, tmp_path):
    task = HeldOutTask("task", domains={"chains": lab.held_out}, items=40)
    step = Evaluate("scores", model=lab.model, tasks=[task], limit=36)
    for parent in step.parents:
        lab.build(parent)
    shutil.copytree(lab.store.root.local, tmp_path / "moved")
    scores = launch.build(step, Store(tmp_path / "moved"), inline=True)
    assert scores.result["held_out_continuation/acc"] > 0.7
    assert read_summary(scores).counts["held_out_continuation"]["items"] == 36
    assert lab.build(step).digest == scores.digest


def test_text_that_looks_like_a_template_stays_text(lab, documents):
    texts = [f"{{{{ 7 * {n} }}}} {{% if x %}} ['{n}'] {{{{ {n} }}}}" for n in range(1, 5)]
    scores = lab.build(
        Evaluate("scores", model=lab.model, tasks=HeldOutTask("t", domains={"a": documents("a", texts)}))
    )
    rows = pq.read_table((scores.path / "samples" / "tasks.parquet").local).to_pylist()
    asked = ["".join(json.loads(row["requests"])[int(row["target"])]) for row in rows]
    assert sorted(next(text for text in texts if text.startswith(prompt)) for prompt in asked) == texts


@pytest.mark.integration
def test_on_s3(lab, s3_store):
    task = HeldOutTask("task", domains={"chains": lab.held_out}, items=8)
    step = Evaluate("scores", model=lab.model, tasks=[task], domains={"chains": lab.held_out})
    remote = launch.build(step, s3_store, inline=True)
    assert remote.result == pytest.approx(lab.build(step).result)
    assert read_summary(remote).counts["held_out_continuation"]["items"] == 8
