import gc
import math

import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marin_dagster.core import StorePath, UserError
from marin_dagster.training import arrays
from marin_dagster.training.arrays import chunk_shape, digest_arrays, kvstore, read_arrays, write_arrays
from marin_dagster.training.trees import named_arrays, with_arrays


def read_like(folder, originals):
    wanted = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in originals.items()}
    return read_arrays(folder, wanted, jax.device_put(0).sharding)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_CHUNK_BYTES", 64)
    originals = {
        "layer/weight": np.arange(96, dtype=np.float32).reshape(8, 12),
        "zeros": np.zeros((4, 8), np.float32),
        "negative_zero": np.full(3, -0.0, np.float32),
        "half": np.arange(5).astype(jnp.bfloat16),
        "count": np.int32(7),
        "empty": np.zeros((0, 3), np.float32),
    }
    originals, folder = jax.device_put(originals), StorePath(tmp_path / "a folder #1 é")
    write_arrays(folder, originals)
    return folder, originals


def test_round_trip_is_exact(saved):
    folder, originals = saved
    restored = read_like(folder, originals)
    for name, original in originals.items():
        assert (restored[name].dtype, restored[name].shape) == (original.dtype, original.shape)
        assert np.asarray(restored[name]).tobytes() == np.asarray(original).tobytes()
    assert len(list((folder.local / "layer/weight").glob("c.*"))) == 8


@pytest.mark.parametrize("file", ["layer/weight/c.3.0", "zeros/c.1.0", "count/c", "half/zarr.json"])
def test_a_missing_file_is_an_error(saved, file):
    folder, originals = saved
    (folder.local / file).unlink()
    with pytest.raises(UserError, match=f"Cannot read {file.rpartition('/')[0]} .*verify"):
        read_like(folder, originals)


@pytest.mark.parametrize("spoil", [lambda data: data[:-9], lambda data: b"\x01" + data[1:], lambda data: b""])
def test_a_damaged_chunk_is_an_error(saved, spoil):
    folder, originals = saved
    chunk = folder.local / "layer/weight/c.0.0"
    chunk.write_bytes(spoil(chunk.read_bytes()))
    with pytest.raises(UserError, match="Cannot read layer/weight"):
        read_like(folder, originals)


def test_another_shape_is_an_error(saved):
    with pytest.raises(UserError, match=r"is float32\[4, 8\], but .* expects float32\[4, 4\]"):
        read_like(saved[0], {"zeros": np.zeros((4, 4), np.float32)})


def test_digest_covers_name_dtype_shape_and_bytes_but_not_order():
    zeros, ones = np.zeros((2, 3), np.float32), np.ones((2, 3), np.float32)
    variants = [{"a": zeros}, {"b": zeros}, {"a": zeros.view(np.int32)}, {"a": zeros.reshape(3, 2)}, {"a": ones}]
    assert len({digest_arrays(variant) for variant in variants}) == len(variants)
    assert digest_arrays({"a": zeros, "b": ones}) == digest_arrays({"b": ones, "a": zeros})


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 5000), max_size=4), st.sampled_from([1, 2, 4]))
def test_chunks_tile_a_shard_and_are_small_enough(shard, itemsize):
    chunk = chunk_shape(tuple(shard), itemsize)
    assert all(size % part == 0 for size, part in zip(shard, chunk, strict=True))
    assert math.prod(chunk) * itemsize <= arrays.MAX_CHUNK_BYTES
    if math.prod(shard) * itemsize <= arrays.MAX_CHUNK_BYTES:
        assert chunk == shard


def test_host_memory_is_flat_over_100_saves(tmp_path):
    def resident_after(saves):
        for save in saves:
            state = jax.device_put({"weight": np.full((512, 1024), save, np.float32)})  # 2 MiB
            write_arrays(StorePath(tmp_path / str(save)), state)
            digest_arrays(state)
            (tmp_path / f"{save}/weight/c.0.0").unlink()
        gc.collect()
        return psutil.Process().memory_info().rss

    warm = resident_after(range(20))
    assert resident_after(range(20, 120)) - warm < 70 << 20  # Keeping each save would add 200 MiB.


def test_names_leave_out_how_a_named_array_flattens():
    tree = {"layers": [{"weight": hax.named(jnp.zeros(2), "width")}], "activation": jax.nn.silu}
    assert list(named_arrays(tree)) == ["layers/0/weight"]
    changed = with_arrays(tree, {"layers/0/weight": jnp.ones(2)})
    assert changed["layers"][0]["weight"].array.tolist() == [1, 1]
    assert changed["activation"] is jax.nn.silu
    with pytest.raises(UserError, match="both be saved as a/b"):
        named_arrays({"a": {"b": np.zeros(1)}, "a/b": np.zeros(1)})


def test_addresses_of_object_stores(monkeypatch):
    monkeypatch.setattr(arrays.os, "environ", {"AWS_ENDPOINT_URL": "http://127.0.0.1:9/", "AWS_ACCESS_KEY_ID": "key"})
    assert kvstore(StorePath("s3://bucket/runs/a")) == {
        "driver": "s3",
        "bucket": "bucket",
        "path": "runs/a/",
        "endpoint": "http://127.0.0.1:9",
        "aws_region": "us-east-1",
        "aws_credentials": {"type": "environment"},
    }
    assert arrays.os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    assert kvstore(StorePath("gs://bucket/runs/a")) == {"driver": "gcs", "bucket": "bucket", "path": "runs/a/"}
