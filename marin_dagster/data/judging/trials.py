"""The design and the statistics of an intruder test."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")
SHOWN = 5
_Z = 1.959964


class Trial(NamedTuple):
    home: str
    away: str
    positions: list[int]
    """Of the documents in the dataset, in the order shown."""
    intruder: int
    """Its place among them, from 1."""


def deal(buckets: Mapping[str, Sequence[int]], count: int, seed: int) -> list[Trial]:
    """Buckets and places take turns, so a judge that always says "3" scores chance.

    A bucket's documents are all used before any is used again, which keeps trials as independent as they can be.
    """
    rng, names = random.Random(seed), sorted(buckets)
    homes = _shuffled_again(rng, [name for name in names if len(buckets[name]) >= SHOWN - 1])
    places = _shuffled_again(rng, range(SHOWN))
    decks = {name: _shuffled_again(rng, buckets[name]) for name in names}
    trials = []
    for _ in range(count):
        home, place, members = next(homes), next(places), dict[int, None]()
        away = rng.choice([name for name in names if name != home])
        while len(members) < SHOWN - 1:
            members[next(decks[home])] = None
        positions = list(members)
        positions.insert(place, next(decks[away]))
        trials.append(Trial(home, away, positions, place + 1))
    return trials


def _shuffled_again(rng: random.Random, items: Sequence[T]) -> Iterator[T]:
    while True:
        yield from rng.sample(items, len(items))


def wilson(correct: int, count: int) -> tuple[float, float]:
    """The 95% score interval for a share (Wilson 1927)."""
    centre = (correct + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(correct * (count - correct) / count + _Z**2 / 4) / (count + _Z**2)
    return max(centre - half, 0.0), min(centre + half, 1.0)
