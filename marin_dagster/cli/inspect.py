"""Commands that read a store: ls, show and verify."""

import argparse
import fnmatch
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from marin_dagster.cli.command import Reply, add_command, store_of
from marin_dagster.cli.text import figure, size, table
from marin_dagster.core import Artifact
from marin_dagster.core.verify import verify as verify_store


def register(commands: Any) -> None:
    add_command(commands, "ls", ls).add_argument("pattern", nargs="?", default="*", help="such as 'd512*'")
    add_command(commands, "show", show).add_argument("name", metavar="NAME")
    add_command(commands, "verify", verify).add_argument("names", nargs="*", metavar="NAME", help="default: everything")


def ls(args: argparse.Namespace, reply: Reply) -> None:
    """List the artifacts that have a name."""
    store = store_of(args)
    artifacts = [
        one for one in (store.artifacts() if store.exists() else []) if fnmatch.fnmatch(one.name, args.pattern)
    ]
    rows = [[one.name, one.kind, one.digest[:12], size(one.size), _when(one.entry.record["time"])] for one in artifacts]
    reply(
        [_brief(artifact) for artifact in artifacts],
        table([["NAME", "KIND", "DIGEST", "SIZE", "BUILT (UTC)"], *rows])
        if rows
        else f"No artifacts in {store.root} (namespace {store.namespace}).",
    )


def _when(time: str) -> str:
    return time[:19].replace("T", " ")


def _brief(artifact: Artifact) -> dict[str, Any]:
    return {
        "name": artifact.name,
        "kind": artifact.kind,
        "key": artifact.key,
        "digest": artifact.digest,
        "path": artifact.path.url,
        "generation": artifact.generation,
        "size": artifact.size,
        "built": artifact.entry.record["time"],
    }


def show(args: argparse.Namespace, reply: Reply) -> None:
    """Show one artifact in full: metrics, config, receipt and history."""
    show_artifact(store_of(args).find(args.name), reply)


def show_artifact(artifact: Artifact, reply: Reply, *, briefly: bool = False) -> None:
    receipt, metrics = artifact.receipt, {**artifact.metrics, **artifact.result}
    moves = [entry.record for entry in artifact.store.names.history(artifact.name) if entry.record["event"] == "moved"]
    document = {
        **_brief(artifact),
        "metrics": metrics,
        "result": artifact.result,
        "config": artifact.config,
        "receipt": receipt,
        "files": {name: entry._asdict() for name, entry in artifact.files.items()},
        "children": [child.name for child in artifact.children()],
        "history": [{"time": move["time"], "key": move["key"]} for move in moves],
    }
    sections = {"": {**_brief(artifact), "size": size(artifact.size)}, "metrics": metrics}
    if not briefly:
        sections |= {
            "config": artifact.config,
            "inputs": {one["name"]: one["digest"] for one in receipt["inputs"]},
            "receipt": _receipt_lines(receipt),
            "attempts": {_when(one["started"]): _attempt_line(one) for one in receipt["attempts"]},
            "children": {child.name: child.digest for child in artifact.children()},
            "keys under this name": {_when(move["time"]): move["key"] for move in moves if len(moves) > 1},
        }
    blocks = [
        f"{title}\n{table(rows.items(), '  ')}" if title else table(rows.items())
        for title, rows in sections.items()
        if rows
    ]
    reply(document, "\n\n".join(blocks))


def _receipt_lines(receipt: Mapping[str, Any]) -> dict[str, Any]:
    def commit(source: Mapping[str, Any]) -> str:
        return source["commit"] + " with uncommitted changes" * source["dirty"] if source["commit"] else "not in git"

    main = ("marin-dagster", "jax", "marin-haliax", "optax", "datatrove", "tokenizers", "lm_eval")
    return {
        "lab source": commit(receipt["source"]),
        "library source": commit(receipt["source"]["library"]),
        "devices": ", ".join(f"{one['count']} x {one['platform']} ({one['kind']})" for one in receipt["devices"]),
        "seed": receipt["seed"],
        "seconds": receipt["seconds"],
        "python": f"{receipt['python']} on {receipt['system']}",
        "libraries": figure({name: receipt["libraries"][name] for name in main if name in receipt["libraries"]}),
    }


def _attempt_line(attempt: Mapping[str, Any]) -> str:
    return attempt["outcome"] + (f": {attempt['error'].splitlines()[0]}" if attempt.get("error") else "")


def verify(args: argparse.Namespace, reply: Reply) -> int:
    """Read every file in the store and compare it with its manifest."""
    checked, problems = verify_store(store_of(args), args.names)
    lines = [f"{problem.name or problem.key}: {problem.problem} (in {problem.path})" for problem in problems]
    lines.append(f"Checked {checked} artifacts: {len(problems) or 'no'} problem{'s' * (len(problems) != 1)}.")
    if problems:
        lines.append("Restore the files from a copy, or rebuild a step with `marin-dagster run NAME`.")
    reply({"checked": checked, "problems": [asdict(problem) for problem in problems]}, "\n".join(lines))
    return 1 if problems else 0
