"""Finds patterns in texts, with array arithmetic on their letters.

A pattern is indexed by windows of 16 letters, one at every eighth, and a text is looked up at every letter. Hits that
agree on where the pattern would begin are one occurrence, scored by the share of the pattern's windows that it has.
A short pattern has too few windows for that to mean much, so it must be there whole, and is compared byte by byte.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from marin_dagster.data.decontamination.letters import Places, letters
from marin_dagster.data.documents import runs

LEAST_LETTERS = _STRIDE = 8
LEAST_PARTIAL_LETTERS = 64
"""About 13 words. No fewer count as a part of an item."""

# A window that occurs more often than this among the patterns is from a template.
_MOST_USES = 8
# How many letters may be put in or left out between two hits of one occurrence.
_DRIFT = 64
# Below this, a pattern could be the middle of other words or numbers.
_BOUNDED_LETTERS = 32
_CHUNK_LETTERS = 1 << 17
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Found(NamedTuple):
    text: int
    pattern: int
    score: float
    start: int
    stop: int
    """Among the text's letters."""


class Index:
    def __init__(self, patterns: Sequence[bytes], threshold: float) -> None:
        self._patterns, self._threshold = patterns, threshold
        sizes = np.array([*map(len, patterns)], np.int64)
        numbers = {16: np.flatnonzero(sizes >= 16), 8: np.flatnonzero(sizes < 16)}
        self._tables = [_Table(width, own, patterns) for width, own in numbers.items() if len(own)]

    def search(self, texts: Sequence[str]) -> Iterator[Found]:
        """The best occurrence of each pattern in each text, in order of text and pattern."""
        streams = [letters(text) for text in texts]
        for run in runs([*map(len, streams)], _CHUNK_LETTERS):
            own = streams[run.start : run.stop]
            joined, starts = b"\0".join(own), np.cumsum([0, *(len(stream) + 1 for stream in own)])
            best: dict[tuple[int, int], Found] = {}
            for table in self._tables:
                for number, pattern, windows, of, start, stop in table.occurrences(joined, starts, self._threshold):
                    text = run.start + number
                    found: Found | None = Found(text, pattern, windows / of, start, stop)
                    if (windows + 1) * _STRIDE < LEAST_PARTIAL_LETTERS:
                        found = best.get((text, pattern)) or self._whole(text, texts[text], streams[text], pattern)
                    if found and found.score >= best.get((text, pattern), found).score:
                        best[text, pattern] = found
            yield from (best[key] for key in sorted(best))

    def _whole(self, number: int, text: str, stream: bytes, pattern: int) -> Found | None:
        wanted, start, places = self._patterns[pattern], -1, None
        while (start := stream.find(wanted, start + 1)) >= 0:
            stop = start + len(wanted)
            if len(wanted) >= _BOUNDED_LETTERS or (places := places or Places(text)).are_whole_words(start, stop):
                return Found(number, pattern, 1.0, start, stop)
        return None


def _keys(stream: bytes, width: int, start: int = 0, stop: int | None = None) -> np.ndarray:
    """uint64: a hash of the window at each letter from `start` to `stop`. Its high bits are the good ones."""
    stream = stream[start : None if stop is None else stop + width - 1]
    if len(stream) < width:
        return np.zeros(0, np.uint64)
    keys = np.ndarray(len(stream) - 7, "<u8", stream, strides=(1,)) * _ODD
    if width == 16:
        keys = (keys[:-8] >> np.uint64(29) ^ keys[:-8]) * _ODD + keys[8:]
    return keys


class _Table:
    """The windows of some patterns, sorted by key, behind a filter that turns away most of a text's at a glance."""

    def __init__(self, width: int, numbers: np.ndarray, patterns: Sequence[bytes]) -> None:
        sizes = np.array([len(patterns[number]) for number in numbers])
        counts = -((width - sizes) // _STRIDE) + 1
        owners, firsts = np.repeat(np.arange(len(sizes)), counts), counts.cumsum() - counts
        offsets = np.minimum((np.arange(len(owners)) - firsts[owners]) * _STRIDE, sizes[owners] - width)
        keys = np.empty(len(owners), np.uint64)
        for run in runs(sizes.tolist(), _CHUNK_LETTERS):
            own = slice(firsts[run.start], firsts[run.stop - 1] + counts[run.stop - 1])
            starts = sizes[run.start : run.stop].cumsum() - sizes[run.start : run.stop]
            stream = b"".join(patterns[number] for number in numbers[run.start : run.stop])
            keys[own] = _keys(stream, width)[starts[owners[own] - run.start] + offsets[own]]

        _, inverse, uses = np.unique(keys, return_inverse=True, return_counts=True)
        kept = uses[inverse] <= _MOST_USES
        kept[np.lexsort((uses[inverse], owners))[firsts]] = True  # Each pattern keeps its rarest, however common.
        order = np.flatnonzero(kept)[keys[kept].argsort(kind="stable")]
        self._width, self._keys, self._offsets = width, keys[order], offsets[order]
        self._patterns = numbers[owners[order]]
        self._windows = np.bincount(self._patterns)
        bits = min(len(order).bit_length() + 6, 28)
        self._shift, self._filter = np.uint64(64 - bits), np.zeros(1 << bits, bool)
        self._filter[self._keys >> self._shift] = True

    def occurrences(self, joined: bytes, starts: np.ndarray, threshold: float) -> Iterator[tuple[int, ...]]:
        """Text, pattern, windows found, of how many, start and stop. `starts` is where each text begins."""
        places, entries = self._hits(joined)
        if not len(places):
            return iter(())
        texts = starts.searchsorted(places, side="right") - 1
        places, patterns = places - starts[texts], self._patterns[entries]
        origins = places - self._offsets[entries]
        order = np.lexsort((origins, patterns, texts))
        texts, patterns, places, entries = texts[order], patterns[order], places[order], entries[order]
        is_first = np.r_[True, (np.diff(texts) != 0) | (np.diff(patterns) != 0) | (np.diff(origins[order]) > _DRIFT)]
        firsts = np.flatnonzero(is_first)
        found = np.bincount(np.unique((is_first.cumsum() - 1) * len(self._keys) + entries) // len(self._keys))
        of = self._windows[patterns[firsts]]
        is_long = (found + 1) * _STRIDE >= LEAST_PARTIAL_LETTERS
        spans = np.minimum.reduceat(places, firsts), np.maximum.reduceat(places, firsts) + self._width
        rows = np.stack([texts[firsts], patterns[firsts], found, of, *spans], axis=1)
        return map(tuple, rows[(found == of) | (is_long & (found >= threshold * of))].tolist())

    def _hits(self, stream: bytes) -> tuple[np.ndarray, np.ndarray]:
        """Places in the stream, and the entry that each matches."""
        places, entries = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for start in range(0, len(stream), _CHUNK_LETTERS):
            keys = _keys(stream, self._width, start, start + _CHUNK_LETTERS)
            passed = np.flatnonzero(self._filter.take((keys >> self._shift).view(np.int64)))
            firsts = self._keys.searchsorted(keys[passed])
            counts = self._keys.searchsorted(keys[passed], side="right") - firsts
            places.append(np.repeat(passed + start, counts))
            entries.append(np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum()))
        return np.concatenate(places), np.concatenate(entries)
