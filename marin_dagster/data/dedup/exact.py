"""Finds documents whose text came earlier. Only ids are compared, so no text is read for it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from marin_dagster.core import Artifact, Output, StorePath
from marin_dagster.data.dedup.layout import Layout
from marin_dagster.data.rows import Removed, Row
from marin_dagster.data.stages.parts import Part, split_into_parts
from marin_dagster.data.stages.shuffle import Mail
from marin_dagster.data.stages.sifting import sift
from marin_dagster.data.stages.workers import Workers

_ID = np.dtype([("key", "<u8"), ("rest", "<u8"), ("position", "<i8")])
REPEAT = np.dtype([("position", "<i8"), ("first", "<i8")])


def drop_duplicates(workers: Workers, datasets: Sequence[Artifact]) -> Output:
    layout = Layout(split_into_parts(datasets))
    return sift(workers, layout.parts, partial(without_copies, layout, find_repeats(workers, layout), lambda part: {}))


def find_repeats(workers: Workers, layout: Layout) -> Mail:
    """REPEAT records, by part."""
    ids = Mail.of(workers.map("ids", partial(_send_ids, layout), layout.parts), "ids")
    return Mail.of(workers.map("repeats", partial(_send_repeats, layout, ids), layout.slices(1)), "repeats")


def repeats_in(layout: Layout, repeats: Mail, part: Part) -> np.ndarray:
    """[the part's rows] bool."""
    found = np.zeros(part.stop - part.start, bool)
    found[repeats.records(layout.number(part), REPEAT)["position"] - part.start] = True
    return found


def without_copies(
    layout: Layout, repeats: Mail, near: Callable[[Part], Mapping[int, tuple[str, float]]], part: Part
) -> Iterator[Row | Removed]:
    """`near` gives, for the position of each near copy, the kept document's id and their similarity."""
    is_repeat, matches = repeats_in(layout, repeats, part).tolist(), near(part)
    for position, row in enumerate((row for batch in part.batches() for row in batch.rows()), part.start):
        if is_repeat[position - part.start]:
            yield Removed(row, "duplicate", row.id, 1.0)
        else:
            yield Removed(row, "near_duplicate", *matches[position]) if position in matches else row


def _send_ids(layout: Layout, part: Part, folder: StorePath) -> None:
    ids = b"".join(bytes.fromhex("".join(batch.frame["id"])) for batch in part.batches(["id"]))
    records = np.empty(part.stop - part.start, _ID)
    records["key"], records["rest"] = np.frombuffer(ids, "<u8").reshape(-1, 2).T
    records["position"] = np.arange(part.start, part.stop)
    layout.send_to_slices(folder / "ids", records, 1)


def _send_repeats(layout: Layout, ids: Mail, key_slice: tuple[int, int], folder: StorePath) -> None:
    records = ids.records(key_slice[0], _ID)
    # The sort is stable, and the records came in order of position.
    records = records[np.lexsort((records["rest"], records["key"]))]
    is_first = np.ones(len(records), bool)
    is_first[1:] = (np.diff(records["key"]) != 0) | (np.diff(records["rest"]) != 0)
    found = np.empty(len(records), REPEAT)
    found["position"], found["first"] = records["position"], records["position"][is_first][is_first.cumsum() - 1]
    layout.send_to_parts(folder / "repeats", found[~is_first], "position")
