"""A job's log lines and progress, as numbered chunks in the store that any number of readers can follow."""

from __future__ import annotations

import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any

from marin_dagster.core.paths import StorePath

Event = dict[str, Any]
"""{"type": "log", "text"} or {"type": "progress", "done", "total", "unit", "figures"}, each with a "time"."""

_SECRET_NAME = re.compile(r"SECRET|PASSWORD|CREDENTIAL|WEBHOOK|(^|_)(TOKEN|KEY)($|_)", re.IGNORECASE)
_MOST_UNSENT = 1000


def redact(text: str) -> str:
    """Replaces the values of secret-looking environment variables."""
    for name, value in os.environ.items():
        if len(value) >= 8 and value in text and _SECRET_NAME.search(name):
            text = text.replace(value, f"<${name}>")
    return text


def _chunk(folder: StorePath, number: int) -> StorePath:
    return folder / f"{number:06d}.jsonl"


class EventWriter:
    """Sends events from a thread, so that a slow or failing store never holds up the work."""

    def __init__(self, folder: StorePath, read_output: Callable[[bool], str] | None = None) -> None:
        """`read_output(final)` returns what the job has printed since the last call."""
        self._folder, self._read_output = folder, read_output
        self._unsent: list[Event] = []
        self._progress: Event | None = None
        self._chunks = 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._send_until_closed, name="events", daemon=True)
        self._thread.start()

    def progress(self, event: Event) -> None:
        """Only the newest progress event in each chunk is kept."""
        self._progress = event

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=60)

    def _send_until_closed(self) -> None:
        started = time.monotonic()
        sent = None
        final = False
        while not final:
            # Quick at first, then every 30 s, so that a job of weeks does not leave millions of files.
            final = self._closed.wait(min(30.0, max(0.25, (time.monotonic() - started) / 100)))
            if text := self._read_output and self._read_output(final):
                self._unsent.append({"type": "log", "time": time.time(), "text": "\n".join(_lines(text))})
            if (progress := self._progress) is not sent and progress:
                self._unsent.append(sent := progress)
            del self._unsent[:-_MOST_UNSENT]
            if self._unsent:
                with contextlib.suppress(Exception):
                    _chunk(self._folder, self._chunks + 1).write_text("\n".join(map(json.dumps, self._unsent)))
                    self._chunks += 1
                    self._unsent = []


def _lines(text: str) -> list[str]:
    """What a terminal would show: a progress bar that redraws its line leaves only its last state."""
    return [line.rstrip("\r").rpartition("\r")[2] for line in redact(text).removesuffix("\n").split("\n")]


class EventReader:
    def __init__(self, folder: StorePath, *, last_chunks: int | None = None) -> None:
        """With `last_chunks`, reading starts that far before the end."""
        self._folder = folder
        written = sum(name.endswith(".jsonl") for name in folder.list()) if last_chunks else 0
        self._next = max(1, written - (last_chunks or 0) + 1)

    def read(self) -> list[Event]:
        """The events written since the last call."""
        events: list[Event] = []
        while True:
            try:
                text = _chunk(self._folder, self._next).read_text()
            except FileNotFoundError:
                return events
            self._next += 1
            # Chunks are not forced to disk, so a power cut can leave one empty or cut short.
            with contextlib.suppress(ValueError):
                events += [json.loads(line) for line in text.split("\n")]
