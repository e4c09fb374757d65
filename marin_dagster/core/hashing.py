"""SHA-256 of JSON values and of files, with a cache that spares large files a second reading."""

import contextlib
import hashlib
import json
import os
import sqlite3
import time
from typing import Any

from marin_dagster.core.home import home
from marin_dagster.core.paths import StorePath

_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False, check_circular=False)
_CHUNK = 8 << 20
# Below this size, hashing is as quick as a look-up.
_SMALL = 256 << 10
# A file changed this recently could change again without its timestamps moving (they can be 2 s apart).
_SETTLED_NS = 2_500_000_000


def canonical_json(value: Any) -> str:
    return _ENCODER.encode(value)


def hash_json(value: Any) -> str:
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()


def hash_file(path: StorePath) -> str:
    """Reads every byte, whatever the cache knows."""
    digest = hashlib.sha256()
    with path.open() as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def hash_file_cached(path: StorePath, checksum: str | None = None) -> str:
    """The file's hash, remembered under an object's `checksum` or a local file's size, inode and times.

    The times include ctime, which no program can set back, so restoring mtime after an edit hides nothing.
    """
    if not path.is_local:
        stamp = checksum
    else:
        status = os.stat(path.path)  # noqa: PTH116
        settled = time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns) > _SETTLED_NS
        cacheable = settled and status.st_size >= _SMALL
        stamp = f"{status.st_size}:{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}" if cacheable else None
    if stamp is None:
        return hash_file(path)
    url = os.fsencode(path.url)
    if known := _query("SELECT sha256 FROM hashes WHERE url = ? AND stamp = ?", url, stamp):
        return known[0]
    # An edit during this read moves ctime, so a hash of mixed bytes is filed under a stamp that never recurs.
    digest = hash_file(path)
    _query("INSERT OR REPLACE INTO hashes VALUES (?, ?, ?)", url, stamp, digest)
    return digest


def _query(statement: str, *values: object) -> Any:
    """One row from the cache, or None. A cache that is locked, damaged or read-only only costs time."""
    try:
        home().mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(home() / "hashes.sqlite", timeout=2)) as cache, cache:
            cache.execute("CREATE TABLE IF NOT EXISTS hashes (url BLOB PRIMARY KEY, stamp TEXT, sha256 TEXT)")
            return cache.execute(statement, values).fetchone()
    except (sqlite3.Error, OSError):
        return None
