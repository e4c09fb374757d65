"""Times the expert kernel, forward and backward, against a dense layer of equal active FLOPs and `ragged_dot`.

Ratios are of median CPU time on a CPU and of wall time elsewhere. The candidates take turns, so that a busy spell
slows them all. `ragged_dot` runs at 16 experts only: on CPU it needs about 15 GiB at 256.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from _report import emit
from jax import Array

from marin_kernels import expert_mlp

TOKENS, ACTIVE, WIDTH, EXPERT_WIDTH = 4096, 4, 256, 128
EXPERT_COUNTS = (16, 64, 256)
ROUNDS = 7


def dense_mlp(x: Array, gate: Array, up: Array, down: Array) -> Array:
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def ragged_mlp(x: Array, chosen: Array, weights: Array, gate: Array, up: Array, down: Array) -> Array:
    order = jnp.argsort(chosen.reshape(-1))
    sizes = jnp.bincount(chosen.reshape(-1), length=len(gate))
    rows = x[order // ACTIVE]
    hidden = jax.nn.silu(jax.lax.ragged_dot(rows, gate, sizes)) * jax.lax.ragged_dot(rows, up, sizes)
    outputs = jax.lax.ragged_dot(hidden, down, sizes) * weights.reshape(-1)[order, None]
    return jnp.zeros_like(x).at[order // ACTIVE].add(outputs)


def compile_step(layer: Callable[..., Array], *operands: Array) -> tuple[Any, tuple[Array, ...]]:
    """A loss and its gradient with respect to every float operand."""
    floats = tuple(i for i, operand in enumerate(operands) if operand.dtype == jnp.float32)
    step = jax.value_and_grad(lambda *operands: jnp.sum(layer(*operands) ** 2), floats)
    return jax.jit(step).lower(*operands).compile(), operands


def candidates() -> dict[str, tuple[Any, tuple[Array, ...]]]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Array:
        return jnp.asarray(0.1 * rng.standard_normal(shape, np.float32))

    x, wide = normal(TOKENS, WIDTH), ACTIVE * EXPERT_WIDTH
    steps = {"dense": compile_step(dense_mlp, x, normal(WIDTH, wide), normal(WIDTH, wide), normal(wide, WIDTH))}
    for count in EXPERT_COUNTS:
        chosen = jnp.asarray(np.argsort(rng.random((TOKENS, count)))[:, :ACTIVE], jnp.int32)
        gate, up = normal(count, WIDTH, EXPERT_WIDTH), normal(count, WIDTH, EXPERT_WIDTH)
        operands = (x, chosen, normal(TOKENS, ACTIVE), gate, up, normal(count, EXPERT_WIDTH, WIDTH))
        steps[f"experts{count}"] = compile_step(expert_mlp, *operands)
        if count == 16:
            steps["ragged_dot16"] = compile_step(ragged_mlp, *operands)
    return steps


def main() -> None:
    steps = candidates()
    results = {
        name: jax.tree.leaves(jax.block_until_ready(step(*operands))) for name, (step, operands) in steps.items()
    }
    pairs = zip(results["experts16"], results["ragged_dot16"], strict=True)
    error = max(float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) for ours, theirs in pairs)
    if not error < 1e-3:
        raise SystemExit(f"The kernel and ragged_dot differ by {error:.1e}, so their times cannot be compared.")
    del results, pairs

    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, (step, operands) in steps.items():
            cpu, wall = time.process_time(), time.perf_counter()
            jax.block_until_ready(step(*operands))
            samples[name].append((time.process_time() - cpu, time.perf_counter() - wall))

    figures = {
        name: {
            "cpu_seconds": statistics.median(cpu for cpu, _ in samples[name]),
            "wall_seconds": statistics.median(wall for _, wall in samples[name]),
            "temporary_mib": step.memory_analysis().temp_size_in_bytes / 2**20,
        }
        for name, (step, _) in steps.items()
    }
    clock = "cpu_seconds" if jax.default_backend() == "cpu" else "wall_seconds"
    ratios = {f"experts{n}_cost": figures[f"experts{n}"][clock] / figures["dense"][clock] for n in EXPERT_COUNTS}
    ratios["experts16_vs_ragged_dot"] = figures["ragged_dot16"][clock] / figures["experts16"][clock]
    shape = {"tokens": TOKENS, "active": ACTIVE, "width": WIDTH, "expert_width": EXPERT_WIDTH}
    emit(ratios, {**figures, "shape": shape, "clock": clock, "relative_error": error}, ["jax", "jaxlib", "numpy"])


if __name__ == "__main__":
    main()
