"""Cuts texts into words and hashes them, a quarter of a megabyte at a time.

Stored models depend on every constant here. The rules look at UTF-8 bytes alone, so neither a library nor a new
version of Unicode can change them:

- a word is a run of ASCII letters, digits and two-byte characters (accented Latin, Greek, Cyrillic, Arabic...);
- spaces, tabs and carriage returns only separate;
- any other character is a word by itself: a newline, punctuation, a Chinese, Japanese or Thai character;
- a run of over 24 bytes has no spaces to go by, and gives each of its overlapping four-byte pieces.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

_GROUP_BYTES = 1 << 18  # The arrays of a group stay in the processor's cache.
_LONGEST, _PIECE = 24, 4
_SPACE, _ALONE, _CONTINUATION, _LETTER, _TWO_BYTE_LETTER = range(5)
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)


def _kind(byte: int) -> int:
    if byte < 0x80:
        return _LETTER if bytes([byte]).isalnum() else _SPACE if byte in b" \t\r" else _ALONE
    return _CONTINUATION if byte < 0xC0 else _TWO_BYTE_LETTER if byte < 0xE0 else _ALONE


_KINDS = bytes(map(_kind, range(256)))


class Words(NamedTuple):
    """The words of some neighbouring texts."""

    hashes: np.ndarray
    """uint64, in order."""
    counts: np.ndarray
    """How many belong to each text."""


def hash_words(texts: Iterable[str]) -> Iterator[Words]:
    group, size = [], 0
    for text in texts:
        group.append(text.encode())
        size += len(group[-1])
        if size >= _GROUP_BYTES:
            yield _hash_group(group)
            group, size = [], 0
    if group:
        yield _hash_group(group)


def combine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A hash of two uint64s in order. The multipliers are SplitMix64's."""
    mixed = first * np.uint64(0xBF58476D1CE4E5B9)
    mixed += second
    mixed ^= mixed >> np.uint64(31)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(29)
    return mixed


def into_buckets(hashes: np.ndarray, buckets: int) -> np.ndarray:
    return ((hashes >> np.uint64(32)) * np.uint64(buckets) >> np.uint64(32)).view(np.int64)


def _hash_group(texts: list[bytes]) -> Words:
    data = b" ".join([*texts, b" " * 8])
    starts, sizes = _spans(np.frombuffer(data.translate(_KINDS), np.uint8))
    # The eight bytes from each position, so that hashing takes a step for each word and not for each byte.
    eights = np.ndarray((len(data) - 7,), "<u8", data, strides=(1,))
    hashes = combine(sizes.astype(np.uint64), eights[starts] & _MASKS[np.minimum(sizes, 8)])
    for offset in range(8, _LONGEST, 8):
        longer = np.flatnonzero(sizes > offset)
        rest = eights[starts[longer] + offset] & _MASKS[np.minimum(sizes[longer] - offset, 8)]
        hashes[longer] = combine(hashes[longer], rest)
    stops = np.searchsorted(starts, np.cumsum([len(text) + 1 for text in texts]))
    return Words(hashes, np.diff(stops, prepend=0))


def _spans(kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each word's first byte and size."""
    in_run = kinds >= _LETTER
    in_run[1:] |= kinds[:-1] == _TWO_BYTE_LETTER
    is_edge = kinds != _CONTINUATION
    is_edge[1:] &= ~(in_run[1:] & in_run[:-1])
    edges = np.flatnonzero(is_edge)
    words = np.flatnonzero(kinds[edges] != _SPACE)
    starts = edges[words]
    sizes = edges[words + 1] - starts
    if (is_long := sizes > _LONGEST).any():
        pieces = np.where(is_long, sizes - _PIECE + 1, 1)
        starts = np.repeat(starts - (np.cumsum(pieces) - pieces), pieces) + np.arange(pieces.sum())
        sizes = np.repeat(np.where(is_long, _PIECE, sizes), pieces)
    return starts, sizes
