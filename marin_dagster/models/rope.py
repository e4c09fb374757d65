"""RoPE's frequencies, and the published ways to stretch them over a longer context. Imports no JAX."""

import math
from dataclasses import dataclass

from marin_dagster.core import UserError
from marin_dagster.core.validation import require_number

KINDS = ("linear", "dynamic", "llama3", "yarn")


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Slows slow channels by `factor`. Pairs that turn more than `fast` times within `original_len` keep their speed,
    those that turn less than `slow` times are slowed in full, and those between are blended (llama3 and yarn)."""

    kind: str
    factor: float
    original_len: int | None = None  # All but linear need it.
    slow: float = 1.0
    fast: float | None = None  # 4 for llama3, 32 for yarn.
    magnitude: float | None = None  # yarn multiplies queries and keys by this; by default 1 + ln(factor)/10.
    truncate: bool = True  # yarn widens its blend to whole channels.

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise UserError(f"RopeScaling: kind is {self.kind!r}. Use one of {', '.join(KINDS)}.")
        needed = ["factor", "slow", *(["original_len"] if self.kind != "linear" else [])]
        for name in needed + [name for name in ("fast", "magnitude") if getattr(self, name) is not None]:
            require_number(f"RopeScaling: {name}", getattr(self, name), "a number above 0", lambda value: value > 0)
        if self.fast_turns <= self.slow:
            raise UserError(f"RopeScaling: fast is {self.fast_turns}. Set it above slow ({self.slow}).")

    @property
    def fast_turns(self) -> float:
        return self.fast or (32.0 if self.kind == "yarn" else 4.0)


def rope_frequencies(head_dim: int, base: float, scaling: RopeScaling | None, length: int) -> tuple[list[float], float]:
    """Radians per position for each pair of channels, and the factor on queries and keys."""
    original = (scaling and scaling.original_len) or length
    if scaling and scaling.kind == "dynamic":
        base *= (1 + scaling.factor * max(0, length / original - 1)) ** (head_dim / (head_dim - 2))
    plain = [base ** (-2 * j / head_dim) for j in range(head_dim // 2)]
    if scaling is None or scaling.kind == "dynamic":
        return plain, 1.0
    magnitude, slowed = 1.0, [1.0] * len(plain)
    if scaling.kind == "llama3":
        span = scaling.fast_turns - scaling.slow
        slowed = [(scaling.fast_turns - original * speed / math.tau) / span for speed in plain]
    elif scaling.kind == "yarn":
        first, last = (
            head_dim / 2 * math.log(original / (n * math.tau), base) for n in (scaling.fast_turns, scaling.slow)
        )
        first, last = (math.floor(first), math.ceil(last)) if scaling.truncate else (first, last)
        first, last = max(first, 0), min(last, head_dim - 1)
        slowed = [(j - first) / ((last - first) or 1e-3) for j in range(len(plain))]
        magnitude = scaling.magnitude or yarn_magnitude(scaling.factor)
    shares = (min(1.0, max(0.0, share)) for share in slowed)
    return [speed * (1 - share + share / scaling.factor) for speed, share in zip(plain, shares, strict=True)], magnitude


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + strength * math.log(max(factor, 1)) / 10
