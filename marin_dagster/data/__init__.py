"""From files to training batches: documents, tokenizers, token caches and the mixture loader."""

from typing import TYPE_CHECKING, Any

from marin_dagster.data.document_steps import ExactDedup, Holdout, Ingest
from marin_dagster.data.machine_text import machine_corpus
from marin_dagster.data.token_steps import Tokenize, Tokenizer

if TYPE_CHECKING:
    from marin_dagster.data.documents import read_documents, write_documents

__all__ = [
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
    if name in ("read_documents", "write_documents"):
        from marin_dagster.data import documents

        return getattr(documents, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
