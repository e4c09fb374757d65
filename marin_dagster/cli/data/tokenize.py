"""`data tokenize`."""

import argparse
from typing import Any

from marin_dagster.cli.command import Reply, add_command, add_workers_option
from marin_dagster.cli.inspect import show_artifact
from marin_dagster.cli.oneoff import artifact_or_location, build_one
from marin_dagster.cli.opening import store_of
from marin_dagster.core import Input
from marin_dagster.data import Tokenize, Tokenizer


def register(commands: Any) -> None:
    parser = add_command(commands, "tokenize", tokenize)
    parser.add_argument("name", metavar="NAME", help="what to call the result")
    parser.add_argument("input", metavar="INPUT", help="a dataset's name")
    parser.add_argument(
        "--tokenizer", required=True, metavar="ID_OR_PATH", help="a hub id, a path or an artifact's name"
    )
    parser.add_argument("--eos-token", metavar="TOKEN", help="where the tokenizer's files name none")
    add_workers_option(parser)


def tokenize(args: argparse.Namespace, reply: Reply) -> None:
    """Build a token cache from a dataset."""
    store = store_of(args)
    documents = store.find(args.input)
    found = artifact_or_location(args.tokenizer, store)
    tokenizer: Input = (
        Tokenizer.pretrained(found, f"{args.name}-tokenizer", eos_token=args.eos_token)
        if isinstance(found, str)
        else found
    )
    step = Tokenize(args.name, documents=documents, tokenizer=tokenizer, workers=args.workers)
    show_artifact(build_one(step, store), reply, briefly=True)
