"""`data dedup`."""

import argparse
from typing import Any

from marin_dagster.cli.command import Reply, add_command, add_workers_option
from marin_dagster.cli.inspect import show_artifact
from marin_dagster.cli.oneoff import build_one
from marin_dagster.cli.opening import store_of
from marin_dagster.data import Dedup, ExactDedup


def register(commands: Any) -> None:
    parser = add_command(commands, "dedup", dedup)
    parser.add_argument("name", metavar="NAME", help="what to call the result")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="datasets' names; of two copies, the earlier stays")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument(
        "--threshold",
        type=float,
        default=Dedup.threshold,
        metavar="SHARE",
        help="least similarity; default: %(default)s",
    )
    kind.add_argument("--exact", action="store_true", help="drop equal texts only")
    parser.add_argument(
        "--max-removed", type=float, metavar="SHARE", help="of any one source; default: 0.5, or no limit with --exact"
    )
    add_workers_option(parser)


def dedup(args: argparse.Namespace, reply: Reply) -> None:
    """Join datasets, and drop exact and near copies."""
    store = store_of(args)
    options = {"inputs": [store.find(name) for name in args.inputs], "workers": args.workers}
    options |= {} if args.max_removed is None else {"max_removed": args.max_removed}
    step = ExactDedup(args.name, **options) if args.exact else Dedup(args.name, threshold=args.threshold, **options)
    show_artifact(build_one(step, store), reply, briefly=True)
