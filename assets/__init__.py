"""This lab's experiments. Each step listed here becomes an asset, and so does each of its ancestors."""

from marin_dagster import Canary, Step, nightly_canaries
from marin_dagster.quickstart import quickstart

DECLARATIONS: list[Step | Canary] = [quickstart(), *nightly_canaries(["cpu"])]
