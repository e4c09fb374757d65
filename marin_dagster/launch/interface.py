"""What every launcher offers, and the compute profiles that choose among them."""

from __future__ import annotations

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from marin_dagster.core import Gang, Step, Store, UserError
from marin_dagster.core.identity import Identity
from marin_dagster.core.process import Process
from marin_dagster.core.validation import require_count, require_number
from marin_dagster.training.hardware import find_device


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
    grace_seconds: float | None = None

    @property
    def key(self) -> str:
        return self.identity.key

    def claim(self) -> dict[str, Any]:
        return {"token": self.token, "launcher": self.launcher._asdict(), "grace_seconds": self.grace_seconds}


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
    device: str | None = None
    """The kind of accelerator, such as "h100" or "v5p". It implies `accelerator`, and `fit` plans for it."""
    devices: int | None = None
    """How many a job uses in all; for TPUs, chips. On CPU they are simulated, to try a mesh. None takes all found."""
    processes: int = 1
    """How many processes share those devices, for steps that run as a gang."""
    grace_seconds: float | None = None
    """How long a cancelled job has to save before it is killed. None is 120 with a GPU or TPU, else 15."""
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
        if self.device is not None:
            platform = find_device(self.device).platform
            if self.accelerator not in (None, platform):
                raise UserError(f"Profile: {self.device} is a {platform}, but accelerator is {self.accelerator!r}.")
            object.__setattr__(self, "accelerator", platform)
        require_count("Profile: processes", self.processes)
        for name in ("max_jobs", "devices"):
            if getattr(self, name) is not None:
                require_count(f"Profile: {name}", getattr(self, name))
        for name in ("flops_per_second", "grace_seconds"):
            if getattr(self, name) is not None:
                require_number(f"Profile: {name}", getattr(self, name), "a number above 0", lambda value: value > 0)
        if self.devices and self.devices % self.processes:
            raise UserError(f"Profile: {self.devices} devices do not divide among {self.processes} processes.")

    @property
    def grace(self) -> float:
        return self.grace_seconds or (120.0 if self.accelerator in ("gpu", "tpu") else 15.0)

    @property
    def slots(self) -> int:
        return int(self.max_jobs or (1 if self.accelerator in ("gpu", "tpu") else max(4, os.cpu_count() or 1)))

    @property
    def speed(self) -> float:
        typical = _TYPICAL_MFU * find_device(self.device).flops if self.device else _SPEEDS[self.accelerator or "cpu"]
        return self.flops_per_second or typical

    def environment(self) -> dict[str, str]:
        """The variables to set in a job."""
        platform = {"JAX_PLATFORMS": _JAX_PLATFORMS[self.accelerator]} if self.accelerator else {}
        gang = Gang(size=int(self.processes), devices=int(self.devices) if self.devices else None).environment()
        if self.devices and self.accelerator in (None, "cpu"):
            platform["JAX_NUM_CPU_DEVICES"] = str(int(self.devices // self.processes))
        return {**platform, **gang, **{name: str(value) for name, value in self.env.items()}}


_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
# A few CPU cores; about 35% of an H100's dense bfloat16 peak; the same share of a TPU v5p's.
_SPEEDS = {"cpu": 3e10, "gpu": 3.5e14, "tpu": 1.6e14}
_TYPICAL_MFU = 0.35
_BUILT_IN = {"default": Profile(), "cpu": Profile(accelerator="cpu")}


def find_profile(profiles: Mapping[str, Profile], step: Step) -> Profile:
    known = {**_BUILT_IN, **profiles}
    if step.compute not in known:
        raise UserError(
            f"{step.name} asks for compute={step.compute!r}, but the profiles are {', '.join(sorted(known))}. "
            "Add it to the lab's ComputeResource."
        )
    return known[step.compute]
