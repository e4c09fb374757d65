"""Where two nearly equal texts differ, as short passages to show side by side."""

import difflib
import re
from typing import NamedTuple

# A word with the space after it. Scripts without spaces go a character at a time.
_TOKEN = re.compile(r"[^\W\u0e00-\u0eff\u2e80-\u9fff]{1,40} ?|\s+|.", re.DOTALL)
# difflib takes quadratic time on unlucky text.
_MOST_TOKENS = 4000
_CONTEXT = 8
_MOST_PASSAGES = 4
_SPAN_CHARACTERS = 300
_MOST_SPANS = 25


class Span(NamedTuple):
    text: str
    differs: bool


class Comparison(NamedTuple):
    passages: list[tuple[list[Span], list[Span]]]
    has_more: bool


def compare(left: str, right: str) -> Comparison:
    """Equal texts give no passages."""
    a, b = _TOKEN.findall(left), _TOKEN.findall(right)
    start = max(_common(a, b) - _CONTEXT, 0)
    end = max(_common(a[start:][::-1], b[start:][::-1]) - _CONTEXT, 0)
    a, b = a[start : len(a) - end], b[start : len(b) - end]
    is_cut = max(len(a), len(b)) > _MOST_TOKENS
    a, b = a[:_MOST_TOKENS], b[:_MOST_TOKENS]
    groups = list(difflib.SequenceMatcher(None, a, b).get_grouped_opcodes(_CONTEXT))
    if is_cut and len(groups) > 1 and groups[-1][-1][0] != "equal":
        groups.pop()  # The cut itself made that difference.
    passages = [
        (
            [_span(a[i:j], tag) for tag, i, j, _, _ in group[:_MOST_SPANS] if i < j],
            [_span(b[i:j], tag) for tag, _, _, i, j in group[:_MOST_SPANS] if i < j],
        )
        for group in groups[:_MOST_PASSAGES]
    ]
    return Comparison(passages, is_cut or len(groups) > _MOST_PASSAGES or any(len(g) > _MOST_SPANS for g in groups))


def _common(a: list[str], b: list[str]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _span(tokens: list[str], tag: str) -> Span:
    text = "".join(tokens)
    if len(text) > _SPAN_CHARACTERS:
        text = f"{text[: _SPAN_CHARACTERS // 2]} […] {text[-_SPAN_CHARACTERS // 2 :]}"
    return Span(text, tag != "equal")
