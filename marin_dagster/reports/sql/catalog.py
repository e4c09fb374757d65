"""Finds the view that a name in a query stands for, reading only the records that it must."""

import difflib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from marin_dagster.core import Artifact, Store, UserError
from marin_dagster.reports.sql.database import Database
from marin_dagster.reports.sql.records import RECORD_VIEWS, select_rows
from marin_dagster.reports.sql.tables import MAIN_FOLDERS, files_of, select_table, tables_of

LISTING = "store.views"
_STORE_VIEWS = ("views", *RECORD_VIEWS)
_OBJECT_STORE_READERS = 32


def named_artifacts(store: Store) -> list[Artifact]:
    """What `store.artifacts()` gives. On an object store each name takes a few requests, so they overlap."""
    if store.root.is_local:
        return store.artifacts()

    def family(name: str) -> list[Artifact]:
        artifact, key = store.lookup(name), store.names.latest(name)
        return [*filter(None, [artifact]), *(store.children(key, name) if key else [])]

    with ThreadPoolExecutor(_OBJECT_STORE_READERS) as pool:
        return [artifact for found in pool.map(family, store.names.all()) for artifact in found]


def _plain(name: str) -> str:
    """The spelling that needs no quotes."""
    return re.sub(r"[-./]", "_", name).lower()


class Catalog:
    def __init__(self, database: Database) -> None:
        self._database, self._store = database, database.store

    def select(self, name: str) -> str:
        """The query behind a view. An artifact's own name comes before any other reading."""
        schema, _, bare = name.lower().rpartition(".")
        is_store_view = schema in ("", "store") and bare in _STORE_VIEWS
        if is_store_view and not schema and (own := self._store.lookup(name)) and own.produces in MAIN_FOLDERS:
            return select_table(self._database, own, MAIN_FOLDERS[own.produces])
        if is_store_view:
            return self._listing() if bare == "views" else RECORD_VIEWS[bare](self._database, self._artifacts)

        nearest = None
        for artifact, part in self._readings(name):
            table = part or MAIN_FOLDERS.get(artifact.produces, "")
            if files_of(artifact, table) is not None:
                return select_table(self._database, artifact, table)
            if part in RECORD_VIEWS:
                return RECORD_VIEWS[part](self._database, [artifact])
            nearest = nearest or artifact
        raise UserError(f"There is no view {name!r}. {self._hint(name, nearest)}")

    def _readings(self, name: str) -> Iterator[tuple[Artifact, str]]:
        """Names may hold dots, so any dot may be the one before a folder."""
        cuts = [len(name), *(index for index in reversed(range(len(name))) if name[index] == ".")]
        for find in (self._store.lookup, self._by_plain_name):
            for cut in cuts:
                if artifact := find(name[:cut]):
                    yield artifact, name[cut + 1 :]

    def _by_plain_name(self, name: str) -> Artifact | None:
        if not re.fullmatch(r"\w+", name) and name.lower() not in map(str.lower, self._names):
            return None
        wanted, found = _plain(name), list[Artifact]()
        for each, plain in self._names.items():
            if plain == wanted:
                found += filter(None, [self._store.lookup(each)])
            elif wanted.startswith(plain + "_") and (key := self._store.names.latest(each)):
                found += [child for child in self._store.children(key, each) if _plain(child.name) == wanted]
        if len(found) > 1:
            choices = " or ".join(f'"{artifact.name}"' for artifact in found)
            raise UserError(f"{name} could be {choices}. Write the one that you mean, in double quotes.")
        return found[0] if found else None

    def _hint(self, name: str, nearest: Artifact | None) -> str:
        if nearest:
            views = [*_views(nearest), f"{nearest.name}.metrics", *(child.name for child in nearest.children()[:3])]
            return f"{nearest.name} holds {nearest.produces}. Try {_quoted(views)}."
        if name in self._names:
            self._store.find(name)  # It says what became of the artifact.
        known = {plain: each for each, plain in self._names.items()} | {view: view for view in _STORE_VIEWS}
        close = [known[one] for one in difflib.get_close_matches(_plain(name), known, n=3)]
        return f"Did you mean {_quoted(close)}?" if close else "`marin-dagster sql --list` lists them."

    def _listing(self) -> str:
        rows: list[tuple[str, str | None, str | None]] = [(f"store.{view}", None, None) for view in _STORE_VIEWS]
        rows += [(view, one.name, one.kind) for one in self._artifacts for view in _views(one)]
        return select_rows(self._database, "name artifact kind", rows)

    @cached_property
    def _names(self) -> dict[str, str]:
        return {name: _plain(name) for name in self._store.names.all()}

    @cached_property
    def _artifacts(self) -> list[Artifact]:
        return named_artifacts(self._store)


def _views(artifact: Artifact) -> list[str]:
    main = MAIN_FOLDERS.get(artifact.produces)
    return sorted(artifact.name if table == main else f"{artifact.name}.{table}" for table in tables_of(artifact))


def _quoted(names: list[str]) -> str:
    return " or ".join(f'"{name}"' for name in names)
