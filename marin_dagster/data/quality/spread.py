"""How scores are spread within and between sources, summed up from a stream."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from marin_dagster.data.accounts import OTHERS

CUTS = (0.2, 0.4, 0.6, 0.8)
"""A score that equals a cut is in the bucket above it."""
# A dataset may have a source for each document. Those met after this many are summed together.
_MOST_TRACKED = 10_000
_MOST_LISTED = 200


class Spread:
    def __init__(self) -> None:
        self._rows: dict[str, int] = {}
        self._buckets = np.zeros((_MOST_TRACKED + 1, len(CUTS) + 1), np.int64)
        self._sums = np.zeros((_MOST_TRACKED + 1, 2))
        """Of scores and of their squares."""

    def add(self, sources: Sequence[str] | pl.Series, scores: np.ndarray) -> None:
        names = pl.Series(sources, dtype=pl.String)
        row_of = {name: self._row(name) for name in names.unique(maintain_order=True)}
        rows = names.replace_strict(row_of, return_dtype=pl.Int64).to_numpy()
        np.add.at(self._buckets, (rows, np.searchsorted(np.array(CUTS, np.float32), scores, side="right")), 1)
        for power in (1, 2):
            self._sums[:, power - 1] += np.bincount(rows, scores.astype(np.float64) ** power, len(self._sums))

    def overall(self) -> dict[str, Any]:
        return self._figures([*self._rows.values()])

    def by_source(self) -> dict[str, dict[str, Any]]:
        """The largest sources, and the rest as one."""
        counts = self._buckets.sum(1)
        rows: dict[str, list[int]] = {}
        for rank, name in enumerate(sorted(self._rows, key=lambda name: (-counts[self._rows[name]], name))):
            rows.setdefault(name if rank < _MOST_LISTED else OTHERS, []).append(self._rows[name])
        return {name: self._figures(own) for name, own in sorted(rows.items())}

    def source_share(self) -> float:
        """The share of the variance that lies between sources, less what any grouping gets by chance: adjusted R²."""
        counts = self._buckets.sum(1)[: len(self._rows)]
        sums, squares = self._sums[: len(self._rows)].T
        variance, freedom = self.overall()["std"] ** 2, counts.sum() - len(counts)
        if variance < 1e-12 or not freedom:
            return 0.0
        return float(np.clip(1 - (squares - sums**2 / counts).sum() / freedom / variance, 0, 1))

    def _row(self, name: str) -> int:
        name = name if name in self._rows or len(self._rows) < _MOST_TRACKED else OTHERS
        return self._rows.setdefault(name, len(self._rows))

    def _figures(self, rows: list[int]) -> dict[str, Any]:
        buckets, (total, squares) = self._buckets[rows].sum(0), self._sums[rows].sum(0)
        count = int(buckets.sum())
        variance = max(squares - total**2 / count, 0) / max(count - 1, 1)
        return {"count": count, "mean": float(total / count), "std": float(variance**0.5), "buckets": buckets.tolist()}
