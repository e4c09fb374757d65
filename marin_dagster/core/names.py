"""Names: each points at its current key and keeps its history, inside a namespace."""

import re

from marin_dagster.core.errors import UserError
from marin_dagster.core.journal import Entry, Journal
from marin_dagster.core.paths import StorePath

_PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_NAME = re.compile(rf"{_PART}(/{_PART})*")
_LONGEST = 200


def is_name(name: object) -> bool:
    return isinstance(name, str) and len(name) <= _LONGEST and _NAME.fullmatch(name) is not None


def check_name(name: object, what: str = "name", *, slashes: bool = True) -> None:
    if not is_name(name) or (not slashes and "/" in str(name)):
        raise UserError(
            f"{name!r} is not a valid {what}. Use up to {_LONGEST} letters, digits, '_', '-' and '.'"
            f"{', with / between parts' if slashes else ''}, starting with a letter or digit."
        )


class Names:
    """A name's history has a `started` record when a build begins and a `moved` record when it has an artifact."""

    def __init__(self, folder: StorePath) -> None:
        self._folder = folder

    def journal(self, name: str) -> Journal:
        return Journal(self._folder / name.replace("/", "+"))

    def all(self) -> list[str]:
        return sorted(name for folder in self._folder.list() if is_name(name := folder.replace("+", "/")))

    def history(self, name: str) -> list[Entry]:
        return self.journal(name).entries()

    def current(self, name: str) -> str | None:
        """The key of the name's artifact. A build that is running or has failed does not move it."""
        moves = (entry for entry in self.journal(name).newest_first() if entry.record["event"] == "moved")
        return next((entry.record["key"] for entry in moves), None)

    def latest(self, name: str) -> str | None:
        """The key that was last started or finished under this name."""
        last = self.journal(name).last()
        return last.record["key"] if last else None

    def start(self, name: str, key: str) -> None:
        self._record(name, "started", key)

    def move(self, name: str, key: str) -> None:
        self._record(name, "moved", key)

    def _record(self, name: str, event: str, key: str) -> None:
        journal = self.journal(name)
        while True:
            last = journal.last()
            if last and last.record["key"] == key and last.record["event"] in (event, "moved"):
                return
            if journal.append(last, event, key=key):
                return
