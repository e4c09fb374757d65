"""The code location that `marin-dagster ui` serves: the definitions in the file that it was given."""

import os
from pathlib import Path

from marin_dagster.orchestration.loading import DEFINITIONS, load_definitions

defs = load_definitions(Path(os.environ[DEFINITIONS]))
