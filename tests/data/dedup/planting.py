"""Seeded texts, and the ways in which copies of a text differ from it."""

import random
import re
import textwrap

_LETTERS = random.Random(0)
WORDS = ["".join(_LETTERS.choices("etaoinshrdlucmfw", k=_LETTERS.randint(2, 8))) for _ in range(3000)]
# A word, or one character of a script without spaces.
_UNIT = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")


def prose(rng, words):
    return " ".join(word + "." * (rng.random() < 0.08) for word in rng.choices(WORDS, k=words))


def edited(rng, text, rate=0.02):
    """Replaces, drops, adds to or misspells this share of the words."""
    spans = [match.span() for match in _UNIT.finditer(text)]
    for start, stop in sorted(rng.sample(spans, max(1, round(rate * len(spans)))), reverse=True):
        word, other = text[start:stop], text[slice(*rng.choice(spans))]
        text = text[:start] + rng.choice([other, "", f"{word} {other}", word[::-1]]) + text[stop:]
    return text


def framed(rng, text):
    header = f"Posted by {rng.choice(WORDS)} on 2024-03-{rng.randint(10, 28)} | {prose(rng, 6)}"
    footer = f"Read more at https://{rng.choice(WORDS)}.example/{rng.randrange(10**6)}. All rights reserved."
    return rng.choice([f"{header}\n{text}", f"{text}\n{footer}", f"{header}\n{text}\n{footer}"])


def restyled(rng, text):
    return textwrap.fill(text.upper().replace(",", ";"), 60, break_long_words=False, break_on_hyphens=False)


WAYS = {
    "edited": edited,
    "framed": framed,
    "edited and framed": lambda rng, text: framed(rng, edited(rng, text, 0.01)),
    "restyled": restyled,
}
