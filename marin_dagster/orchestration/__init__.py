"""Steps as Dagster assets."""

from marin_dagster.orchestration.definitions import build_definitions
from marin_dagster.orchestration.resources import ComputeResource, StoreResource

__all__ = ["ComputeResource", "StoreResource", "build_definitions"]
