import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marin_dagster.core import UserError

ROWS = [
    ["text", "url", "page no"],
    ['Said "hi", then; left', "a.org", "007"],
    ["two\n\nlines é", "", "2"],
    ["text", "c", ""],
]
EXPECTED = [(ROWS[1][0], {"url": "a.org", "page no": "007"}), (ROWS[2][0], {"page no": "2"}), ("text", {"url": "c"})]


def written(rows=ROWS, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n", **dialect).writerows(rows)
    return buffer.getvalue()


FORMS = {
    "clean.csv": written(),
    "bom-crlf.csv": written().replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode-text.txt": written(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "tabs.tsv": written(delimiter="\t"),
    "semicolons.csv": written(delimiter=";"),
    "pipes.csv": written(delimiter="|"),
    "stated.csv": "sep=;\n" + written(delimiter=";"),
    "quoted.csv": written(quoting=csv.QUOTE_ALL),
    "case.csv": written([["TEXT", " Url ", "Page  No"], *ROWS[1:]]),
    "title.csv": "Export of 3 May, all pages\n\n" + written(),
    "padded-title.csv": written([["Text", "", ""], ["", "", ""], *ROWS], delimiter=";"),
    "empty-rows.csv": written([row for one in ROWS for row in ([], one, ["", "", ""])]),
    "empty-columns.csv": written([["", row[0], "", *row[1:], ""] for row in ROWS]),
    "joined.csv": written(ROWS[:2]) + "\ufeff" + written([ROWS[0], *ROWS[2:]]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_as_the_clean_table(entries, name):
    assert entries(name, FORMS[name]) == [(f"{name}:{number}", *row) for number, row in enumerate(EXPECTED, 1)]


@settings(max_examples=60)
@given(st.lists(st.text('ab ,;\t|"\né', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;|"))
def test_any_text_survives(entries, texts, delimiter):
    table = written([["id", "text"], *enumerate(texts)], delimiter=delimiter)
    assert [text for _, text, _ in entries("a.csv", table)] == texts


def test_tsv_without_quoting_keeps_its_quotes(entries):
    texts = ['"Hi," she said', '"never closed', 'a 5" nail']
    table = "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    assert [text for _, text, _ in entries("a.tsv", table)] == texts


def test_one_column_and_a_column_without_a_name(entries):
    assert entries("a.csv", 'Title\n\ntext\n"a, b"\nc; d\n') == [("a.csv:1", "a, b", {}), ("a.csv:2", "c; d", {})]
    assert entries("a.csv", ",text\n0,a\n") == [("a.csv:1", "a", {"unnamed 1": "0"})]


BAD = {
    "missing.csv": ("\nid;body\n1;a\n", r"line 2: no field 'text' among \['id', 'body'\]"),
    "value-like-header.csv": ("id,kind,body\n1,text,a\n2,code,b\n", "line 1: .* either could be the header"),
    "twice.csv": ("text,Text\na,b\n", "line 1: two columns are named 'text'"),
    "unquoted.csv": ('id,text,\n1,"a\nb",\n2,c, d\n', "line 4: 3 fields, but the header has 2"),
    "short.csv": ("id,text,url\n1,a,u\n2,b", "line 3: 2 fields, but the header has 3"),
    "cut.csv": ('id,text\n1,a\n2,"b\nc', "line 3: a quote opens here"),
    "quotes.tsv": ('id\ttext\n1\t"a\n2\tb"\n', "line 2: the next 2 lines could be one quoted text"),
    "latin1.csv": (b"id,text\n1,caf\xe9\n", "line 2: byte 0xe9 is not valid utf-8"),
}


@pytest.mark.parametrize("name", BAD)
def test_what_is_ambiguous_names_file_line_and_cause(entries, name):
    data, message = BAD[name]
    with pytest.raises(UserError, match=f"{name}, {message}"):
        entries(name, data)


def test_an_open_quote_cannot_hide_many_rows_in_one_bad_record(entries):
    with pytest.raises(UserError, match="line 2: a quote opens here"):
        entries("a.csv", 'id,text\n1,"a\n2,b\n3,c\n', max_bad=5)
