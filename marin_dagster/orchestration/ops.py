"""What every op that launches jobs shares: its run's budget, its tie to that run, and its reports to Dagster."""

import json
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import dagster as dg

from marin_dagster.core.events import Event
from marin_dagster.core.planner import SETTLED
from marin_dagster.core.process import Process
from marin_dagster.launch import Outcome, Watcher
from marin_dagster.launch.budget import Spending
from marin_dagster.launch.runner import Policy
from marin_dagster.orchestration.invocation import Invocation
from marin_dagster.orchestration.lab import Lab, asset_key
from marin_dagster.orchestration.reporting import Reporter

Context = dg.AssetExecutionContext | dg.OpExecutionContext
OVER_BUDGET = "marin/over_budget"
WORKER = ".dagster/marin_worker"
"""A hidden tag: the run's id, and the process that runs its ops."""
_AUTOMATION_TAGS = (
    "dagster/sensor_name", "dagster/schedule_name", "dagster/auto_materialize", "dagster/from_automation_condition",
)  # fmt: skip
_STATUS_SECONDS = 2.0


def run_policy(context: Context, lab: Lab) -> Policy:
    tags, invocation = context.run.tags, Invocation.inherited()
    over_budget = invocation.over_budget if invocation else tags.get(OVER_BUDGET, "").lower() in ("true", "1", "yes")
    policy = lab.policy(automated=any(tag in tags for tag in _AUTOMATION_TAGS), over_budget=over_budget)
    return replace(
        policy, spending=Spending(Path(context.instance.storage_directory(), context.run.run_id, "spent.json"))
    )


def _is_forked_op() -> bool:
    return multiprocessing.current_process().name.startswith("ForkServer")


def end_with_the_run() -> None:
    """Has this op's process end, leaving its jobs running, if the run's own process is killed."""
    parent = multiprocessing.parent_process()
    if parent is None or not _is_forked_op():
        return

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, name="run-watch", daemon=True).start()
    if Invocation.inherited() is None:  # An evicted worker leaves its jobs running too.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def raise_on_failure(outcomes: Iterable[Outcome]) -> None:
    """For the first outcome that has failed, or that a gate has stopped."""
    for outcome in outcomes:
        if outcome.error or outcome.artifact is None:
            details = {"step": outcome.step.name, "status": "skipped" if outcome.status == "skipped" else "failed"}
            details |= {"traceback": outcome.traceback} if outcome.traceback else {}
            raise dg.Failure(outcome.error or outcome.reason, metadata=details)


class OpWatcher(Watcher):
    """Sends logs and progress to Dagster. With a `reporter`, it reports each step that has an asset, but for `own`."""

    def __init__(self, context: Context, lab: Lab, reporter: Reporter | None = None, own: str | None = None) -> None:
        self._context, self._lab, self._reporter, self._own = context, lab, reporter, own
        self._reasons: dict[str, str] = {}
        self._handlers: dict[int, Any] = {}
        self._signalled = threading.Event()
        self._started = self._status_read = time.monotonic()
        self._progress_due: dict[str, float] = {}

    def __enter__(self) -> Self:
        if not _is_forked_op():
            run_id = self._context.run.run_id
            self._context.instance.add_run_tags(run_id, {WORKER: json.dumps([run_id, *Process.current()])})
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def started(self, name: str, reason: str) -> None:
        self._reasons[name] = reason
        # Dagster's handlers raise wherever the op happens to be, and Ctrl-C fires them twice. That can be swallowed,
        # or cut short the stopping of jobs. So from the first job on, a signal is only noted, for `check`.
        if not self._handlers and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(signal.getsignal(number)):
                    self._handlers[number] = signal.signal(number, lambda *_: self._signalled.set())

    def event(self, name: str, event: Event) -> None:
        if event["type"] == "log":
            self._context.log.info("%s", f"{name}: {event['text']}")
        elif event["type"] == "attempt":
            status = "attached" if event["attached"] else "building"
            self._observe(name, status=status, reason=self._reasons[name], key=event["key"], attempt=event["attempt"])
        elif (now := time.monotonic()) >= self._progress_due.setdefault(name, now + 2):
            self._progress_due[name] = now + min(600.0, max(5.0, (now - self._started) / 20))
            share = {"percent": round(100 * event["done"] / event["total"], 1)} if event["total"] else {}
            figures = {figure: value for figure, value in event["figures"].items() if value is not None}
            self._observe(name, **{**figures, **share, event["unit"] or "done": event["done"], "status": "running"})

    def _observe(self, name: str, /, **shown: Any) -> None:
        if member := self._lab.members.get(name):
            key, partition = asset_key(member.asset), member.partition
        elif name in self._lab.steps:
            key, partition = asset_key(name), None
        else:
            self._context.log.info("%s", f"{name}: " + ", ".join(f"{what} {value}" for what, value in shown.items()))
            return
        self._context.log_event(dg.AssetObservation(key, metadata={**shown, "name": name}, partition=partition))

    def finished(self, outcome: Outcome) -> None:
        name = outcome.step.name
        if outcome.warning:
            self._context.log.error("%s", outcome.warning)
        if outcome.status == "failed" and name in self._lab.members:
            self._observe(name, status="failed", reason=outcome.reason)
        if self._reporter and name != self._own and outcome.reason != SETTLED:
            for event in self._reporter.events(outcome, only_news=outcome.status != "built"):
                if isinstance(event, dg.AssetCheckEvaluation):
                    self._context.instance.report_runless_asset_event(event)
                else:
                    self._context.log_event(event)

    def _is_cancelled(self) -> bool:
        run = self._context.instance.get_run_by_id(self._context.run.run_id)
        return run is not None and run.status in (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED)

    def check(self) -> None:
        """The UI can signal only the runs that it launched itself, so others look for its request."""
        if self._signalled.is_set():
            raise dg.DagsterExecutionInterruptedError
        if time.monotonic() - self._status_read > _STATUS_SECONDS:
            self._status_read = time.monotonic()
            if self._is_cancelled():
                raise dg.DagsterExecutionInterruptedError

    def wants_jobs_stopped(self) -> bool:
        """Dagster raises one exception for a cancellation and for an evicted worker. Only the first stops jobs."""
        return self._is_cancelled() or Invocation.inherited() is not None
