"""Turns texts into fixed-point unit vectors. A text's vector depends on that text alone."""

import functools
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from marin_dagster.core import UserError
from marin_dagster.data.domains.terms import BITS, count_terms
from marin_dagster.data.domains.vectors import unit

_VOCABULARY = 1 << 15
_POWER_ITERATIONS = 3
_OVERSAMPLING = 16
# 8 (1 + ln n) for a term that occurs n times. Whole weights make a document's sum exact.
_WEIGHTS = np.rint(8 * (1 + np.log(np.maximum(np.arange(256), 1))))


@dataclass(frozen=True, eq=False)
class TermEmbedder:
    """Hashed TF-IDF, projected on a sample's leading singular vectors."""

    hashes: np.ndarray
    projection: np.ndarray
    """A row of int16 for each hash, with the inverse document frequency folded in."""

    @classmethod
    def fit(cls, counts: sparse.csr_array, dimensions: int, seed: int) -> "TermEmbedder":
        frequencies = np.bincount(counts.indices, minlength=1 << BITS)
        # A term of one document relates it to no other.
        shared = np.flatnonzero(frequencies > 1)
        hashes = np.sort(shared[np.argsort(-frequencies[shared], kind="stable")[:_VOCABULARY]]).astype(np.int32)
        if not len(hashes):
            raise UserError("No two sampled documents share a word, so there are no domains to find. Add documents.")
        rarity = np.log((counts.shape[0] + 1) / frequencies[hashes])
        matrix = _weighted(counts, _columns(hashes), len(hashes))
        matrix.data *= rarity[matrix.indices]
        matrix.data /= np.repeat(np.sqrt(matrix.power(2).sum(axis=1)), np.diff(matrix.indptr))
        projection = _singular_vectors(matrix, dimensions, seed) * rarity[:, None]
        return cls(hashes, np.rint(projection * (32767 / np.abs(projection).max())).astype(np.int16))

    @functools.cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        return _columns(self.hashes), self.projection.astype(np.float64)

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        columns, projection = self._tables
        return unit(_weighted(count_terms(texts), columns, len(projection)) @ projection)


def _columns(hashes: np.ndarray) -> np.ndarray:
    columns = np.full(1 << BITS, -1, np.int32)
    columns[hashes] = np.arange(len(hashes))
    return columns


def _weighted(counts: sparse.csr_array, columns: np.ndarray, width: int) -> sparse.csr_array:
    found = columns[counts.indices]
    known = np.flatnonzero(found >= 0)
    arrays = (_WEIGHTS.take(counts.data[known], mode="clip"), found[known], np.searchsorted(known, counts.indptr))
    return sparse.csr_array(arrays, shape=(counts.shape[0], width))


def _singular_vectors(matrix: sparse.csr_array, count: int, seed: int) -> np.ndarray:
    """The leading right singular vectors as columns, by randomised subspace iteration.

    scikit-learn's would do, but its random draws and defaults may move between releases, and digests with them.
    """
    width = min(count + _OVERSAMPLING, *matrix.shape)
    with threadpool_limits(1):
        right = np.random.RandomState(seed).standard_normal((matrix.shape[1], width))
        for _ in range(_POWER_ITERATIONS):
            right = matrix.T @ np.linalg.qr(matrix @ right)[0]
        squares, rotation = (found[..., ::-1][..., :count] for found in np.linalg.eigh(right.T @ right))
        real = squares > squares[0] * 1e-9
        vectors = right @ (rotation[:, real] / np.sqrt(squares[real]))
    return vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(vectors.shape[1])])


@dataclass(frozen=True, eq=False)
class StaticEmbedder:
    """The mean of a model2vec model's token vectors."""

    files: Mapping[str, bytes]

    @functools.cached_property
    def _model(self) -> Any:
        try:
            from model2vec import StaticModel
        except ImportError:
            raise UserError(
                "A static embedding model needs the `embeddings` extra: pip install 'marin-dagster[embeddings]'."
            ) from None
        with tempfile.TemporaryDirectory() as folder:
            for name, data in self.files.items():
                (Path(folder) / name).write_bytes(data)
            try:
                return StaticModel.from_pretrained(folder)
            except Exception as error:
                raise UserError(
                    f"model2vec cannot load the embedding model ({type(error).__name__}: {error}). "
                    "Give a static model, such as minishlab/potion-base-8M."
                ) from error

    def __getstate__(self) -> dict[str, Any]:
        return {"files": self.files}

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        vectors = self._model.encode(list(texts), max_length=None)
        if not np.isfinite(vectors).all():
            raise UserError("The embedding model gave a vector that is not finite. Check its model.safetensors.")
        return unit(vectors)


Embedder = TermEmbedder | StaticEmbedder
