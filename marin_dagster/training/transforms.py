"""The optimisers' arithmetic, as optax transforms.

The last two axes of an array are a matrix. Leading axes are stacks (layers, experts), whose members never mix.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from marin_dagster.core import UserError
from marin_dagster.models.execution import current, mesh_axes
from marin_dagster.models.parallel import on_each_device
from marin_kernels.blocks import pad_axis

# (a, b, c) of X ← aX + (bG + cG²)X, one row a round. They push singular values near 1, not onto it.
NEWTON_SCHULZ = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
MIN_NORM = 1e-10  # So an expert that has had no tokens stays where it is, instead of becoming 0/0.


class HyperballState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # The name that optax uses; it hides tuple.count.


class MuonState(NamedTuple):
    momentum: Any


def hyperball(learning_rate: optax.Schedule) -> optax.GradientTransformation:
    """Moves each matrix against its direction by the rate times its own norm, then scales it back to that norm."""

    def init(params: Any) -> HyperballState:
        return HyperballState(count=jnp.zeros((), jnp.int32))

    def update(directions: Any, state: HyperballState, params: Any = None) -> tuple[Any, HyperballState]:
        rate = learning_rate(state.count)

        def change(direction: jax.Array, matrix: jax.Array) -> jax.Array:
            radius = _norm(matrix)
            moved = matrix - direction * (rate * radius / jnp.maximum(_norm(direction), MIN_NORM))
            return moved * (radius / jnp.maximum(_norm(moved), MIN_NORM)) - matrix

        return jax.tree.map(change, directions, params), HyperballState(count=state.count + 1)

    return optax.GradientTransformation(init, update)


def orthogonalize(matrices: jax.Array) -> jax.Array:
    """Five Newton-Schulz rounds: keeps each matrix's singular vectors and evens out its singular values."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    wide = matrices.mT if tall else matrices  # The Gram matrix is then the smaller of the two.

    def one_round(x: jax.Array, coefficients: jax.Array) -> tuple[jax.Array, None]:
        a, b, c = coefficients
        gram = x @ x.mT
        return a * x + (b * gram + c * (gram @ gram)) @ x, None

    wide, _ = jax.lax.scan(one_round, wide / (_norm(wide) + 1e-8), jnp.asarray(NEWTON_SCHULZ, wide.dtype))
    return wide.mT if tall else wide


def orthogonalize_sharded(matrices: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Devices trade pieces of every matrix for a few whole ones, so that no round needs a collective."""
    entries = (*spec, *[None] * (matrices.ndim - len(spec)))
    sides = [(side, axes) for side in (1, 2) if (axes := mesh_axes(entries[side - 3]))]

    def local(pieces: jax.Array) -> jax.Array:
        stack = pieces.reshape(-1, *pieces.shape[-2:])
        count, stack = len(stack), pad_axis(stack, 0, math.prod(current().size(*axes) for _, axes in sides))
        for side, axes in sides:
            stack = jax.lax.all_to_all(stack, axes, 0, side, tiled=True)
        stack = orthogonalize(stack)
        for side, axes in reversed(sides):
            stack = jax.lax.all_to_all(stack, axes, side, 0, tiled=True)
        return stack[:count].reshape(pieces.shape)

    return on_each_device(local, (spec,), spec)(matrices)


def muon_direction(momentum: float, rms: float | None = None) -> optax.GradientTransformation:
    """Nesterov momentum, orthogonalized. With `rms`, scaled so that its entries are about that size."""

    def direction(name: str, matrices: jax.Array) -> jax.Array:
        unit = orthogonalize_sharded(matrices, current().weight_specs.get(name, PartitionSpec()))
        return unit if rms is None else unit * (rms * math.sqrt(max(matrices.shape[-2:])))

    def init(params: Any) -> MuonState:
        return MuonState(momentum=jax.tree.map(jnp.zeros_like, params))

    def update(gradients: Any, state: MuonState, params: Any = None) -> tuple[Any, MuonState]:
        velocity = jax.tree.map(lambda m, g: momentum * m + g, state.momentum, gradients)
        directions = {name: direction(name, momentum * velocity[name] + gradients[name]) for name in gradients}
        return directions, MuonState(momentum=velocity)

    return optax.GradientTransformation(init, update)


def by_group(
    transforms: Mapping[str, optax.GradientTransformation], groups: Mapping[str, str]
) -> optax.GradientTransformation:
    """Applies each group's transform to its arrays in a flat dict.

    `optax.partition` does the same, but its wrappers' field names would become part of the checkpoint format.
    """
    for name, group in groups.items():
        if group not in transforms:
            raise UserError(f"The model puts {name} in the parameter group {group!r}. Use one of {sorted(transforms)}.")

    def members(arrays: Mapping[str, jax.Array], group: str) -> dict[str, jax.Array]:
        return {name: array for name, array in arrays.items() if groups[name] == group}

    def init(params: Any) -> dict[str, Any]:
        return {group: transform.init(members(params, group)) for group, transform in transforms.items()}

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, dict[str, Any]]:
        updates, new_state = {}, {}
        for group, transform in transforms.items():
            own, new_state[group] = transform.update(members(gradients, group), state[group], members(params, group))
            updates.update(own)
        return updates, new_state

    return optax.GradientTransformation(init, update)


def _norm(matrices: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(jnp.square(matrices), axis=(-2, -1), keepdims=True))
