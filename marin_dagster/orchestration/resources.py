"""The Dagster resources: where artifacts are kept, and where jobs run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import dagster as dg

from marin_dagster.core import Store, UserError
from marin_dagster.core.validation import require_count
from marin_dagster.launch import Budget, Profile
from marin_dagster.launch.runner import default_jobs

# Set by the command line from --store and --namespace, for the processes that Dagster starts.
STORE_FLAG = "MARIN_STORE_FLAG"
NAMESPACE_FLAG = "MARIN_NAMESPACE_FLAG"


class StoreResource(dg.ConfigurableResource):
    """The store. Left unset, `url` is $MARIN_PREFIX or ./store, and `namespace` is $MARIN_NAMESPACE or "default"."""

    url: str | None = None
    namespace: str | None = None
    lease_seconds: float = 90.0

    def open(self) -> Store:
        url, namespace = (one.get_value() if isinstance(one, dg.EnvVar) else one for one in (self.url, self.namespace))
        return Store(
            os.environ.get(STORE_FLAG) or url,
            os.environ.get(NAMESPACE_FLAG) or namespace,
            lease_seconds=self.lease_seconds,
        )


@dataclass(frozen=True)
class ComputeResource:
    """The lab's compute profiles by name, beside the built-in "default" and "cpu"."""

    profiles: Mapping[str, Profile] = field(default_factory=dict)
    jobs: int = field(default_factory=default_jobs)
    """How many steps of one run go side by side."""
    budget: Budget = field(default_factory=Budget)
    """A run that would start more is refused, until it is told otherwise."""
    automation_budget: Budget = field(default_factory=lambda: Budget(device_hours=1))
    """The same for a run that a sensor or schedule starts, which cannot be told otherwise."""

    def __post_init__(self) -> None:
        for name, profile in self.profiles.items():
            if not isinstance(profile, Profile):
                raise UserError(f"The compute profile {name!r} must be a Profile, not {profile!r}.")
        for name in ("budget", "automation_budget"):
            if not isinstance(getattr(self, name), Budget):
                raise UserError(f"ComputeResource: {name} must be a Budget, such as Budget(device_hours=100).")
        require_count("ComputeResource: jobs", self.jobs)
