"""For commands that declare a step of their own: they build it into the store like any other."""

import re
from pathlib import Path

from marin_dagster.core import Artifact, Step, Store, UserError
from marin_dagster.launch import run


def build_one(step: Step, store: Store) -> Artifact:
    from marin_dagster.cli.console import ConsoleWatcher

    with ConsoleWatcher(failures=False) as watcher:
        outcomes = run([step], store, watcher=watcher)
    for failed in (outcome for outcome in outcomes if outcome.artifact is None):
        raise UserError(failed.reason + (f"\n{failed.traceback}" if failed.traceback else ""))
    assert outcomes[-1].artifact
    return outcomes[-1].artifact


def artifact_or_location(text: str, store: Store) -> Artifact | str:
    """The artifact of that name if there is one; otherwise a path or hub id. `./name` is always the path."""
    if store.exists() and (artifact := store.lookup(text)):
        if Path(text).exists():
            raise UserError(
                f"{text!r} is both an artifact and a local path. Write {store.namespace}:{text} or ./{text}."
            )
        return artifact
    if "://" in text or Path(text).exists() or text.startswith((".", "/", "~")):
        return text
    # A hub id is owner/name. Anything else is a mistyped name, which must not be looked for on the network.
    owner, slash, _ = text.partition("/")
    is_ours = store.exists() and any(name.partition("/")[0] == owner for name in store.names.all())
    if slash and not is_ours:
        return text
    try:
        return store.find(text)
    except UserError as error:
        raise UserError(f"{error} No path has that name either, and a hub id is written owner/name.") from None


def name_part(text: str) -> str:
    return "-".join(re.findall(r"[A-Za-z0-9_]+", text))[-80:].lstrip("-") or "input"
