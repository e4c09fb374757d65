"""The optimisers against a float64 NumPy version that handles one matrix at a time."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from marin_dagster.core import UserError
from marin_dagster.training import AdamH, AdamW, Muon, MuonH, Optimizer, RunSize
from marin_dagster.training.transforms import orthogonalize

RUN = RunSize(width=512, steps=200, tokens_per_step=131_072)
SHAPES = {"experts": (2, 3, 6, 4), "wide": (4, 6), "head": (4, 9), "embedding": (9, 4), "gain": (4,)}
GROUPS = {"experts": "matrix", "wide": "matrix", "head": "head", "embedding": "vector", "gain": "vector"}
ROUNDS = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


def random_arrays(seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return {name: (scale * rng.normal(size=shape)).astype(np.float32) for name, shape in SHAPES.items()}


def optimize(optimizer, params, gradients):
    transform = optimizer.transform(RUN, GROUPS)

    def step(carry, gradient):
        updates, state = transform.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    stacked = {name: np.stack([gradient[name] for gradient in gradients]) for name in params}
    return jax.device_get(jax.jit(lambda p, g: jax.lax.scan(step, (p, transform.init(p)), g)[0][0])(params, stacked))


def by_singular_values(matrix):
    """Newton-Schulz is an odd polynomial of the singular values, so this shares no matrix product with the code."""
    left, values, right = np.linalg.svd(matrix / (np.linalg.norm(matrix) + 1e-8), full_matrices=False)
    for a, b, c in ROUNDS:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def reference(param, gradients, rule):
    if rule != "adam" and param.ndim > 2:
        return np.stack([reference(member, gradients[:, i], rule) for i, member in enumerate(param)])
    adam_rate = 0.06602 * (200 * 131_072) ** -0.395 * 512**-0.15 * 131_072**0.5
    beta1, beta2, epsilon = 0.9062, 0.999, 9.676e-18 * 200**0.5
    param, first, second = param.astype(np.float64), 0, 0
    for taken, gradient in enumerate(gradients.astype(np.float64)):
        fraction = (taken + 1) / 3 if taken < 2 else (200 - taken) / 198
        if rule == "muonh":
            first = 0.95 * first + gradient
            direction = by_singular_values(0.95 * first + gradient)
        else:
            first = beta1 * first + (1 - beta1) * gradient
            second = beta2 * second + (1 - beta2) * gradient**2
            direction = first / (1 - beta1 ** (taken + 1)) / (np.sqrt(second / (1 - beta2 ** (taken + 1))) + epsilon)
        if rule == "adam":
            param = param - fraction * adam_rate * direction
        else:
            radius = np.linalg.norm(param)
            moved = param - fraction * min(13 / 3 * adam_rate, 0.05) * direction * radius / np.linalg.norm(direction)
            param = moved * radius / np.linalg.norm(moved)
    return param


@pytest.mark.parametrize(("optimizer", "matrix_rule"), [(MuonH(), "muonh"), (AdamH(), "adamh")])
def test_matches_numpy(optimizer, matrix_rule):
    params, gradients = random_arrays(0), [random_arrays(seed, 0.01) for seed in range(1, 9)]
    result = optimize(optimizer, params, gradients)
    for name, group in GROUPS.items():
        rule = {"matrix": matrix_rule, "head": "adamh", "vector": "adam"}[group]
        expected = reference(params[name], np.stack([gradient[name] for gradient in gradients]), rule)
        assert np.abs(expected - params[name]).max() > 0.01
        np.testing.assert_allclose(result[name], expected, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("kind", [AdamW, Muon])
def test_weight_decay_and_clipping_match_numpy(kind):
    params, gradients = random_arrays(0), [random_arrays(seed, 0.02 * seed) for seed in range(1, 9)]
    result = optimize(kind(learning_rate=0.05, warmup=0, cooldown=0), params, gradients)
    norms = [np.sqrt(sum(np.square(array).sum() for array in gradient.values())) for gradient in gradients]
    assert min(norms) < 1 < max(norms)
    for name in ("wide", "head", "embedding"):
        param, first, second = params[name].astype(np.float64), 0, 0
        for step, (gradient, norm) in enumerate(zip(gradients, norms, strict=True), start=1):
            clipped = gradient[name] / max(norm, 1)
            if kind is Muon and name == "wide":
                first = 0.95 * first + clipped
                direction = 0.2 * 6**0.5 * by_singular_values(0.95 * first + clipped)
            else:
                first, second = 0.9 * first + 0.1 * clipped, 0.95 * second + 0.05 * clipped**2
                direction = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.95**step)) + 1e-8)
            param = param - 0.05 * (direction + 0.1 * param * (name != "embedding"))
        np.testing.assert_allclose(result[name], param, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("kind", [MuonH, AdamH])
def test_norms_stay_whatever_the_gradients(kind):
    # The tiny scales lie where float32 squares underflow and only epsilon is left.
    scales = [0.0, 1e-30, 1e-22, 1e-19, 1e-17, 1e-8, 1.0, 1e6]
    gradients = [random_arrays(step, scales[step // 250]) for step in range(2000)]
    for gradient in gradients:
        gradient["experts"][1, 2] = 0  # An expert that never gets a token.
    params = random_arrays(0)
    result = optimize(kind(learning_rate=0.05, adam_learning_rate=1e-4, final_fraction=1), params, gradients)
    for name in ("experts", "wide", "head"):
        before, after = (np.linalg.norm(arrays[name], axis=(-2, -1)) for arrays in (params, result))
        np.testing.assert_allclose(after, before, rtol=1e-4)
        assert np.abs(result[name] - params[name]).max() > 0.1
    np.testing.assert_array_equal(result["experts"][1, 2], params["experts"][1, 2])
    assert np.abs(result["embedding"] - params["embedding"]).max() < 2000 * 1e-4


@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (1, 7)])
def test_orthogonalize_brings_singular_values_near_one(shape):
    matrix = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    np.testing.assert_allclose(np.linalg.svd(orthogonalize(jnp.asarray(matrix)), compute_uv=False), 1, atol=0.05)


@pytest.mark.parametrize(
    ("settings", "steps", "expected"),
    [
        ({}, 1000, {0: 1 / 11, 9: 10 / 11, 10: 1, 505: 0.5, 999: 1 / 990, 1000: 0}),
        ({"warmup": 0.07}, 100, {6: 7 / 8, 7: 1}),
        ({"warmup": 0, "final_fraction": 0.05}, 100, {0: 1, 50: 0.525, 100: 0.05}),
        ({}, 1, {0: 1}),
        ({"warmup": 0, "cooldown": 0.2, "rate_scale": 0.5}, 100, {0: 0.5, 80: 0.5, 90: 0.25}),
        ({"warmup": 0, "cooldown": 0}, 100, {0: 1, 99: 1}),
        ({"warmup": 0, "cooldown_shape": "cosine"}, 90, {0: 1, 30: 0.75, 45: 0.5}),
    ],
)
def test_schedule(settings, steps, expected):
    schedule = MuonH(**settings).schedule(RunSize(width=64, steps=steps, tokens_per_step=1), 2.0)
    assert {taken: float(schedule(taken)) / 2 for taken in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": -1},
        {"learning_rate": "0.01"},
        {"adam_learning_rate": float("nan")},
        {"beta1": 1},
        {"beta2": 1},
        {"epsilon": 1e-40},
        {"momentum": True},
        {"warmup": 100},
        {"cooldown": 2},
        {"cooldown_shape": "step"},
        {"rate_scale": 0},
        {"final_fraction": 2},
    ],
)
def test_bad_setting_is_named(settings):
    with pytest.raises(UserError, match=f"MuonH's {next(iter(settings))} is"):
        MuonH(**settings)


def test_unknown_group_is_named():
    with pytest.raises(UserError, match="puts gain in the parameter group 'bias'"):
        MuonH().transform(RUN, {"gain": "bias"})


def test_a_subclass_must_give_its_transform():
    @dataclass(frozen=True, kw_only=True)
    class Incomplete(Optimizer):
        def peak_learning_rate(self, run):
            return 1.0

    with pytest.raises(TypeError, match="transform"):
        Incomplete()
