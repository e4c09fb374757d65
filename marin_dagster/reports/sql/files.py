"""The read-only file system through which DuckDB reads artifacts."""

import threading
from datetime import UTC, datetime
from typing import Any

from fsspec import AbstractFileSystem

from marin_dagster.core import StorePath

PROTOCOL = "artifact"
READ_ONLY = "Queries only read."


class LentFiles(AbstractFileSystem):
    """Its names are numbers, so that nothing in a real path is taken for a pattern or a partition."""

    protocol = PROTOCOL
    cachable = False

    def __init__(self) -> None:
        super().__init__()
        self._files: dict[str, tuple[StorePath, int]] = {}

    def lend(self, path: StorePath, size: int) -> str:
        name = f"{len(self._files)}{'.gz' * path.name.endswith('.gz')}"
        self._files[name] = (path, size)
        return f"{PROTOCOL}://{name}"

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        if (name := self._strip_protocol(path)) not in self._files:
            raise FileNotFoundError(path)
        return {"name": name, "size": self._files[name][1], "type": "file"}

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(0, UTC)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> Any:
        if mode != "rb":
            raise PermissionError(READ_ONLY)
        file, size = self._files[self.info(path)["name"]]
        return _Ranges(file, size) if file.name.endswith(".parquet") else file.open()


class _Ranges:
    """A file with a position for each thread.

    DuckDB's threads share one handle of a Parquet file, and each seeks and then reads. Python lets another thread
    in between the two, so an ordinary file would now and then give the wrong bytes.
    """

    def __init__(self, path: StorePath, size: int) -> None:
        self._path, self._size = path, size
        self._positions: dict[int, int] = {}

    def seek(self, position: int) -> None:
        self._positions[threading.get_ident()] = position

    def tell(self) -> int:
        return self._positions.get(threading.get_ident(), 0)

    def read(self, count: int) -> bytes:
        start = self.tell()
        self.seek(stop := max(min(start + count, self._size), start))
        return self._path.read_range(start, stop) if stop > start else b""

    def close(self) -> None:
        pass
