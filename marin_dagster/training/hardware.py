"""What the devices can do, and what a run used of them."""

import resource
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from marin_dagster.core import UserError


class Device(NamedTuple):
    """The makers' figures for one device."""

    platform: str
    flops: float  # Dense bfloat16, per second. MFU is quoted against it in any dtype.
    memory: float  # Bytes.
    kinds: tuple[str, ...]  # JAX's `device_kind`.


_GIB = 2**30
DEVICES = {
    "a100": Device("gpu", 312e12, 80 * _GIB, ("NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe")),
    "a100-40gb": Device("gpu", 312e12, 40 * _GIB, ("NVIDIA A100-SXM4-40GB",)),
    "h100": Device("gpu", 989e12, 80 * _GIB, ("NVIDIA H100 80GB HBM3",)),
    "h100-pcie": Device("gpu", 756e12, 80 * _GIB, ("NVIDIA H100 PCIe",)),
    "h200": Device("gpu", 989e12, 140 * _GIB, ("NVIDIA H200",)),
    "b200": Device("gpu", 2250e12, 179 * _GIB, ("NVIDIA B200",)),
    "l4": Device("gpu", 121e12, 24e9, ("NVIDIA L4",)),
    "l40s": Device("gpu", 362e12, 48e9, ("NVIDIA L40S",)),
    "v4": Device("tpu", 275e12, 30.75 * _GIB, ("TPU v4",)),
    "v5e": Device("tpu", 197e12, 15.75 * _GIB, ("TPU v5 lite",)),
    "v5p": Device("tpu", 459e12, 95 * _GIB, ("TPU v5", "TPU v5p")),
    "v6e": Device("tpu", 918e12, 31.25 * _GIB, ("TPU v6 lite",)),
}
# With these, libtpu compiles without a TPU, asks no metadata server and writes no logs.
OFFLINE_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
PEAK_FLOPS = {kind: device.flops for device in DEVICES.values() for kind in device.kinds}


def find_device(name: str) -> Device:
    if not isinstance(name, str) or name not in DEVICES:
        raise UserError(f"There is no device {name!r}. Use one of {', '.join(DEVICES)}, and give their number apart.")
    return DEVICES[name]


def model_flops_utilization(flops_per_second: float, device_kinds: Sequence[str]) -> float | None:
    """None unless the peak of every device is known."""
    if not all(kind in PEAK_FLOPS for kind in device_kinds):
        return None
    return flops_per_second / sum(PEAK_FLOPS[kind] for kind in device_kinds)


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_device_bytes(devices: Sequence[Any]) -> int | None:
    """Of the fullest device. None on CPU, which keeps no such figure."""
    statistics = [device.memory_stats() or {} for device in devices]
    return max((entry["peak_bytes_in_use"] for entry in statistics if "peak_bytes_in_use" in entry), default=None)
