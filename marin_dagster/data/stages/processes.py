"""Worker processes. Each is a new interpreter, since a fork would copy the locks of a job's threads.

Unlike a multiprocessing pool, they never import the user's script, end when their parent does, and are missed at
once when they are killed.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

_THREAD_LIMITS = ("OMP_NUM_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS")


class WorkerProcess:
    def __init__(self, threads: int) -> None:
        self._connection, theirs = Pipe()
        self._function: bytes | None = None
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**dict.fromkeys(_THREAD_LIMITS, str(threads)), **os.environ},
            )

    def call(self, function: bytes, rank: int) -> None:
        """Runs a packed function of one rank. The process keeps it, and whatever it caches, for the next call."""
        try:
            self._connection.send((None if function is self._function else function, rank))
            self._function = function
            error = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            how = f"exited with status {status}" if status >= 0 else f"was killed by {signal.Signals(-status).name}"
            how += " (by someone, or for lack of memory)" * (status == -signal.SIGKILL)
            raise RuntimeError(f"A worker {how} on shard {rank}. Finished shards are kept: run again.") from None
        if error:
            raise error

    def close(self) -> None:
        with self._process:
            self._process.kill()


def _sendable(error: BaseException) -> BaseException:
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = None
    if not isinstance(copy, Exception):
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("In a worker:\n" + "".join(traceback.format_exception(error)))
    return copy


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # While the parent imports the same.
    import marin_dagster.data.stages.executor
    import marin_dagster.data.stages.parts  # noqa: F401
    from marin_dagster.core.transport import unpacked

    function: Callable[[int], Any]
    with contextlib.ExitStack() as current, contextlib.suppress(EOFError, ConnectionError):
        while True:
            packed, rank = connection.recv()
            try:
                if packed:
                    current.close()
                    function = current.enter_context(unpacked(packed))
                function(rank)
            except BaseException as error:
                connection.send(_sendable(error))
            else:
                connection.send(None)
