"""The hashed n-gram model: logistic regression on sqrt(count) × IDF, scaled to unit length for each document."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from marin_dagster.core import Context
from marin_dagster.data.quality.configs import HashedNgrams
from marin_dagster.data.quality.words import combine, hash_words, into_buckets

_MOST_ITERATIONS = 200


class _Counts(NamedTuple):
    """An entry for each bucket that occurs in each of `size` documents, in order of document and bucket."""

    size: int
    documents: np.ndarray
    buckets: np.ndarray
    counts: np.ndarray

    def features(self, idf: np.ndarray) -> np.ndarray:
        values = np.sqrt(self.counts) * idf[self.buckets]
        return values / np.sqrt(self.sums(values * values))[self.documents]

    def sums(self, values: np.ndarray) -> np.ndarray:
        # This adds in order, so a document's sum does not depend on where it lies in the array.
        return np.bincount(self.documents, values, self.size)


def _count(config: HashedNgrams, texts: Iterable[str]) -> Iterator[_Counts]:
    bits = config.buckets.bit_length()
    for words in hash_words(texts):
        owners = np.repeat(np.arange(len(words.counts)) << bits, words.counts)
        grams, found = words.hashes, [owners | into_buckets(words.hashes, config.buckets)]
        for shift in range(1, config.order):
            grams = combine(grams[:-1], words.hashes[shift:])
            found.append((owners[shift:] | into_buckets(grams, config.buckets))[owners[shift:] == owners[:-shift]])
        keys, counts = np.unique(np.concatenate(found), return_counts=True)
        yield _Counts(len(words.counts), keys >> bits, keys & ((1 << bits) - 1), counts)


def score(config: HashedNgrams, arrays: Mapping[str, np.ndarray], texts: Sequence[str]) -> np.ndarray:
    sums = [one.sums(one.features(arrays["idf"]) * arrays["weights"][one.buckets]) for one in _count(config, texts)]
    return _sigmoid(np.concatenate(sums) + arrays["bias"])


def fit(ctx: Context, config: HashedNgrams, texts: Iterable[str], labels: np.ndarray) -> dict[str, np.ndarray]:
    """Goes over `texts` twice. Their features are kept on local disk."""
    from scipy.optimize import minimize
    from scipy.sparse import csr_array

    frequency = np.zeros(config.buckets, np.int64)
    for one in _count(config, texts):
        np.add.at(frequency, one.buckets, 1)
    idf = (1 + np.log((1 + len(labels)) / (1 + frequency))).astype(np.float32)

    # Only the buckets that occur get a column, which keeps the optimiser's history small.
    used = np.flatnonzero(frequency)
    column_of, total = np.cumsum(frequency > 0) - 1, int(frequency.sum())
    values = np.memmap(ctx.scratch / "values", np.float64, "w+", shape=total)
    columns = np.memmap(ctx.scratch / "columns", np.int64, "w+", shape=total)
    sizes, start = [np.zeros(1, np.int64)], 0
    for one in _count(config, texts):
        stop = start + len(one.buckets)
        values[start:stop], columns[start:stop], start = one.features(idf), column_of[one.buckets], stop
        sizes.append(np.bincount(one.documents, minlength=one.size))
    matrix = csr_array((values, columns, np.cumsum(np.concatenate(sizes))), shape=(len(labels), len(used)))

    passes = 0

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal passes
        ctx.progress(passes := passes + 1, unit="passes")
        weights, logits = parameters[:-1], matrix @ parameters[:-1] + parameters[-1]
        errors = _sigmoid(logits) - labels
        value = np.sum(np.logaddexp(0, logits) - labels * logits) + config.l2 / 2 * np.sum(weights * weights)
        return value, np.append(matrix.T @ errors + config.l2 * weights, errors.sum())

    options = {"maxiter": _MOST_ITERATIONS, "ftol": 1e-7}
    best = minimize(loss, np.zeros(len(used) + 1), jac=True, method="L-BFGS-B", options=options).x
    weights = np.zeros(config.buckets, np.float32)
    weights[used] = best[:-1]
    return {"weights": weights, "bias": best[-1:].astype(np.float32), "idf": idf}


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
