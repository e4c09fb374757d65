"""The fields of one input record, in a form that is the same whether it came from JSON Lines or Parquet."""

import base64
import datetime
import json
import math
from typing import Any

_ABSENT = object()
_ENCODER = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":"))
_TYPE_NAMES = {type(None): "null", bool: "true or false", int: "a number", float: "a number", dict: "an object"}


class BadRecord(Exception):
    """Cause and remedy. The reader adds the file and line."""


def split_record(record: Any, text_field: str, id_field: str) -> tuple[str, str | None, dict[str, Any]]:
    """The text, the record's own id if it has one, and its other fields."""
    if not isinstance(record, dict):
        raise BadRecord(f"the record is {_type_name(record)}. Write one JSON object on each line.")
    fields = dict(record)
    text = _take(fields, text_field)
    if text is _ABSENT:
        raise BadRecord(f"no field {text_field!r} among {_names(record)}. Name the right one as text_field.")
    if isinstance(text, bytes):
        try:
            text = text.decode()
        except UnicodeDecodeError as error:
            raise BadRecord(f"{text_field!r} is not UTF-8 ({error.reason}). Store it as UTF-8 text.") from None
    if not isinstance(text, str):
        raise BadRecord(f"{text_field!r} is {_type_name(text)}, not a string. Fix the record, or set text_field.")

    own_id = text if id_field == text_field else _take(fields, id_field)
    if own_id is _ABSENT and id_field != "id":
        raise BadRecord(f"no field {id_field!r} among {_names(record)}. Name the right one as id_field.")
    own_id = None if own_id is _ABSENT or own_id == "" else _plain(own_id)
    return text, own_id if own_id is None or isinstance(own_id, str) else canonical_json(own_id), _plain(fields)


def canonical_json(value: Any) -> str:
    return _ENCODER.encode(value)


def _take(fields: dict[str, Any], name: str) -> Any:
    """Removes the field, whose name may differ in letter case or have spaces around it."""
    if name in fields:
        return fields.pop(name)
    matches = [key for key in fields if key.strip().casefold() == name.strip().casefold()]
    if len(matches) > 1:
        raise BadRecord(f"both {matches[0]!r} and {matches[1]!r} could be the field {name!r}. Name one exactly.")
    return fields.pop(matches[0]) if matches else _ABSENT


def _plain(value: Any) -> Any:
    """Parquet fills absent fields with null and turns 1 into 1.0 beside 0.5, so neither difference is kept."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            return None if math.isnan(value) else str(value)
        return int(value) if value.is_integer() and abs(value) <= 2**53 else value
    if isinstance(value, dict):
        return {key: plain for key, item in value.items() if (plain := _plain(item)) is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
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
