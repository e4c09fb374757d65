"""Optional copies of a run's metrics. `metrics.jsonl` is the record, so training never waits for a tracker."""

import contextlib
import os
import queue
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CLOSE_SECONDS = 20.0
_MOST_WAITING = 10_000  # Rows.

Log = Callable[[Mapping[str, float]], None]


class Tracker(ABC):
    @abstractmethod
    def open(self, name: str, key: str, config: Mapping[str, Any]) -> contextlib.AbstractContextManager[Log]:
        """Gives a function that takes a row of metrics. A resumed run opens it again, and may repeat steps."""


@dataclass(frozen=True)
class TensorBoard(Tracker):
    """Writes event files under `<folder>/<name>/<short key>`. It needs the `tensorboard` extra."""

    folder: str | os.PathLike[str]

    @contextlib.contextmanager
    def open(self, name: str, key: str, config: Mapping[str, Any]) -> Iterator[Log]:
        from tensorboardX import SummaryWriter

        def log(row: Mapping[str, float]) -> None:
            for column in row.keys() - {"step"}:
                writer.add_scalar(column, row[column], row["step"])

        with SummaryWriter(str(Path(self.folder).expanduser() / name / key[:12]), flush_secs=10) as writer:
            yield log


@dataclass(frozen=True, kw_only=True)
class Wandb(Tracker):
    """One Weights & Biases run for each key. It needs the `wandb` extra, and reads the usual WANDB_ variables."""

    project: str
    entity: str | None = None
    tags: Sequence[str] = ()

    @contextlib.contextmanager
    def open(self, name: str, key: str, config: Mapping[str, Any]) -> Iterator[Log]:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        run = wandb.init(
            project=self.project,
            entity=self.entity,
            tags=list(self.tags),
            name=name,
            id=key[:32],
            resume="allow",
            config=dict(config),
            dir=os.environ.get("WANDB_DIR") or tempfile.gettempdir(),
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, disable_git=True, x_disable_meta=True),
        )
        # Its own step may only rise, and ours falls back on a resume.
        run.define_metric("*", step_metric="tokens")
        try:
            yield lambda row: run.log(dict(row))
        finally:
            run.finish()


@contextlib.contextmanager
def tracking(trackers: Sequence[Tracker], name: str, key: str, config: Mapping[str, Any]) -> Iterator[Log]:
    """Runs each tracker on a thread of its own, which is left behind if it has not finished soon after the run."""

    def feed(tracker: Tracker, rows: queue.SimpleQueue) -> None:
        try:
            with tracker.open(name, key, config) as log:
                while row := rows.get():
                    log(row)
        except BaseException as error:
            print(f"WARNING: {type(tracker).__name__} failed, and training goes on without it: {error!r}")

    def log(row: Mapping[str, float]) -> None:
        for rows in queues:
            if rows.qsize() < _MOST_WAITING:
                rows.put(dict(row))

    queues: list[queue.SimpleQueue] = [queue.SimpleQueue() for _ in trackers]
    threads = [
        threading.Thread(target=feed, args=pair, name="tracker", daemon=True)
        for pair in zip(trackers, queues, strict=True)
    ]
    for thread in threads:
        thread.start()
    try:
        yield log
    finally:
        for rows in queues:
            rows.put(None)
        deadline = time.monotonic() + CLOSE_SECONDS
        for tracker, thread in zip(trackers, threads, strict=True):
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                print(
                    f"WARNING: {type(tracker).__name__} did not finish within {CLOSE_SECONDS:g} s, so it may lack rows."
                )
