"""Reads what a `Score` step wrote."""

import json
from typing import Any

from marin_dagster.core import Artifact, UserError

SCORES_FILE = "scores.jsonl"


def read_scores(artifact: Artifact) -> list[dict[str, Any]]:
    """For each record, in order: `nll` in nats, `bytes` (None if unknown) and `logprobs`, one per scored token."""
    if SCORES_FILE not in artifact.files:
        raise UserError(f"{artifact.name} holds no {SCORES_FILE}. Name a Score step.")
    return [json.loads(line) for line in (artifact.path / SCORES_FILE).read_bytes().splitlines()]
