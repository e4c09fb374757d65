"""`marin-dagster run`: a plan carried out as a Dagster run, followed from the terminal."""

import threading
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import dagster as dg

from marin_dagster.core import Decision, Store
from marin_dagster.core.events import EventReader
from marin_dagster.launch import Outcome, Watcher
from marin_dagster.orchestration.definitions import Lab
from marin_dagster.orchestration.instance import open_instance
from marin_dagster.orchestration.loading import asset_job
from marin_dagster.orchestration.reporting import INVOCATION, asset_key, is_current, materialization

# Each report takes about 20 ms, so past this many hits only those that Dagster has wrong are reported.
_ALWAYS_REPORTED = 200


def execute(lab: Lab, store: Store, decisions: list[Decision], watcher: Watcher) -> list[Outcome]:
    """Reports the hits, and runs an op for each other step. The lab must have come from `load_lab`."""
    invocation = uuid.uuid4().hex
    misses = [asset_key(decision.name) for decision in decisions if decision.action != "reuse"]
    with open_instance(store) as instance:
        outcomes = _report_hits(instance, lab, store, decisions, invocation)
        for outcome in outcomes.values():
            watcher.finished(outcome)
        if misses:
            follower = _Follower(instance, lab, store, invocation, watcher, outcomes)
            with follower:
                dg.execute_job(
                    dg.reconstructable(asset_job),
                    instance,
                    asset_selection=misses,
                    tags={INVOCATION: invocation},
                    run_config={"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}},
                )
            if follower.interrupted:
                raise KeyboardInterrupt
    for decision in decisions:
        if decision.name not in outcomes:
            blocked = [one.name for one in decision.step.parents if outcomes[one.name].artifact is None]
            outcomes[decision.name] = (
                Outcome(decision.step, "skipped", f"{blocked[0]} was not built")
                if blocked
                else Outcome(decision.step, "failed", follower.failure or "Dagster did not run it.")
            )
            watcher.finished(outcomes[decision.name])
    return [outcomes[decision.name] for decision in decisions]


def _report_hits(
    instance: dg.DagsterInstance, lab: Lab, store: Store, decisions: list[Decision], invocation: str
) -> dict[str, Outcome]:
    artifacts = {decision.name: decision.artifact for decision in decisions if decision.artifact}
    hits = [Outcome(one.step, "reused", one.reason, one.artifact) for one in decisions if one.action == "reuse"]
    feeding = {parent.name for one in decisions if one.action != "reuse" for parent in one.step.parents}
    many = len(hits) > _ALWAYS_REPORTED
    latest = instance.get_latest_materialization_events([asset_key(hit.step.name) for hit in hits]) if many else {}
    for hit in hits:
        store.names.move(hit.step.name, artifacts[hit.step.name].key)
        event = materialization(hit, artifacts, lab.versions, invocation)
        shown = latest.get(event.asset_key)
        if hit.step.name in feeding or not is_current(shown and shown.asset_materialization, event):
            instance.report_runless_asset_event(event)
    return {hit.step.name: hit for hit in hits}


class _Follower:
    """Turns a run's Dagster events, and the events of the jobs that they announce, into calls on a watcher."""

    def __init__(
        self,
        instance: dg.DagsterInstance,
        lab: Lab,
        store: Store,
        invocation: str,
        watcher: Watcher,
        outcomes: dict[str, Outcome],
    ) -> None:
        self._instance, self._lab, self._store, self._watcher, self._outcomes = instance, lab, store, watcher, outcomes
        self._filter = dg.RunsFilter(tags={INVOCATION: invocation})
        self._run_id: str | None = None
        self._cursor: str | None = None
        self._readers: dict[str, EventReader] = {}
        self._assets_of_ops: dict[str, str] = {}
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="follower", daemon=True)
        self.interrupted = False
        self.failure: str | None = None

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self._poll()

    def _follow(self) -> None:
        while not self._done.wait(0.3):
            try:
                self._poll()
            except Exception:  # The run goes on whatever happens to its display, and the last poll catches up.
                continue

    def _poll(self) -> None:
        if self._run_id is None:
            self._run_id = next(iter(self._instance.get_run_ids(self._filter)), None)
        if self._run_id is None:
            return
        kinds = dg.DagsterEventType
        handlers: Mapping[dg.DagsterEventType, Callable[[dg.DagsterEvent], None]] = {
            kinds.ASSET_MATERIALIZATION_PLANNED: self._planned,
            kinds.ASSET_OBSERVATION: self._observed,
            kinds.ASSET_MATERIALIZATION: self._materialized,
            kinds.STEP_FAILURE: self._failed,
            kinds.ENGINE_EVENT: self._engine,
            kinds.RUN_FAILURE: self._run_failed,
        }
        batch = self._instance.get_records_for_run(self._run_id, self._cursor, of_type=set(handlers))
        for record in batch.records:
            event = record.event_log_entry.get_dagster_event()
            handlers[event.event_type](event)
        self._cursor = batch.cursor
        for name in list(self._readers):
            self._drain(name)

    def _drain(self, name: str) -> None:
        for event in self._readers[name].read() if name in self._readers else ():
            self._watcher.event(name, event)

    def _finish(self, outcome: Outcome) -> None:
        name = outcome.step.name
        self._drain(name)
        self._readers.pop(name, None)
        if name not in self._outcomes or (outcome.status != "reused" and self._outcomes[name].status == "reused"):
            self._outcomes[name] = outcome
            self._watcher.finished(outcome)

    def _planned(self, event: dg.DagsterEvent) -> None:
        self._assets_of_ops[str(event.step_key)] = _name(event)

    def _observed(self, event: dg.DagsterEvent) -> None:
        shown = _values(event.asset_observation_data.asset_observation.metadata)
        if shown["status"] != "running":
            name, attached = _name(event), shown["status"] == "attached"
            self._drain(name)
            self._watcher.started(name, shown["reason"])
            self._watcher.event(name, {"type": "attempt", **shown, "attached": attached})
            folder = self._store.log(shown["key"]).events_folder(shown["attempt"])
            self._readers[name] = EventReader(folder, last_chunks=5 if attached else None)

    def _materialized(self, event: dg.DagsterEvent) -> None:
        name, shown = _name(event), _values(event.materialization.metadata)
        artifact = self._store.get(shown["key"], name)
        self._finish(Outcome(self._lab.steps[name], shown["status"], shown["reason"], artifact))

    def _failed(self, event: dg.DagsterEvent) -> None:
        data, name = event.step_failure_data, self._assets_of_ops[str(event.step_key)]
        if data.user_failure_data:
            shown = _values(data.user_failure_data.metadata)
            reason = data.user_failure_data.description or ""
            self._finish(Outcome(self._lab.steps[shown["step"]], "failed", reason, traceback=shown.get("traceback")))
            if shown["step"] != name:
                self._finish(Outcome(self._lab.steps[name], "skipped", f"{shown['step']} was not built"))
        elif data.error and data.error.cls_name == "DagsterExecutionInterruptedError":
            self.interrupted = True
        elif data.error:
            cause = data.error.cause or data.error
            self._finish(Outcome(self._lab.steps[name], "failed", cause.message.strip(), traceback=cause.to_string()))

    def _engine(self, event: dg.DagsterEvent) -> None:
        self.interrupted |= "steps_interrupted" in (event.engine_event_data.metadata or {})

    def _run_failed(self, event: dg.DagsterEvent) -> None:
        error = event.job_failure_data.error
        self.interrupted |= error is not None and error.cls_name == "DagsterExecutionInterruptedError"
        self.failure = error.message.strip() if error else event.message


def _name(event: dg.DagsterEvent) -> str:
    assert event.asset_key
    return event.asset_key.to_user_string()


def _values(metadata: Mapping[str, dg.MetadataValue]) -> dict[str, Any]:
    return {name: entry.value for name, entry in metadata.items()}
