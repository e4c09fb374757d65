"""Reads a source's files into documents, in order of name."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from marin_dagster.core import Output, StorePath, UserError
from marin_dagster.core.sources import SourceFile
from marin_dagster.data.document_writer import gather_dataset, write_shard
from marin_dagster.data.documents import runs
from marin_dagster.data.ingest.readers import ReadOptions, open_reader
from marin_dagster.data.rows import Removed, Row, new_row
from marin_dagster.data.stages.workers import Workers

# Small files are read together, so that they share shards. A task is a 64th of the stored bytes, within these limits.
LEAST_TASK_BYTES = 2 << 20
MOST_TASK_BYTES = 128 << 20


def ingest(workers: Workers, files: Sequence[SourceFile], options: ReadOptions) -> Output:
    sizes = [file.size for file in files]
    target = min(max(sum(sizes) // 64, LEAST_TASK_BYTES), MOST_TASK_BYTES)
    shards = workers.map("read", partial(_read, files, options), runs(sizes, target))
    counts = {name: sum(shard.result[name] for shard in shards) for name in ("files", "empty_files", "records")}
    output = gather_dataset(workers, shards, **counts)
    if output.result["documents"] == 0:
        where = files[0].path.url if len(files) == 1 else f"its {len(files):,} files"
        cause = f"all {counts['records']:,} texts are blank" if counts["records"] else "there are no records"
        raise UserError(f"{workers.ctx.name} found no text in {where}: {cause}. Check source and text_field.")
    return output


def _read(files: Sequence[SourceFile], options: ReadOptions, task: range, folder: StorePath) -> dict[str, Any]:
    counts = Counter(files=0, empty_files=0, records=0)

    def rows() -> Iterator[Row | Removed]:
        for file in files[task.start : task.stop]:
            # A file's name may become a source_id, and need not be valid UTF-8.
            name = file.name.encode(errors="surrogateescape").decode(errors="backslashreplace")
            reader = open_reader(file.path, name, options)
            yield from (new_row(document.text, document.id, document.metadata) for document in reader.documents())
            if reader.records == 0:
                print(f"{name} holds no records.")  # Spark leaves such files, but so does a failed export.
                counts["empty_files"] += 1
            counts.update(files=1, records=reader.records)

    return write_shard(folder, rows()) | counts
