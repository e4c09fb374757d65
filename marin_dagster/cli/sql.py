"""`sql`."""

import argparse
import itertools
import json
import sys
import unicodedata
from pathlib import Path
from typing import Any

from marin_dagster.cli.command import Reply, add_command, positive
from marin_dagster.cli.opening import store_of
from marin_dagster.cli.output import add_output_options, writing_out
from marin_dagster.core import UserError
from marin_dagster.reports.sql.result import WRITERS, Result

_TABLE_ROWS, _JSON_ROWS = 40, 1000
_CELL_CHARACTERS = 64
# Controls, and the marks that reorder or break a line.
_UNSAFE = {"Cc", "Cs", "Zl", "Zp"}
_REORDERING = {*range(0x202A, 0x202F), *range(0x2066, 0x206A)}


def register(commands: Any) -> None:
    parser = add_command(commands, "sql", sql)
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument(
        "query", nargs="?", metavar="QUERY", help="such as 'SELECT source, count(*) FROM web GROUP BY 1'"
    )
    asked.add_argument("--list", action="store_true", help="list the views")
    parser.add_argument(
        "--limit", type=positive, metavar="N", help=f"rows to show; default: {_TABLE_ROWS}, or {_JSON_ROWS} with --json"
    )
    add_output_options(parser, f"write all rows to a file that ends in {', '.join(WRITERS)}")


def sql(args: argparse.Namespace, reply: Reply) -> None:
    """Query the store with DuckDB: datasets, attributes, metrics and scores."""
    from marin_dagster.reports.sql.statement import run_statement

    store, query = store_of(args), "SHOW TABLES" if args.list else args.query
    try:
        if args.out is None:
            with run_statement(query, store) as result:
                usual = _JSON_ROWS if args.json else _TABLE_ROWS
                _preview(result, args.limit or (None if args.list else usual), reply)
            return
        if (write := WRITERS.get(Path(args.out).suffix.lower())) is None:
            raise UserError(f"{args.out} has no ending that names a format. Use one of {', '.join(WRITERS)}.")
        if args.limit:
            raise UserError("--out writes all rows. For fewer, put a LIMIT in the query.")
        with writing_out(args, store) as path, run_statement(query, store) as result:
            count = write(result, path)
    except UserError as error:  # DuckDB quotes the values that it fails on.
        raise UserError("\n".join(map(escaped, str(error).split("\n")))) from error
    reply([{"path": args.out, "rows": count}], f"Wrote {count:,} row{'s' * (count != 1)} to {args.out}.")


def _preview(result: Result, limit: int | None, reply: Reply) -> None:
    rows = list(itertools.islice(result.rows(batch=64), limit and limit + 1))
    shown = rows[:limit]
    reply(shown, "" if reply.as_json else _table(result.columns, shown))
    if len(rows) > len(shown):
        print(f"There are more rows than these {limit:,}. Raise --limit, or export all with --out.", file=sys.stderr)


def _table(columns: list[str], rows: list[dict[str, Any]]) -> str:
    if columns == ["explain_key", "explain_value"]:
        return "\n".join(escaped(line) for row in rows for line in row["explain_value"].splitlines())
    # A lone column has the line to itself, so that one document can be read in full.
    room = None if len(columns) == 1 else _CELL_CHARACTERS
    lines: list[list[str]] = [[] for _ in range(len(rows) + 1)]
    for column in columns:
        values = [row[column] for row in rows]
        cells = [_cell(value, room) for value in (column, *values)]
        width = max(map(_width, cells))
        is_number = all(value is None or type(value) in (int, float) for value in values)
        for line, cell in zip(lines, cells, strict=True):
            padding = " " * (width - _width(cell))
            line.append(padding + cell if is_number else cell + padding)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _cell(value: Any, room: int | None) -> str:
    if isinstance(value, float):
        return f"{value:.7g}" if abs(value) < 1e7 else f"{value:.15g}"
    text = "NULL" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return escaped(text[:room]) + "…" * (room is not None and len(text) > room)


def escaped(text: str) -> str:
    """On one line, with whatever a terminal would act on spelled out."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in _UNSAFE or ord(character) in _REORDERING
        else character
        for character in text
    )


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(one) else 1 + (unicodedata.east_asian_width(one) in "WF") for one in text)
