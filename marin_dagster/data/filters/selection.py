"""Keeps the documents that meet conditions on their attributes and fields."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl

from marin_dagster.core import Artifact, Output, StorePath, UserError
from marin_dagster.data.filters.conditions import Condition, first_line
from marin_dagster.data.rows import Removed, Row
from marin_dagster.data.stages.attributes import Attributes
from marin_dagster.data.stages.fields import deciding_field, field_of
from marin_dagster.data.stages.parts import Batch, Part, split_into_parts
from marin_dagster.data.stages.sifting import sift
from marin_dagster.data.stages.workers import Workers

_OWN = ("id", "source_id", "text")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string", dict: "an object"}
_TYPES: dict[str, Any] = {
    "true or false": pl.Boolean,
    "a whole number": pl.Int64,
    "a number": pl.Float64,
    "a string": pl.String,
    "a list of strings": pl.List(pl.String),
}
_MOST_NAMED = 30


def select(
    workers: Workers, documents: Artifact, attributes: Sequence[tuple[str, Artifact]], where: Mapping[str, str]
) -> Output:
    """Each attribute artifact comes with the prefix that its columns can be given."""
    step, parts = workers.ctx.name, split_into_parts([documents])
    conditions = {reason: Condition.parse(step, text) for reason, text in where.items()}
    names = sorted({name for condition in conditions.values() for name in condition.names} - {*_OWN})
    surveys = [shard.result for shard in workers.map("fields", partial(_survey, names), parts)]
    sidecars = [Attributes.of(artifact, documents) for _, artifact in attributes]

    columns, problems = _Columns(sidecars, {}, {}), {}
    for name in names:
        held = [
            (index, column)
            for index, (prefix, artifact) in enumerate(attributes)
            for column in artifact.result["columns"]
            if name in (column, f"{prefix}.{column}")
        ]
        kinds = {kind: place for survey in reversed(surveys) for kind, place in survey["kinds"][name].items()}
        if "a number" in kinds:
            kinds.pop("a whole number", None)
        if len(held) + bool(kinds) > 1:
            problems[name] = _clash(name, [attributes[index] for index, _ in held], bool(kinds))
        elif held:
            columns.attributes[name] = held[0]
        elif len(kinds) > 1 or not kinds.keys() <= _TYPES.keys():
            found = " and ".join(f"{kind} in {place!r}" for kind, place in sorted(kinds.items()))
            problems[name] = f"{name!r} is {found}. A field must be all numbers, strings, bools or lists of strings."
        elif kinds:
            columns.fields[name] = next(iter(kinds))

    known = [*_OWN, *(column for _, artifact in attributes for column in artifact.result["columns"])]
    known += sorted({f"extra.{field}" for survey in surveys for field in survey["fields"]})[:_MOST_NAMED]
    return sift(workers, parts, _Sifter(step, conditions, columns, problems, known))


def _clash(name: str, holders: Sequence[tuple[str, Artifact]], in_extra: bool) -> str:
    places = [artifact.name for _, artifact in holders] + ["the documents' extra"] * in_extra
    ways = [f"{prefix}.{name}" for prefix, _ in holders] + [f"extra.{name}"] * in_extra
    remedy = f"Write {' or '.join(ways)}."
    if len({*ways}) < len(ways):
        remedy = "Pass attributes={'a': first, 'b': second}, and write a.column or b.column."
    return f"{name!r} is in {' and in '.join(places)}. {remedy}"


def _field(extra: Mapping[str, Any], name: str) -> Any:
    return field_of(extra, name.removeprefix("extra.")) if name.startswith("extra.") else deciding_field(extra, name)


def _kind(value: Any) -> str:
    if isinstance(value, list):
        return "a list of strings" if all(isinstance(item, str) for item in value) else "a list"
    return "a number" if type(value) is int and abs(value) >= 2**63 else _KINDS[type(value)]


def _survey(names: Sequence[str], part: Part, folder: StorePath) -> dict[str, Any]:
    """A field's type is settled over the whole dataset, so that no row's fate depends on its neighbours."""
    kinds: dict[str, dict[str, str]] = {name: {} for name in names}
    fields: set[str] = set()
    for batch in part.batches(["source_id", "extra"]):
        for source_id, text in batch.frame.unique("extra", keep="first", maintain_order=True).iter_rows():
            extra = json.loads(text)
            if len(fields) < _MOST_NAMED:
                fields.update(extra)
            for name in names:
                if (value := _field(extra, name)) is not None:
                    kinds[name].setdefault(_kind(value), source_id)
    return {"kinds": kinds, "fields": sorted(fields)}


@dataclass(frozen=True)
class _Columns:
    sidecars: Sequence[Attributes]
    attributes: dict[str, tuple[int, str]]
    """For each name, which sidecars and which of their columns."""
    fields: dict[str, str]
    """For each name that stands for a field of extra, its kind."""

    def of(self, batch: Batch) -> pl.DataFrame:
        series = []
        for index, sidecar in enumerate(self.sidecars):
            if wanted := {name: column for name, (own, column) in self.attributes.items() if own == index}:
                frame = sidecar.read(batch.start, batch.stop, sorted({*wanted.values()}))
                series += [frame[column].alias(name) for name, column in wanted.items()]
        extras = [json.loads(text) for text in batch.frame["extra"]] if self.fields else []
        for name, kind in self.fields.items():
            series.append(pl.Series(name, [_field(extra, name) for extra in extras], _TYPES[kind], strict=False))
        # polars ranks NaN above every number, so it would pass any lower limit.
        return batch.frame.select(_OWN).hstack([one.fill_nan(None) if one.dtype.is_float() else one for one in series])


@dataclass(frozen=True)
class _Sifter:
    step: str
    conditions: Mapping[str, Condition]
    columns: _Columns
    problems: Mapping[str, str]
    """Why a name stands for no column. That matters only if polars takes it for one, and not for a keyword."""
    known: Sequence[str]

    def __call__(self, part: Part) -> Iterator[Row | Removed]:
        for batch in part.batches():
            frame = self.columns.of(batch)
            verdicts = [self._verdicts(condition, frame) for condition in self.conditions.values()]
            for row, *holds in zip(batch.rows(), *verdicts, strict=True):
                if all(holds):
                    yield row
                    continue
                # A condition that is false says more than one that is unknown.
                reason = list(self.conditions)[holds.index(False if False in holds else None)]
                yield Removed(row, reason if False in holds else f"{reason} (null)", note=self.conditions[reason].text)

    def _verdicts(self, condition: Condition, frame: pl.DataFrame) -> list[bool | None]:
        try:
            holds = condition.evaluate(frame)
        except pl.exceptions.PolarsError as error:
            raise UserError(f"{self.step}: in {condition.text!r}, {self._explain(error)}") from None
        if holds.dtype != pl.Boolean:
            raise UserError(f"{self.step}: {condition.text!r} gives {holds.dtype}. Compare it, to get true or false.")
        return holds.to_list()

    def _explain(self, error: Exception) -> str:
        missing = re.search(r'unable to find column "(.*?)";', str(error))
        if not missing:
            return first_line(error)
        return self.problems.get(missing[1]) or (
            f"no document has {missing[1]!r}. There are: {', '.join(self.known)}. "
            "Letter case counts, and strings take single quotes."
        )
