"""Reads a source's files into documents, in order of name."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from marin_dagster.core import Output, SourceFile, StorePath, UserError
from marin_dagster.core.hub_urls import HubFile
from marin_dagster.core.remote import RemoteFile
from marin_dagster.data.document_writer import gather_dataset, write_shard
from marin_dagster.data.documents import runs
from marin_dagster.data.ingest.base import BAD, LeftOut, Reader, ReadOptions, Span
from marin_dagster.data.ingest.quarantine import Quarantine, require_few
from marin_dagster.data.ingest.readers import open_reader
from marin_dagster.data.rows import Removed, Row, new_row
from marin_dagster.data.stages.workers import Workers

# Small files are read together, so that they share shards. A task is a 64th of the stored bytes, within these limits.
LEAST_TASK_BYTES = 2 << 20
MOST_TASK_BYTES = 128 << 20
LEAST_SPAN_BYTES = 16 << 20


class _Piece(NamedTuple):
    file: int
    size: int
    span: Span | None = None


def ingest(workers: Workers, files: Sequence[SourceFile], options: ReadOptions) -> Output:
    target = min(max(sum(file.size for file in files) // 64, LEAST_TASK_BYTES), MOST_TASK_BYTES)
    pieces = _pieces(workers, files, options, max(target, LEAST_SPAN_BYTES))
    tasks = [pieces[run.start : run.stop] for run in runs([piece.size for piece in pieces], target)]
    shards = workers.map("read", partial(_read, files, options), tasks)
    counts = {name: sum(shard.result[name] for shard in shards) for name in ("files", "records", "bad_records")}
    first_bad = next((shard.result["first_bad"] for shard in shards if shard.result["first_bad"]), "")
    require_few(counts["bad_records"], counts["records"], options.max_bad, first_bad)
    counts["empty_files"] = len(files) - len({index for shard in shards for index in shard.result["filled"]})
    repos = [file.path.repo for file in files if isinstance(file.path, HubFile)]
    commits = {"hub_commits": sorted({f"{repo}@{repo.revision}" for repo in repos})} if repos else {}
    output = gather_dataset(workers, shards, **counts, **commits)
    if output.result["documents"] == 0:
        where = files[0].path.url if len(files) == 1 else f"its {len(files):,} files"
        cause = _why_empty(output.metrics["removed"], first_bad)
        raise UserError(f"{workers.ctx.name} found no text in {where}: {cause}. Check source and text_field.")
    return output


def row_of(entry: Any, options: ReadOptions) -> Row | Removed:
    """The row for one of a reader's entries."""
    if isinstance(entry, LeftOut):
        return Removed(Row("", entry.source_id, "", "{}", options.label or ""), entry.reason, note=entry.note)
    return new_row(entry.text, entry.id, entry.metadata)


def _why_empty(removed: dict[str, int], first_bad: str) -> str:
    if set(removed) == {"blank"}:
        return f"all {removed['blank']:,} texts are blank"
    counts = ", ".join(f"{reason} {count:,}" for reason, count in removed.items())
    return f"all records were removed ({counts}). {first_bad}".rstrip(". ") if removed else "there are no records"


def _pieces(workers: Workers, files: Sequence[SourceFile], options: ReadOptions, span_bytes: int) -> list[_Piece]:
    """Cuts large files into spans. What lies before each is counted first, so ids and line numbers stay as they are."""
    cut: dict[int, list[Span]] = {}
    for index, file in enumerate(files):
        if file.size >= 2 * span_bytes and not isinstance(file.path, RemoteFile):
            with file.unchanged():
                if len(spans := _reader(file, options).cuts(file.size, span_bytes)) > 1:
                    cut[index] = spans
    tasks = [(index, span) for index, spans in cut.items() for span in spans[:-1]]
    counts = iter(workers.map("count", partial(_count, files, options), tasks) if tasks else ())
    pieces = []
    for index, file in enumerate(files):
        if index not in cut:
            pieces.append(_Piece(index, file.size))
        position = records = 0
        for number, span in enumerate(cut.get(index, ())):
            if number:
                lines, found = next(counts).result
                position, records = position + lines, records + found
            pieces.append(_Piece(index, span_bytes, Span(span.start, span.stop, position, records)))
    return pieces


def _reader(file: SourceFile, options: ReadOptions, opened: Any = None) -> Reader:
    return open_reader(file.path, file.utf8_name, options, opened)


def _count(files: Sequence[SourceFile], options: ReadOptions, task: tuple[int, Span], folder: StorePath) -> Any:
    index, span = task
    with files[index].unchanged():
        return _reader(files[index], options).count(span)


def _read(files: Sequence[SourceFile], options: ReadOptions, task: list[_Piece], folder: StorePath) -> dict[str, Any]:
    counts, filled = Counter(files=0, records=0), list[int]()

    def rows() -> Iterator[Row | Removed]:
        for index, _, span in task:
            # A shard that is recorded as finished must hold the planned bytes, since another attempt may resume it.
            with files[index].unchanged(), files[index].path.open("rb") as opened:
                reader = _reader(files[index], options, opened)
                for entry in reader.entries(span):
                    if isinstance(entry, LeftOut) and entry.reason == BAD:
                        entry = quarantine.add(reader, entry)
                    yield row_of(entry, options)
            if reader.records:
                filled.append(index)
            elif span is None:
                # Spark leaves such files, but so does a failed export.
                print(f"{reader.source_name} holds no records.")
            counts.update(files=not (span and span.start), records=reader.records - (span.records if span else 0))

    with closing(Quarantine(folder / "quarantine/000000.parquet", options.max_bad)) as quarantine:
        shard = write_shard(folder, rows())
    return {**shard, **counts, "filled": filled, "bad_records": quarantine.count, "first_bad": quarantine.first}
