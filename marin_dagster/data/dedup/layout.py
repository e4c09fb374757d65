"""Where records about documents are sent: to the part that has the document, or to a slice of the key space."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from marin_dagster.core import StorePath
from marin_dagster.data.stages.parts import Part
from marin_dagster.data.stages.shuffle import send_records

# What one worker sorts at a time. A record takes about 100 bytes while it does.
RECORDS_PER_SLICE = 4_000_000


@dataclass(frozen=True)
class Layout:
    parts: Sequence[Part]

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.array([part.start for part in self.parts])

    def part_of(self, positions: np.ndarray | int) -> np.ndarray:
        return self._starts.searchsorted(positions, side="right") - 1

    def number(self, part: Part) -> int:
        return int(self.part_of(part.start))

    def send_to_parts(self, path: StorePath, records: np.ndarray, field: str) -> None:
        """`field` holds a position."""
        send_records(path, records, self.part_of(records[field]), len(self.parts))

    def slices(self, keys_each: int) -> list[tuple[int, int]]:
        """(number, count) for each slice, when every document has this many keys."""
        count = -(-self.parts[-1].stop * keys_each // RECORDS_PER_SLICE)
        return [(number, count) for number in range(count)]

    def send_to_slices(self, path: StorePath, records: np.ndarray, keys_each: int) -> None:
        count = len(self.slices(keys_each))
        send_records(path, records, (records["key"] >> np.uint64(32)) % np.uint64(count), count)
