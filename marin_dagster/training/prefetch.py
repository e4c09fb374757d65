"""Loading ahead of the device, on one thread."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")


@contextmanager
def prefetched(load: Callable[[int], Item], positions: Iterable[int], depth: int) -> Iterator[Iterator[Item]]:
    """Gives `load(position)` in order, at most `depth` ahead.

    Loading starts on entry. An error is raised where its item was due, and the thread has ended on exit.
    """
    pool = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
    remaining = iter(positions)
    pending = deque(pool.submit(load, position) for position in islice(remaining, depth))

    def items() -> Iterator[Item]:
        while pending:
            pending.extend(pool.submit(load, position) for position in islice(remaining, 1))
            yield pending.popleft().result()

    try:
        yield items()
    finally:
        pool.shutdown(cancel_futures=True)
