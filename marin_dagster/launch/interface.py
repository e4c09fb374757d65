"""What every launcher offers, and the compute profiles that choose among them."""

from __future__ import annotations

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from marin_dagster.core import Step, Store, UserError
from marin_dagster.core.identity import Identity
from marin_dagster.core.process import Process
from marin_dagster.core.validation import require_count, require_number


@dataclass(frozen=True)
class JobSpec:
    """Everything that a job needs. It travels from launcher to job, and never through the store."""

    step: Step
    """Resolved: its inputs are artifacts, so the graph above it stays behind."""
    identity: Identity
    store: Store
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Appears in the job's claim, which is how its launcher tells it from another builder."""
    launcher: Process = field(default_factory=Process.current)

    @property
    def key(self) -> str:
        return self.identity.key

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

    def place(self) -> str:
        """Names where its jobs run. Profiles of one name share their cap only within one place."""
        return type(self).__name__


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Where a job runs. Steps name a profile in `compute`; nothing in it is part of any key."""

    accelerator: str | None = None
    """"cpu", "gpu" or "tpu". The job fails rather than fall back to another. None takes what JAX finds."""
    env: Mapping[str, str] = field(default_factory=dict)
    launcher: Launcher | None = None
    """None runs jobs on this machine."""
    max_jobs: int | None = None
    """How many jobs run at once, over all runs. None is 1 with a GPU or TPU, else one for each core and at least 4."""
    flops_per_second: float | None = None
    """What one device sustains, for estimates of device-hours. None is a rough figure for the accelerator."""

    def __post_init__(self) -> None:
        if self.accelerator not in (None, *_JAX_PLATFORMS):
            raise UserError(f"accelerator is 'cpu', 'gpu', 'tpu' or None, not {self.accelerator!r}.")
        if self.max_jobs is not None:
            require_count("Profile: max_jobs", self.max_jobs)
        if self.flops_per_second is not None:
            require_number(
                "Profile: flops_per_second", self.flops_per_second, "a number above 0", lambda rate: rate > 0
            )

    @property
    def slots(self) -> int:
        return int(self.max_jobs or (1 if self.accelerator in ("gpu", "tpu") else max(4, os.cpu_count() or 1)))

    @property
    def speed(self) -> float:
        return self.flops_per_second or _SPEEDS[self.accelerator or "cpu"]

    def environment(self) -> dict[str, str]:
        """The variables to set in a job."""
        platform = {"JAX_PLATFORMS": _JAX_PLATFORMS[self.accelerator]} if self.accelerator else {}
        return {**platform, **{name: str(value) for name, value in self.env.items()}}


_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
# A few CPU cores; about 35% of an H100's dense bfloat16 peak; the same share of a TPU v5p's.
_SPEEDS = {"cpu": 3e10, "gpu": 3.5e14, "tpu": 1.6e14}
_BUILT_IN = {"default": Profile(), "cpu": Profile(accelerator="cpu")}


def find_profile(profiles: Mapping[str, Profile], step: Step) -> Profile:
    known = {**_BUILT_IN, **profiles}
    if step.compute not in known:
        raise UserError(
            f"{step.name} asks for compute={step.compute!r}, but the profiles are {', '.join(sorted(known))}. "
            "Add it to the lab's ComputeResource."
        )
    return known[step.compute]
