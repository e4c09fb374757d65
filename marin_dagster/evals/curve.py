"""Scores over the course of training, as one page."""

import html
from collections.abc import Sequence
from typing import Any, ClassVar

from marin_dagster.core import Context, Output, Step
from marin_dagster.evals.summary import display_order, markdown_text
from marin_dagster.reports.charts import line_chart, markdown_image

CURVE_FILE = "curve.html"
_MOST_CHARTS = 12


class ScoreCurve(Step):
    """The scores of a run's checkpoints, over training tokens."""

    kind: ClassVar[str] = "score-curve"
    version: ClassVar[int] = 1
    stage: ClassVar[str] = "reports"
    deterministic: ClassVar[bool] = True
    produces: ClassVar[str] = "report"

    points: Sequence[dict[str, Any]]
    """For each checkpoint: `checkpoint` (its digest), `eval` (its scores' digest), `step`, `tokens` and `scores`."""

    def build(self, ctx: Context) -> Output:
        axis = next((name for name in ("tokens", "step") if all(point[name] is not None for point in self.points)), "")
        places = [point[axis] if axis else number for number, point in enumerate(self.points, 1)]
        keys = display_order({key for point in self.points for key in point["scores"]})
        lines = {
            key: [
                (x, point["scores"][key])
                for x, point in zip(places, self.points, strict=True)
                if key in point["scores"]
            ]
            for key in keys
        }
        # Bits per byte share a scale. Every other score has a chart of its own.
        groups = {"Bits per byte": {key.removeprefix("bpb/"): lines[key] for key in keys if key.startswith("bpb/")}}
        groups |= {key: {key: lines[key]} for key in keys if not key.startswith("bpb/")}
        x_label = {"tokens": "Training tokens", "step": "Step", "": "Checkpoint"}[axis]
        charts = {title: line_chart(series, x_label, title) for title, series in groups.items() if series}
        body = "".join(f"<h2>{html.escape(title)}</h2>{chart}" for title, chart in charts.items())
        (ctx.out / CURVE_FILE).write_text(
            '<!doctype html><meta charset="utf-8"><title>Scores over training</title>'
            f'<body style="font-family: system-ui; max-width: 56rem; margin: auto">{body}</body>'
        )
        newest = self.points[-1]["scores"]
        table = [
            "| Score | Newest |",
            "|---|--:|",
            *(f"| {markdown_text(key)} | {newest[key]:.4f} |" for key in newest),
        ]
        images = [markdown_image("Scores over training", chart) for chart in list(charts.values())[:_MOST_CHARTS]]
        return Output(result={"points": list(self.points)}, preview="\n\n".join([*images, "\n".join(table)]))
