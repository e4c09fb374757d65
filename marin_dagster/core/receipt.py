"""The facts of a build that a receipt records: source, libraries, platform and devices."""

import functools
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_DISTRIBUTIONS = {"marin_dagster": "marin-dagster", "haliax": "marin-haliax", "yaml": "PyYAML"}


@functools.cache
def _checkout(folder: Path) -> dict[str, Any]:
    """The commit of the git checkout at `folder`, and whether its files differ from it. Both None outside one."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=30).stdout.decode(errors="replace")

    try:
        commit = git("rev-parse", "HEAD").strip()
        # Untracked files count only if they are code: a store or a data folder inside the checkout does not.
        edited = git("status", "--porcelain", "--untracked-files=no")
        added = git("ls-files", "--others", "--exclude-standard", "--", ":/*.py")
    except (OSError, subprocess.SubprocessError):
        return {"commit": None, "dirty": None}
    return {"commit": commit, "dirty": bool(edited or added)}


def _library_state() -> dict[str, Any]:
    root = Path(__file__).resolve().parents[2]
    if (root / ".git").exists():
        return _checkout(root)
    try:
        origin = importlib.metadata.distribution("marin-dagster").read_text("direct_url.json")
    except importlib.metadata.PackageNotFoundError:
        origin = None
    commit = json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
    return {"commit": commit, "dirty": False if commit else None}


def source_state() -> dict[str, Any]:
    """The lab's checkout (`$MARIN_LAB`, else the working directory), and marin-dagster's own."""
    return {**_checkout(Path(os.environ.get("MARIN_LAB") or ".").resolve()), "library": _library_state()}


def library_versions() -> dict[str, str]:
    """The version of every installed distribution that this process has imported."""
    versions = {}
    for module in sorted({name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names):
        if version := _version(name := _DISTRIBUTIONS.get(module, module)):
            versions[name] = version
    return versions


@functools.cache
def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return None


def devices() -> list[dict[str, Any]]:
    """What JAX computes on, if this process has loaded it; otherwise the CPU."""
    if "jax" in sys.modules:
        found = [(device.platform, device.device_kind) for device in sys.modules["jax"].devices()]
    else:
        found = [("cpu", "cpu")]
    return [
        {"platform": family, "kind": _processor() if family == "cpu" else kind, "count": found.count((family, kind))}
        for family, kind in sorted(set(found))
    ]


def _processor() -> str:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        return platform.processor() or platform.machine()


def environment() -> dict[str, Any]:
    return {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "libraries": library_versions(),
        "devices": devices(),
    }


def describe_devices(receipt: Mapping[str, Any]) -> str:
    return ", ".join(f"{device['count']} x {device['kind']}" for device in receipt["devices"])


def current_state() -> dict[str, Any]:
    """As much of a receipt as is known without a build, with every installed library."""
    installed = {one.name: one.version for one in importlib.metadata.distributions() if one.name}
    return {"source": source_state(), "python": platform.python_version(), "libraries": installed}


def receipt_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """What differs in the source, libraries and devices of two builds."""

    def facts(receipt: Mapping[str, Any]) -> dict[str, str]:
        sources = {"lab commit": receipt["source"], "marin-dagster commit": receipt["source"]["library"]}
        return {
            **{name: str(one["commit"])[:10] + "+edits" * bool(one["dirty"]) for name, one in sources.items()},
            "python": receipt["python"],
            **({"devices": describe_devices(receipt)} if "devices" in receipt else {}),
            **{name.lower().replace("_", "-"): version for name, version in receipt["libraries"].items()},
        }

    was, now = facts(old), facts(new)
    return [f"{name} {was[name]} -> {now[name]}" for name in now if was.get(name, now[name]) != now[name]]
