"""What the devices can do, and what a run used of them."""

import resource
import sys
from collections.abc import Sequence
from typing import Any

# The makers' dense bfloat16 FLOP/s for one device, by JAX's `device_kind`. MFU is quoted against it in any dtype.
PEAK_FLOPS = {
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA A100-SXM4-80GB": 312e12,
    "NVIDIA A100 80GB PCIe": 312e12,
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H200": 989e12,
    "NVIDIA B200": 2250e12,
    "NVIDIA L4": 121e12,
    "NVIDIA L40S": 362e12,
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5": 459e12,
    "TPU v5p": 459e12,
    "TPU v6 lite": 918e12,
}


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
