"""Loss on held-out token caches during a run, on the run's own mesh and in its compute dtype."""

import statistics
from collections.abc import Mapping, Sequence
from functools import partial

import jax
import numpy as np

from marin_dagster.data.cache import TokenCache
from marin_dagster.data.loader import Batch, MixtureLoader
from marin_dagster.training.trainer import Arrays, Trainer


class Validation:
    """The tokens scored depend on the cache, the sequence length and the limit, and not on the seed or batch size."""

    def __init__(
        self, caches: Mapping[str, TokenCache], tokens: int, seq_len: int, trainer: Trainer, size: int
    ) -> None:
        self._loaders = {name: MixtureLoader([(cache, 1)], seq_len=seq_len, seed=0) for name, cache in caches.items()}
        self._most, self._trainer, self._size = max(1, int(tokens) // seq_len), trainer, trainer.pass_size(size)
        self._score = trainer.compile_scoring(self._size)

    def run(self, model: Arrays) -> dict[str, float]:
        """Nats per token in each domain, and their plain mean."""
        losses = {}
        for name, loader in self._loaders.items():
            count = min(self._most, loader.pieces_per_epoch[0])
            loads = (partial(_rows, loader, first, count) for first in range(0, count, self._size))
            sums = [jax.device_get(self._score(model, self._trainer.place(self._size, load))) for load in loads]
            nats, weight = np.sum(sums, axis=0, dtype=np.float64)
            losses[f"validation_loss/{name}"] = float(nats / weight)
        return {"validation_loss": statistics.fmean(losses.values()), **losses}


def _rows(loader: MixtureLoader, first: int, count: int, rows: Sequence[int]) -> Batch:
    """Rows past the end only fill the batch."""
    positions = first + np.asarray(rows)
    batch = loader.rows(np.minimum(positions, count - 1).tolist())
    return batch._replace(loss_weights=batch.loss_weights * (positions < count)[:, None])
