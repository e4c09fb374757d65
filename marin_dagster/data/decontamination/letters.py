"""A text as its letters and digits alone, a byte for each. Case, punctuation and line breaks so make no difference."""

import numpy as np

from marin_dagster.data.dedup.words import LETTER, SOLO, fold, spelled_out

_OTHERS = bytes(range(LETTER))
_DENSE = frozenset([*fold("0123456789"), *range(SOLO, 256)])


def letters(text: str) -> bytes:
    return fold(text).translate(None, _OTHERS)


def is_dense(stream: bytes) -> bool:
    """Whether it has a digit, or a Chinese or Japanese character. Those say more than a letter does."""
    return not _DENSE.isdisjoint(stream)


class Places:
    """Leads from a span of `letters(text)` back to the text."""

    def __init__(self, text: str) -> None:
        codes = fold(text)
        self._text = text if len(codes) == len(text) else spelled_out(text)
        self._codes = b"\0" + codes + b"\0"
        self._places = np.flatnonzero(np.frombuffer(codes, np.uint8) >= LETTER)

    def are_whole_words(self, start: int, stop: int) -> bool:
        edges = (self._places[start], self._places[stop - 1] + 1)
        return not any(all(LETTER <= code < SOLO for code in self._codes[edge : edge + 2]) for edge in edges)

    def excerpt(self, start: int, stop: int, margin: int) -> str:
        first, last = max(self._places[start] - margin, 0), self._places[stop - 1] + 1 + margin
        return "…" * bool(first) + self._text[first:last] + "…" * bool(last < len(self._text))
