import pytest

from marin_dagster.core import StorePath
from marin_dagster.data.ingest.readers import ReadOptions, open_reader


@pytest.fixture
def entries(tmp_path):
    """Writes a file and reads it: (id, text, extra) for a document, and (reason, note, id) for a record left out."""

    def read(name, data, **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        reader = open_reader(StorePath(tmp_path / name), name, ReadOptions(**options))
        return [one if isinstance(one, tuple) else (one.id, one.text, one.metadata) for one in reader.entries()]

    return read
