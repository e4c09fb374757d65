"""One attempt at one key: claim it, run the step, and commit or record the failure."""

from __future__ import annotations

import dataclasses
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from marin_dagster.core.artifact import Artifact
from marin_dagster.core.canonical import canonical
from marin_dagster.core.context import Context, Output, as_json, commit
from marin_dagster.core.errors import UserError
from marin_dagster.core.events import Event, EventWriter, redact
from marin_dagster.core.fields import config_fields, is_record, links_of, replace_links
from marin_dagster.core.hashing import canonical_json
from marin_dagster.core.identity import Identifier
from marin_dagster.core.lease import Lease
from marin_dagster.core.sources import Source
from marin_dagster.core.steps import Step
from marin_dagster.core.store import Store


def attempt(
    step: Step,
    key: str,
    store: Store,
    *,
    claim: Mapping[str, Any],
    read_output: Callable[[bool], str] | None = None,
    on_progress: Callable[[Event], None] | None = None,
    on_lost: Callable[[], None] | None = None,
) -> Artifact | None:
    """Builds a resolved step in this process. Returns None if the key is committed or has a live builder.

    `claim` is added to the claim's record. Whatever the step raises is recorded and raised again.
    """
    inputs = [link.key for link in links_of(step) if isinstance(link, Artifact)]
    lease = Lease.acquire(store, key, step.name, inputs=inputs, compute=step.compute, **claim)
    if lease is None:
        return None
    lease.keep_alive(on_lost)
    events = EventWriter(lease.log.events_folder(lease.claim.number), read_output)

    def report(event: Event) -> None:
        events.progress(event)
        if on_progress:
            on_progress(event)

    try:
        try:
            store.names.start(step.name, key)
            output, about = _run(step, lease, report)
        finally:
            # Readers stop at the attempt's end, so its last events go first.
            events.close()
        artifact = commit(lease, output, about, produces=step.produces)
    except BaseException as error:
        lease.fail(*_describe(error), traceback=redact("".join(traceback.format_exception(error))))
        raise
    store.names.move(step.name, key)
    return artifact


def _run(step: Step, lease: Lease, report: Callable[[Event], None]) -> tuple[Output, dict[str, Any]]:
    step = replace_links(step, lambda link: link.open() if isinstance(link, Source) else link)
    identity = Identifier().identify(step)
    if identity.key != lease.key:
        raise UserError(
            "The step's code is not what was planned: a file was edited since, or the code reads a global that "
            "differs from one process to the next. Run again, or reload the definitions."
        )
    links = list(links_of(step))
    for artifact in (link for link in links if isinstance(link, Artifact)):
        if problems := artifact.damage():
            raise UserError(f"Its input {artifact.name} is damaged: {problems[0]}. Run that step again to rebuild it.")
    about = {
        "kind": step.kind,
        "deterministic": step.deterministic,
        "identity": vars(identity),
        "seed": as_json(getattr(step, "seed", None), "seed"),
        "compute": step.compute,
    }
    with tempfile.TemporaryDirectory(prefix="marin-dagster-", ignore_cleanup_errors=True) as scratch:
        output = _in_canonical_order(step).build(Context(lease, about, Path(scratch), report))
    for source in (link for link in links if isinstance(link, Source)):
        source.check_unchanged()
    sys.stdout.flush()
    if isinstance(output, Output):
        return output, about
    if output is None or isinstance(output, Mapping):
        return Output(result=output or {}), about
    raise UserError(f"A step returns a dict of results, an Output or None, not a {type(output).__name__}.")


def _in_canonical_order(record: Any) -> Any:
    """The order of a dict is not in the key, so a build must not see the order in which it was written."""

    def rank(key: Any) -> Any:
        if isinstance(key, int | float):
            return (0, key)
        return (
            1,
            key if isinstance(key, str) else canonical_json(canonical(key, lambda one: getattr(one, "digest", ""))),
        )

    def ordered(value: Any) -> Any:
        if type(value) is dict:
            return {key: ordered(value[key]) for key in sorted(value, key=rank)}
        if type(value) in (list, tuple):
            return type(value)(ordered(item) for item in value)
        return _in_canonical_order(value) if is_record(value) and not isinstance(value, Artifact | Source) else value

    fields = {field.name: ordered(getattr(record, field.name)) for field in config_fields(record)}
    return dataclasses.replace(record, **fields)


def _describe(error: BaseException) -> tuple[str, str]:
    if isinstance(error, UserError):
        return "invalid", redact(str(error))
    if isinstance(error, KeyboardInterrupt):
        return "cancelled", "It was cancelled."
    if isinstance(error, SystemExit):
        return "error", f"The step exited with status {error.code or 0} before it had finished."
    return "error", redact(f"{type(error).__name__}: {error}")
