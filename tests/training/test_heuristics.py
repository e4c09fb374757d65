import pytest

from marin_dagster.training import RunSize, heuristics
from marin_dagster.training.hardware import model_flops_utilization


# Marin's compute-optimal runs at length 4,096. The one at width 768 used 64 where the rule gives 128.
@pytest.mark.parametrize(
    ("used", "steps", "rule"), [(32, 10_980, 32), (64, 16_875, 128), (128, 16_080, 128), (256, 14_325, 256)]
)
def test_batch_sizes_of_the_published_runs(used, steps, rule):
    assert heuristics.batch_size(used * steps * 4096, 4096) == rule


def test_batch_size_boundaries():
    exactly = 64 * 16_384 * 128
    assert [heuristics.batch_size(tokens, 128) for tokens in (1, exactly, exactly + 1)] == [32, 64, 128]


def test_rates_at_width_512():
    run = RunSize(width=512, steps=10_980, tokens_per_step=32 * 4096)
    assert heuristics.adam_learning_rate(run) == pytest.approx(2.2625e-3, rel=1e-3)
    assert heuristics.hyperball_learning_rate(run) == pytest.approx(9.804e-3, rel=1e-3)
    assert heuristics.beta2(run) == pytest.approx(0.999)
    assert heuristics.epsilon(run) == pytest.approx(1.0139e-15, rel=1e-3, abs=0)


def test_limits():
    short = RunSize(width=64, steps=1, tokens_per_step=2**24)
    assert heuristics.adam_learning_rate(short) == heuristics.hyperball_learning_rate(short) == 0.05
    assert heuristics.beta2(short) == 0.95
    assert heuristics.beta2(RunSize(width=64, steps=1, tokens_per_step=128)) == 0.9999


def test_mfu_needs_a_known_peak():
    assert model_flops_utilization(275e12, ["TPU v4"] * 4) == pytest.approx(0.25)
    assert model_flops_utilization(1e9, ["cpu"]) is None
