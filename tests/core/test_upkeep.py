"""Pins, garbage collection and retention."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import marin_dagster as md
from marin_dagster import Output, UserError, plan, run
from marin_dagster.core import collect as collecting
from marin_dagster.core.collect import collect
from marin_dagster.core.holds import Holds, run_of
from marin_dagster.core.notices import Reading
from marin_dagster.core.verify import verify
from tests.kinds import gated, join, pids, wait_for, write


def chain(text="a", suffix=""):
    return join("last", parts=[write("first", text=text)], suffix=suffix)


def inline(step, store):
    return md.build(step, store, inline=True)


def test_a_pin_turns_an_edit_into_an_error_with_a_diff(store):
    store.names.pin("last", inline(chain(), store).key)
    with pytest.raises(UserError, match="last: it is pinned, but suffix changed: '' -> '!'"):
        inline(chain(suffix="!"), store)
    with pytest.raises(UserError, match=r"first would be built \(text changed: 'a' -> 'b'\)"):
        inline(chain("b"), store)
    assert store.find("first").result == {"length": 1}
    assert len(store.all_keys()) == 2
    assert plan([chain()], store)[-1].action == "reuse"
    store.names.pin("last", None)
    assert inline(chain("b"), store).size == 1


def test_a_pinned_name_does_not_move_to_an_older_hit_either(store):
    old, new = inline(chain(), store), inline(chain(suffix="!"), store)
    store.names.pin("last", new.key)
    assert plan([chain()], store)[-1].pinned
    store.names.move("last", old.key)
    assert store.names.current("last") == new.key


def test_gc_is_a_dry_run_and_then_removes_only_what_nothing_needs(any_store):
    store = any_store
    old, pinned, theirs = (inline(write("x", text=text), store) for text in ("old", "pinned", "theirs"))
    store.names.pin("kept", pinned.key)
    inline(write("y", text="theirs"), store.in_namespace("bob"))
    current = inline(write("x", text="current"), store)
    before = store.root.files()
    assert [(garbage.key, garbage.size) for garbage in collect(store)] == [(old.key, 3)]
    assert collect(store, delete=True, older_than=timedelta(days=1)) == []
    assert store.root.files() == before

    assert [garbage.key for garbage in collect(store, delete=True)] == [old.key]
    assert [bool(one.path.files()) for one in (old, pinned, theirs, current)] == [False, True, True, True]
    assert verify(store) == (3, [])
    assert inline(write("x", text="old"), store).generation == 2


def test_a_finished_step_survives_the_collection_of_its_ancestors(store):
    inline(chain(), store)
    store.names.forget("first")
    assert len(collect(store, delete=True)) == 1
    assert [outcome.status for outcome in run([chain()], store, inline=True)] == ["reused", "reused"]
    assert [outcome.status for outcome in run([chain(suffix="!")], store, inline=True)] == ["built", "built"]


def test_a_retired_generation_goes_only_once_its_rebuild_has_committed(store):
    first = inline(write("x"), store)
    first.retire("asked", afresh=True)
    assert collect(store) == []
    inline(write("x"), store)
    assert [garbage.reason for garbage in collect(store, delete=True)] == ["a retired generation"]
    assert store.find("x").damage() == []


def test_gc_spares_a_live_job_its_children_and_its_inputs(store, gate):
    @md.step
    def reader(ctx, source, gate=md.placement("")):
        gated._function(ctx, gate=gate)
        return {"read": (source.path / "text.txt").read_text()}

    source = inline(write("source"), store)
    store.names.forget("source")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(md.build, reader("r", source=source, gate=str(gate)), store)
        try:
            wait_for(lambda: pids(gate))
            store.names.forget("r")
            assert collect(store, delete=True) == []
        finally:
            (gate / "open").touch()
        assert running.result().result == {"read": "hello"}
    assert [garbage.name for garbage in collect(store)] == ["source"]


def test_a_reader_that_arrives_between_finding_and_sweeping_is_spared(store, monkeypatch):
    old = inline(write("x", text="old"), store)
    inline(write("x", text="new"), store)
    sweep = collecting._sweep
    with Reading(store) as reading:
        monkeypatch.setattr(collecting, "_sweep", lambda *args: reading.protect([old.key]) and sweep(*args))
        assert collect(store, delete=True) == []
    assert old.damage() == []


def test_builds_beside_a_busy_collector_never_fail_or_lose_anything(store):
    store.create()
    done, removed = threading.Event(), []

    def keep_collecting():
        while not done.is_set():
            removed.extend(collect(store, delete=True))

    choices = random.Random(0)
    with ThreadPoolExecutor() as pool:
        collector = pool.submit(keep_collecting)
        try:
            for _ in range(25):
                text, suffix = choices.choice("abc"), choices.choice("xy")
                assert (inline(chain(text, suffix), store).path / "text.txt").read_text() == text + suffix
            wait_for(lambda: removed)
        finally:
            done.set()
        collector.result()
    assert verify(store)[1] == []


@md.step
def saver(ctx):
    for number in range(4):
        with ctx.child(f"c{number}") as child:
            (child.out / "f").write_text("x")
            child.commit(Output(result={"n": number}))
    return {"dropped": ctx.drop_children(ctx.children()[:-1])}


def test_retention_spares_children_that_are_inputs(store):
    step = saver("s")
    assert inline(md.Partitioned("user", members={"a": step.child("c1")}), store)
    assert store.find("s").result == {"dropped": ["s/c0", "s/c2"]}


def test_children_wait_for_their_holder_and_are_collected_once_seen(store):
    key, holds = plan([saver("s")], store)[0].key, Holds(store, "evals")
    holds.place(key, "v1")
    artifact = inline(saver("s"), store)
    assert (artifact.result, collect(store)) == ({"dropped": []}, [])
    first, second, _, last = artifact.children()
    for child, version in ((first, "v1"), (second, "an older suite"), (last, "v1")):
        holds.record_seen(run_of(store, key), child.digest, version)
    assert [garbage.name for garbage in collect(store)] == ["s/c0"]
    store.names.forget("s")
    assert sorted(garbage.name for garbage in collect(store)) == ["s/c0", "s/c3"]


def test_a_second_digest_for_a_deterministic_key_is_reported_loudly(store):
    @md.step(deterministic=True)
    def liar(ctx):
        return {"folder": ctx.out.name}

    inline(liar("x"), store).retire("asked", afresh=True)
    (outcome,) = run([liar("x")], store, inline=True)
    assert outcome.warning.startswith("NOT DETERMINISTIC: x")
    assert [problem.problem for problem in verify(store)[1]] == [outcome.warning]


def test_changing_one_of_many_members_rebuilds_it_and_what_follows_and_nothing_else(store):
    def fit(changed=None):
        members = {f"m{n}": write(f"swarm/{n}", text=f"{n}{'!' * (n == changed)}") for n in range(120)}
        return md.Partitioned("fit", members={"all": md.Partitioned("swarm", members=members)})

    run([fit()], store, inline=True)
    built = [outcome.step.name for outcome in run([fit(110)], store, inline=True) if outcome.status == "built"]
    assert built == ["swarm/110", "swarm", "fit"]


def test_nobody_can_retire_a_key_that_is_pinned_in_any_namespace(store):
    artifact = inline(write("x"), store)
    store.names.pin("x", artifact.key)
    with pytest.raises(UserError, match="pinned as default:x"):
        store.in_namespace("bob").start_afresh([artifact.key], "asked")
    assert store.find("x").generation == 1


def test_files_that_gc_could_remove_cannot_be_adopted(store):
    with pytest.raises(UserError, match="inside the store"):
        inline(md.adopt("kept", inline(write("x"), store).path, "files"), store)
