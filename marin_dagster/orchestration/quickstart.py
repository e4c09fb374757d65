"""The quickstart as a code location."""

import os

from marin_dagster.orchestration.definitions import build_definitions
from marin_dagster.quickstart import DATA, quickstart

defs = build_definitions([quickstart(os.environ.get(DATA))])
