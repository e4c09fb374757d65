"""Texts as arrays of word hashes, whatever their case, punctuation, line breaks or script.

Each character is first folded to one byte, so that the rest is array arithmetic. A word is a run of letters and
digits. Chinese and Japanese characters are words by themselves. Any other run that is too long for a word (Thai,
or text whose spaces are gone) is cut at points that depend only on the three characters there.

All of this is defined here, on Unicode 3.2, so that no upgrade of Python or of a library changes a digest.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property

import numpy as np

SHINGLE_WORDS = 5
_SPACE, _SYMBOL, _ACCENT, _UNKNOWN, LETTER, SOLO = 0, 1, 2, 3, 4, 128
_SOLO_RANGES = re.compile("[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]")
_NEWER_SYMBOLS = re.compile("[\u2000-\u2bff\u2e00-\u2e7f\ufe00-\ufe1f\U0001f000-\U0001faff]")
# Accents and Hangul's vowels and finals, which NFC joins to what precedes them, and letters that stand for two.
_ACCENTS = re.compile("[\u0300-\u036f\u3099\u309a\u1161-\u1175\u11a8-\u11c2]")
_DOUBLES = re.compile("[ßẞ\ufb00-\ufb06]")
_LONGEST_WORD = 32
_SOLO_WORDS = 0.625  # A Chinese word has about 1.6 characters.
_LANES = 8
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_SCRAMBLE = np.uint64(0xD6E8FEB86659FD93)


def _code(character: str) -> int:
    if character.isspace():
        return _SPACE
    if _ACCENTS.match(character) or _DOUBLES.match(character):
        return _ACCENT
    if _SOLO_RANGES.match(character):
        return SOLO + ord(character) * 0x9E3779B1 % 2**32 // 2**25
    category = unicodedata.ucd_3_2_0.category(character)
    if category[0] in "PSZ" or category in ("Cc", "Cf") or _NEWER_SYMBOLS.match(character):
        return _SYMBOL
    if category != "Cn":
        character = unicodedata.ucd_3_2_0.normalize("NFKC", character).casefold()[0].replace("ı", "i")
    return LETTER + (ord(character) - LETTER) % (SOLO - LETTER)


_ASCII = bytes(_code(chr(point)) for point in range(128)).ljust(256)
_CODES = np.full(0x110000, _UNKNOWN, np.uint8)


def fold(text: str, composed: bool = False) -> bytes:
    """A byte for each character: from LETTER up for letters and digits, and from SOLO up where one is a word."""
    if text.isascii():
        return text.encode().translate(_ASCII)
    points = np.frombuffer(text.encode("utf-32-le"), "<u4")
    if _UNKNOWN in (codes := _CODES.take(points).tobytes()):
        for point in set(points[_CODES.take(points) == _UNKNOWN].tolist()):
            _CODES[point] = _code(chr(point))
        codes = _CODES.take(points).tobytes()
    if _ACCENT in codes and not composed:
        return fold(spelled_out(text), composed=True)
    return codes


def spelled_out(text: str) -> str:
    """The text to whose characters `fold`'s bytes belong."""
    return _DOUBLES.sub(lambda match: match[0].casefold(), unicodedata.normalize("NFC", text))


def mix(values: np.ndarray) -> np.ndarray:
    """Scrambles uint64 values in place, so that every bit counts in the high ones."""
    values ^= values >> np.uint64(32)
    values *= _SCRAMBLE
    return values


class Words:
    """The words of several texts, one after another."""

    def __init__(self, texts: Sequence[str]) -> None:
        folded = [fold(text) for text in texts]
        # Leaving out symbols would make strangers of this kind look alike.
        folded = [b"" if codes.count(_SYMBOL) > 0.8 * len(codes) else codes for codes in folded]
        self._codes = np.frombuffer(bytes(1).join([b"", *folded, bytes(8 * _LANES)]), np.uint8)
        self._starts, self._sizes, self._is_piece = _find_words(self._codes)
        self.offsets: np.ndarray = self._starts.searchsorted(np.cumsum([1, *(len(codes) + 1 for codes in folded)]))
        """[texts + 1]: where each text's words begin."""

    @cached_property
    def hashes(self) -> np.ndarray:
        """[words] uint64, from each word's first 64 characters, eight at a time."""
        eights = np.ndarray(len(self._codes) - 7, "<u8", self._codes, strides=(1,))
        hashes = mix((eights[self._starts] & _MASKS.take(self._sizes, mode="clip")) * _ODD)
        longer = np.flatnonzero(self._sizes > 8)
        for lane in range(8, 8 * _LANES, 8):
            if not len(longer):
                break
            rest = self._sizes[longer] - lane
            more = eights[self._starts[longer] + lane] & _MASKS.take(rest, mode="clip")
            hashes[longer] = mix((hashes[longer] + more) * _ODD)
            longer = longer[rest > 8]
        return hashes

    @cached_property
    def shingles(self) -> np.ndarray:
        """[words - 4] uint64: a hash of the five words from each one on. Some span two texts."""
        count = max(len(self.hashes) - SHINGLE_WORDS + 1, 0)
        shingles = self.hashes[:count].copy()
        for shift in range(1, SHINGLE_WORDS):
            shingles *= _ODD
            shingles += self.hashes[shift : shift + count]
        return mix(shingles)

    @cached_property
    def weights(self) -> np.ndarray:
        """[words]: how many words a person would count for each. A lone `=` is one, and a URL only a few."""
        follows_space = np.cumsum((self._codes[:-1] == _SPACE) & (self._codes[1:] != _SPACE), dtype=np.int32)
        spaced = np.minimum(np.diff(follows_space[self._starts - 1], prepend=0), 3)
        unspaced = np.where(self._is_piece, 1, np.maximum(self._sizes / 5, 0.5))
        return np.where(spaced > 0, spaced, np.where(self._codes[self._starts] >= SOLO, _SOLO_WORDS, unspaced))


def _find_words(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each word's start and size, and whether it was cut from a longer run. `codes` begins and ends with a space."""
    is_word = codes >= LETTER
    joined = is_word[:-1] & is_word[1:]
    if codes.max() >= SOLO:
        joined &= (codes[:-1] | codes[1:]) < SOLO

    def spans() -> tuple[np.ndarray, np.ndarray]:
        starts = np.flatnonzero(is_word[1:] > joined) + 1
        return starts, np.flatnonzero(is_word[:-1] > joined) + 1 - starts

    starts, sizes = spans()
    long = np.flatnonzero(sizes > _LONGEST_WORD)
    if not len(long):
        return starts, sizes, np.zeros(len(starts), bool)
    inner = sizes[long] - 2
    inside = np.repeat(starts[long] + 1 - (inner.cumsum() - inner), inner) + np.arange(inner.sum())
    around = codes[inside - 1].astype(np.uint32) << 16 | codes[inside].astype(np.uint32) << 8 | codes[inside + 1]
    cuts = inside[around * np.uint32(0x9E3779B1) < 2**30] + 1
    # The pieces go in among the words, which is far less work than finding all of them again.
    owner = starts.searchsorted(cuts)
    ends = np.insert(starts + sizes, owner - 1, cuts)
    is_piece = np.insert(sizes > _LONGEST_WORD, owner, True)
    starts = np.insert(starts, owner, cuts)
    return starts, ends - starts, is_piece
