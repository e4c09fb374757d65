import dataclasses

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marin_dagster.core import UserError
from marin_dagster.models import GrugMoe
from marin_dagster.models.grug import GrugMoeModel
from tests.models import numpy_grug

LENGTH = 14
SIZES = {"vocab_size": 50, "seq_len": LENGTH, "heads": 4, "kv_heads": 2, "head_dim": 8, "window": 4}
MAY = GrugMoe.cpu(32, **SIZES, layers=6, pko=True, long_rope=True, z_loss=0.01, balance_tokens=LENGTH)
OPTIONS = {"dense_width": 40, "latent_width": 12, "kv_latent": 10, "query_latent": 20, "ngram_buckets": 37}
TOKENS, TARGETS = np.random.default_rng(0).integers(50, size=(2, 2, LENGTH), dtype=np.int32)
SEGMENTS = np.array([[0] * LENGTH, [3] * 5 + [4] + [5] * 8], np.int32)
WEIGHTS = np.linspace(0, 1, 2 * LENGTH, dtype=np.float32).reshape(2, LENGTH)

logits = jax.jit(GrugMoeModel.logits, static_argnames="dtype")
loss_and_gradients = jax.jit(jax.value_and_grad(GrugMoeModel.loss, has_aux=True))


@pytest.fixture(scope="module")
def model(random_model):
    return random_model(MAY)


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def numpy_loss(weights):
    """The loss, and its cross-entropy part."""
    expected, _ = numpy_grug.forward(MAY, weights, TOKENS, SEGMENTS)
    nll = -np.take_along_axis(log_softmax(expected), TARGETS[..., None], -1)[..., 0]
    penalty = MAY.z_loss * np.log(np.exp(expected).sum(-1)) ** 2
    return np.average(nll + penalty, weights=WEIGHTS), np.average(nll, weights=WEIGHTS)


def test_the_may_variant_matches_numpy(model):
    expected, _ = numpy_grug.forward(MAY, model.weights(), TOKENS, SEGMENTS)
    np.testing.assert_allclose(logits(model, TOKENS, SEGMENTS), expected, atol=1e-4)


def test_an_unrolled_july_variant_without_a_shared_expert_matches_numpy_over_several_attention_blocks(random_model):
    model = random_model(GrugMoe.cpu(32, **{**SIZES, "window": 70}, shared_width=0))
    tokens, segments = np.resize(TOKENS, (1, 530)), np.repeat([0, 1], [240, 290])[None]
    expected, _ = numpy_grug.forward(model.config, model.weights(), tokens, segments)
    np.testing.assert_allclose(logits(model, tokens, segments), expected, atol=2e-4)


def test_every_option_at_once_matches_numpy_in_scanned_layers(random_model):
    model = random_model(dataclasses.replace(MAY, layers=9, **OPTIONS))
    expected, scores = numpy_grug.forward(model.config, model.weights(), TOKENS, SEGMENTS)

    @jax.jit
    def run(model):
        hidden, aux = model.hidden(TOKENS, SEGMENTS, dtype=jnp.float32, training=True)
        return hidden @ model.head_matrix(), aux.state.next_bias

    found, biases = run(model)
    np.testing.assert_allclose(found, expected, atol=2e-4)
    before = np.asarray(model.layers.experts.router_bias.array)
    np.testing.assert_allclose(
        biases, [numpy_grug.next_bias(*pair, 2, LENGTH) for pair in zip(scores, before, strict=True)], atol=2e-4
    )


def test_the_loss_and_the_next_bias_match_numpy(model):
    (loss, aux), _ = loss_and_gradients(model, TOKENS, TARGETS, SEGMENTS, WEIGHTS)
    np.testing.assert_allclose([loss, aux.metrics["cross_entropy"]], numpy_loss(model.weights()), rtol=1e-5)
    metrics = model.step_metrics(aux)
    assert metrics["min_expert_load"] < 1 < metrics["max_expert_load"]

    before, after = model.weights(), model.after_step(aux).weights()
    _, scores = numpy_grug.forward(MAY, before, TOKENS, SEGMENTS)
    name = "layers.experts.router_bias"
    expected = [numpy_grug.next_bias(s, np.asarray(b), 2, LENGTH) for s, b in zip(scores, before[name], strict=True)]
    np.testing.assert_allclose(after.pop(name), expected, atol=1e-4)
    assert all(after[name] is before[name] for name in after)


def test_every_gradient_matches_finite_differences_of_numpy(model):
    _, gradients = loss_and_gradients(model, TOKENS, TARGETS, SEGMENTS, WEIGHTS)
    weights = {name: np.asarray(array, np.float64) for name, array in model.weights().items()}
    rng, loss = np.random.default_rng(1), numpy_loss(weights)[0]
    for name, gradient in gradients.weights().items():
        direction = rng.normal(size=gradient.shape)
        slope = (numpy_loss({**weights, name: weights[name] + 1e-9 * direction})[0] - loss) / 1e-9
        assert np.sum(np.asarray(gradient) * direction) == pytest.approx(slope, rel=2e-3, abs=2e-4), name
    assert not np.asarray(gradients.layers.experts.router_bias.array).any()


def test_gradients_repeat_bit_for_bit(model):
    first, second = (loss_and_gradients(model, TOKENS, TARGETS, SEGMENTS, WEIGHTS) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_a_batch_without_weight_has_no_loss_and_no_gradient(model):
    (loss, _), gradients = loss_and_gradients(model, TOKENS, TARGETS, SEGMENTS, 0 * WEIGHTS)
    assert loss == 0
    assert not any(np.asarray(gradient).any() for gradient in jax.tree.leaves(gradients))


@settings(derandomize=True, deadline=None, max_examples=25)
@given(position=st.integers(0, LENGTH - 1), starts=st.lists(st.booleans(), min_size=LENGTH, max_size=LENGTH))
def test_a_token_affects_only_the_rest_of_its_own_document(model, position, starts):
    segments = np.stack([np.cumsum(starts)] * 2).astype(np.int32)
    changed = TOKENS.copy()
    changed[0, position] = (changed[0, position] + 1) % 50
    moved = np.abs(np.subtract(logits(model, changed, segments), logits(model, TOKENS, segments))).max(-1) > 1e-5
    assert moved[0].tolist() == [t >= position and segments[0, t] == segments[0, position] for t in range(LENGTH)]
    assert not moved[1].any()


def test_scores_and_next_logits_agree_with_logits(model):
    full = np.asarray(logits(model, TOKENS, SEGMENTS))
    targets = np.where(np.arange(LENGTH) % 2, full.argmax(-1), TARGETS)

    @jax.jit
    def run(model):
        return model.score(TOKENS, targets, SEGMENTS), model.next_logits(TOKENS, SEGMENTS, np.array([3, LENGTH - 1]))

    (logprobs, is_greedy), following = run(model)
    np.testing.assert_allclose(
        logprobs, np.take_along_axis(log_softmax(full), targets[..., None], -1)[..., 0], atol=1e-4
    )
    np.testing.assert_array_equal(is_greedy, full.argmax(-1) == targets)
    np.testing.assert_allclose(following, full[[0, 1], [3, LENGTH - 1]], atol=1e-4)


@pytest.mark.parametrize("unknown", [-1, 50])
def test_a_token_outside_the_vocabulary_gives_nan(model, unknown):
    tokens = TOKENS.copy()
    tokens[0, 3] = unknown
    assert np.isnan(logits(model, tokens, SEGMENTS)[0, 3]).all()


def test_bfloat16_compute_stays_close_and_keeps_float32_results(model):
    exact, rough = (np.asarray(logits(model, TOKENS, SEGMENTS, dtype=dtype)) for dtype in ("float32", "bfloat16"))
    assert rough.dtype == np.float32
    assert 0 < np.median(np.abs(rough - exact)) < 0.1 * exact.std()


def test_init_draws_independent_truncated_normals():
    config = GrugMoe.cpu(64, vocab_size=33_000)  # The embedding and the head are large enough to be drawn alone.
    weights = {name: np.asarray(w) for name, w in jax.jit(config.init)(key=jax.random.key(0)).weights().items()}
    starts = set()
    for name, array in weights.items():
        if name.endswith(("gain", "head_gate", "router_bias")):
            assert (array == name.endswith("gain")).all()
        else:
            unit = array / (0.5 / 8)
            assert 2.5 < np.abs(unit).max() <= 3
            assert unit.std() == pytest.approx(0.9866, abs=3 / unit.size**0.5)  # Cut at ±3 and not rescaled.
            assert unit.flat[0] not in starts
            starts.add(unit.flat[0])
    assert not np.array_equal(*weights["layers.attention.query"])


def test_parameter_groups(model):
    groups = model.parameter_groups()
    assert jax.tree.structure(groups) == jax.tree.structure(model)
    fields = {}
    for name, group in groups.weights().items():
        fields.setdefault(group, set()).add(name.split(".")[-1])
    assert fields == {
        "matrix": {"query", "key", "value", "output", "gate", "up", "down"},
        "head": {"head"},
        "vector": {"embedding", "router", "head_gate", "gain"},
        "state": {"router_bias"},
    }


@pytest.mark.parametrize(
    "config",
    [GrugMoe.cpu(96, shared_width=0), GrugMoe.cpu(96, **OPTIONS), GrugMoe.may_recipe(512), GrugMoe.july_recipe(2560)],
)
def test_recipes_trace_in_bfloat16_with_the_stated_parameter_count(config):
    model = jax.eval_shape(config.init, key=jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) == config.parameter_count()
    ids, weights = (jax.ShapeDtypeStruct((8, config.seq_len), dtype) for dtype in (jnp.int32, jnp.float32))
    gradient = jax.grad(lambda model, ids, weights: model.loss(ids, ids, ids, weights, jnp.bfloat16)[0])
    assert jax.eval_shape(gradient, model, ids, weights).weights() == model.weights()


def test_named_axes_map_to_a_mesh():
    model = GrugMoeModel.blank(GrugMoe.july_recipe(512))
    mapping = {"embed": "data", "expert": "expert", "expert_mlp": "model"}
    spec = hax.partitioning.pspec_for(model.layers.experts.gate, mapping)
    assert spec == jax.sharding.PartitionSpec(None, "expert", "data", "model")


def test_bad_batches_are_named(model):
    with pytest.raises(UserError, match=r"Pass integers \[batch, position\]"):
        model.logits(TOKENS[0], SEGMENTS[0])
    with pytest.raises(UserError, match=r"segment_ids has shape \(1, 14\)"):
        model.logits(TOKENS, SEGMENTS[:1])
    with pytest.raises(UserError, match="loss_weights has shape"):
        model.loss(TOKENS, TARGETS, SEGMENTS, WEIGHTS.T)
    uneven = GrugMoeModel.blank(dataclasses.replace(MAY, balance_tokens=5))
    with pytest.raises(UserError, match="balance_tokens is 5, which does not divide a batch of 28 tokens"):
        jax.eval_shape(GrugMoeModel.loss, uneven, TOKENS, TARGETS, SEGMENTS, WEIGHTS)
    assert jax.eval_shape(GrugMoeModel.score, uneven, TOKENS, TARGETS, SEGMENTS)[0].shape == TOKENS.shape
