import json
import random
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

import marin_dagster as md
from marin_dagster.core.collect import collect
from marin_dagster.reports.data.trace import trace
from tests.data.dedup.planting import edited, prose

MARKUP = '<script src="http://x.invalid/a.js"></script>'
RNG = random.Random(0)
ITEM = f"{MARKUP} {prose(RNG, 30)}?"
TEXTS = [f"{MARKUP} {prose(RNG, 200)}" for _ in range(24)]
RECORDS = [
    *({"id": f"d{n}", "text": text, "source": ["web", MARKUP][n % 2]} for n, text in enumerate(TEXTS)),
    {"id": "it's a copy", "text": edited(RNG, TEXTS[0]), "source": "web"},
    {"id": "leak", "text": f"{prose(RNG, 200)} {ITEM}", "source": "web"},
    {"id": "mail", "text": f"{prose(RNG, 200)} Write to ann@lab.org now.", "source": "web"},
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [
            value for name, value in attributes if name in ("src", "href") and not value.startswith(("#", "data:"))
        ]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def buckets(tmp_path):
    (tmp_path / "raw.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    (tmp_path / "quiz.jsonl").write_text(json.dumps({"question": ITEM}))
    raw = md.Ingest("raw", source=tmp_path / "raw.jsonl")
    masked = md.Transform("masked", documents=raw, blocks=[md.Block("PIIFormatter")])
    clean = md.Decontaminate("clean", documents=md.Dedup("unique", inputs=masked), against=tmp_path / "quiz.jsonl")
    return md.Buckets(
        "buckets",
        documents=clean,
        tokenizer=md.Tokenizer.bpe("tokenizer", [clean], vocab_size=300),
        domains=md.Domains("domains", documents=clean, count=2),
        quality=md.Quality("quality", documents=clean, scorer=lambda text: len(text) % 10 / 10),
        min_tokens=0,
    )


def page_of(artifact):
    return Page((artifact.path / "report.html").read_text())


def test_the_page_shows_every_stage_and_keeps_text_as_text(buckets, any_store):
    page = page_of(md.build(md.DataReport("report", stages=buckets, title=MARKUP), any_store, inline=True))
    assert "script" not in page.tags
    assert page.links == []
    for shown in (MARKUP, "near_duplicate", "it's a copy", "Overlap by benchmark", ITEM, "Scores by source", "Buckets"):
        assert shown in page.text


def test_a_change_above_rebuilds_the_page_and_lost_files_leave_the_counts(buckets, build, store):
    report = md.DataReport("report", stages=buckets.documents)
    first = build(report)
    (unique,) = buckets.documents.documents.inputs
    looser = replace(buckets.documents, documents=md.Dedup("unique", inputs=unique, threshold=0.6))
    second = build(md.DataReport("report", stages=looser))
    assert (build(looser).digest, second.key != first.key) == (build(buckets.documents).digest, True)

    collect(store, delete=True)
    (store.find("unique").path / "removed").remove()
    text = page_of(build(replace(report, title="Again"))).text
    assert "near_duplicate" in text
    assert "is missing" in text


def test_a_document_is_traced_through_the_stages(buckets, build, store):
    build(buckets)

    def events(wanted):
        (document,) = trace(store, wanted, "buckets").documents
        return {(event["stage"], event["event"]): event for event in document["events"]}

    mail = events("mail")
    assert sorted(mail) == sorted(
        [
            *(("raw", "kept"), ("masked", "changed"), ("unique", "kept"), ("clean", "kept")),
            *(("domains", "annotated"), ("quality", "annotated"), ("buckets", "bucketed")),
        ]
    )
    assert events(mail["raw", "kept"]["id"][:8]) == events(mail["clean", "kept"]["id"]) == mail
    assert events("it's a copy")["unique", "removed"]["match_source_id"] == "d0"
    assert events("leak")["clean", "matched"]["item_text"] == ITEM
    with pytest.raises(md.UserError, match="No document has the id or source_id"):
        trace(store, "' OR 1=1 --")


def test_the_commands(buckets, build, shell):
    build(buckets.documents.documents)
    shown = shell.json("data", "decontaminate", "clean", "unique", "--against", "quiz.jsonl")
    assert (shown["kind"], shown["metrics"]["removed"]) == ("decontaminate", {"contaminated": 1})
    assert "--against" in shell.error("data", "decontaminate", "clean", "unique")
    assert shell.json("sql", "SELECT source_id, item FROM clean.overlap") == [{"source_id": "leak", "item": "1"}]
    assert re.search(r"clean +removed +reason contaminated, match quiz:1", shell.text("data", "trace", "leak"))
    shell.text("data", "report", "clean", "--out", "page.html")
    assert ITEM in Page((shell.folder / "page.html").read_text()).text
