"""Declarations of the steps that produce documents."""

import codecs
import os
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from marin_dagster.core import Context, Files, Input, Output, Step, UserError, placement
from marin_dagster.core.validation import require_counts

FORMATS = ("text", "jsonl", "parquet")


class Ingest(Step):
    """Reads text files, JSON Lines and Parquet into documents.

    `source` is a file, folder, glob or URL, or a list of them. `split_bytes` cuts longer documents at blank
    lines. `format` and `encoding` are found for each file unless they are given.
    """

    kind: ClassVar[str] = "ingest"
    version: ClassVar[int] = 1
    stage: ClassVar[str] = "data"
    deterministic: ClassVar[bool] = True
    produces: ClassVar[str] = "documents"

    source: Files | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
    text_field: str = "text"
    id_field: str = "id"
    split_bytes: int | None = None
    format: Literal["text", "jsonl", "parquet"] | None = None
    encoding: str | None = None
    workers: int = placement(1)

    def __post_init__(self) -> None:
        locations = [self.source] if isinstance(self.source, str | os.PathLike) else self.source
        if isinstance(locations, list | tuple):
            if not locations or not all(isinstance(location, str | os.PathLike) for location in locations):
                raise UserError(f"{self.name}: source must name files, folders, globs or URLs, not {self.source!r}.")
            object.__setattr__(self, "source", Files(*locations))
        super().__post_init__()

    def check(self) -> None:
        if not isinstance(self.source, Files):
            raise UserError(f"{self.name}: source must name files, folders, globs or URLs, not {self.source!r}.")
        require_counts(self, "workers")
        if self.split_bytes is not None:
            require_counts(self, "split_bytes", least=4)  # The longest UTF-8 character.
        if self.format not in (None, *FORMATS):
            raise UserError(f"{self.name}: format is {self.format!r}. Use one of {', '.join(FORMATS)}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"{self.name}: unknown encoding {self.encoding!r}. Use a name like 'cp1252'.") from None

    def build(self, ctx: Context) -> Output:
        from marin_dagster.data.ingest import ingest
        from marin_dagster.data.readers import ReadOptions

        assert isinstance(self.source, Files)
        split_bytes = None if self.split_bytes is None else int(self.split_bytes)
        options = ReadOptions(self.text_field, self.id_field, split_bytes, self.format, self.encoding)
        return ingest(ctx, self.source.listing, options, workers=int(self.workers))


class ExactDedup(Step):
    """Joins datasets and keeps the first document of each text, in the order of `inputs`."""

    kind: ClassVar[str] = "exact-dedup"
    version: ClassVar[int] = 1
    stage: ClassVar[str] = "data"
    deterministic: ClassVar[bool] = True
    accepts: ClassVar = {"inputs": "documents"}
    produces: ClassVar[str] = "documents"

    inputs: Sequence[Input]

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", as_inputs(self.inputs))
        super().__post_init__()

    def check(self) -> None:
        require_inputs(self, "inputs")

    def build(self, ctx: Context) -> Output:
        from marin_dagster.data.exact_dedup import drop_duplicates

        return drop_duplicates(ctx, [ctx.input(dataset) for dataset in self.inputs])


class Holdout(Step):
    """One side of a train/validation split, decided by a hash of each document's text.

    With one `fraction` and `seed`, a text lands on the same side in every dataset. Where that leaves fewer than
    `min_documents` texts in validation, those with the next lowest hashes join them, in this dataset alone.
    """

    kind: ClassVar[str] = "holdout"
    version: ClassVar[int] = 1
    stage: ClassVar[str] = "data"
    deterministic: ClassVar[bool] = True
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
        from marin_dagster.data.holdout import hold_out

        return hold_out(
            ctx,
            ctx.input(self.documents),
            part=self.part,
            fraction=self.fraction,
            seed=int(self.seed),
            min_documents=int(self.min_documents),
        )


def as_inputs(value: Input | Sequence[Input]) -> Sequence[Input]:
    """Lets one input stand for a list of one."""
    return (value,) if isinstance(value, Input) else value


def require_inputs(step: Step, field: str) -> None:
    value = getattr(step, field)
    if not isinstance(value, list | tuple) or not value:
        raise UserError(f"{step.name}: {field} must be a list of one or more steps that produce documents.")
