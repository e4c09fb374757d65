"""The per-user folder for state that can be deleted without losing any artifact."""

import os
from pathlib import Path


def home() -> Path:
    """`$MARIN_HOME`, else `~/.marin-dagster`: file hashes, compiled programs and Dagster's run history."""
    return Path(os.environ.get("MARIN_HOME") or "~/.marin-dagster").expanduser().absolute()
