"""Where each array of a run lies: the mesh of devices, and each array's share of it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import haliax as hax
import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, PartitionSpec

from marin_dagster.core import UserError
from marin_dagster.models.execution import WEIGHTS, mesh_axes, spec_of
from marin_dagster.training.trees import named_nodes

_SMALL = 2**16  # Entries. An array without named axes is split only above this.


def arrange(shape: Mapping[str, int], devices: Sequence[Any]) -> Mesh:
    """Neighbours along the last axes are neighbours in hardware, and only replicas lie across TPU slices."""
    sizes = tuple(shape.values())
    used = sorted(devices, key=lambda device: (device.process_index, device.id))[: math.prod(sizes)]
    grid = np.array(used).reshape(sizes)
    if used[0].platform == "tpu" and len(used) == len(devices):
        slices = len({getattr(device, "slice_index", 0) for device in used})
        if sizes[0] % slices:
            raise UserError(f"The job has {slices} TPU slices. Set the mesh's replica axis to a multiple of that.")
        if slices > 1:
            within, across = (sizes[0] // slices, *sizes[1:]), (slices, 1, 1, 1)
            grid = mesh_utils.create_hybrid_device_mesh(within, across, used, allow_split_physical_axes=True)
        else:
            grid = mesh_utils.create_device_mesh(sizes, used, allow_split_physical_axes=True)
    return Mesh(grid, tuple(shape), axis_types=(AxisType.Auto,) * len(sizes))


def weight_specs(model: Any, mesh: Mesh) -> dict[str, PartitionSpec]:
    """By the names of the axes, for a NamedArray."""
    arrays = {
        name: node
        for name, node in named_nodes(model).items()
        if isinstance(node, hax.NamedArray | jax.ShapeDtypeStruct)
    }
    return {name: _spec(node, mesh) for name, node in arrays.items()}


def optimizer_spec(name: str, shape: tuple[int, ...], weights: Mapping[str, Any], mesh: Mesh) -> PartitionSpec:
    """State that is named and shaped after a weight lies where that does."""
    owners = [one for one, weight in weights.items() if f"/{name}".endswith(f"/{one}") and weight.shape == shape]
    return (
        weights[max(owners, key=len)].sharding.spec if owners else _spec(jax.ShapeDtypeStruct(shape, np.float32), mesh)
    )


def _spec(array: Any, mesh: Mesh) -> PartitionSpec:
    if isinstance(array, hax.NamedArray):
        return spec_of(array, WEIGHTS, mesh)
    if math.prod(array.shape) <= _SMALL:
        return PartitionSpec()
    # FSDP along the longest of the axes that divide best.
    ways = mesh.shape["data"] * mesh.shape["expert"]
    best = max(range(array.ndim), key=lambda axis: (math.gcd(array.shape[axis], ways), array.shape[axis]))
    names = tuple("embed" if axis == best else f"axis{axis}" for axis in range(array.ndim))
    return spec_of(hax.NamedArray(array, names), WEIGHTS, mesh)


def describe_layout(arrays: Mapping[str, Any], mesh: Mesh) -> dict[str, Any]:
    """As JSON. `copies` is how many devices of one replica hold the same shard."""

    def describe(array: Any) -> dict[str, Any]:
        shard, spec = array.sharding.shard_shape(array.shape), array.sharding.spec
        split = math.prod(mesh.shape[axis] for entry in spec for axis in mesh_axes(entry))
        return {
            "shape": list(array.shape),
            "dtype": array.dtype.name,
            "mesh_axes": [list(mesh_axes(entry)) for entry in spec],
            "shard_bytes": math.prod(shard) * array.dtype.itemsize,
            "copies": mesh.size // mesh.shape["replica"] // split,
        }

    described = {name: describe(array) for name, array in arrays.items()}
    total = sum(one["shard_bytes"] for one in described.values())
    return {"mesh": dict(mesh.shape), "bytes_per_device": total, "arrays": described}
