"""Holds a kernel to its reference on the device at hand, in values and gradients, and falls back where it fails."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from marin_kernels.attention import attention, attention_reference
from marin_kernels.backends import Backends
from marin_kernels.cross_entropy import linear_cross_entropy, linear_cross_entropy_reference
from marin_kernels.experts import expert_mlp, expert_mlp_reference
from marin_kernels.fp8 import fp8_matmul


@dataclass(frozen=True, kw_only=True)
class Case(ABC):
    """One use of a kernel: its sizes and compute dtype."""

    kernel: ClassVar[str]
    dtype: str
    fp8: bool = False

    @abstractmethod
    def operands(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Those that have gradients, and those that do not."""

    @abstractmethod
    def run(self, backends: Backends | None, *operands: Array) -> Array:
        """The kernel, or with None its reference."""

    @abstractmethod
    def flops(self) -> float:
        """Of the forward pass."""

    @abstractmethod
    def shortened(self) -> Self:
        """With the same tile shapes, and few enough tokens for the reference."""


@dataclass(frozen=True, kw_only=True)
class AttentionCase(Case):
    kernel: ClassVar[str] = "attention"
    length: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None

    def operands(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray]]:
        counts = (self.heads, self.kv_heads, self.kv_heads)
        packed = np.searchsorted([self.length // 7, self.length // 7 + 1, 2 * self.length // 3], np.arange(self.length))
        segments = np.stack([0 * packed, packed]).astype(np.int32)
        return [_normal(rng, 1, 2, self.length, count, self.head_dim) for count in counts], [segments]

    def run(self, backends: Backends | None, *operands: Array) -> Array:
        if backends is None:
            return attention_reference(*operands, window=self.window)
        q, k, v = (x.astype(self.dtype) for x in operands[:3])
        return attention(q, k, v, operands[3], window=self.window, backends=backends)

    def flops(self) -> float:
        segments = self.operands(np.random.default_rng(0))[1][0]
        lengths = np.concatenate([np.bincount(row) for row in segments])
        keys = sum(np.minimum(np.arange(1, size + 1), self.window or size).sum() for size in lengths)
        return 4.0 * self.heads * self.head_dim * keys

    def shortened(self) -> Self:
        length, kv_heads = min(self.length, 2048), min(self.kv_heads, 2)
        window = self.window and min(self.window, max(1, length // 2))
        heads = self.heads // self.kv_heads * kv_heads
        return replace(self, length=length, heads=heads, kv_heads=kv_heads, window=window)


@dataclass(frozen=True, kw_only=True)
class ExpertsCase(Case):
    kernel: ClassVar[str] = "experts"
    tokens: int
    active: int
    experts: int
    width: int
    expert_width: int

    def operands(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray]]:
        chosen = rng.integers(self.experts, size=(self.tokens, self.active), dtype=np.int32)
        chosen[chosen == 1] = self.experts  # One expert is idle, and its pairs are dropped.
        sides = (self.width, self.expert_width)
        matrices = [_normal(rng, shape[0] ** -0.5, self.experts, *shape) for shape in (sides, sides, sides[::-1])]
        return [_normal(rng, 1, self.tokens, self.width), rng.random(chosen.shape, np.float32), *matrices], [chosen]

    def run(self, backends: Backends | None, *operands: Array) -> Array:
        x, weights, gate, up, down, chosen = operands
        if backends is None:
            return expert_mlp_reference(x, chosen, weights, gate, up, down)
        amax = jnp.full((3, 3), 16.0) if self.fp8 else None
        return expert_mlp(x.astype(self.dtype), chosen, weights, gate, up, down, amax, backends=backends)

    def flops(self) -> float:
        return 6.0 * self.tokens * self.active * self.width * self.expert_width * (1 - 1 / self.experts)

    def shortened(self) -> Self:
        return replace(self, tokens=min(self.tokens, 512), experts=min(self.experts, 4))


@dataclass(frozen=True, kw_only=True)
class CrossEntropyCase(Case):
    kernel: ClassVar[str] = "cross_entropy"
    tokens: int
    width: int
    vocab_size: int

    def operands(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray]]:
        floats = [_normal(rng, 1, self.tokens, self.width), _normal(rng, self.width**-0.5, self.width, self.vocab_size)]
        targets = rng.integers(self.vocab_size, size=self.tokens, dtype=np.int32)
        return floats, [targets, rng.random(self.tokens, np.float32)]

    def run(self, backends: Backends | None, *operands: Array) -> Array:
        if backends is None:
            return linear_cross_entropy_reference(*operands, z_loss=0.01)[0]
        return linear_cross_entropy(operands[0].astype(self.dtype), *operands[1:], z_loss=0.01, backends=backends)[0]

    def flops(self) -> float:
        return 2.0 * self.tokens * self.width * self.vocab_size

    def shortened(self) -> Self:
        return replace(self, tokens=min(self.tokens, 512), vocab_size=min(self.vocab_size, 8192))


@dataclass(frozen=True, kw_only=True)
class Fp8MatmulCase(Case):
    kernel: ClassVar[str] = "fp8_matmul"
    fp8: bool = True
    tokens: int
    width: int

    def operands(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray]]:
        return [_normal(rng, 1, self.tokens, self.width), _normal(rng, self.width**-0.5, self.width, self.width)], []

    def run(self, backends: Backends | None, *operands: Array) -> Array:
        rows, matrix = operands
        return rows @ matrix if backends is None else fp8_matmul(rows.astype(self.dtype), matrix, jnp.full(3, 8.0))

    def flops(self) -> float:
        return 2.0 * self.tokens * self.width**2

    def shortened(self) -> Self:
        return replace(self, tokens=min(self.tokens, 512))


class Check(NamedTuple):
    kernel: str
    backend: str
    error: float | None  # The worst relative error of the value and the gradients.
    problem: str | None  # None if it passed.


def prepared(case: Case) -> tuple[list[np.ndarray], list[np.ndarray]]:
    return case.operands(np.random.default_rng(0))


def with_gradients(case: Case, backends: Backends | None) -> Callable[[list, list], list[Array]]:
    def run(floats: list[Array], others: list[Array]) -> list[Array]:
        out, pull_back = jax.vjp(lambda *floats: case.run(backends, *floats, *others), *floats)
        return [out, *pull_back(jnp.cos(jnp.arange(out.size, dtype=jnp.float32)).reshape(out.shape).astype(out.dtype))]

    return jax.jit(run)


@functools.cache
def check(case: Case, backends: Backends) -> Check:
    """Runs on this process's default device. Failing to compile or to run counts as a mismatch."""
    case, backend = case.shortened(), getattr(backends, case.kernel, "portable")
    try:
        operands = prepared(case)
        results = jax.device_get(with_gradients(case, backends)(*operands))
        with jax.default_matmul_precision("highest"):
            expected = jax.device_get(with_gradients(case, None)(*operands))
    except Exception as failure:
        return Check(case.kernel, backend, None, f"{type(failure).__name__}: {str(failure).strip()[:300]}")
    error = float(np.max([_relative_error(*pair) for pair in zip(results, expected, strict=True)]))
    # Accelerators multiply float32 at a lower precision by default.
    exact = case.dtype == "float32" and jax.default_backend() == "cpu"
    limit = 0.2 if case.fp8 else 1e-4 if exact else 0.03
    problem = None if error <= limit else f"its relative error is {error:.2g}, and the limit is {limit:g}"
    return Check(case.kernel, backend, error if math.isfinite(error) else None, problem)


def verified(
    cases: Iterable[Case], backends: Backends, anywhere: Callable[[bool], bool] = bool
) -> tuple[Backends, list[Check]]:
    """`backends` with each kernel that fails replaced by the portable one, or that by the reference; and every check.

    `anywhere(failed)` lets several processes fall back together. A failed check that is last for its kernel had
    nothing to fall back to.
    """
    checks = []
    cases = {case.shortened() for case in cases}
    if backends.attention != "portable":  # The others compile a kernel of their own for layers that ignore the window.
        cases |= {replace(case, window=None) for case in cases if isinstance(case, AttentionCase)}
    for case in sorted(cases, key=repr):
        while True:
            result = check(case, backends)
            if anywhere(bool(result.problem)) and not result.problem:
                result = result._replace(problem="it failed in another process")
            checks.append(result)
            following: Any = "reference" if result.backend == "portable" else "portable"
            if not result.problem or result.backend == "reference" or (case.fp8 and following == "reference"):
                break
            backends = replace(backends, **{case.kernel: following})
    return backends, checks


def _normal(rng: np.random.Generator, std: float, *shape: int) -> np.ndarray:
    """Exact in bfloat16, so that only the kernel's own rounding counts."""
    return (std * rng.standard_normal(shape, np.float32)).astype(jnp.bfloat16).astype(np.float32)


def _relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    # The floor is for gradients that are zero but for rounding, as under a window of 1.
    return float(np.linalg.norm(np.float32(got) - expected) / max(float(np.linalg.norm(expected)), 0.1))
