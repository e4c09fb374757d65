"""A canary's verdicts, kept in the store after its outputs have expired."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from marin_dagster.canaries.canary import Canary
from marin_dagster.core import Store, UserError
from marin_dagster.core.explain import differences
from marin_dagster.core.journal import Entry, Journal, now
from marin_dagster.core.process import Process
from marin_dagster.core.receipt import receipt_changes

Status = Literal["pass", "regression", "infrastructure failure", "not run"]


@dataclass(frozen=True)
class Result:
    canary: str
    verdict: Status
    reasons: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    device: str | None = None
    changes: list[str] = field(default_factory=list)
    """Since the last green run: commits, libraries and config."""
    time: str = field(default_factory=now)
    identity: dict[str, Any] | None = None
    receipt: dict[str, Any] | None = None


class History:
    def __init__(self, canary: Canary, store: Store) -> None:
        self._canary = canary
        self._journal = Journal(store.root / f"canaries/{store.namespace}/{canary.name}")

    def results(self) -> list[Result]:
        return [Result(**entry.record["result"]) for entry in self._journal.entries() if "result" in entry.record]

    def add(self, event: str, **fields: Any) -> None:
        while not self._journal.append(self._journal.last(), event, **fields):
            continue

    def begin(self) -> bool:
        """False if another run of this canary is under way."""
        last = self._journal.last()
        if self._is_running(last):
            return False
        return self._journal.append(last, "started", process=Process.current()._asdict()) is not None

    def _is_running(self, last: Entry | None) -> bool:
        if last is None or last.record["event"] != "started":
            return False
        alive = Process(**last.record["process"]).is_alive()
        return _hours_since(last) < self._canary.overdue_hours if alive is None else alive

    def lapse(self) -> Result | None:
        """The verdict that is owed if the last run died without one, or if none has begun for too long."""
        last = self._journal.last()
        if last is None or self._is_running(last):
            return None
        if last.record["event"] == "started":
            return Result(self._canary.name, "infrastructure failure", ["its launcher died before it had a verdict"])
        if (hours := _hours_since(last)) > self._canary.overdue_hours:
            return Result(self._canary.name, "not run", [f"no run has begun for {hours:.0f} hours"])
        return None

    def accept(self) -> None:
        """Forgets the green runs so far, after a change that was meant to move the figures."""
        if self._is_running(self._journal.last()):
            raise UserError(f"{self._canary.name} is running. Accept its figures once it has a verdict.")
        self.add("accepted")

    def greens(self, device: str | None = None) -> list[Result]:
        """The latest first, since the last `accept`; with `device`, only on that kind."""
        found: list[Result] = []
        for entry in self._journal.newest_first():
            if entry.record["event"] == "accepted" or len(found) == self._canary.history:
                break
            result = entry.record.get("result")
            if result and result["verdict"] == "pass" and device in (None, result["device"]):
                found.append(Result(**result))
        return found

    def drifts(self, figures: Mapping[str, Any], device: str) -> list[str]:
        """A line for each figure that has moved too far from the recent green runs."""
        greens, lines = self.greens(device), []
        for name, allowed in self._canary.drift.items():
            past = [green.figures[name] for green in greens if green.figures.get(name) is not None]
            value = figures.get(name)
            if not past or value is None:
                continue
            if allowed == 0 or isinstance(value, str):
                if value != past[0]:
                    lines.append(f"{name} is {value}, and was {past[0]} in the last green run")
                continue
            usual = statistics.median(past)
            if (value - usual) * allowed > allowed**2 * abs(usual):
                lines.append(f"{name} is {value:.4g} against {usual:.4g} in recent green runs, beyond {allowed:+.0%}")
        return lines

    def changes(self, identity: Mapping[str, Any] | None, receipt: Mapping[str, Any], device: str | None) -> list[str]:
        green = next(iter(self.greens(device) or self.greens()), None)
        if green is None or green.receipt is None or green.identity is None:
            return []
        differs = identity is not None and identity["config"] != green.identity["config"]
        config = [differences(green.identity, identity)] if identity and differs else []
        return [*config, *receipt_changes(green.receipt, receipt)]


def _hours_since(entry: Entry) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(entry.record["time"])).total_seconds() / 3600
