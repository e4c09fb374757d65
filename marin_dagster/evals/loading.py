"""Loads the model that a step evaluates: a checkpoint, a folder in Hugging Face format or a hub repository."""

import json
from dataclasses import dataclass
from typing import Any

import tokenizers

from marin_dagster.core import Artifact, Context, Files, HubFiles, StorePath, UserError
from marin_dagster.data.tokenizer import TextTokenizer
from marin_dagster.evals.scorer import Scorer
from marin_dagster.models.hf import load_hf
from marin_dagster.models.runtime import configure_jax
from marin_dagster.models.sources import files_of, local_folder
from marin_dagster.training.checkpoints import load_checkpoint
from marin_dagster.training.folders import HEADER_FILE


@dataclass(frozen=True)
class LoadedModel:
    scorer: Scorer
    tokenizer: TextTokenizer | None
    tokenizer_folder: StorePath
    provenance: dict[str, Any]

    def require_tokenizer(self, where: str, remedy: str = "") -> TextTokenizer:
        if self.tokenizer is None:
            raise UserError(
                f"{where}: text needs a tokenizer, and the model has none. "
                f"Put its tokenizer.json beside its config.json{remedy}."
            )
        return self.tokenizer

    def adds_bos(self) -> bool:
        """Whether the tokenizer's own template starts a text with BOS, which is what lm-eval goes by."""
        if self.tokenizer is None or self.tokenizer.bos_id is None:
            return False
        definition = (self.tokenizer_folder / "tokenizer.json").read_bytes()
        backend = tokenizers.Tokenizer.from_str(definition.decode(json.detect_encoding(definition)))
        backend.no_padding()
        return bool(backend.encode("a").ids[:1] == [self.tokenizer.bos_id])


def load_model(source: Any, ctx: Context, batch_tokens: int) -> LoadedModel:
    """A checkpoint computes in the dtype that it was trained in, and any other model in float32."""
    configure_jax()
    tokenizer: TextTokenizer | None
    if not isinstance(source, Files | HubFiles):
        source = ctx.input(source)
    provenance: dict[str, Any] = {"model": source.digest if isinstance(source, Artifact) else source.identity()}
    files = {} if isinstance(source, HubFiles) else files_of(source)
    if HEADER_FILE in files or (isinstance(source, Artifact) and "config.json" not in files):
        root = source.path if isinstance(source, Artifact) else files[HEADER_FILE].parent
        checkpoint = load_checkpoint(source if isinstance(source, Artifact) else root)
        model, dtype, tokenizer = checkpoint.model, checkpoint.dtype, checkpoint.tokenizer
        tokenizer_folder = root / "tokenizer"
        provenance["training_tokens"] = checkpoint.total_tokens
    else:
        folder = local_folder(source, ctx.scratch)
        model, dtype, tokenizer_folder = load_hf(folder), "float32", StorePath(folder)
        tokenizer = TextTokenizer.load(tokenizer_folder) if (folder / "tokenizer.json").exists() else None
    if tokenizer is not None and tokenizer.vocab_size > model.config.vocab_size:
        raise UserError(
            f"The tokenizer in {tokenizer_folder.url} has {tokenizer.vocab_size:,} tokens, but the model has only "
            f"{model.config.vocab_size:,}. Use the tokenizer that the model was trained with."
        )
    provenance |= {"dtype": dtype, "tokenizer": tokenizer and tokenizer.digest, "context": int(model.config.seq_len)}
    return LoadedModel(Scorer(model, dtype=dtype, batch_tokens=batch_tokens), tokenizer, tokenizer_folder, provenance)
