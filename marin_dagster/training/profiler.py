"""A trace of a few steps, for XProf or Perfetto. Failing to take it does not fail the run."""

import contextlib
from collections.abc import Iterator

import jax

from marin_dagster.core import Context

PROFILE_FOLDER = "extras/profile"


class Profiler:
    def __init__(self, window: tuple[int, int] | None, ctx: Context | None) -> None:
        self._window, self._ctx, self._running = window, ctx, False

    def is_edge(self, taken: int) -> bool:
        """Whether the window opens or closes after that many steps, so that the devices must have caught up."""
        return self._window is not None and taken in (self._window[0] - 1, self._window[1])

    def update(self, taken: int) -> None:
        if self._window is None or not self._window[0] - 1 <= taken < self._window[1]:
            self.close()
        elif self._ctx and not self._running:
            with _warning():
                jax.profiler.start_trace(self._ctx.scratch / "profile")
                self._running = True

    def close(self) -> None:
        if self._ctx and self._running:
            self._running, folder = False, self._ctx.out / PROFILE_FOLDER
            with _warning():
                jax.profiler.stop_trace()
                for ending in ("xplane.pb", "trace.json.gz"):
                    for file in (self._ctx.scratch / "profile").rglob(f"*.{ending}"):  # Named after the host.
                        (folder / f"plugins/profile/run/rank-0.{ending}").upload(file)
                print(f"The profile is in {folder.url}.")


@contextlib.contextmanager
def _warning() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"WARNING: the profiler failed: {error!r}")
