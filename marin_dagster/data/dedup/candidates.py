"""From keys to a few earlier documents to compare each one with. The work is linear, however crowded a key is."""

import numpy as np

from marin_dagster.core import StorePath
from marin_dagster.data.dedup.layout import Layout
from marin_dagster.data.stages.parts import Part
from marin_dagster.data.stages.shuffle import Mail

KEY = np.dtype([("key", "<u8"), ("position", "<i8")])
PAIR = np.dtype([("later", "<i8"), ("earlier", "<i8")])
_MEETING = np.dtype([*PAIR.descr, ("crowd", "<i8")])
# A document meets this many of the first holders of each key: the very first may itself turn out to be a copy.
_LEADERS = 2
# It is compared with this many of those that it met most often, and as many that it met in the smallest company.
_CHOSEN = 3


def key_records(keys: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`keys` is [positions, keys of each]."""
    records = np.empty(keys.shape, KEY)
    records["key"], records["position"] = keys, positions[:, None]
    return records.ravel()


def meet(layout: Layout, keys: Mail, originals: int, key_slice: tuple[int, int], folder: StorePath) -> None:
    """Only documents at positions below `originals` can be the earlier of a pair."""
    records = keys.records(key_slice[0], KEY)
    records = records[np.lexsort((records["position"], records["key"]))]
    _, starts, sizes = np.unique(records["key"], return_index=True, return_counts=True)
    start, crowd, positions = np.repeat(starts, sizes), np.repeat(sizes, sizes), records["position"]
    meetings = []
    for leader in range(_LEADERS):
        followers = np.flatnonzero(np.arange(len(records)) > start + leader)
        found = np.empty(len(followers), _MEETING)
        found["later"], found["earlier"] = positions[followers], positions[start[followers] + leader]
        found["crowd"] = crowd[followers]
        meetings.append(found[found["earlier"] < np.minimum(found["later"], originals)])
    layout.send_to_parts(folder / "meetings", np.concatenate(meetings), "later")


def choose(layout: Layout, meetings: Mail, part: Part, folder: StorePath) -> None:
    """Sends each chosen PAIR to the part that has its earlier document."""
    met = meetings.records(layout.number(part), _MEETING)
    if not len(met):
        return
    met = met[np.lexsort((met["earlier"], met["later"]))]
    starts = np.flatnonzero((np.diff(met["later"], prepend=-1) != 0) | (np.diff(met["earlier"], prepend=-1) != 0))
    pairs = np.empty(len(starts), PAIR)
    pairs["later"], pairs["earlier"] = met["later"][starts], met["earlier"][starts]
    times, rarity = np.diff(starts, append=len(met)), np.add.reduceat(2**32 // met["crowd"], starts)
    is_top = np.arange(len(pairs)) - pairs["later"].searchsorted(pairs["later"]) < _CHOSEN
    chosen = np.union1d(*(np.lexsort((-merit, pairs["later"]))[is_top] for merit in (times, rarity)))
    layout.send_to_parts(folder / "pairs", pairs[chosen], "earlier")
