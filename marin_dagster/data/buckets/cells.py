"""Finds each document's cell: its domain and its level of quality."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from marin_dagster.core import Artifact, UserError
from marin_dagster.data.buckets.layout import Cell, Domain
from marin_dagster.data.buckets.references import listed
from marin_dagster.data.stages.attributes import Attributes
from marin_dagster.data.stages.fields import deciding_field
from marin_dagster.data.stages.parts import Batch

_DOMAIN_CHARACTERS = 200


@dataclass(frozen=True)
class Column:
    origin: str
    name: str
    attributes: Attributes

    @classmethod
    def of(cls, artifact: Artifact, documents: Artifact, name: str, option: str, types: tuple[str, ...]) -> "Column":
        """`types` are the beginnings of the names of those that will do."""
        attributes, columns = Attributes.of(artifact, documents), artifact.result["columns"]
        if name not in columns:
            raise UserError(f"{artifact.name} has no column {name!r}. Set {option} to one of {listed(columns)}.")
        if not columns[name].startswith(types):
            raise UserError(
                f"The column {name!r} of {artifact.name} is {columns[name]}. "
                f"{option} needs one whose type is {' or '.join(types)}."
            )
        return cls(artifact.name, name, attributes)

    def read(self, batch: Batch) -> pl.Series:
        return self.attributes.read(batch.start, batch.stop, [self.name]).to_series()


@dataclass(frozen=True, kw_only=True)
class Cells:
    domains: Column | None
    domain_field: str | None
    quality: Column | None
    edges: Sequence[float]

    def of(self, batch: Batch) -> list[Cell]:
        return list(zip(self._domains(batch), self._levels(batch), strict=True))

    def _domains(self, batch: Batch) -> list[Domain]:
        if self.domains:
            values = self.domains.read(batch).to_list()
        elif self.domain_field:
            values = [deciding_field(json.loads(extra), self.domain_field) for extra in batch.frame["extra"]]
        else:
            return [None] * batch.frame.height
        for row, value in enumerate(values):
            if not (value is None or type(value) is int or (type(value) is str and len(value) <= _DOMAIN_CHARACTERS)):
                raise UserError(
                    f"The domain of document {batch.frame['source_id'][row]!r} is {value!r:.80}. A domain is a whole "
                    f"number or a string of up to {_DOMAIN_CHARACTERS} characters: name another field or column."
                )
        return values

    def _levels(self, batch: Batch) -> list[int]:
        if not self.quality:
            return [0] * batch.frame.height
        column = self.quality.read(batch)
        # In the column's own precision, so that a Float32 of 0.7 is not below the edge 0.7.
        scores = column.cast(pl.Float32 if column.dtype == pl.Float32 else pl.Float64).to_numpy()
        edges = np.array(self.edges, scores.dtype)
        for row in np.flatnonzero(~((scores >= edges[0]) & (scores <= edges[-1]))).tolist():
            raise UserError(
                f"{self.quality.origin} gives document {batch.frame['source_id'][row]!r} the quality {column[row]}, "
                f"which is not from {self.edges[0]} to {self.edges[-1]}. Score every document, or set quality_edges."
            )
        return np.searchsorted(edges[1:-1], scores, "right").tolist()
