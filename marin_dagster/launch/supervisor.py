"""Sees one key through to its commit: launches a job or attaches to a live one, follows it, and retries."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import quote

from marin_dagster.core import Artifact, Decision, Store, UserError
from marin_dagster.core.builder import Hooks, attempt
from marin_dagster.core.events import Event, EventReader
from marin_dagster.core.journal import Entry
from marin_dagster.core.process import Process
from marin_dagster.launch.interface import Job, JobSpec, Profile
from marin_dagster.launch.local import LocalLauncher
from marin_dagster.launch.slots import Slots

# How long the store may be unreachable before a launcher gives up following. The job carries on regardless.
_OUTAGE_SECONDS = 600.0
_LEASES_OF_PATIENCE = 7


class StepFailed(UserError):
    """A step's job ended without committing."""

    def __init__(self, message: str, cause: str, traceback: str | None = None) -> None:
        super().__init__(message)
        self.cause, self.traceback = cause, traceback


@dataclass
class Interrupt:
    """Tells supervisors to return early, and whether to stop their jobs or leave them running."""

    raised: threading.Event = field(default_factory=threading.Event)
    stop_jobs: bool = True


class Supervisor:
    """Besides a job's own events, `emit` gets {"type": "attempt", "key", "attempt", "attached"} for each claim."""

    def __init__(
        self, decision: Decision, store: Store, profile: Profile, emit: Callable[[Event], None], interrupt: Interrupt
    ) -> None:
        assert decision.resolved and decision.identity and decision.key
        step, key, self._identity = decision.resolved, decision.key, decision.identity
        self._step, self._key, self._store, self._profile = step, key, store, profile
        self._emit, self._interrupt = emit, interrupt
        self._launcher = profile.launcher or LocalLauncher()
        self._slots = Slots(store, f"{self._launcher.place()}/{quote(step.compute, safe='')}", profile.slots)
        self._queued = False
        self._log = store.log(key)
        self._job: Job | None = None
        self._spec: JobSpec | None = None
        self._claim: Entry | None = None
        self._events: EventReader | None = None
        self._failures = 0
        self._seen = 0
        self._last_alive = time.monotonic()
        # Its own job may be silent only because the machine slept, or the store was out of reach.
        self._patience = _LEASES_OF_PATIENCE * store.lease_seconds

    def run(self, before_launch: Callable[[], None], *, inline: bool = False) -> tuple[Artifact, bool]:
        """The artifact, and whether this run built it rather than another that was under way."""
        self._before_launch = before_launch
        started = reached = time.monotonic()
        slowest = 0.5 if self._store.root.is_local else 2.0
        while True:
            try:
                if outcome := self._poll(inline):
                    return outcome
                reached = time.monotonic()
            except UserError:
                raise
            except Exception:
                if inline or self._claim is None or time.monotonic() - reached > _OUTAGE_SECONDS:
                    raise
            if self._interrupt.raised.wait(min(slowest, 0.02 + (time.monotonic() - started) / 40)):
                if self._interrupt.stop_jobs:
                    self._stop()
                message = "It was cancelled." if self._interrupt.stop_jobs else "Its job was left running."
                raise StepFailed(message, "cancelled")

    def _poll(self, inline: bool) -> tuple[Artifact, bool] | None:
        # Read before the log, so that an ended job's last record is certain to be seen.
        ending = self._job.ended() if self._job else None
        if ending:
            self._slots.release()
        last = self._log.last()
        event = last.record["event"] if last else None
        if self._spec and self._claim is None and last:
            self._find_own_claim(last)
        if self._claim and last:
            if outcome := self._follow(self._claim, last, ending):
                return outcome
        elif last and event == "committed":
            self._wait_for_exit()
            return Artifact(self._store, self._key, last, self._step.name), False
        elif last and event == "claimed" and not self._log.why_dead(last):
            self._begin(last, attached=True)
        elif self._job is None:
            self._seen = last.number if last else 0
            return self._start(inline)
        elif ending:
            self._job = self._spec = None
            if not last or last.number == self._seen:
                self._retry_or_raise("died", f"It never started. {ending}")
        return None

    def _start(self, inline: bool) -> tuple[Artifact, bool] | None:
        self._before_launch()
        spec = JobSpec(self._step, self._identity, self._store, grace_seconds=self._profile.grace)
        if inline:
            artifact = attempt(self._step, self._identity, self._store, spec.claim(), Hooks(on_progress=self._emit))
            return (artifact, True) if artifact else None
        if not self._slots.take(spec):
            if not self._queued:
                text = f"Waiting: the profile {self._step.compute} runs {self._profile.slots} at a time."
                self._emit({"type": "log", "time": time.time(), "text": text})
            self._queued = True
            return None
        try:
            self._spec, self._job = spec, self._launcher.launch(spec, self._profile)
        except BaseException:
            self._slots.release()
            raise
        return None

    def _find_own_claim(self, last: Entry) -> None:
        """A quick job can claim and end between two polls."""
        for number in range(self._seen + 1, last.number + 1):
            entry = self._log.read(number)
            if entry.record["event"] == "claimed" and self._is_own(entry):
                self._begin(entry, attached=False)

    def _begin(self, claim: Entry, *, attached: bool) -> None:
        self._claim = claim
        self._events = EventReader(self._log.events_folder(claim.number), last_chunks=5 if attached else None)
        self._emit({"type": "attempt", "key": self._key, "attempt": claim.number, "attached": attached})

    def _follow(self, claim: Entry, last: Entry, ending: str | None) -> tuple[Artifact, bool] | None:
        for event in self._events.read() if self._events else ():
            self._emit(event)
        if last.number == claim.number:
            if ending and self._is_own(claim):
                self._log.fail(claim, "died", ending)
            elif not (reason := self._log.why_dead(claim)):
                self._last_alive = time.monotonic()
            elif not self._is_own(claim) or time.monotonic() - self._last_alive > self._patience:
                self._log.fail(claim, "died", f"The job stopped: {reason}.")
            return None
        end = self._log.read(claim.number + 1)
        responsible = self._is_responsible(claim)
        if end.record["event"] == "committed":
            self._wait_for_exit()
            return Artifact(self._store, self._key, end, self._step.name), responsible
        self._wait_for_exit()
        if self._job:
            self._job.stop()
            self._slots.release()
        self._job = self._spec = self._claim = None
        taken_over = last.number > end.number
        # Another run's cancellation or crash is no verdict on the step, so this run takes its turn.
        if not taken_over and (responsible or end.record["cause"] in ("error", "invalid")):
            self._retry_or_raise(end.record["cause"], end.record["error"], end.record.get("traceback"))
        return None

    def _retry_or_raise(self, cause: str, error: str, traceback: str | None = None) -> None:
        self._failures += 1
        # A cancellation that was not this run's own may be a preemption, so it counts as a death.
        cause = "died" if cause == "cancelled" else cause
        if cause == "invalid" or self._failures > self._step.retries:
            raise StepFailed(error, cause, traceback if cause == "error" else None)
        self._emit({"type": "log", "time": time.time(), "text": f"Retry {self._failures} after: {error}"})
        self._interrupt.raised.wait(min(60.0, 0.5 * 2 ** (self._failures - 1)))

    def _is_own(self, claim: Entry) -> bool:
        return self._spec is not None and claim.record["token"] == self._spec.token

    def _is_responsible(self, claim: Entry) -> bool:
        """A job is this run's if this run launched it, or if the run that did is dead."""
        launcher = claim.record.get("launcher")
        if self._is_own(claim) or not launcher or launcher == claim.record["builder"]:
            return self._is_own(claim)
        return Process(**launcher).is_alive() is False

    def _wait_for_exit(self) -> None:
        """Lets a job release its devices before the next one starts."""
        deadline = time.monotonic() + 10
        while self._job and not self._job.ended() and time.monotonic() < deadline:
            time.sleep(0.01)
        if self._job and self._job.ended():
            self._slots.release()

    def _stop(self) -> None:
        if self._job:
            self._job.stop()
            self._slots.release()
        claim = self._log.last()
        if not claim or claim.record["event"] != "claimed" or not self._is_responsible(claim):
            return
        job = self._job if self._is_own(claim) else self._launcher.attach(claim.record)
        if job:
            job.stop()
            self._log.fail(claim, "cancelled", "It was cancelled.")
