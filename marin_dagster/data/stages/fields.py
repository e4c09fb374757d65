"""Finds a field in a document's extra."""

from collections.abc import Mapping
from typing import Any

from marin_dagster.core import UserError


def field_of(extra: Mapping[str, Any], name: str) -> Any:
    """`a.b` is the field of that very name, else `b` inside `a`. None if there is neither."""
    if name in extra:
        return extra[name]
    outer, dot, inner = name.partition(".")
    return field_of(extra[outer], inner) if dot and isinstance(extra.get(outer), dict) else None


def deciding_field(extra: Mapping[str, Any], name: str) -> Any:
    """A field on which a step's output turns.

    Accounts show a dataset's name where a document has no source. Names are in no key, so they cannot stand in here.
    """
    if name == "source" and extra.get(name) is None:
        raise UserError(
            "Some documents have no 'source' field. Reports show their dataset's name for it, but a name cannot "
            "decide what a step writes. Give their Ingest a label, as in Ingest('web', source=..., label='web')."
        )
    return field_of(extra, name)
