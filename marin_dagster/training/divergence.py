"""Ending a run whose numbers are no longer finite, before any of them is saved."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from marin_dagster.core import UserError
from marin_dagster.training.metrics import Row

WATCHED = ("loss", "gradient_norm")


class Diverged(UserError):
    """The same config would do the same again, so a retry cannot help."""


def first_bad_row(rows: Sequence[Row]) -> int | None:
    return next((i for i, row in enumerate(rows) if not all(math.isfinite(row[name]) for name in WATCHED)), None)


def non_finite_arrays(arrays: Mapping[str, object]) -> list[str]:
    """A step can have a finite loss and gradient and still overflow in its update."""
    return [name for name, array in arrays.items() if not np.isfinite(np.asarray(array)).all()]


def diagnose(name: str, finding: str, rows: Sequence[Row], batch_size: int, checkpoint: str | None) -> Diverged:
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
                f"That step read sequences {(step - 1) * batch_size:,} to {step * batch_size - 1:,} of the mixture.",
                f"The last good checkpoint is {checkpoint}." if checkpoint else "No checkpoint was saved.",
                "Lower the learning rates or lengthen the warm-up. If the loss jumped without warning, check the data.",
            ]
        )
    )
