"""Carries out a plan, with independent steps side by side. It needs no daemon, and Dagster's assets call it too."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from marin_dagster.core import Artifact, Decision, Step, Store, UserError
from marin_dagster.core.events import Event
from marin_dagster.core.planner import Planner
from marin_dagster.launch.interface import Profile, find_profile
from marin_dagster.launch.supervisor import Interrupt, StepFailed, Supervisor


@dataclass(frozen=True)
class Outcome:
    step: Step
    status: Literal["built", "reused", "failed", "skipped"]
    reason: str
    artifact: Artifact | None = None
    traceback: str | None = None


class Watcher:
    """Hears what a run does. Its methods are called on the thread that called `run`."""

    def started(self, name: str, reason: str) -> None: ...

    def event(self, name: str, event: Event) -> None: ...

    def finished(self, outcome: Outcome) -> None: ...

    def wants_jobs_stopped(self) -> bool:
        """Asked when the run is interrupted. False leaves the jobs running, for a later run to attach to."""
        return True


def default_jobs() -> int:
    return max(2, min(8, os.cpu_count() or 2))


class Runner:
    def __init__(
        self,
        planner: Planner,
        *,
        profiles: Mapping[str, Profile] | None = None,
        watcher: Watcher | None = None,
        inline: bool = False,
        jobs: int | None = None,
    ) -> None:
        """`inline` builds in this process, one step at a time, and lets a step's exception through to a debugger."""
        self._planner, self._store = planner, planner.store
        self._profiles, self._watcher = profiles or {}, watcher or Watcher()
        self._inline, self._jobs = inline, jobs or default_jobs()
        self._interrupt = Interrupt()
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._threads: dict[str, threading.Thread] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._waiting: dict[str, set[str]] = {}
        self._children: dict[str, list[Step]] = {}
        self._ready: list[Step] = []

    def run(self, decisions: list[Decision]) -> list[Outcome]:
        """An outcome for each decision. A failure stops only the steps below it."""
        todo = {decision.name: decision.step for decision in decisions if decision.action != "reuse"}
        for step in todo.values():
            find_profile(self._profiles, step)
            self._waiting[step.name] = {parent.name for parent in step.parents} & todo.keys()
            for parent in self._waiting[step.name]:
                self._children.setdefault(parent, []).append(step)
        self._ready = [step for step in todo.values() if not self._waiting[step.name]]
        for decision in decisions:
            if decision.action == "reuse":
                self._finish(Outcome(decision.step, "reused", decision.reason, decision.artifact))
        try:
            while self._ready or self._threads:
                if self._ready and len(self._threads) < self._jobs:
                    self._start(self._ready.pop(0))
                else:
                    self._calls.get()()
        except BaseException:
            self._interrupt.stop_jobs = self._watcher.wants_jobs_stopped()
            self._interrupt.raised.set()
            for thread in self._threads.values():
                thread.join()
            raise
        return [self._outcomes[decision.name] for decision in decisions]

    def _start(self, step: Step) -> None:
        if blocked := [one.name for one in step.parents if self._outcomes[one.name].status in ("failed", "skipped")]:
            self._finish(Outcome(step, "skipped", f"{blocked[0]} was not built"))
            return
        try:
            decision = self._planner.decide_again(step)
        except UserError as error:
            if self._inline:
                raise
            self._finish(Outcome(step, "failed", str(error)))
            return
        if decision.action == "reuse":
            self._finish(Outcome(step, "reused", decision.reason, decision.artifact))
            return
        self._watcher.started(step.name, decision.reason)
        if self._inline:
            self._finish(self._build(decision, lambda event: self._watcher.event(step.name, event)))
        else:
            self._threads[step.name] = threading.Thread(target=self._build_aside, args=(decision,), daemon=True)
            self._threads[step.name].start()

    def _build_aside(self, decision: Decision) -> None:
        def emit(event: Event) -> None:
            self._calls.put(lambda: self._watcher.event(decision.name, event))

        try:
            outcome = self._build(decision, emit)
        except Exception as error:
            message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            outcome = Outcome(decision.step, "failed", message, traceback=getattr(error, "traceback", None))
        self._calls.put(lambda: self._finish(outcome))

    def _build(self, decision: Decision, emit: Callable[[Event], None]) -> Outcome:
        assert decision.resolved and decision.key
        # Looked up again, since another run may have replaced the damaged generation by now.
        if (present := self._store.get(decision.key)) and (problems := present.damage()):
            present.retire(f"damaged: {problems[0]}")
        profile = find_profile(self._profiles, decision.step)
        supervisor = Supervisor(decision.resolved, decision.key, self._store, profile, emit, self._interrupt)
        artifact, built = supervisor.run(inline=self._inline)
        if built:
            return Outcome(decision.step, "built", decision.reason, artifact)
        return Outcome(decision.step, "reused", "another run built it meanwhile", artifact)

    def _finish(self, outcome: Outcome) -> None:
        name = outcome.step.name
        self._threads.pop(name, None)
        self._outcomes[name] = outcome
        if outcome.artifact:
            self._planner.settle(self._planner.decisions[name], outcome.artifact)
            self._store.names.move(name, outcome.artifact.key)
        self._watcher.finished(outcome)
        for child in self._children.get(name, ()):
            self._waiting[child.name].discard(name)
            if not self._waiting[child.name]:
                self._ready.append(child)


def run(
    steps: Iterable[Step],
    store: Store | None = None,
    *,
    profiles: Mapping[str, Profile] | None = None,
    inline: bool = False,
    watcher: Watcher | None = None,
) -> list[Outcome]:
    """Builds whatever `steps` and their ancestors lack, without Dagster. Failures are among the outcomes."""
    planner = Planner(store or Store())
    return Runner(planner, profiles=profiles, watcher=watcher, inline=inline).run(planner.plan(steps))


def build(
    step: Step,
    store: Store | None = None,
    *,
    profiles: Mapping[str, Profile] | None = None,
    inline: bool = False,
    watcher: Watcher | None = None,
) -> Artifact:
    """One step's artifact, built with its missing ancestors if need be. Raises `StepFailed` if a job fails."""
    outcomes = run([step], store, profiles=profiles, inline=inline, watcher=watcher)
    for outcome in outcomes:
        if outcome.status == "failed":
            raise StepFailed(f"{outcome.step.name} failed: {outcome.reason}", outcome.traceback)
    assert outcomes[-1].artifact
    return outcomes[-1].artifact
