"""How well scores agree with labels, overall and within sources. A figure that is not defined is None."""

from typing import Any

import numpy as np
import polars as pl

_MOST_LISTED = 200


def auc(scores: np.ndarray, labels: np.ndarray) -> float | None:
    """The chance that a good document outscores a bad one, with ties counted half. Good is a label of 0.5 or more."""
    is_good = labels >= 0.5
    if not (pairs := _pairs(labels)):
        return None
    return float((_ranks(scores)[is_good].sum() - is_good.sum() * (is_good.sum() + 1) / 2) / pairs)


def spearman(scores: np.ndarray, labels: np.ndarray) -> float | None:
    if np.ptp(scores) == 0 or np.ptp(labels) == 0:
        return None
    return float(np.corrcoef(_ranks(scores), _ranks(labels))[0, 1])


def agreement(scores: np.ndarray, labels: np.ndarray, sources: np.ndarray) -> dict[str, Any]:
    names, codes, counts = np.unique(sources, return_inverse=True, return_counts=True)
    members = np.split(np.argsort(codes, kind="stable"), np.cumsum(counts)[:-1])
    pairs = [(size, rows) for rows in members if (size := _pairs(labels[rows]))]
    won = sum(size * (auc(scores[rows], labels[rows]) or 0) for size, rows in pairs)
    listed = sorted(np.argsort(-counts, kind="stable")[:_MOST_LISTED])
    return {
        **_figures(scores, labels),
        "within_source_auc": won / sum(size for size, _ in pairs) if pairs else None,
        "source_only_auc": _source_only_auc(labels, codes),
        "labelled_sources": {names[code]: _figures(scores[members[code]], labels[members[code]]) for code in listed},
    }


def _figures(scores: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    return {"labelled": len(labels), "auc": auc(scores, labels), "spearman": spearman(scores, labels)}


def _source_only_auc(labels: np.ndarray, codes: np.ndarray) -> float | None:
    """Of guessing the mean label of a document's source. Each half is guessed from the other, or tiny sources win."""
    in_first = np.zeros(len(labels), bool)
    # Shuffled within each source, since a file may list good and bad in turn.
    in_first[np.lexsort((np.random.default_rng(0).random(len(codes)), codes))[::2]] = True
    found = []
    for known in (in_first, ~in_first):
        if known.any() and _pairs(labels[~known]):
            counts = np.bincount(codes[known], minlength=codes.max() + 1)
            sums = np.bincount(codes[known], labels[known], len(counts))
            means = np.where(counts > 0, sums / np.maximum(counts, 1), labels[known].mean())
            found.append(auc(means[codes[~known]], labels[~known]) or 0)
    return float(np.mean(found)) if found else None


def _pairs(labels: np.ndarray) -> int:
    good = int((labels >= 0.5).sum())
    return good * (len(labels) - good)


def _ranks(values: np.ndarray) -> np.ndarray:
    # scipy.stats takes longer to import than a small job takes to run.
    return pl.Series(values).rank().to_numpy()
