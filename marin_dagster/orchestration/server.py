"""Starts Dagster's webserver and daemon for a lab, on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

from marin_dagster.core import Store, UserError
from marin_dagster.core.quiet import QUIET
from marin_dagster.orchestration.instance import instance_folder, open_instance

_HOST = "127.0.0.1"
_SHUTDOWN_SECONDS = 30
# Dagster drops a tick after 60 s, and one that reads hundreds of checkpoints from a bucket would never launch an eval.
# The wait at shutdown would grow with that limit.
_TIMEOUTS = {"DAGSTER_SENSOR_GRPC_TIMEOUT_SECONDS": "600", "DAGSTER_GRPC_SHUTDOWN_GRACE_PERIOD": "60"}


def serve(store: Store, port: int, on_ready: Callable[[str], None]) -> None:
    """Serves the lab that `load_lab` last loaded, until interrupted. Port 0 takes any free one."""
    port = _free(port)
    open_instance(store).dispose()
    environment = {**QUIET, **_TIMEOUTS, **os.environ, "DAGSTER_HOME": str(instance_folder(store))}
    environment["PYTHONWARNINGS"] = ",".join(filter(None, [os.environ.get("PYTHONWARNINGS"), "ignore:Function `dev_"]))
    command = [sys.executable, "-m", "dagster", "dev", "--module-name", "marin_dagster.orchestration.location"]
    command += ["--host", _HOST, "--port", str(port), "--log-level", "warning"]
    # A script's background job starts with SIGINT ignored. Dagster would inherit that, and then ignore SIGTERM too.
    is_scripts_job = signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    with subprocess.Popen(command, env=environment) as server:
        try:
            url = f"http://{_HOST}:{port}"
            while server.poll() is None and not _answers(url):
                time.sleep(0.3)
            if server.poll() is None:
                on_ready(url)
            if status := server.wait():
                raise UserError(f"Dagster exited with status {status}. Its messages are above.")
        except KeyboardInterrupt as interrupt:
            # A terminal's Ctrl-C has reached Dagster too, and a second signal would cut its shutdown short.
            if interrupt.args == (signal.SIGINT,) and not is_scripts_job and _is_in_foreground():
                with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                    server.wait(_SHUTDOWN_SECONDS)
            server.send_signal(signal.SIGINT)


def _interrupt(number: int, _frame: object) -> None:
    raise KeyboardInterrupt(number)


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), Path(os.ctermid()).open("rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _free(port: int) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((_HOST, port))
        except (OSError, OverflowError) as error:
            raise UserError(f"Cannot listen on port {port} ({error}). Choose another with --port.") from None
        return probe.getsockname()[1]


def _answers(url: str) -> bool:
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/server_info", timeout=5).close()
    except OSError:
        return False
    return True
