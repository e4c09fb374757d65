"""Finds the questions in an eval file's records, by the names that benchmarks give their fields."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Fields = dict[str, list[str]]
"""A record's strings, by dotted path."""

_QUESTIONS = {
    *("question", "problem", "prompt", "query", "instruction", "input", "goal", "stem", "ctx", "premise"),
    *("hypothesis", "sentence", "claim", "turn", "user", "human", "q"),
}
# These are the item only where nothing above is. Beside a question, they are often quoted from the web.
_PASSAGES = {"context", "passage", "text", "story", "article", "paragraph", "description", "content"}
_QUALIFIERS = {"text", "statement", "content", "body", "string", "original", "raw", "full", "user", "en", "english"}
_ANSWERS = {"answer", "choice", "option", "ending", "sol", "solution", "target", "output", "response", "completion"}
_BOOKKEEPING = {"id", "idx", "uid", "label", "gold", "url", "source", "subject", "category", "type", "explanation"}
_MOST_DEPTH = 8
_LEAST_MEAN_CHARACTERS = 16


def is_question(name: str) -> bool:
    return _means(name, _QUESTIONS)


def is_passage(name: str) -> bool:
    return _means(name, _PASSAGES)


def is_answer(path: str) -> bool:
    return not _ANSWERS.isdisjoint(_words(path))


def items_in(record: Any, stated: Sequence[str] | None, depth: int = 0) -> Iterator[Fields]:
    """The record, or the items that it wraps, as {"examples": [...]} does."""
    if not isinstance(record, dict):
        yield _flat({"question": record})
        return
    if rows := _rows(record, stated):
        yield from map(_flat, rows)
        return
    lists = [value for value in record.values() if _is_records(value) and not _is_chat(value)]
    own = _flat({name: value for name, value in record.items() if not any(value is one for one in lists)})
    inner = []
    if depth < _MOST_DEPTH and not any(is_wanted(path, stated) for path in own):
        inner = [item for records in lists for one in records for item in items_in(one, stated, depth + 1)]
    has_questions = any(is_wanted(path, stated) for item in inner for path in item)
    is_bare = not any(len(text) >= _LEAST_MEAN_CHARACTERS for texts in own.values() for text in texts)
    yield from inner if has_questions or (inner and is_bare) else [_flat(record)]


def question_paths(items: Sequence[Fields], stated: Sequence[str] | None) -> list[list[str]]:
    """For each item, the fields that hold its question. Failing a known name, that is all prose but the answers.

    A name may mislead, as in {"problem": 7} or one instruction for all. So the search goes on until it meets prose.
    """
    columns: dict[str, list[str]] = {}
    for item in items:
        for path, texts in item.items():
            columns.setdefault(path, []).extend(texts)
    named = {path for path in columns if is_wanted(path, stated)}
    if stated is not None:
        return [sorted(named & item.keys()) for item in items]
    constant = {path for path, texts in columns.items() if len(texts) > 1 and len(set(texts)) == 1}
    long = {path for path, texts in columns.items() if sum(map(len, texts)) >= _LEAST_MEAN_CHARACTERS * len(texts)}
    unanswered = {path for path in columns if not is_answer(path)}
    passages = {path for path in unanswered if is_passage(path.rpartition(".")[2])}
    others = {path for path in unanswered & long if _BOOKKEEPING.isdisjoint(_words(path))}

    def of(item: Fields) -> list[str]:
        found = set[str]()
        for rank in (named, passages, others):
            found |= rank & item.keys()
            if (found & long) - constant:
                return sorted(path for path in found - constant if not "".join(item[path]).isdigit())
        return sorted(found)

    return [*map(of, items)]


def own_id(item: Fields) -> str | None:
    names = (["id"], ["task", "id"], ["unique", "id"], ["question", "id"], ["problem", "id"], ["uid"])
    return next((texts[0] for path, texts in item.items() if _words(path) in names), None)


def is_wanted(path: str, stated: Sequence[str] | None) -> bool:
    if stated is not None:
        return any(f".{path.casefold()}".endswith(f".{name.strip().casefold()}") for name in stated)
    *parents, last = path.split(".")
    return not is_answer(path) and (is_question(last) or (is_passage(last) and any(map(is_question, parents[-1:]))))


def _rows(record: Mapping[str, Any], stated: Sequence[str] | None) -> list[Mapping[str, Any]]:
    """Of a table that is saved as one object: by id, or by column with or without pandas' index."""
    values = list(record.values())
    if len(values) < 2:
        return []
    if all(isinstance(one, dict) and any(is_wanted(name, stated) for name in one) for one in values):
        return [{"id": name, **one} for name, one in record.items()]
    columns = [list(one.values()) if isinstance(one, dict) and all(map(str.isdigit, one)) else one for one in values]
    is_table = all(isinstance(one, list) and len(one) == len(columns[0]) > 1 for one in columns)
    return [dict(zip(record, row, strict=True)) for row in zip(*columns, strict=True)] if is_table else []


def _means(name: str, meanings: set[str]) -> bool:
    words = set(_words(name))
    return bool(words & meanings) and words <= meanings | _QUALIFIERS


def _words(name: str) -> list[str]:
    """Of snake_case, camelCase or a heading, in the singular and without numbers."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return [re.sub(r"(?<![si])s$", "", re.sub("ies$", "y", word.lower())) for word in words]


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(one, dict) for one in value)


def _is_chat(turns: Sequence[Mapping[str, Any]]) -> bool:
    return all(isinstance(turn.get("role", turn.get("from")), str) for turn in turns)


def _flat(record: Mapping[str, Any]) -> Fields:
    fields: Fields = {}
    for path, text in _leaves(record, ""):
        fields.setdefault(path, []).append(text)
    return fields


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if _is_records(value) and _is_chat(value):
        # A turn is filed under its speaker, so that the user's are questions.
        for turn in value:
            speaker = turn.get("role", turn.get("from")).lower()
            said = turn.get("content", turn.get("value"))
            yield from _leaves(said, f"{path}.{speaker if speaker in ('user', 'human') else 'response'}")
    elif isinstance(value, dict):
        for name, one in value.items():
            yield from _leaves(one, f"{path}.{name.strip()}".removeprefix("."))
    elif isinstance(value, list):
        for one in value:
            yield from _leaves(one, path)
    elif value is not None and str(value).strip():
        yield path, str(value)
