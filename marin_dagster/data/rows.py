"""One document as it is stored, and one that a stage leaves out."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

from marin_dagster.data.records import canonical_json

_SOURCE_CHARACTERS = 200


class Row(NamedTuple):
    id: str
    source_id: str
    text: str
    extra: str
    """The input's other fields as canonical JSON, so their types may differ by row."""
    source: str
    """What accounts count the row under: `source` in `extra`, else the name of the dataset that it came from.

    Names are outside every digest, and so is this. It must never decide what a step writes.
    """


CONTENT = Row._fields[:4]
"""The columns that a dataset's digest covers."""


class Removed(NamedTuple):
    row: Row
    reason: str
    """One of a few short labels, to count by."""
    match: str = ""
    """What the row was found to repeat: a document's id, or an eval item."""
    score: float = math.nan
    note: str = ""


def new_row(text: str, source_id: str, extra: Mapping[str, Any] | None = None) -> Row | Removed:
    """The row for a new text. A blank one is removed."""
    source = extra.get("source") if extra else None
    source = source[:_SOURCE_CHARACTERS] if isinstance(source, str) else ""
    row = Row(xxhash.xxh3_128_hexdigest(text.encode()), source_id, text, canonical_json(extra or {}), source)
    return Removed(row, "blank") if not text or text.isspace() else row
