import json

import pytest

from marin_dagster.data import Ingest


@pytest.fixture
def ingest(tmp_path):
    """Declares an Ingest of texts or whole records, spread in order over `files` JSON Lines files."""

    def declare(name, records, *, files=1, **options):
        return Ingest(name, source=write_records(tmp_path / name.replace("/", "+"), records, files), **options)

    return declare


def write_records(folder, records, files=1):
    folder.mkdir(exist_ok=True)
    lines = [
        json.dumps({"id": f"d{index}", **(record if isinstance(record, dict) else {"text": record})}) + "\n"
        for index, record in enumerate(records)
    ]
    for number in range(files):
        own = lines[number * len(lines) // files : (number + 1) * len(lines) // files]
        (folder / f"{number}.jsonl").write_text("".join(own))
    return folder
