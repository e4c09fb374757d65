"""The manifest: every file of an artifact with its size and hash, and the checks against it."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from marin_dagster.core.hashing import hash_file, hash_file_cached, hash_json
from marin_dagster.core.paths import FileInfo, StorePath

EXTRAS = "extras/"
"""Files under this folder (logs, timings, plots) are kept and verified, but are outside the digest."""


class FileEntry(NamedTuple):
    size: int
    sha256: str
    checksum: str | None = None
    """The object store's checksum at commit. While it is unchanged, the object need not be downloaded."""


Manifest = Mapping[str, FileEntry]


def seal_file(path: StorePath) -> str:
    """Forces a finished file to disk, since a commit never precedes its payload, and returns its hash."""
    path.sync()
    return hash_file(path)


def seal(
    folder: StorePath, only: list[str] | None = None, sealed: Mapping[str, str] | None = None
) -> dict[str, FileEntry]:
    """Seals the files of a folder, or `only` some, apart from those whose hashes are in `sealed`."""
    files = folder.files() if only is None else {name: (folder / name).info() for name in only}

    def entry(relative: str) -> FileEntry:
        sha256 = (sealed or {}).get(relative) or seal_file(folder / relative)
        return FileEntry(files[relative].size, sha256, files[relative].checksum)

    with ThreadPoolExecutor(8) as pool:
        manifest = dict(zip(files, pool.map(entry, files), strict=True))
    for parent in {(folder / relative).parent for relative in files} | {folder.parent} if only is None else ():
        parent.sync()
    return manifest


def file_content(manifest: Manifest) -> dict[str, str]:
    return {name: entry.sha256 for name, entry in manifest.items() if not name.startswith(EXTRAS)}


def digest_of(content: str | None, result: Mapping[str, Any], manifest: Manifest) -> str:
    return hash_json({"content": content or file_content(manifest), "result": result})


def find_damage(folder: StorePath, manifest: Manifest, *, thorough: bool) -> list[str]:
    """A line for each file that is missing or changed.

    `thorough` reads every byte. Otherwise a file's hash is trusted while its stamp or checksum is unchanged, and
    extras are passed over, since nothing is computed from them.
    """
    objects = {} if folder.is_local else folder.files()
    problems = []
    for name, entry in manifest.items():
        if (thorough or not name.startswith(EXTRAS)) and (
            problem := _problem(folder / name, entry, objects.get(name), thorough)
        ):
            problems.append(f"{name} {problem}")
    return problems


def _problem(path: StorePath, entry: FileEntry, info: FileInfo | None, thorough: bool) -> str | None:
    if path.is_local and path.local.is_file():
        info = FileInfo(path.local.stat().st_size)
    if info is None:
        return "is missing"
    if info.size != entry.size:
        return f"has {info.size} bytes instead of {entry.size}"
    if not thorough and entry.checksum and info.checksum == entry.checksum:
        return None
    found = hash_file(path) if thorough else hash_file_cached(path, info.checksum)
    return None if found == entry.sha256 else "has changed"
