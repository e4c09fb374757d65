"""The canaries' input: generated text that is the same on every machine and in every release."""

import gzip
import hashlib
import json
from collections.abc import Iterator
from typing import ClassVar

from marin_dagster.core import Context, Files, Output, Step
from marin_dagster.data import Ingest

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeioué"]
_WORDS = 400
_SUCCESSORS = 6
_WORDS_PER_DOCUMENT = 120
_COPY_EVERY = 10


class CanaryText(Step):
    """Generated text, written as compressed JSON Lines and read back as `Ingest` would. Every tenth is a copy.

    Each word has a few possible successors, so a small model has something to learn within seconds.
    """

    kind: ClassVar[str] = "canary-text"
    version: ClassVar[int] = 1
    stage: ClassVar[str] = "data"
    deterministic: ClassVar[bool] = True
    produces: ClassVar[str] = "documents"

    documents: int = 1500

    def build(self, ctx: Context) -> Output:
        file = ctx.scratch / "text.jsonl.gz"
        with gzip.open(file, "wt", encoding="utf-8") as lines:
            for number in range(int(self.documents)):
                original = number - 1 if number % _COPY_EVERY == 1 else number
                lines.write(json.dumps({"id": number, "text": " ".join(_words(original))}) + "\n")
        return Ingest(self.name, source=Files(file).open()).build(ctx)


def _draw(*seed: object) -> bytes:
    """Hashing, since a library's random stream may change from one version to the next."""
    return hashlib.shake_128(repr(seed).encode()).digest(_WORDS_PER_DOCUMENT)


def _words(document: int) -> Iterator[str]:
    word = document % _WORDS
    for choice in _draw("document", document):
        word = int.from_bytes(_draw("next", word, choice % _SUCCESSORS)[:4]) % _WORDS
        yield "".join(_SYLLABLES[byte % len(_SYLLABLES)] for byte in _draw("word", word)[: 1 + word % 3])
