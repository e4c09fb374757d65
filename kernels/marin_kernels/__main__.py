"""Checks every kernel that this device can run against its reference, and times it forward and backward."""

import argparse
import json
import statistics
import sys
import time
from dataclasses import asdict, replace
from typing import Any

import jax

from marin_kernels.backends import Backends, has_tokamax
from marin_kernels.checks import (
    AttentionCase,
    Case,
    CrossEntropyCase,
    ExpertsCase,
    Fp8MatmulCase,
    check,
    prepared,
    with_gradients,
)


def cases(dtype: str, scale: int) -> list[Case]:
    tokens, width = 1024 * scale, 128 * scale
    attention = AttentionCase(dtype=dtype, length=512 * scale, heads=4 * scale, kv_heads=scale, head_dim=128)
    experts = ExpertsCase(dtype=dtype, tokens=2 * tokens, active=4, experts=16, width=2 * width, expert_width=width)
    return [
        attention,
        replace(attention, window=128 * scale),
        experts,
        replace(experts, fp8=True),
        CrossEntropyCase(dtype=dtype, tokens=tokens, width=2 * width, vocab_size=8192 * scale),
        Fp8MatmulCase(dtype=dtype, tokens=tokens, width=4 * width),
    ]


def candidates(case: Case, platform: str, interpret: bool) -> list[Backends]:
    base = Backends(large_blocks=platform != "cpu", interpret=interpret)
    names = {
        ("attention", "gpu"): ["cudnn"],
        ("attention", "tpu"): ["splash"],
        ("experts", "gpu"): ["tokamax"] * has_tokamax() + ["fused_gpu"] * (not case.fp8),
        ("experts", "tpu"): ["megablox"] + ["fused_tpu"] * (not case.fp8),
    }
    others: list[Any] = names.get((case.kernel, "tpu" if interpret else platform), [])
    return [base, *(replace(base, **{case.kernel: name}) for name in others)]


def seconds(case: Case, backends: Backends) -> float:
    run, operands, times = with_gradients(case, backends), jax.device_put(prepared(case)), []
    for _ in range(6):
        began = time.perf_counter()
        jax.block_until_ready(run(*operands))
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m marin_kernels", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--interpret", action="store_true", help="check the TPU kernels in Pallas's interpreter too")
    args = parser.parse_args()
    device = jax.local_devices()[0]
    on_cpu, rows = device.platform == "cpu", []
    for case in cases("float32" if on_cpu else "bfloat16", 1 if on_cpu else 8):
        for backends in candidates(case, device.platform, args.interpret):
            result = check(case, backends)
            timed = not result.problem and (result.backend == "portable" or not args.interpret)
            taken = seconds(case, backends) if timed else None
            speed = 3 * case.flops() / taken if taken else None
            rows.append({**result._asdict(), "case": asdict(case), "seconds": taken, "flops_per_second": speed})
            if not args.json:
                name = case.kernel + " fp8" * (case.fp8 and case.kernel == "experts")
                name += " windowed" * bool(getattr(case, "window", None))
                verdict = f"FAILED: {result.problem}" if result.problem else f"ok, error {result.error:.1e}"
                timing = f"  {1e3 * taken:8.2f} ms  {speed / 1e9:9,.0f} GFLOP/s" if taken and speed else ""
                print(f"{name:<20}{result.backend:<11}{verdict}{timing}", flush=True)
    report = {"device": device.device_kind, "jax": jax.__version__, "kernels": rows}
    print(json.dumps(report, indent=1) if args.json else f"On {device.device_kind}, with JAX {jax.__version__}.")
    return int(any(row["problem"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
