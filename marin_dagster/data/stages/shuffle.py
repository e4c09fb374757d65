"""Passes data from every shard of one phase to every shard of the next.

A sender writes one file, in order of receiver, and an index of it. So the number of files grows with the shards and
not with their square, and a receiver reads only its own ranges.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from marin_dagster.core import StorePath
from marin_dagster.data.stages.workers import Done

_READS_IN_FLIGHT = 32


def send(path: StorePath, messages: Iterable[tuple[int, bytes]], receivers: int) -> None:
    """`messages` has at most one for each receiver, in rising order. With none, nothing is written."""
    sizes, pending = np.zeros(receivers + 1, "<i8"), iter(messages)
    if (message := next(pending, None)) is None:
        return
    with path.open("wb") as file:
        while message is not None:
            sizes[message[0] + 1] = len(message[1])
            file.write(message[1])
            message = next(pending, None)
    _index(path).write_bytes(sizes.cumsum().tobytes())


def send_records(path: StorePath, records: np.ndarray, to: np.ndarray, receivers: int) -> None:
    """Sends each record to the receiver beside it in `to`."""
    order = np.argsort(to, kind="stable")
    found, starts = np.unique(to[order], return_index=True)
    groups = np.split(records[order], starts[1:])
    send(path, ((int(receiver), group.tobytes()) for receiver, group in zip(found, groups, strict=False)), receivers)


@dataclass(frozen=True)
class Mail:
    """What the shards of a phase sent under one name. It is false if that is nothing."""

    paths: tuple[StorePath, ...]

    @classmethod
    def of(cls, shards: Sequence[Done], name: str) -> "Mail":
        return cls(tuple(shard.folder / name for shard in shards if name in shard.files))

    def __bool__(self) -> bool:
        return bool(self.paths)

    def messages(self, receiver: int) -> Iterator[bytes]:
        """In order of sender."""

        def read(path: StorePath) -> bytes:
            start, stop = np.frombuffer(_index(path).read_range(8 * receiver, 8 * receiver + 16), "<i8").tolist()
            return path.read_range(start, stop)

        if all(path.is_local for path in self.paths):
            yield from filter(None, map(read, self.paths))
            return
        with ThreadPoolExecutor(_READS_IN_FLIGHT) as pool:
            for start in range(0, len(self.paths), _READS_IN_FLIGHT):
                yield from filter(None, pool.map(read, self.paths[start : start + _READS_IN_FLIGHT]))

    def records(self, receiver: int, dtype: np.dtype) -> np.ndarray:
        return np.frombuffer(b"".join(self.messages(receiver)), dtype)


def _index(path: StorePath) -> StorePath:
    return path.parent / f"{path.name}.index"
