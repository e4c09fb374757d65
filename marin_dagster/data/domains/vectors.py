"""Unit vectors in fixed point.

Their entries are whole numbers and their length is about 2^11, so every partial sum of a dot product is a whole number
below 2^24, which float32 holds exactly. BLAS may then add in any order, on any number of threads, in any batch.
"""

import numpy as np

LENGTH = 1 << 11
ONE = LENGTH**2
"""The similarity of a vector to itself."""


def unit(rows: np.ndarray) -> np.ndarray:
    """Scales each row to `LENGTH` and rounds it, as float32. A row of zeros stays."""
    rows = rows.astype(np.float64)
    peaks = np.abs(rows).max(axis=1, keepdims=True)
    # Rounding first makes the sum of squares exact too.
    rows = np.rint(rows / np.where(peaks > 0, peaks, 1) * (1 << 16))
    lengths = np.sqrt(np.square(rows).sum(axis=1, keepdims=True))
    return np.rint(rows * LENGTH / np.maximum(lengths, 1)).astype(np.float32)


def similarities(vectors: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Cosines in units of 1/`ONE`, as int32: a row for each vector and a column for each centre."""
    return (vectors.astype(np.float32, copy=False) @ centres.astype(np.float32, copy=False).T).astype(np.int32)


def blocks(vectors: np.ndarray, centres: np.ndarray) -> list[np.ndarray]:
    """Runs of vectors whose similarities take a few megabytes."""
    step = max(1, (1 << 21) // len(centres))
    return [vectors[start : start + step] for start in range(0, len(vectors), step)]
