"""Runs a job's work on a second thread, so that the first stays free to hear a signal or to notice a stall.

A thread that waits for a device or a collective cannot be interrupted. It is left behind, and ends with its process.
"""

import contextvars
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

Result = TypeVar("Result")


class Stalled(RuntimeError):
    """Unlike a bad config, this may not happen again, so the step's retries apply."""


class Watchdog:
    def __init__(self, name: str, minutes: float | None) -> None:
        self._name, self._minutes = name, minutes
        self._activity, self._since = "starting", time.monotonic()
        self._abandoned = False
        self.stop_requested = False
        self.has_work_to_save = False
        """While this is false, an interruption ends the job at once."""

    def doing(self, activity: str) -> None:
        """Called by the work, whenever it has got somewhere."""
        if self._abandoned:
            raise KeyboardInterrupt
        self._activity, self._since = activity, time.monotonic()

    def run(self, work: Callable[[], Result]) -> Result:
        outcome: Future[Result] = Future()

        def run_work() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=contextvars.copy_context().run, args=[run_work], name="training", daemon=True)
        try:
            thread.start()
            try:
                self._wait(outcome, thread)
            except KeyboardInterrupt:
                if not self.has_work_to_save:
                    raise
                self.stop_requested = True
                print(f"{self._name} was asked to stop. It saves a checkpoint first.")
                self._wait(outcome, thread)
            return outcome.result()
        finally:
            self._abandoned = True

    def _wait(self, outcome: Future, thread: threading.Thread) -> None:
        looked = time.monotonic()
        while not wait([outcome], timeout=0.1).done:
            now = time.monotonic()
            if now - looked > 30:  # The whole process was suspended, which is no stall.
                self._since = now
            looked = now
            if self._minutes is not None and now - self._since > 60 * self._minutes:
                frame = sys._current_frames().get(thread.ident or 0)
                raise Stalled(
                    f"{self._name} stalled: it has been {self._activity} for {self._minutes:g} minutes. "
                    "If that can take so long, raise stall_minutes. It is waiting here:\n"
                    + "".join(traceback.format_stack(frame, limit=8) if frame else [])
                )
