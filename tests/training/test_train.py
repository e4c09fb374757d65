"""The declaration: sizes, keys and refusals. Nothing here trains."""

import subprocess
import sys

import pytest

from marin_dagster.core import Step, UserError
from marin_dagster.core.identity import Identifier
from marin_dagster.models import GrugMoe
from marin_dagster.training import AdamH, MuonH, Train


class Cache(Step):
    produces = "tokens"
    version = 1

    def build(self, ctx):
        return {"name": self.name}


WEB, CODE = Cache("web"), Cache("code")


def declare(**overrides):
    return Train("run", **{"model": GrugMoe.cpu(64), "data": WEB, "tokens": 1e5, "batch_size": 8, **overrides})


def version(**overrides):
    return Identifier().declared_version(declare(**overrides))


def test_sizes():
    run = declare()
    assert (run.sequences_per_step, run.tokens_per_step, run.steps, run.size.tokens) == (8, 1024, 97, 99_328)
    assert run.flops == 3 * 99_328 * GrugMoe.cpu(64).flops_per_token()
    published = declare(model=GrugMoe.may_recipe(1024), tokens=16_080 * 128 * 4096, batch_size=None)
    assert (published.sequences_per_step, published.steps) == (128, 16_080)


def test_only_the_mathematics_is_in_the_key():
    same = [{"tokens": 100_000}, {"data": {WEB: 1.0}}, {"checkpoint_every": 5, "checkpoint_minutes": 1, "log_every": 1}]
    assert {version(**overrides) for overrides in same} == {version()}
    different = [
        {},
        {"seed": 1},
        {"dtype": "bfloat16"},
        {"batch_size": 4},
        {"optimizer": AdamH()},
        {"optimizer": MuonH(learning_rate=0.01)},
        {"optimizer": MuonH(warmup=0.1)},
    ]
    assert len({version(**overrides) for overrides in different}) == len(different)


def test_saves_at_the_first_step_past_each_multiple():
    run = declare(tokens=10 * 1024, checkpoint_every=2560)
    assert [step for step in range(12) if run.saves_at(step)] == [3, 5, 8]
    assert not any(declare().saves_at(step) for step in range(100))


def test_checkpoint_references():
    run = declare()
    assert run.checkpoint(10).name == "run/step-000010"
    assert run.checkpoint(97) is run
    with pytest.raises(UserError, match="ends at step 97"):
        run.checkpoint(98)
    with pytest.raises(UserError, match="checkpoint step is 0"):
        run.checkpoint(0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tokens": 1000}, "less than one batch of 8 sequences of 128 tokens. Raise it to at least 1,024"),
        ({"tokens": "1e9"}, "tokens is '1e9'"),
        ({"tokens": float("inf")}, "tokens is inf"),
        ({"data": {WEB: 1, CODE: -1}}, "weight for code is -1"),
        ({"data": {WEB: float("nan")}}, "weight for web is nan"),
        ({"data": {WEB: 0}}, "no weight above 0"),
        ({"data": {}}, "no weight above 0"),
        ({"data": [WEB, CODE]}, "dict from such steps to their weights"),
        ({"data": {"web": 1}}, "dict from such steps to their weights"),
        ({"model": GrugMoe}, "Pass a config"),
        ({"optimizer": MuonH}, "Pass an Optimizer"),
        ({"dtype": "float16"}, "dtype is 'float16'"),
        ({"batch_size": 2.5}, "batch_size is 2.5"),
        ({"seed": -1}, "seed is -1"),
        ({"checkpoint_every": 0}, "checkpoint_every is 0"),
        ({"log_every": 0}, "log_every is 0"),
    ],
)
def test_bad_config_is_refused_at_declaration(overrides, message):
    with pytest.raises(UserError, match=message):
        declare(**overrides)


def test_sizes_wait_only_for_the_results_that_they_need():
    assert declare(optimizer=MuonH(learning_rate=CODE.result("rate")), data={WEB: CODE.result("weight")}).steps == 97
    for overrides in ({"tokens": CODE.result("tokens")}, {"model": CODE.result("width").map(GrugMoe.cpu)}):
        run = declare(**overrides)
        assert run.checkpoint(10).name == "run/step-000010"
        with pytest.raises(UserError, match="depends on an upstream result"):
            _ = run.flops


def test_declaring_imports_nothing_heavy():
    code = "import sys, marin_dagster.training; print(sorted({'jax', 'numpy', 'optax', 'dagster'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
