"""What a step's `build` is given, and what it gives back."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from marin_dagster.core.artifact import Artifact
from marin_dagster.core.errors import LeaseLost, UserError
from marin_dagster.core.events import Event
from marin_dagster.core.journal import now
from marin_dagster.core.lease import Lease
from marin_dagster.core.manifest import digest_of, seal
from marin_dagster.core.names import check_name
from marin_dagster.core.paths import StorePath
from marin_dagster.core.receipt import environment


@dataclass(frozen=True, kw_only=True)
class Output:
    """The digest covers `content` and `result`, and so must everything that later steps read."""

    content: str | None = None
    """A hash of the logical content: rows, tokens or arrays. None means the bytes of every file outside extras/."""
    result: Mapping[str, Any] = field(default_factory=dict)
    """Facts, as JSON values. Later steps' config can refer to them."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """Measurements, as JSON values, that may differ between equal results."""
    preview: str | None = None
    """Markdown for the Dagster UI."""


def as_json(value: Any, path: str) -> Any:
    """Plain JSON from Python, NumPy or JAX values. JSON has no NaN or infinity, so those become None."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): as_json(item, f"{path}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, path) for item in value]
    if hasattr(value, "tolist"):
        return as_json(value.tolist(), path)
    raise UserError(f"{path} is a {type(value).__name__}. Use JSON values there, and write anything else to ctx.out.")


def commit(lease: Lease, output: Output, about: Mapping[str, Any], *, produces: str) -> Artifact:
    """Seals an attempt's folder and commits it. `about` has the step's kind, identity, seed and determinism."""
    lease.folder.mkdir()
    manifest = seal(lease.folder)
    result = as_json(output.result, "result")
    if not manifest and not result:
        raise UserError("The step wrote no files under ctx.out and returned no result, so there is nothing to commit.")
    claim, finished = lease.claim.record, now()
    return lease.commit(
        kind=about["kind"],
        produces=produces,
        deterministic=about["deterministic"],
        digest=digest_of(output.content, result, manifest),
        content=output.content,
        result=result,
        metrics=as_json(output.metrics, "metrics"),
        preview=output.preview,
        files={name: entry._asdict() for name, entry in manifest.items()},
        identity=about["identity"],
        receipt={
            "source": claim["source"],
            "inputs": about["identity"]["inputs"],
            "seed": about["seed"],
            "compute": about["compute"],
            "started": claim["time"],
            "finished": finished,
            "seconds": (datetime.fromisoformat(finished) - datetime.fromisoformat(claim["time"])).total_seconds(),
            **environment(),
        },
    )


@dataclass(frozen=True)
class Child:
    """An artifact being written inside a running job."""

    out: StorePath
    commit: Callable[[Output], Artifact]


class Context:
    """A running step's view of its attempt."""

    def __init__(self, lease: Lease, about: Mapping[str, Any], scratch: Path, report: Callable[[Event], None]) -> None:
        self._lease, self._about, self._report = lease, about, report
        self.name: str = lease.claim.record["name"]
        self.key = lease.key
        self.out = lease.folder
        """This attempt's own, empty folder. It may be on an object store."""
        self.scratch = scratch
        """A local folder that is removed when the attempt ends."""
        self.out.mkdir()

    def input(self, value: Any) -> Artifact:
        """The artifact behind a field that was declared with a step."""
        if not isinstance(value, Artifact):
            raise UserError(f"{self.name}: expected a step or an artifact as input, not {value!r}.")
        return value

    def progress(self, done: float, total: float | None = None, unit: str = "", **figures: Any) -> None:
        """Updates the step's progress bar. It is cheap enough to call in a loop."""
        if self._lease.lost.is_set():
            raise LeaseLost(f"{self.name} was taken over by another builder.")
        event = {"type": "progress", "time": time.time(), "done": done, "total": total, "unit": unit}
        self._report(as_json({**event, "figures": figures}, "progress"))

    def children(self) -> list[Artifact]:
        """The children that this and earlier attempts have committed, by label."""
        return self._lease.store.children(self.key, self.name)

    @contextlib.contextmanager
    def child(self, label: str, *, produces: str = "files") -> Iterator[Child]:
        """Starts an artifact of its own, which others can use as soon as its `commit` is called.

        If the label is already committed, that artifact stays and what is written now is dropped.
        """
        check_name(label, "label", slashes=False)
        store, name = self._lease.store, f"{self.name}/{label}"
        key = store.child_key(self.key, label)
        self._require_lease()
        store.register_child(self.key, label)
        # Holding the parent's lease is the right to write its children.
        lease = Lease.acquire(store, key, name, take_over=True, parent=self.key)
        if lease is None:
            existing = Artifact(store, key, next(store.log(key).newest_first()), name)
            yield Child(StorePath(self.scratch / "dropped" / label), lambda output: existing)
            return

        def commit_child(output: Output) -> Artifact:
            self._require_lease()
            kind = self._about["kind"] if produces == "files" else produces
            return commit(lease, output, {**self._about, "kind": kind}, produces=produces)

        lease.keep_alive()
        lease.folder.mkdir()
        try:
            yield Child(lease.folder, commit_child)
        finally:
            # After a commit the number is taken, and this records nothing.
            lease.fail("error", "The job stopped before this was committed.")

    def _require_lease(self) -> None:
        if not self._lease.is_held():
            raise LeaseLost(f"{self.name} was taken over by another builder.")
