"""How a run is spread over its devices. Imports no JAX."""

from dataclasses import dataclass

from marin_dagster.core import UserError
from marin_dagster.core.validation import require_count

AXES = ("replica", "data", "expert", "model")  # From the slowest links to the fastest.
DISPATCHES = ("all_to_all", "ring")


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """Devices along each axis. The first three split the batch."""

    replica: int = 1  # Whole copies of the state, which exchange only gradients.
    data: int | None = None  # FSDP. None takes the devices that the others leave.
    expert: int = 1  # Each holds some of the experts, and is FSDP for the other weights.
    model: int = 1  # Tensor parallelism.
    dispatch: str = "all_to_all"  # How tokens reach their experts.

    def __post_init__(self) -> None:
        for axis in AXES:
            if (size := getattr(self, axis)) is not None or axis != "data":
                require_count(f"Mesh: {axis}", size)
                object.__setattr__(self, axis, int(size))
        if self.dispatch not in DISPATCHES:
            raise UserError(f"Mesh: dispatch is {self.dispatch!r}. Use one of {', '.join(DISPATCHES)}.")

    def shape(self, devices: int, batches: list[int], *, may_idle: bool = False) -> dict[str, int]:
        """The size of each axis. With `may_idle`, devices that the batches cannot be split among are left out."""
        others = self.replica * self.expert * self.model
        data = self.data or max(1, devices // others)
        while (
            may_idle
            and not self.data
            and data > 1
            and any(size % (self.replica * data * self.expert) for size in batches)
        ):
            data -= 1
        shape = {"replica": self.replica, "data": data, "expert": self.expert, "model": self.model}
        if others * data > devices or (others * data < devices and not may_idle):
            raise UserError(f"The mesh {describe(shape)} has {others * data} devices, but the job has {devices}.")
        for size in batches:
            if size % (parts := self.replica * data * self.expert):
                raise UserError(
                    f"The mesh {describe(shape)} splits each batch {parts} ways, and a batch or microbatch has "
                    f"{size} sequences. Make that a multiple of {parts}, or move devices to the model axis."
                )
        return shape


def describe(shape: dict[str, int]) -> str:
    return " × ".join(f"{axis} {size}" for axis, size in shape.items())
