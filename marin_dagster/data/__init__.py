"""From files to training batches: documents, the stages that clean and sort them, token caches and the loader."""

import importlib
from typing import TYPE_CHECKING, Any

from marin_dagster.data.buckets.references import Bucket
from marin_dagster.data.buckets.steps import Buckets
from marin_dagster.data.decontamination.steps import Decontaminate
from marin_dagster.data.dedup.steps import Dedup, ExactDedup
from marin_dagster.data.domains.steps import DomainModel, Domains, StaticEmbedding, TermEmbedding
from marin_dagster.data.filters.blocks import Block
from marin_dagster.data.filters.steps import Annotate, Filter, HostSignals, Select, Transform
from marin_dagster.data.holdout_steps import Holdout
from marin_dagster.data.ingest.steps import Ingest
from marin_dagster.data.judging.judge import Judge
from marin_dagster.data.judging.steps import IntruderTest, Label
from marin_dagster.data.machine_text import machine_corpus
from marin_dagster.data.quality.configs import HashedNgrams, PooledTransformer
from marin_dagster.data.quality.steps import Quality, QualityClassifier
from marin_dagster.data.token_steps import Tokenize, Tokenizer

if TYPE_CHECKING:
    from marin_dagster.data.document_writer import write_documents
    from marin_dagster.data.documents import read_documents

__all__ = [
    "Annotate",
    "Block",
    "Bucket",
    "Buckets",
    "Decontaminate",
    "Dedup",
    "DomainModel",
    "Domains",
    "ExactDedup",
    "Filter",
    "HashedNgrams",
    "Holdout",
    "HostSignals",
    "Ingest",
    "IntruderTest",
    "Judge",
    "Label",
    "PooledTransformer",
    "Quality",
    "QualityClassifier",
    "Select",
    "StaticEmbedding",
    "TermEmbedding",
    "Tokenize",
    "Tokenizer",
    "Transform",
    "machine_corpus",
    "read_documents",
    "write_documents",
]


def __getattr__(name: str) -> Any:
    """These need pyarrow, which declaring steps does not."""
    if module := {"read_documents": "documents", "write_documents": "document_writer"}.get(name):
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
