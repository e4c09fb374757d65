"""The order of training data, as pure functions of a position.

Only exact integer arithmetic and BLAKE2b are used, so the order is the same under any version of Python or numpy,
and nothing is stored per sequence.
"""

import hashlib
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from math import lcm

_ROUNDS = 8


def permute(index: int, size: int, key: str) -> int:
    """Where `index` goes in the shuffle of range(size) that `key` picks.

    A Feistel network is a bijection on numbers of 2 * half bits. Applying it until the value falls below `size`
    (cycle walking) keeps it one on range(size).
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for number in range(_ROUNDS):
            left, right = right, (left + _hash(f"{key}/{number}/{right}")) & mask
        index = left << half | right
        if index < size:
            return index


class Interleaving:
    """Deals positions out to components, in proportion to their weights.

    The components are the leaves of a balanced binary tree, and each node splits its positions as evenly as whole
    numbers allow. So in any window, a component's count is within ceil(log2(components)) of its exact share.
    """

    def __init__(self, weights: Sequence[Fraction], key: str) -> None:
        shares = [weight / sum(weights) for weight in weights]
        scale = lcm(*(share.denominator for share in shares))
        self._edges = [0, *accumulate(int(share * scale) for share in shares)]
        # A random phase for each node gives even the rarest component its true chance at every position.
        self._phases = [_hash(f"{key}/{middle}") for middle in range(len(weights))]

    def locate(self, position: int) -> tuple[int, int]:
        """The component at `position`, and how many earlier positions it had."""
        low, high = 0, len(self._phases)
        while high - low > 1:
            middle, went_left, goes_left = self._split(low, high, position)
            if goes_left:
                high, position = middle, went_left
            else:
                low, position = middle, position - went_left
        return low, position

    def counts(self, position: int) -> list[int]:
        """How many of the positions before `position` each component had."""

        def below(low: int, high: int, count: int) -> list[int]:
            if high - low == 1:
                return [count]
            middle, went_left, _ = self._split(low, high, count)
            return below(low, middle, went_left) + below(middle, high, count - went_left)

        return below(0, len(self._phases), position)

    def _split(self, low: int, high: int, position: int) -> tuple[int, int, bool]:
        """A node's middle, how many of its earlier positions went left, and whether this one does."""
        middle = (low + high) // 2
        left, total = self._edges[middle] - self._edges[low], self._edges[high] - self._edges[low]
        went_left, remainder = divmod(position * left + (self._phases[middle] * total >> 64), total)
        return middle, went_left, remainder + left >= total


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")
