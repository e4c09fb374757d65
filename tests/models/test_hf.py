import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from marin_dagster.core import UserError
from marin_dagster.models.hf import load_hf
from tests.models import numpy_grug

QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture
def tiny(shared_data):
    return shared_data / "reference" / "grugmoe-tiny"


@pytest.fixture
def folder(tiny, tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_bytes((tiny / name).read_bytes())
    return tmp_path


def edit_config(folder, encoding="utf-8", **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in settings.items() if v is not None}), encoding)


def shard(folder, dtype=np.float32):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    homes = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({name: tensors[name].astype(dtype) for name in tensors if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def test_logits_match_marins(tiny):
    model, expected = load_hf(tiny), load_file(tiny / "expected.safetensors")
    batch = (expected["input_ids"], expected["segment_ids"])
    assert np.abs(jax.jit(type(model).logits)(model, *batch) - expected["logits"]).max() < 1e-4
    # The NumPy version, which other tests take as the truth, is held to the same logits.
    assert np.abs(numpy_grug.forward(model.config, model.weights(), *batch)[0] - expected["logits"]).max() < 1e-4


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_shards_of_any_float_type_load_as_float32(tiny, folder, dtype):
    shard(folder, dtype)
    loaded = load_hf(folder).weights()
    for name, array in load_hf(tiny).weights().items():
        np.testing.assert_array_equal(loaded[name], np.asarray(array).astype(dtype).astype(np.float32), strict=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_variant_and_rope_base_come_from_the_config(tiny, folder, encoding):
    rope = {"rope_type": "default", "rope_theta": 5e5}
    edit_config(folder, encoding, disable_pko=False, disable_long_rope=False, rope_theta=None, rope_parameters=rope)
    variants = [(c.pko, c.long_rope, c.rope_base) for c in (load_hf(tiny).config, load_hf(folder).config)]
    assert variants == [(False, False, 1e4), (True, True, 5e5)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'.*grug_moe"),
        ({"model_type": None}, "model_type None"),
        ({"head_dim": None}, "lacks head_dim"),
        ({"num_key_value_heads": 3}, r"config\.json describes an impossible model.*divisor"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings = True"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_scaling = .*yarn"),
        ({"disable_pko": "no"}, "true or false"),
        ({"num_hidden_layers": 6}, r"lacks model\.layers\.5\..* and 16 more"),
        ({"num_hidden_layers": 4}, r"holds model\.layers\.4\."),
        ({"vocab_size": 300}, r"embed_tokens\.weight has shape \(256, 64\), but config\.json implies \(300, 64\)"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(UserError, match=message):
        load_hf(folder)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", None, r"Cannot read .*config\.json"),
        ("config.json", lambda data: data[:-9], r"config\.json is not valid JSON"),
        ("config.json", lambda data: b"\x80\x81\x82\x83", r"config\.json is not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
        ("model.safetensors.index.json", None, r"neither model\.safetensors nor"),
        ("model.safetensors.index.json", lambda data: b"{}", "weight_map"),
        ("model.safetensors.index.json", lambda data: data.replace(b"part-1", b"../part-1"), "in its own folder"),
        ("part-1.safetensors", None, r"Cannot read .*part-1"),
        ("part-1.safetensors", lambda data: data[:-1], r"Cannot read .*part-1"),
        ("part-1.safetensors", lambda data: b"", r"Cannot read .*part-1"),
    ],
)
def test_a_damaged_file_is_named(folder, file, damage, message):
    shard(folder)
    if damage is None:
        (folder / file).unlink()
    else:
        (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(UserError, match=message):
        load_hf(folder)


def test_a_repeated_shard_is_named(folder):
    shard(folder)
    (folder / "part-2.safetensors").write_bytes((folder / "part-1.safetensors").read_bytes())
    with pytest.raises(UserError, match=r"part-2\.safetensors repeats"):
        load_hf(folder)


def test_quantised_weights_are_refused(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {QUERY: tensors[QUERY].astype(np.int8)}, folder / "model.safetensors")
    with pytest.raises(UserError, match=f"{QUERY} is I8"):
        load_hf(folder)


def test_a_path_that_is_no_folder_is_refused(tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        load_hf(tmp_path / "absent")
