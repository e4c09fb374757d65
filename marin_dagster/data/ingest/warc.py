"""Web archives: WARC, whose pages are extracted, and WET, which holds their text already.

warcio parses each record. Its own iterator is not used, since that takes a cut file for a whole one.
"""

import io
import zlib
from collections.abc import Iterator
from email.message import Message
from typing import IO, Any

from warcio.bufferedreaders import ChunkedDataReader
from warcio.statusandheaders import StatusAndHeaders, StatusAndHeadersParser, StatusAndHeadersParserException

from marin_dagster.data import records
from marin_dagster.data.ingest.base import LeftOut, Reader
from marin_dagster.data.ingest.decoding import BadText, DamagedFile, as_file, blocks
from marin_dagster.data.ingest.html import decode_page, joined, main_text
from marin_dagster.data.records import BadRecord

_WARC = StatusAndHeadersParser(["WARC/"])
_HTTP = StatusAndHeadersParser(["HTTP/"])
_HEAD_BYTES = 1 << 18
_PAGES = ("text/html", "application/xhtml+xml")
_KEPT_HEADERS = {
    "id": "WARC-Record-ID",
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
    "truncated": "WARC-Truncated",
}


class WarcReader(Reader):
    """Responses, resources and conversions count as records. Requests, revisits and metadata hold no page."""

    name = "WARC"
    unit = "record"

    def parse(self, file: IO[bytes]) -> Iterator[Any]:
        stream = as_file(blocks(file))
        while header := self._header(stream):
            self.position += 1
            headers = _WARC.parse(io.BytesIO(header))
            length = headers.get_header("Content-Length") or ""
            if not length.isdecimal() or len(length) > 18:
                raise self.error("the record has no valid Content-Length. Copy or download the file again.")
            # Of a record that is too large, the start tells whether it is a page at all.
            is_whole = int(length) <= records.MOST_BYTES
            block = self._take(stream, int(length) if is_whole else min(_HEAD_BYTES, int(length)))
            self.raw, kind = header + block, headers.get_header("WARC-Type")
            if kind == "metadata" and b'"Envelope"' in block[:4096]:
                raise self.error(
                    "this is a WAT file. It holds the links and headers of pages, and none of their text. "
                    "Use the crawl's WET or WARC file of the same name."
                )
            if kind in ("response", "resource", "conversion"):
                yield self._record(headers, block, is_whole=is_whole)
            for rest in range(int(length) - len(block), 0, -_HEAD_BYTES):
                self._take(stream, min(rest, _HEAD_BYTES))

    def _header(self, stream: IO[bytes]) -> bytes:
        """The next record's header with its blank line. It is empty at the end of the file."""
        header = bytearray()
        while line := stream.readline(_HEAD_BYTES):
            if header or line.strip():
                header += line
                if not header.startswith(b"WARC/"[: len(header)]) or len(header) > _HEAD_BYTES:
                    raise DamagedFile("no WARC header begins here, so this is no WARC file or a length in it is wrong")
                if line in (b"\r\n", b"\n"):
                    return bytes(header)
        if header:
            raise DamagedFile("the record is cut short")
        return b""

    def _take(self, stream: IO[bytes], size: int) -> bytes:
        try:
            if len(data := stream.read(size)) < size:
                raise DamagedFile("the record is cut short")
        except DamagedFile as error:
            raise self.error(f"{error}. Copy or download the file again.") from None
        return data

    def _record(self, headers: StatusAndHeaders, block: bytes, *, is_whole: bool) -> Any:
        fields = {name: headers.get_header(header) for name, header in _KEPT_HEADERS.items()}
        fields["url"] = url = (fields["url"] or "").strip("<>") or None  # wget writes the brackets.
        own_id = fields["id"] or f"{self.source_name}:{self.records + 1}"
        body, described = io.BytesIO(block), headers
        if (headers.get_header("Content-Type") or "").startswith("application/http"):
            try:
                described = _HTTP.parse(body)
            except (StatusAndHeadersParserException, EOFError):
                return LeftOut("undecodable", f"{url}: not an HTTP response", own_id)
            status = described.statusline.partition(" ")[2].strip()  # After the version's number.
            if not status.startswith("200"):
                return LeftOut("http status", f"{url}: {status[:80]}", own_id)
        content = Message()
        content["Content-Type"] = described.get_header("Content-Type") or "text/html"
        kind = headers.get_header("WARC-Identified-Payload-Type") or content.get_content_type()
        # wget files its own log and manifest as resources.
        if kind not in (*_PAGES, "text/plain") or (url or "").startswith("metadata:"):
            return LeftOut("not text", f"{url}: {kind}", own_id)
        if not is_whole:
            return records.too_large()
        try:
            charset = content.get_content_charset() or self.options.encoding
            text = decode_page(_payload(body, described), charset, is_cut=bool(fields["truncated"]))
            is_page = kind in _PAGES and headers.get_header("WARC-Type") != "conversion"
            return {**fields, self.text_key: main_text(text) if is_page else text}
        except BadRecord as error:
            return error
        except (BadText, DamagedFile, zlib.error) as error:
            # The fault is the server's, and every crawl has some.
            cause = error.cause.partition(". ")[0] if isinstance(error, BadText) else error
            return LeftOut("undecodable", f"{url}: {cause}", own_id)


def _payload(body: io.BytesIO, http: StatusAndHeaders) -> bytes:
    is_chunked = "chunked" in (http.get_header("Transfer-Encoding") or "").lower()
    data = (ChunkedDataReader(body) if is_chunked else body).read()
    coding = (http.get_header("Content-Encoding") or "").lower()
    if coding == "deflate":
        inflater = zlib.decompressobj(15 if data[:1] == b"\x78" else -15)  # Servers send it with a header or without.
        return joined([inflater.decompress(data, records.MOST_BYTES + 1)])
    # Some crawlers unpack a page and keep its header, so the first bytes decide.
    return joined(blocks(io.BytesIO(data))) if coding else data
