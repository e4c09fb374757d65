import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from marin_dagster import Output, Store, UserError, launch, placement
from marin_dagster.core.collect import collect
from marin_dagster.data.stages.steps import Stage
from marin_dagster.data.stages.workers import Workers
from tests.kinds import wait_for


class Squares(Stage):
    """Each shard leaves a mark in `folder`, and does what a file there tells it to."""

    version = 1
    folder: str = placement("")
    numbers: tuple[int, ...] = placement((0, 1, 2, 3))

    def build(self, ctx):
        with Workers(ctx, self.workers) as workers:
            shards = workers.map("square", self.square, self.numbers)
            workers.publish(shards)
        return Output(result={"sum": sum(shard.result for shard in shards)}, metrics={"resumed": workers.resumed})

    def square(self, number, out):
        with Path(self.folder, f"ran-{number}").open("a") as marks:
            print(os.getpid(), file=marks)
        (out / "squares/value.txt").write_text(str(number**2))
        if Path(self.folder, f"fail-{number}").exists():
            raise UserError(f"shard {number} is bad")
        if Path(self.folder, f"die-{number}").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        while Path(self.folder, f"wait-{number}").exists():
            time.sleep(0.05)
        return number**2


@pytest.fixture
def step(tmp_path):
    return Squares("squares", folder=str(tmp_path))


def runs(folder):
    return [len(path.read_text().split()) for path in sorted(folder.glob("ran-*"))]


def fail_at_2(step, store, folder):
    (folder / "fail-2").touch()
    with pytest.raises(UserError, match="shard 2 is bad"):
        launch.build(step, store, inline=True)
    (folder / "fail-2").unlink()


def test_finished_shards_are_resumed_unless_they_are_damaged(step, any_store, tmp_path):
    fail_at_2(step, any_store, tmp_path)
    work = any_store.root / "work"
    (work / next(name for name in work.files() if "/1-" in name)).write_text("7")
    artifact = launch.build(step, any_store, inline=True)
    assert (runs(tmp_path), artifact.metrics["resumed"]) == ([1, 2, 2, 1], 1)
    assert [(artifact.path / name).read_text() for name in artifact.files] == ["0", "1", "4", "9"]
    assert not work.files()


def test_other_tasks_or_a_fresh_start_resume_nothing(step, store, build, tmp_path):
    fail_at_2(step, store, tmp_path)
    store.start_afresh(store.all_keys(), "asked for")
    fail_at_2(step, store, tmp_path)
    assert runs(tmp_path) == [2, 2, 2]
    assert build(replace(step, numbers=(3, 2, 1, 0))).metrics["resumed"] == 0


def test_gc_keeps_finished_shards_while_a_name_waits_for_them(step, store, build, tmp_path):
    fail_at_2(step, store, tmp_path)
    collect(store, delete=True)
    assert (store.root / "work").files()
    build(replace(step, salt="another key takes the name"))
    collect(store, delete=True)
    assert not (store.root / "work").files()


def test_a_killed_worker_fails_the_step_at_once(step, build, tmp_path):
    (tmp_path / "die-1").touch()
    with pytest.raises(RuntimeError, match=r"killed by SIGKILL.*shard 1"):
        build(replace(step, workers=2))
    (tmp_path / "die-1").unlink()
    assert build(step).result == {"sum": 14}
    assert runs(tmp_path) == [1, 2, 1, 1]


def test_a_killed_job_leaves_no_worker_and_loses_no_shard(step, store, build, shell, tmp_path):
    (tmp_path / "wait-1").touch()
    (tmp_path / "script.py").write_text(
        "from marin_dagster import Store, build\nfrom tests.data.stages.test_workers import Squares\n"
        f"build(Squares('squares', folder={str(tmp_path)!r}, workers=2), Store(), inline=True)"
    )
    shell.program = shell.program.with_name("python")
    job = shell.start("script.py")
    wait_for(lambda: runs(tmp_path) == [1] * 4 and len([*store.root.local.glob("work/*/*/*/done/*.json")]) == 3)
    worker = psutil.Process(int((tmp_path / "ran-1").read_text()))
    assert worker.pid != job.pid
    job.kill()
    job.wait()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    (tmp_path / "wait-1").unlink()
    artifact = build(step)
    assert runs(tmp_path) == [1, 2, 1, 1]
    assert artifact.digest == launch.build(step, Store(tmp_path / "unbroken"), inline=True).digest
