"""Between stored rows and datatrove's documents, whose `id` is a row's source_id and whose `metadata` is its extra."""

import json
from typing import Any

import xxhash
from datatrove.data import Document
from datatrove.pipeline.filters import C4BadWordsFilter, SamplerFilter
from datatrove.pipeline.formatters import PIIFormatter

from marin_dagster.core import UserError
from marin_dagster.core.canonical import as_json
from marin_dagster.data.filters.blocks import Block
from marin_dagster.data.rows import Removed, Row, new_row


def as_document(row: Row) -> Document:
    return Document(text=row.text, id=row.source_id, metadata=json.loads(row.extra))


def as_row(document: Document, origin: Row | None) -> Row | Removed:
    """What became of `origin`. A changed text has a new id, but a removal is listed under the old one."""
    if not isinstance(document.text, str) or not isinstance(document.metadata, dict):
        found = f"{type(document.text).__name__} and a {type(document.metadata).__name__}"
        raise UserError(f"A block left {document.id!r} with a {found} as text and metadata. Use a str and a dict.")
    try:
        extra = as_json(document.metadata, "metadata")
        row = new_row(document.text, str(document.id), {key: one for key, one in extra.items() if one is not None})
    except (UserError, UnicodeEncodeError) as error:
        problem = str(error).partition(". Use")[0]
        raise UserError(f"A block left {document.id!r} with what JSON cannot store: {problem}.") from None
    if origin is None:
        return row
    return Removed(origin, row.reason) if isinstance(row, Removed) else row._replace(source=row.source or origin.source)


def labels_of(blocks: list[Block]) -> list[str]:
    """A second block of one class is told from the first by a number."""
    names = [block.label for block in blocks]
    counts = [names[: index + 1].count(name) for index, name in enumerate(names)]
    return [name if count == 1 else f"{name}-{count}" for name, count in zip(names, counts, strict=True)]


def reason_of(label: str, verdict: Any) -> str | None:
    """None if a filter's verdict keeps the document."""
    keep, reason = verdict if isinstance(verdict, tuple) else (verdict, None)
    return None if keep else f"{label}: {reason}" if reason else label


def draw_by_document(block: Any, seed: str) -> None:
    """Three of datatrove's blocks carry state from one document to the next, so output would depend on the shards."""
    if isinstance(block, SamplerFilter | C4BadWordsFilter):
        _seed_each_verdict(block, seed)
    elif isinstance(block, PIIFormatter):
        _restart_each_rotation(block)


def _seed_each_verdict(block: Any, seed: str) -> None:
    judge = block.filter

    def judge_with_own_draw(document: Document) -> Any:
        block.uniform = lambda: xxhash.xxh3_64_intdigest(f"{seed}/{document.id}/{document.text}".encode()) / 2**64
        return judge(document)

    block.filter = judge_with_own_draw


def _restart_each_rotation(block: Any) -> None:
    """By the text alone, so that copies stay copies for a later dedup."""
    mask = block.format

    def mask_from_own_start(text: str) -> str:
        for replacer in (block.emails_replacer, block.ip_replacer):
            replacer._replace_i = xxhash.xxh3_64_intdigest(text.encode()) % (len(replacer.replacements) or 1)
        return mask(text)

    block.format = mask_from_own_start
