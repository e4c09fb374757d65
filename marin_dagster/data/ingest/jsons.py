"""JSON Lines, and JSON that is an array of records or has them spread over lines. Both are streamed."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

import orjson

from marin_dagster.data import records
from marin_dagster.data.ingest.base import Reader, Span
from marin_dagster.data.ingest.decoding import (
    LongLine,
    byte_lines,
    compression,
    detect_encoding,
    invalid_bytes,
    span_blocks,
    utf8_blocks,
    with_newlines,
)
from marin_dagster.data.records import BadRecord

_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
# Up to the next bracket, or to a string that does not end.
_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|%s)*+' % _STRING, re.DOTALL)
_SCALAR = re.compile(rb'%s|[^"\[\]{},\s]++' % _STRING, re.DOTALL)
# Joined files have a byte-order mark at each seam, and DOS tools end a file with Ctrl-Z.
_PADDING = re.compile(rb"(?:[ \t\x1a]|\xef\xbb\xbf)*+")
_BETWEEN = re.compile(rb"(?:[\s,\x1a]|\xef\xbb\xbf)*+")
# The parser needs many times a record's size in memory, so the depth of a larger record is looked at first.
_TRUSTED_BYTES = 1 << 20
_SEEK_BYTES = 1 << 20


class StrictJsonlReader(Reader):
    name = "JSON Lines"

    def parse(self, file: IO[bytes]) -> Iterator[Any]:
        for line in self._lines(file):
            self.raw = line
            if isinstance(line, LongLine):
                yield records.too_large()
            elif line.startswith(b"["):
                yield BadRecord("this is a JSON array. Write one JSON object on each line, as `jq -c '.[]'` does.")
            else:
                yield _parse(line, "Each line must be one whole JSON object.")

    def cuts(self, size: int, span_bytes: int) -> list[Span]:
        with self.opened() as file:
            head = file.read(4096)
            if compression(head) or detect_encoding(head, self.options.encoding) != "utf-8":
                return []
            starts = [0]
            for offset in range(span_bytes, size, span_bytes):
                file.seek(offset)
                end = file.read(min(_SEEK_BYTES, span_bytes)).find(b"\n")
                starts += [offset + end + 1] if end >= 0 else []
        return [Span(start, stop) for start, stop in zip(starts, [*starts[1:], size], strict=True)]

    def count(self, span: Span) -> tuple[int, int]:
        self.span, self.position = span, 0
        with self.opened() as file:
            found = sum(1 for _ in self._lines(file))
        return self.position, found

    def _lines(self, file: IO[bytes]) -> Iterator[bytes]:
        """Those that are not blank."""
        if self.span:
            data = with_newlines(span_blocks(file, self.span.start, self.span.stop))
        else:
            data = utf8_blocks(file, self.path.url, self.options.encoding)
        for line in byte_lines(data):
            self.position += 1
            if (
                (line.startswith(b"{") and line.endswith(b"}"))
                or isinstance(line, LongLine)
                or (line := line[_end(_PADDING, line, 0) :].rstrip(b" \t\x1a"))
            ):
                yield line


class JsonReader(Reader):
    """Finds where each record ends by its brackets. One that has no end in sight fails the file, at any tolerance."""

    name = "JSON"

    def parse(self, file: IO[bytes]) -> Iterator[Any]:
        data = utf8_blocks(file, self.path.url, self.options.encoding)
        buffer, start, line, in_array, has_more = b"", 0, 1, False, True
        while True:
            first = _end(_BETWEEN, buffer, start)
            self.position = line = line + buffer.count(b"\n", start, first)
            start, mark = first, buffer[first : first + 1]
            if mark == (b"]" if in_array else b"["):
                start, in_array = start + 1, not in_array
                continue
            stop = self._record_end(buffer, start)
            if stop is not None and (stop < len(buffer) or not has_more):
                self.raw = buffer[start:stop]
                yield _parse(self.raw, "Lines count from the record's first.")
                start, line = stop, line + self.raw.count(b"\n")
            elif has_more:
                # Doubling keeps the scans of one long record linear in all.
                parts, size = [buffer[start:]], len(buffer) - start
                wanted = min(2 * size, records.MOST_BYTES) + 1
                while size < wanted or len(parts) == 1:
                    if (block := next(data, None)) is None:
                        has_more = False
                        break
                    parts.append(block)
                    size += len(block)
                buffer, start = b"".join(parts), 0
            elif mark or in_array:
                what = "record" if mark else "array"
                raise self.error(f"the {what} does not end. If the file was cut short, copy or download it again.")
            else:
                return

    def _record_end(self, buffer: bytes, start: int) -> int | None:
        if buffer.startswith((b"]", b"}"), start):
            raise self.error(f"invalid JSON: a stray {chr(buffer[start])!r}. Fix the file.")
        try:
            if buffer.startswith((b"[", b"{"), start):
                stop = _bracket_end(buffer, start)
            else:
                stop = scalar.end() if (scalar := _SCALAR.match(buffer, start)) else None
            if (len(buffer) if stop is None else stop) - start > records.MOST_BYTES:
                raise records.too_large("If it wraps the records, write those as an array or as JSON Lines.")
        except BadRecord as error:
            raise self.error(str(error)) from None
        return stop


def _end(pattern: re.Pattern[bytes], data: bytes, start: int) -> int:
    match = pattern.match(data, start)
    return match.end() if match else start


def _bracket_end(data: bytes, at: int) -> int | None:
    """Where the first bracket from `at` is closed, if it is. It stops at once at one that is nested too deeply."""
    depth = 0
    while (at := _end(_TO_BRACKET, data, at)) < len(data) and data[at] != ord('"'):
        depth += 1 if data[at] in b"[{" else -1
        at += 1
        if depth <= 0:
            return at
        if depth > records.MOST_DEPTH:
            raise records.too_deep()
    return None


def _parse(data: bytes, rule: str) -> Any:
    """The value, or a BadRecord."""
    try:
        if len(data) > _TRUSTED_BYTES:
            _bracket_end(data, 0)
        try:
            record = orjson.loads(data)
            # orjson rounds integers beyond 64 bits, which some ids are.
            for value in record.values() if isinstance(record, dict) else ():
                if type(value) is float and abs(value) >= 2**63:
                    break
            else:
                return record
        except orjson.JSONDecodeError:
            _bracket_end(data, 0)
        # The standard parser also takes the NaN that Python writes.
        record = json.loads(data.decode())
        json.dumps(record, ensure_ascii=False).encode()
    except BadRecord as error:
        return error
    except UnicodeDecodeError as error:
        return BadRecord(invalid_bytes(error, "utf-8"))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " * (error.lineno > 1) + f"column {error.colno}"
        return BadRecord(
            f"invalid JSON at {place} ({error.msg.removesuffix(' at')}). {rule} "
            "If the file was cut short, copy or download it again."
        )
    except UnicodeEncodeError as error:
        return BadRecord(f"{error.object[error.start]!a} is half of a character. Fix or remove it.")
    except ValueError as error:
        return BadRecord(f"invalid JSON ({error}). Fix or remove the record.")
    return record
