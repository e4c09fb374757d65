"""The half of `test_resumes_on_two_devices` that needs a process with two devices."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from marin_dagster import launch
from marin_dagster.core import Store, StorePath
from marin_dagster.training.arrays import digest_arrays, read_arrays, write_arrays
from marin_dagster.training.trainer import data_parallel_mesh
from tests.training.lab import grug_run, token_cache


def main(folder):
    launch.build(grug_run(token_cache(folder)), Store(folder / "copy"), inline=True)

    mesh, whole = data_parallel_mesh(2, jax.devices()), np.arange(24, dtype=np.float32).reshape(4, 6)
    by_columns = {"array": jax.device_put(whole, NamedSharding(mesh, PartitionSpec(None, "data")))}
    write_arrays(StorePath(folder), by_columns)
    wanted = {"array": jax.ShapeDtypeStruct(whole.shape, whole.dtype)}
    by_rows = read_arrays(StorePath(folder), wanted, NamedSharding(mesh, PartitionSpec("data")))
    seen = {
        "chunks": sorted(file.name for file in folder.glob("array/c.*")),
        "equal_digests": digest_arrays(by_rows) == digest_arrays(by_columns) == digest_arrays({"array": whole}),
        "shard_shape": by_rows["array"].addressable_shards[0].data.shape,
        "devices_for_batches": [data_parallel_mesh(batch, jax.devices()).size for batch in (1, 2, 3, 4)],
    }
    print(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
