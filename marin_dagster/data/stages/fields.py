"""Finds a field in a document's extra."""

from collections.abc import Mapping
from typing import Any


def field_of(extra: Mapping[str, Any], name: str) -> Any:
    """`a.b` is the field of that very name, else `b` inside `a`. None if there is neither."""
    if name in extra:
        return extra[name]
    outer, dot, inner = name.partition(".")
    return field_of(extra[outer], inner) if dot and isinstance(extra.get(outer), dict) else None
