"""What every command shares: its common options, and the one place that writes to standard output."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Handler = Callable[[argparse.Namespace, "Reply"], int | None]
"""Returns the exit status, if that is not 0."""


def add_common_options(parser: argparse.ArgumentParser) -> None:
    """They are accepted before and after a command's name, so none has a default that could override the other."""
    options = parser.add_argument_group("common options")
    unset = argparse.SUPPRESS
    options.add_argument(
        "--store",
        metavar="URL",
        default=unset,
        help="a folder or bucket; default: the lab's, else $MARIN_PREFIX, else ./store",
    )
    options.add_argument(
        "--namespace",
        metavar="NAME",
        default=unset,
        help="whose names to use; default: the lab's, else $MARIN_NAMESPACE, else 'default'",
    )
    options.add_argument("--json", action="store_true", default=unset, help="print one JSON document")
    options.add_argument("--traceback", action="store_true", default=unset, help="show the traceback of an error")


def add_command(commands: Any, name: str, handler: Handler) -> argparse.ArgumentParser:
    """The handler's docstring is the command's help."""
    doc = handler.__doc__ or ""
    parser = commands.add_parser(name, help=doc.partition("\n")[0], description=doc)
    parser.set_defaults(handler=handler)
    add_common_options(parser)
    return parser


def add_group(commands: Any, name: str, description: str) -> Any:
    """A command that has commands of its own. Returns what to add those to."""
    parser = commands.add_parser(name, description=description)
    add_common_options(parser)
    return parser.add_subparsers(title="commands", metavar="COMMAND", required=True)


def add_lab_option(parser: Any, what: str = "the lab's definitions, or its folder; default: ./definitions.py") -> None:
    parser.add_argument("-f", "--file", type=Path, help=what)


def add_workers_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=positive, default=1, metavar="N", help="processes to use; default: 1")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def days(text: str) -> float:
    if not re.fullmatch(r"\d{1,5}(\.\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of days")
    return float(text)


def size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)b?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500kB, 100MB or 2GB")
    return int(float(found[1]) * 1000 ** ["", "k", "m", "g", "t"].index(found[2]))


def positive_size(text: str) -> int:
    if not (count := size(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is less than one byte")
    return count


class Reply:
    """Keeps standard output for the command's answer. Whatever else prints, here or in a child, goes to stderr."""

    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json
        sys.stdout.flush()
        self._stdout = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
        os.dup2(2, 1)

    def __call__(self, document: Any, text: str) -> None:
        self.line(json.dumps(document, indent=1) if self.as_json else text)
        self.flush()

    def line(self, text: str) -> None:
        self._stdout.write(text + "\n")

    def flush(self) -> None:
        self._stdout.flush()
