"""Applies a scorer to documents, and to labelled texts if there are any."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import polars as pl

from marin_dagster.core import Artifact, Output, StorePath, UserError
from marin_dagster.data.accounts import excerpt
from marin_dagster.data.quality.agreement import agreement
from marin_dagster.data.quality.classifier import load_classifier, load_seen
from marin_dagster.data.quality.flags import assess, preview
from marin_dagster.data.quality.labels import Labels, chosen_rows
from marin_dagster.data.quality.spread import Spread
from marin_dagster.data.stages.attributes import annotate
from marin_dagster.data.stages.parts import Batch, Part, split_into_parts
from marin_dagster.data.stages.workers import Workers


class _Scorer(Protocol):
    def __call__(self, source_ids: Sequence[str], texts: Sequence[str]) -> np.ndarray: ...


def score_documents(
    workers: Workers, documents: Artifact, scorer: Artifact | Callable[[str], float], labels: Labels | None
) -> Output:
    score = _Classifier(scorer.path) if isinstance(scorer, Artifact) else _Function(workers.ctx.name, scorer)
    measured = None
    if labels is not None:
        seen = load_seen(scorer.path) if isinstance(scorer, Artifact) else np.zeros(0, np.uint64)
        measured = _measure(workers, score, labels, ~np.isin(labels.texts, seen))

    output, attributes = annotate(workers, documents, partial(_column, score))
    spread = Spread()
    for frame in attributes.frames(["source", "quality"]):
        spread.add(frame["source"], frame["quality"].to_numpy())
    # Agreement with labels stays out of the result, so that other labels rebuild nothing below this step.
    metrics = assess(spread, measured)
    lead = f"Scored {output.result['documents']:,} documents."
    return replace(output, metrics={**output.metrics, **metrics}, preview=preview(lead, metrics))


def _column(score: _Scorer, batch: Batch) -> pl.DataFrame:
    scores = score(batch.frame["source_id"].to_list(), batch.frame["text"].to_list())
    return pl.DataFrame({"quality": scores})


def _measure(workers: Workers, score: _Scorer, labels: Labels, unseen: np.ndarray) -> dict[str, Any]:
    if not unseen.any():
        raise UserError(
            f"{workers.ctx.name}: the classifier was trained on every text of {labels.dataset.name}, so they cannot "
            "measure it. Pass other labels, or none."
        )
    shards = workers.map("labels", partial(_score_chosen, score, unseen), split_into_parts([labels.dataset]))
    scores = np.concatenate([shard.result for shard in shards])
    return agreement(scores, labels.values[unseen], labels.sources[unseen]) | {"seen_in_training": int((~unseen).sum())}


def _score_chosen(score: _Scorer, chosen: np.ndarray, part: Part, folder: StorePath) -> list[float]:
    return [value for rows in chosen_rows(part, chosen) for value in score(*rows).tolist()]


@dataclass
class _Classifier:
    folder: StorePath

    def __call__(self, source_ids: Sequence[str], texts: Sequence[str]) -> np.ndarray:
        return self._model(texts).astype(np.float32)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Classifier, (self.folder,)  # Each worker loads the model for itself.

    @cached_property
    def _model(self) -> Callable[[Sequence[str]], np.ndarray]:
        return load_classifier(self.folder)


@dataclass(frozen=True)
class _Function:
    name: str
    function: Callable[[str], Any]

    def __call__(self, source_ids: Sequence[str], texts: Sequence[str]) -> np.ndarray:
        return np.array([*map(self._score, source_ids, texts)], np.float32)

    def _score(self, source_id: str, text: str) -> float:
        try:
            value = self.function(text)
        except Exception as error:
            error.add_note(f"The scorer of {self.name} was given the document {excerpt(source_id)!r}.")
            raise
        is_number = hasattr(value, "__float__") and not isinstance(value, str) and np.ndim(value) == 0
        if not (is_number and 0 <= float(value) <= 1):
            raise UserError(
                f"{self.name}: the scorer gave {excerpt(repr(value))} for the document {excerpt(source_id)!r}. "
                "Make it return one number from 0 to 1."
            )
        return float(value)
