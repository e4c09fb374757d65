"""The fields of a step's config: which are placement, and how to find and replace the links among them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
_SCALARS = frozenset({type(None), bool, int, float, str})


class Link:
    """A config value that stands for something else: a step, an artifact, a reference or a source."""

    __slots__ = ()


def placement(default: T) -> T:
    """Declares a field that says where or how fast a step runs, never what it computes. It is not in the key."""
    return dataclasses.field(default=default, metadata={"placement": True})


def config_fields(record: Any) -> tuple[dataclasses.Field[Any], ...]:
    """The fields of a dataclass instance that count in a key."""
    return _config_fields(record.__class__)


@functools.lru_cache(maxsize=1024)
def _config_fields(cls: Any) -> tuple[dataclasses.Field[Any], ...]:
    return tuple(field for field in dataclasses.fields(cls) if field.init and not field.metadata.get("placement"))


def default_of(field: dataclasses.Field[Any]) -> list[Any]:
    """The field's default in a list, which is empty if it has none."""
    # By type, since a class that reached a job by value has its own copy of the sentinel.
    missing: Any = type(dataclasses.MISSING)
    factory: Any = field.default_factory
    if not isinstance(field.default, missing):
        return [field.default]
    return [] if isinstance(factory, missing) else [factory()]


def is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def links_in(value: Any) -> Iterator[Link]:
    """Every link in a config value, however deeply nested."""
    if type(value) in _SCALARS:
        return
    if isinstance(value, Link):
        yield value
    elif isinstance(value, dict):
        for pair in value.items():
            yield from links_in(pair)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from links_in(item)
    elif is_record(value):
        yield from links_of(value)


def links_of(record: Any) -> Iterator[Link]:
    """Every link in a dataclass's config fields."""
    for field in config_fields(record):
        yield from links_in(getattr(record, field.name))


def replace_links(record: T, replace: Callable[[Link], Any]) -> T:
    """A copy of a dataclass with `replace(link)` for each link; the same object if it holds none."""
    changes = {}
    for field in config_fields(record):
        value = getattr(record, field.name)
        if any(True for _ in links_in(value)):
            changes[field.name] = _replaced(value, replace)
    return dataclasses.replace(record, **changes) if changes else record  # type: ignore[type-var]


def _replaced(value: Any, replace: Callable[[Link], Any]) -> Any:
    if isinstance(value, Link):
        return replace(value)
    if isinstance(value, dict):
        return {_replaced(key, replace): _replaced(item, replace) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [_replaced(item, replace) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    return replace_links(value, replace) if is_record(value) else value
