"""Commands that make and read scores: eval, compare and leaderboard."""

import argparse
import os
from dataclasses import asdict
from pathlib import Path, PurePath
from typing import Any

from marin_dagster.cli.command import Reply, add_command, positive
from marin_dagster.cli.engines import add_engine_options, endpoint_of, engine_of
from marin_dagster.cli.oneoff import build_one, model_named, name_part, reach_lab_models
from marin_dagster.cli.opening import store_of
from marin_dagster.cli.output import add_output_options, write_page
from marin_dagster.cli.tasks import EVALUATORS, parse_specs, task_of
from marin_dagster.cli.text import printable, table
from marin_dagster.core import Artifact, Store, UserError, plan
from marin_dagster.core.identity import Identifier
from marin_dagster.evals import Evaluate, comparison
from marin_dagster.evals.summary import display_order, read_summary
from marin_dagster.inference import Endpoint
from marin_dagster.inference.served import EngineError

_TASKS_HELP = (
    f"each is NAME[=DATA][,OPTION=VALUE]... NAME is one of {', '.join(EVALUATORS)}; an lm-eval task, group or tag; "
    "a task's YAML file; or a file of multiple-choice items"
)
_MOST_ROWS = 40


def register(commands: Any) -> None:
    parser = add_command(commands, "eval", evaluate)
    add = parser.add_argument
    add("model", metavar="MODEL", help="an artifact's name, a Hugging Face folder, a hub id or an endpoint's URL")
    add("--tasks", metavar="TASK", nargs="+", action="extend", required=True, help=_TASKS_HELP)
    add("--name", help="what to call the result; default: eval/MODEL/TASKS and a hash of the options")
    add("--limit", type=positive, metavar="N", help="items to score, from the start of each task; default: all")
    add("--seed", type=int, default=0, metavar="N", help="of examples, probes and sampling; default: 0")
    add("--shots", type=int, metavar="N", help="solved examples before each item, for every task that takes them")
    add("--chat", action="store_true", help="ask through the chat template, in every task that can")
    for option, what in (("errors", "requests that may meet errors"), ("truncated", "prompts that may be cut")):
        default = getattr(Evaluate, f"max_{option}")
        add(
            f"--max-{option}",
            type=float,
            default=default,
            metavar="SHARE",
            help=f"of a task's {what}; default: {default:g}",
        )
    add("--rebuild", action="store_true", help="score again from nothing, as after errors that were allowed")
    add_engine_options(parser)

    add = add_command(commands, "compare", compare).add_argument
    add("a", metavar="A", help="the name of a result, or of a model that has just one")
    add("b", metavar="B", help="the name of another")
    add("--metrics", metavar="PATTERN", nargs="+", action="extend", help="only these scores, such as 'piqa/*'")
    add("--confidence", type=float, default=0.95, metavar="SHARE", help="of each interval; default: 0.95")

    parser = add_command(commands, "leaderboard", leaderboard)
    add_output_options(parser, "the page; default: leaderboard.html. An earlier leaderboard is replaced")
    parser.set_defaults(out="leaderboard.html")


def evaluate(args: argparse.Namespace, reply: Reply) -> None:
    """Score a model on tasks: lm-eval's, perplexity, probes, generation, or agent tasks."""
    from marin_dagster.evals.evaluation import check_limits

    reach_lab_models()
    store, specs = store_of(args), parse_specs(args.tasks)
    model = endpoint_of(args) or model_named(args.model, store)
    if isinstance(model, str) and Path(model).exists():
        model = os.path.abspath(model)  # noqa: PTH100 - a link keeps its own name
    shared = ({"chat": True} if args.chat else {}) | ({} if args.shots is None else {"shots": args.shots})
    config = {name: getattr(args, name) for name in ("limit", "seed", "max_errors", "max_truncated")}
    config |= {"model": model, "engine": engine_of(args), "tasks": [task_of(spec, store, shared) for spec in specs]}
    # Other options make another result, which must not take this one's name.
    options = Identifier().declared_version(Evaluate("eval", **config))[:6]
    tasks = "-".join(PurePath(spec.name).name.partition(".")[0] for spec in specs)
    step = Evaluate(args.name or f"eval/{name_part(_label(model))}/{name_part(tasks)}-{options}", **config)
    if store.exists() and (holder := store.lookup(step.name)) and holder.produces != "scores":
        raise UserError(f"{step.name} already names {holder.produces}, which would lose it. Choose another --name.")

    if args.rebuild and (key := plan([step], store)[-1].key) and store.exists():
        store.start_afresh([key], "a rebuild was asked for")
    artifact = build_one(step, store)
    summary = read_summary(artifact)
    try:
        check_limits(step, summary.counts)  # It may have been built under looser ones.
    except EngineError:
        raise UserError(
            f"{step.name} was built earlier with more infrastructure errors than are now allowed. Score it again with "
            "--rebuild, or raise --max-errors."
        ) from None
    keys = display_order(summary.metrics) if len(summary.metrics) <= _MOST_ROWS else summary.headlines()
    rows = [
        [key, _number(one.value), _number(one.stderr), _number(one.chance or None), f"{one.count:,} {one.unit}"]
        for key, one in ((key, summary.metrics[key]) for key in keys)
    ]
    notes = [f"--json has all {len(summary.metrics):,} scores."] * (len(keys) < len(summary.metrics))
    notes += [f"{task}: {text}" for task, text in summary.warnings()]
    reply(
        {"name": artifact.name, "key": artifact.key, "digest": artifact.digest, "path": artifact.path.url}
        | summary.as_json(),
        _report([["SCORE", "VALUE", "STDERR", "CHANCE", "OVER"], *rows], [*notes, f"Stored as {artifact.name}"]),
    )


def compare(args: argparse.Namespace, reply: Reply) -> None:
    """Give the difference between two results on the same items, with paired intervals."""
    from marin_dagster.reports.leaderboard import find_result

    store = store_of(args)
    a, b = (_result_of(find_result(store, name), store) for name in (args.a, args.b))
    found = comparison.compare(a, b, metrics=args.metrics or ["*"], confidence=args.confidence)
    rows = [
        [
            key,
            _number(one.a),
            _number(one.b),
            f"{one.difference:+.4f}",
            "none" if one.low is None else f"{one.low:+.4f} to {one.high:+.4f}" + " (unpaired)" * (not one.paired),
            (one.better or "").upper(),
        ]
        for key, one in found.metrics.items()
    ]
    notes = [f"A is {a.name}", f"B is {b.name}"]
    notes += [f"Only {at} has {', '.join(keys)}" for at, keys in (("A", found.only_a), ("B", found.only_b)) if keys]
    header = ["SCORE", "A", "B", "A - B", f"{found.confidence * 100:g}% INTERVAL", "BETTER"]
    reply({"a": a.name, "b": b.name, **asdict(found)}, _report([header, *rows], notes))


def _result_of(artifact: Artifact, store: Store) -> Artifact:
    """A model stands for its only result."""
    if artifact.produces != "checkpoint":
        return artifact
    scores = (one for one in store.artifacts() if one.produces == "scores")
    found = list({one.key: one for one in scores if one.config.get("model") == artifact.digest}.values())
    if not found:
        raise UserError(f"{artifact.name} has no scores yet. Run `marin-dagster eval {artifact.name} --tasks ...`.")
    if len(found) > 1:
        raise UserError(f"{artifact.name} has several results. Name one: {', '.join(one.name for one in found)}.")
    return found[0]


def leaderboard(args: argparse.Namespace, reply: Reply) -> None:
    """Write a page that ranks every result in the store."""
    from marin_dagster.reports import leaderboard as board

    store, target = store_of(args), Path(args.out).expanduser()
    document = board.leaderboard(store)
    write_page(args, store, board.leaderboard_page(document), board.MARK)
    rows = []
    for one in document["results"]:
        scores = [f"{key} {_number(value)}" for key, value in one["scores"].items()]
        rows.append([one["name"], ", ".join(scores[:3] + ["…"] * (len(scores) > 3) or one["warnings"])])
    reply({"page": str(target), **document}, _report([["RESULT", "SCORES"], *rows], [f"Page: {target}"]))


def _label(model: Artifact | Endpoint | str) -> str:
    if isinstance(model, Endpoint):
        return model.model or "endpoint"
    return model.name if isinstance(model, Artifact) else PurePath(model).name


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}" if abs(value) < 1e7 else f"{value:.4e}"


def _report(rows: list[list[str]], notes: list[str]) -> str:
    return "\n".join([table(rows), "", *map(printable, notes)])
