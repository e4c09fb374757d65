"""Sharded arrays in a store, one zarr3 array a name, through tensorstore.

Chunks never straddle shards, so the owner of a shard writes it without a lock or a read. Every chunk is stored, with
a checksum, even if it is all zeros: an absent chunk is therefore damage, and reading it is an error.
"""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
import tensorstore as ts

from marin_dagster.core import StorePath, UserError

MAX_CHUNK_BYTES = 64 << 20
ARRAYS_IN_FLIGHT = 8  # Enough to hide an object store's latency; it also bounds the buffers held at once.

Value = TypeVar("Value")


class UnreadableArray(UserError):
    """A stored array is missing or damaged, or the store did not answer."""


def digest_arrays(arrays: Mapping[str, jax.Array]) -> str:
    """SHA-256 of the names, dtypes, shapes and row-major bytes. Sharding and order take no part."""

    def describe(name: str, array: jax.Array) -> list[Any]:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return [array.dtype.name, array.shape, hashlib.sha256(data.data).hexdigest()]

    return hashlib.sha256(json.dumps(_for_each(describe, arrays), sort_keys=True).encode()).hexdigest()


def write_arrays(folder: StorePath, arrays: Mapping[str, jax.Array]) -> None:
    """Writes this process's shards, each once however many devices hold a copy."""
    context = ts.Context({"file_io_sync": False})  # The commit forces every file to disk.

    def write(name: str, array: jax.Array) -> None:
        chunk = chunk_shape(array.sharding.shard_shape(array.shape), array.dtype.itemsize)
        metadata = {
            "shape": array.shape,
            "data_type": array.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        }
        spec = {**_spec(folder / name), "metadata": metadata, "store_data_equal_to_fill_value": True}
        stored = ts.open(spec, create=True, context=context).result()
        shards = [shard for shard in array.addressable_shards if shard.replica_id == 0]
        for pending in [stored[shard.index].write(np.asarray(shard.data)) for shard in shards]:
            pending.result()

    _for_each(write, arrays)


def read_arrays(
    folder: StorePath, wanted: Mapping[str, jax.ShapeDtypeStruct], sharding: jax.sharding.Sharding
) -> dict[str, jax.Array]:
    """Reads the wanted arrays onto any devices. One with a sharding of its own gets that instead of `sharding`."""
    context = ts.Context()

    def read(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        spec = {**_spec(folder / name), "fill_missing_data_reads": False}
        target = like.sharding or sharding
        try:
            stored = ts.open(spec, open=True, read=True, context=context).result()
            if stored.shape != like.shape or stored.dtype.numpy_dtype != like.dtype:
                raise UserError(
                    f"{name} in {folder.url} is {stored.dtype.name}{list(stored.shape)}, but the model's code now "
                    f"expects {like.dtype.name}{list(like.shape)}. Load it with the code that wrote it."
                )
            indices = target.addressable_devices_indices_map(like.shape).values()
            distinct = {repr(index): index for index in indices}  # Slices cannot be hashed before Python 3.12.
            pieces = {text: stored[index].read() for text, index in distinct.items()}
            return jax.make_array_from_callback(like.shape, target, lambda index: pieces[repr(index)].result())
        except ValueError as error:
            cause = str(error).split(" [", 1)[0]  # Tensorstore appends its spec and source locations in brackets.
            raise UnreadableArray(
                f"Cannot read {name} in {folder.url}: {cause}. Run `marin-dagster verify` to find damaged files."
            ) from error

    return _for_each(read, wanted)


def chunk_shape(shard_shape: tuple[int, ...], itemsize: int) -> list[int]:
    """Divides a shard evenly, leading axes first, until a chunk is small enough."""
    chunk = [max(size, 1) for size in shard_shape]
    for axis, size in enumerate(chunk):
        needed = math.ceil(math.prod(chunk) * itemsize / MAX_CHUNK_BYTES)
        chunk[axis] //= next(parts for parts in range(min(needed, size), size + 1) if size % parts == 0)
    return chunk


def kvstore(folder: StorePath) -> dict[str, Any]:
    """Tensorstore's address for a folder, with the same S3 settings as the rest of the store."""
    if folder.is_local:
        return {"driver": "file", "path": f"{folder.local}/"}
    bucket, _, prefix = folder.path.partition("/")
    address: dict[str, Any] = {"bucket": bucket, "path": f"{prefix}/"}
    if folder.protocol == "gs":
        return {"driver": "gcs", **address}
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if endpoint:
        address.update(endpoint=endpoint.rstrip("/"), aws_region=region or "us-east-1")
    # Without an endpoint tensorstore asks AWS for the bucket's region, which may differ from the caller's own.
    # Its default credentials end in a request to the instance metadata service, unless that is switched off.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    source = "environment" if os.environ.get("AWS_ACCESS_KEY_ID") else "default"
    return {"driver": "s3", **address, "aws_credentials": {"type": source}}


def _spec(folder: StorePath) -> dict[str, Any]:
    return {"driver": "zarr3", "kvstore": kvstore(folder)}


def _for_each(work: Callable[[str, Any], Value], arrays: Mapping[str, Any]) -> dict[str, Value]:
    with ThreadPoolExecutor(ARRAYS_IN_FLIGHT, thread_name_prefix="arrays") as pool:
        return dict(zip(arrays, pool.map(work, arrays, arrays.values()), strict=True))
