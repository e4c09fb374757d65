"""Finds the documents that are copies of others which must stay out of them, such as validation documents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from marin_dagster.core import Artifact
from marin_dagster.data.dedup.exact import REPEAT, find_repeats
from marin_dagster.data.dedup.layout import Layout
from marin_dagster.data.dedup.search import Matches, find_matches
from marin_dagster.data.dedup.verification import Rule
from marin_dagster.data.stages.parts import Part, split_into_parts
from marin_dagster.data.stages.shuffle import Mail
from marin_dagster.data.stages.workers import Workers


class Match(NamedTuple):
    id: str
    """The reference's."""
    similarity: float


def near_copies(
    workers: Workers, parts: Sequence[Part], references: Sequence[Artifact], *, threshold: float = 0.7
) -> Callable[[Part], dict[int, Match]]:
    """Gives a function from one of `parts` to its copies of a reference, by position. It can be sent to workers."""
    first = split_into_parts(references)
    shift = first[-1].stop
    layout = Layout([*first, *(replace(part, start=part.start + shift, stop=part.stop + shift) for part in parts)])
    matches = find_matches(workers, layout, Rule(threshold, 50, references=shift), Mail(()))
    return _Copies(layout, shift, find_repeats(workers, layout), matches)


@dataclass(frozen=True)
class _Copies:
    layout: Layout
    shift: int
    repeats: Mail
    matches: Matches

    def __call__(self, part: Part) -> dict[int, Match]:
        number = int(self.layout.part_of(part.start + self.shift))
        found = {
            later - self.shift: Match(reference.decode(), similarity)
            for later, _, similarity, reference in self.matches.of_part(number)[::-1].tolist()
        }
        # A text of a few words has no shingle, so only its id finds it.
        repeats = self.repeats.records(number, REPEAT)
        if exact := (repeats["position"][repeats["first"] < self.shift] - self.shift).tolist():
            ids = [document_id for batch in part.batches(["id"]) for document_id in batch.frame["id"]]
            found |= {position: Match(ids[position - part.start], 1.0) for position in exact}
        return found
