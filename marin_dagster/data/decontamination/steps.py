"""The declaration of Decontaminate."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

from marin_dagster.core import Context, Files, Input, Output, UserError
from marin_dagster.core.validation import require_counts, require_number
from marin_dagster.data.stages.steps import Sieve, as_inputs, require_encoding
from marin_dagster.data.stages.workers import Workers

EvalItems: TypeAlias = Files | Input | str | os.PathLike[str]


class Decontaminate(Sieve):
    """Removes documents that hold an item of `against`, and copies of the documents of `validation`.

    `against` is eval files, folders, globs or URLs, or steps that produce a task or documents. `fields` names the
    questions in the files, where they are not found unaided. A long item counts once `threshold` of it is there. An
    item that more than `max_matches` documents hold is taken for a stock phrase: it is listed, and removes nothing.
    """

    kind: ClassVar[str] = "decontaminate"
    version: ClassVar[int] = 1
    accepts: ClassVar = {"documents": "documents", "validation": "documents"}

    documents: Input
    against: EvalItems | Sequence[EvalItems] = ()
    validation: Input | Sequence[Input] = ()
    fields: str | Sequence[str] | None = None
    threshold: float = 0.6
    max_matches: int | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        given: Any = self.against if isinstance(self.against, list | tuple) else [self.against]
        against = tuple(Files(one) if isinstance(one, str | os.PathLike) else one for one in given)
        object.__setattr__(self, "against", against)
        object.__setattr__(self, "validation", as_inputs(self.validation))
        if isinstance(self.fields, str):
            object.__setattr__(self, "fields", (self.fields,))
        super().__post_init__()

    def check_inputs(self) -> None:
        super().check_inputs()
        for one in self._against:
            if not isinstance(one, Files | Input) or getattr(one, "produces", "task") not in ("task", "documents"):
                raise UserError(
                    f"{self.name}: against holds {one!r}. Give eval files, or steps that produce a task or documents."
                )

    def check(self) -> None:
        if not isinstance(self.validation, list | tuple) or not all(isinstance(one, Input) for one in self.validation):
            raise UserError(f"{self.name}: validation must be a list of steps that produce documents.")
        if not self.against and not self.validation:
            raise UserError(f"{self.name} has nothing to keep out. Give eval files as against, or validation.")
        is_names = isinstance(self.fields, list | tuple) and {*map(type, self.fields)} == {str}
        if self.fields is not None and not is_names:
            raise UserError(f"{self.name}: fields is {self.fields!r}. Give the names of the questions' fields.")
        require_number(f"{self.name}: threshold", self.threshold, "above 0 and at most 1", lambda share: 0 < share <= 1)
        require_counts(self, "max_matches", optional=True)
        require_encoding(self.name, self.encoding)

    def build(self, ctx: Context) -> Output:
        with Workers(ctx, self.workers) as workers:
            from marin_dagster.data.decontamination.items import read_benchmarks
            from marin_dagster.data.decontamination.removal import decontaminate

            sources = [one if isinstance(one, Files) else ctx.input(one) for one in self._against]
            return decontaminate(
                workers,
                ctx.input(self.documents),
                read_benchmarks(sources, self.fields, self.encoding),
                [ctx.input(one) for one in as_inputs(self.validation)],
                threshold=self.threshold,
                max_matches=self.max_matches,
            )

    @property
    def _against(self) -> Sequence[Any]:
        assert isinstance(self.against, list | tuple)
        return self.against
