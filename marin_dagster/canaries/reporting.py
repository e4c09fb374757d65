"""A canary's verdict for people: as text, as Markdown with its history, and as a message in Slack's format."""

import json
import os
import urllib.request
from collections.abc import Sequence
from datetime import datetime

from marin_dagster.canaries.history import Result
from marin_dagster.evals.summary import markdown_text
from marin_dagster.reports.charts import line_chart, markdown_image

_PLOTTED_RUNS = 90
_LISTED_RUNS = 10
_WEBHOOK_SECONDS = 10


def summary(result: Result) -> str:
    lines = [f"Canary {result.canary}: {result.verdict}" + (f" on {result.device}" if result.device else "")]
    lines += [f"- {reason}" for reason in result.reasons]
    if result.verdict != "pass" and result.changes:
        lines.append(f"Changed since the last green run: {'; '.join(result.changes)}")
    return "\n".join(lines)


def history_charts(results: Sequence[Result]) -> dict[str, str]:
    """An SVG chart for each numeric figure, with a line for each kind of device."""
    first = max(0, len(results) - _PLOTTED_RUNS)
    series: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for number, result in enumerate(results[first:], first + 1):
        for name, value in result.figures.items():
            if type(value) in (int, float):
                series.setdefault(name, {}).setdefault(result.device or "", []).append((number, value))
    return {name: line_chart(lines, "Run", name) for name, lines in series.items()}


def history_markdown(results: Sequence[Result]) -> str:
    rows = ["| Run | Time (UTC) | Verdict | Why |", "|--:|---|---|---|"]
    for number, result in reversed(list(enumerate(results, 1))[-_LISTED_RUNS:]):
        why = markdown_text("; ".join(result.reasons)[:300])
        rows.append(f"| {number} | {datetime.fromisoformat(result.time):%Y-%m-%d %H:%M} | {result.verdict} | {why} |")
    charts = [markdown_image("History", chart) for chart in history_charts(results).values()]
    return "\n\n".join(["\n".join(rows), *charts])


def post_webhook(variable: str, result: Result) -> str | None:
    """Returns what went wrong, if anything, without the secret URL. A webhook never changes a verdict."""
    url = os.environ.get(variable, "")
    if not url.startswith(("https://", "http://")):
        return f"The webhook was not called: ${variable} holds no URL."
    # These three characters are Slack's markup for mentions and links.
    text = summary(result)[:3000].replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    body = json.dumps({"text": text, "mrkdwn": False}).encode()
    try:
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        urllib.request.urlopen(request, timeout=_WEBHOOK_SECONDS).close()
    except Exception as error:
        return f"The webhook in ${variable} failed: {type(error).__name__} {getattr(error, 'code', '')}".strip()
    return None
