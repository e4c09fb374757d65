"""`run` through Dagster, with real processes and real signals."""

import json
import os
import signal

import pytest

from marin_dagster.orchestration.instance import open_instance
from marin_dagster.orchestration.lab import asset_key
from tests.kinds import is_running, pids, wait_for


def declare(shell, text):
    (shell.folder / "definitions.py").write_text(
        f"from marin_dagster import *\nfrom tests.kinds import *\n{text}\ndefs = build_definitions([last])\n"
    )


@pytest.fixture
def slow(shell, gate):
    declare(shell, f"last = join('last', parts=[gated('slow', gate={str(gate)!r})])")


def test_a_run_goes_through_dagster_and_a_second_builds_nothing(shell, store):
    (shell.folder / "own.py").write_text(
        "from marin_dagster import step\n"
        "def helper(): return 1\n"
        "@step\n"
        "def mine(ctx, top):\n"
        "    print('[bold]noise[/bold] 100%s')\n"
        "    return {'n': helper()}\n"
    )
    declare(shell, "from own import mine\nlast = mine('last', top=write('first'))")
    process = shell.start("run", "--json")
    assert json.loads(shell.finish(process))["built"] == ["first", "last"]
    assert "last | [bold]noise[/bold] 100%s" in process.log.read_text()
    assert shell.json("run") == {"built": [], "reused": ["first", "last"], "failed": [], "skipped": [], "errors": {}}
    with open_instance(store) as instance:
        assert [run.status.value for run in instance.get_runs()] == ["SUCCESS"]
        assert len(instance.fetch_materializations(asset_key("last"), limit=9).records) == 2

    own = shell.folder / "own.py"
    own.write_text(own.read_text().replace("return 1", "return 22"))
    assert [(one["action"], one["reason"]) for one in shell.json("plan")][1] == ("build", "code changed: helper")
    assert shell.json("run", "last", "--inline")["built"] == ["last"]
    assert shell.json("show", "last")["metrics"] == {"n": 22}
    assert shell.json("run", "first", "--inline", "--rebuild")["built"] == ["first"]
    assert [one["generation"] for one in shell.json("ls")] == [2, 1]


def test_a_failure_is_reported_and_stops_only_what_is_below_it(shell):
    declare(
        shell,
        "from tests.launch.test_jobs import misbehave\n"
        "last = join('last', parts=[misbehave('bad', how='raise'), write('good')])",
    )
    report = shell.json("run", status=1)
    assert (report["built"], report["failed"], report["skipped"]) == (["good"], ["bad"], ["last"])
    assert report["errors"] == {"bad": "ValueError: the cause"}


def test_two_runs_started_at_once_build_each_step_once(shell, store, gate, slow):
    runs = [shell.start("run", "--json") for _ in range(2)]
    wait_for(lambda: any("attached" in run.log.read_text() for run in runs))
    (gate / "open").touch()
    assert sorted(name for run in runs for name in json.loads(shell.finish(run))["built"]) == ["last", "slow"]
    assert [len(store.find(name).receipt["attempts"]) for name in ("slow", "last")] == [1, 1]


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_job_outlives_its_launcher_and_a_rerun_attaches(shell, store, gate, slow, kill):
    launcher = shell.start("run")
    (job,) = wait_for(lambda: pids(gate))
    kill(launcher.pid, signal.SIGKILL)
    shell.finish(launcher, -signal.SIGKILL)
    rerun = shell.start("run", "--json")
    wait_for(lambda: "attached" in rerun.log.read_text())
    assert is_running(job)
    (gate / "open").touch()
    assert json.loads(shell.finish(rerun))["built"] == ["slow", "last"]
    assert pids(gate) == [job]
    assert len(store.find("slow").receipt["attempts"]) == 1


@pytest.mark.parametrize(
    ("interrupt", "number"), [(os.kill, signal.SIGINT), (os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM)]
)
def test_ctrl_c_or_sigterm_stops_the_job_and_keeps_its_children(shell, store, gate, slow, interrupt, number):
    run = shell.start("run")
    (job,) = wait_for(lambda: pids(gate))
    interrupt(run.pid, number)
    shell.finish(run, 130)
    assert "Traceback" not in run.log.read_text()
    assert not is_running(job)
    assert [attempt["cause"] for attempt in store.log(store.names.latest("slow")).attempts()] == ["cancelled"]
    assert store.lookup("slow/early")


def test_a_committed_child_is_used_while_its_parent_runs(shell, store, gate):
    declare(shell, f"last = join('last', parts=[gated('slow', gate={str(gate)!r}).child('early')])")
    parent = shell.start("run", "slow")
    wait_for(lambda: store.exists() and store.lookup("slow/early"))
    assert shell.json("run", "last")["built"] == ["last"]
    assert [(one["name"], one["action"]) for one in shell.json("plan")] == [("slow", "build"), ("last", "reuse")]
    (gate / "open").touch()
    shell.finish(parent)


def test_data_edited_during_a_run_does_not_restart_what_has_finished(shell, store, gate):
    (shell.folder / "raw.txt").write_text("before")
    declare(
        shell,
        "top = read('top', source=Files('raw.txt'))\n"
        f"last = join('last', parts=[top, gated('slow', gate={str(gate)!r})])",
    )
    run = shell.start("run")
    wait_for(lambda: pids(gate) and store.lookup("top"))
    (shell.folder / "raw.txt").write_text("after")
    (gate / "open").touch()
    shell.finish(run)
    assert (store.find("last").path / "text.txt").read_text().startswith("before")
    assert shell.json("plan")[0]["reason"] == "source changed: raw.txt"


def test_mistakes_get_a_short_message(shell):
    assert "marin-dagster init" in shell.error("plan")
    (shell.folder / "experiment.py").write_text("from tests.kinds import write\nmodel = write('model')\n")
    assert "Did you mean 'model'?" in shell.error("run", "-f", "experiment.py", "modle")
    (shell.folder / "experiment.py").write_text("from tests.kinds import write\n\nmodel = write('model', txt=1)\n")
    assert "experiment.py, line 3: TypeError" in shell.error("plan", "-f", "experiment.py")
    assert "There is no store" in shell.error("show", "model")
