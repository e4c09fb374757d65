"""How readers and garbage collection keep out of each other's way.

A reader posts the keys that it needs, then waits out any sweep that lists them, then checks that they are still
there. A sweep posts the keys that it means to remove, then spares any that a reader has posted. Each writes before
it reads, so at least one sees the other. A notice lapses with its process, as a lease does.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from marin_dagster.core.paths import StorePath
from marin_dagster.core.process import Process

if TYPE_CHECKING:
    from marin_dagster.core.artifact import Artifact
    from marin_dagster.core.store import Store

_OWNER = "owner.json"
# A lapsed notice can cost a reader its files, so one whose process cannot be seen gets far longer than a lease.
_LEASES_OF_SILENCE = 10


class Notice:
    board: str

    def __init__(self, store: Store) -> None:
        self.store = store
        self.keys: set[str] = set()
        self._folder = store.root / self.board / uuid.uuid4().hex
        self._posts = 0
        self._closed = threading.Event()
        self._heart = threading.Thread(target=self._keep_alive, name=self.board, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._posts:
            self._heart.join()
            with contextlib.suppress(Exception):
                self._folder.remove()

    def post(self, keys: set[str]) -> None:
        if not self._posts:
            self._beat()
            self._heart.start()
        self._posts += 1
        (self._folder / f"{self._posts:06d}.json").write_text(json.dumps(sorted(keys)))
        self.keys |= keys

    def _beat(self) -> None:
        until = time.time() + _LEASES_OF_SILENCE * self.store.lease_seconds
        (self._folder / _OWNER).write_text(json.dumps({"process": Process.current()._asdict(), "until": until}))

    def _keep_alive(self) -> None:
        while not self._closed.wait(self.store.lease_seconds):
            with contextlib.suppress(Exception):
                self._beat()

    @classmethod
    def posted(cls, store: Store, *, tidy: bool = False) -> set[str]:
        """The keys in every live notice on this board. `tidy` removes the lapsed ones."""
        keys: set[str] = set()
        for name in (store.root / cls.board).list():
            folder = store.root / cls.board / name
            # A notice may be taken down, or be still on its way up, while it is read.
            with contextlib.suppress(FileNotFoundError, ValueError):
                if _is_live(folder):
                    for post in folder.list():
                        keys.update(json.loads((folder / post).read_bytes()) if post[0].isdigit() else ())
                elif tidy:
                    folder.remove()
        return keys


def _is_live(folder: StorePath) -> bool:
    owner = json.loads((folder / _OWNER).read_bytes())
    alive = Process(**owner["process"]).is_alive()
    return time.time() < owner["until"] if alive is None else alive


class Sweep(Notice):
    board = "sweeps"


class Reading(Notice):
    board = "readers"

    def protect(self, keys: Iterable[str]) -> bool:
        """Keeps `keys` from being collected from now on. True if any is new, and so must be looked up again."""
        if not (new := set(keys) - self.keys):
            return False
        try:
            self.store.create()
            self.post(new)
        except OSError:
            self.keys |= new  # Whoever may only read the store can still read it.
            return False
        while new & Sweep.posted(self.store):
            time.sleep(0.1)
        return True

    def find(self, name: str) -> Artifact:
        """The artifact of that name, kept from being collected."""
        while self.protect([(artifact := self.store.find(name)).key]):
            pass
        return artifact
