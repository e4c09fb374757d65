"""What every launcher offers, and the compute profiles that choose among them."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from marin_dagster.core import Step, Store, UserError
from marin_dagster.core.process import Process


@dataclass(frozen=True)
class JobSpec:
    """Everything that a job needs. It travels from launcher to job, and never through the store."""

    step: Step
    """Resolved: its inputs are artifacts, so the graph above it stays behind."""
    key: str
    store: Store
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Appears in the job's claim, which is how its launcher tells it from another builder."""
    launcher: Process = field(default_factory=Process.current)

    def claim(self) -> dict[str, Any]:
        return {"token": self.token, "launcher": self.launcher._asdict()}


class Job(ABC):
    """A started job. It outlives this object and this process, and it succeeded only if it committed."""

    @abstractmethod
    def ended(self) -> str | None:
        """None while it runs. Afterwards, how it ended and the last that it printed."""

    @abstractmethod
    def stop(self) -> None:
        """Ends it and everything that it started, and waits for that."""


class Launcher(ABC):
    @abstractmethod
    def launch(self, spec: JobSpec, profile: Profile) -> Job: ...

    @abstractmethod
    def attach(self, claim: Mapping[str, Any]) -> Job | None:
        """The job behind a claim's record, if this launcher can reach it."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Where a job runs. Steps name a profile in `compute`; nothing in it is part of any key."""

    accelerator: str | None = None
    """"cpu", "gpu" or "tpu". The job fails rather than fall back to another. None takes what JAX finds."""
    env: Mapping[str, str] = field(default_factory=dict)
    launcher: Launcher | None = None
    """None runs jobs on this machine."""

    def __post_init__(self) -> None:
        if self.accelerator not in (None, *_JAX_PLATFORMS):
            raise UserError(f"accelerator is 'cpu', 'gpu', 'tpu' or None, not {self.accelerator!r}.")

    def environment(self) -> dict[str, str]:
        """The variables to set in a job."""
        platform = {"JAX_PLATFORMS": _JAX_PLATFORMS[self.accelerator]} if self.accelerator else {}
        return {**platform, **{name: str(value) for name, value in self.env.items()}}


_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
_BUILT_IN = {"default": Profile(), "cpu": Profile(accelerator="cpu")}


def find_profile(profiles: Mapping[str, Profile], step: Step) -> Profile:
    known = {**_BUILT_IN, **profiles}
    if step.compute not in known:
        raise UserError(
            f"{step.name} asks for compute={step.compute!r}, but the profiles are {', '.join(sorted(known))}. "
            "Add it to the lab's ComputeResource."
        )
    return known[step.compute]
