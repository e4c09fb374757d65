import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from marin_dagster.core import UserError
from marin_dagster.models.execution import Execution, executing
from marin_dagster.models.routing import balancing_bias, expert_load, kth_largest, route, top_k, within_capacity
from tests.models import numpy_grug

select = jax.jit(kth_largest)


@settings(derandomize=True, deadline=None)
@given(values=arrays(np.float32, (2, 9, 3), elements=st.floats(width=32, allow_nan=False)), k=st.integers(1, 9))
def test_kth_largest_equals_sorting(values, k):
    np.testing.assert_array_equal(select(values, k), np.sort(values, axis=1)[:, -k])


@jax.jit
def balance(scores, bias):
    routing = route(scores, bias, 2)
    return expert_load(routing.chosen, len(bias)), balancing_bias(scores, routing, None)


def test_balancing_evens_out_a_skewed_router_on_fresh_batches():
    rng, bias, loads = np.random.default_rng(0), np.zeros(8, np.float32), []
    for _ in range(12):
        load, bias = balance(rng.normal(np.linspace(-3, 3, 8), 1, (4096, 8)).astype(np.float32), bias)
        loads.append(np.asarray(load))
    assert loads[0].max() > 3
    assert loads[0].min() < 0.01
    np.testing.assert_allclose(loads[-1], 1, atol=0.15)


def test_a_batch_too_small_to_reach_every_expert_still_gives_a_bias():
    scores, bias = np.random.default_rng(0).normal(size=(2, 8)).astype(np.float32), np.zeros(8, np.float32)
    np.testing.assert_allclose(balance(scores, bias)[1], numpy_grug.next_bias(scores, bias, 2, 2), atol=1e-6)


@given(seed=st.integers(0, 2**16))
@settings(max_examples=20)
def test_capacity_keeps_each_experts_earliest_tokens_in_each_group(seed):
    chosen = np.argsort(np.random.default_rng(seed).random((24, 4)) * [1, 2, 3, 4])[:, :2]
    expected = chosen.copy()
    for group in np.split(expected, 2):
        for expert in range(4):
            group[tuple(np.argwhere(group == expert)[7:].T)] = 4  # 1.1 times an even share of 6, rounded up.
    np.testing.assert_array_equal(within_capacity(jnp.asarray(chosen), 4, 1.1, 12), expected)


def test_top_k_breaks_ties_as_jax_does():
    scores = jnp.asarray(np.random.default_rng(0).integers(4, size=(50, 8)), jnp.float32)
    jax.tree.map(np.testing.assert_array_equal, list(top_k(scores, 5)), list(jax.lax.top_k(scores, 5)))


def test_a_microbatch_cannot_balance_over_the_whole_batch():
    with executing(Execution(microbatches=2)), pytest.raises(UserError, match="Give it balance_tokens"):
        within_capacity(jnp.zeros((8, 1), int), 4, 1.0, None)
