import io
import itertools
import json

import polars as pl
import pytest
import zstandard

from marin_dagster.data import Ingest
from marin_dagster.data.tables import table_files


@pytest.fixture
def records(tmp_path):
    """Declares an Ingest of texts or dicts, whose ids are d0, d1 and so on unless they have their own."""
    numbers = itertools.count()

    def declare(items):
        path = tmp_path / f"records-{next(numbers)}.jsonl"
        dicts = (item if isinstance(item, dict) else {"text": item} for item in items)
        path.write_text(
            "\n".join(json.dumps({"id": f"d{n}", "text": f"text {n}", **one}) for n, one in enumerate(dicts))
        )
        return Ingest(path.stem, source=path)

    return declare


@pytest.fixture
def table():
    """The Parquet files in one folder of an artifact, as a frame."""
    return lambda artifact, folder: pl.concat(
        pl.read_parquet(one.read_bytes()) for one in table_files(artifact, folder)
    )


@pytest.fixture(scope="session")
def corpus(shared_data):
    """The public corpus's records, by source."""
    sources = {}
    for path in sorted((shared_data / "corpus").glob("*.zst")):
        with zstandard.open(path, "rb") as file:
            for record in map(json.loads, io.BufferedReader(file)):
                sources.setdefault(record["source"], []).append(record)
    return sources
