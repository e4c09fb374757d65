"""The body of every asset: a thin launcher that plans its step, builds what is missing, and tells Dagster."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import dagster as dg

from marin_dagster.core import Artifact, Step, Store, UserError
from marin_dagster.core.events import Event
from marin_dagster.core.planner import Planner
from marin_dagster.launch import Outcome, Watcher
from marin_dagster.launch.runner import Runner
from marin_dagster.orchestration.reporting import (
    INVOCATION,
    asset_key,
    is_current,
    materialization,
    metadata,
    provenance,
)

_LOOK_BACK = 20


def materialize_step(context: dg.AssetExecutionContext, step: Step, versions: Mapping[str, str]) -> Iterator[Any]:
    _end_with_the_run()
    store, compute = context.resources.store.open(), context.resources.compute
    settled = _settled_parents(context, step, store)
    watcher = _DagsterWatcher(context, step, versions, settled)
    try:
        planner = Planner(store, settled)
        runner = Runner(planner, profiles=compute.profiles, watcher=watcher, jobs=compute.jobs)
        outcomes = runner.run(planner.plan([step]))
    except UserError as error:
        raise dg.Failure(str(error), metadata={"step": step.name}, allow_retries=False) from None
    for failed in (outcome for outcome in outcomes if outcome.status == "failed"):
        details = {"step": failed.step.name, **({"traceback": failed.traceback} if failed.traceback else {})}
        raise dg.Failure(failed.reason, metadata=details)
    own = outcomes[-1]
    assert own.artifact
    yield dg.MaterializeResult(
        asset_key=asset_key(step.name),
        metadata=metadata(own),
        data_version=dg.DataVersion(own.artifact.digest),
        tags=provenance(own, watcher.artifacts, watcher.invocation),
    )


def _invocation(context: dg.AssetExecutionContext) -> str:
    return context.run.tags.get(INVOCATION, context.run.run_id)


def _settled_parents(context: dg.AssetExecutionContext, step: Step, store: Store) -> dict[str, Artifact]:
    """The parents that this run has already dealt with.

    They are taken as they are. Otherwise a raw file edited during a week of training would have the evaluation
    that follows it train again.
    """
    settled = {}
    for parent in step.parents:
        records = context.instance.fetch_materializations(asset_key(parent.name), limit=_LOOK_BACK).records
        for event in (record.asset_materialization for record in records):
            if event and (event.tags or {}).get(INVOCATION) == _invocation(context):
                if artifact := store.get(str(event.metadata["key"].value), parent.name):
                    settled[parent.name] = artifact
                break
    return settled


def _end_with_the_run() -> None:
    """Has this op's process end, leaving its jobs running, if the run's own process is killed."""
    parent = multiprocessing.parent_process()
    if parent is None or not multiprocessing.current_process().name.startswith("ForkServer"):
        return

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, name="run-watch", daemon=True).start()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


class _DagsterWatcher(Watcher):
    def __init__(
        self,
        context: dg.AssetExecutionContext,
        step: Step,
        versions: Mapping[str, str],
        settled: Mapping[str, Artifact],
    ) -> None:
        self._context, self._step, self._versions, self._settled = context, step, versions, settled
        self.invocation = _invocation(context)
        self.artifacts: dict[str, Artifact] = {}
        self._reasons: dict[str, str] = {}
        self._started = time.monotonic()
        self._progress_due: dict[str, float] = {}

    def started(self, name: str, reason: str) -> None:
        self._reasons[name] = reason

    def event(self, name: str, event: Event) -> None:
        if event["type"] == "log":
            self._context.log.info("%s", event["text"] if name == self._step.name else f"{name}: {event['text']}")
        elif event["type"] == "attempt":
            status = "attached" if event["attached"] else "building"
            self._observe(name, status=status, reason=self._reasons[name], key=event["key"], attempt=event["attempt"])
        elif (now := time.monotonic()) >= self._progress_due.setdefault(name, now + 2):
            self._progress_due[name] = now + min(600.0, max(5.0, (now - self._started) / 20))
            share = {"percent": round(100 * event["done"] / event["total"], 1)} if event["total"] else {}
            figures = {figure: value for figure, value in event["figures"].items() if value is not None}
            self._observe(name, **{**figures, **share, event["unit"] or "done": event["done"], "status": "running"})

    def _observe(self, name: str, /, **shown: Any) -> None:
        self._context.log_event(dg.AssetObservation(asset_key(name), metadata=shown))

    def finished(self, outcome: Outcome) -> None:
        name = outcome.step.name
        if outcome.artifact is None:
            return
        self.artifacts[name] = outcome.artifact
        if name == self._step.name or name in self._settled:
            return
        event = materialization(outcome, self.artifacts, self._versions, self.invocation)
        latest = self._context.instance.get_latest_materialization_event(event.asset_key)
        if outcome.status == "built" or not is_current(latest and latest.asset_materialization, event):
            self._context.log_event(event)

    def wants_jobs_stopped(self) -> bool:
        """Dagster raises one exception for a cancellation and for an evicted worker. Only the first stops jobs."""
        run = self._context.instance.get_run_by_id(self._context.run.run_id)
        cancelled = run is not None and run.status in (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED)
        return cancelled or INVOCATION in self._context.run.tags
