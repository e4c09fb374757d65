"""How many sequences each step of a run has."""

from collections.abc import Mapping
from typing import NamedTuple


class _Stretch(NamedTuple):
    first_step: int
    size: int
    sequences_before: int


class BatchSchedule:
    """`sizes[n]` is the batch size once n steps have been taken. Everywhere, `taken` counts finished steps."""

    def __init__(self, sizes: Mapping[int, int]) -> None:
        self.sizes = {int(step): int(size) for step, size in sorted(sizes.items())}
        self._stretches: list[_Stretch] = []
        for step, size in self.sizes.items():
            self._stretches.append(_Stretch(step, size, self.sequences(step) if step else 0))

    def size(self, taken: int) -> int:
        """Of the next step."""
        return self._stretch(taken).size

    def sequences(self, taken: int) -> int:
        stretch = self._stretch(taken)
        return stretch.sequences_before + (taken - stretch.first_step) * stretch.size

    def steps_within(self, sequences: int) -> int:
        """The most whole steps that need no more sequences than that."""
        stretch = [one for one in self._stretches if one.sequences_before <= sequences][-1]
        return stretch.first_step + (sequences - stretch.sequences_before) // stretch.size

    def steps_reaching(self, sequences: int) -> int:
        """The fewest steps that have at least that many."""
        return self.steps_within(sequences - 1) + 1 if sequences > 0 else 0

    def sizes_between(self, taken: int, steps: int) -> list[int]:
        return sorted({self.size(taken), *(size for step, size in self.sizes.items() if taken < step < steps)})

    def _stretch(self, taken: int) -> _Stretch:
        return [one for one in self._stretches if one.first_step <= taken][-1]
