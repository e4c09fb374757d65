"""`masks`."""

import argparse
import itertools
from typing import Any

from marin_dagster.cli.command import Reply, add_command, positive
from marin_dagster.cli.opening import store_of
from marin_dagster.cli.text import printable
from marin_dagster.core import UserError
from marin_dagster.core.notices import Reading


def register(commands: Any) -> None:
    parser = add_command(commands, "masks", masks)
    parser.add_argument("name", metavar="NAME", help="tokenized conversations or preferences")
    parser.add_argument("--limit", type=positive, default=5, metavar="N", help="examples or pairs to show; default: 5")
    parser.add_argument("--id", help="show only those with this id")


def masks(args: argparse.Namespace, reply: Reply) -> None:
    """Decode examples as the trainer reads them, with the trained spans marked."""
    from marin_dagster.posttraining.conversations.checking import marked, summary, with_spans
    from marin_dagster.posttraining.conversations.examples import Examples

    with Reading(store_of(args)) as reading:
        artifact = reading.find(args.name)
        if problems := artifact.damage():
            raise UserError(f"{artifact.name} is damaged: {problems[0]}. Build it again.")
        examples = Examples(artifact)
        found = itertools.islice(examples.conversations(args.id), args.limit * (2 if examples.is_pairs else 1))
        shown = [with_spans(one, examples.tokenizer) for one in found]
    if not shown:
        raise UserError(
            f"{artifact.name} has nothing with the id {args.id!r}. If that was dropped, "
            f'the SQL view "{artifact.name}.dropped" says why.'
        )
    text = "\n\n".join([*summary(artifact.result), *map(marked, shown)])
    reply({"name": artifact.name, **artifact.result, "examples": shown}, printable(text))
