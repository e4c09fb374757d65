"""Encodes documents in bulk: cuts them at safe places, encodes each distinct piece once, and gathers the tokens."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from marin_dagster.core import StorePath, UserError
from marin_dagster.data.cuts import Cuts
from marin_dagster.data.tables import string_array
from marin_dagster.data.tokenizer import TextTokenizer

WINDOW_BYTES = 2 << 20
# The library takes up to 200 bytes of memory for each byte of a text.
LONGEST_PIECE_BYTES = 6 << 20
_PIECES_PER_CALL = 16_384
_KNOWN_PIECES = 1 << 20
_KNOWN_PIECE_BYTES = 128


class PieceTooLongError(Exception):
    """Its argument is the index of the text."""


class PieceEncoder:
    """Gives the tokenizer's own tokens, as little-endian bytes. It remembers short pieces from call to call."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer, self._cuts = tokenizer, Cuts(tokenizer.definition)
        self._known: dict[str, bytes] = {}

    def encode(self, texts: pa.Array) -> list[memoryview]:
        """`texts` are large strings."""
        _, offsets, data = texts.buffers()
        edges = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
        tokens, token_edges = bytearray(), np.zeros(len(edges), np.int64)
        for starts in self._windows(np.frombuffer(data or b"", np.uint8), edges):
            pieces = pa.Array.from_buffers(pa.large_string(), len(starts) - 1, [None, pa.py_buffer(starts), data])
            coded = pc.dictionary_encode(pieces)
            distinct = string_array(self._look_up(coded.dictionary.to_pylist())).view(pa.large_binary())
            _, offsets, gathered = distinct.take(coded.indices).buffers()
            token_starts = np.frombuffer(offsets, np.int64, len(starts))
            inside = slice(*np.searchsorted(edges, starts[[0, -1]], "right"))
            token_edges[inside] = len(tokens) + token_starts[np.searchsorted(starts, edges[inside])]
            tokens += memoryview(gathered)[: token_starts[-1]]
        view = memoryview(tokens)
        return [view[start:stop] for start, stop in pairwise(token_edges.tolist())]

    def _windows(self, data: np.ndarray, edges: np.ndarray) -> Iterator[np.ndarray]:
        """The edges of the pieces, a few MiB at a time. Each text's edges are among them."""
        start, end, size = int(edges[0]), int(edges[-1]), WINDOW_BYTES
        while start < end:
            stop = min(start + size, end)
            mask = np.append(self._cuts.mask(data[start:stop]), False)
            mask[0] = True
            mask[edges[slice(*np.searchsorted(edges, [start, stop], "right"))] - start] = True
            starts = np.flatnonzero(mask) + start
            if len(starts) > 1:
                yield starts
                start, size = int(starts[-1]), WINDOW_BYTES
            elif size < LONGEST_PIECE_BYTES:
                size = LONGEST_PIECE_BYTES
            else:
                raise PieceTooLongError(int(np.searchsorted(edges, start, "right")) - 1)

    def _look_up(self, pieces: list[str]) -> list[bytes]:
        if len(self._known) > _KNOWN_PIECES:
            self._known.clear()
        known, dtype = self._known, self._tokenizer.dtype
        missing = [piece for piece in pieces if piece not in known]
        for start in range(0, len(missing), _PIECES_PER_CALL):
            some = missing[start : start + _PIECES_PER_CALL]
            rows = self._tokenizer.encode_plainly(some)
            flat = np.fromiter(chain.from_iterable(rows), dtype).tobytes()
            edges = (np.cumsum([0, *map(len, rows)]) * dtype.itemsize).tolist()
            known.update(zip(some, [flat[first:last] for first, last in pairwise(edges)], strict=True))
        found = list(map(known.__getitem__, pieces))
        for piece in missing:
            if len(piece) + len(known[piece]) > _KNOWN_PIECE_BYTES:
                del known[piece]
        return found


class DocumentEncoder:
    """It can be sent to workers, each of which loads the tokenizer once."""

    def __init__(self, folder: StorePath) -> None:
        self._folder = folder

    def __reduce__(self) -> tuple[type, tuple[StorePath]]:
        return type(self), (self._folder,)

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        return TextTokenizer.load(self._folder)

    @cached_property
    def _pieces(self) -> PieceEncoder:
        return PieceEncoder(self.tokenizer)

    def encode(self, documents: pl.DataFrame) -> pl.DataFrame:
        """`id`, `source_id`, `source`, the text's `bytes`, and `ids`: BOS, tokens and EOS as one binary value."""
        tokenizer, names, texts = self.tokenizer, documents["source_id"], documents["text"]
        opening = np.array([] if tokenizer.bos_id is None else [tokenizer.bos_id], tokenizer.dtype).tobytes()
        closing = np.array([tokenizer.eos_id], tokenizer.dtype).tobytes()
        rows = self._encode(texts.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest()), names)
        for index in self._with_markers(rows):
            pieces = [piece.encode() for piece in tokenizer.cut_markers(texts[index])]
            rows[index] = memoryview(b"".join(self._encode(string_array(pieces), [names[index]] * len(pieces))))
            if self._with_markers([rows[index]]):
                # The loader finds documents by their markers, so this text would be cut in two.
                is_eos = tokenizer.eos_id in np.frombuffer(rows[index], tokenizer.dtype)
                raise UserError(
                    f"The text of document {names[index]!r} encodes to "
                    f"{tokenizer.eos_token if is_eos else tokenizer.bos_token!r}, which marks document boundaries. "
                    "Give the tokenizer an eos_token and bos_token that ordinary text does not produce."
                )
        ids = pl.Series("ids", [b"".join((opening, row, closing)) for row in rows], pl.Binary)
        return documents.select("id", "source_id", "source", ids, bytes=pl.col("text").str.len_bytes().cast(pl.Int64))

    def _encode(self, texts: pa.Array, names: Sequence[str] | pl.Series) -> list[memoryview]:
        try:
            return self._pieces.encode(texts)
        except PieceTooLongError as error:
            raise UserError(
                f"Document {names[error.args[0]]!r} has more than {LONGEST_PIECE_BYTES >> 20} MiB of text that this "
                "tokenizer must encode in one piece, which takes gigabytes. Cut long texts with Ingest's split_bytes."
            ) from None

    def _with_markers(self, rows: Sequence[memoryview]) -> list[int]:
        tokens = np.frombuffer(b"".join(rows), self.tokenizer.dtype)
        found = np.flatnonzero((tokens == self.tokenizer.eos_id) | (tokens == self.tokenizer.context_id))
        ends = np.cumsum([*map(len, rows)])
        return sorted(set(np.searchsorted(ends, found * tokens.itemsize, "right").tolist()))
