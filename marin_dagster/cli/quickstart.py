"""The quickstart command."""

import argparse
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from marin_dagster.cli.command import Reply, add_command
from marin_dagster.cli.lab import run_through_dagster, select, summarize
from marin_dagster.cli.opening import open_quickstart
from marin_dagster.cli.text import table
from marin_dagster.quickstart import find_corpus
from marin_dagster.reports.steps import REPORT_FILE


def register(commands: Any) -> None:
    parser = add_command(commands, "quickstart", quickstart)
    parser.add_argument("--data", metavar="DIR", help="your own text, one domain in each file or subfolder")


def quickstart(args: argparse.Namespace, reply: Reply) -> int:
    """Go from real text to an evaluated checkpoint, through Dagster."""
    for note in find_corpus(args.data).notes:
        print(note, file=sys.stderr)
    lab, store = open_quickstart(args)
    outcomes = run_through_dagster(lab, store, select(lab, []))
    document = summarize(outcomes)
    if document["failed"]:
        reply(document, f"The quickstart stopped: {', '.join(document['failed'])} failed, for the reason above.")
        return 1
    artifacts = {outcome.step.name: outcome.artifact for outcome in outcomes if outcome.artifact}
    model, scores, unigram, report = (
        artifacts[f"quickstart/{part}"] for part in ("model", "scores", "unigram", "report")
    )
    bits = {
        name.removeprefix("bpb/"): {"model": scores.result[name], "unigram": baseline}
        for name, baseline in sorted(unigram.result.items(), key=lambda item: (item[0] == "bpb/macro", item[0]))
        if name.startswith("bpb/")
    }
    if behind := [domain for domain, pair in bits.items() if pair["model"] >= pair["unigram"]]:
        print(f"The model does not beat the unigram on {', '.join(behind)}. It needs more text.", file=sys.stderr)
    accuracy = scores.result["held_out_continuation/acc"]
    page, ui = (report.path / REPORT_FILE).url, _ui_command(args)
    rows = [[domain, f"{pair['model']:.3f}", f"{pair['unigram']:.3f}"] for domain, pair in bits.items()]
    reply(
        {
            **document,
            "tokens": model.result["tokens"],
            "bits_per_byte": bits,
            "accuracy": accuracy,
            "report": page,
            "ui": ui,
        },
        f"\n{len(document['built'])} steps built and {len(document['reused'])} reused. "
        f"The model was trained on {model.result['tokens']:,} tokens.\n\n"
        f"{table([['Held-out bits per byte', 'model', 'unigram'], *rows])}\n\n"
        f"lm-eval, choosing the true continuation among four: {accuracy:.0%} (chance is 25%)\n"
        f"Report: {page}\nOpen the UI with: {ui}",
    )
    return 0


def _ui_command(args: argparse.Namespace) -> str:
    program = Path(sys.argv[0]).absolute()
    if shutil.which("marin-dagster") == str(program):
        words = ["marin-dagster"]
    elif program.name == "marin-dagster":
        words = [str(program.relative_to(Path.cwd()) if Path.cwd() in program.parents[1:] else program)]
    else:
        words = [sys.executable, "-m", "marin_dagster.cli"]
    words += ["ui", "--quickstart"]
    for option in ("data", "store", "namespace"):
        words += [f"--{option}", value] if (value := getattr(args, option)) else []
    return shlex.join(words)
