"""A word tokenizer for datatrove's filters that needs no spaCy. On English it cuts nearly where spaCy does.

Rules run once for each distinct run of characters between spaces, and the filters of one document share its words.
"""

import functools
import re
from itertools import chain, pairwise

import regex
from datatrove.utils.word_tokenizers import WordTokenizer

_MOST_REMEMBERED = 200_000
_LONGEST_REMEMBERED = 64

# Without a dictionary, two Han characters, a run of kana or four letters of Thai and its kin stand for a word.
UNSPACED_SCRIPTS = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_UNSPACED = regex.compile(
    rf"(\p{{Han}}{{1,2}}|\p{{Hiragana}}{{1,4}}|[\p{{Katakana}}ー]{{1,10}}|[{UNSPACED_SCRIPTS}]{{1,4}})"
)
_EDGE = r"""[,:;!?¿¡()\[\]{}<>_#*&'"”“`‘´’‚„»«…—–§%=$£€¥。？！，、；：～·।،۔؛؟「」『』（）【】《》〈〉\p{So}]"""
_OPENING = regex.compile(rf"\.\.+|{_EDGE}|\+(?!\d)")
_CLOSING = regex.compile(
    rf"(?r)\.\.+|{_EDGE}|(?<=\p{{L}})(?:n['’]t|['’](?:[sSmd]|ll|re|ve))"
    r"|(?<!^(?:\p{Lu}|Mrs?|Ms|Dr|St|vs|(?:\p{L}\.){1,3}\p{L}))\."
)
_INSIDE = regex.compile(
    r"(\.\.+|[…\p{So}。？！，、；：「」（）]|(?<=\d)[-+*^](?=[\d-])|(?<=\p{Ll})\.(?=\p{Lu})|(?<=\p{L}),(?=\p{L})"
    r"|(?<=[\p{L}\d])(?:-{1,3}|[–—~:<>=/])(?=\p{L}))"
)
_ADDRESS = re.compile(r"\w{2,10}://|www\.")
_SENTENCE_END = re.compile(r"""[.!?।؟][.!?"'”’)\]]*\s+(?=\S)|[。！？]+(?=\S)""")


class QuickWords(WordTokenizer):
    """Any datatrove block that splits words takes it as `language`."""

    # datatrove keeps each distinct tokenizer for ever.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def word_tokenize(self, text: str) -> list[str]:
        return list(words_of(text))

    def sent_tokenize(self, text: str) -> list[str]:
        return [text[start:stop].strip() for start, stop in self.span_tokenize(text)]

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        ends = [match.end() for match in _SENTENCE_END.finditer(text)]
        return list(pairwise([0, *ends, len(text)])) if text.strip() else []


class _Chunks(dict[str, tuple[str, ...]]):
    def __missing__(self, chunk: str) -> tuple[str, ...]:
        words = _cut(chunk)
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        if len(chunk) <= _LONGEST_REMEMBERED:
            self[chunk] = words
        return words


_CHUNKS = _Chunks()


@functools.lru_cache(maxsize=1)
def words_of(text: str) -> tuple[str, ...]:
    """Marks of punctuation are words too, as datatrove's thresholds assume."""
    return tuple(chain.from_iterable(map(_CHUNKS.__getitem__, text.split())))


def _cut(chunk: str) -> tuple[str, ...]:
    if chunk.isascii() and chunk.isalnum():
        return (chunk,)
    pieces = [chunk] if chunk.isascii() else _UNSPACED.split(chunk)
    if len(pieces) == 1:
        return _cut_spaced(chunk)
    cuts = ((piece,) if index % 2 else _cut_spaced(piece) for index, piece in enumerate(pieces) if piece)
    return tuple(chain.from_iterable(cuts))


def _cut_spaced(chunk: str) -> tuple[str, ...]:
    opening, closing, start = [], [], 0
    while match := _OPENING.match(chunk, start):
        opening.append(match[0])
        start = match.end()
    rest = chunk[start:]
    stop = len(rest)
    while stop and (match := _CLOSING.match(rest, 0, stop)):
        closing.append(match[0])
        stop = match.start()
    core = rest[:stop]
    inside = [core] if core.isalnum() or _ADDRESS.match(core) else _INSIDE.split(core)
    return (*opening, *filter(None, inside), *reversed(closing))
