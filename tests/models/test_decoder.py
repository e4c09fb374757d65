"""What needs no transformers: counts, the balancing loss, refusals and the order of mixed layers."""

import json
from dataclasses import replace

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from marin_dagster.core import UserError
from marin_dagster.models import Llama, ModelConfig, Qwen3, Qwen3Moe, RopeScaling, load_hf, scan_layers
from marin_dagster.models.decoder_hf import describe

SIZES = {
    "vocab_size": 40,
    "seq_len": 8,
    "width": 16,
    "layers": 2,
    "heads": 4,
    "kv_heads": 2,
    "head_dim": 6,
    "mlp_width": 20,
}
MOE = Qwen3Moe(**SIZES, experts=5, active_experts=2, expert_width=7, dense_layers=(0,), balance_loss=0.5)
SETTINGS = {
    "model_type": "llama",
    "vocab_size": 40,
    "max_position_embeddings": 8,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 20,
    "tie_word_embeddings": True,
}


@pytest.mark.parametrize(
    "config",
    [Llama(**SIZES, tied_embeddings=True), Qwen3(**SIZES, rope_scaling=RopeScaling(kind="linear", factor=2)), MOE],
)
def test_counts_and_json(config):
    weights = jax.eval_shape(config.init, key=jax.random.key(0)).weights()
    assert sum(array.size for array in weights.values()) == config.parameter_count()
    used = [
        w.size * (2 / 5 if w.ndim == 4 else 1)
        for name, w in weights.items()
        if not name.endswith(("gain", "embedding"))
    ]
    assert config.flops_per_token() == pytest.approx(2 * (sum(used) + 640 * config.tied_embeddings) + 2 * 4 * 24 * 4.5)
    assert ModelConfig.from_json(config.to_json()) == config


def test_a_flat_router_pays_the_coefficient_for_each_choice_in_training_only():
    model = MOE.init(key=jax.random.key(0)).map_weights(lambda name, array: array * (not name.endswith("router")))
    ids = jnp.arange(16).reshape(2, 8)
    for training, expected in ((True, 2 * 0.5), (False, 0)):
        loss, aux = jax.jit(type(model).loss, static_argnames="training")(
            model, ids, ids, 0 * ids, ids, training=training
        )
        assert loss - aux.metrics["cross_entropy"] == pytest.approx(expected, abs=1e-5)


@given(st.lists(st.integers(0, 1), min_size=1, max_size=12))
@settings(max_examples=12)
def test_mixed_layers_run_in_order(kinds):
    stacks = [{"id": hax.named(10 * kind + jnp.arange(max(1, kinds.count(kind))), "layer")} for kind in (0, 1)]
    _, seen = scan_layers(
        lambda x, layer, depth: (x + 1, (layer["id"].array, depth, x.array)), hax.zeros(()), stacks, kinds
    )
    assert seen[0].tolist() == [10 * kind + kinds[:depth].count(kind) for depth, kind in enumerate(kinds)]
    assert seen[1].tolist() == seen[2].tolist() == list(range(len(kinds)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_bias": True}, "attention_bias = True"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"rope_scaling": {"type": "longrope"}}, "RoPE scaling is 'longrope'"),
        ({"rope_scaling": {"type": "linear"}}, "factor is None"),
        ({"rope_scaling": "yarn"}, "wrong type"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_key_value_heads": 3}, "divisor of heads"),
        ({"model_type": "qwen3_moe"}, "lacks num_experts, "),
    ],
)
def test_a_model_that_would_load_wrongly_is_refused(changes, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS | changes))
    with pytest.raises(UserError, match=message):
        load_hf(tmp_path)


def test_a_stored_copy_of_a_tied_head_must_be_the_embedding(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS))
    blank, sources = describe(tmp_path, SETTINGS)
    shapes = {name: w.shape[1:][::-1] if "layers" in name else w.shape for name, w in blank.weights().items()}
    tensors = {sources(name)[0]: np.ones(shape, np.float32) for name, shape in shapes.items()}
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(2, np.float32)
    save_file(tensors | {"lm_head.weight": np.ones((40, 16), np.float32)}, tmp_path / "model.safetensors")
    assert load_hf(tmp_path).head is None
    save_file(tensors | {"lm_head.weight": np.zeros((40, 16), np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="is not its embedding"):
        load_hf(tmp_path)


@pytest.mark.parametrize(
    "changes", [{"dense_layers": (0, 1)}, {"dense_layers": (7,)}, {"active_experts": 6}, {"head_dim": 5}]
)
def test_bad_sizes_are_named(changes):
    with pytest.raises(UserError, match=f"{next(iter(changes))} is"):
        replace(MOE, **changes)
