import gzip
import io
import json

import polars as pl
import pytest

from marin_dagster import Files, UserError
from marin_dagster.data.decontamination.items import read_benchmarks

QUESTIONS = ["How many legs, all told, have 3 spiders?", "Wie groß ist die Fläche; in m², des Kreises?"]
ANSWER = "An answer that is longer than either of the two questions is."
RECORDS = [{"question": question, "answer": ANSWER} for question in QUESTIONS]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
CSV = pl.DataFrame(RECORDS).write_csv()


@pytest.fixture
def read(tmp_path):
    def run(name, content, fields=None, encoding=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        (benchmark,) = read_benchmarks([Files(tmp_path / name)], fields, encoding)
        return [item.text for item in benchmark.items]

    return run


def parquet():
    pl.DataFrame(RECORDS).write_parquet(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("part-0", LINES.replace("question", "problem")),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.json", json.dumps(QUESTIONS)),
        ("a.json", json.dumps({"name": "A task of our own making", "examples": RECORDS}, indent=2)),
        ("a.json", json.dumps({"data": [{"title": "T", "paragraphs": [{"context": ANSWER, "qas": RECORDS}]}]})),
        ("a.json", json.dumps(dict(zip("ab", RECORDS, strict=True)))),
        ("a.json", json.dumps({"question": QUESTIONS, "answer": [1, 2]})),
        ("a.json", json.dumps({"question": dict(enumerate(QUESTIONS)), "answer": {0: 1, 1: 2}})),
        ("a.parquet", parquet()),
        ("a.csv", CSV),
        ("a.csv", "Questions\n\n" + pl.DataFrame(RECORDS).write_csv(separator=";").replace("question;", "QUESTION;")),
        ("a.csv", CSV.replace("question,", "frage,", 1)),
        ("a.tsv", pl.DataFrame(RECORDS).write_csv(separator="\t").encode("utf-16")),
        ("a.txt", "\r\n\r\n".join(QUESTIONS) + "\n"),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_every_form_gives_the_same_items(read, name, content):
    assert read(name, content) == QUESTIONS


@pytest.mark.parametrize(
    "layout",
    [
        lambda q: {"Problem": q, "problem_id": ANSWER, "solution": ANSWER},
        lambda q: {"questionText": q, "question_type": ANSWER},
        lambda q: {"query": f"Question: {q}\nAnswer:", "choices": [ANSWER]},
        lambda q: {"question": {"stem": q, "choices": [{"text": ANSWER, "label": "A"}]}},
        lambda q: {"doc": {"passage": ANSWER, "question": q}},
        lambda q: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": ANSWER}]},
        lambda q: {"turns": [q], "category": ANSWER},
        lambda q: {"instruction": ANSWER, "text": q},
        lambda q: {"problem": len(q), "statement": q},
        lambda q: {"input": "N/A", "task": q},
        lambda q: {"context": q, "endings": [ANSWER]},
        lambda q: {"énoncé": q, "level": "hard", "solution": ANSWER, "url": ANSWER},
    ],
)
def test_question_fields_are_found(read, layout):
    assert read("a.jsonl", "\n".join(json.dumps(layout(question)) for question in QUESTIONS)) == QUESTIONS


def test_fields_and_encoding_can_be_stated(read):
    assert read("a.jsonl", LINES, ["Answer"]) == read("a.csv", CSV, ["answer"]) == [ANSWER] * 2
    assert read("a.csv", CSV.encode("cp1252"), encoding="cp1252") == QUESTIONS


@pytest.mark.parametrize(
    ("name", "content", "fields", "message"),
    [
        ("a.jsonl", LINES[:-9], None, r"a\.jsonl, line 2"),
        ("a.jsonl", LINES + '\n{"answer": "7"}', None, r"line 3: the record has no question.*\['answer'\]"),
        ("a.jsonl", LINES, ["qestion"], r"none of the fields \['qestion'\]"),
        ("a.jsonl", LINES, ["question", "anwser"], "No eval item has the field 'anwser'"),
        ("a.jsonl", '{"question": "Why?"}', None, "every item is too short"),
        ("a.csv", "Who wrote Hamlet,Shakespeare\nWho wrote Emma,Austen", None, "has no header"),
        ("a.jsonl", "\n", None, "holds no eval items"),
        ("a.jsonl.gz", gzip.compress(LINES.encode() * 50)[:-12], None, "cut short"),
        ("a.csv", CSV.partition("\n")[2], None, "has no header"),
        ("a.txt", "fine\nFläche".encode("cp1252"), None, "line 2"),
        ("a.html", "<html>", None, "is HTML"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_mistakes_are_named(read, name, content, fields, message):
    with pytest.raises(UserError, match=message):
        read(name, content, fields)


def test_a_folder_gives_a_benchmark_for_each_data_file(tmp_path):
    for name in ("one/test.jsonl", "one/README.md", "two/test.jsonl", "two/citation.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(LINES)
    found = read_benchmarks([Files(tmp_path / "one"), Files(tmp_path / "two")], None, None)
    assert [benchmark.name for benchmark in found] == ["test", "citation", "two/test"]


def test_the_public_benchmarks(shared_data):
    found = read_benchmarks([Files(shared_data / "evals")], None, None)
    assert {one.name: (*one.fields, len(one.items)) for one in found if one.name != "gsm8k_train"} == {
        "HumanEval": ("prompt", 164),
        "arc_easy": ("query", 2376),
        "copa": ("query", 100),
        "gsm8k_test": ("question", 1319),
        "math500": ("problem", 500),
        "piqa": ("query", 1838),
    }
