"""Loading a model from a folder in Hugging Face format."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from marin_dagster.core import UserError
from marin_dagster.models import grug_hf
from marin_dagster.models.base import LanguageModel
from marin_dagster.models.hf_files import read_json

# By model_type: a function of the folder and its config.json.
_LOADERS: dict[str, Callable[[Path, dict[str, Any]], LanguageModel]] = {"grug_moe": grug_hf.load}


def load_hf(folder: Path | str) -> LanguageModel:
    """Reads config.json and the safetensors beside it. Weights become float32."""
    folder = Path(folder)
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that holds the model's config.json.")
    settings = read_json(folder / "config.json")
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in _LOADERS:
        raise UserError(
            f"{folder / 'config.json'} has model_type {model_type!r}, which cannot be loaded. "
            f"Use a model of one of these types: {', '.join(sorted(_LOADERS))}."
        )
    return _LOADERS[model_type](folder, settings)
