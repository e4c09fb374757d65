"""Loading a model from a folder in Hugging Face format."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from marin_dagster.core import UserError
from marin_dagster.models import decoder_hf, grug_hf
from marin_dagster.models.base import LanguageModel
from marin_dagster.models.hf_files import Tensors, read_json
from marin_dagster.models.named import NamedModel

_FORMATS: dict[str, Callable[[Path, dict[str, Any]], tuple[NamedModel, Callable[[str], list[str]]]]] = {
    "grug_moe": grug_hf.describe,
    **dict.fromkeys(decoder_hf.TYPES, decoder_hf.describe),
}
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load_hf(folder: Path | str) -> LanguageModel:
    """Reads config.json and the safetensors beside it. Weights become float32."""
    found = HfFolder(folder)
    return found.blank.map_weights(lambda name, _: jnp.asarray(found.read(name)))


class HfFolder:
    """A folder whose config and tensor headers have been checked. Its weights can be read one at a time."""

    def __init__(self, folder: Path | str) -> None:
        folder = Path(folder)
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Give the folder that holds the model's config.json.")
        settings = read_json(folder / "config.json")
        model_type = settings.get("model_type")
        if not isinstance(model_type, str) or model_type not in _FORMATS:
            raise UserError(
                f"{folder / 'config.json'} has model_type {model_type!r}, which cannot be loaded. "
                f"Use a model of one of these types: {', '.join(sorted(_FORMATS))}."
            )
        self.blank, self._sources = _FORMATS[model_type](folder / "config.json", settings)
        self._shapes = {name: array.shape for name, array in self.blank.weights().items()}
        self._tensors = Tensors(folder)
        stored = {source: self._stored_shape(name) for name in self._shapes for source in self._sources(name)}
        self._drop_copies(stored)
        self._tensors.require(stored)

    def read(self, name: str) -> np.ndarray:
        parts = (self._tensors.read(source) for source in self._sources(name))
        return np.stack([part.mT if _is_linear(name, part.shape) else part for part in parts]).reshape(
            self._shapes[name]
        )

    def _stored_shape(self, name: str) -> tuple[int, ...]:
        """Our shape without the leading axes along which its tensors are stacked."""
        shape, count = self._shapes[name], len(self._sources(name))
        stacked = next(n for n in range("layers." in name, len(shape)) if math.prod(shape[:n]) == count)
        shape = shape[stacked:]
        return (*shape[:-2], shape[-1], shape[-2]) if _is_linear(name, shape) else shape

    def _drop_copies(self, wanted: dict[str, Any]) -> None:
        """Some files also hold RoPE's frequencies, or a tied head."""
        names = self._tensors.names()
        for name in (name for name in names if name.endswith("rotary_emb.inv_freq")):
            self._tensors.ignore(name)
        if _HEAD not in wanted and {_HEAD, _EMBEDDING} <= set(names):
            if not np.array_equal(self._tensors.read(_HEAD), self._tensors.read(_EMBEDDING)):
                raise UserError(
                    f"{self._tensors.folder} has tie_word_embeddings = true, but its {_HEAD} is not its embedding. "
                    "Set it to false."
                )
            self._tensors.ignore(_HEAD)


def _is_linear(name: str, shape: tuple[int, ...]) -> bool:
    """Linears are stored [..., out, in], the transpose of ours."""
    return len(shape) > 1 and name != "embedding"
