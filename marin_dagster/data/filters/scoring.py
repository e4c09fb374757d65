"""Runs a user's scorer over texts, and holds what it gives to one set of typed columns."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from marin_dagster.core import Artifact, Output, StorePath, UserError
from marin_dagster.data.filters.blocks import Block
from marin_dagster.data.filters.making import blamed, make
from marin_dagster.data.stages.attributes import annotate
from marin_dagster.data.stages.parts import Batch, Part, split_into_parts
from marin_dagster.data.stages.workers import Workers

# Every number is a float, or one batch of whole scores would give its column another type.
_KINDS = {bool: "true or false", int: "a number", float: "a number", str: "a string"}
_TYPES = {"true or false": pl.Boolean, "a number": pl.Float64, "a string": pl.String}
_PROBE_TEXTS = 8

Values = dict[str, Any]


@dataclass(frozen=True)
class Scorer:
    name: str
    function: Block
    column: str
    batch_size: int

    def kinds(self, parts: Sequence[Part], task: str, folder: StorePath) -> dict[str, str]:
        """Each column's kind, from as few of the first documents as show it."""
        kinds: dict[str, str | None] = {}
        for batch in (batch for part in parts for batch in part.batches(["source_id", "text"])):
            for _, values in self._scored(batch.frame, min(_PROBE_TEXTS, self.batch_size)):
                kinds = kinds or dict.fromkeys(values)
                kinds = {column: kind or _KINDS.get(type(values.get(column))) for column, kind in kinds.items()}
                if kinds and all(kinds.values()):
                    return {column: str(kind) for column, kind in kinds.items()}
        empty = next((f" under {column!r}" for column, kind in kinds.items() if not kind), "")
        raise UserError(f"{self.name}: the function gave nothing but None{empty}. Check what it returns.")

    def frame(self, kinds: Mapping[str, str], batch: Batch) -> pl.DataFrame:
        columns: dict[str, list[Any]] = {column: [] for column in kinds}
        for source_id, values in self._scored(batch.frame, self.batch_size):
            if values and values.keys() != kinds.keys():
                raise UserError(
                    f"{self.name}: the function gave the keys {list(values)} for {source_id!r}, but {list(kinds)} "
                    "before. Give the same keys each time, with None where there is no value."
                )
            for column, kind in kinds.items():
                if (value := values.get(column)) is not None and _KINDS[type(value)] != kind:
                    raise UserError(
                        f"{self.name}: {column!r} is {value!r:.80} for {source_id!r}, but was {kind} before. "
                        "Keep to one type, with None where there is no value."
                    )
                columns[column].append(None if value != value else value)
        return pl.DataFrame(columns, schema={column: _TYPES[kind] for column, kind in kinds.items()}, strict=False)

    @functools.cached_property
    def _call(self) -> Callable[[list[str]], Any]:
        return make(self.function)

    def _scored(self, frame: pl.DataFrame, size: int) -> Iterator[tuple[str, Values]]:
        for some in frame.iter_slices(size):
            names = some["source_id"].to_list()
            for name, value in zip(names, self._results(names, some["text"].to_list()), strict=True):
                yield name, self._values(name, value)

    def _results(self, names: list[str], texts: list[str]) -> list[Any]:
        which = f"the document {names[0]!r}" if len(names) == 1 else f"the batch from {names[0]!r} to {names[-1]!r}"
        hint = " (it is given a list of texts)"
        call = self._call
        try:
            with blamed(lambda: f"{self.name}: the function{hint} failed on {which}"):
                results = call(list(texts))
                results = list(results) if isinstance(results, Iterator) else results
        except UserError:
            if half := len(texts) // 2:
                # Narrows it down to one document, if one is at fault.
                self._results(names[:half], texts[:half])
                self._results(names[half:], texts[half:])
            raise
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple | pl.Series):
            raise UserError(
                f"{self.name}: the function returned a {type(results).__name__}. It is given a list of texts, "
                "and must return a list with a number or a dict for each."
            )
        if len(results) != len(texts):
            raise UserError(
                f"{self.name}: the function gave {len(results)} values for {len(texts)} texts, in {which}. "
                "Give one for each text, with None where there is no value."
            )
        return list(results)

    def _values(self, source_id: str, result: Any) -> Values:
        if result is None:
            return {}
        values = {}
        for column, value in result.items() if isinstance(result, Mapping) else [(self.column, result)]:
            value = value.tolist() if hasattr(value, "tolist") else value
            if not isinstance(column, str) or not column:
                raise UserError(f"{self.name}: the function gave the key {column!r} for {source_id!r}. Use names.")
            if value is not None and type(value) not in _KINDS:
                raise UserError(
                    f"{self.name}: {column!r} is a {type(value).__name__} for {source_id!r}. "
                    "Make it a number, a string, a bool or None."
                )
            if type(value) is int and abs(value) > 2**53:
                raise UserError(f"{self.name}: {column!r} is too large for a float at {source_id!r}. Make it a string.")
            values[column] = value
        return values


def score(workers: Workers, documents: Artifact, scorer: Scorer) -> Output:
    # On a copy, so that the model which it loads is not sent to the workers.
    probe = functools.partial(replace(scorer).kinds, split_into_parts([documents]))
    kinds = workers.map("probe", probe, ["the first documents"])[0].result
    del probe
    output, attributes = annotate(workers, documents, functools.partial(scorer.frame, kinds))
    nulls = dict.fromkeys(kinds, 0)
    for frame in attributes.frames(list(kinds)):
        nulls = {column: count + frame[column].null_count() for column, count in nulls.items()}
    return replace(output, metrics={**output.metrics, "nulls": nulls})
