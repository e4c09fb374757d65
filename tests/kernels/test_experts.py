from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marin_kernels import expert_mlp, expert_mlp_reference

TOKENS, ACTIVE, EXPERTS, WIDTH, EXPERT_WIDTH = 37, 2, 6, 8, 12


def operands(seed=0):
    rng = np.random.default_rng(seed)
    gate = (EXPERTS, WIDTH, EXPERT_WIDTH)
    shapes = [(TOKENS, WIDTH), (TOKENS, ACTIVE), gate, gate, (EXPERTS, EXPERT_WIDTH, WIDTH)]
    return [rng.normal(0, 0.5, shape).astype(np.float32) for shape in shapes]


def with_gradients(kernel):
    def run(chosen, x, *rest):
        out, pull_back = jax.vjp(lambda x, *rest: kernel(x, chosen, *rest), x, *rest)
        return out, *pull_back(jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))

    return jax.jit(run)


reference = with_gradients(expert_mlp_reference)


@cache
def blocked(block):
    return with_gradients(partial(expert_mlp, block=block))


def assert_matches(block, chosen, seed=0):
    chosen = np.asarray(chosen, np.int32)
    for got, expected in zip(blocked(block)(chosen, *operands(seed)), reference(chosen, *operands(seed)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=2e-5)


ROUTINGS = {
    "even": [[t % 6, (t + 1) % 6] for t in range(TOKENS)],
    "skewed": [[0, 1 + t % 5 if t % 7 == 0 else 1] for t in range(TOKENS)],
    "first and last experts empty": [[2, 3]] * TOKENS,
    "all on the first expert": [[0, 0]] * TOKENS,
    "all on the last expert": [[5, 5]] * TOKENS,
    "one row over a block each": np.repeat(range(6), [9, 9, 9, 13, 17, 17]).reshape(TOKENS, ACTIVE),
}


@pytest.mark.parametrize("block", [None, 4])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_values_and_gradients_match_the_reference(routing, block):
    assert_matches(block, ROUTINGS[routing])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(seed=st.integers(0, 2**16), concentration=st.sampled_from([0.05, 0.5, 50.0]))
def test_any_routing_is_dropless(seed, concentration):
    rng = np.random.default_rng(seed)
    assert_matches(4, rng.choice(EXPERTS, (TOKENS, ACTIVE), p=rng.dirichlet([concentration] * EXPERTS)), seed)


def test_an_expert_without_tokens_is_never_read():
    x, weights, *experts = operands()
    for matrix in experts:
        matrix[[0, 1, 4, 5]] = np.nan
    out, _, _, *d_experts = blocked(4)(np.full((TOKENS, ACTIVE), [2, 3], np.int32), x, weights, *experts)
    assert np.isfinite(out).all()
    assert not any(np.asarray(gradient)[[0, 1, 4, 5]].any() for gradient in d_experts)


def test_bfloat16_compute_keeps_float32_weight_gradients():
    chosen, (x, *rest) = np.asarray(ROUTINGS["even"], np.int32), operands()
    results = blocked(None)(chosen, x.astype(jnp.bfloat16), *rest)
    assert [result.dtype for result in results] == [jnp.bfloat16] * 2 + [jnp.float32] * 4
    for got, expected in zip(results, reference(chosen, x, *rest), strict=True):
        assert np.linalg.norm(np.float32(got) - expected) < 0.02 * np.linalg.norm(expected)


def test_fewer_rows_than_experts_and_no_rows():
    x, weights, *experts = operands()
    one = (x[:1], np.array([[4, 1]]), weights[:1], *experts)
    np.testing.assert_allclose(jax.jit(expert_mlp)(*one), jax.jit(expert_mlp_reference)(*one), atol=1e-5)
    assert expert_mlp(x[:0], np.zeros((0, 2), int), weights[:0], *experts).shape == (0, WIDTH)


def test_memory_follows_the_active_rows_not_the_expert_count():
    tokens, active, width, expert_width, experts = 4096, 4, 256, 128, 256
    gate = (experts, width, expert_width)
    shapes = [(tokens, width), (tokens, active), gate, gate, (experts, expert_width, width)]
    arguments = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    compiled = blocked(None).lower(jax.ShapeDtypeStruct((tokens, active), jnp.int32), *arguments).compile()
    # Running every expert on every token would take 64 times the rows.
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * tokens * active * width * 4


@pytest.mark.parametrize("tokens", [800, 5000], ids=["one product and its overflow", "large and small blocks"])
def test_larger_batches_match_under_any_routing_and_with_dropped_pairs(tokens):
    rng, experts = np.random.default_rng(0), 16
    shapes = [(tokens, 4), (tokens, 2), (experts, 4, 3), (experts, 4, 3), (experts, 3, 4)]
    floats = [rng.normal(0, 0.5, shape).astype(np.float32) for shape in shapes]
    routings = [rng.choice(experts + 1, (tokens, 2), p=rng.dirichlet([c] * (experts + 1))) for c in (0.05, 1, 1000)]
    for chosen in (*routings, np.full((tokens, 2), experts), np.full((tokens, 2), experts - 1)):
        for got, expected in zip(blocked(None)(chosen, *floats), reference(chosen, *floats), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-3, atol=3e-4)


def test_mismatched_shapes_are_named():
    x, weights, gate, up, down = operands()
    chosen = np.zeros((TOKENS, ACTIVE), np.int32)
    with pytest.raises(ValueError, match=r"chosen and weights \[tokens, active\]"):
        expert_mlp(x, chosen[:5], weights, gate, up, down)
    with pytest.raises(ValueError, match=r"down \[experts, expert_width, 8\]"):
        expert_mlp(x, chosen, weights, gate, up, up)
    with pytest.raises(ValueError, match="block must be at least 1"):
        expert_mlp(x, chosen, weights, gate, up, down, block=0)
