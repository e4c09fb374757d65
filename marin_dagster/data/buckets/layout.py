"""Decides the buckets and their shards from token counts alone.

A cell is the documents of one domain at one level of quality. A bucket is one or more whole cells.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

Domain: TypeAlias = int | str | None
Cell: TypeAlias = tuple[Domain, int]

TAIL = "_tail"


def cell_order(cell: Cell) -> tuple[bool, bool, int | str, int]:
    domain, level = cell
    return domain is None, isinstance(domain, str), 0 if domain is None else domain, level


def merge_cells(
    tokens: Mapping[Cell, int], min_tokens: int, *, by_domain: bool, by_quality: bool
) -> dict[str, list[Cell]]:
    """Each bucket's cells, by label.

    Within a domain, the smallest bucket under `min_tokens` joins its smaller neighbour in quality, until none is left.
    Ties go to the lower quality. Domains that are too small as a whole make up one tail.
    """
    domains: dict[Domain, list[list[Cell]]] = {}
    for cell in sorted(tokens, key=cell_order):
        domains.setdefault(cell[0], []).append([cell])
    buckets, tail = {}, []
    for domain, groups in domains.items():
        while len(groups) > 1 and min(sizes := [sum(map(tokens.__getitem__, group)) for group in groups]) < min_tokens:
            smallest = sizes.index(min(sizes))
            neighbours = [index for index in (smallest - 1, smallest + 1) if 0 <= index < len(groups)]
            first = min(smallest, min(neighbours, key=sizes.__getitem__))
            groups[first : first + 2] = [groups[first] + groups[first + 1]]
        if by_domain and sum(map(tokens.__getitem__, groups[0])) < min_tokens:
            tail += groups[0]
            continue
        for group in groups:
            low, high = group[0][1], group[-1][1]
            quality = f"q{low}" if low == high else f"q{low}-{high}"
            buckets["-".join([_slug(domain)] * by_domain + [quality] * by_quality) or "all"] = group
    return buckets | ({TAIL: tail} if tail else {})


def shard_runs(sizes: Sequence[int], target: int) -> list[range]:
    """Groups neighbours so that every group reaches the target, unless there is only one."""
    starts, total, left = [0], 0, sum(sizes)
    for index, size in enumerate(sizes, 1):
        total, left = total + size, left - size
        if total >= target and left >= target:
            starts.append(index)
            total = 0
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(sizes)], strict=True)]


def _slug(domain: Domain) -> str:
    """Distinct for distinct domains, also on a disk that ignores case."""
    if domain is None:
        return "_none"
    if isinstance(domain, int):
        return str(domain).replace("-", "_minus")
    if re.fullmatch(r"[a-z][a-z0-9_-]{0,47}", domain):
        return domain
    words = "-".join(re.findall(r"[a-z0-9]+", domain.lower()))[:48]
    return f"{words or '_'}.{hashlib.sha256(domain.encode()).hexdigest()[:8]}"
