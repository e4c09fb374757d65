"""Makes a multiple-choice task from held-out text.

Passages are taken four at a time, and the four true continuations are the choices of all four items. Each choice
is right exactly once, so a rule that ignores the passage (length, position, common words) gets exactly 25%.
"""

import hashlib
import heapq
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import yaml

from marin_dagster.core import Context, Output, UserError
from marin_dagster.data.documents import read_documents
from marin_dagster.evals.steps import HeldOutTask
from marin_dagster.evals.summary import markdown_text

CHOICES = 4
PASSAGE = 160  # characters, the continuation included
SHORTEST_CONTEXT = 16
# A continuation is one whole word, run of punctuation, or line break with its indent. A longer one adds more noise
# (how likely its words are anywhere) than evidence. It starts where tokenizers split: inside a word, the true
# choice could merge into the context's last token and go partly unscored.
CONTINUATION = re.compile(r"(?<=\S)(?: \w{1,12}(?=\W)|\n[ \t]{0,16}(?=\S)|(?<=\w)[^\w\s]{1,4}(?=[\w\s]))")
UNSPACED_CONTINUATION = 2  # characters, in text that has no spaces
SPARE = 4  # passages drawn for each item wanted, since some repeat a continuation
ITEMS_FILE = "items.jsonl"


class Passage(NamedTuple):
    context: str
    continuation: str

    def rank(self, seed: int) -> bytes:
        return hashlib.sha256(json.dumps([seed, *self]).encode()).digest()


def write_task(step: HeldOutTask, ctx: Context) -> Output:
    wanted, seed = int(step.items), int(step.seed)
    by_domain = []
    for label, documents in sorted(step.domains.items()):
        texts = (document["text"] for document in read_documents(ctx.input(documents)))
        found = sorted(groups(draw(texts, wanted * SPARE, seed)), key=lambda group: group[0].rank(seed + 1))
        by_domain.append([(label, group) for group in found])
    # Domains take turns, so that any `limit` sees all of them.
    turns = (turn for row in itertools.zip_longest(*by_domain) for turn in row if turn)
    items: list[dict[str, Any]] = [
        {"domain": label, "context": passage.context, "choices": [p.continuation for p in group], "gold": gold}
        for label, group in itertools.islice(turns, wanted // CHOICES)
        for gold, passage in enumerate(group)
    ]
    if not items:
        raise UserError(
            f"{ctx.name} needs a domain with {CHOICES} passages of more than {SHORTEST_CONTEXT} characters that go on "
            "in different ways, and there is none. Hold out more text."
        )
    (ctx.out / ITEMS_FILE).write_text("".join(json.dumps(item) + "\n" for item in items))
    (ctx.out / "task.yaml").write_text(yaml.safe_dump(_definition(step.task)))
    return Output(result={"task": step.task, "items": len(items)}, preview=_preview(items))


def draw(texts: Iterable[str], count: int, seed: int) -> list[Passage]:
    """The `count` passages with the lowest seeded hashes: an even sample, whatever order the texts come in."""
    return heapq.nsmallest(count, (passage for text in texts for passage in passages(text)), key=lambda p: p.rank(seed))


def passages(text: str) -> Iterator[Passage]:
    for start in range(0, len(text), PASSAGE):
        piece = text[start : start + PASSAGE]
        matches = list(CONTINUATION.finditer(piece, SHORTEST_CONTEXT)) if " " in piece else []
        cut, end = matches[-1].span() if matches else (len(piece) - UNSPACED_CONTINUATION, len(piece))
        if cut >= SHORTEST_CONTEXT and piece[:cut].strip():
            yield Passage(piece[:cut], piece[cut:end])


def groups(drawn: Iterable[Passage]) -> Iterator[list[Passage]]:
    """Sets of four passages whose continuations differ but are of like length. No context is used twice."""
    seen: set[str] = set()
    waiting: list[list[Passage]] = []
    for passage in sorted(drawn, key=lambda passage: len(passage.continuation)):
        if passage.context in seen:
            continue
        seen.add(passage.context)
        group = next((g for g in waiting if all(p.continuation != passage.continuation for p in g)), None)
        if group is None:
            waiting.append(group := [])
        group.append(passage)
        if len(group) == CHOICES:
            waiting.remove(group)
            yield group


def _definition(task: str) -> dict[str, Any]:
    return {
        "task": task,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": ITEMS_FILE}},
        "test_split": "test",
        "output_type": "multiple_choice",
        # Bare field names, which lm-eval reads as they are. A template would pass the text through Jinja.
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        "metadata": {"version": HeldOutTask.version},
    }


def _preview(items: list[dict[str, Any]]) -> str:
    lines = [f"{len(items):,} items; chance is 25%.", "", "| Domain | Passage ends | Choices |", "|---|---|---|"]
    for item in items[::CHOICES][:5]:
        choices = [markdown_text(json.dumps(choice, ensure_ascii=False)) for choice in item["choices"]]
        choices[item["gold"]] = f"✓ {choices[item['gold']]}"
        cells = markdown_text(item["domain"]), markdown_text(item["context"][-60:]), " · ".join(choices)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
