"""Portable JAX kernels for language models, each beside a plain reference."""

from marin_kernels.attention import attention, attention_reference
from marin_kernels.cross_entropy import (
    linear_cross_entropy,
    linear_cross_entropy_reference,
    token_logprobs,
    token_logprobs_reference,
)
from marin_kernels.experts import expert_mlp, expert_mlp_reference

__all__ = [
    "attention",
    "attention_reference",
    "expert_mlp",
    "expert_mlp_reference",
    "linear_cross_entropy",
    "linear_cross_entropy_reference",
    "token_logprobs",
    "token_logprobs_reference",
]
