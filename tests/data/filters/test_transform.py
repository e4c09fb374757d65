import dataclasses
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import xxhash
from datatrove.data import Document
from datatrove.pipeline.base import PipelineStep
from datatrove.pipeline.filters import RegexFilter
from datatrove.pipeline.filters.base_filter import BaseFilter
from datatrove.utils import _import_utils, word_tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from marin_dagster import launch
from marin_dagster.core import Files, UserError
from marin_dagster.core.identity import Identifier
from marin_dagster.data import Ingest, read_documents
from marin_dagster.data.filters.blocks import Block
from marin_dagster.data.filters.steps import Transform
from marin_dagster.data.filters.tracking import Tracker
from marin_dagster.data.rows import Row


class Banned(BaseFilter):
    def __init__(self, words):
        super().__init__(batch_size=3)
        paths = sorted(Path(words).iterdir()) if Path(words).is_dir() else [Path(words)]
        self.words = [word for path in paths for word in path.read_text().split()]

    def filter(self, doc):
        return next(((False, word) for word in self.words if word in doc.text), True)

    def filter_batch(self, batch):
        return [self.filter(doc) for doc in batch]


class Counts(PipelineStep):
    def __init__(self, output_folder):
        super().__init__()
        self.folder = Path(output_folder)

    def run(self, data, rank=0, world_size=1):
        self.folder.mkdir()
        (self.folder / f"{rank}.txt").write_text(str(sum(1 for _ in data)))


def long_only(data, rank, world_size, least=5):
    for document in data:
        if len(document.text) >= least:
            yield dataclasses.replace(document, metadata={**document.metadata, "size": len(document.text)})


def paragraphs(data, rank, world_size):
    for document in list(data):
        for number, text in enumerate(filter(None, document.text.split("|"))):
            yield Document(text, f"{document.id}/{number}")


def first_two(data, rank, world_size):
    yield next(data)
    yield next(data)


def pairs(artifact):
    return [(one["source_id"], one["text"]) for one in read_documents(artifact)]


def test_every_row_is_accounted_for_under_its_block(build, records, table, tmp_path):
    (tmp_path / "words.txt").write_text("spam eggs")
    texts = [
        "mail me@example.com now",
        "tiny",
        "spam at me@example.com",
        "a TODO here",
        "plain text",
        "some eggs",
        "FIXME!",
    ]
    raw = records([{"text": text, "source": "notes"} for text in texts])
    blocks = [
        Block("PIIFormatter", email_replacement="EMAIL"),
        long_only,
        Block(Banned, words=Files(tmp_path / "words.txt")),
        Block("RegexFilter", regex_exp="TODO"),
        Block("RegexFilter", regex_exp="FIXME"),
    ]
    artifact = build(Transform("clean", documents=raw, blocks=blocks))
    assert list(read_documents(artifact)) == [
        {"id": xxhash.xxh3_128_hexdigest(text), "source_id": name, "text": text, "extra": extra}
        for name, text in [("d0", "mail EMAIL now"), ("d4", "plain text")]
        for extra in [{"size": len(text), "source": "notes"}]
    ]
    removed = table(artifact, "removed")
    assert dict(removed.select("source_id", "reason").iter_rows()) == {
        "d1": "long_only: dropped",
        "d2": "Banned: spam",
        "d3": "RegexFilter",
        "d5": "Banned: eggs",
        "d6": "RegexFilter-2",
    }
    assert {*removed["id"]} <= {*table(build(raw), "documents")["id"]}
    assert [artifact.metrics[name] for name in ("read", "kept", "changed", "added")] == [7, 2, 1, {}]
    assert artifact.digest == "67d04817c6fb659bbbb2f83ab5e10d5283472cbfa1e2f34a47f2bc04bcba9ac4"


def test_the_first_piece_of_a_split_takes_its_place_and_the_others_are_added(build, records):
    artifact = build(Transform("cut", documents=records(["a|b| ", "|", "c"]), blocks=paragraphs))
    assert pairs(artifact) == [("d0/0", "a"), ("d0/1", "b"), ("d2/0", "c")]
    assert artifact.metrics["removed"] == {"blank": 1, "paragraphs: dropped": 1}
    assert (artifact.metrics["read"], artifact.metrics["added"]) == (5, {"paragraphs": 2})


def test_rows_that_a_block_never_asks_for_are_counted(build, records):
    artifact = build(Transform("head", documents=records("abcde"), blocks=[first_two]))
    assert (artifact.metrics["kept"], artifact.metrics["removed"]) == (2, {"first_two: unread": 3})


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["keep", "drop", "copy", "rename", "twice", "split"])), st.booleans(), st.booleans())
def test_rows_in_and_added_are_rows_out_and_removed(actions, held_back, same_ids):
    def block(data, rank, world_size):
        for document in reversed(list(data)) if held_back else data:
            copy, other = dataclasses.replace(document), Document("new", "other")
            pieces = [Document("piece", f"{document.id}#{n}") for n in range(3)]
            made = {"keep": [document], "copy": [copy], "rename": [other], "twice": [document] * 2, "split": pieces}
            yield from made.get(document.text, [])

    rows = [Row(str(n), "same" if same_ids else f"d{n}", action, "{}", "") for n, action in enumerate(actions)]
    removed = []
    tracker = Tracker("block", block, removed.append)
    out = [row for row, _ in tracker.run([(row, Document(row.text, row.source_id)) for row in rows], 0, 1)]
    seen = Counter(out + [one.row for one in removed])
    assert all(seen[row] == 1 for row in rows)
    assert seen.total() == len(rows) + tracker.added
    if not same_ids and not held_back:
        assert [one.row for one in removed] == [row for row in rows if row.text == "drop"]


def test_an_extractor_says_why_it_gave_nothing(build, records):
    page = (
        "<html><body><article><p>" + "The heron stood in the river all morning. " * 9 + "</p></article></body></html>"
    )
    blocks = [Block("Trafilatura", timeout=60, deduplicate=False)]
    artifact = build(Transform("pages", documents=records([page, "<html></html>"]), blocks=blocks))
    assert pairs(artifact) == [("d0", ("The heron stood in the river all morning. " * 9).strip())]
    assert artifact.metrics["removed"] == {"Trafilatura: no_text": 1}


def test_files_that_blocks_write_are_kept_and_a_block_that_only_writes_passes_rows_on(any_store, records):
    writer = Block("JsonlWriter", compression=None)
    blocks = [Counts, Block("RegexFilter", regex_exp="b", exclusion_writer=writer)]
    artifact = launch.build(Transform("files", documents=records("abc"), blocks=blocks), any_store, inline=True)
    assert pairs(artifact) == [("d0", "a"), ("d2", "c")]
    assert (artifact.path / "extras/Counts/part-000000-0.txt").read_text() == "3"
    excluded = artifact.path / "extras/RegexFilter/exclusion_writer/part-000000-00000.jsonl"
    assert json.loads(excluded.read_text())["id"] == "d1"


def test_a_stats_block_with_a_config_object_fills_extra(build, records):
    top = Block("TopKConfig", top_k_groups=[], top_k=5)
    blocks = Block("DocStats", groups_to_compute=["summary"], top_k_config=top)
    artifact = build(Transform("stats", documents=records(["a1", "abcd"]), blocks=blocks))
    assert [one["extra"]["digit_ratio"] for one in read_documents(artifact)] == [0.5, 0]
    summary = json.loads((artifact.path / "extras/DocStats/summary/length/part-000000-00000.json").read_text())
    assert summary["summary"]["total"] == 6


def test_a_reader_adds_documents_without_their_paths(build, records, tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/a.jsonl").write_text('{"id": "x", "text": "more"}\n')
    blocks = Block("JsonlReader", data_folder=Files(tmp_path / "more"))
    artifact = build(Transform("joined", documents=records("a"), blocks=blocks))
    assert pairs(artifact) == [("d0", "a"), ("x", "more")]
    assert not any("extra" in one for one in read_documents(artifact))
    assert artifact.metrics["added"] == {"JsonlReader": 1}


def test_a_glob_arrives_as_a_folder_and_its_content_is_in_the_key(build, records, tmp_path):
    for name, word in {"1.txt": "a", "2.txt": "b", "3.md": "c"}.items():
        (tmp_path / name).write_text(word)
    step = Transform("clean", documents=records("abcd"), blocks=Block(Banned, words=Files(tmp_path / "*.txt")))
    assert [text for _, text in pairs(build(step))] == ["c", "d"]
    (tmp_path / "2.txt").write_text("d")
    assert [text for _, text in pairs(build(step))] == ["b", "c"]


def test_sampling_is_by_document_whatever_the_shards_and_workers(build, records, small_shards):
    texts = [f"text {n}" for n in range(200)]

    def sample(documents, seed=None, **options):
        blocks = [Block("SamplerFilter", seed=seed), Block(long_only, least=7)]
        return Transform(f"{documents.name}-s", documents=documents, blocks=blocks, max_removed=None, **options)

    whole = build(sample(records(texts)))
    assert 70 < whole.result["documents"] < 120
    assert build(sample(records(texts), seed=1)).digest != whole.digest
    assert build(sample(sample(records(texts)))).result["documents"] < 0.7 * whole.result["documents"]
    small_shards()
    again = build(sample(dataclasses.replace(records(texts), salt="cut"), workers=2, salt="again"))
    assert again.digest == whole.digest
    assert len(again.files) > 4


def test_masks_depend_on_the_text_and_not_on_the_documents_before_it(build, records):
    texts = [f"write to me{n}@host.org or 8.8.8.{n}" for n in range(12)]

    def masked(name, texts):
        built = build(Transform(name, documents=records(texts), blocks=[Block("PIIFormatter")]))
        return [one["text"] for one in read_documents(built)]

    whole = masked("whole", texts)
    assert masked("rest", texts[1:]) == whole[1:]
    assert len({*whole}) > 2
    assert not any("host.org" in text or "8.8.8" in text for text in whole)


def test_a_filter_takes_a_token_count_that_is_text(build, records):
    raw = records([{"text": "kept", "token_count": "12"}, {"text": "TODO", "token_count": "3"}])
    blocks = [Block("RegexFilter", regex_exp="TODO")]
    kept = build(Transform("kept", documents=raw, blocks=blocks, max_removed=None))
    assert [one["extra"] for one in read_documents(kept)] == [{"token_count": "12"}]


def test_the_key_covers_class_arguments_and_a_labs_code(tmp_path):
    raw = Ingest("raw", source=tmp_path)

    def key(*blocks):
        return Identifier().declared_version(Transform("t", documents=raw, blocks=blocks))

    spellings = ["RegexFilter", RegexFilter, "datatrove.pipeline.filters.RegexFilter"]
    assert len({key(Block(target, regex_exp="a")) for target in spellings}) == 1
    different = [
        Block("RegexFilter", regex_exp="a"),
        Block("RegexFilter", regex_exp="b"),
        Block("LambdaFilter", filter_function=lambda doc: len(doc.text) > 1),
        Block("LambdaFilter", filter_function=lambda doc: len(doc.text) > 2),
        Block("DocStats", top_k_config=Block("TopKConfig", top_k=1)),
        Block("DocStats", top_k_config=Block("TopKConfig", top_k=2)),
        *(long_only, paragraphs, Banned, Counts, "web", "code"),
    ]
    assert len({*map(key, different)}) == len(different)


def test_an_argument_can_be_an_upstream_result(build, records):
    raw = records(["a", "abc", "ab"])
    artifact = build(Transform("t", documents=raw, blocks=[Block(long_only, least=raw.result("documents"))]))
    assert pairs(artifact) == [("d1", "abc")]


def test_declaring_imports_nothing_heavy():
    program = (
        "import sys; from marin_dagster.data import Ingest; from marin_dagster.data.filters.steps import *;"
        "Transform('t', documents=Ingest('r', source='.'), blocks=['web', Block('datatrove.pipeline.stats.DocStats')]);"
        "print({'datatrove', 'numpy', 'polars', 'duckdb', 'pyarrow'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([], "blocks is empty"),
        ("GopherQuailtyFilter", "Did you mean 'GopherQualityFilter'"),
        ("wbe", "Did you mean 'web'"),
        ([RegexFilter("a")], r"write Block\(RegexFilter, ...\)"),
        ("tests.kinds.Anything", "so that its code is in the key"),
        ([3], "3 is not a block"),
        (Block("QuickGopherQuality", min_words=3), "no argument 'min_words'. Did you mean 'min_"),
        (Block("RegexFilter"), "RegexFilter could not be made.*regex_exp"),
        (Block("TopKConfig", top_k_groups=[], top_k=1), "TopKConfig is not a block"),
        (Block("LambdaFilter", filter_function=lambda doc: 1 / (doc.id != "d1")), "LambdaFilter failed at .* 'd1'"),
        (lambda data, rank, world_size: None, "returned None"),
        (lambda data, rank, world_size: (one.text for one in data), "gave a str"),
        (lambda data, rank, world_size: [Document(None, "x")], "left 'x' with a NoneType"),
        (lambda data, rank, world_size: [Document("a", "x", metadata={"m": {1}})], r"JSON.*metadata\['m'\] is a set"),
    ],
)
def test_mistakes_are_named(build, records, blocks, message):
    with pytest.raises(UserError, match=message):
        build(Transform("t", documents=records("ab"), blocks=blocks))


def test_without_spacy_stock_blocks_name_the_extra_and_presets_work(build, records, monkeypatch):
    monkeypatch.setattr(_import_utils, "_is_package_available", lambda name: name != "spacy")
    word_tokenizers.load_word_tokenizer.cache_clear()
    with pytest.raises(UserError, match=r"marin-dagster\[filters\]"):
        build(Transform("stock", documents=records("a"), blocks="GopherQualityFilter"))
    quick = Block("GopherQualityFilter", language=Block("QuickWords"))
    for blocks in ("web", quick):
        (reason,) = build(Transform("quick", documents=records("a"), blocks=blocks)).metrics["removed"]
        assert reason.endswith("gopher_short_doc")
