"""Evaluates each checkpoint of a run once. All state is in the store, so a lost cursor or history changes nothing."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from marin_dagster.core import Artifact, Files, Source, Step, Store, Stored, StorePath, UserError
from marin_dagster.core.hashing import hash_json
from marin_dagster.core.holds import Holds, run_of
from marin_dagster.core.identity import Identifier
from marin_dagster.core.listing import is_hidden
from marin_dagster.core.names import check_name
from marin_dagster.core.notices import Reading
from marin_dagster.core.planner import Planner
from marin_dagster.core.validation import require_counts
from marin_dagster.evals.curve import ScoreCurve
from marin_dagster.training.folders import Incomplete, inspect_folder

_ANY = Stored("any checkpoint")
_FOLDER_RUN = "folder"
_STAGING = re.compile(r"^(tmp|temp)[-_.]|[-_.](tmp|temp|partial|incomplete)([-_.]|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Sighting:
    """A whole checkpoint that is there now."""

    label: str
    digest: str
    model: Artifact | Files
    step: int | None
    tokens: int | None
    run: str
    """Checkpoints of one run form one curve."""

    @property
    def partition(self) -> str:
        return f"{self.label}-{self.digest[:8]}"


@dataclass(frozen=True, eq=False)
class CheckpointEvals:
    """Has a sensor evaluate each checkpoint of a training step, or each that is put in a folder or prefix.

    `suite(name, model=checkpoint)` declares the step for one checkpoint; see `Evaluate.suite`. A failed one is tried
    `retries` more times. A folder must have lain unchanged for `settle_seconds`, and `tokens_per_step` places it on
    the curve if it gives only a step number.
    """

    name: str
    _: KW_ONLY
    checkpoints: Step | str | os.PathLike[str]
    suite: Callable[..., Step]
    retries: int = 2
    interval_seconds: int = 30
    settle_seconds: int = 60
    tokens_per_step: int | None = None

    def __post_init__(self) -> None:
        check_name(self.name)
        require_counts(self, "retries", "settle_seconds", least=0)
        require_counts(self, "interval_seconds")
        require_counts(self, "tokens_per_step", optional=True)
        if isinstance(self.checkpoints, str | os.PathLike):
            object.__setattr__(self, "checkpoints", StorePath(self.checkpoints))
        elif not isinstance(self.checkpoints, Step) or self.checkpoints.produces != "checkpoint":
            raise UserError(f"{self.name}: checkpoints must be a training step or a folder, not {self.checkpoints!r}.")
        if not callable(self.suite) or not isinstance(self.template, Step):
            raise UserError(
                f"{self.name}: suite must make a step from a name and a model, as Evaluate.suite(...) does."
            )

    @cached_property
    def template(self) -> Step:
        """The suite with a stand-in for the checkpoint."""
        return self.suite(f"{self.name}/any", model=_ANY)

    @cached_property
    def _declared(self) -> str:
        return Identifier().declared_version(self.template)

    def version(self, planner: Planner) -> str:
        """Of the suite, with the content of its inputs: scores under another version are not this suite's."""
        parents = {one.name: one.artifact for one in planner.plan(self.template.parents, needed=[])}
        digests = [getattr(parents[parent.name], "digest", None) for parent in self.template.parents]
        sources = [planner.observe(link).identity() for link in self.template.links if isinstance(link, Source)]
        named = [link for link in self.template.links if isinstance(link, Stored) and link != _ANY]
        return hash_json([self._declared, digests, sources, [link.find(planner.store).digest for link in named]])[:16]

    def step_for(self, sighting: Sighting) -> Step:
        return self.suite(f"{self.name}/{sighting.partition}", model=sighting.model)

    def sightings(self, store: Store, version: str, note: Callable[[str], None] = lambda _: None) -> list[Sighting]:
        """Oldest first within each run. `note` hears of each folder that is passed over, and why."""
        if not isinstance(self.checkpoints, Step):
            return sorted(self._dropped(StorePath(self.checkpoints), note), key=lambda one: (one.step or 0, one.label))
        holds = Holds(store, self.name)
        for key in {*self._named_keys(store), *holds.held()}:
            holds.place(key, version)
        return [sighting for key in holds.held() for sighting in self._saved(store, key)]

    def _named_keys(self, store: Store) -> list[str]:
        assert isinstance(self.checkpoints, Step)
        keys = (store.names.latest(self.checkpoints.name), store.names.current(self.checkpoints.name))
        return [key for key in keys if key]

    def _saved(self, store: Store, key: str) -> list[Sighting]:
        assert isinstance(self.checkpoints, Step)
        run, name = run_of(store, key), self.checkpoints.name
        found = []
        for artifact in (*store.children(key, name), store.get(key, name)):
            if artifact and artifact.produces == "checkpoint":
                result = artifact.result
                step, tokens = result.get("step"), result.get("total_tokens", result.get("tokens"))
                label = f"step-{step:06d}" if isinstance(step, int) else artifact.name.rpartition("/")[2]
                found.append(Sighting(label, artifact.digest, artifact, step, tokens, run))
        return sorted(found, key=lambda one: one.step or 0)

    def _dropped(self, prefix: StorePath, note: Callable[[str], None]) -> Iterator[Sighting]:
        for name in prefix.list():
            folder = prefix / name
            if is_hidden(name) or _STAGING.search(name) or not (files := folder.files()):
                continue
            try:
                if time.time() - max((folder / file).modified() for file in files) < self.settle_seconds:
                    raise Incomplete("it has changed lately")
                progress, source = inspect_folder(folder), Files(folder).observe()
            except (Incomplete, OSError, UserError) as lack:
                note(f"{name} is passed over for now: {lack}")
                continue
            tokens = progress.tokens
            if tokens is None and progress.step is not None and self.tokens_per_step:
                tokens = progress.step * int(self.tokens_per_step)
            label = "-".join(re.findall(r"[A-Za-z0-9_]+", name))[:60] or "checkpoint"
            yield Sighting(label, source.identity(), source, progress.step, tokens, _FOLDER_RUN)

    def _current_run(self, store: Store) -> str | None:
        if not isinstance(self.checkpoints, Step):
            return _FOLDER_RUN
        return next((run_of(store, key) for key in self._named_keys(store)), None)

    def record(self, store: Store, version: str, sighting: Sighting, scores: Artifact) -> None:
        """Notes that a checkpoint has its scores. From here on retention may remove it."""
        numbers = {key: value for key, value in scores.result.items() if type(value) in (int, float)}
        point = {"checkpoint": sighting.digest, "eval": scores.digest, "step": sighting.step, "tokens": sighting.tokens}
        Holds(store, self.name).record_seen(sighting.run, sighting.digest, version, point={**point, "scores": numbers})

    def release_finished(self, store: Store, version: str) -> None:
        """Stops watching the runs that the name has left behind, once they have ended and have all their scores."""
        if isinstance(self.checkpoints, Step):
            # A key that a run has posted may be waiting for a slot.
            holds, named = Holds(store, self.name), {*self._named_keys(store), *Reading.posted(store)}
            for key in holds.held():
                log = store.log(key)
                # A key with no record yet is about to start.
                if key not in named and log.last() and not log.live_claim():
                    scored = {one["point"]["checkpoint"] for one in holds.seen(run_of(store, key), version)}
                    if all(sighting.digest in scored for sighting in self._saved(store, key)):
                        holds.release(key)

    def curve(self, store: Store, version: str) -> ScoreCurve | None:
        """Of the newest run. It keeps the points of checkpoints that have since been removed."""
        run = self._current_run(store)
        points: list[dict[str, Any]] = (
            [one["point"] for one in Holds(store, self.name).seen(run, version)] if run else []
        )
        points.sort(key=lambda point: (point["tokens"] or 0, point["step"] or 0, point["checkpoint"]))
        return ScoreCurve(f"{self.name}/curve", points=points) if points else None

    def eval_id(self, sighting: Sighting) -> str:
        """One for each checkpoint digest and suite."""
        return hash_json([self.name, self._declared, sighting.digest])[:32]
