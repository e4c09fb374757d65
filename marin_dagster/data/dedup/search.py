"""Finds verified pairs of near copies, in phases whose shards each hold one part or one slice of the keys.

LSH puts all records of one template under the same keys, where two that are copies of each other may never meet. So
a document that had a passage of its own gets keys of that passage, and goes through another round with those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from marin_dagster.core import StorePath
from marin_dagster.data.dedup.candidates import KEY, choose, key_records, meet
from marin_dagster.data.dedup.exact import repeats_in
from marin_dagster.data.dedup.layout import Layout
from marin_dagster.data.dedup.minhash import BINS, band_keys, band_rows, signatures
from marin_dagster.data.dedup.verification import MATCH, PASSAGE_KEYS, Rule, fetch, verify
from marin_dagster.data.stages.parts import Part
from marin_dagster.data.stages.shuffle import Mail
from marin_dagster.data.stages.workers import Done, Workers

# Two more than the first, for a template within a template.
_ROUNDS = 3


@dataclass(frozen=True)
class Matches:
    rounds: Sequence[Sequence[Done]]

    def of_part(self, number: int) -> np.ndarray:
        """MATCH records by later document, the most similar first."""
        raw = b"".join((shards[number].folder / "matches").read_bytes() for shards in self.rounds)
        found = np.frombuffer(raw, MATCH)
        return found[np.lexsort((found["earlier"], -found["similarity"], found["later"]))]

    def metrics(self) -> dict[str, int]:
        return {
            "pairs_compared": sum(shard.result["compared"] for shards in self.rounds for shard in shards),
            "templated": sum(shard.result["templated"] for shards in self.rounds[:1] for shard in shards),
        }


def find_matches(workers: Workers, layout: Layout, rule: Rule, repeats: Mail) -> Matches:
    """Documents in `repeats` are passed over."""
    rows, parts = band_rows(rule.threshold), layout.parts
    originals = parts[-1].stop if rule.references is None else rule.references
    shards = workers.map("sign", partial(_sign, layout, repeats, rows), parts)
    rounds: list[list[Done]] = []
    while len(rounds) < _ROUNDS and (keys := Mail.of(shards, "keys")):
        slices = layout.slices(PASSAGE_KEYS if rounds else BINS // rows)
        meetings = Mail.of(workers.map("meet", partial(meet, layout, keys, originals), slices), "meetings")
        if not meetings:
            break
        pairs = Mail.of(workers.map("choose", partial(choose, layout, meetings), parts), "pairs")
        texts = Mail.of(workers.map("fetch", partial(fetch, layout, pairs), parts), "texts")
        rounds.append(shards := workers.map("verify", partial(verify, layout, rule, texts), parts))
    return Matches(rounds)


def _sign(layout: Layout, repeats: Mail, rows: int, part: Part, folder: StorePath) -> None:
    is_new, records = ~repeats_in(layout, repeats, part), [np.empty(0, KEY)]
    for batch in part.batches(["text"]):
        new = np.flatnonzero(is_new[batch.start - part.start : batch.stop - part.start])
        texts = batch.frame["text"].to_list()
        signed, table = signatures([texts[index] for index in new])
        records.append(key_records(band_keys(table, rows), new[signed] + batch.start))
    layout.send_to_slices(folder / "keys", np.concatenate(records), BINS // rows)
