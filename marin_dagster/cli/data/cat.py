"""`data cat`."""

import argparse
import itertools
import json
from collections.abc import Iterator
from typing import Any

from marin_dagster.cli.command import Reply, add_command, positive
from marin_dagster.cli.opening import store_of
from marin_dagster.core import Artifact, UserError
from marin_dagster.core.notices import Reading
from marin_dagster.data.buckets.references import listed


def register(commands: Any) -> None:
    parser = add_command(commands, "cat", cat)
    parser.add_argument("name", metavar="NAME", help="an artifact's name, or NAME/LABEL for a bucket")
    parser.add_argument("--limit", type=positive, metavar="N", help="records to show; default: all")


def cat(args: argparse.Namespace, reply: Reply) -> None:
    """Print a dataset, conversations or their tokens as JSON Lines."""
    with Reading(store_of(args)) as reading:
        _print_records(reading.find(args.name), args.limit, reply)


def _print_records(artifact: Artifact, limit: int | None, reply: Reply) -> None:
    if artifact.produces == "buckets":
        names = listed((f"{artifact.name}/{label}" for label in artifact.result["buckets"]), most=5)
        raise UserError(f"{artifact.name} is a set of buckets. Name one of them: {names}.")
    if artifact.produces not in ("documents", "tokens", "conversations", "preferences", "examples", "pairs"):
        raise UserError(
            f"{artifact.name} holds {artifact.produces}, not documents, conversations or tokens. "
            "Try `marin-dagster show`."
        )
    if problems := artifact.damage():
        raise UserError(f"{artifact.name} is damaged: {problems[0]}. Build it again.")
    records: Iterator[dict[str, Any]]
    if artifact.produces == "tokens":
        from marin_dagster.data.cache import TokenCache

        records = TokenCache(artifact).documents()
    elif artifact.produces in ("conversations", "preferences"):
        from marin_dagster.posttraining.conversations.writing import read_conversations

        records = read_conversations(artifact)
    elif artifact.produces in ("examples", "pairs"):
        from marin_dagster.posttraining.conversations.examples import Examples

        records = Examples(artifact).conversations()
    else:
        from marin_dagster.data.documents import read_documents

        records = read_documents(artifact)
    for record in itertools.islice(records, limit):
        reply.line(json.dumps(record, default=lambda array: array.tolist()))
