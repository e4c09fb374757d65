"""Drops exact and near copies. A document goes only if it matches one that stays, so chains merge no strangers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from marin_dagster.core import Artifact, Output, StorePath
from marin_dagster.data.dedup.exact import find_repeats, without_copies
from marin_dagster.data.dedup.layout import Layout
from marin_dagster.data.dedup.search import Matches, find_matches
from marin_dagster.data.dedup.verification import MATCH, Rule
from marin_dagster.data.stages.parts import Part, split_into_parts
from marin_dagster.data.stages.shuffle import Mail, send
from marin_dagster.data.stages.sifting import sift
from marin_dagster.data.stages.workers import Workers


def drop_copies(workers: Workers, datasets: Sequence[Artifact], rule: Rule) -> Output:
    layout = Layout(split_into_parts(datasets))
    repeats = find_repeats(workers, layout)
    matches = find_matches(workers, layout, rule, repeats)
    removals = Mail.of(workers.map("settle", partial(_settle, layout, matches), ["all"]), "removals")
    output = sift(workers, layout.parts, partial(without_copies, layout, repeats, partial(_near, layout, removals)))
    return replace(output, metrics={**output.metrics, **matches.metrics()})


def _settle(layout: Layout, matches: Matches, task: str, folder: StorePath) -> None:
    """The one pass that is in order, since a document's fate depends on earlier ones'. It holds a bit for each."""
    gone = bytearray(layout.parts[-1].stop // 8 + 1)

    def removals() -> Iterator[tuple[int, bytes]]:
        for number in range(len(layout.parts)):
            found, chosen = matches.of_part(number), []
            for index, (later, earlier) in enumerate(found[["later", "earlier"]].tolist()):
                if not (gone[later >> 3] >> (later & 7) | gone[earlier >> 3] >> (earlier & 7)) & 1:
                    gone[later >> 3] |= 1 << (later & 7)
                    chosen.append(index)
            yield number, found[chosen].tobytes()

    send(folder / "removals", removals(), len(layout.parts))


def _near(layout: Layout, removals: Mail, part: Part) -> dict[int, tuple[str, float]]:
    found: np.ndarray = removals.records(layout.number(part), MATCH)
    return {later: (kept_id.decode(), similarity) for later, _, similarity, kept_id in found.tolist()}
