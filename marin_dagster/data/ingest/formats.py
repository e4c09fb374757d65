"""Tells a file's format from its name and first bytes, and refuses those that would be misread as plain text."""

import json
from pathlib import PurePosixPath

from marin_dagster.core import StorePath, UserError
from marin_dagster.data.ingest.decoding import (
    COMPRESSED_SUFFIXES,
    DamagedFile,
    blocks,
    compression,
    detect_encoding,
    head_of,
)

# C4 and others name their JSON Lines files .json.
_JSONL_SUFFIXES = {".jsonl", ".ndjson", ".jsonlines", ".json"}
_PARQUET_SUFFIXES = {".parquet", ".pq"}
_UNREAD_SUFFIXES = {
    **dict.fromkeys([".csv", ".tsv"], "CSV"),
    **dict.fromkeys([".html", ".htm", ".xhtml"], "HTML"),
    **dict.fromkeys([".warc", ".wet", ".wat"], "WARC"),
    **dict.fromkeys([".doc", ".docx", ".odt", ".rtf", ".xls", ".xlsx", ".epub"], "an office format"),
    **dict.fromkeys([".tar", ".tgz", ".zip", ".7z"], "an archive"),
    **dict.fromkeys([".bz2", ".xz", ".lz4"], "compression other than gzip and zstd"),
    **dict.fromkeys([".arrow", ".feather"], "Arrow"),
    ".pdf": "PDF",
}
_UNREAD_SIGNATURES = {
    b"%PDF-": "PDF",
    b"WARC/1.": "WARC",
    b"PK\x03\x04": "an archive",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_SNIFF_BYTES = 1 << 16


def detect_format(path: StorePath, text_field: str, *, stated: str | None, encoding: str | None) -> str:
    """One of "text", "jsonl" and "parquet"."""
    with path.open("rb") as file:
        start = file.read(4)
    with path.open("rb") as file:
        try:
            head = head_of(blocks(file), _SNIFF_BYTES)
        except DamagedFile:
            head = b""  # The reader meets the same damage, and knows the line.

    name = PurePosixPath(path.name.lower())
    if name.suffix in COMPRESSED_SUFFIXES:
        if len(start) < 4 and compression(start) is None:
            raise UserError(f"{path.url}: the compressed data is cut short. Copy or download the file again.")
        name = name.with_suffix("")
    if head.startswith(_LFS_POINTER):
        raise UserError(f"{path.url} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if stated:
        return stated
    if name.suffix in _PARQUET_SUFFIXES or head.startswith(b"PAR1\x15"):  # 0x15 opens the first page header.
        return "parquet"
    signed = next((label for signature, label in _UNREAD_SIGNATURES.items() if head.startswith(signature)), None)
    if label := _UNREAD_SUFFIXES.get(name.suffix, signed):
        raise UserError(
            f"{path.url}: {label} is not supported. Convert the file to text, JSON Lines or Parquet, or leave it out "
            "of the source. To take a text file as it stands, pass format='text'."
        )
    if name.suffix in _JSONL_SUFFIXES or _starts_with_record(head, text_field, encoding):
        return "jsonl"
    return "text"


def _starts_with_record(head: bytes, text_field: str, encoding: str | None) -> bool:
    """Finds JSON Lines under another name, such as part-00000 or data.jsonl.txt."""
    text = head.decode(detect_encoding(head, encoding), "ignore").lstrip("\ufeff \t\r\n")
    if not text.startswith('{"'):
        return False
    try:
        record, _ = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return f'"{text_field}":' in text.partition("\n")[0]  # The first record is longer than the head, or cut.
    return text_field.casefold() in map(str.casefold, record)
