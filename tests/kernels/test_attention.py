from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marin_kernels import attention, attention_reference

LENGTH = 29
ONE_DOCUMENT = np.zeros((2, LENGTH), np.int32)


def operands():
    rng = np.random.default_rng(0)
    return [rng.normal(size=(2, LENGTH, heads, 4)).astype(np.float32) for heads in (6, 2, 2)]


def with_gradients(kernel):
    def run(q, k, v, segment_ids, window):
        out, pull_back = jax.vjp(lambda *qkv: kernel(*qkv, segment_ids, window=window, scale=0.7), q, k, v)
        return out, *pull_back(jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))

    return jax.jit(run)


reference = with_gradients(attention_reference)


@cache
def blocked(block):
    return with_gradients(partial(attention, block=block))


def segment_rows():
    ids = st.lists(st.integers(-1, 2), min_size=LENGTH, max_size=LENGTH)
    return st.lists(ids | ids.map(sorted) | st.just(list(range(LENGTH))), min_size=2, max_size=2)


@pytest.mark.parametrize("block", [None, 8])
@settings(derandomize=True, deadline=None, max_examples=60)
@given(segment_ids=segment_rows(), window=st.integers(1, LENGTH + 3))
def test_values_and_gradients_match_the_reference(block, segment_ids, window):
    arguments = (*operands(), np.asarray(segment_ids, np.int32), window)
    for got, expected in zip(blocked(block)(*arguments), reference(*arguments), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, equal_nan=False)


def test_the_defaults_are_plain_causal_attention():
    expected = jax.jit(partial(jax.nn.dot_product_attention, is_causal=True))(*operands())
    for kernel in (attention, attention_reference):
        np.testing.assert_allclose(jax.jit(kernel)(*operands(), ONE_DOCUMENT), expected, atol=1e-5)


def test_scores_beyond_the_range_of_exp_stay_finite():
    q, k, v = operands()
    arguments = (200 * q, k, v, ONE_DOCUMENT, LENGTH)
    results = blocked(8)(*arguments)
    np.testing.assert_allclose(results[0], reference(*arguments)[0], atol=1e-3)
    assert all(np.isfinite(result).all() for result in results)


@pytest.mark.parametrize(
    ("segment_ids", "window"), [(ONE_DOCUMENT, 9), (ONE_DOCUMENT + (np.arange(LENGTH) >= 8), LENGTH)]
)
def test_masked_blocks_are_skipped(segment_ids, window):
    # A block that was merely masked would still spread its NaNs, as 0 × NaN.
    q, k, v = operands()
    v[:, :8] = v[:, 24:] = np.nan
    out, d_q, *_ = blocked(8)(q, k, v, segment_ids.astype(np.int32), window)
    assert np.isfinite(out[:, 16:24]).all()
    assert np.isfinite(d_q[:, 16:24]).all()


def test_bfloat16_stays_close():
    results = blocked(8)(*(x.astype(jnp.bfloat16) for x in operands()), ONE_DOCUMENT, 11)
    for got, expected in zip(results, reference(*operands(), ONE_DOCUMENT, 11), strict=True):
        assert got.dtype == jnp.bfloat16
        assert np.linalg.norm(np.float32(got) - expected) < 0.03 * np.linalg.norm(expected)


def test_memory_at_length_8192_is_a_few_copies_of_the_queries():
    q, k = (jax.ShapeDtypeStruct((1, 8192, heads, 128), jnp.float32) for heads in (4, 1))
    compiled = blocked(None).lower(q, k, k, jax.ShapeDtypeStruct((1, 8192), jnp.int32), 2048).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 4 * q.size  # All scores would be 64 copies.


def test_bad_arguments_are_named():
    q, k, v = operands()
    with pytest.raises(ValueError, match=r"heads \(5\) must be a multiple of kv_heads \(2\)"):
        attention(q[:, :, :5], k, v, ONE_DOCUMENT)
    with pytest.raises(ValueError, match=r"k and v \[batch, length, kv_heads, head_dim\]"):
        attention(q, k[:, :3], v[:, :3], ONE_DOCUMENT)
    with pytest.raises(ValueError, match="expected segment_ids"):
        attention(q, k, v, ONE_DOCUMENT[0])
    with pytest.raises(ValueError, match="window must be at least 1"):
        attention(q, k, v, ONE_DOCUMENT, window=0)


def test_strips_of_a_short_sequence_match_the_reference():
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, 300, heads, 4)).astype(np.float32) for heads in (4, 2, 2))
    arguments = (q, k, v, np.sort(rng.integers(3, size=(2, 300))), 150)
    for got, expected in zip(blocked(None)(*arguments), reference(*arguments), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=2e-5)
