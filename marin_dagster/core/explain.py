"""Says in words how two stored identities differ, so that a changed key is never silent."""

from collections.abc import Iterator, Mapping
from typing import Any

from marin_dagster.core.hashing import canonical_json

Stored = Mapping[str, Any]
_MOST = 4


class _Named(str):
    """A digest or hash in a flattened config, with what it stands for."""

    role: str
    name: str


def _named(text: str, role: str, name: str = "") -> _Named:
    value = _Named(text)
    value.role, value.name = role, name
    return value


def flatten(identity: Stored) -> dict[str, Any]:
    """A config by dotted path, defaults included. Inputs and sources appear as their digests."""
    flat = _flatten(identity)
    return {path: str(value) if isinstance(value, _Named) else value for path, value in flat.items() if path}


def _flatten(identity: Stored) -> dict[str, Any]:
    names = {one["digest"]: one["name"] for one in identity["inputs"]}

    def walk(form: Any, path: str) -> Iterator[tuple[str, Any]]:
        if isinstance(form, list) and any(isinstance(item, dict | list) for item in form):
            for index, item in enumerate(form):
                yield from walk(item, f"{path}[{index}]")
        elif not isinstance(form, dict):
            yield path, form
        elif "$type" in form:
            label = identity["labels"].get(form["$type"])
            yield path, _named(label, "code") if label else form["$type"]
            fields = {**identity["defaults"].get(form["$type"], {}), **form}
            for field in sorted(fields.keys() - {"$type"}):
                yield from walk(fields[field], f"{path}.{field}" if path else field)
        elif "$dict" in form:
            for key, item in form["$dict"]:
                if isinstance(key, dict) and "$input" in key:
                    yield from walk(key, f"{path}[{names[key['$input']]}].digest")
                    key = names[key["$input"]]
                yield from walk(item, f"{path}[{key}]")
        elif "$input" in form:
            yield path, _named(form["$input"], "input", names[form["$input"]])
        elif "$source" in form:
            yield path, _named(form["$source"], "source")
        elif "$code" in form:
            yield path, _named(identity["labels"][form["$code"]], "code")
        else:
            yield path, form["name"] if "$enum" in form else canonical_json(form)

    return dict(walk(identity["config"], ""))


def differences(old: Stored, new: Stored) -> str:
    before, after = _flatten(old), _flatten(new)
    found = []
    if edited := _changed_parts(old["code"], new["code"]):
        found.append(f"code changed: {edited}")
    for path in {**after, **before}:
        if path not in before:
            found.append(f"{path} added: {_shown(after[path])}")
        elif path not in after:
            found.append(f"{path} removed")
        elif canonical_json(before[path]) != canonical_json(after[path]):
            found.append(_change(path, before[path], after[path], old, new))
    return _some(found, "; ") or "its config changed"


def _change(path: str, was: Any, now: Any, old: Stored, new: Stored) -> str:
    roles = {getattr(was, "role", None), getattr(now, "role", None)}
    if roles == {"input"}:
        replaced = f" (was {was.name})" if was.name != now.name else ""
        return f"input {now.name}{replaced} changed: digest {was[:8]} -> {now[:8]}"
    if roles == {"source"}:
        parts = old["sources"][was], new["sources"][now]
        return f"{path} changed: {(all(parts) and _changed_parts(*parts)) or 'its content differs'}"
    return f"{path or 'kind'} changed: {_shown(was)} -> {_shown(now)}"


def _changed_parts(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    edited = [name for name in new if name in old and old[name] != new[name]]
    added = [f"{name} (new)" for name in new if name not in old]
    return _some([*edited, *added, *(f"{name} (gone)" for name in old if name not in new)], ", ")


def _some(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - _MOST} more"] if len(items) > _MOST else []
    return separator.join([*items[:_MOST], *more])


def _shown(value: Any) -> str:
    text = (value.name or value) if isinstance(value, _Named) else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def changed_default(old: Stored, new: Stored) -> str | None:
    """For two identities with one key: a field that both left at its default, though that default has changed."""
    for kind, defaults in new["defaults"].items():
        was = old["defaults"].get(kind, {})
        if canonical_json(was) == canonical_json(defaults):
            continue
        for field, value in defaults.items():
            if field in was and canonical_json(was[field]) != canonical_json(value):
                return f"the default of `{field}` changed from {_shown(was[field])} to {_shown(value)}"
    return None
