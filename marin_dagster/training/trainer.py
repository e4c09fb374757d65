"""The compiled training step and the state that it carries. Nothing here touches a store."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from marin_dagster.data.loader import Batch
from marin_dagster.models import ModelConfig
from marin_dagster.training.heuristics import RunSize
from marin_dagster.training.optimizers import Optimizer
from marin_dagster.training.trees import named_arrays, named_leaves, with_arrays

Scalars = dict[str, jax.Array]


class TrainState(NamedTuple):
    model: dict[str, Any]  # Every array of the model by name, the pending router bias included.
    optimizer: Any


def data_parallel_mesh(batch_size: int, devices: Sequence[Any]) -> Mesh:
    """The most devices that the batch divides among evenly."""
    count = max(count for count in range(1, len(devices) + 1) if batch_size % count == 0)
    return Mesh(np.array(devices[:count]), ("data",), axis_types=(AxisType.Auto,))


class Trainer:
    """Holds a copy of the state on each device and splits each batch among them.

    The step is written over the whole batch, so the mesh changes its rounding and nothing else.
    """

    def __init__(self, config: ModelConfig, optimizer: Optimizer, size: RunSize, dtype: str, mesh: Mesh) -> None:
        self._config = config
        self._dtype = jnp.dtype(dtype)
        self._batch_shape = (size.tokens_per_step // config.seq_len, config.seq_len)
        self._batch_sharding = NamedSharding(mesh, PartitionSpec("data"))
        self.state_sharding = NamedSharding(mesh, PartitionSpec())

        self._skeleton = eqx.filter_eval_shape(config.init, key=jax.random.key(0))
        arrays = named_arrays(self._skeleton)
        groups = named_leaves(self._skeleton.parameter_groups())
        self._groups = {name: groups[name] for name in arrays if groups[name] != "state"}
        self._transform = optimizer.transform(size, self._groups)
        self._schedule = optimizer.schedule(size, optimizer.peak_learning_rate(size))
        # Rebuilt without weak types, which a checkpoint cannot hold: fresh and resumed runs compile the same program.
        self.state_shapes: TrainState = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), jax.eval_shape(self._start, arrays)
        )

    def initial_state(self, seed: int) -> TrainState:
        def initialize(key: jax.Array) -> TrainState:
            return self._start(named_arrays(self._config.init(key=key)))

        return jax.jit(initialize, out_shardings=self.state_sharding)(jax.random.key(np.uint32(seed)))

    def place(self, batch: Batch) -> Batch:
        return jax.device_put(batch, self._batch_sharding)

    def compile(self) -> Callable[[TrainState, Batch, np.int32], tuple[TrainState, Scalars]]:
        """`step(state, batch, steps_taken)`. It consumes `state`, whose buffers hold the next one."""
        ids = jax.ShapeDtypeStruct(self._batch_shape, jnp.int32)
        weights = jax.ShapeDtypeStruct(self._batch_shape, jnp.float32)
        batch = Batch(*(weights if field == "loss_weights" else ids for field in Batch._fields))  # type: ignore[arg-type]
        step = jax.jit(
            self._step,
            in_shardings=(self.state_sharding, self._batch_sharding, self.state_sharding),
            out_shardings=self.state_sharding,
            donate_argnums=0,
        )
        return step.lower(self.state_shapes, batch, np.int32(0)).compile()

    def _start(self, arrays: dict[str, Any]) -> TrainState:
        return TrainState(model=arrays, optimizer=self._transform.init(self._parameters(arrays)))

    def _parameters(self, arrays: dict[str, Any]) -> dict[str, Any]:
        return {name: arrays[name] for name in self._groups}

    def _step(self, state: TrainState, batch: Batch, steps_taken: jax.Array) -> tuple[TrainState, Scalars]:
        def model_with(parameters: dict[str, Any]) -> Any:
            return with_arrays(self._skeleton, {**state.model, **parameters})

        def objective(parameters: dict[str, Any]) -> tuple[jax.Array, Any]:
            model = model_with(parameters)
            return model.loss(batch.tokens, batch.targets, batch.segment_ids, batch.loss_weights, dtype=self._dtype)

        parameters = self._parameters(state.model)
        (loss, aux), gradients = jax.value_and_grad(objective, has_aux=True)(parameters)
        updates, optimizer_state = self._transform.update(gradients, state.optimizer, parameters)
        model = model_with(optax.apply_updates(parameters, updates)).after_step(aux)
        scalars = {
            **aux.metrics,
            "loss": loss,
            "learning_rate": self._schedule(steps_taken),
            "gradient_norm": optax.tree.norm(gradients),
        }
        return TrainState(model=named_arrays(model), optimizer=optimizer_state), scalars
