"""The declaration of Holdout."""

from typing import Any, ClassVar, Literal

from marin_dagster.core import Context, Input, Output, UserError
from marin_dagster.core.validation import require_counts
from marin_dagster.data.stages.steps import Stage
from marin_dagster.data.stages.workers import Workers


class Holdout(Stage):
    """One side of a train/validation split, decided by a hash of each document's text.

    With one `fraction` and `seed`, a text lands on the same side in every dataset. Where that leaves fewer than
    `min_documents` texts in validation, those with the next lowest hashes join them, in this dataset alone.
    """

    kind: ClassVar[str] = "holdout"
    version: ClassVar[int] = 1
    accepts: ClassVar = {"documents": "documents"}
    produces: ClassVar[str] = "documents"

    documents: Input
    part: Literal["train", "validation"]
    fraction: float = 0.01
    seed: int = 0
    min_documents: int = 0

    @classmethod
    def split(
        cls, name: str, documents: Input, fraction: float = 0.01, *, seed: int = 0, min_documents: int = 0, **rest: Any
    ) -> tuple["Holdout", "Holdout"]:
        """Both sides, named `<name>-train` and `<name>-validation`. `rest` is placement, such as `compute`."""
        shared = {"documents": documents, "fraction": fraction, "seed": seed, "min_documents": min_documents, **rest}
        return cls(name=f"{name}-train", part="train", **shared), cls(
            name=f"{name}-validation", part="validation", **shared
        )

    def check(self) -> None:
        if self.part not in ("train", "validation"):
            raise UserError(f"{self.name}: part is {self.part!r}. Use 'train' or 'validation'.")
        require_counts(self, "seed", least=0)
        require_counts(self, "min_documents", least=0)
        in_range = isinstance(self.fraction, int | float) and 0 <= self.fraction < 1
        if not in_range or self.fraction == self.min_documents == 0:
            raise UserError(
                f"{self.name}: fraction is {self.fraction!r}. Give the share to hold out, between 0 and 1 (0.01 is 1%)."
            )

    def build(self, ctx: Context) -> Output:
        with Workers(ctx, self.workers) as workers:
            from marin_dagster.data.holdout import hold_out

            settings = {"seed": int(self.seed), "min_documents": int(self.min_documents)}
            return hold_out(workers, ctx.input(self.documents), side=self.part, fraction=self.fraction, **settings)
