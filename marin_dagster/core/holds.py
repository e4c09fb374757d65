"""Holds: claims on a step's children that keep retention and garbage collection from removing them."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from marin_dagster.core.artifact import Artifact

if TYPE_CHECKING:
    from marin_dagster.core.store import Store


class Holds:
    """One holder's keys. Each child of one waits until the holder, at its latest version, has recorded seeing it."""

    def __init__(self, store: Store, holder: str) -> None:
        self._folder = store.root / "holds" / f"{store.namespace}+{holder.replace('/', '+')}"

    def place(self, key: str, version: str | None = None) -> None:
        _write(self._folder / "keys" / key, {"version": version})

    def release(self, key: str | None = None) -> None:
        """Without a key, all of them."""
        (self._folder / "keys" / (key or "")).remove()

    def held(self) -> list[str]:
        return [key for key in (self._folder / "keys").list() if len(key) == 64]

    def record_seen(self, run: str, digest: str, version: str, **facts: Any) -> None:
        _write(self._folder / "seen" / _seen_name(run, digest), {"version": version, "run": run, **facts})

    def seen(self, run: str, version: str) -> list[dict[str, Any]]:
        names = [name for name in (self._folder / "seen").list() if name.startswith(_seen_name(run, ""))]
        records = (_read(self._folder / "seen" / name) for name in names)
        return [record for record in records if record.get("version") == version]


def run_of(store: Store, key: str) -> str:
    """Tells a key's children from those that it had before it was started afresh."""
    return f"{key[:32]}.{store.log(key).lineage()}"


def _seen_name(run: str, digest: str) -> str:
    return f"{run}-{digest}"


def _read(path: Any) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


def _write(path: Any, record: dict[str, Any]) -> None:
    if _read(path) != record:
        path.write_text(json.dumps(record))


def held_keys(store: Store) -> set[str]:
    holders = store.root / "holds"
    return {key for holder in holders.list() for key in (holders / holder / "keys").list() if len(key) == 64}


def waiting_for(store: Store, key: str, artifacts: Iterable[Artifact]) -> dict[str, str]:
    """Of a key's artifact and children, those that a holder has yet to see: their keys, with the holder's name."""
    run, artifacts, waiting = run_of(store, key), list(artifacts), {}
    for holder in (store.root / "holds").list():
        folder = store.root / "holds" / holder
        if not (folder / "keys" / key).exists():
            continue
        version = _read(folder / "keys" / key).get("version")
        for artifact in artifacts:
            if version is None or _read(folder / "seen" / _seen_name(run, artifact.digest)).get("version") != version:
                waiting[artifact.key] = holder.partition("+")[2].replace("+", "/")
    return waiting


def reserve_child(store: Store, key: str, label: str) -> None:
    """For a child that a declared step takes as its input: retention passes it over."""
    (store.log(key).home / "reserved" / label).create(b"reserved")


def reserved_labels(store: Store, key: str) -> set[str]:
    return set((store.log(key).home / "reserved").list())
