import enum
import json
import subprocess
import sys
from dataclasses import dataclass

import equinox as eqx
import haliax as hax
import jax
import numpy as np
import pytest

from marin_dagster.core import Output, Step, UserError
from marin_dagster.models import GrugMoe, ModelConfig
from marin_dagster.models.base import Aux, LanguageModel


@pytest.mark.parametrize(
    ("width", "sizes", "budget_flops"),
    [
        (512, (6, 4, 1), 88_375_296),
        (768, (8, 6, 1), 211_353_600),
        (1024, (11, 8, 2), 456_687_616),
        (1280, (13, 10, 2), 768_368_640),
    ],
)
def test_the_may_recipe_gives_marins_sizes_and_budgets(width, sizes, budget_flops):
    config = GrugMoe.may_recipe(width)
    assert (config.layers, config.heads, config.kv_heads) == sizes
    assert config.budget_flops_per_token() == budget_flops


def test_the_recipes_differ_only_in_their_variant():
    may, july = GrugMoe.may_recipe(2560), GrugMoe.july_recipe(2560)
    assert (may.pko, may.long_rope, may.z_loss, may.seq_len) == (True, True, 0, 4096)
    assert july == GrugMoe.may_recipe(2560, pko=False, long_rope=False, z_loss=1e-4, seq_len=8192)
    assert (july.layers, july.parameter_count() // 10**9) == (26, 67)


def test_true_flops_equal_a_count_by_hand():
    gated_norm = 2 * 64 * 128
    attention = 64 * 64 + 2 * 64 * 32 + 64 * 64 + 64 * 2  # Query, key and value, output, gates.
    experts = 64 * 8 + 2 * 3 * 64 * 32 + 3 * 64 * 64  # Router, two routed, shared.
    weights = 6 * gated_norm + 2 * (attention + experts) + 64 * 2048
    keys = np.mean([min(t + 1, 64) + t + 1 for t in range(128)])  # One short layer and one long.
    assert GrugMoe.cpu().flops_per_token() == 2 * (weights + 2 * 2 * 32 * keys)
    assert GrugMoe.cpu(window=10**6).flops_per_token() == GrugMoe.cpu(window=128).flops_per_token()


def test_whole_floats_and_ints_give_one_config():
    loose, strict = GrugMoe.cpu(64.0, vocab_size=1e3, z_loss=0), GrugMoe.cpu(64, vocab_size=1000, z_loss=0.0)
    assert json.dumps(loose.to_json()) == json.dumps(strict.to_json())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"width": 100}, "multiple of 32"),
        ({"width": "64"}, "multiple of 32"),
        ({"width": 0}, "multiple of 32"),
        ({"layers": 0}, "layers is 0"),
        ({"layers": True}, "layers is True"),
        ({"seq_len": 1.5}, "seq_len is 1.5"),
        ({"vocab_size": float("inf")}, "vocab_size is inf"),
        ({"kv_heads": 3}, r"divisor of heads \(2\)"),
        ({"head_dim": 6}, "multiple of 4"),
        ({"active_experts": 8}, r"below experts \(8\)"),
        ({"balance_tokens": 0}, "balance_tokens is 0"),
        ({"z_loss": -1}, "z_loss is -1"),
        ({"qk_mult": float("nan")}, "qk_mult is nan"),
        ({"init_std": 0}, "init_std is 0"),
        ({"pko": "false"}, "True or False"),
        ({"num_experts": 4}, "no field num_experts.*active_experts"),
    ],
)
def test_bad_configs_name_the_field(overrides, message):
    with pytest.raises(UserError, match=message):
        GrugMoe.cpu(**overrides)


class Pick(Step):
    """Chooses a size."""

    kind = "pick-size"

    def build(self, ctx):
        return Output(result={"size": 3})


class Count(Step):
    """Counts a model's parameters."""

    kind = "count-parameters"
    model: ModelConfig

    def build(self, ctx):
        return Output(result={"parameters": self.model.parameter_count()})


def test_a_field_can_be_an_upstream_result(build):
    size = Pick("pick").result("size")
    counted = build(Count("count", model=GrugMoe.cpu(layers=size)))
    assert counted.result == {"parameters": GrugMoe.cpu(layers=3).parameter_count()}
    with pytest.raises(UserError, match=r"\.map\(GrugMoe\.may_recipe\)"):
        GrugMoe.may_recipe(size)


def test_json_round_trips_under_the_public_name():
    config = GrugMoe.may_recipe(768, balance_tokens=4096)
    document = json.loads(json.dumps(config.to_json()))
    assert document["type"] == "marin_dagster.models:GrugMoe"
    assert ModelConfig.from_json(document) == config
    del document["fields"]["balance_tokens"]
    assert ModelConfig.from_json(document) == GrugMoe.may_recipe(768)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], 'needs "type"'),
        ({"type": "GrugMoe"}, 'needs "type"'),
        ({"type": "no_such_lab:Model"}, "PYTHONPATH"),
        ({"type": "marin_dagster.models:Gone"}, "cannot be imported"),
        ({"type": "builtins:print", "fields": {}}, "neither a dataclass nor an enum"),
        ({"type": "http:HTTPStatus", "member": "OK"}, "not a ModelConfig"),
        ({"type": "marin_dagster.models:GrugMoe", "fields": {"depth": 3}}, "does not fit.*depth"),
    ],
)
def test_bad_json_is_refused(document, message):
    with pytest.raises(UserError, match=message):
        ModelConfig.from_json(document)


class Squash(enum.Enum):
    TANH = 1


@dataclass(frozen=True)
class Options:
    squash: Squash = Squash.TANH
    sizes: tuple = (1, (2, 3))


@dataclass(frozen=True, kw_only=True)
class Bigram(ModelConfig):
    options: object = Options()

    def init(self, *, key):
        return BigramModel(self, hax.random.normal(key, {"vocab": self.vocab_size, "embed": self.width}))

    def flops_per_token(self):
        return 2 * self.parameter_count()

    def parameter_count(self):
        return self.vocab_size * self.width


class BigramModel(LanguageModel):
    config: Bigram = eqx.field(static=True)
    table: hax.NamedArray

    def hidden(self, tokens, segment_ids, *, dtype, training):
        return self.table.array[tokens].astype(dtype), Aux({})

    def head_matrix(self):
        return self.table.array.T

    def parameter_groups(self):
        return jax.tree.map(lambda _: "vector", self)


def test_a_labs_own_architecture_saves_and_scores():
    config = Bigram(vocab_size=7, seq_len=4, width=3)
    assert ModelConfig.from_json(json.loads(json.dumps(config.to_json()))) == config

    @jax.jit
    def run(tokens):
        model = config.init(key=jax.random.key(0))
        loss, _ = model.loss(tokens, tokens + 1, 0 * tokens, np.ones(tokens.shape))
        return loss, -model.score(tokens, tokens + 1, 0 * tokens)[0].mean()

    np.testing.assert_allclose(*run(np.array([[0, 1, 2, 3]])), rtol=1e-5)


def test_a_labs_config_that_could_not_be_loaded_again_is_refused():
    class Local(Bigram):
        pass

    class Undecorated(Bigram):
        depth: int = 2

    sizes = {"vocab_size": 7, "seq_len": 4, "width": 3}
    with pytest.raises(UserError, match="top level of an importable module"):
        Local(**sizes).to_json()
    with pytest.raises(UserError, match=r"Undecorated\.depth is not a dataclass field"):
        Undecorated(**sizes)
    with pytest.raises(UserError, match=r"Bigram\.options holds a list"):
        Bigram(**sizes, options=[1])
    with pytest.raises(UserError, match=r"Bigram\.options\.sizes holds a builtin_function"):
        Bigram(**sizes, options=Options(sizes=(len,))).to_json()


def test_declaring_a_model_imports_nothing_heavy():
    code = "import sys, marin_dagster.models as m; m.GrugMoe.cpu().to_json(); print({'jax', 'numpy'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
