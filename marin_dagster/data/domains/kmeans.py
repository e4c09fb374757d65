"""Spherical k-means with a limit on a cluster's size, in exact arithmetic.

The limit is kept by offsets: a vector joins the cluster with the highest similarity less that cluster's offset. So a
new document is assigned by itself, and clusters that have room keep an offset of 0.
"""

import numpy as np
from scipy import sparse

from marin_dagster.data.domains.vectors import ONE, blocks, similarities, unit

# More equal vectors than a cluster may hold would be passed around for ever.
_MOST_ROUNDS = 2000
_JOINT_ROUNDS = 4


def balance(
    scores: np.ndarray, limit: int, least_rise: int = 16, rounds: int = _MOST_ROUNDS
) -> tuple[np.ndarray, np.ndarray]:
    """Offsets under which no column is the best of more than `limit` rows, and each row's column.

    As in an auction, a full column's offset rises as far as it can while `limit` rows still prefer it. If the limit
    cannot be met, the most even round is returned.
    """
    offsets, labels = np.zeros(scores.shape[1], np.int32), scores.argmax(axis=1)
    best = (len(scores) + 1, offsets, labels)
    for number in range(1, rounds + 1):
        sizes = np.bincount(labels, minlength=len(offsets))
        if sizes.max() < best[0]:
            best = (int(sizes.max()), offsets.copy(), labels.copy())
        if sizes.max() <= limit:
            break
        # Full columns can pass a row back and forth in tiny steps, so now and then they all rise together.
        together = number % _JOINT_ROUNDS == 0 and sizes.min() < limit
        for columns in [np.flatnonzero(sizes >= limit)] if together else np.flatnonzero(sizes > limit)[:, None]:
            rows = np.flatnonzero(np.isin(labels, columns))
            others = scores[rows] - offsets
            own, others[:, columns] = others.max(axis=1), np.iinfo(np.int32).min
            margins, excess = own - others.max(axis=1), len(rows) - limit * len(columns)
            offsets[columns] += max(np.partition(margins, excess)[excess], least_rise)
            labels[rows] = (scores[rows] - offsets).argmax(axis=1)
        offsets -= offsets.min()
    return best[1:]


def kmeans(
    vectors: np.ndarray, count: int, limit: int | None, *, seed: int, restarts: int, iterations: int
) -> tuple[np.ndarray, np.ndarray]:
    """The centres and labels of the restart whose vectors are the most similar to their centres."""
    runs = (
        _lloyd(vectors, _spread(vectors, count, np.random.RandomState([seed, restart])), limit, iterations)
        for restart in range(restarts)
    )
    return max(runs, key=lambda run: run[0])[1:]


def _spread(vectors: np.ndarray, count: int, random: np.random.RandomState) -> np.ndarray:
    """k-means++: each centre is drawn in proportion to its squared distance from the nearest so far."""
    chosen, distances = [], np.where(vectors.any(axis=1), 2 * ONE, 0).astype(np.int64)
    for _ in range(count):
        sums = np.cumsum(distances)
        chosen.append(min(int(np.searchsorted(sums, random.random_sample() * sums[-1], "right")), len(vectors) - 1))
        distances = np.clip(ONE - similarities(vectors, vectors[chosen[-1:]])[:, 0], 0, distances)
        distances[chosen[-1]] = 0
    return vectors[chosen]


def _lloyd(
    vectors: np.ndarray, centres: np.ndarray, limit: int | None, iterations: int
) -> tuple[int, np.ndarray, np.ndarray]:
    count, rows, wide = len(centres), np.arange(len(vectors)), vectors.astype(np.float64)
    labels = np.full(len(vectors), -1)
    for _ in range(iterations):
        before = labels
        if limit is None:
            labels = np.concatenate([similarities(block, centres).argmax(axis=1) for block in blocks(vectors, centres)])
        else:
            # Coarse offsets are quick, and good enough to steer the centres.
            _, labels = balance(similarities(vectors, centres), limit, least_rise=ONE >> 9, rounds=50)
        sums = sparse.csr_array((np.ones(len(rows)), (labels, rows)), shape=(count, len(rows))) @ wide
        centres = unit(sums)
        if len(empty := np.flatnonzero(~centres.any(axis=1))):
            fits = np.where(vectors.any(axis=1), np.einsum("ij,ij->i", vectors, centres[labels]), 2 * ONE)
            centres[empty] = vectors[np.argsort(fits, kind="stable")[: len(empty)]]
        if np.array_equal(before, labels):
            break
    return int((sums * centres).sum()), centres, labels


def merge(centres: np.ndarray, sizes: np.ndarray, count: int, limit: int) -> np.ndarray:
    """Each centre's group, from 0 to count - 1, by average linkage on cosines.

    Plain linkage ends with one giant and some outliers, so two groups do not merge if their `sizes` would pass
    `limit`. When no pair fits, the two smallest merge.
    """
    totals = similarities(centres, centres).astype(np.float64)
    groups, members, sizes = np.arange(len(centres)), np.ones(len(centres)), sizes.astype(np.float64)
    partners, links = np.zeros(len(centres), np.intp), np.zeros(len(centres))

    def choose_partner(group: int) -> None:
        means = np.where(sizes + sizes[group] <= limit, totals[group] / (members * members[group]), -np.inf)
        means[group] = -np.inf
        partners[group], links[group] = means.argmax(), means.max()

    for group in range(len(centres)):
        choose_partner(group)
    for _ in range(len(centres) - count):
        kept = int(links.argmax())
        kept, gone = (kept, partners[kept]) if links[kept] > -np.inf else np.argsort(sizes, kind="stable")[:2]
        totals[kept] += totals[gone]
        totals[:, kept] = totals[kept]
        members[kept] += members[gone]
        sizes[kept] += sizes[gone]
        groups[groups == gone], sizes[gone], links[gone] = kept, np.inf, -np.inf
        for group in {kept, *np.flatnonzero(((partners == kept) | (partners == gone)) & (links > -np.inf))}:
            choose_partner(group)
    return np.unique(groups, return_inverse=True)[1]
