"""Settles the type of each column of a table of hosts, from all of its values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from marin_dagster.core import UserError

_MISSING = ["na", "n/a", "#n/a", "nan", "null", "none", "-"]
_LIKE_A_NUMBER = r"^[-+−(]?[$€£]?\s?[\d.,'’\s]*\d[\d.,'’\s]*([eE][-+]?\d+)?\s?[%)$€£-]?$"


@dataclass
class Tally:
    """Of one column. It is made of JSON values."""

    present: int = 0
    bools: int = 0
    wholes: int = 0
    numbers: int = 0
    like_numbers: int = 0
    odd: str = ""
    """Where the first value is that is not a number."""

    def count(self, values: pl.Series, hosts: pl.Series, file: str) -> None:
        numbers = values.cast(pl.Float64, strict=False).fill_nan(None)
        is_odd = numbers.is_null() & values.is_not_null()
        odd, hosts = values.filter(is_odd), hosts.filter(is_odd)
        is_present = ~odd.str.to_lowercase().is_in(_MISSING)
        odd, hosts = odd.filter(is_present), hosts.filter(is_present)
        self.present += numbers.count() + len(odd)
        self.numbers += numbers.count()
        self.wholes += values.cast(pl.Int64, strict=False).count()
        self.like_numbers += numbers.count() + int(odd.str.contains(_LIKE_A_NUMBER).sum())
        self.bools += int(odd.str.to_lowercase().is_in(["true", "false"]).sum())
        if len(odd) and not self.odd:
            self.odd = f"{odd[0]!r:.80} for {hosts[0]} in {file}"


def kind_of(column: str, tallies: Sequence[dict[str, Any]]) -> str:
    def total(figure: str) -> int:
        return sum(tally[figure] for tally in tallies)

    for kind in ("wholes", "numbers", "bools"):
        if total(kind) == total("present"):
            return kind
    if total("like_numbers") * 2 > total("present"):
        odd = next(tally["odd"] for tally in tallies if tally["odd"])
        raise UserError(
            f"The column {column!r} holds numbers, but also {odd}. Write each like 1234.5, with a decimal point and "
            "no separators or units, and leave the cell empty where there is none."
        )
    return "strings"


def typed(values: pl.Series, kind: str) -> pl.Series:
    if kind == "bools":
        return values.str.to_lowercase().replace_strict({"true": True, "false": False}, default=None)
    if kind == "numbers":
        return values.cast(pl.Float64, strict=False).fill_nan(None)
    return values.cast(pl.Int64, strict=False) if kind == "wholes" else values
