"""Optimiser configs. The arithmetic is in `transforms`, which is imported only when a job builds one."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from marin_dagster.core import has_references
from marin_dagster.core.validation import require_number
from marin_dagster.training import heuristics
from marin_dagster.training.heuristics import RunSize

if TYPE_CHECKING:
    import optax

# In float32 Adam's second moment underflows to zero for gradients near 1e-18, and epsilon is then the only thing
# that bounds the step. The heuristic never goes below 9.7e-18.
MIN_EPSILON = 1e-18


@dataclass(frozen=True, kw_only=True)
class Optimizer(ABC):
    """The base of all optimisers: a linear warm-up, then a linear decay.

    Subclass it as a frozen dataclass. Its fields become part of the training key.
    """

    warmup: float = 0.01  # Share of the steps.
    final_fraction: float = 0.0  # Of the peak learning rate, where the decay ends.

    def __post_init__(self) -> None:
        if not has_references(self):
            self.check()

    def check(self) -> None:
        """Raises `UserError` for a bad setting. Runs once no field refers to an upstream result."""
        self._require("warmup", "a share of the steps, from 0 to below 1", lambda share: 0 <= share < 1)
        self._require("final_fraction", "a share of the peak rate, from 0 to 1", lambda share: 0 <= share <= 1)

    @abstractmethod
    def peak_learning_rate(self, run: RunSize) -> float:
        """The rate whose schedule is recorded in the metrics."""

    @abstractmethod
    def transform(self, run: RunSize, groups: Mapping[str, str]) -> optax.GradientTransformation:
        """A transform of a flat dict of arrays. `groups` maps each name to "matrix", "head" or "vector"."""

    def schedule(self, run: RunSize, peak: float) -> optax.Schedule:
        """The learning rate as a function of the number of steps already taken."""
        from marin_dagster.training.transforms import warmup_then_decay

        # Rounding first keeps 0.07 * 100 = 7.000000000000001 from becoming 8 steps.
        warmup_steps = min(math.ceil(round(self.warmup * run.steps, 6)), run.steps - 1)
        return warmup_then_decay(peak, run.steps, warmup_steps, self.final_fraction)

    def _require(self, field: str, wanted: str, holds: Callable[[float], bool]) -> None:
        require_number(f"{type(self).__name__}'s {field}", getattr(self, field), wanted, holds)


@dataclass(frozen=True, kw_only=True)
class _Hyperball(Optimizer):
    """Matrices move on the sphere of their initial norm; everything else gets plain Adam. None is the heuristic."""

    learning_rate: float | None = None  # Length of a step, relative to the matrix's norm.
    adam_learning_rate: float | None = None
    beta1: float = heuristics.BETA1
    beta2: float | None = None
    epsilon: float | None = None

    def check(self) -> None:
        super().check()
        self._require("beta1", "a number from 0 to below 1", lambda beta: 0 <= beta < 1)
        optional: list[tuple[str, str, Callable[[float], bool]]] = [
            ("learning_rate", "a number that is not negative", lambda rate: rate >= 0),
            ("adam_learning_rate", "a number that is not negative", lambda rate: rate >= 0),
            ("beta2", "a number from 0 to below 1", lambda beta: 0 <= beta < 1),
            ("epsilon", f"at least {MIN_EPSILON}, which float32 needs", lambda epsilon: epsilon >= MIN_EPSILON),
        ]
        for field, wanted, holds in optional:
            if getattr(self, field) is not None:
                self._require(field, f"{wanted}, or None for the heuristic", holds)

    def peak_learning_rate(self, run: RunSize) -> float:
        return _given_or(self.learning_rate, heuristics.hyperball_learning_rate(run))

    def transform(self, run: RunSize, groups: Mapping[str, str]) -> optax.GradientTransformation:
        import optax

        from marin_dagster.training.transforms import by_group, hyperball

        step = hyperball(self.schedule(run, self.peak_learning_rate(run)))
        adam_peak = _given_or(self.adam_learning_rate, heuristics.adam_learning_rate(run))
        adam_step = optax.scale_by_learning_rate(self.schedule(run, adam_peak))
        transforms = {
            "matrix": optax.named_chain(("direction", self._matrix_direction(run)), ("step", step)),
            "head": optax.named_chain(("direction", self._adam_direction(run)), ("step", step)),
            "vector": optax.named_chain(("direction", self._adam_direction(run)), ("step", adam_step)),
        }
        return by_group(transforms, groups)

    @abstractmethod
    def _matrix_direction(self, run: RunSize) -> optax.GradientTransformation: ...

    def _adam_direction(self, run: RunSize) -> optax.GradientTransformation:
        import optax

        beta2 = _given_or(self.beta2, heuristics.beta2(run))
        return optax.scale_by_adam(float(self.beta1), beta2, _given_or(self.epsilon, heuristics.epsilon(run)))


@dataclass(frozen=True, kw_only=True)
class MuonH(_Hyperball):
    """Muon's direction for the matrices and Adam's for the output head, both with the hyperball step."""

    momentum: float = 0.95

    def check(self) -> None:
        super().check()
        self._require("momentum", "a number from 0 to below 1", lambda momentum: 0 <= momentum < 1)

    def _matrix_direction(self, run: RunSize) -> optax.GradientTransformation:
        from marin_dagster.training.transforms import muon_direction

        return muon_direction(self.momentum)


@dataclass(frozen=True, kw_only=True)
class AdamH(_Hyperball):
    """Adam's direction with the hyperball step, for the matrices and the output head."""

    def _matrix_direction(self, run: RunSize) -> optax.GradientTransformation:
        return self._adam_direction(run)


def _given_or(given: float | None, heuristic: float) -> float:
    return heuristic if given is None else float(given)
