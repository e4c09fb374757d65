"""Plain text files."""

from collections import deque
from collections.abc import Iterator
from typing import IO

from marin_dagster.data import records
from marin_dagster.data.ingest.base import WholeFileReader
from marin_dagster.data.ingest.decoding import text_chunks


class TextReader(WholeFileReader):
    """A file is one document. With `split_bytes` it is cut as it streams, so it may be of any size."""

    name = "Text"

    def chunks(self, file: IO[bytes]) -> Iterator[str]:
        where, options = self.path.url, self.options
        if options.split_bytes and options.max_bad:
            # A file that is to be quarantined must not have given pieces already.
            deque(text_chunks(file, where, options.encoding), maxlen=0)
            file.seek(0)
        size = 0
        for chunk in text_chunks(file, where, options.encoding):
            size += 0 if options.split_bytes else len(chunk.encode())
            if size > records.MOST_BYTES:
                raise records.too_large("Set split_bytes, to cut it into documents.")
            yield chunk
