"""The code location: this lab's experiments, on this lab's store and compute."""

from assets import DECLARATIONS
from marin_dagster import build_definitions
from resources import RESOURCES

defs = build_definitions(DECLARATIONS, resources=RESOURCES)
