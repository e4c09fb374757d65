"""Shows a run on standard error: progress bars on a terminal, and plain lines anywhere else."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from marin_dagster.cli.text import describe_progress, printable
from marin_dagster.core.events import Event
from marin_dagster.launch import Outcome, Watcher

_PLAIN_PROGRESS_SECONDS = 10.0


class ConsoleWatcher(Watcher):
    def __init__(self, *, bars: bool = True, failures: bool = True) -> None:
        """Without `failures`, reporting them is left to the caller."""
        self._failures = failures
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._has_bars = bars and self._console.is_terminal
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[figures]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._tasks: dict[str, TaskID] = {}
        self._shown: dict[str, float] = {}

    def __enter__(self) -> Self:
        if self._has_bars:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bars:
            self._bars.stop()

    def _say(self, label: str, text: str, style: str = "") -> None:
        self._console.print(f"{label:<9}{printable(text)}", style=style)

    def started(self, name: str, reason: str) -> None:
        self._say("building", f"{name}: {reason}")
        if name not in self._tasks:
            self._shown[name] = time.monotonic()
            self._tasks[name] = self._bars.add_task(name, total=None, figures="")

    def event(self, name: str, event: Event) -> None:
        if event["type"] == "log":
            for line in event["text"].split("\n"):
                self._say("", f"{name} | {line}", "dim")
        elif event["type"] == "attempt" and event["attached"]:
            self._say("attached", f"{name}: following the job that is already building it")
        elif event["type"] == "progress" and name in self._tasks:
            figures = describe_progress(event)
            self._bars.update(self._tasks[name], completed=event["done"], total=event["total"], figures=figures)
            if not self._has_bars and time.monotonic() - self._shown[name] > _PLAIN_PROGRESS_SECONDS:
                self._shown[name] = time.monotonic()
                self._say("", f"{name} | {figures}")

    def finished(self, outcome: Outcome) -> None:
        name = outcome.step.name
        if name in self._tasks:
            self._bars.remove_task(self._tasks.pop(name))
        if outcome.status == "built":
            # From the receipt, since news of a short step's start and end can come together.
            took = f" in {outcome.artifact.receipt['seconds']:.1f} s" if outcome.artifact else ""
            self._say("built", name + took, "green")
        elif outcome.status == "reused":
            if name in self._shown:
                self._say("reused", f"{name}: {outcome.reason}")
        elif self._failures:
            if outcome.traceback:
                self._console.print(printable(outcome.traceback.rstrip()), style="dim")
            self._say(outcome.status, f"{name}: {outcome.reason}", "red" if outcome.status == "failed" else "yellow")
        if outcome.warning:
            self._say("WARNING", outcome.warning, "bold red")
        for verdict in (verdict for verdict in outcome.verdicts if not verdict.passed):
            self._say("gate", f"{name}: {verdict.message}", "red" if verdict.blocking else "yellow")
