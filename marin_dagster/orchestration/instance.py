"""The Dagster instance that keeps a store's run history, shared by `run` and `ui`."""

import os
from pathlib import Path

import dagster as dg
import yaml
from filelock import FileLock

from marin_dagster.core import Store
from marin_dagster.core.hashing import hash_json
from marin_dagster.core.home import home

_SETTINGS = {
    "telemetry": {"enabled": False},
    "nux": {"enabled": False},
    "python_logs": {"python_log_level": "INFO"},
    # Compute profiles cap the jobs. A run that waits for one must not keep an eval's run from starting.
    "concurrency": {"runs": {"max_concurrent_runs": 32}},
    "run_monitoring": {"enabled": True, "start_timeout_seconds": 120, "poll_interval_seconds": 20},
    "run_coordinator": {
        "module": "dagster.core.run_coordinator",
        "class": "QueuedRunCoordinator",
        "config": {"dequeue_interval_seconds": 1},
    },
    "retention": {"sensor": {"purge_after_days": {"skipped": 2}}},
    # Jobs keep their own logs in the store, and capturing an op's would cost two more processes each.
    "compute_logs": {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"},
}


def instance_folder(store: Store) -> Path:
    """`$DAGSTER_HOME` if it is set. Otherwise one folder for each store and namespace, so histories never mix."""
    if chosen := os.environ.get("DAGSTER_HOME"):
        return Path(chosen).expanduser().absolute()
    return home() / "dagster" / hash_json([store.create(), store.root.url, store.namespace])[:16]


def open_instance(store: Store) -> dg.DagsterInstance:
    folder = instance_folder(store)
    folder.mkdir(parents=True, exist_ok=True)
    # Two first runs at once would both create the database's tables.
    with FileLock(folder / ".lock"):
        if not (settings := folder / "dagster.yaml").exists():
            settings.write_text(yaml.safe_dump(_SETTINGS))
        instance = dg.DagsterInstance.from_config(str(folder))
        instance.get_runs(limit=1)
    return instance
