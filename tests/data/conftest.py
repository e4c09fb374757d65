import io
import itertools
import json

import polars as pl
import pytest
import zstandard
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from marin_dagster.data import Ingest
from marin_dagster.data.tables import table_files


@pytest.fixture
def texts():
    """Forty different texts, with several scripts and a special token's spelling among them."""
    animals = ["cat", "héron", "狐", "owl <|endoftext|>", "ёж"]
    return [f"The {animals[n % 5]} number {n} sat down.\n" + "It sang a song. " * (n % 7) for n in range(40)]


@pytest.fixture
def dataset(tmp_path):
    """Declares an Ingest of the given texts, spread in order over `files` JSON Lines files."""
    numbers = itertools.count()

    def declare(texts, *, files=1, **options):
        folder = tmp_path / f"dataset-{next(numbers)}"
        folder.mkdir()
        for index, text in enumerate(texts):
            with (folder / f"{index * files // len(texts):03d}.jsonl").open("a") as file:
                print(json.dumps({"id": f"d{index}", "text": text}), file=file)
        return Ingest(folder.name, source=folder, **options)

    return declare


@pytest.fixture
def tokenizer_folder(tmp_path):
    """Writes a Hugging Face folder with `backend` (one token per byte by default) and the given JSON files."""
    numbers = itertools.count()

    def write(backend=None, specials=("<s>", "</s>"), **files):
        if backend is None:
            alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
            backend = Backend(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(list(specials))
        folder = tmp_path / f"tokenizer-{next(numbers)}"
        folder.mkdir()
        backend.save(str(folder / "tokenizer.json"))
        for name, value in files.items():
            (folder / f"{name}.json").write_text(json.dumps(value))
        return folder

    return write


@pytest.fixture
def small_shards(monkeypatch):
    """Once called, a few short documents fill a row group and a few row groups fill a shard or a part. Build inline."""

    def shrink():
        monkeypatch.setattr("marin_dagster.data.document_writer.ROW_GROUP_BYTES", 300)
        monkeypatch.setattr("marin_dagster.data.document_writer.SHARD_BYTES", 900)
        monkeypatch.setattr("marin_dagster.data.stages.parts.LEAST_PART_BYTES", 1000)

    return shrink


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
