"""Commands that read a store: ls and show."""

import argparse
import fnmatch
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from marin_dagster.cli.command import Reply, add_command
from marin_dagster.cli.nearby import store_hint
from marin_dagster.cli.opening import store_of
from marin_dagster.cli.text import counted, figure, size, table
from marin_dagster.core import Artifact
from marin_dagster.core.gates import stored_verdicts

_MOST_ROWS = 40


def register(commands: Any) -> None:
    add_command(commands, "ls", ls).add_argument(
        "pattern", nargs="?", default="*", metavar="PATTERN", help="such as 'd512*'; default: all"
    )
    add_command(commands, "show", show).add_argument(
        "name", metavar="NAME", help="an artifact's name, as `ls` lists it"
    )


def ls(args: argparse.Namespace, reply: Reply) -> None:
    """List the artifacts that have a name."""
    store = store_of(args)
    if not store.exists():
        reply([], f"There is no store at {store.root}.{'' if args.store else store_hint()}")
        return
    pins, named = store.names.pins(), store.artifacts()
    artifacts = [one for one in named if fnmatch.fnmatch(one.name, args.pattern)]
    wider = f"*{args.pattern.strip('*')}*"
    hint = f" Try {wider!r}." * any(fnmatch.fnmatch(one.name, wider) for one in named)
    rows = [[one.name, one.kind, one.digest[:12], size(one.size), _when(one.entry.record["time"])] for one in artifacts]
    for row, one in zip(rows, artifacts, strict=True):
        row.append(
            ", ".join(mark for mark, holds in (("pinned", one.name in pins), ("adopted", one.is_adopted)) if holds)
        )
    total = sum({one.key: one.size for one in artifacts if not one.is_adopted}.values())
    reply(
        [{**_brief(artifact), "pinned": artifact.name in pins} for artifact in artifacts],
        table([["NAME", "KIND", "DIGEST", "SIZE", "BUILT (UTC)", ""], *rows])
        + f"\n{counted(len(rows), 'artifact')}, {size(total)} in the store."
        if rows
        else f"No artifact matches {args.pattern!r} in {store.root} (namespace {store.namespace}).{hint}",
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
        "gates": [asdict(verdict) for verdict in stored_verdicts(artifact)],
        "children": [child.name for child in artifact.children()],
        "history": [{"time": move["time"], "key": move["key"]} for move in moves],
    }
    tables = {name: value for name, value in metrics.items() if _is_table(value)}
    figures = {name: value for name, value in metrics.items() if name not in tables and not name.endswith("_samples")}
    sections = {"": {**_brief(artifact), "size": size(artifact.size)}, "metrics": figures, **tables}
    pages = [] if artifact.is_adopted else sorted(name for name in artifact.files if name.endswith(".html"))
    sections["pages"] = {name: (artifact.path / name).url for name in pages[:_MOST_ROWS]}
    if not briefly:
        sections |= {
            "gates": {
                one.gate: f"{'passed' if one.passed else 'FAILED'}: {one.message}" for one in stored_verdicts(artifact)
            },
            "config": artifact.config,
            "inputs": {one["name"]: one["digest"] for one in receipt["inputs"]},
            "receipt": _receipt_lines(receipt),
            "attempts": {
                f"{one['attempt']}  {_when(one['started'])}": _attempt_line(one) for one in receipt["attempts"]
            },
            "children": {child.name: child.digest for child in artifact.children()},
            "keys under this name": {_when(move["time"]): move["key"] for move in moves if len(moves) > 1},
        }
    blocks = [
        f"{title}\n{table(_shortened(rows) if title in tables else rows.items(), '  ')}"
        if title
        else table(rows.items())
        for title, rows in sections.items()
        if rows
    ]
    reply(document, "\n\n".join(blocks))


def _is_table(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(row, dict) for row in value.values())


def _shortened(rows: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Samples and the rest of a long table are for --json."""
    shown = [
        (name, " ".join(figure({key: cell for key, cell in row.items() if key not in ("samples", "digest")}).split()))
        for name, row in list(rows.items())[:_MOST_ROWS]
    ]
    return shown + [("…", f"{len(rows) - _MOST_ROWS:,} more")] * (len(rows) > _MOST_ROWS)


def _receipt_lines(receipt: Mapping[str, Any]) -> dict[str, Any]:
    def commit(source: Mapping[str, Any]) -> str:
        return source["commit"] + " with uncommitted changes" * source["dirty"] if source["commit"] else "not in git"

    snapshot = receipt["source"].get("snapshot", {})
    main = ("marin-dagster", "jax", "marin-haliax", "optax", "datatrove", "tokenizers", "lm_eval")
    return {
        "lab source": commit(receipt["source"]),
        "library source": commit(receipt["source"]["library"]),
        "snapshot": figure({part: digest[:12] for part in ("library", "lab") if (digest := snapshot.get(part))}),
        **({"counters": figure(receipt["counters"])} if receipt.get("counters") else {}),
        "devices": ", ".join(f"{one['count']} x {one['platform']} ({one['kind']})" for one in receipt["devices"]),
        "seed": receipt["seed"],
        "seconds": receipt["seconds"],
        "python": f"{receipt['python']} on {receipt['system']}",
        "libraries": figure({name: receipt["libraries"][name] for name in main if name in receipt["libraries"]}),
    }


def _attempt_line(attempt: Mapping[str, Any]) -> str:
    if attempt.get("cause") == "cancelled":
        return "cancelled"
    return attempt["outcome"] + (f": {attempt['error'].splitlines()[0]}" if attempt.get("error") else "")
