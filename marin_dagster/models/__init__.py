"""Model configs. The models themselves, which need JAX, are in `base`, `grug` and `hf`."""

from marin_dagster.models.config import ModelConfig
from marin_dagster.models.grug_config import GrugMoe

__all__ = ["GrugMoe", "ModelConfig"]
