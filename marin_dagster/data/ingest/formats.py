"""Tells a file's format from its name and first bytes, and refuses those that would be misread as plain text."""

import json
import re
from pathlib import PurePosixPath
from typing import IO
from urllib.parse import unquote

from marin_dagster.core import StorePath, UserError
from marin_dagster.core.remote import WebFile
from marin_dagster.data.ingest.chats import CHAT_FIELDS
from marin_dagster.data.ingest.decoding import (
    COMPRESSED_SUFFIXES,
    DamagedFile,
    blocks,
    compression,
    detect_encoding,
    head_of,
)

_SUFFIXES = {
    # C4 and others name their JSON Lines files .json, so the content decides between the two.
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "csv"),
    **dict.fromkeys([".html", ".htm", ".xhtml"], "html"),
    **dict.fromkeys([".warc", ".wet"], "warc"),
}
_UNREAD_SUFFIXES = {
    **dict.fromkeys([".doc", ".docx", ".odt", ".rtf", ".xls", ".xlsx", ".epub"], "an office format"),
    **dict.fromkeys([".tar", ".tgz", ".zip", ".7z"], "an archive"),
    **dict.fromkeys([".bz2", ".xz", ".lz4"], "compression other than gzip and zstd"),
    **dict.fromkeys([".arrow", ".feather"], "Arrow"),
    ".pdf": "PDF",
}
_UNREAD_SIGNATURES = {
    b"%PDF-": "PDF",
    b"PK\x03\x04": "an archive",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_SNIFF_BYTES = 1 << 16
# An array, or a first record that goes on in an indented line.
_SPREAD = re.compile(r'\[|\{[ \t]*[\r\n]|\{[^\r\n]*[,\[{][\r\n]+[ \t]+["{]')


def format_of(file: IO[bytes], path: StorePath, text_field: str, *, stated: str | None, encoding: str | None) -> str:
    """One of Ingest's formats."""
    start = file.read(4)
    file.seek(0)
    try:
        head = head_of(blocks(file), _SNIFF_BYTES)[:_SNIFF_BYTES]
    except DamagedFile as error:
        raise UserError(f"{path.url}: {error}. Copy or download the file again.") from None

    name = PurePosixPath((unquote(path.name) if isinstance(path, WebFile) else path.name).lower())
    if name.suffix in COMPRESSED_SUFFIXES:
        if len(start) < 4 and compression(start) is None:
            raise UserError(f"{path.url}: the compressed data is cut short. Copy or download the file again.")
        name = name.with_suffix("")
    if head.startswith(_LFS_POINTER):
        raise UserError(f"{path.url} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if stated:
        return stated
    if head.startswith(b"PAR1\x15"):  # 0x15 opens the first page header.
        return "parquet"
    if re.match(rb"WARC/\d\.\d+\r?\n", head):
        return "warc"
    signed = next((label for signature, label in _UNREAD_SIGNATURES.items() if head.startswith(signature)), None)
    if label := _UNREAD_SUFFIXES.get(name.suffix, signed):
        raise UserError(
            f"{path.url}: {label} is not supported. Convert the file to text, JSON, CSV or Parquet, or leave it out "
            "of the source with a glob such as 'dir/**/*.txt'. To take a text file as it stands, pass format='text'."
        )
    text = head.decode(detect_encoding(head, encoding), "ignore").lstrip("\ufeff \t\r\n")
    kind = _SUFFIXES.get(name.suffix) or _by_content(text, text_field, name.suffix)
    return "json" if kind == "jsonl" and _SPREAD.match(text) else kind


def _by_content(text: str, text_field: str, suffix: str) -> str:
    """Finds records under another name, such as part-00000, data.jsonl.txt or a spreadsheet's export.txt."""
    if opening := re.match(r'(\[\s*)?(?=\{\s*")', text):
        wanted = [name.casefold() for name in (text_field, *CHAT_FIELDS)]
        try:
            record, _ = json.JSONDecoder().raw_decode(text, opening.end())
        except (ValueError, RecursionError):  # The first record is longer than the head, or cut.
            record = re.findall(r'"([^"\n]{1,100})"\s*:', text)
        return "jsonl" if any(name.casefold() in wanted for name in record) else "text"
    cells = re.split(r"[,;\t]", re.split(r"[\r\n]", text, maxsplit=1)[0].casefold().replace('"', ""))
    if len(cells) > 1 and text_field.casefold() in cells and all(re.fullmatch(r"(\w[\w .-]*)?", one) for one in cells):
        return "csv"
    is_page = re.match(r"<!doctype html|<html\b", text, re.IGNORECASE) and suffix not in (".txt", ".md")
    return "html" if is_page else "text"
