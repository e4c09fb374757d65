"""Documents that stay in their own files. They are read as `Ingest` would read them, and have the same digest."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pyarrow as pa

from marin_dagster.core import Artifact, Context, Files, Output, StorePath, UserError
from marin_dagster.data.document_writer import Written, dataset_output, tables_of
from marin_dagster.data.documents import Piece, runs
from marin_dagster.data.ingest.readers import ReadOptions, open_reader
from marin_dagster.data.ingest.tasks import row_of

_PIECE_BYTES = 128 << 20


def survey_documents(ctx: Context, source: Files, options: ReadOptions) -> Output:
    """Reads every record once, to check it, count it and hash it."""
    files, parts, pieces = source.listing, [], []
    for run in runs([file.size for file in files], _PIECE_BYTES):
        parts.append(written := Written())
        for _ in _tables({file.name: file.path for file in files[run.start : run.stop]}, options, written):
            ctx.progress(run.start, len(files), unit="files")
        pieces.append({"files": len(run), "rows": written.account.kept, "bytes": written.account.text_bytes})
    output = dataset_output(ctx, parts, pieces=pieces)
    if not output.result["documents"]:
        raise UserError(f"{ctx.name} found no text in {source}.")
    return output


def adopted_pieces(artifact: Artifact) -> list[Piece]:
    options = ReadOptions(artifact.config["text_field"], artifact.config["id_field"])
    names, pieces = iter(sorted(artifact.files)), []
    for piece in artifact.metrics["pieces"]:
        files = {name: artifact.path / name for name in (next(names) for _ in range(piece["files"]))}
        if piece["rows"]:
            pieces.append(Piece(piece["rows"], piece["bytes"], partial(_read, files, options)))
    return pieces


def _read(files: Mapping[str, StorePath], options: ReadOptions, columns: Sequence[str]) -> Iterator[pa.Table]:
    return (table.select(columns) for table in _tables(files, options, Written()))


def _tables(files: Mapping[str, StorePath], options: ReadOptions, written: Written) -> Iterator[pa.Table]:
    entries = (entry for name, path in files.items() for entry in open_reader(path, name, options).entries())
    rows = (row_of(entry, options) for entry in entries)
    return (table for table, _ in tables_of(rows, written))
