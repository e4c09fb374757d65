"""The artifact: the immutable result of one key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from marin_dagster.core.explain import flatten
from marin_dagster.core.fields import Link
from marin_dagster.core.journal import Entry
from marin_dagster.core.manifest import FileEntry, find_damage
from marin_dagster.core.paths import StorePath

if TYPE_CHECKING:
    from marin_dagster.core.store import Store


@dataclass(frozen=True, eq=False, repr=False)
class Artifact(Link):
    """A committed generation of a key. It can be the input of a step, in place of the step that built it."""

    store: Store
    key: str
    entry: Entry
    name: str
    """The name that it was looked up by, which need not be the one that it was built under."""

    def __repr__(self) -> str:
        return f"Artifact({self.name!r}, digest={self.digest[:12]})"

    @property
    def kind(self) -> str:
        return self.entry.record["kind"]

    @property
    def produces(self) -> str:
        return self.entry.record["produces"]

    @property
    def digest(self) -> str:
        return self.entry.record["digest"]

    @property
    def generation(self) -> int:
        return self.entry.record["generation"]

    @property
    def path(self) -> StorePath:
        location = self.entry.record["location"]
        return StorePath(location) if location else self.store.root / self.entry.record["folder"]

    @property
    def is_adopted(self) -> bool:
        """Whether its files lie outside the store, which never removes them."""
        return self.entry.record["location"] is not None

    @property
    def files(self) -> dict[str, FileEntry]:
        return {name: FileEntry(**entry) for name, entry in self.entry.record["files"].items()}

    @property
    def size(self) -> int:
        return sum(entry["size"] for entry in self.entry.record["files"].values())

    @property
    def result(self) -> dict[str, Any]:
        """Facts that are part of the digest, such as counts and scores."""
        return self.entry.record["result"]

    @property
    def metrics(self) -> dict[str, Any]:
        """Measurements outside the digest, such as speed."""
        return self.entry.record["metrics"]

    @property
    def preview(self) -> str | None:
        return self.entry.record["preview"]

    @property
    def config(self) -> dict[str, Any]:
        """The config of the step that built it, defaults included, by dotted path."""
        return flatten(self.entry.record["identity"])

    @property
    def receipt(self) -> dict[str, Any]:
        """How it was built: source, libraries, inputs, devices, seed, times, and every attempt at its key."""
        return {**self.entry.record["receipt"], "attempts": self.store.log(self.key).attempts()}

    def children(self) -> list[Artifact]:
        """The artifacts that were committed while this one was being built, such as checkpoints."""
        return self.store.children(self.key, self.name)

    def damage(self, *, thorough: bool = False) -> list[str]:
        """A line for each file that is missing or changed. `thorough` trusts no cached hash."""
        return find_damage(self.path, self.files, thorough=thorough)

    def retire(self, reason: str, *, afresh: bool = False) -> None:
        """Ends this generation, so that the key can be built again. Its record and files stay.

        With `afresh`, the next build starts from nothing. Without, it may resume from this one's children, and
        finished steps below it keep their keys meanwhile.
        """
        self.store.log(self.key).append(self.entry, "retired", reason=reason, afresh=afresh)
