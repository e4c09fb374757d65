"""datatrove's two Gopher filters (Rae et al. 2021), with its arguments and reasons, without its loops over words."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from datatrove.data import Document
from datatrove.pipeline.filters.gopher_quality_filter import GopherQualityFilter
from datatrove.pipeline.filters.gopher_repetition_filter import (
    GopherRepetitionFilter,
    find_all_duplicate,
    find_top_duplicate,
    get_n_grams,
)
from datatrove.utils.text import PUNCTUATION_SET

from marin_dagster.data.filters.words import QuickWords, words_of

Verdict = bool | tuple[bool, str]
MIXER = np.uint64(0x9E3779B97F4A7C15)


class QuickGopherQuality(GopherQualityFilter):
    """Looks at each distinct word once."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments, language=QuickWords())

    def filter(self, doc: Document) -> Verdict:
        reason = next(self._faults(doc.text), None)
        return True if reason is None else (False, f"gopher_{reason}")

    def _faults(self, text: str) -> Iterator[str]:
        counts, total = Counter(words_of(text)), len(words_of(text))
        proper, letterless, characters = total, 0, sum(map(len, words_of(text)))
        for word in (word for word in counts if not word.isalpha()):
            is_mark, has_letter = _kind(word)
            proper -= is_mark * counts[word]
            characters -= is_mark * counts[word] * len(word)
            letterless += (not has_letter) * counts[word]
        if not total or proper < (self.min_doc_words or 0):
            yield "short_doc"
        if _above(proper, self.max_doc_words):
            yield "long_doc"
        if proper and characters / proper < (self.min_avg_word_length or 0):
            yield "below_avg_threshold"
        if proper and _above(characters / proper, self.max_avg_word_length):
            yield "above_avg_threshold"
        if _above(text.count("#") / total, self.max_symbol_word_ratio):
            yield "too_many_hashes"
        if _above((text.count("...") + text.count("…")) / total, self.max_symbol_word_ratio):
            yield "too_many_ellipsis"
        lines = [line.strip() for line in text.splitlines()]
        if _above(sum(line.startswith(("•", "-")) for line in lines) / len(lines), self.max_bullet_lines_ratio):
            yield "too_many_bullets"
        if _above(sum(line.endswith(("...", "…")) for line in lines) / len(lines), self.max_ellipsis_lines_ratio):
            yield "too_many_end_ellipsis"
        # Despite its name, this is the least share of words that have a letter.
        if (total - letterless) / total < (self.max_non_alpha_words_ratio or 0):
            yield "below_alpha_threshold"
        if sum(word in counts for word in self.stop_words) < (self.min_stop_words or 0):
            yield "enough_stop_words"


class QuickGopherRepetition(GopherRepetitionFilter):
    """Bounds each share of n-grams from above with arrays, and runs datatrove's count only if that is too high."""

    top_n_grams: tuple[tuple[int, float], ...]
    dup_n_grams: tuple[tuple[int, float], ...]

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments, language=_NoWords())
        # The base class keeps the rules about lines and paragraphs.
        self._tops, self._repeats = self.top_n_grams, self.dup_n_grams
        self.top_n_grams, self.dup_n_grams = (), ()
        # The same patterns, in the form for which `re` skips ahead to a literal.
        self.paragraph_exp, self._line_splitter = re.compile("\n\n\n*"), re.compile("\n\n*")

    def filter(self, doc: Document) -> Verdict:
        if (verdict := super().filter(doc)) is not True or not (self._tops or self._repeats):
            return verdict
        words, size = words_of(doc.text), len(doc.text)
        grams = _Grams(words)
        for n, limit in self._tops:
            if grams.top_bound(n) / size > limit and find_top_duplicate(get_n_grams(words, n)) / size > limit:
                return False, f"top_{n}_gram"
        for n, limit in self._repeats:
            if grams.repeats_may_pass(n, limit * size) and find_all_duplicate(words, n) / size > limit:
                return False, f"duplicated_{n}_n_grams"
        return True


class _NoWords(QuickWords):
    def word_tokenize(self, text: str) -> list[str]:
        return []


class _Grams:
    """Python's hashes differ between processes. A collision only loosens a bound, so no verdict depends on them."""

    def __init__(self, words: Sequence[str]) -> None:
        self._lengths = np.fromiter(map(len, words), np.int64, len(words))
        self._ends = np.concatenate([[0], self._lengths.cumsum()])
        self._hashes = [np.fromiter(map(hash, words), np.int64, len(words)).view(np.uint64)]
        self._covered: dict[int, int] = {}

    def top_bound(self, n: int) -> int:
        """The count of the commonest n-gram, times the length of the longest."""
        hashes = np.sort(self._of(n))
        if not len(hashes):
            return 0
        starts = np.flatnonzero(np.concatenate([[True], hashes[1:] != hashes[:-1], [True]]))
        return int((starts[1:] - starts[:-1]).max() * ((self._ends[n:] - self._ends[:-n]).max() + n - 1))

    def repeats_may_pass(self, n: int, characters: float) -> bool:
        """Whether as many characters lie in n-grams that were seen before. Longer n-grams cover no more."""
        if any(shorter <= n and covered < characters for shorter, covered in self._covered.items()):
            return False
        hashes = self._of(n)
        if not len(hashes):
            return False
        is_repeat = np.ones(len(hashes))
        is_repeat[np.unique(hashes, return_index=True)[1]] = 0
        self._covered[n] = int(self._lengths[np.convolve(is_repeat, np.ones(n)) > 0].sum())
        return self._covered[n] >= characters

    def _of(self, n: int) -> np.ndarray:
        while (done := len(self._hashes)) < n:
            self._hashes.append(self._hashes[-1][:-1] * MIXER + self._hashes[0][done:])
        return self._hashes[n - 1]


def _above(value: float, limit: float | None) -> bool:
    return bool(limit and value > limit)


@functools.lru_cache(maxsize=1 << 16)
def _kind(word: str) -> tuple[bool, bool]:
    return PUNCTUATION_SET.issuperset(word), any(map(str.isalpha, word))
