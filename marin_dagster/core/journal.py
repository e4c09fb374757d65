"""An append-only, numbered list of JSON records in a folder. Keys and names each have one."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

from marin_dagster.core.errors import UserError
from marin_dagster.core.paths import StorePath


class DamagedRecord(UserError):
    """A record in the store cannot be read."""


class Entry(NamedTuple):
    number: int
    record: dict[str, Any]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


class Journal:
    """Writers compete for the next number, so each append is decided against the state that its writer saw."""

    def __init__(self, folder: StorePath) -> None:
        self.folder = folder

    def path(self, number: int) -> StorePath:
        return self.folder / f"{number:06d}.json"

    def numbers(self) -> list[int]:
        stems = (name.removesuffix(".json") for name in self.folder.list())
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def read(self, number: int) -> Entry:
        path = self.path(number)
        try:
            record = json.loads(path.read_bytes())
        except ValueError:
            record = None
        if not isinstance(record, dict) or "event" not in record:
            raise DamagedRecord(f"The record {path} is damaged. Restore it from a copy, or delete it to rebuild.")
        return Entry(number, record)

    def newest_first(self) -> Iterator[Entry]:
        return (self.read(number) for number in reversed(self.numbers()))

    def entries(self) -> list[Entry]:
        return [self.read(number) for number in self.numbers()]

    def last(self) -> Entry | None:
        return next(self.newest_first(), None)

    def append(self, after: Entry | None, event: str, **fields: Any) -> Entry | None:
        """Adds the record that follows `after`. Returns None if another writer got there first."""
        entry = Entry(after.number + 1 if after else 1, {"event": event, "time": now(), **fields})
        data = json.dumps(entry.record, indent=1, allow_nan=False).encode()
        return entry if self.path(entry.number).create(data) else None
