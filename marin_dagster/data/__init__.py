"""From files to training batches: documents, tokenizers, token caches and the mixture loader."""

import importlib
from typing import TYPE_CHECKING, Any

from marin_dagster.data.decontamination.steps import Decontaminate
from marin_dagster.data.dedup.steps import Dedup, ExactDedup
from marin_dagster.data.holdout_steps import Holdout
from marin_dagster.data.ingest.steps import Ingest
from marin_dagster.data.machine_text import machine_corpus
from marin_dagster.data.token_steps import Tokenize, Tokenizer

if TYPE_CHECKING:
    from marin_dagster.data.document_writer import write_documents
    from marin_dagster.data.documents import read_documents

__all__ = [
    "Decontaminate",
    "Dedup",
    "ExactDedup",
    "Holdout",
    "Ingest",
    "Tokenize",
    "Tokenizer",
    "machine_corpus",
    "read_documents",
    "write_documents",
]


def __getattr__(name: str) -> Any:
    """These need pyarrow, which declaring steps does not."""
    if module := {"read_documents": "documents", "write_documents": "document_writer"}.get(name):
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
