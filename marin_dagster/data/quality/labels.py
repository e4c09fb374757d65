"""Reads a dataset's labels onto a scale from 0 to 1. A few numbers for each are held in memory, and no text."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from marin_dagster.core import Artifact, UserError
from marin_dagster.data.accounts import excerpt
from marin_dagster.data.quality.scales import BadLabel, Scale, ends, parse_label
from marin_dagster.data.stages.parts import Part, split_into_parts


@dataclass(frozen=True)
class Labels:
    """An entry for each row of `dataset`."""

    dataset: Artifact
    values: np.ndarray
    sources: np.ndarray
    texts: np.ndarray
    """A uint64 hash of each text."""
    groups: np.ndarray
    """A uint64 hash that is equal for rows that must not be split between training and validation."""
    scale: Scale


def read_labels(dataset: Artifact, field: str, scale: Scale | None, group_field: str | None = None) -> Labels:
    numbers, sources, texts, groups = [], [], [], []
    first_with: dict[tuple[float, bool], str] = {}
    for document_id, source_id, extra, source in _records(dataset):
        fields, record = json.loads(extra), f"{dataset.name}: record {excerpt(source_id)!r}"
        label = _field(record, fields, field, "label_field")
        described = f"{record} has the label {excerpt(repr(label))}"
        try:
            number = parse_label(label, scale)
        except BadLabel as error:
            raise UserError(f"{described}, {error}") from None
        first_with.setdefault((number, isinstance(number, bool)), described)
        group = document_id if group_field is None else _field(record, fields, group_field, "group_field")
        numbers.append(number)
        sources.append(source)
        texts.append(int(document_id[:16], 16))
        groups.append(xxhash.xxh3_64_intdigest(str(group).strip().encode()))

    values = np.array(numbers, np.float64)
    if values.min() == values.max():
        raise UserError(
            f"{next(iter(first_with.values()))}, and none of the {len(values):,} records has another. "
            "Label both better and worse texts, or check label_field."
        )
    scale = scale or _found_scale(values, first_with)
    worst, best = ends(scale)
    hashes = np.array(texts, np.uint64), np.array(groups, np.uint64)
    return Labels(dataset, (values - worst) / (best - worst), np.array(sources, object), *hashes, scale)


def chosen_rows(part: Part, chosen: np.ndarray) -> Iterator[tuple[list[str], list[str]]]:
    """Batches of source ids and texts. `chosen` has a bool for each row of the dataset."""
    for batch in part.batches(["source_id", "text"]):
        if (frame := batch.frame.filter(chosen[batch.start : batch.stop])).height:
            yield frame["source_id"].to_list(), frame["text"].to_list()


def _records(dataset: Artifact) -> Iterator[tuple[str, ...]]:
    columns = ["id", "source_id", "extra", "source"]
    for part in split_into_parts([dataset]):
        for batch in part.batches(columns):
            yield from batch.frame.select(columns).iter_rows()


def _field(record: str, fields: dict[str, Any], name: str, option: str) -> Any:
    keys = [name] if name in fields else [key for key in fields if key.strip().casefold() == name.strip().casefold()]
    if len(keys) > 1:
        raise UserError(f"{record} has both {keys[0]!r} and {keys[1]!r}. Name one exactly as {option}.")
    if not keys or fields[keys[0]] is None or not str(fields[keys[0]]).strip():
        others = [key for key in fields if key not in keys][:20]
        raise UserError(f"{record} has no {name!r}. Fill it in, or set {option} to one of its other fields: {others}.")
    return fields[keys[0]]


def _found_scale(values: np.ndarray, first_with: dict[tuple[float, bool], str]) -> tuple[float, float]:
    """From the lowest label to the highest. A stray -1 or 999 would squeeze the others together, so it is refused."""
    distinct, counts = np.unique(values, return_counts=True)
    low, high = float(distinct[0]), float(distinct[-1])
    if low >= 0 and high <= 1:
        return 0.0, 1.0
    remedy = "Correct it, or state the worst and the best label as scale=(worst, best)."
    for described in (described for (_, is_truth), described in first_with.items() if is_truth):
        raise UserError(f"{described}, among numbers from {low:g} to {high:g}. {remedy}")
    for end, rest in ((-1, distinct[:-1]), (0, distinct[1:])):
        is_rare = counts[end] <= max(1, len(values) // 20) and len(values) >= 10
        is_only_negative = distinct[end] < 0 <= rest[0]  # The usual mark of a text that got no label.
        if is_rare and len(rest) > 1 and (is_only_negative or high - low > 3 * np.ptp(rest)):
            described = first_with[distinct[end], False]
            raise UserError(f"{described}, apart from the others, which run from {rest[0]:g} to {rest[-1]:g}. {remedy}")
    return low, high
