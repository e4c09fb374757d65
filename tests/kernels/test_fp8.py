import jax
import jax.numpy as jnp
import numpy as np
import pytest

from marin_kernels import expected_amax, fp8_grouped_matmul, fp8_matmul, replicate_amax

RNG = np.random.default_rng(0)
ROWS, MATRICES, D_OUT = (RNG.normal(size=shape).astype(np.float32) for shape in ((20, 16), (2, 16, 8), (20, 8)))
AMAX = np.array([2.0, 4.0, 100.0], np.float32)  # The first is too low, so some inputs saturate.


def rounded(x, amax, dtype, top):
    scale = amax / np.float32(top)
    return np.clip(x / scale, -top, top).astype(dtype).astype(np.float64) * scale


@pytest.mark.parametrize("sizes", [None, (7, 13)], ids=["dense", "grouped"])
def test_products_are_those_of_e4m3_operands_and_e5m2_gradients(sizes):
    def run(rows, matrices, amax):
        return (
            fp8_grouped_matmul(rows, matrices, jnp.array(sizes), amax) if sizes else fp8_matmul(rows, matrices[0], amax)
        )

    out, pull_back = jax.vjp(jax.jit(run), ROWS, MATRICES, AMAX)
    d_rows, d_matrices, seen = pull_back(D_OUT)
    rows, matrices = (rounded(x, amax, jnp.float8_e4m3fn, 448) for x, amax in ((ROWS, AMAX[0]), (MATRICES, AMAX[1])))
    d_out, member = rounded(D_OUT, AMAX[2], jnp.float8_e5m2, 57344), np.repeat(np.eye(2), sizes or (20, 0), axis=0)
    np.testing.assert_allclose(out, np.einsum("mg,mk,gkn->mn", member, rows, matrices), atol=1e-4)
    np.testing.assert_allclose(d_rows, np.einsum("mg,mn,gkn->mk", member, d_out, matrices), atol=1e-4)
    np.testing.assert_allclose(d_matrices, np.einsum("mg,mk,mn->gkn", member, rows, d_out), atol=1e-4)
    assert seen.tolist() == [np.abs(x).max() for x in (ROWS, MATRICES if sizes else MATRICES[0], D_OUT)]


def test_a_gpu_is_given_the_8_bit_operands_themselves():
    step = jax.jit(jax.value_and_grad(lambda *operands: fp8_matmul(*operands).sum(), (0, 1)))
    text = step.trace(ROWS, MATRICES[0], AMAX).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert sorted((line.count("f8E4M3FN"), line.count("f8E5M2")) for line in products) == [(1, 1), (1, 1), (2, 0)]


def test_the_history_delays_the_scale_and_forgets_in_time():
    def step(history, size):
        def loss(history):
            first, second = replicate_amax(expected_amax(history), 2)
            return (
                fp8_matmul(size * jnp.ones((1, 1)), jnp.ones((1, 1)), first)
                + fp8_matmul(jnp.ones((1, 1)), jnp.ones((1, 1)), second)
            ).sum()

        return jax.grad(loss)(history), expected_amax(history)[0]

    _, used = jax.lax.scan(step, jnp.zeros((3, 2)), jnp.array([3.0, 50, 2, 2, 2]))
    assert used.tolist() == [32, 3, 50, 50, 2]
