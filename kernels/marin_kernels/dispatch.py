"""Expert parallelism. Call it inside `shard_map`, where each device along an axis holds some tokens and some experts.

Both methods are dropless in bounded memory, and save only their inputs: the backward pass sends the tokens again,
beside their gradients. With FP8, those two travel in 8 bits. Results are sums or terms of sums, and never do.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from marin_kernels import fp8
from marin_kernels.backends import PORTABLE, Backends
from marin_kernels.blocks import rank_in_group, round_up
from marin_kernels.experts import collect, expert_mlp, fill_slots, spread, take_rows

METHODS = ("ring", "all_to_all")
_HEADROOM = 1.25  # Of an all-to-all's buffers over an even share. What does not fit goes in another round.

Experts = tuple[Array, Array, Array, Array | None]  # gate, up, down, amax


class _Plan(NamedTuple):
    axis: str | None
    method: str
    backends: Backends

    def local(self, x: Array, chosen: Array, weights: Array, experts: Experts) -> Array:
        fill = 1 if self.axis is None else 1 / (lax.axis_size(self.axis) if self.method == "ring" else _HEADROOM)
        return expert_mlp(x, chosen, weights, *experts, fill=fill, backends=self.backends)


def parallel_expert_mlp(
    x: Array,
    chosen: Array,
    weights: Array,
    gate: Array,
    up: Array,
    down: Array,
    amax: Array | None = None,
    *,
    axis: str | None,
    method: str = "all_to_all",
    backends: Backends = PORTABLE,
) -> Array:
    """As `expert_mlp`, where device i along `axis` holds the i-th block of experts and `chosen` counts over all.

    "ring" passes all tokens round the devices, and "all_to_all" sends each only to its experts. With `amax`, tokens
    are rounded as for the wire even on one device, so that the mesh does not change the mathematics.
    """
    if method not in METHODS:
        raise ValueError(f"method is one of {', '.join(METHODS)}, not {method!r}")
    if axis is not None and lax.axis_size(axis) == 1:
        axis = None
    if axis is None and amax is None:
        return expert_mlp(x, chosen, weights, gate, up, down, backends=backends)
    return _dispatched(_Plan(axis, method, backends), x, chosen, weights, (gate, up, down, amax))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dispatched(plan: _Plan, x: Array, chosen: Array, weights: Array, experts: Experts) -> Array:
    def run(rows: tuple, chosen: Array, weights: Array, _: Any) -> tuple[Array, Array | None, None]:
        inputs = _unpack(rows[0], fp8.FORWARD, x.dtype)
        return plan.local(inputs, chosen, weights, experts), None, None

    return _exchange(plan, run, (_pack(x, fp8.FORWARD, experts),), chosen, weights, len(experts[0]), None)[0].astype(
        x.dtype
    )


def _backward(plan: _Plan, saved: tuple, d_out: Array) -> tuple:
    x, chosen, weights, experts = saved

    def run(rows: tuple, chosen: Array, weights: Array, totals: Experts) -> tuple[Array, Array, Experts]:
        def local(inputs: Array, weights: Array, experts: Experts) -> Array:
            return plan.local(inputs, chosen, weights, experts)

        _, pull_back = jax.vjp(local, _unpack(rows[0], fp8.FORWARD, x.dtype), weights, experts)
        d_inputs, d_weights, (d_gate, d_up, d_down, seen) = pull_back(_unpack(rows[1], fp8.GRADIENT, x.dtype))
        seen = None if totals[3] is None else jnp.maximum(totals[3], seen)
        return d_inputs, d_weights, (totals[0] + d_gate, totals[1] + d_up, totals[2] + d_down, seen)

    rows = (_pack(x, fp8.FORWARD, experts), _pack(d_out, fp8.GRADIENT, experts))
    zeros = jax.tree.map(lambda matrix: jnp.zeros(matrix.shape, jnp.float32), experts)
    d_x, d_weights, totals = _exchange(plan, run, rows, chosen, weights, len(experts[0]), zeros)
    d_experts = jax.tree.map(lambda total, matrix: total.astype(matrix.dtype), totals, experts)
    return d_x.astype(x.dtype), None, d_weights.astype(weights.dtype), d_experts


_dispatched.defvjp(lambda plan, *operands: (_dispatched(plan, *operands), operands), _backward)


def _pack(rows: Array, dtype: Any, experts: Experts) -> tuple[Array, ...]:
    return (rows,) if experts[3] is None else fp8.pack_rows(rows, dtype)


def _unpack(packed: tuple[Array, ...], dtype: Any, to: Any) -> Array:
    return packed[0] if len(packed) == 1 else fp8.unpack_rows(packed, dtype, to)


# (rows, local expert ids, weights, carry) to (a result for each row, one for each weight or None, carry)
Work = Callable[[tuple, Array, Array, Any], tuple[Array, Any, Any]]


def _exchange(plan: _Plan, work: Work, rows: tuple, chosen: Array, weights: Array, held: int, carry: Any) -> tuple:
    """Takes `rows` to their experts' devices, does `work` there, and brings its results home, summed."""
    if plan.axis is None:
        return work(rows, chosen, weights, carry)
    sums = (jnp.zeros(rows[0][0].shape, jnp.float32), jnp.zeros(weights.shape, jnp.float32))
    method = _ring if plan.method == "ring" else _all_to_all
    return method(plan.axis, work, (rows, chosen, weights), held, sums, carry)


def _ring(axis: str, work: Work, tokens: tuple, held: int, sums: tuple, carry: Any) -> tuple:
    devices, first = lax.axis_size(axis), lax.axis_index(axis) * held
    pass_on = partial(lax.ppermute, axis_name=axis, perm=[(i, (i + 1) % devices) for i in range(devices)])

    def visit(_: Array, state: tuple) -> tuple:
        (rows, chosen, weights), (by_row, by_weight), carry = state
        local = jnp.where((chosen >= first) & (chosen < first + held), chosen - first, held)
        for_rows, for_weights, carry = work(rows, local, weights, carry)
        by_weight = by_weight if for_weights is None else pass_on(by_weight + for_weights)
        return pass_on(state[0]), (pass_on(by_row + for_rows), by_weight), carry

    _, sums, carry = lax.fori_loop(0, devices, visit, (tokens, sums, carry))
    return *sums, carry


def _all_to_all(axis: str, work: Work, tokens: tuple, held: int, sums: tuple, carry: Any) -> tuple:
    rows, chosen, weights = tokens
    devices = lax.axis_size(axis)
    room = min(chosen.size, round_up(math.ceil(_HEADROOM * chosen.size / devices), 8))
    swap = partial(lax.all_to_all, axis_name=axis, split_axis=0, concat_axis=0, tiled=True)
    target = chosen.reshape(-1) // held
    rank, counts = rank_in_group(target, devices)

    def one_round(number: Array, state: tuple) -> tuple:
        (by_row, by_weight), carry = state
        slot = jnp.where(rank // room == number, target * room + rank % room, devices * room)
        slots = fill_slots(slot.reshape(chosen.shape), devices * room)
        local = (chosen % held).reshape(-1, 1).at[slots.pair].get(mode="fill", fill_value=held)
        sent = (jax.tree.map(lambda x: spread(x, slots), rows), local, take_rows(weights.reshape(-1, 1), slots.pair))
        arrived, ids, factors = jax.tree.map(swap, sent)
        for_rows, for_weights, carry = work(arrived, ids, factors, carry)
        if for_weights is not None:
            by_weight += take_rows(swap(for_weights)[:, 0], slots.of_pair)
        return (by_row + collect(swap(for_rows), slots), by_weight), carry

    # The whole mesh takes the same number of rounds: XLA expects every device to reach each collective.
    rounds = -(-lax.pmax(counts.max(), jax.sharding.get_abstract_mesh().manual_axes) // room)
    sums, carry = lax.fori_loop(0, rounds, one_round, (sums, carry))
    return *sums, carry
