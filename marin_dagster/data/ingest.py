"""Reads a source's files into documents, in order of name, on one or several processes."""

import multiprocessing
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

from marin_dagster.core import Context, Output, StorePath, UserError
from marin_dagster.core.sources import SourceFile
from marin_dagster.data.documents import PROGRESS_ROWS, Row, Written, dataset_output, kept, write_rows
from marin_dagster.data.readers import ReadOptions, open_reader
from marin_dagster.data.records import canonical_json

# Small files are read together, up to about this many stored bytes, so that they share shards.
TASK_BYTES = 128 << 20

# Each file's name within the source, and its URL.
Task = list[tuple[str, str]]


def ingest(ctx: Context, files: Sequence[SourceFile], options: ReadOptions, *, workers: int) -> Output:
    tasks = _tasks(files, workers)
    run = partial(_run_task, ctx.out.url, options)
    counts: Counter[str] = Counter()

    def report(files_read: int, records: int) -> None:
        ctx.progress(counts["files"] + files_read, len(files), unit="files", records=counts["records"] + records)

    def results() -> Iterator[tuple[Written, Counter[str]]]:
        if min(workers, len(tasks)) <= 1:
            yield from (run(number, task, report) for number, task in enumerate(tasks))
            return
        # Forking would copy the locks of the threads that keep the lease and talk to the store.
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(min(workers, len(tasks)), spawn, _end_with_parent) as pool:
            yield from pool.map(run, range(len(tasks)), tasks)

    def parts() -> Iterator[Written]:
        for written, task_counts in results():
            counts.update(task_counts)
            report(0, 0)
            yield written

    output = dataset_output(parts())
    if output.result["documents"] == 0:
        where = files[0].path.url if len(files) == 1 else f"its {len(files):,} files"
        cause = f"all {counts['records']:,} texts are blank" if counts["records"] else "there are no records"
        raise UserError(f"{ctx.name} found no text in {where}: {cause}. Check source and text_field.")
    return replace(output, metrics={**output.metrics, **counts})


def _tasks(files: Sequence[SourceFile], workers: int) -> list[Task]:
    """Runs of neighbouring files, so that the tasks' rows, one after another, are in the files' order."""
    target = min(TASK_BYTES, sum(file.size for file in files) // workers + 1)
    tasks: list[Task] = []
    size = target
    for file in files:
        if size >= target or (workers > 1 and size + file.size / 2 > target):
            tasks.append([])
            size = 0
        # A file's name may become a source_id, and need not be valid UTF-8.
        name = file.name.encode(errors="surrogateescape").decode(errors="backslashreplace")
        tasks[-1].append((name, file.path.url))
        size += file.size
    return tasks


def _run_task(
    out: str, options: ReadOptions, number: int, task: Task, report: Callable[[int, int], None] | None = None
) -> tuple[Written, Counter[str]]:
    counts = Counter(files=0, empty_files=0, records=0)

    def rows() -> Iterator[Row | str]:
        for name, url in task:
            reader = open_reader(StorePath(url), name, options)
            for done, document in enumerate(reader.documents()):
                yield kept(document.text, document.id, canonical_json(document.metadata))
                if report and done % PROGRESS_ROWS == 0:
                    report(counts["files"], counts["records"] + reader.records)
            if reader.records == 0:
                print(f"{name} holds no records.")  # Spark leaves such files, but so does a failed export.
                counts["empty_files"] += 1
            counts.update(files=1, records=reader.records)

    return write_rows(StorePath(out), rows(), task=number), counts


def _end_with_parent() -> None:
    """A pool's workers would otherwise wait for ever on a job that was killed."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
