"""The declaration: sizes, keys and refusals. Nothing here trains."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from marin_dagster.core import Step, UserError
from marin_dagster.core.identity import Identifier
from marin_dagster.models import GrugMoe
from marin_dagster.training import AdamH, Mesh, MuonH, Phase, TensorBoard, Train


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
    same = [{"tokens": 100_000}, {"data": {WEB: 1.0}}, {"checkpoint_every": 5e3, "checkpoint_minutes": 1}]
    same += [{"data": [Phase(3, {WEB: 2})], "batch_size": {0: 8}, "validation": {}, "keep_optimizer": False}]
    same += [{"mesh": Mesh(expert=2), "microbatch_size": 8, "remat": "full", "kernels": "fused"}]
    same += [{"trackers": [TensorBoard("logs")], "profile_steps": (2, 3), "checkpoint_steps": [4], "stall_minutes": 1}]
    assert {version(**overrides) for overrides in same} == {version()}
    different = [
        {},
        {"seed": 1},
        {"dtype": "bfloat16"},
        {"batch_size": 4},
        {"batch_size": {0: 8, 9: 16}},
        {"fp8": True},
        {"shuffle_len": 512},
        {"data": [Phase(1, WEB), Phase(1, {WEB: 1, CODE: 1})]},
        {"data": [Phase(1, {WEB: 1, CODE: 1}), Phase(1, WEB)]},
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
        ({"checkpoint_every": 50}, "less than one step. It counts tokens"),
        ({"batch_size": {0: 8, 50_000: 16}}, "Its keys count steps"),
        ({"microbatch_size": 4}, "balance_tokens that divide a microbatch of 512"),
        ({"model": GrugMoe.cpu(64, balance_tokens=1000)}, "does not divide a batch of 1,024"),
        ({"mesh": Mesh(data=3)}, "splits each batch 3 ways"),
        ({"mesh": Mesh(expert=3), "batch_size": 6}, "8 experts do not divide"),
        ({"batch_size": {10: 8}}, "no size to start with"),
        ({"batch_size": {0: 8, 5: 0}}, "batch_size after 5 steps is 0"),
        ({"batch_size": {0: 8, 5: 12}, "microbatch_size": 8}, "microbatch_size is 8. Set it to a divisor of 12"),
        ({"data": [Phase(1, WEB), Phase(0, CODE)]}, "share is 0"),
        ({"data": [Phase(1, WEB), Phase(1e-4, CODE)]}, "a phase gets none of the run's 97 steps"),
        ({"data": [Phase(1, {WEB: -1})]}, "weight for web is -1"),
        ({"validation": [WEB]}, "dict from domains"),
        ({"start": "owner/model"}, "takes a step that produces checkpoint"),
        ({"start": WEB}, "takes checkpoint, but 'web' produces tokens"),
        ({"mesh": {"data": 2}}, "Pass a Mesh"),
        ({"remat": "all"}, "remat is 'all'"),
        ({"kernels": "fast"}, "kernels is 'fast'"),
        ({"fp8": "yes"}, "True or False"),
        ({"trackers": ["wandb"]}, "Pass Trackers"),
        ({"checkpoint_steps": [98]}, "from 1 to 97"),
        ({"profile_steps": 3}, "the first and the last step"),
        ({"profile_steps": (5, 3)}, "earlier step first"),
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


@given(st.dictionaries(st.integers(1, 30), st.integers(1, 9), max_size=3), st.integers(1, 9), st.integers(9, 200))
def test_a_batch_schedule_agrees_with_counting_step_by_step(changes, first, sequences):
    totals, size = [0], first
    while totals[-1] + (size := changes.get(len(totals) - 1, size)) <= sequences:
        totals.append(totals[-1] + size)
    reached = {step: size for step, size in changes.items() if step < len(totals) - 1}
    run = declare(batch_size={0: first, **reached}, tokens=128 * totals[-1] + 127)
    assert [run.tokens_at(step) // 128 for step in range(run.steps + 1)] == totals
    assert all(totals[(step := run.step_at(128 * n - 5)) - 1] < n <= totals[step] for n in range(1, totals[-1] + 1))
    assert run.size.tokens == 128 * totals[-1]


def test_the_hero_runs_schedule():
    model = GrugMoe.july_recipe(2560)
    run = declare(model=model, tokens=10.07e12, batch_size={0: 4096, 15_000: 8192})
    assert (run.tokens_at(15_000), run.steps) == (15_000 * 2**25, 157_554)


def test_a_fork_takes_the_settings_of_its_moment():
    phases = [Phase(0.5, WEB), Phase(0.5, CODE)]
    parent = declare(data=phases, batch_size={0: 8, 20: 16}, seed=3, mesh=Mesh(expert=2), checkpoint_steps=[10])
    early, late = (parent.fork("fork", step=step, tokens=1e4) for step in (10, 50))
    assert (early.data, early.batch_size, late.data, late.batch_size) == ({WEB: 1}, 8, {CODE: 1}, 16)
    assert (early.start.name, early.seed, early.mesh, early.checkpoint_steps) == ("run/step-000010", 3, parent.mesh, ())
    longer = parent.fork("fork", step=50, tokens=1e4, model=GrugMoe.cpu(64, seq_len=512))
    assert longer.tokens_per_step == late.tokens_per_step
    with pytest.raises(UserError, match="decayed to 0"):
        parent.fork("fork", tokens=1e4)
    assert parent.fork("fork", tokens=1e4, optimizer=MuonH()).start is parent
    split = declare(model=GrugMoe.cpu(64, balance_tokens=128), microbatch_size=4)
    longer = split.fork("fork", step=5, tokens=1e4, model=GrugMoe.cpu(64, balance_tokens=128, seq_len=256))
    assert (longer.batch_size, longer.microbatch_size) == (4, 2)


def test_a_run_whose_model_waits_for_a_result_can_be_forked():
    parent = declare(model=CODE.result("width").map(GrugMoe.cpu))
    assert parent.fork("fork", step=5, tokens=1e4, optimizer=MuonH()).batch_size == 8
    with pytest.raises(UserError, match=r"cannot take its optimizer from run.*pass optimizer="):
        parent.fork("fork", step=5, tokens=1e4)


@pytest.mark.parametrize(
    ("mesh", "devices", "batch", "expected"),
    [
        (Mesh(), 8, 16, (1, 8, 1, 1)),
        (Mesh(replica=2, expert=2), 16, 16, (2, 4, 2, 1)),
        (Mesh(model=2), 8, 6, "splits each batch 4 ways"),
        (Mesh(expert=3), 8, 12, "has 6 devices, but the job has 8"),
        (Mesh(data=4, model=4), 8, 8, "has 16 devices, but the job has 8"),
    ],
)
def test_mesh_shapes(mesh, devices, batch, expected):
    if isinstance(expected, tuple):
        assert tuple(mesh.shape(devices, [batch]).values()) == expected
    else:
        with pytest.raises(UserError, match=expected):
            mesh.shape(devices, [batch])


def test_one_process_leaves_out_devices_that_its_batch_cannot_use():
    assert Mesh().shape(8, [6, 12], may_idle=True)["data"] == 6
