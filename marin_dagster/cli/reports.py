"""Commands that set models side by side, gap and proxies, and the index of all reports."""

import argparse
import contextlib
import fnmatch
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from marin_dagster.cli.command import Reply, add_command, positive, positive_size
from marin_dagster.cli.oneoff import artifact_or_location, build_one, model_named, name_part, reach_lab_models
from marin_dagster.cli.opening import store_of
from marin_dagster.cli.output import add_output_options, write_page, writing_out
from marin_dagster.cli.sql import escaped
from marin_dagster.cli.text import counted, table
from marin_dagster.core import Artifact, Input, Step, Store, UserError
from marin_dagster.core.names import is_name
from marin_dagster.core.remote import is_web
from marin_dagster.evals import Evaluate, Perplexity
from marin_dagster.inference import JaxEngine
from marin_dagster.reports import Gap, ProxyReport
from marin_dagster.reports.gap.steps import GAP_FILE
from marin_dagster.reports.proxies.steps import PROXIES_FILE
from marin_dagster.reports.steps import REPORT_FILE

Document = dict[str, Any]

_TEXT_OPTIONS = ("max_bytes", "text_field", "prompt_field", "target_field", "separator", "tag_field")
_MOST_PROXIES = 20
_INDEX_MARK = "<!-- marin-dagster index -->"


def register(commands: Any) -> None:
    parser = add_command(commands, "gap", gap)
    parser.add_argument("a", metavar="A", help="stored scores, or with --data a model")
    parser.add_argument("b", metavar="B", help="the other scores or model. The gap is A minus B")
    add_output_options(parser, "copy the page to this file")
    add = parser.add_argument_group("scoring A and B first").add_argument
    add("--data", nargs="+", action="extend", metavar="[LABEL=]SOURCE", help="datasets, files, folders or globs")
    add("--max-bytes", type=positive_size, metavar="SIZE", help="score at most this much of each source, as in 1MB")
    add("--text-field", metavar="FIELD", help="holds a record's text; default: text")
    add("--prompt-field", metavar="FIELD", help="with --target-field: the part that is given, and not scored")
    add("--target-field", metavar="FIELD", help="the part that is scored")
    add("--separator", metavar="TEXT", help="goes between a prompt and its target")
    add("--tag-field", metavar="FIELD", help="holds a record's tags; default: tags")
    add("--context", type=positive, metavar="TOKENS", help="give both models windows of at most this length")

    parser = add_command(commands, "proxies", proxies)
    parser.add_argument("scores", nargs="+", metavar="SCORES", help="names of stored scores, or patterns: 'eval/*'")
    parser.add_argument("--target", required=True, metavar="KEY", help="the score to predict, such as piqa/acc")
    parser.add_argument(
        "--proxy", action="append", default=[], metavar="KEY", help="a score or pattern to try; default: all"
    )
    add_output_options(parser, "copy the page to this file")

    parser = add_command(commands, "index", index)
    add_output_options(parser, "the page; default: reports.html. An earlier index is replaced")
    parser.set_defaults(out="reports.html")


def index(args: argparse.Namespace, reply: Reply) -> None:
    """Write one page that links every report in the store."""
    from marin_dagster.reports.index import index_page, reports_in

    store = store_of(args)
    store.require()
    reports = reports_in(store)
    write_page(args, store, f"{index_page(store, reports)}\n{_INDEX_MARK}\n", _INDEX_MARK)
    reply(
        {"page": args.out, "reports": reports}, f"{args.out} links the reports of {counted(len(reports), 'artifact')}."
    )


def gap(args: argparse.Namespace, reply: Reply) -> None:
    """Show where one model's bits per byte differ from another's, whatever their tokenizers."""
    store = store_of(args)
    if is_web(args.a) or is_web(args.b):
        raise UserError("gap does not score endpoints. Score each with `marin-dagster eval`, and name the results.")
    if args.a == args.b:
        raise UserError(f"A and B are both {args.a}. Name two different ones.")
    sides: list[Input]
    if args.data:
        sides = [*_scoring_steps(args, store)]
    else:
        for name in (name for name in (*_TEXT_OPTIONS, "context") if getattr(args, name) is not None):
            raise UserError(f"--{name.replace('_', '-')} says how to score models, so it needs --data.")
        hint = " To compare two models, give --data."
        sides = [_scores(store, name, hint) for name in (args.a, args.b)]
    name = f"gap/{name_part(args.a)}/{name_part(args.b)}"
    _report(Gap(name, a=sides[0], b=sides[1], labels=(args.a, args.b)), GAP_FILE, _gap_text, args, reply)


def _scoring_steps(args: argparse.Namespace, store: Store) -> list[Evaluate]:
    reach_lab_models()
    data = {}
    for word in args.data:
        label, _, source = word.partition("=")
        if not source or not is_name(label) or Path(word).exists():
            label, source = name_part(Path(word.partition("?")[0] if "://" in word else word).name.split(".")[0]), word
        if label in data:
            raise UserError(f"Two sources are labelled {label!r}. Write LABEL=SOURCE, with another label for each.")
        data[label] = artifact_or_location(source, store)
    options = {name: value for name in _TEXT_OPTIONS if (value := getattr(args, name)) is not None}
    task, engine = Perplexity(data, **options), JaxEngine(context=args.context)
    parts = [name_part(model) for model in (args.a, args.b)]
    return [
        Evaluate(
            f"perplexity/{part}{f'-{side}' * (parts[0] == parts[1])}/{name_part('-'.join(data))}",
            model=model_named(getattr(args, side), store),
            tasks=[task],
            engine=engine,
            max_truncated=1,  # The report says how many prompts were cut.
        )
        for side, part in zip("ab", parts, strict=True)
    ]


def proxies(args: argparse.Namespace, reply: Reply) -> None:
    """Show how well cheap scores predict another across models: rank correlation and leave-one-out error."""
    store, scores = store_of(args), {}
    for word in args.scores:
        if not set(word) & set("*?["):
            scores[word] = _scores(store, word)
            continue
        store.require()
        within, pattern = store.split(word)
        found = [one for one in within.artifacts() if one.produces == "scores" and fnmatch.fnmatch(one.name, pattern)]
        if not found:
            raise UserError(f"No stored scores match {word!r}. `marin-dagster ls` lists the names.")
        scores |= {word.removesuffix(pattern) + one.name: one for one in found}
    step = ProxyReport(f"proxies/{name_part(args.target)}", scores=scores, target=args.target, proxies=args.proxy)
    _report(step, PROXIES_FILE, _proxies_text, args, reply)


def _scores(store: Store, name: str, hint: str = "") -> Artifact:
    try:
        artifact = store.find(name)
    except UserError as error:
        raise UserError(f"{error}{hint}") from None
    if artifact.produces != "scores":
        raise UserError(f"{name} holds {artifact.produces}, not scores.{hint or ' Run `marin-dagster eval` first.'}")
    return artifact


def _report(step: Step, file: str, text: Callable[[Document], str], args: argparse.Namespace, reply: Reply) -> None:
    store = store_of(args)
    with writing_out(args, store) if args.out else contextlib.nullcontext() as copy:
        artifact = build_one(step, store)
        if copy:
            copy.write_bytes((artifact.path / REPORT_FILE).read_bytes())
    report, page = json.loads((artifact.path / file).read_bytes()), args.out or (artifact.path / REPORT_FILE).url
    built = {"name": artifact.name, "key": artifact.key, "digest": artifact.digest, "path": artifact.path.url}
    warnings = "".join(f"Warning: {escaped(warning)}\n" for warning in report["warnings"])
    reply(built | {"page": page} | report, f"{text(report)}\n\n{warnings}Page: {page}")


def _gap_text(report: Document) -> str:
    def cells(name: str, row: Document) -> list[Any]:
        error = "" if row["stderr"] is None else f"{row['stderr']:.4f}"
        return [escaped(name), f"{row['a']:.4f}", f"{row['b']:.4f}", f"{row['gap']:+.4f}", error, row["bytes"]]

    rows = [["DATASET", "A", "B", "GAP", "STDERR", "BYTES"], *(cells(*one) for one in report["datasets"].items())]
    rows += [cells("all", report["total"])] * (len(report["datasets"]) > 1)
    rows += [[""] * 6, ["SEGMENT", *rows[0][1:]], *(cells(*one) for one in report["types"].items())]
    a, b = map(escaped, report["labels"])
    return f"Bits per byte. A is {a} and B is {b}. Where the gap is positive, A is worse.\n\n{table(rows)}"


def _proxies_text(report: Document) -> str:
    def cells(name: str, row: Document) -> list[str]:
        ranks = [f"{row['spearman']:+.2f}", f"{row['p_value']:.4f}"] if "spearman" in row else ["", ""]
        return [name, *ranks, f"{row['loo_rmse']:.4g}", f"{row['skill']:+.0%}"]

    shown = report["proxies"][:_MOST_PROXIES]
    rows = [["PROXY", "SPEARMAN", "P", "LOO ERROR", "SKILL"], *(cells(escaped(row["key"]), row) for row in shown)]
    rows += [cells("(the best, chosen blind)", report["chosen"])] * (len(shown) > 1)
    rows.append(cells("(the others' mean)", report["baseline"]))
    counts = f"{len(report['proxies'])} proxies tried, {len(report['left_out'])} left out"
    return f"{escaped(report['target'])} across {len(report['models'])} models: {counts}.\n\n{table(rows)}"
