"""Brings the two texts of each candidate pair together, and compares them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import orjson
import polars as pl
import zstandard

from marin_dagster.core import StorePath
from marin_dagster.data.dedup.candidates import PAIR, key_records
from marin_dagster.data.dedup.compare import Text
from marin_dagster.data.dedup.layout import Layout
from marin_dagster.data.dedup.minhash import numbered_hashes
from marin_dagster.data.dedup.words import mix
from marin_dagster.data.stages.parts import Part
from marin_dagster.data.stages.shuffle import Mail, send

MATCH = np.dtype([*PAIR.descr, ("similarity", "<f8"), ("id", "S32")])
"""`id` is the earlier document's."""
PASSAGE_KEYS = 6
_SALTS = numbered_hashes(PASSAGE_KEYS)[:, None]


@dataclass(frozen=True)
class Rule:
    threshold: float
    passage_words: int | None
    references: int | None = None
    """If set, the documents at positions below this are to be kept out of the rest, which are not deduplicated."""


def fetch(layout: Layout, pairs: Mail, part: Part, folder: StorePath) -> None:
    """Sends each earlier document of this part, once, to each part that compares with it."""
    wanted = np.sort(pairs.records(layout.number(part), PAIR))
    if not len(wanted):
        return
    documents = _documents(part)
    receivers, starts = np.unique(layout.part_of(wanted["later"]), return_index=True)

    def messages() -> Iterator[tuple[int, bytes]]:
        for receiver, own in zip(receivers.tolist(), np.split(wanted, starts[1:]), strict=False):
            laters: dict[int, list[int]] = {}
            for later, earlier in own.tolist():
                laters.setdefault(earlier, []).append(later)
            lines = [
                orjson.dumps([earlier, *documents.row(earlier - part.start), laters[earlier]]) for earlier in laters
            ]
            yield receiver, zstandard.compress(b"\n".join(lines), 1)

    send(folder / "texts", messages(), len(layout.parts))


def verify(layout: Layout, rule: Rule, texts: Mail, part: Part, folder: StorePath) -> dict[str, int]:
    """Writes MATCH records, and sends keys of the passages that told alike documents apart."""
    own = cache(lambda: _documents(part)["text"])
    matches, passages, compared = [], dict[int, np.ndarray](), 0
    prepared = lru_cache(maxsize=8)(lambda position: Text(own()[position - part.start]))
    for message in texts.messages(layout.number(part)):
        for earlier, earlier_id, text, laters in map(orjson.loads, zstandard.decompress(message).split(b"\n")):
            original = Text(text)
            for later in laters:
                compared += 1
                copy = prepared(later)
                if (similarity := copy.similarity(original)) < rule.threshold:
                    continue
                passage = copy.own_passage(original, rule.passage_words) if rule.passage_words else np.empty(0)
                if len(passage) and later not in passages:
                    passages[later] = mix(mix(passage ^ _SALTS)).min(axis=1)
                if rule.references is not None and rule.passage_words:
                    # What matters here is whether the reference is given away, not what else the document holds.
                    passage = original.own_passage(copy, rule.passage_words)
                if not len(passage):
                    matches.append((later, earlier, similarity, earlier_id))
    (folder / "matches").write_bytes(np.array(matches, MATCH).tobytes())
    if passages:
        keys = np.stack([*passages.values()])
        layout.send_to_slices(folder / "keys", key_records(keys, np.array([*passages])), PASSAGE_KEYS)
    return {"compared": compared, "templated": len(passages)}


def _documents(part: Part) -> pl.DataFrame:
    return pl.concat([batch.frame for batch in part.batches(["id", "text"])], rechunk=False)
