"""How a model is being run: on which mesh, with which kernels, saving what. None of it changes the mathematics.

The trainer sets it while it traces a step. Outside that, models run on one device with the portable kernels.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

import haliax as hax
import jax
from haliax import NamedArray
from jax.sharding import Mesh, PartitionSpec

from marin_kernels import Backends
from marin_kernels.checks import Case

AxisMapping = Mapping[str, tuple[str, ...]]

BATCH = ("replica", "data", "expert")  # Outside the experts, the expert axis is one more data axis.
_FSDP, _MODEL = ("data", "expert"), ("model",)
ACTIVATIONS: AxisMapping = {"batch": BATCH, "head_features": _MODEL, "kv_features": _MODEL, "mlp": _MODEL}
WEIGHTS: AxisMapping = {
    "expert": ("expert",),
    "embed": _FSDP,
    "latent": _FSDP,
    **dict.fromkeys(("head_features", "kv_features", "mlp", "expert_mlp", "vocab"), _MODEL),
}

# Names for remat policies.
ROUTING, MOE_OUTPUT = "routing", "moe_output"


@dataclass(frozen=True, kw_only=True)
class Execution:
    mesh: Mesh | None = None  # None on one device.
    backends: Backends = field(default_factory=Backends)
    dispatch: str = "all_to_all"
    remat: str = "none"
    microbatches: int = 1
    weight_specs: Mapping[str, PartitionSpec] = field(default_factory=dict)  # By the names that an optimiser sees.
    cases: set[Case] | None = None  # If given, collects each use of a kernel, for it to be checked.

    @property
    def on_one_cpu(self) -> bool:
        return self.mesh is None and not self.backends.large_blocks

    def size(self, *axes: str) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes) if self.mesh else 1

    def note(self, case: Case) -> None:
        if self.cases is not None:
            self.cases.add(case)


_CURRENT: ContextVar[Execution | None] = ContextVar("execution", default=None)


def current() -> Execution:
    return _CURRENT.get() or Execution()


@contextlib.contextmanager
def executing(execution: Execution) -> Iterator[None]:
    """JAX's caches know nothing of this, so enter it inside a function that is traced for this execution alone."""
    with contextlib.ExitStack() as stack:
        stack.callback(_CURRENT.reset, _CURRENT.set(execution))
        if execution.mesh:
            stack.enter_context(jax.sharding.use_abstract_mesh(execution.mesh.abstract_mesh))
            stack.enter_context(hax.axis_mapping(ACTIVATIONS))
        yield


def spec_of(array: NamedArray, mapping: AxisMapping, mesh: Mesh) -> PartitionSpec:
    """`mapping` for one array, without the mesh axes that an earlier axis has taken or that do not divide."""
    free, fitted = {axis for axis, size in mesh.shape.items() if size > 1}, {}
    for name, size in zip(array.axis_names, array.array.shape, strict=True):
        taken: list[str] = []
        for axis in mapping.get(name, ()):
            if axis in free and size % math.prod(mesh.shape[one] for one in (*taken, axis)) == 0:
                taken.append(axis)
                free.remove(axis)
        if taken:
            fitted[name] = tuple(taken)
    return hax.partitioning.pspec_for_axis(array.axes, fitted)


def mesh_axes(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Of one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def sharded(activation: NamedArray) -> NamedArray:
    if (mesh := current().mesh) is None:
        return activation
    placed = jax.lax.with_sharding_constraint(activation.array, spec_of(activation, ACTIVATIONS, mesh))
    return hax.named(placed, activation.axis_names)


def replicated(array: jax.Array) -> jax.Array:
    return array if current().mesh is None else jax.lax.with_sharding_constraint(array, PartitionSpec())
