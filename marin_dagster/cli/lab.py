"""Commands on a lab's definitions: init, plan, run and ui."""

from __future__ import annotations

import argparse
import difflib
import fnmatch
import shlex
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marin_dagster.cli.command import Reply, add_command, add_lab_option
from marin_dagster.cli.nearby import DEFINITIONS, lab_hint
from marin_dagster.cli.opening import open_lab, open_quickstart
from marin_dagster.cli.text import table
from marin_dagster.core import Decision, Step, Store, UserError
from marin_dagster.core.graph import sinks, with_ancestors
from marin_dagster.core.labcode import is_lab
from marin_dagster.core.planner import Planner
from marin_dagster.launch import Outcome
from marin_dagster.launch.budget import Cost, cost_of, costs_of
from marin_dagster.launch.runner import Runner

if TYPE_CHECKING:
    from marin_dagster.orchestration.lab import Lab

_TEMPLATE = Path(__file__).parent / "template"


def register(commands: Any) -> None:
    add_command(commands, "init", init).add_argument(
        "folder", metavar="DIR", type=Path, help="the folder to write it in"
    )
    parsers = {
        name: add_command(commands, name, handler) for name, handler in (("plan", plan), ("run", run), ("ui", ui))
    }
    for parser in parsers.values():
        add_lab_option(parser)
    for name in ("plan", "run"):
        parsers[name].add_argument("selection", nargs="*", metavar="SELECTION", help="names or patterns; default: all")
    parsers["run"].add_argument("--inline", action="store_true", help="build in this process, without Dagster or jobs")
    parsers["run"].add_argument("--pdb", action="store_true", help="--inline, and open the debugger on a failure")
    parsers["run"].add_argument("--rebuild", action="store_true", help="build the selected steps again from nothing")
    parsers["run"].add_argument("--over-budget", action="store_true", help="go ahead whatever the lab's budget is")
    parsers["ui"].add_argument(
        "--port", type=int, default=3000, metavar="N", help="to listen on, where 0 takes a free one; default: 3000"
    )
    parsers["ui"].add_argument("--quickstart", action="store_true", help="show the quickstart's graph")
    parsers["ui"].add_argument("--data", metavar="DIR", help="the quickstart's --data")


def select(lab: Lab, selection: list[str]) -> list[Step]:
    """With no selection, the steps that nothing else uses: files above a finished step need not be there."""
    if not selection:
        return sinks(list(lab.steps.values()))
    chosen: dict[str, Step] = {}
    for pattern in (part.strip() for text in selection for part in text.split(",")):
        if not (names := fnmatch.filter(lab.steps, pattern)):
            if file := _declaring_file(pattern):
                raise UserError(
                    f"{file} declares {pattern!r}, but it is not among the lab's steps. Add it, or a step that uses "
                    "it, to the list that build_definitions is given."
                )
            close = difflib.get_close_matches(pattern, lab.steps, n=3)
            hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else "`marin-dagster plan` lists them."
            raise UserError(f"No step matches {pattern!r}. {hint}")
        chosen |= {name: lab.steps[name] for name in names}
    return list(chosen.values())


def _declaring_file(name: str) -> str | None:
    """The first of the lab's modules that holds a step of that name."""
    for module_name, module in list(sys.modules.items()):
        values = list(getattr(module, "__dict__", {}).values())
        if any(Step in type(one).__mro__ and one.name == name for one in values) and is_lab(module_name):
            return module.__file__
    return None


def init(args: argparse.Namespace, reply: Reply) -> None:
    """Write a new lab: definitions, an experiment, and resources."""
    files = {path.relative_to(_TEMPLATE).with_suffix(""): path for path in sorted(_TEMPLATE.rglob("*.in"))}
    files = {Path(".gitignore") if name.name == "gitignore" else name: path for name, path in files.items()}
    kept = [name for name in files if (args.folder / name).exists()]
    if clashes := [str(name) for name in kept if name.suffix in (".py", ".yaml")]:
        raise UserError(f"{args.folder} already has {', '.join(clashes)}. Choose a new folder; nothing was written.")
    for name in files.keys() - kept:
        (args.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (args.folder / name).write_bytes(files[name].read_bytes())
    written = [str(name) for name in files if name not in kept]
    reply(
        {"path": str(args.folder.absolute()), "files": written},
        f"Wrote a lab in {args.folder}. Its experiment is assets/first_model.py. Next:\n\n"
        + f"  cd {shlex.quote(str(args.folder))}\n" * (args.folder.resolve() != Path.cwd())
        + "  marin-dagster plan\n  marin-dagster run",
    )


def plan(args: argparse.Namespace, reply: Reply) -> int:
    """Say for each step whether it would be reused or built, why, and at what estimated cost.

    Exits 1 if a pin refuses the plan.
    """
    lab, store = open_lab(args, args.file)
    decisions = Planner(store).plan(select(lab, args.selection))
    costs = costs_of(decisions, store, lab.compute.profiles)
    counts = Counter(decision.action for decision in decisions)
    closing = f"{counts['reuse']} to reuse, {counts['build']} to build, {counts['depends']} depending on those"
    closing += f", {counts['blocked']} blocked." if counts["blocked"] else "."
    if costs:
        closing += f" Estimated: {sum(costs.values(), Cost())}."
        closing += "" if lab.compute.budget.allows(costs) else f" That is over the budget of {lab.compute.budget}."
    priced = {one.name: cost_of(one.step, lab.compute.profiles) for one in decisions if one.deferred}
    if deferred := {name: cost for name, cost in priced.items() if cost}:
        closing += f" Deferred: {sum(deferred.values(), Cost())}."
    costs |= deferred
    rows = [
        [one.action, one.name, one.reason + (f" [{costs[one.name]}]" if one.name in costs else "")] for one in decisions
    ]
    reply([_describe(one, costs.get(one.name)) for one in decisions], f"{table(rows)}\n{closing}")
    return 1 if any(decision.pinned for decision in decisions) else 0


def _describe(decision: Decision, cost: Cost | None) -> dict[str, Any]:
    return {
        "name": decision.name,
        "action": decision.action,
        "reason": decision.reason,
        "kind": decision.step.kind,
        "key": decision.key,
        "digest": decision.artifact.digest if decision.artifact else None,
        "flops": cost and cost.flops,
        "device_hours": cost and cost.device_hours,
        "gates": [{"gate": one.gate, "passed": one.passed, "message": one.message} for one in decision.verdicts],
    }


def run(args: argparse.Namespace, reply: Reply) -> int:
    """Build the selected steps and their missing ancestors, through Dagster."""
    lab, store = open_lab(args, args.file)
    targets = select(lab, args.selection)
    if not args.selection:
        for step in (step for step in targets if step.deferred):
            print(f"{step.name} is deferred: {step.deferred}", file=sys.stderr)
        targets = sinks([step for name, step in lab.steps.items() if not _is_deferred(lab, name)])
    names = {step.name for step in targets}
    for name in (name for name in names if lab.op_owner(name) not in names and not (args.inline or args.pdb)):
        raise UserError(f"{name} is a member of {lab.op_owner(name)}. Run that, or build it alone with --inline.")
    if args.rebuild:
        if not args.selection:
            raise UserError("--rebuild needs a selection: name the steps to build again.")
        store.start_afresh(_approve_rebuild(lab, store, targets, args.over_budget), "a rebuild was asked for")
    if args.inline or args.pdb:
        outcomes = _run_inline(lab, store, targets, args)
    else:
        outcomes = run_through_dagster(lab, store, targets, over_budget=args.over_budget)
    document = summarize(outcomes)
    reply(
        document, ", ".join(f"{len(names)} {status}" for status, names in document.items() if status != "errors") + "."
    )
    skipped = [one for one in outcomes if one.status == "skipped" and (args.selection or one.cause != "deferred")]
    return 1 if document["failed"] or skipped else 0


def _is_deferred(lab: Lab, name: str) -> bool:
    return bool(lab.steps[name].deferred or lab.steps[lab.op_owner(name)].deferred)


def _frozen(lab: Lab, store: Store) -> dict[str, str]:
    """Each step that a rebuild must leave alone, with the pinned step that is it or rests on it."""
    pinned = [lab.steps[name] for name in store.names.pins() if name in lab.steps]
    frozen = {one.name: step.name for step in pinned for one in with_ancestors([step]) if not one.deterministic}
    return frozen | {step.name: step.name for step in pinned}


def _approve_rebuild(lab: Lab, store: Store, targets: list[Step], over_budget: bool = False) -> list[str]:
    """The keys to retire. Whatever would refuse the rebuild must do so first, while the artifacts still stand."""
    names, frozen = {step.name for step in targets}, _frozen(lab, store)
    for name in names & frozen.keys():
        raise UserError(f"{name} cannot be rebuilt while {frozen[name]} is pinned. Run `marin-dagster unpin` first.")
    for step in (step for step in targets if step.deferred):
        raise UserError(f"{step.name} cannot be rebuilt while it is deferred: {step.deferred}")
    decisions, affected = Planner(store).plan(targets), set(names)
    for decision in decisions:
        # An experiment is built though a gate has stopped one of its runs. Any other owner is blocked too.
        if decision.action == "blocked" and (decision.pinned or decision.name not in lab.members):
            raise UserError(f"{decision.name}: {decision.reason}.")
        if any(parent.name in affected for parent in decision.step.parents):
            affected.add(decision.name)
    again = [replace(one, action="build") if one.name in affected else one for one in decisions]
    policy = lab.policy(over_budget=over_budget)
    policy.budget.require(costs_of(again, store, policy.profiles), policy.over_budget)
    return [decision.key for decision in decisions if decision.name in names and decision.key]


def rebuild_damaged(lab: Lab, store: Store, keys: set[str | None]) -> list[str]:
    """Builds the lab's steps again whose present keys are among these damaged ones. Pinned ones are left."""
    keys, frozen = keys - store.pinned_keys().keys(), _frozen(lab, store)
    named = [step for name, step in lab.steps.items() if name not in frozen and store.names.current(name) in keys]
    damaged = [one for one in Planner(store).plan(named, needed=[]) if one.key in keys and one.step in named]
    _approve_rebuild(lab, store, [decision.step for decision in damaged])
    for decision in (decision for decision in damaged if decision.artifact):
        assert decision.artifact
        decision.artifact.retire("verify found it damaged")
    targets = [lab.steps[name] for one in damaged for name in {one.name, lab.op_owner(one.name)}]
    return summarize(run_through_dagster(lab, store, targets))["built"] if targets else []


def run_through_dagster(lab: Lab, store: Store, targets: list[Step], *, over_budget: bool = False) -> list[Outcome]:
    from marin_dagster.cli.console import ConsoleWatcher
    from marin_dagster.orchestration.execution import execute

    with ConsoleWatcher() as watcher:
        return execute(lab, store, targets, watcher, over_budget=over_budget)


def _run_inline(lab: Lab, store: Store, targets: list[Step], args: argparse.Namespace) -> list[Outcome]:
    import pdb
    import traceback

    from marin_dagster.cli.console import ConsoleWatcher

    try:
        with ConsoleWatcher(bars=False) as watcher:
            return Runner(
                Planner(store), lab.policy(over_budget=args.over_budget), watcher, inline=True, debug=args.pdb
            ).run(targets)
    except Exception as error:
        if not args.pdb:
            raise
        traceback.print_exc()
        pdb.post_mortem(error.__traceback__)
        sys.exit(1)


def summarize(outcomes: list[Outcome]) -> dict[str, Any]:
    """A step whose blocking gate failed is under `failed`, as well as under `built` or `reused`."""
    names = {
        status: [one.step.name for one in outcomes if one.status == status] for status in ("built", "reused", "skipped")
    }
    errors = {outcome.step.name: outcome.error for outcome in outcomes if outcome.error}
    return {**names, "failed": list(errors), "errors": errors}


def ui(args: argparse.Namespace, reply: Reply) -> None:
    """Start Dagster's UI and daemon on loopback.

    Where there is no definitions.py, it shows the quickstart's graph.
    """
    from marin_dagster.orchestration.server import serve

    is_quickstart = args.quickstart or args.data or not (args.file or Path(DEFINITIONS).exists())
    if is_quickstart and not (args.quickstart or args.data):
        print(f"There is no {DEFINITIONS} here, so this shows the quickstart's graph.{lab_hint()}", file=sys.stderr)
    lab, store = open_quickstart(args) if is_quickstart else open_lab(args, args.file)

    def ready(url: str) -> None:
        page = url + lab.start_page
        reply({"url": url, "page": page}, f"Open {page}\nThere, press Materialize all. Ctrl-C stops Dagster.")

    print("Starting Dagster.", file=sys.stderr)
    serve(store, args.port, ready)
