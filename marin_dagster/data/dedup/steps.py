"""Declarations of the steps that drop duplicates."""

from collections.abc import Sequence
from typing import ClassVar

from marin_dagster.core import Context, Input, Output
from marin_dagster.data.stages.steps import Stage, as_inputs, require_inputs
from marin_dagster.data.stages.workers import Workers


class ExactDedup(Stage):
    """Joins datasets and keeps the first document of each text, in the order of `inputs`."""

    kind: ClassVar[str] = "exact-dedup"
    version: ClassVar[int] = 1
    accepts: ClassVar = {"inputs": "documents"}
    produces: ClassVar[str] = "documents"

    inputs: Sequence[Input]

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", as_inputs(self.inputs))
        super().__post_init__()

    def check(self) -> None:
        require_inputs(self, "inputs")

    def build(self, ctx: Context) -> Output:
        with Workers(ctx, self.workers) as workers:
            from marin_dagster.data.dedup.exact import drop_duplicates

            return drop_duplicates(workers, [ctx.input(dataset) for dataset in self.inputs])
