"""Runs stacked layers in a scan, so that compile time does not grow with depth, under the run's remat policy."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import haliax as hax
import jax
import jax.numpy as jnp
from haliax import NamedArray
from jax import Array

from marin_dagster.models.execution import MOE_OUTPUT, ROUTING, current, sharded
from marin_kernels.portable_experts import ACTIVATIONS

_UNROLLED_LAYERS = 8  # On CPU, up to here, unrolling takes about 15% off a step. Elsewhere it only slows compilation.
_policies = jax.checkpoint_policies
# Routing is always kept: computed again, a near tie could fall the other way.
_KEEP_MOE = _policies.save_only_these_names(ROUTING, MOE_OUTPUT, ACTIVATIONS)
_POLICIES = {
    "full": _policies.save_only_these_names(ROUTING),
    "keep_moe": _KEEP_MOE,
    "keep_matmuls": _policies.save_from_both_policies(_KEEP_MOE, _policies.dots_with_no_batch_dims_saveable),
}

RunLayer = Callable[[NamedArray, Any, Array], tuple[NamedArray, Any]]


def scan_layers(run: RunLayer, x: NamedArray, stacks: Sequence[Any], kinds: Sequence[int]) -> tuple[NamedArray, Any]:
    """Applies `run(x, layer, depth)` for each depth, where the layer is the next one of `stacks[kinds[depth]]`.

    A stack is a module of NamedArrays whose first axis is the layer. Also returns what `run` gave beside `x`,
    stacked over the layers for which that was not None.
    """
    remat, on_one_cpu = current().remat, current().on_one_cpu

    def run_one(x: NamedArray, layer: Any, depth: Array) -> tuple[NamedArray, Any]:
        x, output = run(sharded(x), layer, depth)
        return sharded(x), output

    taken, depth, outputs = [0] * len(stacks), 0, []
    for unit, repeats in _repetitions(tuple(kinds)):
        unrolled = repeats == 1 or (len(kinds) <= _UNROLLED_LAYERS and on_one_cpu)
        one = run_one if remat == "none" else jax.checkpoint(run_one, policy=_POLICIES[remat], prevent_cse=unrolled)
        members = []
        for place, kind in enumerate(unit):
            step = unit.count(kind)
            rows = slice(taken[kind] + unit[:place].count(kind), taken[kind] + step * repeats, step)
            members.append(([leaf.array[rows] for leaf in _leaves(stacks[kind])], depth + place))
        x, found = _scan_unit(one, x, [stacks[kind] for kind in unit], members, repeats, unrolled)
        if found := [output for output in found if output is not None]:
            outputs.append(jax.tree.map(lambda *places: jax.lax.collapse(jnp.stack(places, axis=1), 0, 2), *found))
        taken = [count + unit.count(kind) * repeats for kind, count in enumerate(taken)]
        depth += len(unit) * repeats
    return x, jax.tree.map(lambda *parts: jnp.concatenate(parts), *outputs) if outputs else None


def _scan_unit(
    run: RunLayer, x: NamedArray, stacks: list[Any], members: list[tuple[list[Array], int]], repeats: int, unroll: bool
) -> tuple[NamedArray, list[Any]]:
    def body(x: NamedArray, slices: list[tuple[list[Array], Array]]) -> tuple[NamedArray, list[Any]]:
        outputs = []
        for stack, (arrays, depth) in zip(stacks, slices, strict=True):
            named = [hax.named(array, leaf.axis_names[1:]) for array, leaf in zip(arrays, _leaves(stack), strict=True)]
            x, output = run(x, jax.tree.unflatten(jax.tree.structure(stack, is_leaf=_is_named), named), depth)
            outputs.append(output)
        return x, outputs

    scanned = [(arrays, first + len(members) * jnp.arange(repeats)) for arrays, first in members]
    return jax.lax.scan(body, x, scanned, unroll=unroll)


def _repetitions(kinds: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], int]]:
    """Cuts a sequence into (unit, repeats), each time taking the repetition that covers the most."""
    while kinds:
        unit, repeats = kinds[:1], 1
        for size in range(1, len(kinds) // 2 + 1):
            count = max(n for n in range(1, len(kinds) // size + 1) if kinds[: n * size] == kinds[:size] * n)
            if count > 1 and size * count > len(unit) * repeats:
                unit, repeats = kinds[:size], count
        yield unit, repeats
        kinds = kinds[len(unit) * repeats :]


def _is_named(node: Any) -> bool:
    return isinstance(node, NamedArray)


def _leaves(stack: Any) -> list[NamedArray]:
    return jax.tree.leaves(stack, is_leaf=_is_named)
