"""datatrove's local executor, on processes that last for all of a step's phases.

The stock `run` starts a pool and a manager for each phase, and waits for ever once a worker has been killed. It also
replaces loguru's handlers for each rank, which takes 12 ms, with ones that print the variables of a failing frame.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from datatrove.executor.local import LocalPipelineExecutor

from marin_dagster.data.stages.processes import WorkerProcess


class ShardExecutor(LocalPipelineExecutor):
    def run_rank(self, rank: int) -> None:
        self._set_distributed_environment(node_rank=-1)
        data = None
        for block in self.pipeline:
            data = block(data, rank, self.world_size)

    def run_on(
        self,
        ranks: Sequence[int],
        processes: Sequence[WorkerProcess],
        pack: Callable[[Any], bytes],
        finished: Callable[[], None],
    ) -> None:
        """Runs the ranks on these processes and on this thread. After a failure, those under way may finish."""
        processes = processes[: max(len(ranks) - 1, 0)]
        packed = pack(self.run_rank) if processes else b""
        waiting, errors, lock = deque(ranks[len(processes) + 1 :]), dict[int, Exception](), threading.Lock()

        def work(run: Callable[[int], None], rank: int) -> None:
            try:
                while True:
                    run(rank)
                    with lock:
                        finished()
                        if errors or not waiting:
                            return
                        rank = waiting.popleft()
            except Exception as error:
                errors[rank] = error

        feeders = [
            threading.Thread(target=work, args=(partial(process.call, packed), rank), daemon=True)
            for process, rank in zip(processes, ranks[1:], strict=False)
        ]
        for feeder in feeders:
            feeder.start()
        if ranks:
            work(self.run_rank, ranks[0])
        for feeder in feeders:
            feeder.join()
        if errors:
            raise errors[min(errors)]
