"""`data tokenize`."""

import argparse
from typing import Any

from marin_dagster.cli.command import Reply, add_command, positive, store_of
from marin_dagster.cli.inspect import show_artifact
from marin_dagster.cli.oneoff import artifact_or_location, build_one
from marin_dagster.core import Input
from marin_dagster.data import Tokenize, Tokenizer


def register(commands: Any) -> None:
    parser = add_command(commands, "tokenize", tokenize)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("input", metavar="INPUT", help="a dataset's name")
    parser.add_argument("--tokenizer", required=True, metavar="ID_OR_PATH", help="or a tokenizer artifact's name")
    parser.add_argument("--eos-token", metavar="TOKEN", help="where the tokenizer's files name none")
    parser.add_argument("--workers", type=positive, default=1, metavar="N")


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
