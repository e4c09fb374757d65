import re
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from marin_dagster import Annotate, IntruderTest, UserError
from marin_dagster.data.judging.trials import deal, wilson

TOPICS = ["cats", "maths", "ships"]


def odd_one_out(prompt):
    topics = re.findall(r"about (\w+)", prompt)
    return f"Answer: {topics.index(min(topics, key=topics.count)) + 1}"


def attributes_of(texts):
    return [{"domain": len(text) % 2, "quality": 0.3 * TOPICS.index(text.split()[1])} for text in texts]


@pytest.fixture
def step(endpoint, records):
    endpoint.reply = odd_one_out
    raw = records([{"text": f"about {TOPICS[n % 3]} {'!' * (n // 3)}", "topic": TOPICS[n % 3]} for n in range(90)])
    return IntruderTest("test", documents=raw, judge=endpoint.judge, by="topic", trials=60)


def test_true_buckets_score_high_and_arbitrary_ones_chance(step, build, table):
    artifact = build(step)
    assert (artifact.result["accuracy"], artifact.result["beats_chance"], artifact.result["buckets"]) == (1, True, 3)
    assert artifact.metrics["by_bucket"]["cats"]["answered"] == 20
    trials = table(artifact, "trials")
    assert trials["answer"].equals(trials["intruder"])
    step = replace(step, attributes=Annotate("attributes", documents=step.documents, function=attributes_of))
    assert build(replace(step, by="quality")).result["accuracy"] == 1
    assert build(replace(step, by=["quality", "domain"])).result["buckets"] == 6
    arbitrary = build(replace(step, by="domain")).result
    assert arbitrary["interval"][0] < 0.2 < arbitrary["interval"][1]
    assert not arbitrary["beats_chance"]


def test_a_fixed_answer_scores_chance_and_no_answer_is_not_a_wrong_one(step, build, endpoint):
    endpoint.reply = lambda prompt: "3"
    assert build(step).result["accuracy"] == 0.2
    endpoint.requests.clear()
    endpoint.reply = lambda prompt: "Pass." if len(endpoint.requests) == 5 else odd_one_out(prompt)
    result = build(replace(step, seed=1, judge=replace(step.judge, concurrency=1))).result
    assert (result["trials"], result["answered"], result["accuracy"]) == (60, 59, 1)


def test_a_bucketing_that_cannot_be_tested(step, build):
    with pytest.raises(UserError, match=r"needs two buckets.*no document a bucket"):
        build(replace(step, by="tpoic"))
    with pytest.raises(UserError, match="by names no column of attributes"):
        build(replace(step, attributes=Annotate("attributes", documents=step.documents, function=attributes_of)))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(4, 30), st.integers(0, 99))
def test_each_trial_has_four_of_one_bucket_and_one_of_another(sizes, largest, seed):
    buckets = {str(n): range(100 * n, 100 * n + size) for n, size in enumerate([largest, *sizes])}
    trials = deal(buckets, 20, seed)
    for home, away, positions, intruder in trials:
        assert home != away
        assert positions.pop(intruder - 1) in buckets[away]
        assert len(set(positions) & set(buckets[home])) == 4
    assert set(Counter(trial.intruder for trial in trials).values()) == {4}


@pytest.mark.parametrize(("correct", "count"), [(0, 1), (142, 200), (7, 7)])
def test_the_interval_is_wilsons(correct, count):
    assert wilson(correct, count) == pytest.approx(binomtest(correct, count).proportion_ci(method="wilson"), abs=1e-6)
