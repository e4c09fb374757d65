"""Cuts long texts into pieces of bounded size, without losing a byte."""

from collections.abc import Iterable, Iterator

_BREAKS = (b"\n\n", b"\r\n\r\n", b"\n", b" ")


def split_text(chunks: Iterable[str], limit: int) -> Iterator[str]:
    """Pieces of at most `limit` UTF-8 bytes of the text that `chunks` make up, however that text is chunked.

    A piece ends at its last blank line, else newline, else space, else whole character. Breaks in its first quarter
    are passed over, so a heading does not become a document.
    """
    pending = b""
    for chunk in chunks:
        pending += chunk.encode()
        start = 0
        while len(pending) - start > limit:
            stop = _cut(pending, start, limit)
            yield pending[start:stop].decode()
            start = stop
        pending = pending[start:]
    yield pending.decode()


def _cut(text: bytes, start: int, limit: int) -> int:
    stop = start + limit
    for separator in _BREAKS:
        found = text.rfind(separator, start + limit // 4, stop)
        if found >= 0:
            return found + len(separator)
    while text[stop] & 0xC0 == 0x80:  # A continuation byte.
        stop -= 1
    return stop
