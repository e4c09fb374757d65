"""Hints for a command that was given in the wrong folder."""

import os
import shlex
from pathlib import Path

DEFINITIONS = "definitions.py"


def lab_hint() -> str:
    """A sentence that leads to the lab above this folder, or to the only one just below it. Else nothing."""
    here = Path.cwd()
    if is_lab_folder(here):
        return ""
    found = [folder for folder in here.parents if is_lab_folder(folder)][:1]
    found = found or [folder for folder in here.glob("*/") if is_lab_folder(folder)]
    return f" There is a lab nearby: `cd {shlex.quote(os.path.relpath(found[0]))}`." if len(found) == 1 else ""


def store_hint() -> str:
    if is_lab_folder(Path.cwd()):
        return " This lab has built nothing yet."
    return lab_hint()


def is_lab_folder(folder: Path) -> bool:
    try:
        return b"marin_dagster" in (folder / DEFINITIONS).read_bytes()
    except OSError:
        return False
