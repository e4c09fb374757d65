"""The plan: for each step, whether the store has it, and if not, why. Planning writes nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Literal

from marin_dagster.core.artifact import Artifact
from marin_dagster.core.errors import UserError
from marin_dagster.core.explain import changed_default, differences
from marin_dagster.core.fields import Link, links_of, replace_links
from marin_dagster.core.graph import with_ancestors
from marin_dagster.core.identity import Identifier, Identity
from marin_dagster.core.references import ChildReference, ResultReference
from marin_dagster.core.sources import Source, Stored
from marin_dagster.core.steps import Step
from marin_dagster.core.store import Store

Action = Literal["reuse", "build", "depends"]
_OBJECT_STORE_READERS = 32


@dataclass(frozen=True)
class Decision:
    step: Step
    action: Action
    reason: str
    key: str | None = None
    """Unknown while the action is `depends`."""
    artifact: Artifact | None = None
    """What is reused. With `build`, a former generation whose files are lost but whose digest will come back."""
    resolved: Step | None = None
    """The step as its job gets it: inputs are artifacts, references are values and sources are observed."""
    retired: bool = False

    @property
    def name(self) -> str:
        return self.step.name


class _Waiting(Exception):
    """A key needs something that has not been built."""


def plan(steps: Iterable[Step], store: Store | None = None) -> list[Decision]:
    """What it takes to have `steps` in the store: a decision for each of them and their ancestors, parents first."""
    return Planner(store or Store()).plan(steps)


class Planner:
    """Decides steps against one store. Each source is observed once, so a run sees one state of outside data.

    `settled` gives artifacts, by step name, to take as they are without looking at their ancestors.
    """

    def __init__(self, store: Store, settled: Mapping[str, Artifact] | None = None) -> None:
        self.store = store
        self.decisions: dict[str, Decision] = {}
        self.needed: set[str] = set()
        """The steps whose files, and not only whose records, are needed."""
        self._settled = settled or {}
        self._identifier = Identifier()
        self._observed: dict[Source, Source] = {}
        self._forced: dict[str, str] = {}
        """Why, for each lost artifact whose rebuild may give another digest."""

    def plan(self, steps: Iterable[Step]) -> list[Decision]:
        targets = list(steps)
        order = with_ancestors(targets, above=self._settled)
        self.store.exists()
        self._forced = {}
        while True:
            self._decide_all(order)
            self.needed = {step.name for step in targets}
            if not self._find_losses(order):
                return [self.decisions[step.name] for step in order]

    def _decide_all(self, order: list[Step]) -> None:
        if self.store.root.is_local:
            for step in order:
                self.decisions[step.name] = self._decide(step)
            return
        # Each decision is a few requests, so all the steps of one depth are decided together.
        depths: dict[str, int] = {}
        levels: dict[int, list[Step]] = {}
        for step in order:
            depths[step.name] = 1 + max((depths.get(parent.name, 0) for parent in step.parents), default=0)
            levels.setdefault(depths[step.name], []).append(step)
        with ThreadPoolExecutor(_OBJECT_STORE_READERS) as pool:
            for depth in sorted(levels):
                self.decisions.update({one.name: one for one in pool.map(self._decide, levels[depth])})

    def _find_losses(self, order: list[Step]) -> bool:
        """Turns hits whose files are needed but lost into builds. True if keys below them must be decided again."""
        unsettled = False
        for step in reversed(order):
            decision = self.decisions[step.name]
            if step.name in self.needed and (loss := self._loss(decision)):
                decision = self.decisions[step.name] = replace(decision, action="build", reason=loss)
                if not step.deterministic:
                    self._forced[step.name] = loss
                    unsettled = True
            if decision.action != "reuse":
                self.needed.update(link.name for link in links_of(step) if isinstance(link, Step))
        return unsettled

    def _loss(self, decision: Decision) -> str | None:
        if decision.action != "reuse" or decision.artifact is None or decision.name in self._settled:
            return None
        if decision.retired:
            return "its files are needed, and its last generation was retired"
        problems = decision.artifact.damage()
        more = f", and {len(problems) - 1} more files are damaged" if len(problems) > 1 else ""
        return f"its artifact is damaged: {problems[0]}{more}" if problems else None

    def decide_again(self, step: Step) -> Decision:
        """The decision for one step, now that its parents have been built."""
        decision = self._decide(step)
        if step.name in self.needed and (loss := self._loss(decision)):
            decision = replace(decision, action="build", reason=loss)
        self.decisions[step.name] = decision
        return decision

    def settle(self, decision: Decision, artifact: Artifact) -> None:
        """Records what a build gave, for the steps below it."""
        self.decisions[decision.name] = replace(decision, action="reuse", artifact=artifact, retired=False)

    def _decide(self, step: Step) -> Decision:
        if artifact := self._settled.get(step.name):
            return Decision(step, "reuse", "settled earlier in this run", artifact.key, artifact)
        try:
            resolved = replace_links(step, self._resolve)
        except _Waiting as waiting:
            return Decision(step, "depends", f"its key waits for {waiting}")
        except UserError as error:
            raise UserError(str(error) if str(error).startswith(step.name) else f"{step.name}: {error}") from error
        identity = self._identifier.identify(resolved)
        key = identity.key
        if step.name in self._forced:
            return Decision(step, "build", self._forced[step.name], key, resolved=resolved)
        artifact, retired = self._record_of(key, step.name)
        if artifact is None:
            return Decision(step, "build", self._why_missing(step.name, key, identity), key, resolved=resolved)
        if drift := changed_default(artifact.entry.record["identity"], vars(identity)):
            raise UserError(
                f"{step.name}: {drift}, but the version did not. Raise the version, or restore the default."
            )
        built_as = artifact.entry.record["name"]
        reason = "the store has its key" + (f", built as {built_as}" if built_as != step.name else "")
        reason = "its record is enough: nothing needs its files" if retired else reason
        return Decision(step, "reuse", reason, key, artifact, resolved, retired)

    def _record_of(self, key: str, name: str) -> tuple[Artifact | None, bool]:
        """The key's newest commit, and whether that was retired. Records outlive payloads."""
        retired = False
        for entry in self.store.log(key).newest_first():
            if entry.record["event"] == "committed":
                return Artifact(self.store, key, entry, name), retired
            if entry.record["event"] == "retired":
                if entry.record["afresh"]:
                    break
                retired = True
        return None, False

    def _resolve(self, link: Link) -> Any:
        if isinstance(link, Step):
            return self._artifact_of(link)
        if isinstance(link, ResultReference):
            return link.read(self._artifact_of(link.step))
        if isinstance(link, ChildReference):
            return self._child(link)
        if isinstance(link, Stored):
            return link.find(self.store)
        if isinstance(link, Source):
            if link not in self._observed:
                self._observed[link] = link.observe()
            return self._observed[link]
        return link

    def _artifact_of(self, step: Step) -> Artifact:
        artifact = self.decisions[step.name].artifact
        if artifact is None:
            raise _Waiting(step.name)
        return artifact

    def _child(self, reference: ChildReference) -> Artifact:
        parent = self.decisions[reference.step.name]
        if parent.key:
            if child := self.store.get(self.store.child_key(parent.key, reference.label), reference.name):
                return child
            if parent.artifact:
                labels = [child.name.rpartition("/")[2] for child in parent.artifact.children()]
                raise UserError(
                    f"{parent.name} finished without committing {reference.label!r}. "
                    f"It has {', '.join(labels) or 'no children'}."
                )
        raise _Waiting(reference.name)

    def _why_missing(self, name: str, key: str, identity: Identity) -> str:
        reasons = []
        former = self.store.names.current(name)
        if former and former != key:
            commits = (one for one in self.store.log(former).newest_first() if one.record["event"] == "committed")
            if commit := next(commits, None):
                reasons.append(differences(commit.record["identity"], vars(identity)))
        log = self.store.log(key)
        if last := log.last():
            if last.record["event"] == "retired":
                reasons.append(f"it was retired: {last.record['reason']}")
            elif last.record["event"] == "failed":
                reasons.append(f"its last attempt failed: {last.record['error'].splitlines()[0][:200]}")
            elif last.record["event"] == "claimed":
                dead = log.why_dead(last)
                reasons.append(f"its last builder stopped: {dead}" if dead else "a job is building it now")
        return "; ".join(reasons) or "it has not been built"
