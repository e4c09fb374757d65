"""Marin's fitted rules for batch size, learning rates and Adam's constants.

They were fitted at widths 512 to 1,280 on billions of tokens. Far from there they are only a starting point.
"""

import math
from dataclasses import dataclass

BETA1 = 0.9062
MAX_LEARNING_RATE = 0.05
MIN_BATCH_SIZE = 32
TARGET_STEPS = 16_384


@dataclass(frozen=True, kw_only=True)
class RunSize:
    """What an optimiser may know of the run that it is built for."""

    width: int
    steps: int
    tokens_per_step: float  # The mean, if the batch size changes.
    first_step: int = 0  # How many steps the optimiser's state had taken before this run, in a fork.

    @property
    def tokens(self) -> int:
        return round(self.steps * self.tokens_per_step)


def batch_size(tokens: float, seq_len: int) -> int:
    """The smallest power of two, from 32 sequences, that ends the run within 16,384 steps."""
    size = MIN_BATCH_SIZE
    while size * seq_len * TARGET_STEPS < tokens:
        size *= 2
    return size


def adam_learning_rate(run: RunSize) -> float:
    return min(_uncapped_adam_rate(run), MAX_LEARNING_RATE)


def hyperball_learning_rate(run: RunSize) -> float:
    return min(13 / 3 * _uncapped_adam_rate(run), MAX_LEARNING_RATE)


def beta2(run: RunSize) -> float:
    """Keeps the second moment's half-life constant in tokens."""
    return min(max(0.999 ** (run.tokens_per_step / 131_072), 0.95), 0.9999)


def epsilon(run: RunSize) -> float:
    return 9.676e-18 * math.sqrt(run.steps)


def _uncapped_adam_rate(run: RunSize) -> float:
    return 0.06602 * run.tokens**-0.395 * run.width**-0.150 * math.sqrt(run.tokens_per_step)
