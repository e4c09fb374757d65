"""What training and evaluation need from a model, whatever its architecture.

Tokens, targets, segment ids and loss weights are plain arrays [batch, position], of any length. Positions with equal
segment ids form one document. `dtype` is the compute dtype; weights, logits and losses are float32. No method is
jitted: the caller chooses what to compile together.
"""

import abc
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from marin_dagster.core import UserError
from marin_dagster.models.config import ModelConfig
from marin_kernels import linear_cross_entropy, token_logprobs


class Aux(NamedTuple):
    """What a training pass yields beside the loss."""

    metrics: dict[str, Array]  # Scalars.
    state: Any = None  # A pytree for `after_step`.


class LanguageModel(eqx.Module):
    """A subclass holds its weights and `config = eqx.field(static=True)`, and defines the three abstract methods."""

    config: eqx.AbstractVar[ModelConfig]

    @abc.abstractmethod
    def hidden(self, tokens: Array, segment_ids: Array, *, dtype: DTypeLike, training: bool) -> tuple[Array, Aux]:
        """The input of the head, [batch, position, width] in `dtype`. The `Aux` is read only when `training`."""

    @abc.abstractmethod
    def head_matrix(self) -> Array:
        """[width, vocabulary]."""

    @abc.abstractmethod
    def parameter_groups(self) -> Self:
        """This pytree with a label in place of each raw array, which tells the optimiser how to treat it.

        "matrix" and "head": the last two axes are a matrix, and any before them are stacks. "vector": plain Adam.
        "state": never touched by the optimiser.
        """

    def z_loss(self) -> float:
        """The coefficient of mean(logsumexp²) in the loss."""
        return 0.0

    def after_step(self, aux: Aux) -> Self:
        """The model for the next step, given what `loss` returned in this one. Call it after the optimiser."""
        return self

    def logits(self, tokens: Array, segment_ids: Array, dtype: DTypeLike = jnp.float32) -> Array:
        """[batch, position, vocabulary]."""
        return self._project(self._hidden(tokens, segment_ids, dtype)[0])

    def next_logits(self, tokens: Array, segment_ids: Array, positions: Array, dtype: DTypeLike = jnp.float32) -> Array:
        """[batch, vocabulary]: each row's logits at its entry of `positions`, for the token that follows."""
        _require_shape("positions", positions, tokens.shape[:1])
        hidden, _ = self._hidden(tokens, segment_ids, dtype)
        return self._project(jnp.take_along_axis(hidden, positions[:, None, None], axis=1)[:, 0])

    def score(
        self, tokens: Array, targets: Array, segment_ids: Array, dtype: DTypeLike = jnp.float32
    ) -> tuple[Array, Array]:
        """Each target's log-probability, and whether it is the most likely token; both [batch, position]."""
        _require_shape("targets", targets, tokens.shape)
        hidden, _ = self._hidden(tokens, segment_ids, dtype)
        logprobs, best = token_logprobs(hidden.reshape(-1, hidden.shape[-1]), self.head_matrix(), targets.reshape(-1))
        return logprobs.reshape(targets.shape), best.reshape(targets.shape) == targets

    def loss(
        self, tokens: Array, targets: Array, segment_ids: Array, loss_weights: Array, dtype: DTypeLike = jnp.float32
    ) -> tuple[Array, Aux]:
        """The weighted mean of cross-entropy plus z-loss, in nats; 0 if every weight is 0."""
        _require_shape("targets", targets, tokens.shape)
        _require_shape("loss_weights", loss_weights, tokens.shape)
        hidden, aux = self._hidden(tokens, segment_ids, dtype, training=True)
        weights = jnp.asarray(loss_weights, jnp.float32).reshape(-1)
        total = jnp.sum(weights)
        loss, cross_entropy = linear_cross_entropy(
            hidden.reshape(-1, hidden.shape[-1]),
            self.head_matrix(),
            targets.reshape(-1),
            weights / jnp.where(total == 0, 1, total),
            z_loss=self.z_loss(),
        )
        return loss, aux._replace(metrics={**aux.metrics, "cross_entropy": cross_entropy})

    def _hidden(self, tokens: Array, segment_ids: Array, dtype: DTypeLike, training: bool = False) -> tuple[Array, Aux]:
        if tokens.ndim != 2 or tokens.size == 0 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise UserError(
                f"tokens is {tokens.dtype} with shape {tokens.shape}. Pass integers [batch, position], at least one."
            )
        _require_shape("segment_ids", segment_ids, tokens.shape)
        tokens, segment_ids = jnp.asarray(tokens, jnp.int32), jnp.asarray(segment_ids, jnp.int32)
        return self.hidden(tokens, segment_ids, dtype=jnp.dtype(dtype), training=training)

    def _project(self, hidden: Array) -> Array:
        return jnp.matmul(hidden, self.head_matrix().astype(hidden.dtype), preferred_element_type=jnp.float32)


def _require_shape(name: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise UserError(f"{name} has shape {array.shape}. Pass shape {shape}, to match the tokens.")
