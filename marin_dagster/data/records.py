"""The fields of one input record, in a form that is the same whether it came from JSON, Parquet or CSV."""

import base64
import datetime
import json
import math
from collections.abc import Iterator
from typing import Any

from marin_dagster.data.ingest.chats import CHAT_FIELDS, transcript

MOST_BYTES = 64 << 20
MOST_DEPTH = 128
_ABSENT = object()
_ENCODER = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":"))
_TYPE_NAMES = {type(None): "null", bool: "true or false", int: "a number", float: "a number", dict: "an object"}


class BadRecord(Exception):
    """Cause and remedy. The reader adds the file and line."""


def too_large(remedy: str = "Split or remove it.") -> BadRecord:
    return BadRecord(f"the record is larger than {MOST_BYTES >> 20} MiB. {remedy}")


def too_deep() -> BadRecord:
    return BadRecord(f"the record is nested too deeply, beyond {MOST_DEPTH} levels. Flatten or remove it.")


def split_record(record: Any, text_field: str, id_field: str) -> tuple[str, str | None, dict[str, Any]]:
    """The text, the record's own id if it has one, and its other fields."""
    if not isinstance(record, dict):
        raise BadRecord(f"the record is {_type_name(record)}. Each must be a JSON object.")
    fields = dict(record)
    text = _take(fields, text_field)
    if not isinstance(text, str):
        text = _as_text(text, record, fields, text_field)

    own_id = text if id_field == text_field else _take(fields, id_field)
    if own_id is _ABSENT and id_field != "id":
        raise BadRecord(f"no field {id_field!r} among {_names(record)}. Name the right one as id_field.")
    own_id = None if own_id is _ABSENT or own_id == "" else plain(own_id, 2)
    return text, own_id if own_id is None or isinstance(own_id, str) else canonical_json(own_id), plain(fields)


def with_source(extra: dict[str, Any], source_field: str | None, label: str | None) -> dict[str, Any]:
    """Sets `source` to the value at `source_field`, else to `label`. Another value there becomes `original_source`."""
    if source_field is None and label is None:
        return extra
    source = _find(extra, source_field) if source_field else _ABSENT
    if source is _ABSENT and label is None:
        raise BadRecord(f"no field {source_field!r} among {_names(extra)}. Check source_field, or add a label.")
    source = label if source is _ABSENT else source if isinstance(source, str) else canonical_json(source)
    original = {"original_source": extra["source"]} if extra.get("source", source) != source else {}
    return {**original, **extra, "source": source}


def name_one(candidates: list[str]) -> str:
    """The remedy for a missing text field."""
    if not candidates:
        return "None of them holds text."
    names = ", ".join(map(repr, candidates[:20]))
    return f"Name the right one as text_field (--text-field). These may hold text: {names}."


def canonical_json(value: Any) -> str:
    return _ENCODER.encode(value)


def _as_text(value: Any, record: dict[str, Any], fields: dict[str, Any], name: str) -> str:
    """Text from bytes, a conversation (which stays among the fields) or a list of lines."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            raise BadRecord(f"{name!r} is not UTF-8 ({error.reason}). Store it as UTF-8 text.") from None
    if name == "text" and (value is _ABSENT or value is None):
        chats = [key for key in fields if key.strip().casefold() in CHAT_FIELDS and fields[key] is not None]
        if len(chats) > 1:
            raise BadRecord(f"both {chats[0]!r} and {chats[1]!r} could be the conversation. Name one as text_field.")
        if chats and (text := transcript(plain(fields[chats[0]], 2))) is not None:
            return text
        if chats:
            raise BadRecord(f"{chats[0]!r} is not a list of turns with role and content. Fix it, or set text_field.")
    if value is _ABSENT:
        candidates = [
            key for key, item in record.items() if isinstance(item, str | bytes) or transcript(plain(item, 2))
        ]
        raise BadRecord(f"no field {name!r} among {_names(record)}. {name_one(candidates)}")
    if isinstance(value, list):
        items = plain(value, 2)
        if items and (text := transcript(items)) is not None:
            fields[name] = value
            return text
        # Under the default name, a list is more likely a mistake than lines.
        lines = list(_leaves(items))
        if name != "text" and all(isinstance(line, str) for line in lines):
            return "\n".join(lines)
    raise BadRecord(f"{name!r} is {_type_name(value)}, not a string. Fix the record, or set text_field.")


def _leaves(items: list[Any]) -> Iterator[Any]:
    for item in items:
        yield from _leaves(item) if isinstance(item, list) else [item] * (item is not None)


def _find(fields: Any, path: str) -> Any:
    """A field by its name, or by a dotted path into objects."""
    if not isinstance(fields, dict):
        return _ABSENT
    value = _take(dict(fields), path)
    first, dot, rest = path.partition(".")
    return _find(_take(dict(fields), first), rest) if value is _ABSENT and dot else value


def _take(fields: dict[str, Any], name: str) -> Any:
    """Removes the field, whose name may differ in letter case or have spaces around it."""
    if name in fields:
        return fields.pop(name)
    matches = [key for key in fields if key.strip().casefold() == name.strip().casefold()]
    if len(matches) > 1:
        raise BadRecord(f"both {matches[0]!r} and {matches[1]!r} could be the field {name!r}. Name one exactly.")
    return fields.pop(matches[0]) if matches else _ABSENT


def plain(value: Any, depth: int = 1) -> Any:
    """Parquet fills absent fields with null and turns 1 into 1.0 beside 0.5, so neither difference is kept."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            return None if math.isnan(value) else str(value)
        return int(value) if value.is_integer() and abs(value) <= 2**53 else value
    if depth > MOST_DEPTH and isinstance(value, dict | list | tuple):
        raise too_deep()
    if isinstance(value, dict):
        return {key: kept for key, item in value.items() if (kept := plain(item, depth + 1)) is not None}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _type_name(value: Any) -> str:
    return "a string" if isinstance(value, str) else _TYPE_NAMES.get(type(value), f"a {type(value).__name__}")


def _names(record: dict[str, Any]) -> str:
    return repr(list(record)[:20])
