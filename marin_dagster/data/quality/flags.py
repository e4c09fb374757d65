"""Says when scores tell little beyond a document's source. Cutting by such scores drops whole sources."""

from collections.abc import Mapping
from typing import Any

from marin_dagster.data.accounts import code_block
from marin_dagster.data.quality.spread import Spread

_LEAST_JUDGED = 10
_LEAST_STD = 0.02  # A tenth of a bucket.
_MOST_SOURCE_SHARE = 0.8
_USEFUL_AUC, _CHANCE_AUC = 0.7, 0.6
_MOST_NAMED = 10


def assess(spread: Spread, agreement: Mapping[str, Any] | None) -> dict[str, Any]:
    """A step's metrics: the figures, the flags, and a truth for each of its two gates."""
    metrics = {**spread.overall(), "sources": spread.by_source(), "source_share": spread.source_share()}
    metrics |= agreement or {}
    constant, by_source = _near_constant(metrics), _predicts_source(metrics)
    verdicts = {"varies_within_sources": not constant, "goes_beyond_source": not by_source}
    return {**metrics, **verdicts, "flags": constant + by_source}


def _near_constant(metrics: Mapping[str, Any]) -> list[str]:
    flat = [
        f"{source!r} ({figures['mean']:.2f} ± {figures['std']:.3f})"
        for source, figures in _largest_first(metrics["sources"], "count")
        if figures["count"] >= _LEAST_JUDGED and figures["std"] < _LEAST_STD
    ]
    if not flat and metrics["count"] >= _LEAST_JUDGED and metrics["std"] < _LEAST_STD:
        flat = [f"the whole dataset ({metrics['mean']:.2f} ± {metrics['std']:.3f})"]
    names = ", ".join(flat[:_MOST_NAMED]) + f" and {len(flat) - _MOST_NAMED} more" * (len(flat) > _MOST_NAMED)
    return [f"Scores are near-constant within {names}, so they cannot rank the documents there."] if flat else []


def _predicts_source(metrics: Mapping[str, Any]) -> list[str]:
    flags = []
    if metrics["count"] >= _LEAST_JUDGED and metrics["source_share"] > _MOST_SOURCE_SHARE:
        flags.append(
            f"Scores mostly predict the source, which explains {metrics['source_share']:.0%} of their variance."
        )
    auc, baseline, within = (metrics.get(name) or 0 for name in ("auc", "source_only_auc", "within_source_auc"))
    if min(auc, baseline) >= _USEFUL_AUC and within < _CHANCE_AUC and metrics["labelled"] >= _LEAST_JUDGED:
        inside = f"within sources it is {within:.2f}"
        if metrics["within_source_auc"] is None:
            inside = "no source has both good and bad labels"
        flags.append(
            f"The AUC of {auc:.2f} comes from telling sources apart: the source alone gives {baseline:.2f}, "
            f"and {inside}."
        )
    return flags


def preview(lead: str, metrics: Mapping[str, Any]) -> str:
    """Markdown. The names of sources appear only inside code blocks."""
    blocks = [f"{lead} Source explains {metrics['source_share']:.0%} of the variance of the scores."]
    if metrics["flags"]:
        blocks += ["**Flags**", code_block("\n".join(metrics["flags"]))]
    rows = _largest_first(metrics["sources"], "count")[:20]
    lines = (
        f"{name}: {row['count']:,} at {row['mean']:.2f} ± {row['std']:.2f}; {row['buckets']}" for name, row in rows
    )
    blocks += ["By source: documents, mean ± standard deviation, and the five buckets.", code_block("\n".join(lines))]
    if "auc" in metrics:
        rows = _largest_first(metrics["labelled_sources"], "labelled")[:20]
        blocks += [
            f"Against {_agreement(metrics)}. The AUC is {_shown(metrics['within_source_auc'])} within sources, "
            f"and {_shown(metrics['source_only_auc'])} from the source alone.",
            code_block("\n".join(f"{name}: {_agreement(row)}" for name, row in rows)),
        ]
    return "\n\n".join(blocks)


def _agreement(figures: Mapping[str, Any]) -> str:
    return f"{figures['labelled']:,} labels, AUC {_shown(figures['auc'])}, Spearman {_shown(figures['spearman'])}"


def _shown(figure: float | None) -> str:
    return "undefined" if figure is None else f"{figure:.3f}"


def _largest_first(sources: Mapping[str, Any], size: str) -> list[tuple[str, Any]]:
    return sorted(sources.items(), key=lambda item: -item[1][size])
