"""The job entry point: reads a spec from standard input and makes one attempt at its key.

Standard output and error must be one readable file, which the job itself forwards to the store. A pipe to the
launcher would end the job along with it.
"""

import contextlib
import os
import signal
import sys
import traceback
from functools import partial
from types import FrameType

from marin_dagster.core import Gang, UserError
from marin_dagster.core.builder import Hooks, attempt
from marin_dagster.core.transport import unpacked
from marin_dagster.launch.gang import follow, lead

_MOST_PER_READ = 4 << 20


class _Output:
    """Reads back what this process and its children have printed, in whole lines."""

    def __init__(self) -> None:
        self._position = 0

    def read(self, final: bool) -> str:
        try:
            end = os.fstat(1).st_size
            start = max(self._position, end - _MOST_PER_READ)
            data = os.pread(1, end - start, start)
        except OSError:
            return ""
        if not final:
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
        skipped = f"[{start - self._position} bytes of output dropped]\n" if start > self._position else ""
        self._position = start + len(data)
        return skipped + data.decode(errors="replace")


def _cancel(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def _end_group() -> None:
    """After a takeover nothing that this job computes can be committed, so it frees its devices at once."""
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def main() -> int:
    signal.signal(signal.SIGTERM, _cancel)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    try:
        packed, gang = sys.stdin.buffer.read(), Gang.current()
        if gang.rank:
            follow(packed)
        with unpacked(packed) as spec:
            followers = partial(lead, gang, packed, spec.step)
            hooks = Hooks(read_output=_Output().read, on_lost=_end_group, around_build=followers)
            attempt(spec.step, spec.identity, spec.store, spec.claim(), hooks)
    except UserError as error:
        print(error, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    else:
        return 0
    return 1


if __name__ == "__main__":
    status = main()
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    # The outcome is in the store. A thread that a step left running must not keep its devices.
    os._exit(status)
