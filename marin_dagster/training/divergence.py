"""Ending a run whose numbers are no longer finite, before any of them is saved."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from marin_dagster.core import UserError
from marin_dagster.training.metrics import Row


class Diverged(UserError):
    """The same config would do the same again, so a retry cannot help."""


def is_bad(row: Row) -> str | None:
    """What is wrong with a step, if anything."""
    if not all(math.isfinite(row[name]) for name in ("loss", "gradient_norm")):
        return f"the loss is {row['loss']:.4g} and the gradient norm {row['gradient_norm']:.4g}"
    return None


def non_finite_arrays(arrays: Mapping[str, jax.Array]) -> list[str]:
    """A step can have a finite loss and gradient and still overflow in its update."""
    return [name for name, finite in jax.device_get(_are_finite(dict(arrays))).items() if not finite]


@jax.jit
def _are_finite(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {name: jnp.isfinite(array).all() for name, array in arrays.items()}


def diagnose(name: str, finding: str, rows: Sequence[Row], checkpoint: str | None) -> Diverged:
    """`rows` ends with the step at fault."""
    step = rows[-1]["step"]
    recent = [
        f"  step {row['step']}: loss {row['loss']:.4g}, gradient norm {row['gradient_norm']:.4g}, "
        f"learning rate {row['learning_rate']:.4g}"
        for row in rows[-5:]
    ]
    return Diverged(
        "\n".join(
            [
                f"{name} diverged at step {step}: {finding}.",
                *recent,
                f"The last good checkpoint is {checkpoint}. To go on from it, declare a fork and run that by name."
                if checkpoint
                else "No checkpoint was saved.",
                "Lower the learning rates or lengthen the warm-up. If the loss jumped without warning, "
                f"`marin-dagster batch {name} {step}` shows what that step read.",
            ]
        )
    )
