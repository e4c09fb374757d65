"""`data decontaminate`."""

import argparse
from typing import Any

from marin_dagster.cli.command import Reply, add_command, add_workers_option
from marin_dagster.cli.inspect import show_artifact
from marin_dagster.cli.oneoff import artifact_or_location, build_one
from marin_dagster.cli.opening import store_of
from marin_dagster.core import UserError
from marin_dagster.data import Decontaminate


def register(commands: Any) -> None:
    parser = add_command(commands, "decontaminate", decontaminate)
    parser.add_argument("name", metavar="NAME", help="what to call the result")
    parser.add_argument("input", metavar="INPUT", help="a dataset's name")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("--against", **several, metavar="FILE", help="eval files, folders, globs or URLs, or a task")
    parser.add_argument("--validation", **several, metavar="NAME", help="datasets whose near copies go too")
    parser.add_argument("--field", action="append", metavar="FIELD", help="holds the question; default: found by name")
    parser.add_argument(
        "--threshold",
        type=float,
        default=Decontaminate.threshold,
        metavar="SHARE",
        help="of a long item that must match; default: %(default)s",
    )
    parser.add_argument("--encoding", metavar="NAME", help="of eval files that are not UTF-8 and have no BOM")
    parser.add_argument(
        "--max-removed", type=float, default=0.5, metavar="SHARE", help="of any one source; default: %(default)s"
    )
    add_workers_option(parser)


def decontaminate(args: argparse.Namespace, reply: Reply) -> None:
    """Drop the documents that hold eval items or copy validation documents."""
    if not args.against and not args.validation:
        raise UserError("Say what to keep out: eval files with --against, or datasets with --validation.")
    store = store_of(args)
    step = Decontaminate(
        args.name,
        documents=store.find(args.input),
        against=[artifact_or_location(one, store) for one in args.against],
        validation=[store.find(name) for name in args.validation],
        fields=args.field,
        threshold=args.threshold,
        encoding=args.encoding,
        max_removed=args.max_removed,
        workers=args.workers,
    )
    show_artifact(build_one(step, store), reply, briefly=True)
