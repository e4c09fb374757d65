"""A fitted model of domains, and its stored form in `model/`."""

import hashlib
from dataclasses import dataclass

import numpy as np
import polars as pl
from safetensors.numpy import load, save

from marin_dagster.core import Artifact, StorePath, UserError
from marin_dagster.core.hashing import hash_json
from marin_dagster.data.domains.embedders import Embedder, StaticEmbedder, TermEmbedder
from marin_dagster.data.domains.vectors import ONE, blocks, similarities
from marin_dagster.data.stages.parts import Batch

_ARRAYS = "model/domains.safetensors"
_STATIC = "model/static/"


def domain_scores(vectors: np.ndarray, centres: np.ndarray, domains: np.ndarray) -> np.ndarray:
    """Each vector's similarity to the nearest centre of each domain. `domains` is each centre's, in rising order."""
    _, firsts = np.unique(domains, return_index=True)
    scores = (similarities(block, centres) for block in blocks(vectors, centres))
    return np.concatenate([np.maximum.reduceat(block, firsts, axis=1) for block in scores])


@dataclass(frozen=True, eq=False)
class Model:
    embedder: Embedder
    characters: int
    centres: np.ndarray
    domains: np.ndarray
    offsets: np.ndarray

    @property
    def count(self) -> int:
        return len(self.offsets)

    def assign(self, batch: Batch) -> pl.DataFrame:
        texts = batch.frame["text"].str.head(self.characters)
        # A batch of very short texts has very many rows.
        return pl.concat(self._assign(texts.slice(start, 8192).to_list()) for start in range(0, len(texts), 8192))

    def _assign(self, texts: list[str]) -> pl.DataFrame:
        scores = domain_scores(self.embedder(texts), self.centres, self.domains)
        chosen = (scores - self.offsets).argmax(axis=1)
        cosines = np.clip(scores[np.arange(len(chosen)), chosen] / ONE, -1, 1)
        return pl.DataFrame({"domain": chosen.astype(np.int32), "domain_similarity": cosines.astype(np.float32)})

    def save(self, out: StorePath) -> str:
        """Returns a hash of the content."""
        arrays: dict[str, np.ndarray] = {
            "characters": np.array([self.characters], np.int64),
            "centres": self.centres.astype(np.int16),
            "domains": self.domains.astype(np.int32),
            "offsets": self.offsets,
        }
        files = self.embedder.files if isinstance(self.embedder, StaticEmbedder) else {}
        if isinstance(self.embedder, TermEmbedder):
            arrays |= {"hashes": self.embedder.hashes, "projection": self.embedder.projection}
        (out / _ARRAYS).write_bytes(save({name: np.ascontiguousarray(array) for name, array in arrays.items()}))
        for name, data in files.items():
            (out / f"{_STATIC}{name}").write_bytes(data)
        content = {name: array.tobytes() for name, array in arrays.items()} | dict(files)
        return hash_json({name: hashlib.sha256(data).hexdigest() for name, data in content.items()})

    @classmethod
    def load(cls, artifact: Artifact) -> "Model":
        if _ARRAYS not in artifact.files:
            raise UserError(
                f"{artifact.name} holds no model of domains. Give a DomainModel, or Domains that fitted one."
            )
        arrays = load((artifact.path / _ARRAYS).read_bytes())
        static = [name for name in artifact.files if name.startswith(_STATIC)]
        embedder: Embedder = (
            StaticEmbedder({name.removeprefix(_STATIC): (artifact.path / name).read_bytes() for name in static})
            if static
            else TermEmbedder(arrays["hashes"], arrays["projection"])
        )
        return cls(embedder, int(arrays["characters"][0]), arrays["centres"], arrays["domains"], arrays["offsets"])
