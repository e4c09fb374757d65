"""A process's identity, precise enough to tell later whether that very process still runs."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import socket
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    machine: str
    """Equal only where process ids mean the same: one host, boot and pid namespace."""
    pid: int
    started: str
    """Tells this process from a later one with the same id."""

    @classmethod
    def current(cls) -> Process:
        return cls(_machine(), os.getpid(), _started(os.getpid()) or "")

    def is_alive(self) -> bool | None:
        """None where this machine cannot tell."""
        if self.machine != _machine():
            return None
        try:
            return _started(self.pid) == self.started
        except PermissionError:
            return None


@functools.cache
def _machine() -> str:
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def _started(pid: int) -> str | None:
    """When the process started; None if it has ended. Raises PermissionError if it is hidden from this user."""
    try:
        os.kill(pid, 0)
        if Path("/proc/self/stat").exists():
            # Clock ticks since boot. psutil's figure is wall time, which moves when the clock is set.
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            return None if fields[0] in (b"Z", b"X") else fields[19].decode()
    except (ProcessLookupError, FileNotFoundError):
        return None
    import psutil

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else f"{process.create_time():.0f}"
    except psutil.NoSuchProcess:
        return None
