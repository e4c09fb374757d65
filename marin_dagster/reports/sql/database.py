"""A DuckDB database that can read the files lent to it, and nothing else.

DuckDB's own list of allowed paths permits writing as well, and a SELECT can hold a COPY. So local files too go
through a file system that has no way to write, and all other access is switched off.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

import duckdb

from marin_dagster.core import Artifact, Store, UserError
from marin_dagster.core.collect import COLLECTED
from marin_dagster.core.manifest import EXTRAS, find_damage
from marin_dagster.core.notices import Reading
from marin_dagster.reports.sql.files import PROTOCOL, LentFiles

_QUIET: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
}


class Unreadable(UserError):
    """An artifact's files are damaged or gone."""


def literal(text: str) -> str:
    return " || chr(0) || ".join("'" + part.replace("'", "''") + "'" for part in text.split("\0"))


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Database:
    def __init__(self, connection: duckdb.DuckDBPyConnection, reading: Reading) -> None:
        self.connection, self.store, self._reading = connection, reading.store, reading
        self._files = LentFiles()
        self._whole: set[tuple[str, int]] = set()
        self._objects = 0
        connection.register_filesystem(self._files)
        connection.execute(
            f"SET TimeZone = 'UTC'; SET allowed_directories = ['{PROTOCOL}://']; SET enable_progress_bar = false;"
            "SET enable_external_access = false; SET lock_configuration = true"
        )

    def protect(self, artifacts: list[Artifact]) -> None:
        self._reading.protect(artifact.key for artifact in artifacts)

    def require_whole(self, artifact: Artifact, only: list[str] | None = None) -> None:
        """Keeps the artifact from being collected, and checks its files, or `only` some."""
        if (artifact.key, artifact.generation) in self._whole:
            return
        self.protect([artifact])
        last = artifact.store.log(artifact.key).last()
        if last and last.record.get("reason") == COLLECTED:
            raise Unreadable(f"The files of {artifact.name} were collected. Build it again.")
        files = artifact.files
        _refuse(artifact, find_damage(artifact.path, {name: files[name] for name in only or files}, thorough=False))
        if only is None:
            self._whole.add((artifact.key, artifact.generation))

    def lend(self, artifact: Artifact, names: list[str]) -> list[str]:
        """The names under which SQL reads these files of an artifact that has been checked."""
        files = artifact.files
        if extras := {name: files[name] for name in names if name.startswith(EXTRAS)}:
            _refuse(artifact, find_damage(artifact.path, extras, thorough=True))
        return [self._files.lend(artifact.path / name, files[name].size) for name in names]

    def register(self, rows: Any) -> str:
        """The name under which SQL reads an Arrow table or stream."""
        self._objects += 1
        self.connection.register(name := f"#{self._objects}", rows)
        return identifier(name)

    def rows(self, sql: str) -> list[dict[str, Any]]:
        cursor = self.connection.execute(sql)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def _refuse(artifact: Artifact, problems: list[str]) -> None:
    if problems:
        raise Unreadable(f"{artifact.name} is damaged: {problems[0]}. Build it again.")


@contextlib.contextmanager
def open_database(store: Store) -> Iterator[Database]:
    """What it reads is kept from being collected until it closes. Large sorts and joins spill to a temporary folder."""
    with (
        Reading(store) as reading,
        tempfile.TemporaryDirectory(prefix="marin-dagster-sql-") as spill,
        duckdb.connect(config={**_QUIET, "temp_directory": spill}) as connection,
    ):
        try:
            yield Database(connection, reading)
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # DuckDB's word for Ctrl-C.
                raise KeyboardInterrupt from None
            raise
