"""HTML files, and the main text of any page."""

import codecs
import re
import warnings
from collections.abc import Iterable
from typing import IO

from marin_dagster.data import records
from marin_dagster.data.ingest.base import WholeFileReader
from marin_dagster.data.ingest.decoding import ZERO_BYTE, BadText, blocks, detect_encoding, invalid_bytes
from marin_dagster.data.records import BadRecord

_CHARSET = re.compile(rb"""<(?:meta\b[^>]*?charset|\?xml\b[^>]*?encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
# Browsers read these labels as the larger sets that pages really use.
_SUPERSETS = {"ascii": "cp1252", "iso8859-1": "cp1252", "gb2312": "gb18030", "gbk": "gb18030", "shift_jis": "cp932"}


class HtmlReader(WholeFileReader):
    name = "HTML"

    def chunks(self, file: IO[bytes]) -> list[str]:
        return [main_text(decode_page(joined(blocks(file)), self.options.encoding))]


def joined(data: Iterable[bytes]) -> bytes:
    """It stops once there is more than a record may have."""
    parts, size = [], 0
    for block in data:
        parts.append(block)
        if (size := size + len(block)) > records.MOST_BYTES:
            raise records.too_large()
    return b"".join(parts)


def decode_page(data: bytes, stated: str | None, *, is_cut: bool = False) -> str:
    """What is valid UTF-8 is that, whatever its label: pages are often converted and keep their old one."""
    own = _CHARSET.search(data, 0, 4096)
    label = _codec(stated) or _codec(own[1].decode() if own else None)
    encoding = detect_encoding(data, None)
    if label and label.startswith("iso2022") and data.isascii():
        encoding = label
    failures = []
    for name in dict.fromkeys([encoding, label or encoding]):
        try:
            text = codecs.getincrementaldecoder(name)().decode(data, final=not is_cut)
        except UnicodeDecodeError as error:
            failures.append(BadText("", data.count(b"\n", 0, error.start) + 1, invalid_bytes(error, name)))
            continue
        if "\0" in text[:4096]:
            raise BadText("", 1, ZERO_BYTE)
        return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    raise failures[-1]


def main_text(page: str) -> str:
    """Without menus, footers and comments. It depends on the page alone: no time limit, no memory of other pages."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "SOCKS support")  # Of its downloader, which is not used.
        import trafilatura

    if not re.search("<html", page, re.IGNORECASE):  # trafilatura would discard a fragment.
        page = f"<html>{page}</html>"
    try:
        return trafilatura.extract(page, include_comments=False, deduplicate=False) or ""
    except RecursionError:
        raise BadRecord("the page is nested too deeply. Flatten or remove it.") from None


def _codec(label: str | None) -> str | None:
    """Some of Python's codecs are no character sets. And a label that could be read as ASCII is wrong about UTF-16."""
    try:
        name = codecs.lookup(label or "").name
        "".encode(name)
    except (LookupError, ValueError):
        return None
    is_charset = not re.match(r"utf-(7|16|32)|.*escape|idna|punycode|undefined", name)
    return _SUPERSETS.get(name, name) if is_charset else None
