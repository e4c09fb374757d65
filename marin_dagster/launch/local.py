"""Jobs on this machine, each in a process group of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

from marin_dagster.core import UserError
from marin_dagster.core.events import redact
from marin_dagster.core.process import Process
from marin_dagster.core.transport import pack
from marin_dagster.launch.interface import Job, JobSpec, Launcher, Profile

# Libraries that would otherwise report usage or probe for a cloud. The user's own settings win.
QUIET = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}
_KILL_SECONDS = 15.0
_TAIL_BYTES = 2000


class LocalLauncher(Launcher):
    def launch(self, spec: JobSpec, profile: Profile) -> Job:
        if profile.processes > 1 and (
            profile.accelerator == "tpu" or (profile.accelerator == "gpu" and not profile.devices)
        ):
            raise UserError(
                f"{spec.step.name}: on one machine, several processes can share only CPUs, or a stated number of GPUs. "
                "Set the profile's processes to 1, or its devices."
            )
        return _Started(spec, profile)

    def place(self) -> str:
        return Process.current().machine

    def attach(self, claim: Mapping[str, Any]) -> Job | None:
        builder = Process(**claim["builder"])
        # A builder that is its own launcher is someone's interpreter, not a job.
        is_job = builder.is_alive() and claim.get("launcher") != claim["builder"]
        return _Attached(builder, claim.get("grace_seconds") or _KILL_SECONDS) if is_job else None


class _Started(Job):
    def __init__(self, spec: JobSpec, profile: Profile) -> None:
        off_tpu = {"TPU_SKIP_MDS_QUERY": "1"} if profile.accelerator != "tpu" else {}
        # A fixed hash seed has sets iterate in the same order in every job.
        environment = {
            **QUIET,
            **off_tpu,
            "PYTHONHASHSEED": "0",
            **spec.step.job_environment,
            **os.environ,
            "PYTHONUNBUFFERED": "1",
            **profile.environment(),
        }
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed when the job has ended
        self._ending: str | None = None
        self._grace = profile.grace
        with tempfile.TemporaryFile() as stdin:
            stdin.write(pack(spec, spec.identity.texts, spec.step.name))
            stdin.seek(0)
            self._process = subprocess.Popen(
                # -P keeps the working directory from shadowing modules. The name is there for `ps`.
                [sys.executable, "-P", "-m", "marin_dagster.launch.job", spec.step.name],
                stdin=stdin,
                stdout=self._output,
                stderr=self._output,
                env=environment,
                start_new_session=True,
            )

    def ended(self) -> str | None:
        if self._ending is None and (status := self._process.poll()) is not None:
            _signal_group(self._process.pid, signal.SIGKILL)
            with self._output as output:
                size = os.fstat(output.fileno()).st_size
                tail = os.pread(output.fileno(), _TAIL_BYTES, max(0, size - _TAIL_BYTES)).decode(errors="replace")
            how = f"exited with status {status}" if status >= 0 else f"was killed by {signal.Signals(-status).name}"
            how += " (by someone, or for lack of memory)" if status == -signal.SIGKILL else ""
            self._ending = f"The job {how}." + (f" Its last output:\n{redact(tail.strip())}" if tail.strip() else "")
        return self._ending

    def stop(self) -> None:
        _stop_group(self._process.pid, self.ended, self._grace)


class _Attached(Job):
    def __init__(self, builder: Process, grace: float) -> None:
        self._builder, self._grace = builder, grace

    def ended(self) -> str | None:
        return None if self._builder.is_alive() else "The job's process died."

    def stop(self) -> None:
        _stop_group(self._builder.pid, self.ended, self._grace)


def _stop_group(group: int, ended: Callable[[], str | None], grace: float) -> None:
    if ended():
        return
    for number, seconds in ((signal.SIGTERM, grace), (signal.SIGKILL, _KILL_SECONDS)):
        _signal_group(group, number)
        _signal_group(group, signal.SIGCONT)
        deadline = time.monotonic() + seconds
        while not ended() and time.monotonic() < deadline:
            time.sleep(0.05)
        if ended():
            break
    _signal_group(group, signal.SIGKILL)


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
