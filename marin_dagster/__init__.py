"""Build language models as content-hashed Dagster assets.

Importing this package imports neither Dagster nor JAX: the names that need Dagster are loaded on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from marin_dagster.core import (
    Artifact,
    Context,
    Files,
    HubFiles,
    Input,
    Output,
    Step,
    Store,
    Stored,
    UserError,
    placement,
    plan,
    step,
)
from marin_dagster.data import ExactDedup, Holdout, Ingest, Tokenize, Tokenizer
from marin_dagster.evals import Evaluate, HarnessTask, HeldOutTask, Score, Unigram
from marin_dagster.launch import Profile, build, run
from marin_dagster.models import GrugMoe
from marin_dagster.reports import Report
from marin_dagster.training import AdamH, MuonH, Train

if TYPE_CHECKING:
    from marin_dagster.orchestration import ComputeResource, StoreResource, build_definitions

__all__ = [
    "AdamH",
    "Artifact",
    "ComputeResource",
    "Context",
    "Evaluate",
    "ExactDedup",
    "Files",
    "GrugMoe",
    "HarnessTask",
    "HeldOutTask",
    "Holdout",
    "HubFiles",
    "Ingest",
    "Input",
    "MuonH",
    "Output",
    "Profile",
    "Report",
    "Score",
    "Step",
    "Store",
    "StoreResource",
    "Stored",
    "Tokenize",
    "Tokenizer",
    "Train",
    "Unigram",
    "UserError",
    "build",
    "build_definitions",
    "placement",
    "plan",
    "run",
    "step",
]


def __getattr__(name: str) -> Any:
    if name in ("ComputeResource", "StoreResource", "build_definitions"):
        return getattr(importlib.import_module("marin_dagster.orchestration"), name)
    raise AttributeError(f"module 'marin_dagster' has no attribute {name!r}")
