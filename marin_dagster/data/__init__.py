"""From files to training batches: documents, tokenizers, token caches and the mixture loader."""

from marin_dagster.data.document_steps import ExactDedup, Holdout, Ingest
from marin_dagster.data.token_steps import Tokenize, Tokenizer

__all__ = ["ExactDedup", "Holdout", "Ingest", "Tokenize", "Tokenizer"]
