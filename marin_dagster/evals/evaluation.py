"""Builds an `Evaluate` step."""

import math
from typing import Any

from marin_dagster.core import Context, Output
from marin_dagster.evals.loading import load_model
from marin_dagster.evals.perplexity import score_domains
from marin_dagster.evals.steps import Evaluate
from marin_dagster.evals.summary import Metric, Row, Summary, write_summary


def evaluate(step: Evaluate, ctx: Context) -> Output:
    model = load_model(step.model, ctx, step.batch_tokens)
    scorer, tokenizer = model.scorer, model.require_tokenizer(ctx.name)
    scorer.on_batch = lambda: ctx.progress(scorer.tokens, None, unit="tokens")
    metrics: dict[str, Metric] = {}
    counts: dict[str, dict[str, int]] = {}
    samples: dict[str, list[Row]] = {}
    provenance: dict[str, Any] = dict(model.provenance)

    def nll(texts: list[list[int]]) -> list[float]:
        return [math.fsum(-each.logprobs) for each in scorer.score([[tokenizer.context_id, *ids] for ids in texts])]

    # Tasks go first, since a mistake in one should not wait for the domains.
    if step.tasks:
        from marin_dagster.evals.harness import run_tasks

        metrics, counts, samples["tasks"], facts = run_tasks(step, ctx, model)
        provenance |= facts
    if step.domains:
        domains = {label: ctx.input(documents) for label, documents in step.domains.items()}
        domain_metrics, domain_counts, samples["domains"] = score_domains(domains, step.max_bytes, tokenizer, nll)
        metrics |= domain_metrics
        counts |= domain_counts
        provenance["domains"] = {label: artifact.digest for label, artifact in domains.items()}
        provenance["max_bytes"] = step.max_bytes and int(step.max_bytes)

    timings = {"tokens_scored": scorer.tokens, "scoring_seconds": scorer.seconds}
    return write_summary(ctx, Summary(metrics, counts, provenance), samples, timings)
