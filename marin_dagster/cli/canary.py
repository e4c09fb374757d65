"""The canary command."""

import argparse
import sys
from dataclasses import asdict
from typing import Any

from marin_dagster.cli.command import Reply, add_command, add_lab_option
from marin_dagster.cli.opening import open_lab
from marin_dagster.cli.text import figure, printable
from marin_dagster.core import UserError


def register(commands: Any) -> None:
    parser = add_command(commands, "canary", canary)
    parser.add_argument("names", nargs="*", metavar="NAME", help="canaries of the lab; default: all")
    add_lab_option(parser)
    parser.add_argument("--accept", action="store_true", help="forget the green runs so far, after an intended change")
    parser.add_argument("--run", action="store_true", help="run them now")


def canary(args: argparse.Namespace, reply: Reply) -> int:
    """Show each canary's latest verdict, or run them now. Exits 1 unless all pass."""
    from marin_dagster.canaries.history import History, Result
    from marin_dagster.canaries.reporting import summary
    from marin_dagster.canaries.running import run_canary
    from marin_dagster.cli.console import ConsoleWatcher

    lab, store = open_lab(args, args.file)
    known = {one.name: one for one in lab.canaries}
    if not known or (unknown := set(args.names) - known.keys()):
        lacks = f"no canary {', '.join(sorted(unknown))}; it has {', '.join(known)}" if known else "no canaries"
        raise UserError(f"The lab has {lacks}. Add nightly_canaries() or a Canary to build_definitions.")
    results = []
    for one in (known[name] for name in args.names or known):
        history = History(one, store)
        if args.accept:
            store.create()
            history.accept()
            print(f"{one.name} will be compared only with green runs from now on.", file=sys.stderr)
        if args.run:
            with ConsoleWatcher() as watcher:
                results.append(run_canary(one, store, lab.policy(), watcher))
        else:
            never = Result(one.name, "not run", ["it has no verdict yet"])
            results.append(history.lapse() or [never, *history.results()][-1])
    reply(
        [
            {name: value for name, value in asdict(one).items() if name not in ("identity", "receipt")}
            for one in results
        ],
        printable("\n".join(summary(one) + (f"\n  {figure(one.figures)}" if one.figures else "") for one in results)),
    )
    return 0 if all(result.verdict == "pass" for result in results) or (args.accept and not args.run) else 1
