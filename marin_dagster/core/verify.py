"""Checks a store against its own records, reading every byte."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from marin_dagster.core.artifact import Artifact
from marin_dagster.core.hashing import hash_json
from marin_dagster.core.journal import DamagedRecord
from marin_dagster.core.manifest import digest_of
from marin_dagster.core.store import Store


@dataclass(frozen=True)
class Problem:
    name: str | None
    key: str | None
    path: str
    problem: str
    in_files: bool = False
    """Whether a rebuild would mend it."""


def verify(store: Store, names: Iterable[str] = ()) -> tuple[int, list[Problem]]:
    """How many artifacts were checked, and what is wrong. Without `names`, every key of every namespace."""
    store.require()
    wanted = [store.find(name) for name in names]
    keys = [one.key for artifact in wanted for one in (artifact, *artifact.children())] or store.all_keys()
    with ThreadPoolExecutor(8) as pool:
        checked = list(pool.map(lambda key: _check_key(store, key), keys))
    problems = [problem for _, found in checked for problem in found]
    return sum(present for present, _ in checked), problems + ([] if wanted else list(_check_names(store)))


def _check_key(store: Store, key: str) -> tuple[bool, list[Problem]]:
    log = store.log(key)
    try:
        entries = log.entries()
        if not entries or entries[-1].record["event"] != "committed":
            return False, []
        artifact = Artifact(store, key, entries[-1], entries[-1].record["name"])
        record, where = artifact.entry.record, log.path(artifact.entry.number).url
        found = [(artifact.path.url, line) for line in artifact.damage(thorough=True)]
        if digest_of(record["content"], record["result"], artifact.files) != artifact.digest:
            found.append((where, "its record does not match its digest"))
        if warning := log.second_digest():
            found.append((where, warning))
        is_child = any("parent" in entry.record for entry in entries)
        if not is_child and hash_json(record["identity"]["config"]) != key:
            found.append((where, "its record does not match its key"))
    except DamagedRecord as error:
        return True, [Problem(None, key, log.folder.url, str(error))]
    except (KeyError, TypeError) as error:
        return True, [Problem(None, key, log.folder.url, f"its record is incomplete ({error})")]
    return True, [Problem(artifact.name, key, path, problem, path != where) for path, problem in found]


def _check_names(store: Store) -> Iterator[Problem]:
    for namespace in store.namespaces():
        names = store.in_namespace(namespace).names
        for name in names.all():
            try:
                names.history(name)
                key = names.current(name)
                if key and not any(entry.record["event"] == "committed" for entry in store.log(key).entries()):
                    yield Problem(name, key, store.log(key).folder.url, "the record of its commit is missing")
            except DamagedRecord as error:
                if str(names.journal(name).folder) in str(error):
                    yield Problem(name, None, names.journal(name).folder.url, str(error))
