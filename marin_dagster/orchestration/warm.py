"""Imported once by the forkserver that ops are forked from, so that no op pays for imports or definitions."""

import contextlib
import gc
import importlib
import os
import signal

from marin_dagster.orchestration.invocation import Invocation
from marin_dagster.orchestration.loading import DEFINITIONS, asset_job

# What a default instance would import in every op. They are Dagster's own business, so one that moves is no error.
_LATE_IMPORTS = (
    "dagster._core.storage.event_log",
    "dagster._core.storage.runs",
    "dagster._core.storage.schedules",
    "dagster._core.storage.sqlite_storage",
    "dagster._core.storage.noop_compute_log_manager",
    "dagster._core.execution.api",
    "sqlalchemy.dialects.sqlite",
)

for _module in _LATE_IMPORTS:
    with contextlib.suppress(ImportError):
        importlib.import_module(_module)
if DEFINITIONS in os.environ:
    # A lab that no longer loads is reported by each op, where Dagster can show the error.
    with contextlib.suppress(Exception):
        asset_job()
if Invocation.inherited():
    # A SIGTERM to the command's whole group cancels the run, and the server must stay to say how each op ended.
    signal.signal(signal.SIGTERM, lambda *_: None)
# Without this, a collection in each child touches, and so copies, every inherited page.
gc.freeze()
