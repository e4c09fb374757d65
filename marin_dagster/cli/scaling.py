"""`scaling fit`: scaling laws from a table of runs."""

import argparse
import contextlib
from typing import Any

from marin_dagster.cli.command import Reply, add_command, add_group
from marin_dagster.cli.opening import store_of
from marin_dagster.cli.output import writing_out
from marin_dagster.cli.sql import escaped
from marin_dagster.cli.text import table
from marin_dagster.core import UserError
from marin_dagster.core.canonical import as_json
from marin_dagster.core.validation import require_number, require_seed

_COLUMNS = {name.lower(): name for name in ("N", "D", "C", "loss")}


def register(commands: Any) -> None:
    group = add_group(commands, "scaling", "Fit scaling laws to a table of runs.")
    add = add_command(group, "fit", fit).add_argument
    add("runs", metavar="RUNS", help="CSV, TSV, JSON Lines or Parquet, with columns N, D and loss; - is standard input")
    add("--predict", metavar="RUNS", help="a table of runs whose losses to predict")
    add(
        "--law",
        choices=("parametric", "compute", "isoflop"),
        help="L(N, D); L(C) through every row; or L(C) through each budget's optimum. Default: by the columns",
    )
    add("--floor", type=float, metavar="LOSS", help="fix the floor of L(C) = floor + A·C^−exponent")
    add("--exponent", type=float, metavar="X", help="fix its exponent")
    add("--confidence", type=float, default=0.95, metavar="SHARE", help="of each interval; default: 0.95")
    add("--draws", type=int, metavar="N", help="of the bootstrap; default: 500 for L(N, D), else 2000")
    add("--seed", type=int, default=0, metavar="N", help="of the bootstrap; default: 0")
    add("--column", action="append", default=[], metavar="NAME=HEADER", help="which column is N, D, C or loss")
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ',', for a table that leaves it open")
    add("--encoding", metavar="NAME", help="of the tables, such as cp1252; default: UTF-8 or UTF-16")
    add("--plot", dest="out", metavar="FILE", help="write the first plot to FILE.svg, or a page of all to FILE.html")
    add("--overwrite", action="store_true", help="replace FILE if it exists")


def fit(args: argparse.Namespace, reply: Reply) -> None:
    """Fit L = E + A/N^alpha + B/D^beta, or a law of compute, with bootstrap intervals."""
    from marin_dagster.studies.pages import page
    from marin_dagster.studies.scaling.run_tables import RunTable
    from marin_dagster.studies.scaling.table_fits import TableFit

    _check(args)
    runs, wanted = (
        RunTable(path, _headers(args.column), encoding=args.encoding, decimal=args.decimal) if path else None
        for path in (args.runs, args.predict)
    )
    assert runs
    options = {name: getattr(args, name) for name in ("floor", "exponent", "confidence", "draws", "seed")}
    with writing_out(args, store_of(args)) if args.out else contextlib.nullcontext() as file:
        document, sections = TableFit(runs=runs, wanted=wanted, with_plots=bool(file), **options).fit(args.law)
        if file:
            is_svg = args.out.lower().endswith(".svg")
            text = sections[0].plots[0] if is_svg else page(f"Scaling of {args.runs}", document["warnings"], sections)
            file.write_bytes(text.encode(errors="replace"))
    blocks = ["\n".join(filter(None, [one.title, one.text, table(one.table, "  ")])) for one in sections]
    blocks += ["\n".join(f"Warning: {escaped(warning)}" for warning in document["warnings"])]
    reply(as_json(document, "fit"), "\n\n".join(filter(None, [*blocks, args.out and f"Plot: {args.out}"])))


def _check(args: argparse.Namespace) -> None:
    if "" in (args.runs, args.predict):
        raise UserError("A table's name is empty. Name a file.")
    require_number("--confidence", args.confidence, "a share such as 0.95", lambda share: 0.5 <= share < 1)
    require_seed("--seed", args.seed)
    require_number("--draws", args.draws or 0, "a number from 0 to 100000", lambda draws: 0 <= draws <= 100_000)
    if args.out and (not args.out.lower().endswith((".svg", ".html", ".htm")) or "://" in args.out):
        raise UserError(f"--plot writes a local .svg or .html file, not {args.out}. Name one.")


def _headers(words: list[str]) -> dict[str, str]:
    headers = {}
    for name, _, header in (word.partition("=") for word in words):
        if name.lower() not in _COLUMNS or not header:
            raise UserError(f"--column is {name}={header}. Write N=, D=, C= or loss=, then the column's header.")
        headers[_COLUMNS[name.lower()]] = header
    return headers
