"""Benchmarks as items, each with the patterns that give it away."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from marin_dagster.core import Artifact, Files, SourceFile, UserError
from marin_dagster.data.decontamination.fields import Fields, is_answer, is_wanted, items_in, own_id, question_paths
from marin_dagster.data.decontamination.files import read_records
from marin_dagster.data.decontamination.index import LEAST_LETTERS, LEAST_PARTIAL_LETTERS
from marin_dagster.data.decontamination.letters import is_dense, letters
from marin_dagster.data.documents import read_documents
from marin_dagster.data.ingest.decoding import COMPRESSED_SUFFIXES

# A shorter question without a digit is a phrase that anyone might write, such as "Wash a car".
_LEAST_PHRASE_LETTERS = 16
_ANSWER_LABELS = [*map(letters, ["", "A:", "1)", "Answer:", "Solution:", "The answer is", "Options: A", "Choices: A"])]
_ANSWER_LETTERS = 32
_LEAST_TEMPLATED = 5
_SHOWN_CHARACTERS = 2000
_LABELS = re.compile(r"\A\s*(?:question|problem|q)\s*:|\s(?:answer|solution|a)\s*:\s*\Z", re.IGNORECASE)
_PAPERWORK = re.compile(r"(?i)(readme|licen[sc]e|notice)(\.txt)?|dataset_infos?\.json|.*\.(md|rst|cff|py|ya?ml)")


class Item(NamedTuple):
    label: str
    """Its own id, else its number in the file, from 1."""
    text: str
    patterns: tuple[bytes, ...]
    """There are none if it is too short to be told from ordinary text."""


@dataclass(frozen=True)
class Benchmark:
    name: str
    fields: list[str]
    items: list[Item]


def read_benchmarks(
    sources: Iterable[Files | Artifact], stated: Sequence[str] | None, encoding: str | None
) -> list[Benchmark]:
    found: dict[str, Benchmark] = {}
    for source in sources:
        for names, where, records in _tables(source, stated, encoding):
            numbered = (f"{names[0]}-{number}" for number in range(2, len(found) + 3))
            name = next(name for name in (*names, *numbered) if name not in found)
            found[name] = _benchmark(name, where, records, stated if isinstance(source, Files) else None)
    used = [path for benchmark in found.values() for path in benchmark.fields]
    for name in (name for name in stated or () if not any(is_wanted(path, [name]) for path in used)):
        raise UserError(f"No eval item has the field {name!r}. Correct fields (--field).")
    return list(found.values())


def _tables(
    source: Files | Artifact, stated: Sequence[str] | None, encoding: str | None
) -> Iterator[tuple[Sequence[str], str, Iterable[tuple[str, Any]]]]:
    """For each benchmark: the names that it may go by, where it is, and its records."""
    if isinstance(source, Files):
        files = [file for file in source.listing if not _PAPERWORK.fullmatch(file.path.name)] or source.listing
        wanted = set(files)
        if passed := [file.name for file in source.listing if file not in wanted]:
            print(f"Passed over, as holding no eval items: {', '.join(passed)}")
        for file in files:
            with file.unchanged():
                records = list(read_records(file.path, stated, encoding))
            yield (_stem(file), f"{file.path.parent.name}/{_stem(file)}"), file.path.url, records
    elif source.produces == "documents":
        rows = ({"id": one["source_id"], "text": one["text"]} for one in read_documents(source))
        yield [source.name], source.name, ((source.name, row) for row in rows)
    elif "items.jsonl" in source.files:
        lines = (source.path / "items.jsonl").read_bytes().splitlines()
        yield [source.name], source.name, ((source.name, json.loads(line)) for line in lines)
    else:
        raise UserError(f"{source.name} has no items.jsonl. Give the task's data files instead.")


def _stem(file: SourceFile) -> str:
    name = PurePosixPath(file.utf8_name)
    return str((name.with_suffix("") if name.suffix.lower() in COMPRESSED_SUFFIXES else name).with_suffix(""))


def _benchmark(name: str, where: str, records: Iterable[tuple[str, Any]], stated: Sequence[str] | None) -> Benchmark:
    placed = [(place, item) for place, record in records for item in items_in(record, stated)]
    if not placed:
        raise UserError(f"{where} holds no eval items. Leave it out, or export it again.")
    items = [item for _, item in placed]
    paths = question_paths(items, stated)
    for place, item in (one for one, own in zip(placed, paths, strict=True) if not own):
        wanted = "no question" if stated is None else f"none of the fields {list(stated)}"
        raise UserError(
            f"{place}: the record has {wanted}. Its filled fields are {list(item)[:20]}. "
            "Fix it, or name the question in fields (--field)."
        )
    fields = sorted({path for own in paths for path in own})
    templates = {path: _template([text for item in items for text in item.get(path, ())]) for path in fields}
    questions = [
        [_inside(text, *templates[path]) for path in own for text in item[path]]
        for item, own in zip(items, paths, strict=True)
    ]
    patterns = list(_patterns([[*map(letters, texts)] for texts in questions], [*map(_answers, items)]))
    if not any(patterns):
        raise UserError(
            f"{where}: every item is too short to be told from ordinary text, going by the fields {fields}. "
            "Name the right ones in fields (--field), or leave it out."
        )
    return Benchmark(
        name,
        fields,
        [
            Item(own_id(item) or str(number), "\n".join(texts)[:_SHOWN_CHARACTERS], own)
            for number, (item, texts, own) in enumerate(zip(items, questions, patterns, strict=True), 1)
        ],
    )


def _template(texts: Sequence[str]) -> tuple[int, int]:
    """How many characters at the start and at the end are lines or labels that all the texts share."""
    if len(distinct := list(set(texts))) < _LEAST_TEMPLATED:
        return 0, 0
    start, end = _shared_start(distinct), _shared_start([text[::-1] for text in distinct])
    return max(start.rfind("\n"), start.rfind(": ")) + 1, end.rfind("\n") + 1


def _shared_start(texts: Sequence[str]) -> str:
    pairs = zip(min(texts), max(texts), strict=False)
    return "".join(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _inside(text: str, start: int, end: int) -> str:
    return _LABELS.sub("", text[start : len(text) - end]).strip() or text


def _answers(item: Fields) -> tuple[bytes, ...]:
    return tuple(letters(text) for path, texts in item.items() if is_answer(path) for text in texts)


def _patterns(questions: Sequence[list[bytes]], answers: Sequence[tuple[bytes, ...]]) -> Iterator[tuple[bytes, ...]]:
    """A question that says little by itself counts only when one of its answers follows it."""
    distinct = {(tuple(own), following) for own, following in zip(questions, answers, strict=True)}
    uses = Counter(question for own, _ in distinct for question in set(own))
    for own, following in zip(questions, answers, strict=True):
        telling = [question for question in own if _is_telling(question)]
        # Beside a question of its own, a text that several items have is an instruction or a shared passage.
        found = [one for one in telling if uses[one] < 3] or [
            one for one in telling if len(one) >= LEAST_PARTIAL_LETTERS
        ]
        answers_too = [answer[:_ANSWER_LETTERS] for answer in following if len(answer) >= LEAST_LETTERS // 2]
        found = found or [b"".join(own) + label + answer for answer in answers_too for label in _ANSWER_LABELS]
        yield tuple(dict.fromkeys(filter(_is_telling, found or telling)))


def _is_telling(pattern: bytes) -> bool:
    return len(pattern) >= (LEAST_LETTERS if is_dense(pattern) else _LEAST_PHRASE_LETTERS)
