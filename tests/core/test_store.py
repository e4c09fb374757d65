import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import marin_dagster as md
from marin_dagster import Output, Store, UserError
from marin_dagster.core import lease as leases
from marin_dagster.core import receipt
from marin_dagster.core.errors import LeaseLost
from marin_dagster.core.lease import Lease
from marin_dagster.core.process import Process
from marin_dagster.core.verify import verify
from tests.kinds import gated, join, wait_for, write

KEY = "ab" * 32


def test_one_of_many_claims_wins(any_store):
    with ThreadPoolExecutor(8) as pool:
        claims = list(pool.map(lambda _: Lease.acquire(any_store, KEY, "x"), range(8)))
    assert sum(claim is not None for claim in claims) == 1


def test_a_builder_that_lost_its_lease_cannot_commit(any_store):
    store = Store(any_store.root, lease_seconds=0.05)
    frozen = Lease.acquire(store, KEY, "x")
    time.sleep(0.1)
    successor = Lease.acquire(any_store, KEY, "x")
    assert successor.folder != frozen.folder
    with pytest.raises(LeaseLost):
        frozen.commit(digest="late")
    assert successor.commit(digest="good").digest == store.get(KEY).digest == "good"
    assert [attempt["outcome"] for attempt in store.log(KEY).attempts()] == ["failed", "committed"]


def test_a_heartbeat_renews_the_lease_and_notices_a_takeover(store):
    store.lease_seconds = 0.5
    lease = Lease.acquire(store, KEY, "x")
    lease.keep_alive()
    beat = lease.log.heartbeat_path(1)
    first = wait_for(lambda: beat.exists() and beat.read_text())
    wait_for(lambda: beat.read_text() != first)
    Lease.acquire(store, KEY, "x", take_over=True)
    wait_for(lease.lost.is_set)


@pytest.mark.parametrize(("builder", "taken"), [({"started": "earlier"}, True), ({"machine": "another"}, False)])
def test_only_a_builder_known_to_be_dead_is_taken_over_at_once(store, monkeypatch, builder, taken):
    other = Process.current()._replace(**builder)
    with monkeypatch.context() as patch:
        patch.setattr(leases.Process, "current", lambda: other)
        Lease.acquire(store, KEY, "x")
    assert (Lease.acquire(store, KEY, "x") is not None) == taken


def test_a_newer_format_is_refused(store):
    (store.root / "marin-store.json").write_text('{"format": 99, "id": "x"}')
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        md.plan([write("a")], store)


def test_extras_and_metrics_are_outside_the_digest(build):
    @md.step
    def noisy(ctx, noise):
        (ctx.out / "data").write_text("same")
        (ctx.out / "extras/log").write_text(noise)
        return Output(metrics={"noise": noise})

    one, other = build(noisy("a", noise="1")), build(noisy("b", noise="2"))
    assert one.digest == other.digest
    assert set(one.files) == {"data", "extras/log"}


@pytest.mark.parametrize(("returned", "message"), [(None, "wrote no files"), (3, "not a int"), ({"a": {1}}, "JSON")])
def test_an_unusable_output_is_a_failure(build, store, returned, message):
    @md.step
    def give(ctx, value):
        return value

    with pytest.raises(UserError, match=message):
        build(give("x", value=returned))
    with pytest.raises(UserError, match="Its last attempt failed"):
        store.find("x")


def test_the_receipt_traces_source_inputs_and_every_attempt(store, tmp_path, monkeypatch):
    lab = tmp_path / "lab"
    lab.mkdir()
    (lab / "steps.py").write_text("1")
    git = ["git", "-C", lab, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "start"]):
        subprocess.run([*git, *command], check=True)
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    monkeypatch.setenv("MARIN_LAB", str(lab))
    monkeypatch.setenv("SERVICE_TOKEN", "very-secret-value")

    @md.step
    def flaky(ctx, text, seed, marker=md.placement("")):
        import os

        if not os.path.exists(marker):  # noqa: PTH110
            raise RuntimeError(f"refused {os.environ['SERVICE_TOKEN']}")
        return {"ok": True}

    step = flaky("flaky", text=write("a"), seed=7, marker=str(lab / "new.py"))
    with pytest.raises(RuntimeError):
        md.build(step, store, inline=True)
    (lab / "new.py").touch()
    receipt._checkout.cache_clear()
    found = md.build(step, store, inline=True).receipt
    assert [(one["outcome"], one["source"]["dirty"]) for one in found["attempts"]] == [
        ("failed", False),
        ("committed", True),
    ]
    assert found["attempts"][0]["error"] == "RuntimeError: refused <$SERVICE_TOKEN>"
    assert found["source"]["commit"] == head
    assert found["inputs"] == [{"name": "a", "key": store.find("a").key, "digest": store.find("a").digest}]
    assert found["seed"] == 7
    assert found["libraries"]["pytest"] == pytest.__version__
    assert found["devices"][0]["platform"] == "cpu"
    assert found["started"] < found["finished"]
    assert not any(b"very-secret" in (store.root / name).read_bytes() for name in store.root.files())


def test_starting_afresh_leaves_the_old_children_behind(build, store, tmp_path):
    (tmp_path / "open").touch()
    step = gated("g", gate=str(tmp_path))
    first = build(step)
    (early,) = first.children()
    first.retire("damaged")
    assert build(step).children()[0].key == early.key
    store.find("g").retire("asked", afresh=True)
    assert build(step).children()[0].key != early.key
    assert store.find("g").generation == 3
    assert first.damage() == early.damage() == []


def test_verify_names_each_damaged_file_and_record(any_store):
    md.build(join("b", parts=[write("a"), write("c", text="c"), write("d", text="d")]), any_store, inline=True)
    assert verify(any_store) == (4, [])
    (any_store.find("a").path / "text.txt").write_text("jello")
    any_store.root.fs.rm((any_store.find("b").path / "text.txt").path)
    edited, cut = any_store.find("c"), any_store.find("d")
    any_store.log(edited.key).path(2).write_text(json.dumps({**edited.entry.record, "result": {"length": 9}}))
    any_store.log(cut.key).path(2).write_text('{"event": "comm')
    problems = {problem.name: problem.problem for problem in verify(any_store)[1]}
    assert "is damaged" in problems.pop(None)
    assert problems == {
        "a": "text.txt has changed",
        "b": "text.txt is missing",
        "c": "its record does not match its digest",
    }
