"""One label as a number, from the ways that people and spreadsheets write it."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, TypeAlias

from marin_dagster.core import UserError

Scale: TypeAlias = Sequence[float] | Sequence[str]
"""The worst and the best number, or words from worst to best."""

_TRUTHS = {"true": True, "false": False, "yes": True, "no": False}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class BadLabel(Exception):
    """Cause and remedy. The reader adds the record."""


def check_scale(name: str, scale: Any) -> None:
    if scale is None:
        return
    if isinstance(scale, list | tuple) and len(scale) >= 2:
        if all(isinstance(word, str) for word in scale):
            distinct = {_plain(word) for word in scale} - {""}
        else:
            distinct = {end for end in scale[:2] if type(end) in (int, float) and math.isfinite(end)}
        if len(distinct) == len(scale):
            return
    raise UserError(
        f"{name}: scale is {scale!r}. Give the worst and the best number, as in (0, 5), "
        "or different words from worst to best, as in ['spam', 'fair', 'good']."
    )


def ends(scale: Scale) -> tuple[float, float]:
    """What `parse_label` gives for the worst and for the best label."""
    return (0, len(scale) - 1) if isinstance(scale[0], str) else (float(scale[0]), float(scale[1]))


def parse_label(label: Any, scale: Scale | None) -> float:
    """A number as it is, true and false as bools, and a word as its place in the scale."""
    if scale is not None and isinstance(scale[0], str):
        words = [_plain(word) for word in scale]
        if _plain(label) not in words:
            raise BadLabel(f"which is not in the scale {list(scale)}. Correct it, or add it there.")
        return words.index(_plain(label))
    low, high = (-math.inf, math.inf) if scale is None else sorted(ends(scale))
    readings = _readings(label)
    within = [number for number in readings if low <= number <= high]
    if not readings:
        raise BadLabel("which is not a number, true or false. Correct it, or list the words in order as scale=[...].")
    if not within:
        raise BadLabel(f"which is outside the scale from {low:g} to {high:g}. Correct it, or change scale.")
    if len(within) > 1:
        raise BadLabel(f"which could be {within[0]:g} or {within[1]:g}. Write it without a comma, or set scale.")
    return within[0]


def _readings(label: Any) -> list[float]:
    if (text := _plain(label)) in _TRUTHS:
        return [_TRUTHS[text]]
    digits = text.removesuffix("%").rstrip().replace("−", "-")
    if not _NUMBER.fullmatch(digits):
        return []
    spellings = [digits.replace(",", "."), *([digits.replace(",", "")] if _MAY_BE_THOUSANDS.fullmatch(digits) else [])]
    numbers = (float(spelling) / (100 if text.endswith("%") else 1) for spelling in spellings)
    return [number for number in numbers if math.isfinite(number)]


def _plain(label: Any) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split())
