"""Garbage collection. It removes files only: every record stays, so finished steps keep their keys."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from marin_dagster.core.artifact import Artifact
from marin_dagster.core.holds import held_keys, reserved_labels, waiting_for
from marin_dagster.core.journal import Entry
from marin_dagster.core.notices import Reading, Sweep
from marin_dagster.core.store import Store

COLLECTED = "its files were collected"
_SURPLUS = "surplus"
_WORK = "finished parts of a build that nothing will resume"
_UNFINISHED = "an attempt that did not finish"
# A sweep makes readers of its keys wait, so it takes only this many at a time.
_SWEEP = 200


@dataclass(frozen=True)
class Garbage:
    name: str
    key: str
    folder: str
    size: int
    reason: str
    last: Entry
    """The key's newest record when this was found."""
    is_current: bool


def collect(
    store: Store, *, delete: bool = False, older_than: timedelta = timedelta(0), keys: Iterable[str] | None = None
) -> list[Garbage]:
    """What nothing needs any more, among `keys` or in the whole store. It is removed only with `delete`."""
    store.require()
    if delete:
        Reading.posted(store, tidy=True)
        Sweep.posted(store, tidy=True)
    before = datetime.now(UTC) - older_than
    needs = _needs(store)
    found = [one for key in (store.all_keys() if keys is None else keys) for one in _garbage(store, key, before)]
    found = [garbage for garbage in found if not needs(garbage)]
    return _sweep(store, found, lambda: _needs(store)) if delete else found


def _needs(store: Store) -> Callable[[Garbage], bool]:
    # Readers first: a run posts a key before it names it, and takes the notice down only afterwards.
    read = Reading.posted(store)
    pinned, named = set(store.pinned_keys()), set[str]()
    for namespace in store.namespaces():
        names = store.in_namespace(namespace).names
        named.update(key for name in names.all() for key in (names.current(name), names.latest(name)) if key)
    kept = read | pinned | named
    for key in list(kept):
        kept.update(child.key for child in store.children(key, "") if not _is_surplus(store, child))
    for key in held_keys(store):
        kept.update(waiting_for(store, key, filter(None, [store.get(key), *store.children(key, "")])))

    def needs(garbage: Garbage) -> bool:
        if garbage.key in read or garbage.key in pinned:
            return True
        if garbage.is_current:
            return garbage.key in kept
        # A retired generation is all that a name has until its rebuild commits.
        return garbage.key in kept and garbage.reason != _UNFINISHED and garbage.last.record["event"] != "committed"

    return needs


def _garbage(store: Store, key: str, before: datetime) -> Iterator[Garbage]:
    log = store.log(key)
    entries = log.entries()
    last = entries[-1] if entries and not log.live_claim() else None
    if last and datetime.fromisoformat(last.record["time"]) <= before and (work := store.work_folder(key).files()):
        size = sum(info.size for info in work.values())
        yield Garbage(entries[0].record["name"], key, f"work/{key}", size, _WORK, last, False)
    for claim, end in zip(entries, [*entries[1:], None], strict=False):
        if claim.record["event"] != "claimed" or (end is None and not log.why_dead(claim)):
            continue
        if datetime.fromisoformat((end or claim).record["time"]) > before:
            continue
        # An adopted artifact's own folder is empty. The files that it stands for are never ours to remove.
        if not (files := (store.root / claim.record["folder"]).files()):
            continue
        finished = end is not None and end.record["event"] == "committed"
        is_current = (
            finished and "digest" in entries[-1].record and entries[-1].record["folder"] == claim.record["folder"]
        )
        reason = "no name points at it" if is_current else "a retired generation" if finished else _UNFINISHED
        size = sum(info.size for info in files.values())
        yield Garbage(claim.record["name"], key, claim.record["folder"], size, reason, entries[-1], is_current)


def _sweep(store: Store, found: list[Garbage], look: Callable[[], Callable[[Garbage], bool]]) -> list[Garbage]:
    removed = []
    for start in range(0, len(found), _SWEEP):
        batch = found[start : start + _SWEEP]
        with Sweep(store) as sweep:
            sweep.post({garbage.key for garbage in batch})
            needs = look()
            condemned = [garbage for garbage in batch if not needs(garbage) and _close(store, garbage)]
        # The log now says that these are gone, so readers need not wait for the slow part.
        for garbage in condemned:
            (store.root / garbage.folder).remove()
        removed += condemned
    return removed


def _close(store: Store, garbage: Garbage) -> bool:
    """Makes sure that the folder is not, and cannot become, the key's artifact."""
    log, last = store.log(garbage.key), garbage.last
    if garbage.is_current:
        return log.append(last, "retired", reason=COLLECTED, afresh=False) is not None
    if last.record["event"] == "claimed" and last.record["folder"] == garbage.folder:
        return log.fail(last, "died", "The builder stopped, and its files were collected.") is not None
    return True


def _is_surplus(store: Store, child: Artifact) -> bool:
    return (store.log(child.key).home / _SURPLUS).exists()


def drop_children(store: Store, key: str, children: list[Artifact]) -> list[str]:
    """Retention: removes these children of a key, unless one is pinned, being read, reserved or waiting.

    Those that have to stay for now are marked, so that `gc` takes them later. Returns the names of the others.
    """
    reserved = reserved_labels(store, key)
    children = [child for child in children if child.name.rpartition("/")[2] not in reserved]
    for child in children:
        (store.log(child.key).home / _SURPLUS).create(b"surplus")

    def look() -> Callable[[Garbage], bool]:
        kept = Reading.posted(store) | set(store.pinned_keys()) | waiting_for(store, key, children).keys()
        return lambda garbage: garbage.key in kept

    found = [garbage for child in children for garbage in _garbage(store, child.key, datetime.now(UTC))]
    return [garbage.name for garbage in _sweep(store, found, look) if garbage.is_current]
