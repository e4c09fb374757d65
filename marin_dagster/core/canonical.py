"""The canonical form of plain values: JSON in which unlike values never coincide."""

import datetime
import decimal
import enum
import fractions
import hashlib
import math
import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from marin_dagster.core.errors import UserError
from marin_dagster.core.hashing import canonical_json, hash_json

_BY_TEXT = (
    datetime.date,
    datetime.time,
    datetime.timedelta,
    datetime.timezone,
    decimal.Decimal,
    fractions.Fraction,
    complex,
    range,
)


class NoCanonicalForm(Exception):
    """A value cannot be part of a key. The message describes it."""


def canonical(
    value: Any,
    other: Callable[[Any], Any],
    *,
    whole_floats: bool = False,
    ordered: bool = False,
    opaque: type | tuple[()] = (),
) -> Any:
    """The form of `value`, with `other(part)` for each part that is not a plain value or a container.

    `whole_floats` makes 1e6 and 1000000 the same. `ordered` makes the order of a dict count. Instances of
    `opaque` go straight to `other`.
    """

    def form(value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, opaque):
            return other(value)
        if isinstance(value, enum.Enum):
            return {"$enum": other(type(value)), "name": value.name, "value": form(value.value)}
        if isinstance(value, float):
            if not math.isfinite(value):
                return {"$float": str(value)}
            return int(value) if whole_floats and value.is_integer() else float(value)
        if isinstance(value, list | tuple):
            items = [form(item) for item in value]
            return items if type(value) in (list, tuple) else {"$list": other(type(value)), "items": items}
        if isinstance(value, dict | MappingProxyType):
            pairs = [[form(key), form(item)] for key, item in value.items()]
            if type(value) is dict:
                return {"$dict": pairs if ordered else sorted(pairs, key=canonical_json)}
            # Any other mapping reaches a build as it is, so its order and its behaviour count.
            return {
                "$dict": pairs,
                "class": other(type(value)),
                "factory": form(getattr(value, "default_factory", None)),
            }
        if isinstance(value, set | frozenset):
            return {"$set": sorted((form(item) for item in value), key=canonical_json)}
        if isinstance(value, bytes | bytearray):
            return {"$bytes": hashlib.sha256(value).hexdigest()}
        if isinstance(value, re.Pattern):
            return {"$pattern": form(value.pattern), "flags": int(value.flags)}
        if isinstance(value, _BY_TEXT):
            return {f"${type(value).__name__}": str(value)}
        if all(hasattr(type(value), name) for name in ("__array__", "tolist", "tobytes")) and _is_plain_array(value):
            if value.shape == ():
                return form(value.tolist())
            content = form(value.tolist()) if value.dtype.hasobject else form(value.tobytes())
            return {"$array": hash_json(content), "dtype": str(value.dtype), "shape": list(value.shape)}
        return other(value)

    return form(value)


def _is_plain_array(value: Any) -> bool:
    """A JAX random key is an array whose dtype is not NumPy's."""
    return hasattr(getattr(value, "dtype", None), "hasobject")


def as_json(value: Any, path: str) -> Any:
    """Plain JSON from Python, NumPy or JAX values. JSON has no NaN or infinity, so those become None."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): as_json(item, f"{path}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, path) for item in value]
    if hasattr(value, "tolist"):
        return as_json(value.tolist(), path)
    raise UserError(f"{path} is a {type(value).__name__}. Use JSON values there, and write anything else to ctx.out.")
