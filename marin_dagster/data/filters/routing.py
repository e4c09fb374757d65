"""Gives each document the filters of its domain."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from datatrove.data import Document
from datatrove.pipeline.filters.base_filter import BaseFilter
from datatrove.pipeline.formatters.base import BaseFormatter

from marin_dagster.core import Artifact, Output, StorePath, UserError
from marin_dagster.data.filters.blocks import Block
from marin_dagster.data.filters.documents import as_document, as_row, draw_by_document, labels_of, reason_of
from marin_dagster.data.filters.making import blamed, make
from marin_dagster.data.rows import Removed, Row
from marin_dagster.data.stages.fields import deciding_field
from marin_dagster.data.stages.parts import Part, split_into_parts
from marin_dagster.data.stages.sifting import sift
from marin_dagster.data.stages.workers import Workers

_MOST_NAMED = 10


@dataclass(frozen=True)
class Router:
    name: str
    by: str
    rules: Mapping[str, list[Block]]
    default: list[Block] | None

    def value(self, extra: Mapping[str, Any]) -> str | None:
        value = deciding_field(extra, self.by) if self.rules else None
        return value if value is None or isinstance(value, str) else json.dumps(value)

    def pattern(self, value: str | None) -> str | None:
        """The value itself, else the longest glob that matches it. A dict's order is not in a key, so cannot decide."""
        if value is None or value in self.rules:
            return value
        found = sorted((pattern for pattern in self.rules if fnmatchcase(value, pattern)), key=len, reverse=True)
        for rival in found[1:]:
            if len(rival) == len(found[0]) and self.rules[rival] != self.rules[found[0]]:
                raise UserError(
                    f"{self.name}: {value!r} matches {found[0]!r} and {rival!r}, which are as long as each other. "
                    "Give that value a rule of its own."
                )
        return found[0] if found else None

    def unmatched(self, part: Part, folder: StorePath) -> list[tuple[str | None, int]]:
        values = Counter(
            self.value(json.loads(one)) for batch in part.batches(["extra"]) for one in batch.frame["extra"]
        )
        return [(value, count) for value, count in values.most_common() if self.pattern(value) is None][:_MOST_NAMED]


def filter_documents(workers: Workers, documents: Artifact, router: Router) -> Output:
    parts = split_into_parts([documents])
    if router.rules:
        # Before any text is read, and with all the values that are missing.
        found = [pair for shard in workers.map("route", router.unmatched, parts) for pair in shard.result]
        if sum(count for value, count in found if value is None) == parts[-1].stop:
            raise UserError(f"{router.name}: no document of {documents.name} has the field {router.by!r}. Check by.")
        if router.default is None and (values := list(dict.fromkeys(value for value, _ in found))):
            named = ", ".join(f"no {router.by!r} at all" if one is None else repr(one) for one in values[:_MOST_NAMED])
            raise UserError(
                f"{router.name}: no rule is for the documents of {documents.name} whose {router.by!r} is: {named}. "
                "Add them to rules, or give a default, such as default='prose', or default=[] to keep them all."
            )
    return sift(workers, parts, _Sifter(router, documents.digest))


class _Link(NamedTuple):
    label: str
    block: BaseFilter | BaseFormatter


@dataclass(frozen=True)
class _Sifter:
    router: Router
    digest: str

    def __call__(self, part: Part) -> Iterator[Row | Removed]:
        chains: dict[str | None, list[_Link]] = {}
        for row in (row for batch in part.batches() for row in batch.rows()):
            document = as_document(row)
            pattern = self.router.pattern(self.router.value(document.metadata))
            if pattern not in chains:
                chains[pattern] = self._chain(self.router.default if pattern is None else self.router.rules[pattern])
            # One document meets all its filters in a row, so they share its words.
            reason = next(filter(None, (_judge(link, document) for link in chains[pattern])), None)
            yield Removed(row, reason) if reason else as_row(document, row)

    def _chain(self, blocks: list[Block] | None) -> list[_Link]:
        chain = []
        for label, block in zip(labels_of(blocks or []), blocks or [], strict=True):
            made = None if "exclusion_writer" in block.arguments else make(block)
            if not isinstance(made, BaseFilter | BaseFormatter):
                raise UserError(
                    f"{self.router.name}: rules take filters and formatters, without an exclusion_writer. "
                    f"Run {label} in a Transform, which takes any block."
                )
            draw_by_document(made, f"{self.digest}/{label}/{block.arguments.get('seed')}")
            chain.append(_Link(label, made))
        return chain


def _judge(link: _Link, document: Document) -> str | None:
    with blamed(lambda: f"The block {link.label} failed at the document {document.id!r}"):
        if isinstance(link.block, BaseFormatter):
            document.text = link.block.format(document.text)
            return None
        (verdict,) = link.block.filter_batch([document])
        return reason_of(link.label, verdict)
