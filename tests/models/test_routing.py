import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from marin_dagster.models.routing import balancing_bias, expert_load, kth_largest, route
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
