"""Whether one text is a near copy of another, from the texts themselves.

Similarity alone cannot say. Behind a long template, records are as alike as copies are, but each has a passage of
its own, while a copy's changes are small and scattered. So the texts are aligned as `patience diff` does it, on the
shingles that each has once, and what lies between those is searched for a passage.
"""

from functools import cached_property

import numpy as np

from marin_dagster.data.dedup.words import SHINGLE_WORDS, Words

# A passage may share a phrase or two by chance. It is this share of `words`, all new, within a somewhat longer stretch.
_NEW_SHARE = 0.8
_STRETCH = 1.2


class Text:
    def __init__(self, text: str) -> None:
        self._words = Words([text])
        self.shingles = self._words.shingles
        self._distinct, self._first, self._counts = np.unique(self.shingles, return_index=True, return_counts=True)

    def similarity(self, other: "Text") -> float:
        """The Jaccard similarity of their sets of shingles."""
        shared = len(self._shared(other)[0])
        return shared / max(len(self._distinct) + len(other._distinct) - shared, 1)

    def own_passage(self, other: "Text", words: int) -> np.ndarray:
        """The shingles of this text's first passage of `words` words that the other lacks. Empty if there is none."""
        mine, theirs = self._shared(other)
        once = (self._counts[mine] == 1) & (other._counts[theirs] == 1)
        here, there = self._first[mine[once]], other._first[theirs[once]]
        order = here.argsort()
        here = np.concatenate([[-1], here[order], [len(self.shingles)]])
        there = np.concatenate([[-1], there[order], [len(other.shingles)]])

        is_shared = np.zeros(len(self._distinct), bool)
        is_shared[mine] = True
        found = is_shared[self._distinct.searchsorted(self.shingles)]
        # In a wide gap, a stock phrase from elsewhere in the template is no sign of copying.
        for gap in np.flatnonzero((np.diff(here) > words // 4) & (np.diff(there) > 0)):
            span = slice(here[gap] + 1, here[gap + 1])
            found[span] = np.isin(self.shingles[span], other.shingles[there[gap] + 1 : there[gap + 1]])

        is_new = np.convolve(found, np.ones(SHINGLE_WORDS, np.int8)) == 0
        new = np.concatenate([[0], np.cumsum(self._words.weights * is_new)])
        ends = self._counted.searchsorted(self._counted + _STRETCH * words, side="right") - 1
        starts = np.flatnonzero(new[ends] - new >= _NEW_SHARE * words)
        if not len(starts):
            return self.shingles[:0]
        breaks = np.flatnonzero(starts[1:] > ends[starts[:-1]])
        span = slice(starts[0], ends[starts[breaks[0] if len(breaks) else -1]])
        return self.shingles[span][~found[span]]

    @cached_property
    def _counted(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self._words.weights)])

    def _shared(self, other: "Text") -> tuple[np.ndarray, np.ndarray]:
        """The indices, among each one's distinct shingles, of those that both have."""
        places = other._distinct.searchsorted(self._distinct)
        mine = np.flatnonzero(places < len(other._distinct))
        mine = mine[other._distinct[places[mine]] == self._distinct[mine]]
        return mine, places[mine]
