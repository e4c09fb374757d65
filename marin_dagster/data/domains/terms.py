"""Finds and counts the terms of many texts at once. A term is a word, or two neighbours in a script without spaces.

The character classes and the hash are spelled out here, because a stored model must read text in the same way under
every later Unicode table and library.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from marin_dagster.data.documents import runs

BITS = 22
_GAP, _LETTER, _UNSPACED = range(3)
# Later ranges win. Digits, punctuation, symbols and emoji separate terms.
_CLASSES = {
    _LETTER: "41-5A 61-7A C0-D6 D8-F6 F8-60B 620-65F 66E-6D3 6D5-963 970-1FFF 2C00-2DFF A000-FDFF FE70-FEFC",
    # Thai and Lao, Tibetan, Myanmar, Khmer, kana and Han.
    _UNSPACED: "E01-EFF F40-FBC 1000-109F 1780-17D3 3041-30FA 30FC-30FF 3400-9FFF F900-FAFF FF66-FF9F 20000-3FFFF",
}
# The capitals of Latin-1, Greek and Cyrillic, by their distance from the small letters.
_CAPITALS = {32: "41-5A C0-D6 D8-DE 391-3A9 410-42F", 80: "400-40F"}
_MIX = np.uint64(0x9E3779B97F4A7C15)
_LONGEST = 32
# Work arrays of this many characters stay in the processor's cache.
_CHUNK = 1 << 17


def _ranges(spelled: str) -> Iterator[slice]:
    for first, last in (one.split("-") for one in spelled.split()):
        yield slice(int(first, 16), int(last, 16) + 1)


@functools.cache
def _tables() -> tuple[np.ndarray, np.ndarray]:
    classes, small = np.zeros(0x110000, np.uint8), np.arange(0x110000, dtype=np.uint32)
    for kind, spelled in _CLASSES.items():
        for codes in _ranges(spelled):
            classes[codes] = kind
    for distance, spelled in _CAPITALS.items():
        for codes in _ranges(spelled):
            small[codes] += distance
    return classes, small


def _scan(text: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each term's start, stop and hash. The text begins and ends with a space."""
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32).astype(np.intp)
    classes, small = (table.take(codes) for table in _tables())
    letters, unspaced = classes == _LETTER, classes == _UNSPACED
    edges = np.flatnonzero(letters[1:] != letters[:-1]) + 1
    starts, stops = edges[::2], edges[1::2]
    words = (stops - starts > 1) & (stops - starts <= _LONGEST)
    pairs = np.flatnonzero(unspaced[1:] & unspaced[:-1])
    starts, stops = np.concatenate([starts[words], pairs]), np.concatenate([stops[words], pairs + 2])

    # A term's hash is the sum of its pairs' hashes, the spaces around a word included, so one running sum serves all.
    small[classes == _GAP] = 0
    links = (small[:-1].astype(np.uint64) << np.uint64(21) | small[1:]) * _MIX
    links ^= links >> np.uint64(32)
    links *= _MIX
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(links)])
    count = len(starts) - len(pairs)
    hashes = np.concatenate([sums[stops[:count]] - sums[starts[:count] - 1], links[pairs]])
    return starts, stops, (hashes >> np.uint64(64 - BITS)).astype(np.int64)


def count_terms(texts: Sequence[str]) -> sparse.csr_array:
    """A row for each text and a column for each hash."""
    found = []
    for run in runs([len(text) for text in texts], _CHUNK):
        own = texts[run.start : run.stop]
        starts, _, hashes = _scan(f" {' '.join(own)} ")
        rows = np.searchsorted(np.cumsum([len(text) + 1 for text in own]), starts) + run.start
        found.append(np.unique(rows << BITS | hashes, return_counts=True))
    cells, counts = map(np.concatenate, zip(*found, strict=True))
    ends = np.searchsorted(cells, np.arange(len(texts) + 1) << BITS)
    arrays = (counts, cells & ((1 << BITS) - 1), ends)
    return sparse.csr_array(tuple(array.astype(np.int32) for array in arrays), shape=(len(texts), 1 << BITS))


def spell_terms(text: str) -> set[str]:
    text = f" {text} "
    starts, stops, _ = _scan(text)
    return {text[start:stop].lower() for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)}
