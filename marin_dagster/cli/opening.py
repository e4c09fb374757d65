"""Finds a command's lab and store, so that all commands in one folder mean the same store."""

from __future__ import annotations

import argparse
import inspect
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import marin_dagster
from marin_dagster.cli.nearby import DEFINITIONS, is_lab_folder, lab_hint
from marin_dagster.cli.parser import did_you_mean
from marin_dagster.core import Store, UserError

if TYPE_CHECKING:
    from marin_dagster.orchestration.lab import Lab

_STORE_WITH_ARGUMENTS = re.compile(rb"^[^#\n]*\bStoreResource\(\s*[^\s)]", re.MULTILINE)


def store_of(args: argparse.Namespace, file: Path | None = None) -> Store:
    """For a command that needs no steps. A lab takes seconds to load, so it is loaded only if it has a say."""
    if not file and not _lab_has_a_say(args):
        return Store(args.store, args.namespace)
    try:
        return open_lab(args, file)[1]
    except UserError as error:
        remedy = "The lab names its store, so it has to load. To do without it, give --store and --namespace."
        raise UserError(str(error) if file else f"{error}\n{remedy}") from error.__cause__


def _lab_has_a_say(args: argparse.Namespace) -> bool:
    here = Path()
    if (args.store and args.namespace) or not is_lab_folder(here):
        return False
    sources = (*here.glob("*.py"), *here.glob("resources/**/*.py"))
    return any(path.is_file() and _STORE_WITH_ARGUMENTS.search(path.read_bytes()) for path in sources)


def open_lab(args: argparse.Namespace, file: Path | None) -> tuple[Lab, Store]:
    if not file and (hint := lab_hint()) and not Path(DEFINITIONS).exists():
        raise UserError(f"There is no {DEFINITIONS} in {Path.cwd()}.{hint}")
    from marin_dagster.orchestration.loading import load_lab
    from marin_dagster.orchestration.resources import NAMESPACE_FLAG, STORE_FLAG

    if args.store:
        os.environ[STORE_FLAG] = Store(args.store).root.url
    if args.namespace:
        os.environ[NAMESPACE_FLAG] = args.namespace
    file = (file or Path()).expanduser().resolve()
    file = file / DEFINITIONS if file.is_dir() else file
    try:
        lab = load_lab(file)
    except UserError as error:
        raise UserError(f"{error}{_keyword_hint(error.__cause__)}") from error.__cause__
    store, own = lab.store.open(), file.parent / "store"
    if not args.store and store.root == Store("store").root and own != Path.cwd() / "store" and own.is_dir():
        print(
            f"Relative paths start from this folder, so the store is {store.root} and not {own}. "
            "To use the lab's, run this in its folder.",
            file=sys.stderr,
        )
    return lab, store


def _keyword_hint(error: BaseException | None) -> str:
    """Python names the keyword that a declaration does not take, and none that it does."""
    found = re.match(r"(\w+)\.__init__\(\) got an unexpected keyword argument '(\w+)'$", str(error))
    if not found or found[1] not in marin_dagster.__all__:
        return ""
    known = sorted(inspect.signature(getattr(marin_dagster, found[1])).parameters)
    return "." + (did_you_mean(found[2], known) or f" It takes {', '.join(known)}.")


def open_quickstart(args: argparse.Namespace) -> tuple[Lab, Store]:
    from marin_dagster.quickstart import DATA

    os.environ[DATA] = args.data or ""
    return open_lab(args, Path(__file__).parents[1] / "orchestration" / "quickstart.py")
