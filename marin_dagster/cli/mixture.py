"""`mixture fit`: a surrogate from the tables of a swarm."""

import argparse
from pathlib import PurePath
from typing import Any

from marin_dagster.cli.command import Reply, add_command, add_group
from marin_dagster.cli.oneoff import build_one, name_part
from marin_dagster.cli.opening import store_of
from marin_dagster.cli.sql import escaped
from marin_dagster.cli.text import table
from marin_dagster.core import UserError
from marin_dagster.reports.steps import REPORT_FILE
from marin_dagster.studies.numerals import numeral

_SAME = ("target", "higher_is_better", "run_id", "sizes", "target_tokens", "phase_shares", "models", "seed")


def register(commands: Any) -> None:
    group = add_group(commands, "mixture", "Fit a swarm of data mixtures, given as tables.")
    add = add_command(group, "fit", fit).add_argument
    add(
        "weights",
        metavar="WEIGHTS",
        help="CSV, TSV, JSON Lines or Parquet: a row for each run, a column for each domain",
    )
    add("metrics", metavar="METRICS", help="a row for each run, a column for each metric")
    add("--target", required=True, metavar="COLUMN", help="the metric to fit")
    add("--predict", metavar="WEIGHTS", help="a table of mixtures whose metric to predict; - is standard input")
    add("--higher-is-better", action="store_true", help="as for an accuracy; by default the target is a loss")
    add("--run-id", metavar="COLUMN", help="the run id, or WEIGHTS_COLUMN=METRICS_COLUMN; default: found")
    add("--sizes", metavar="TABLE", help="the columns domain and tokens; default: the mean weights, at one epoch")
    add("--target-tokens", type=_number, metavar="N", help="of a run, for its epochs; default: the sum of the sizes")
    add("--phase-shares", type=_number, nargs="+", metavar="SHARE", help="default: 0.8 0.2 for two phases, else equal")
    add(
        "--model",
        dest="models",
        action="append",
        metavar="NAME",
        help="a candidate, such as ridge or dsp; default: all",
    )
    add("--seed", type=int, default=0, metavar="N", help="of the folds, the trees and the bootstrap; default: 0")
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ',', for a table that leaves it open")
    add("--encoding", metavar="NAME", help="of the tables, such as cp1252; default: UTF-8 or UTF-16")


def fit(args: argparse.Namespace, reply: Reply) -> None:
    """Predict a metric from a mixture's weights, and say how well that ranks held-out runs."""
    from marin_dagster.mixtures.fit.sections import metric_section
    from marin_dagster.mixtures.fit.steps import MixtureTableFit
    from marin_dagster.mixtures.fit.table_fits import read_table_fit
    from marin_dagster.mixtures.fit.weight_tables import read_wanted
    from marin_dagster.studies.tables import read_table

    if "" in (args.weights, args.metrics, args.predict, args.sizes) or "-" in (args.weights, args.metrics, args.sizes):
        raise UserError("A table's name is empty or -. Name a file: only --predict reads standard input.")
    reading = {"encoding": args.encoding, "decimal": args.decimal}
    wanted = read_table(args.predict, **reading) if args.predict else None
    name = f"mixture-fit/{name_part(PurePath(args.weights).stem)}/{name_part(args.target)}"
    options = {one: getattr(args, one) for one in _SAME} | reading
    artifact = build_one(MixtureTableFit(name, weights=args.weights, metrics=args.metrics, **options), store_of(args))

    # Predicting is no part of the step, so that one fit serves any number of tables.
    found, predictions, notes = read_table_fit(artifact), [], list[str]()
    if wanted:
        weights, notes = read_wanted(wanted, found.space)
        predictions = found.surrogate.predict(weights).tolist()
    page, warnings = (artifact.path / REPORT_FILE).url, [*artifact.result["warnings"], *notes]
    figures = {key: value for key, value in artifact.result.items() if key not in ("problem", "reason", "diagnostic")}
    document = {"name": artifact.name, **figures, "warnings": warnings, "page": page, "predictions": predictions}

    section = metric_section(args.target, found)
    rows = [
        [place, f"{value:.6g}"] for (place, _), value in zip(wanted.rows if wanted else (), predictions, strict=True)
    ]
    blocks = [
        f"{escaped(section.title)}\n{section.text}\n{table(section.table, '  ')}",
        f"Predictions\n{table(rows, '  ')}" if rows else "",
        "\n".join(f"Warning: {escaped(warning)}" for warning in warnings),
        f"Report: {page}",
    ]
    reply(document, "\n\n".join(filter(None, blocks)))


def _number(text: str) -> float:
    if not (found := numeral(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 0.8, 6e12 or 6T")
    return float(found.readings.get(".") or min(found.readings.values()))
