"""The heuristics for each domain. A change here changes results, so it needs new versions of Filter and Transform."""

import difflib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from marin_dagster.core import UserError
from marin_dagster.data.filters.blocks import Block

BlockLike: TypeAlias = Block | str | Callable[..., Any]
Rules: TypeAlias = BlockLike | Sequence[BlockLike]


def _repeated_lines(share: float) -> Block:
    """Closing braces, underlines and formulas recur in good text, so lines count by their length."""
    off = {"dup_line_frac": None, "dup_para_frac": None, "top_n_grams": (), "dup_n_grams": ()}
    return Block("QuickGopherRepetition", off, dup_line_char_frac=share, dup_para_char_frac=share)


def _preset(name: str) -> list[Block]:
    words = Block("QuickWords")
    return {
        # FineWeb's recipe after its language filter (Penedo et al. 2024), with the cheaper Gopher filter first.
        "web": [
            Block("QuickGopherQuality"),
            Block("QuickGopherRepetition"),
            Block("C4QualityFilter", filter_no_terminal_punct=False, language=words),
            Block("FineWebQualityFilter", language=words),
        ],
        # Each quotation mark and comma counts as a word without letters, and dialogue is full of them.
        "prose": [
            Block("QuickGopherQuality", max_doc_words=None, max_non_alpha_words_ratio=0.6),
            Block("JunkFilter"),
            Block("QuickGopherRepetition"),
        ],
        "code": [Block("CodeFilter"), _repeated_lines(0.6), Block("JunkFilter", min_words=5, min_letter_share=0.25)],
        "math": [_repeated_lines(0.5), Block("JunkFilter", min_words=5, min_letter_share=0.15)],
        "multilingual": [_repeated_lines(0.3), Block("JunkFilter", min_letter_share=0.4, max_repeated_share=0.5)],
    }[name]


PRESETS = ("web", "prose", "code", "math", "multilingual")


def declared(rules: Any) -> tuple[Block | str, ...]:
    """Blocks and presets' names, from any way to give one or several."""
    return tuple(map(_declared, rules if isinstance(rules, list | tuple) else [rules]))


def expanded(rules: Rules) -> list[Block]:
    return [block for one in declared(rules) for block in (_preset(one) if isinstance(one, str) else [one])]


def _declared(one: Any) -> Block | str:
    if isinstance(one, Block) or (isinstance(one, str) and one in PRESETS):
        return one
    if isinstance(one, str) and "." not in one and (one.islower() or one.lower() in PRESETS):
        close = difflib.get_close_matches(one.lower(), PRESETS, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Use one of {', '.join(PRESETS)}, or Blocks."
        raise UserError(f"There is no preset called {one!r}. {hint}")
    return Block(one)
