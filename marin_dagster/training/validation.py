"""Checks of numeric settings, with errors that name the setting."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from marin_dagster.core import UserError


def require_number(setting: str, value: Any, wanted: str, holds: Callable[[float], bool]) -> None:
    """Raises unless `value` is a finite number for which `holds` is true. `wanted` says that in words."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and holds(value)):
        raise UserError(f"{setting} is {value!r}. Set it to {wanted}.")


def require_count(setting: str, value: Any) -> None:
    """Accepts 1e6 as well as 1000000."""
    require_number(setting, value, "a whole number of at least 1", lambda count: count >= 1 and count == int(count))
