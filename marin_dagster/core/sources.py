"""Outside data in a step's config. It is identified by content, so moving or touching it rebuilds nothing."""

from __future__ import annotations

import copy
import os
import re
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from marin_dagster.core.errors import UserError
from marin_dagster.core.fields import Link
from marin_dagster.core.hashing import hash_file_cached, hash_json
from marin_dagster.core.listing import list_location
from marin_dagster.core.paths import FileInfo, StorePath

if TYPE_CHECKING:
    from marin_dagster.core.artifact import Artifact
    from marin_dagster.core.store import Store

# Above this many files, a plan says that a source changed but not which file did.
_MOST_DETAILS = 2000


class Source(Link, ABC):
    """Something outside the store that a step reads. Subclasses are frozen, hashable dataclasses.

    Declaring one touches nothing. The plan calls `observe`, and the key holds the observed copy's `identity`.
    """

    @abstractmethod
    def observe(self) -> Self:
        """A copy that records what is there now."""

    @abstractmethod
    def identity(self) -> str:
        """Of an observed copy: a string that changes exactly when the content does."""

    def details(self) -> dict[str, str]:
        """Of an observed copy: the identity of each part, by name, so that a plan can say what changed."""
        return {}

    def open(self) -> Self:
        """The copy that `build` gets. A source that the plan could identify without reading it is read here."""
        return self

    def check_unchanged(self) -> None:
        """Raises if the content is no longer what was observed. It runs before a result is committed."""


@dataclass(frozen=True)
class SourceFile:
    name: str
    """Relative to the folder or glob that found it, else its base name. This is in the key and `path` is not."""
    path: StorePath
    size: int
    checksum: str


@dataclass(frozen=True, init=False)
class Files(Source):
    """Files, folders and globs on local disk, S3 or GCS. Hidden entries inside folders are passed over.

    `pin` is the identity that they must have, as `show` prints it. With a pin the plan never looks at them, so
    they can be deleted once the step is built.
    """

    locations: tuple[str, ...]
    pin: str | None
    _listing: tuple[SourceFile, ...] | None = field(compare=False, repr=False)

    def __init__(self, *locations: str | os.PathLike[str] | StorePath, pin: str | None = None) -> None:
        if not locations or not all(isinstance(one, str | os.PathLike) and str(one) for one in locations):
            raise UserError(f"Files takes one or more paths, globs or URLs, not {locations!r}.")
        if pin is not None and not re.fullmatch(r"[0-9a-f]{64}", pin):
            raise UserError(f"{pin!r} is not a pin. Copy the source's 64-digit identity from `marin-dagster show`.")
        object.__setattr__(self, "locations", tuple(StorePath(location).url for location in locations))
        object.__setattr__(self, "pin", pin)
        object.__setattr__(self, "_listing", None)

    def __str__(self) -> str:
        return ", ".join(self.locations[:3]) + (", ..." if len(self.locations) > 3 else "")

    @property
    def listing(self) -> tuple[SourceFile, ...]:
        """The files, sorted by name."""
        return self._listing if self._listing is not None else self._list()

    def observe(self) -> Self:
        return self if self.pin else self.open()

    def open(self) -> Self:
        if self._listing is not None:
            return self
        observed = copy.copy(self)
        object.__setattr__(observed, "_listing", self._list())
        return observed

    def identity(self) -> str:
        return self.pin or _identity(self.listing)

    def details(self) -> dict[str, str]:
        if self._listing is None or len(self._listing) > _MOST_DETAILS:
            return {}
        return {file.name: file.checksum[-12:] for file in self._listing}

    def check_unchanged(self) -> None:
        # Files that arrived meanwhile were not read, so they are no reason to lose the result.
        now = {file.path: file.checksum for file in self._list()}
        for file in self.listing:
            if now.get(file.path) != file.checksum:
                raise UserError(f"{file.path} changed while it was being read. Run again once it is settled.")

    def _list(self) -> tuple[SourceFile, ...]:
        found = {path: (name, info) for one in self.locations for name, path, info in list_location(StorePath(one))}

        def identify(path: StorePath) -> SourceFile:
            name, info = found[path]
            return SourceFile(name, path, info.size, _checksum(path, info))

        if sum(info.size for _, info in found.values()) < 64 << 20:
            files = [identify(path) for path in found]
        else:
            with ThreadPoolExecutor(8) as pool:
                files = list(pool.map(identify, found))
        listing = tuple(sorted(files, key=lambda file: (file.name, file.checksum)))
        if self.pin and _identity(listing) != self.pin:
            raise UserError(
                f"{self} is pinned to {self.pin}, but its content is now {_identity(listing)}. "
                "Restore the files, or change the pin."
            )
        return listing


def _checksum(path: StorePath, info: FileInfo) -> str:
    try:
        return info.checksum or f"sha256:{hash_file_cached(path)}"
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error


def _identity(listing: tuple[SourceFile, ...]) -> str:
    return hash_json([[file.name, file.checksum] for file in listing])


@dataclass(frozen=True)
class Stored(Link):
    """An input by name: whatever artifact the store has under `name` (or `namespace:name`) when the plan is made."""

    name: str

    def find(self, store: Store) -> Artifact:
        return store.find(self.name)
