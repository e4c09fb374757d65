"""Shapes and a stopwatch that benchmarks/train.py and its peer share. It needs only NumPy and JAX."""

import time

import jax
import numpy as np

DENSE = {"layers": 4, "width": 256, "mlp_width": 512, "heads": 4, "vocab_size": 4096, "seq_len": 256, "batch": 8}
TOKENS, ACTIVE, WIDTH, EXPERT_WIDTH = 4096, 4, 256, 128


def expert_operands(experts):
    """x, chosen, weights, gate, up and down, with uniform routing."""
    rng = np.random.default_rng(0)
    chosen = np.argsort(rng.random((TOKENS, experts)))[:, :ACTIVE].astype(np.int32)
    matrix = (experts, WIDTH, EXPERT_WIDTH)
    shapes = [(TOKENS, WIDTH), (TOKENS, ACTIVE), matrix, matrix, (experts, EXPERT_WIDTH, WIDTH)]
    x, *rest = (0.1 * rng.standard_normal(shape, np.float32) for shape in shapes)
    return jax.device_put((x, chosen, *rest))


def with_gradients(layer, *operands):
    """A function that gives a loss and its gradient with respect to every float operand."""
    floats = tuple(i for i, operand in enumerate(operands) if operand.dtype == np.float32)
    step = jax.jit(jax.value_and_grad(lambda *operands: (layer(*operands) ** 2).sum(), floats))
    return lambda: step(*operands)


def timed(work):
    """Wall and CPU seconds, and the norm of all that `work` returns."""
    wall, cpu = time.perf_counter(), time.process_time()
    results = jax.block_until_ready(work())
    seconds = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
    return {**seconds, "norm": float(np.sqrt(sum(np.square(leaf).sum() for leaf in jax.tree.leaves(results))))}
