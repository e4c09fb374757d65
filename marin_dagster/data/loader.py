"""Packed training sequences from a weighted mixture of token caches.

A document's segment opens with the token that scoring conditions on: its BOS, or without one the EOS before it.
So the first token of a text is trained in the context in which it is later scored.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real
from typing import NamedTuple

import numpy as np

from marin_dagster.core import UserError
from marin_dagster.data.cache import TokenCache, read_ranges
from marin_dagster.data.order import Interleaving, permute


class Batch(NamedTuple):
    """Each is [sequences, seq_len]. Segment ids count up from 0 along a sequence."""

    tokens: np.ndarray  # int32
    targets: np.ndarray  # int32
    segment_ids: np.ndarray  # int32
    loss_weights: np.ndarray  # float32


class MixtureLoader:
    """The sequence at any position is a pure function of the caches' digests, the weights, `seq_len` and `seed`.

    Each cache is cut into sequences of `seq_len` targets, and gives every one once per epoch, in a new order.
    """

    def __init__(self, components: Sequence[tuple[TokenCache, float]], *, seq_len: int, seed: int) -> None:
        if seq_len < 1 or seq_len % 1:
            raise UserError(f"seq_len is {seq_len!r}. Use a whole number of at least 1.")
        self.seq_len, self.seed = int(seq_len), int(seed)
        merged = _merge(components)
        self.caches = [cache for cache, _ in merged]
        weights = [weight for _, weight in merged]
        self.weights = [float(weight / sum(weights)) for weight in weights]
        self._interleaving = Interleaving(weights, f"{self.seed}/mixture")

        first = self.caches[0]
        self._bos_id, self._eos_id = first.bos_id, first.eos_id
        # Without BOS, the stream is read as if an EOS came before it, so its first document has a context too.
        self._lead = int(first.bos_id is None)
        self.sequences_per_epoch = [(cache.num_tokens + self._lead - 1) // self.seq_len for cache in self.caches]
        for cache, sequences in zip(self.caches, self.sequences_per_epoch, strict=True):
            if cache.tokenizer_digest != first.tokenizer_digest:
                raise UserError(f"{first.name} and {cache.name} have different tokenizers. Tokenize both with one.")
            if sequences == 0:
                raise UserError(
                    f"{cache.name} has {cache.num_tokens} tokens, too few for one sequence of {self.seq_len}. "
                    "Add text to it, shorten the sequences or leave it out of the mixture."
                )

    def locate(self, position: int) -> tuple[int, int]:
        """The index into `caches` and the number of the sequence in that cache, for one position."""
        component, drawn = self._interleaving.locate(position)
        size = self.sequences_per_epoch[component]
        epoch, index = divmod(drawn, size)
        return component, permute(index, size, f"{self.seed}/{self.caches[component].digest}/{epoch}")

    def batch(self, start: int, count: int) -> Batch:
        """The sequences at positions start to start + count."""
        if start < 0 or count < 0:
            raise ValueError(f"start and count must not be negative, but are {start} and {count}.")
        ranges = []
        for component, sequence in map(self.locate, range(start, start + count)):
            first = sequence * self.seq_len - self._lead
            ranges.append((self.caches[component], max(first, 0), first + self.seq_len + 1))
        windows = np.full((count, self.seq_len + 1), self._eos_id, np.int32)
        for window, read in zip(windows, read_ranges(ranges), strict=True):
            window[-len(read) :] = read

        tokens, targets = windows[:, :-1].copy(), windows[:, 1:].copy()
        # Tokenize guarantees that text never holds a marker, so the markers are the document boundaries.
        opens = tokens == (self._eos_id if self._bos_id is None else self._bos_id)
        opens[:, 0] = False
        # A BOS belongs to the next document, and is never predicted.
        trained = np.ones(targets.shape, bool) if self._bos_id is None else targets != self._bos_id
        return Batch(tokens, targets, np.cumsum(opens, axis=1, dtype=np.int32), trained.astype(np.float32))


def _merge(components: Sequence[tuple[TokenCache, float]]) -> list[tuple[TokenCache, Fraction]]:
    """The components that have weight, in order of digest, with equal caches as one."""
    merged: dict[str, tuple[TokenCache, Fraction]] = {}
    for cache, weight in components:
        if isinstance(weight, bool) or not isinstance(weight, Real) or not math.isfinite(weight) or weight < 0:
            raise UserError(f"The weight of {cache.name} is {weight!r}. Use a finite number of at least 0.")
        if weight > 0:
            _, so_far = merged.get(cache.digest, (cache, Fraction(0)))
            # Read as a decimal, 0.1 : 0.3 is exactly 1 : 3.
            merged[cache.digest] = (cache, so_far + Fraction(repr(float(weight))))
    if not merged:
        raise UserError("The mixture is empty. Give at least one token cache a weight above 0.")
    return [merged[digest] for digest in sorted(merged)]
