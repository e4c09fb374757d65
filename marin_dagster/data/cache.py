"""Reads a token cache: one stream of tokens, stored as shards that end at document boundaries.

`ledger.json` lists the shards. Each has `tokens/<part>.bin` (little-endian ids) and `index/<part>.parquet` (for
each document: id, source_id, tokens, bytes, source). `counts.bin` holds how often each id occurs.
"""

import json
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from marin_dagster.core import Artifact, StorePath, UserError
from marin_dagster.data.tokenizer import TextTokenizer

FORMAT = 1
_REQUESTS_IN_FLIGHT = 64


class TokenCache:
    """Random access to a cache's tokens: memory-mapped on local disk, by range requests on object stores."""

    def __init__(self, artifact: Artifact) -> None:
        if artifact.produces != "tokens":
            raise UserError(f"{artifact.name} holds {artifact.produces}, not tokens. Pass it through Tokenize first.")
        ledger = json.loads((artifact.path / "ledger.json").read_bytes())
        # A cache can be adopted, and so outlive the store whose format it was written under.
        if (stated := ledger.get("format", 1)) != FORMAT:
            raise UserError(
                f"{artifact.name} has token cache format {stated}, and this version reads format {FORMAT}. "
                "Upgrade marin-dagster."
            )
        self.name: str = artifact.name
        self.digest: str = artifact.digest
        self.tokenizer_digest: str = ledger["tokenizer"]
        self.vocab_size: int = ledger["vocab_size"]
        self.bos_id: int | None = ledger["bos_id"]
        self.eos_id: int = ledger["eos_id"]
        self.dtype = np.dtype(ledger["dtype"])
        self._artifact = artifact
        self._parts: list[str] = [shard["name"] for shard in ledger["shards"]]
        self._starts: list[int] = [0, *accumulate(shard["tokens"] for shard in ledger["shards"])]
        self.num_tokens: int = self._starts[-1]
        self.num_documents: int = sum(shard["documents"] for shard in ledger["shards"])
        self.num_bytes: int = sum(shard["bytes"] for shard in ledger["shards"])

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        return TextTokenizer.load(self._artifact.path / "tokenizer")

    def read(self, start: int, stop: int) -> np.ndarray:
        """[stop - start] int32: that range of the stream, across documents and shards."""
        if not 0 <= start <= stop <= self.num_tokens:
            raise IndexError(f"Tokens {start} to {stop} are outside {self.name}, which has {self.num_tokens}.")
        tokens = np.empty(stop - start, np.int32)
        position, shard = start, bisect_right(self._starts, start) - 1
        while position < stop:
            first, end = self._starts[shard], min(stop, self._starts[shard + 1])
            tokens[position - start : end - start] = self._read_shard(shard, position - first, end - first)
            position, shard = end, shard + 1
        return tokens

    @property
    def is_local(self) -> bool:
        return self._artifact.path.is_local

    def documents(self) -> Iterator[dict[str, Any]]:
        """Streams `id`, `source_id`, `bytes`, `text` (decoded) and `tokens` (a list, with BOS and EOS)."""
        from marin_dagster.data.tables import row_groups  # Training needs no pyarrow.

        position, opening = 0, int(self.bos_id is not None)
        for part in self._parts:
            index = self._artifact.path / f"index/{part}.parquet"
            for table in row_groups(index, ["id", "source_id", "bytes", "tokens"]):
                rows = table.to_pylist()
                ends = [*accumulate(row["tokens"] for row in rows)]
                block = self.read(position, position + ends[-1])
                position += ends[-1]
                for row, tokens in zip(rows, np.split(block, ends[:-1]), strict=True):
                    yield row | {"text": self.tokenizer.decode(tokens[opening:-1]), "tokens": tokens.tolist()}

    def documents_in(self, start: int, stop: int) -> Iterator[dict[str, Any]]:
        """The `id`, `source_id` and `source` of each document in a range, and its part's `start` and `stop`."""
        for shard in range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)):
            index, edges = _index(self._artifact.path / f"index/{self._parts[shard]}.parquet", self.digest)
            edges = edges + self._starts[shard]
            for row in range(max(0, bisect_right(edges, start) - 1), min(len(index), bisect_left(edges, stop))):
                part = {"start": max(start, int(edges[row])), "stop": min(stop, int(edges[row + 1]))}
                yield index.slice(row, 1).to_pylist()[0] | part

    def token_counts(self) -> np.ndarray:
        """[vocab_size] int64: how often each id occurs, BOS and EOS included."""
        return np.frombuffer((self._artifact.path / "counts.bin").read_bytes(), "<i8").copy()

    @cached_property
    def _shards(self) -> list[tuple[StorePath, str]]:
        """Each one's file and hash. Listing them takes time in their number, which no read may."""
        files, folder = self._artifact.files, self._artifact.path
        return [(folder / name, files[name].sha256) for name in (f"tokens/{part}.bin" for part in self._parts)]

    def _read_shard(self, shard: int, start: int, stop: int) -> np.ndarray:
        (path, sha256), width = self._shards[shard], self.dtype.itemsize
        raw: Any
        if path.is_local:
            raw = _mapped(path.url, sha256)[start * width : stop * width]
        else:
            raw = path.read_range(start * width, stop * width)
        if len(raw) != (stop - start) * width:
            raise UserError(f"{path.url} is shorter than its ledger says. Run `marin-dagster verify`, then rebuild it.")
        return np.frombuffer(raw, self.dtype)


def read_ranges(ranges: Sequence[tuple[TokenCache, int, int]]) -> list[np.ndarray]:
    """Reads many (cache, start, stop) ranges, side by side where each costs a request. Those that touch share one."""
    if all(cache.is_local for cache, _, _ in ranges):
        return [cache.read(start, stop) for cache, start, stop in ranges]
    spans: list[tuple[TokenCache, int, int]] = []
    span_of = {}
    for cache, start, stop in sorted(ranges, key=lambda one: (id(one[0]), one[1])):
        if spans and spans[-1][0] is cache and start <= spans[-1][2]:
            spans[-1] = cache, spans[-1][1], max(stop, spans[-1][2])
        else:
            spans.append((cache, start, stop))
        span_of[cache, start, stop] = len(spans) - 1
    read = list(_requests(os.getpid()).map(lambda span: span[0].read(span[1], span[2]), spans))
    places = ((span_of[cache, start, stop], start, stop) for cache, start, stop in ranges)
    return [read[span][start - spans[span][1] : stop - spans[span][1]] for span, start, stop in places]


@lru_cache(maxsize=1)
def _requests(pid: int) -> ThreadPoolExecutor:
    """One queue for all batches, so that the one needed first is served first."""
    return ThreadPoolExecutor(_REQUESTS_IN_FLIGHT, thread_name_prefix="ranges")


@lru_cache(maxsize=4)
def _index(path: StorePath, digest: str) -> tuple[Any, Any]:
    """A shard's documents, and where each starts. `digest` is as `sha256` below."""
    from marin_dagster.data.tables import open_parquet

    with open_parquet(path) as parquet:
        table = parquet.read(["id", "source_id", "source", "tokens"])
    return table.drop_columns("tokens"), np.concatenate([[0], np.cumsum(table["tokens"].to_numpy(), dtype=np.int64)])


# Each map holds a file descriptor, and a mixture can have more shards than a process may open.
@lru_cache(maxsize=128)
def _mapped(path: str, sha256: str) -> np.ndarray:
    """`sha256` only keeps a map from being reused for another file at the same path."""
    return np.asarray(np.memmap(path, np.uint8, mode="r"))
