"""A key's log: claimed, failed, committed and retired records, in numbered order.

A builder commits in the record after its claim, and both that commit and a takeover of that claim need the
number after it. So a builder that lost its lease cannot commit.
"""

import json
import time
from datetime import datetime
from typing import Any

from marin_dagster.core.journal import Entry, Journal
from marin_dagster.core.paths import StorePath
from marin_dagster.core.process import Process
from marin_dagster.core.receipt import receipt_changes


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

    def newest_commit(self) -> tuple[Entry | None, bool]:
        """The commit that stands for the key, and whether it has been retired. Records outlive payloads."""
        retired = False
        for entry in self.newest_first():
            if entry.record["event"] == "committed":
                return entry, retired
            if entry.record["event"] == "retired":
                if entry.record["afresh"]:
                    break
                retired = True
        return None, False

    def commits(self) -> list[Entry]:
        return [entry for entry in self.entries() if entry.record["event"] == "committed"]

    def second_digest(self) -> str | None:
        """A warning, if the newest two generations of a deterministic key differ."""
        records = [commit.record for commit in self.commits()[-2:]]
        if len(records) < 2 or not records[1]["deterministic"] or records[0]["digest"] == records[1]["digest"]:
            return None
        was, now = (record["receipt"] for record in records)
        changes = "; ".join(receipt_changes(was, now)) or "nothing that the receipts record"
        return (
            f"NOT DETERMINISTIC: {records[1]['name']} says that it is, but one key gave the digest "
            f"{records[0]['digest'][:12]} and then {records[1]['digest'][:12]}. "
            f"Between the two, this changed: {changes}."
        )

    def start_afresh(self, reason: str) -> None:
        """Has the next build start from nothing, whatever earlier attempts left. A live attempt is left alone."""
        while (last := self.last()) and not last.record.get("afresh"):
            if last.record["event"] != "claimed":
                self.append(last, "retired", reason=reason, afresh=True)
            elif dead := self.why_dead(last):
                self.fail(last, "died", f"The builder stopped: {dead}.")
            else:
                return

    def lineage(self) -> int:
        """How often the key was started afresh. Children are resumed from only within one lineage."""
        entries = self.entries()
        if entries and "restored_lineage" in entries[-1].record:
            return entries[-1].record["restored_lineage"]
        return _lineage(entries)

    def restore(self, commit: Entry) -> bool:
        """Makes a retired generation the key's artifact again. False if the key has one, or a live builder."""
        while (last := self.last()) and last.record["event"] != "committed":
            if last.record["event"] != "claimed":
                lineage = commit.record.get("restored_lineage", _lineage(self.entries()[: commit.number]))
                record = {name: value for name, value in commit.record.items() if name != "event"}
                if self.append(last, "committed", **{**record, "restored_lineage": lineage}):
                    return True
            elif dead := self.why_dead(last):
                self.fail(last, "died", f"The builder stopped: {dead}.")
            else:
                break
        return False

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


def _lineage(entries: list[Entry]) -> int:
    return sum(entry.record["event"] == "retired" and entry.record["afresh"] for entry in entries)
