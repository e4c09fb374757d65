"""Top-k routing with quantile balancing, which evens out the experts' load without an auxiliary loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from marin_dagster.core import UserError

_WEIGHT_TOTAL = 2.5


class Routing(NamedTuple):
    chosen: Array  # [tokens, active] expert ids
    weights: Array  # [tokens, active]
    runner_up: Array  # [tokens] the biased score of the best expert that was not chosen


def route(scores: Array, bias: Array, active: int) -> Routing:
    """`scores` is [tokens, experts]. The bias decides which experts are chosen, but not their weights."""
    top, ranked = lax.top_k(lax.stop_gradient(scores + bias[None, :]), active + 1)
    chosen = ranked[:, :active]
    gates = jax.nn.sigmoid(jnp.take_along_axis(scores, chosen, axis=1, mode="promise_in_bounds"))
    return Routing(chosen, _WEIGHT_TOTAL * gates / (gates.sum(axis=1, keepdims=True) + 1e-9), top[:, active])


def expert_load(chosen: Array, experts: int) -> Array:
    """[experts] tokens received, as a multiple of an even share."""
    return jnp.bincount(chosen.reshape(-1), length=experts) * (experts / chosen.size)


def balancing_bias(scores: Array, routing: Routing, group_tokens: int | None) -> Array:
    """[experts] the bias under which each expert would have won an even share of these tokens, the others unchanged.

    Consecutive runs of `group_tokens` tokens are balanced apart, and their thresholds averaged.
    """
    tokens, experts = scores.shape
    group = group_tokens or tokens
    if tokens % group:
        raise UserError(
            f"balance_tokens is {group:,}, which does not divide a batch of {tokens:,} tokens. "
            "Set it to a divisor of batch size × seq_len, or to None for the whole batch."
        )
    margins = lax.stop_gradient(scores - routing.runner_up[:, None]).reshape(-1, group, experts)
    share = max(1, group * routing.chosen.shape[1] // experts)
    thresholds = kth_largest(margins, share).mean(axis=0)
    return thresholds.mean() - thresholds


def kth_largest(values: Array, k: int) -> Array:
    """The exact k-th largest along axis 1 of float32 [groups, tokens, experts], found one bit at a time.

    32 counting passes cost less than a sort on CPU, and counts add up across devices where sorted runs do not.
    """
    sign = jnp.uint32(1 << 31)
    bits = lax.bitcast_convert_type(values, jnp.uint32)
    ordered = jnp.where(bits >= sign, ~bits, bits | sign)  # Compares as the floats do.

    def try_bit(i: Array, found: Array) -> Array:
        candidate = found | (sign >> i.astype(jnp.uint32))
        return jnp.where(jnp.sum(ordered >= candidate[:, None, :], axis=1) >= k, candidate, found)

    found = lax.fori_loop(jnp.int32(0), jnp.int32(32), try_bit, jnp.zeros_like(ordered[:, 0]))
    return lax.bitcast_convert_type(jnp.where(found >= sign, found ^ sign, ~found), jnp.float32)
