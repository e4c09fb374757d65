"""Which implementation of each kernel to use."""

import importlib.util
from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
from jax.typing import DTypeLike

CHOICES = {
    "attention": ("portable", "cudnn", "splash", "reference"),
    "experts": ("portable", "megablox", "tokamax", "fused_tpu", "fused_gpu", "reference"),
    "cross_entropy": ("portable", "reference"),
}


@dataclass(frozen=True, kw_only=True)
class Backends:
    attention: str = "portable"
    experts: str = "portable"
    cross_entropy: str = "portable"
    large_blocks: bool = False
    """Sizes the portable kernels' blocks to fill an accelerator, and not to stay in a CPU's cache."""
    interpret: bool = False
    """Runs Pallas kernels in their interpreter, on any device."""

    def __post_init__(self) -> None:
        for kernel, choices in CHOICES.items():
            if getattr(self, kernel) not in choices:
                raise ValueError(f"{kernel} has no back end {getattr(self, kernel)!r}; use one of {', '.join(choices)}")

    @classmethod
    def for_device(cls, platform: str, dtype: DTypeLike, *, fused: bool = False) -> Self:
        """The fastest for "cpu", "gpu" or "tpu". `fused` opts in to the fused gate/up/SwiGLU kernel."""
        if platform == "tpu":
            return cls(attention="splash", experts="fused_tpu" if fused else "megablox", large_blocks=True)
        if platform != "gpu":
            return cls()
        half = jnp.dtype(dtype).itemsize == 2  # Neither cuDNN's attention nor the fused kernel takes float32.
        experts = "fused_gpu" if fused and half else "tokamax" if has_tokamax() else "portable"
        return cls(attention="cudnn" if half else "portable", experts=experts, large_blocks=True)

    @property
    def grouped(self) -> str:
        """The grouped matmul that goes with `experts`."""
        on_gpu = "tokamax" if has_tokamax() and not self.interpret else "portable"
        return {"fused_tpu": "megablox", "fused_gpu": on_gpu, "reference": "portable"}.get(self.experts, self.experts)


PORTABLE = Backends()


def has_tokamax() -> bool:
    return importlib.util.find_spec("tokamax") is not None
