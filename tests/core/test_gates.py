import shutil

import pytest

import marin_dagster as md
from marin_dagster import Gate, Stored, UserError, plan, run
from tests.kinds import actions, join, write


def graph(*gates):
    return join("last", parts=[join("middle", parts=[write("first", gates=gates)])])


def statuses(step, store):
    return [outcome.status for outcome in run([step], store, inline=True)]


def test_a_blocking_gate_stops_what_follows_now_on_a_hit_and_for_other_users_of_the_artifact(store):
    strict = Gate("length", at_least=6)
    assert statuses(graph(strict), store) == ["built", "skipped", "skipped"]
    assert statuses(graph(strict), store) == ["reused", "skipped", "skipped"]
    assert plan([graph(strict)], store)[-1].reason == "a gate on first failed: length is 5, and must be at least 6"
    with pytest.raises(UserError, match="a gate on first failed"):
        md.build(join("other", parts=[Stored("first")]), store, inline=True)

    assert statuses(graph(Gate("length", at_least=5)), store) == ["reused", "built", "built"]
    assert actions(plan([join("other", parts=[Stored("first")])], store)) == {"other": "reuse"}
    assert actions(plan([graph(strict)], store)) == {"first": "reuse", "middle": "blocked", "last": "blocked"}


def test_a_gate_that_does_not_block_only_reports(store):
    first, *below = run([graph(Gate("length", at_most=1, blocking=False))], store, inline=True)
    assert ([verdict.passed for verdict in first.verdicts], first.error) == ([False], None)
    assert [outcome.status for outcome in below] == ["built", "built"]


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        (Gate("lenght", at_least=1), r"not among its figures \(length\)"),
        (Gate("x", measure=lambda artifact: 1 / 0), "could not be measured: ZeroDivisionError"),
        (Gate("x", measure=lambda artifact: float("nan"), at_most=1), "x is None"),
        (Gate("x", measure=lambda artifact: False), "must be true"),
        (Gate("length", equals=4), "must be exactly 4"),
    ],
)
def test_a_gate_that_cannot_tell_does_not_pass(build, gate, message):
    with pytest.raises(UserError, match=message):
        build(graph(gate))


def test_a_stored_measurement_outlives_the_files(store):
    step = graph(Gate("size", measure=lambda artifact: len((artifact.path / "text.txt").read_text()), at_most=9))
    statuses(step, store)
    shutil.rmtree(store.find("first").path)
    assert statuses(step, store) == ["reused"] * 3


def test_after_waits_for_another_steps_gates_without_changing_the_key(store):
    def main(limit):
        return write("main", text="m", after=[write("check", gates=[Gate("length", at_most=limit)])])

    assert statuses(main(1), store) == ["built", "skipped"]
    assert statuses(main(9), store) == ["reused", "built"]
    assert statuses(write("main", text="m"), store) == ["reused"]


def test_a_stored_failure_covers_what_was_built_from_it_and_no_other_name_clears_it(store):
    statuses(graph(), store)
    statuses(graph(Gate("length", at_least=6)), store)
    assert statuses(write("the-same-key"), store) == ["reused"]
    assert actions(plan([join("x", parts=[Stored("last")])], store)) == {"x": "blocked"}


def test_an_artifact_whose_launcher_died_before_judging_it_is_not_taken_as_passed(store, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("marin_dagster.launch.runner.record", lambda outcome: 1 / 0)
        statuses(graph(Gate("length", at_least=1)), store)
    user = join("x", parts=[Stored("first")])
    assert "has not been judged" in plan([user], store)[0].reason
    statuses(graph(Gate("length", at_least=1)), store)
    assert plan([user], store)[0].action != "blocked"
