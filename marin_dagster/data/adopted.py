"""Documents that stay in their own files. They are read as `Ingest` would read them, and have the same digest."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import pyarrow as pa

from marin_dagster.core import Artifact, Context, Files, Output, StorePath, UserError
from marin_dagster.data.documents import Row, Shard, Written, dataset_output, kept, tables_of
from marin_dagster.data.ingest import TASK_BYTES
from marin_dagster.data.readers import ReadOptions, open_reader
from marin_dagster.data.records import canonical_json


def _rows(files: Iterable[tuple[str, StorePath]], options: ReadOptions) -> Iterator[Row | str]:
    for name, path in files:
        for document in open_reader(path, name, options).documents():
            yield kept(document.text, document.id, canonical_json(document.metadata))


def survey_documents(ctx: Context, source: Files, options: ReadOptions) -> Output:
    """Reads every record once, to check it, count it and hash it."""
    written = Written()
    for _ in tables_of(_rows([(file.name, file.path) for file in source.listing], options), written):
        ctx.progress(written.documents, unit="documents")
    if not written.documents:
        raise UserError(f"{ctx.name} found no text in {source}.")
    return dataset_output([written])


def adopted_shards(artifact: Artifact) -> list[Shard]:
    options = ReadOptions(artifact.config["text_field"], artifact.config["id_field"])

    def tables(files: list[tuple[str, StorePath]], columns: Sequence[str]) -> Iterator[pa.Table]:
        return (table.select(columns) for table, _ in tables_of(_rows(files, options), Written()))

    groups: list[list[tuple[str, StorePath]]] = []
    size = TASK_BYTES
    for name, entry in sorted(artifact.files.items()):
        if size >= TASK_BYTES:
            groups.append([])
            size = 0
        groups[-1].append((name, artifact.path / name))
        size += entry.size
    return [partial(tables, files) for files in groups]
