import itertools
import json

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from marin_dagster.data import Ingest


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
