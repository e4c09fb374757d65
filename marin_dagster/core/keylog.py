"""A key's log: claimed, failed, committed and retired records, in numbered order.

Only a `claimed` record can be followed by `committed`, and both the commit and a takeover of that claim need the
number after it. So a builder that lost its lease cannot commit.
"""

import json
import time
from datetime import datetime
from typing import Any

from marin_dagster.core.journal import Entry, Journal
from marin_dagster.core.paths import StorePath
from marin_dagster.core.process import Process


class KeyLog(Journal):
    def __init__(self, home: StorePath) -> None:
        super().__init__(home / "log")
        self.home = home

    def heartbeat_path(self, attempt: int) -> StorePath:
        return self.home / f"heartbeat-{attempt:06d}.json"

    def events_folder(self, attempt: int) -> StorePath:
        return self.home / f"events-{attempt:06d}"

    def why_dead(self, claim: Entry) -> str | None:
        """Why this claim no longer holds, or None while its builder is alive."""
        if Process(**claim.record["builder"]).is_alive() is False:
            return "its process died"
        try:
            beat = float(json.loads(self.heartbeat_path(claim.number).read_bytes())["time"])
        except (FileNotFoundError, ValueError, KeyError):
            beat = datetime.fromisoformat(claim.record["time"]).timestamp()
        silence = time.time() - beat
        return f"it gave no heartbeat for {silence:.0f} s" if silence > claim.record["lease_seconds"] else None

    def live_claim(self) -> Entry | None:
        last = self.last()
        return last if last and last.record["event"] == "claimed" and not self.why_dead(last) else None

    def fail(self, claim: Entry, cause: str, error: str, **details: Any) -> Entry | None:
        """Ends an attempt. `cause` is "error", "invalid" (a user's mistake), "cancelled" or "died"."""
        return self.append(claim, "failed", cause=cause, error=error, **details)

    def lineage(self) -> int:
        """How often the key was started afresh. Children are resumed from only within one lineage."""
        return sum(entry.record["event"] == "retired" and entry.record["afresh"] for entry in self.entries())

    def attempts(self) -> list[dict[str, Any]]:
        """Each claim with its outcome, oldest first."""
        entries = self.entries()
        outcomes = {entry.number - 1: entry.record for entry in entries}
        attempts: list[dict[str, Any]] = []
        for claim in entries:
            if claim.record["event"] != "claimed":
                continue
            end: dict[str, Any] = outcomes.get(claim.number) or {"event": "died" if self.why_dead(claim) else "running"}
            attempts.append(
                {
                    "attempt": claim.number,
                    "generation": claim.record["generation"],
                    "outcome": end["event"],
                    "started": claim.record["time"],
                    "ended": end.get("time"),
                    "source": claim.record["source"],
                    **{field: end[field] for field in ("cause", "error", "digest") if field in end},
                }
            )
        return attempts
