"""Caps on concurrent jobs, and budgets."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import marin_dagster as md
from marin_dagster import Budget, Profile, UserError
from tests.kinds import Costly, gated, pids, wait_for, write
from tests.launch.test_jobs import Recorder


def test_a_profiles_cap_holds_across_runs_and_a_killed_job_frees_its_slot(store, gate):
    profiles, second = {"one": Profile(max_jobs=1)}, Recorder()

    def start(label, watcher=None):
        step = gated(label, label=label, gate=str(gate), compute="one")
        return pool.submit(md.run, [step], store, profiles=profiles, watcher=watcher)

    with ThreadPoolExecutor() as pool:
        try:
            start("a")
            (first,) = wait_for(lambda: pids(gate))
            queued = start("b", second)
            wait_for(lambda: second.saw("log", text="Waiting: the profile one runs 1 at a time."))
            assert md.build(write("elsewhere"), store, profiles=profiles)
            assert pids(gate) == [first]
            os.kill(first, signal.SIGKILL)
            wait_for(lambda: len(pids(gate)) == 2)
        finally:
            (gate / "open").touch()
        assert queued.result()[0].status == "built"


def test_a_budget_refuses_the_whole_run_before_anything_is_built(store):
    steps = [write("cheap"), Costly("a", flops=6e17), Costly("b", flops=5e17)]
    with pytest.raises(UserError, match=r"1.1e\+18 FLOPs.*budget is 1e\+18 FLOPs. The largest: a \(6e\+17"):
        md.run(steps, store, budget=Budget(flops=1e18), inline=True)
    assert not store.exists()
    md.run(steps[:2], store, budget=Budget(flops=1e18), inline=True)
    assert [one.status for one in md.run(steps, store, budget=Budget(flops=1e18), inline=True)][-1] == "built"


def test_device_hours_follow_the_profiles_speed(store):
    step, budget = Costly("a", flops=3.6e18, compute="p"), Budget(device_hours=2)
    with pytest.raises(UserError, match="10 device-hours"):
        md.run([step], store, budget=budget, profiles={"p": Profile(flops_per_second=1e14)}, inline=True)
    assert md.build(step, store, budget=budget, profiles={"p": Profile(flops_per_second=1e15)}, inline=True)


def test_a_cost_that_comes_from_a_result_is_held_to_the_budget_once_known(store):
    step = Costly("a", flops=write("size").result("length").map(lambda n: n * 1e18))
    size, costly = md.run([step], store, budget=Budget(flops=1e18))
    assert (size.status, costly.cause) == ("built", "budget")


class CostlyGated(Costly):
    gate: str = md.placement("")

    def build(self, ctx):
        gated._function(ctx, gate=self.gate)


def test_a_run_that_attached_for_free_does_not_start_the_job_again_over_its_budget(store, gate):
    step, watcher = CostlyGated("big", flops=1e21, gate=str(gate)), Recorder()
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(md.run, [step], store)
            (job,) = wait_for(lambda: pids(gate))
            attached = pool.submit(md.run, [step], store, budget=Budget(flops=1), watcher=watcher)
            wait_for(lambda: watcher.saw("attempt", attached=True))
            os.kill(job, signal.SIGKILL)
            assert attached.result()[0].cause == "budget"
        finally:
            (gate / "open").touch()
