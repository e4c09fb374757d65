"""A query's rows, as Arrow or as JSON values, and their export to a file."""

from __future__ import annotations

import base64
import csv
import datetime
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marin_dagster.core import UserError

if TYPE_CHECKING:
    import duckdb
    import pyarrow as pa

# Few enough for rows that each hold a long document.
_BATCH_ROWS = 2048
_ROW_GROUP_BYTES = 64 << 20
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


class Result:
    """A column whose name is taken gets a number: `id`, `id_1`."""

    def __init__(self, relation: duckdb.DuckDBPyRelation, execute: Callable[[], duckdb.DuckDBPyConnection]) -> None:
        # A relation streams only Arrow, and a cursor is the way to stream Python's values.
        self._relation, self._execute = relation, execute
        self.columns = _distinct(relation.columns)
        self._is_json = [str(kind) == "JSON" for kind in relation.types]

    def rows(self, batch: int = _BATCH_ROWS) -> Iterator[dict[str, Any]]:
        cursor = self._execute()
        while rows := cursor.fetchmany(batch):
            for row in rows:
                yield dict(zip(self.columns, map(_json_value, row, self._is_json), strict=True))

    def batches(self) -> pa.RecordBatchReader:
        import duckdb
        import pyarrow as pa

        reader = self._relation.to_arrow_reader(_BATCH_ROWS)
        schema = pa.schema(field.with_name(name) for field, name in zip(reader.schema, self.columns, strict=True))

        def renamed() -> Iterator[pa.RecordBatch]:
            try:
                for batch in reader:
                    yield pa.RecordBatch.from_arrays(batch.columns, schema=schema)
            except OSError as error:  # Arrow's stream has no other type for an error in a later row.
                raise duckdb.Error(str(error)) from error

        return pa.RecordBatchReader.from_batches(schema, renamed())


def _distinct(names: Sequence[str]) -> list[str]:
    given, distinct = {name.lower() for name in names}, dict[str, str]()
    for name in names:
        own, number = name, 0
        while own.lower() in distinct or (number and own.lower() in given):
            number += 1
            own = f"{name}_{number}"
        distinct[own.lower()] = own
    return list(distinct.values())


def _json_value(value: Any, is_json: bool = False) -> Any:
    if isinstance(value, str):
        return _parsed(value) if is_json else value
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Decimal):
        if value.as_tuple().exponent == 0:
            return int(value)
        return float(value) if Decimal(repr(float(value))) == value else format(value, "f")
    if isinstance(value, dict):
        return {str(_json_value(key)): _json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _parsed(text: str) -> Any:
    try:
        return _json_value(json.loads(text))
    except (ValueError, RecursionError):  # DuckDB's JSON is the laxer of the two.
        return text


def _write_parquet(result: Result, path: Path) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    reader, count, size, group = result.batches(), 0, 0, []
    try:
        writer = pq.ParquetWriter(path, reader.schema, compression="zstd")
    except pa.ArrowNotImplementedError as error:
        raise UserError(f"Parquet cannot hold one of the columns ({error}). Cast it to text.") from None
    with writer:
        for batch in reader:
            group.append(batch)
            count, size = count + batch.num_rows, size + batch.nbytes
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                size, group = 0, []
        if group:
            writer.write_table(pa.Table.from_batches(group))
    return count


def _write_json_lines(result: Result, path: Path) -> int:
    count = 0
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for row in result.rows():
            file.write(json.dumps(row) + "\n")
            count += 1
    return count


def _write_csv(result: Result, path: Path) -> int:
    count = 0
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        # Quoting all text keeps a spreadsheet that splits at semicolons from finding a formula in mid-cell.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, result.columns))
        for row in result.rows():
            writer.writerow(map(_cell, row.values()))
            count += 1
    return count


def _cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return "'" + value
    return value


WRITERS: dict[str, Callable[[Result, Path], int]] = {
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
    ".csv": _write_csv,
}
"""By a file's ending. Each returns the number of rows that it wrote."""
