"""Runs a user's statement, making each view when DuckDB finds that it is missing.

DuckDB's binder is the one judge of what is a table in a query, and of what is a column or a CTE of the same name.
"""

import contextlib
import re
from collections.abc import Iterator

import duckdb

from marin_dagster.core import Store, UserError
from marin_dagster.reports.sql.catalog import LISTING, Catalog
from marin_dagster.reports.sql.database import Database, identifier, open_database
from marin_dagster.reports.sql.files import READ_ONLY
from marin_dagster.reports.sql.result import Result

# PIVOT counts as several statements.
_READS = {"SELECT", "EXPLAIN", "MULTI"}
_SHOW_TABLES = re.compile(r"\s*(show\s+(all\s+)?tables|pragma\s+show_tables)[\s;]*", re.IGNORECASE)
_IN_SCHEMA = re.compile(r'Catalog Error: Table with name "(.+)" does not exist because schema "(.+)" does not exist')
_MISSING = re.compile(r"Catalog Error: Table with name (.+) does not exist!")
# A name that ends like a file's, such as "notes.csv", is tried as one.
_AS_FILE = re.compile(r'Permission Error: Cannot access file "(.+)" - ')
_ONLY_VIEWS = "A query reads the store's views and no other file, and writes nothing. Export its rows with --out."


@contextlib.contextmanager
def run_statement(sql: str, store: Store) -> Iterator[Result]:
    """The rows are computed as they are fetched, so DuckDB's errors become `UserError`s throughout."""
    store.require()
    sql = f"FROM {LISTING}" if _SHOW_TABLES.fullmatch(sql) else sql
    try:
        sql.encode()
    except UnicodeError:
        raise UserError("The query is not valid UTF-8. Check the terminal's encoding.") from None
    with open_database(store) as database:
        try:
            _require_one_read(database, sql)
            yield Result(_bind(database, sql), lambda: database.connection.execute(sql))
        except duckdb.Error as error:
            raise UserError(_explain(error)) from error


def _require_one_read(database: Database, sql: str) -> None:
    """For a clear message only: the database is what keeps a statement from writing."""
    kinds = [statement.type.name for statement in database.connection.extract_statements(sql)]
    if len(kinds) != 1:
        raise UserError(f"Give one statement, not {len(kinds)}. To name a subquery, use WITH.")
    if kinds[0] not in _READS:
        raise UserError(f"Only a query can be run, and this is {kinds[0]}. {_ONLY_VIEWS}")


def _bind(database: Database, sql: str) -> duckdb.DuckDBPyRelation:
    catalog, connection = Catalog(database), database.connection
    made: set[tuple[str, ...]] = set()
    while True:
        try:
            return connection.sql(sql)
        except (duckdb.CatalogException, duckdb.PermissionException) as error:
            path = _missing_view(str(error), sql, made, database.store)
            if not path or path in made:
                raise
        made.add(path)
        _refuse_other_case(path, sql, database.store)
        select = catalog.select(".".join(path))
        if len(path) > 1:
            connection.execute(f"CREATE SCHEMA IF NOT EXISTS {identifier(path[0])}")
        connection.execute(f"CREATE VIEW {'.'.join(map(identifier, path))} AS {select}")


def _missing_view(message: str, sql: str, made: set[tuple[str, ...]], store: Store) -> tuple[str, ...]:
    if found := _IN_SCHEMA.match(message):
        return found[2], found[1].removeprefix(found[2] + ".")
    if found := _MISSING.match(message):
        # Once a schema exists, the message leaves it out.
        for path in sorted({(path[0], found[1]) for path in made if len(path) > 1} - made):
            if re.search(r'"?\s*\.\s*"?'.join(map(re.escape, path)) + r"\b", sql, re.IGNORECASE):
                return path
        return (found[1],)
    found = _AS_FILE.match(message)
    return (found[1],) if found and store.lookup(found[1]) else ()


def _refuse_other_case(path: tuple[str, ...], sql: str, store: Store) -> None:
    """DuckDB ignores case even inside quotes, so it would read one artifact for both."""
    name = path[0]
    spellings = set(re.findall(rf"(?<![\w/-]){re.escape(name)}(?![\w/-])", sql, re.IGNORECASE))
    if len({artifact.key for spelling in spellings if (artifact := store.lookup(spelling))}) > 1:
        raise UserError(f"SQL cannot tell {' from '.join(sorted(spellings))}. Query each by itself.")


def _explain(error: duckdb.Error) -> str:
    message = str(error).strip()
    if message.startswith("Traceback"):  # From the lent files. Its length depends on the thread that read them.
        message = message.rpartition("\n")[2]
    if isinstance(error, duckdb.PermissionException) or message == f"PermissionError: {READ_ONLY}":
        return _ONLY_VIEWS
    if isinstance(error, duckdb.ParserException) and re.search(r'at or near "[-/:]', message):
        message += '\nA name with "-", "/" or ":" needs double quotes, as in FROM "web-dedup".'
    return message if len(message) <= 1000 else message[:1000] + "…"
