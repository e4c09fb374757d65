"""The canonical form of plain values: JSON in which unlike values never coincide."""

import datetime
import decimal
import enum
import fractions
import hashlib
import math
import re
from collections import OrderedDict
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from marin_dagster.core.hashing import canonical_json, hash_json

_BY_TEXT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction, complex, range)


class NoCanonicalForm(Exception):
    """A value cannot be part of a key. The message describes it."""


def canonical(value: Any, other: Callable[[Any], Any], *, whole_floats: bool = False, ordered: bool = False) -> Any:
    """The form of `value`, with `other(part)` for each part that is not a plain value or a container.

    `whole_floats` makes 1e6 and 1000000 the same. `ordered` makes the order of a dict count.
    """

    def form(value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, enum.Enum):
            return {"$enum": other(type(value)), "name": value.name, "value": form(value.value)}
        if isinstance(value, float):
            if not math.isfinite(value):
                return {"$float": str(value)}
            return int(value) if whole_floats and value.is_integer() else float(value)
        if isinstance(value, list | tuple):
            items = [form(item) for item in value]
            return {"$tuple": other(type(value)), "items": items} if hasattr(value, "_fields") else items
        if isinstance(value, dict | MappingProxyType):
            pairs = [[form(key), form(item)] for key, item in value.items()]
            return {"$dict": pairs if ordered or isinstance(value, OrderedDict) else sorted(pairs, key=canonical_json)}
        if isinstance(value, set | frozenset):
            return {"$set": sorted((form(item) for item in value), key=canonical_json)}
        if isinstance(value, bytes | bytearray):
            return {"$bytes": hashlib.sha256(value).hexdigest()}
        if isinstance(value, re.Pattern):
            return {"$pattern": form(value.pattern), "flags": int(value.flags)}
        if isinstance(value, _BY_TEXT):
            return {f"${type(value).__name__}": str(value)}
        if hasattr(type(value), "__array__") and hasattr(value, "tolist") and hasattr(value, "shape"):
            if value.shape == ():
                return form(value.tolist())
            return {"$array": hash_json(form(value.tolist())), "dtype": str(value.dtype)}
        return other(value)

    return form(value)
