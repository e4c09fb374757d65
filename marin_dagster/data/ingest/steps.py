"""The declaration of Ingest."""

import codecs
import os
from collections.abc import Sequence
from typing import ClassVar, Literal

from marin_dagster.core import Context, Files, Output, UserError
from marin_dagster.core.validation import require_counts
from marin_dagster.data.stages.steps import Stage
from marin_dagster.data.stages.workers import Workers

FORMATS = ("text", "jsonl", "parquet")


class Ingest(Stage):
    """Reads text files, JSON Lines and Parquet into documents.

    `source` is a file, folder, glob or URL, or a list of them. `split_bytes` cuts longer documents at blank
    lines. `format` and `encoding` are found for each file unless they are given.
    """

    kind: ClassVar[str] = "ingest"
    version: ClassVar[int] = 1
    produces: ClassVar[str] = "documents"

    source: Files | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
    text_field: str = "text"
    id_field: str = "id"
    split_bytes: int | None = None
    format: Literal["text", "jsonl", "parquet"] | None = None
    encoding: str | None = None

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
        if self.split_bytes is not None:
            require_counts(self, "split_bytes", least=4)  # The longest UTF-8 character.
        if self.format not in (None, *FORMATS):
            raise UserError(f"{self.name}: format is {self.format!r}. Use one of {', '.join(FORMATS)}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"{self.name}: unknown encoding {self.encoding!r}. Use a name like 'cp1252'.") from None

    def build(self, ctx: Context) -> Output:
        from marin_dagster.data.ingest.readers import ReadOptions
        from marin_dagster.data.ingest.tasks import ingest

        assert isinstance(self.source, Files)
        split_bytes = None if self.split_bytes is None else int(self.split_bytes)
        options = ReadOptions(self.text_field, self.id_field, split_bytes, self.format, self.encoding)
        with Workers(ctx, self.workers) as workers:
            return ingest(workers, self.source.listing, options)
