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
    """A name's history has a `started` record when a build begins, and a `moved` record when it has an artifact."""

    def __init__(self, root: StorePath, namespace: str) -> None:
        self._folder, self._pins = root / "names" / namespace, root / "pins" / namespace

    def journal(self, name: str) -> Journal:
        return Journal(self._folder / name.replace("/", "+"))

    def all(self) -> list[str]:
        return sorted(name for folder in self._folder.list() if is_name(name := folder.replace("+", "/")))

    def history(self, name: str) -> list[Entry]:
        return self.journal(name).entries()

    def current(self, name: str) -> str | None:
        """The key of the name's artifact. A build that is running or has failed does not move it."""
        moves = (entry for entry in self.journal(name).newest_first() if entry.record["event"] != "started")
        return next((entry.record["key"] for entry in moves), None)

    def latest(self, name: str) -> str | None:
        """The key that was last started or finished under this name."""
        last = self.journal(name).last()
        return last.record["key"] if last else None

    def start(self, name: str, key: str) -> None:
        self._record(name, "started", key)

    def move(self, name: str, key: str) -> None:
        if self.pinned(name) in (None, key):
            self._record(name, "moved", key)

    def forget(self, name: str) -> None:
        """Has the name point at nothing, so that its artifact can be collected. Its history stays."""
        if self.pinned(name):
            raise UserError(f"{name} is pinned. Run `marin-dagster unpin {name}` first.")
        self._record(name, "forgotten", None)

    def pin(self, name: str, key: str | None) -> None:
        """Freezes a name at a key. None lets it move again."""
        self._record(name, "pinned" if key else "unpinned", key, Journal(self._pins / name.replace("/", "+")))

    def pinned(self, name: str) -> str | None:
        last = Journal(self._pins / name.replace("/", "+")).last()
        return last.record["key"] if last else None

    def pins(self) -> dict[str, str]:
        names = (folder.replace("+", "/") for folder in self._pins.list())
        return {name: key for name in names if is_name(name) and (key := self.pinned(name))}

    def _record(self, name: str, event: str, key: str | None, journal: Journal | None = None) -> None:
        journal = journal or self.journal(name)
        while True:
            last = journal.last()
            if last and last.record["key"] == key and last.record["event"] in (event, "moved"):
                return
            if journal.append(last, event, key=key):
                return
