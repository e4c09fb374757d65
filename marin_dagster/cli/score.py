"""Commands on a model: score."""

import argparse
import math
from pathlib import PurePath
from typing import Any

from marin_dagster.cli.command import Reply, add_command
from marin_dagster.cli.oneoff import build_one, model_named, name_part, reach_lab_models
from marin_dagster.cli.opening import store_of
from marin_dagster.cli.text import table
from marin_dagster.evals import Score
from marin_dagster.evals.scores import read_scores


def register(commands: Any) -> None:
    parser = add_command(commands, "score", score)
    parser.add_argument("model", metavar="MODEL", help="an artifact's name, a Hugging Face folder or a hub id")
    parser.add_argument("file", metavar="FILE", help="JSON Lines, each record with `text` or `tokens`")


def score(args: argparse.Namespace, reply: Reply) -> None:
    """Give the log-probability of each record in a file under a model."""
    reach_lab_models()
    store = store_of(args)
    model = model_named(args.model, store)
    model_name = PurePath(model).name if isinstance(model, str) else model.name
    name = f"score/{name_part(model_name)}/{name_part(PurePath(args.file).name)}"
    scores = read_scores(build_one(Score(name, model=model, source=args.file), store))
    rows = [
        [number, len(one["logprobs"]), f"{one['nll']:.4f}", one["bytes"] or "", _bits_per_byte(one)]
        for number, one in enumerate(scores, 1)
    ]
    reply(scores, table([["RECORD", "TOKENS", "NLL", "BYTES", "BITS/BYTE"], *rows]))


def _bits_per_byte(record: dict[str, Any]) -> str:
    return f"{record['nll'] / math.log(2) / record['bytes']:.4f}" if record["bytes"] else ""
