"""MinHash signatures and their LSH bands.

One hash of each shingle is enough (Li, Owen and Zhang's one-permutation hashing): its top bits choose one of 128
bins, and a signature is each bin's least value. An empty bin borrows from the first filled one in an order of its
own, which keeps the chance of a match equal to the Jaccard similarity (Shrivastava's densification).
"""

from collections.abc import Sequence

import numpy as np

from marin_dagster.data.dedup.words import SHINGLE_WORDS, Words, mix
from marin_dagster.data.documents import runs

BINS = 128
_BIN_SHIFT = np.uint64(57)
_EMPTY = np.uint64(2**64 - 1)
# The share of pairs right at the threshold that must meet in some band.
_LEAST_RECALL = 0.985
# Arrays for this much text stay in a core's cache.
_CHUNK_CHARACTERS = 1 << 18


def numbered_hashes(count: int) -> np.ndarray:
    """[count] uint64 that look random, and are the same everywhere."""
    return mix(mix(mix(np.arange(1, count + 1, dtype=np.uint64))))


_LENDERS = numbered_hashes(BINS * BINS).reshape(BINS, BINS).argsort(axis=1, kind="stable").T.copy()


def band_rows(threshold: float) -> int:
    """The longest bands, which bring the fewest strangers together, that still find pairs at the threshold."""
    fitting = (rows for rows in range(16, 1, -1) if 1 - (1 - threshold**rows) ** (BINS // rows) >= _LEAST_RECALL)
    return next(fitting, 1)


def signatures(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the texts that have a shingle, and [those, BINS] uint64."""
    table = np.full((len(texts), BINS), _EMPTY)
    for run in runs([*map(len, texts)], _CHUNK_CHARACTERS):
        words = Words(texts[run.start : run.stop])
        shingles = words.shingles
        spanning = (words.offsets[1:, None] - np.arange(1, SHINGLE_WORDS)).ravel()
        shingles[spanning[(spanning >= 0) & (spanning < len(shingles))]] = _EMPTY
        cells = np.repeat(np.arange(run.start, run.stop) * BINS, np.diff(words.offsets))[: len(shingles)]
        cells += (shingles >> _BIN_SHIFT).view(np.int64)
        np.minimum.at(table.reshape(-1), cells, shingles)
    signed = np.flatnonzero((table != _EMPTY).any(axis=1))
    return signed, _densified(table[signed])


def _densified(table: np.ndarray) -> np.ndarray:
    filled = table.copy()
    rows, bins = np.nonzero(table == _EMPTY)
    for lenders in _LENDERS:
        if not len(rows):
            break
        filled[rows, bins] = values = table[rows, lenders[bins]]
        rows, bins = rows[values == _EMPTY], bins[values == _EMPTY]
    return filled


def band_keys(table: np.ndarray, rows: int) -> np.ndarray:
    """[texts, bands] uint64. Two texts have a key in common where their signatures agree on a whole band."""
    bands = BINS // rows
    keys = np.tile(numbered_hashes(bands), (len(table), 1))
    for row in range(rows):
        keys = mix(mix(keys) + table[:, row * bands : (row + 1) * bands])
    return keys
