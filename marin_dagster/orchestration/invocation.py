"""What `marin-dagster run` tells the ops that it starts. It goes by file, so that re-executing the run in the UI,
which copies its tags, inherits none of it.
"""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

_VARIABLE = "MARIN_INVOCATION"


@dataclass(frozen=True)
class Invocation:
    needed: list[str]
    """The steps whose files must be there afterwards. For any other, a record is enough."""
    over_budget: bool
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        with tempfile.NamedTemporaryFile("w", prefix="marin-dagster-", suffix=".json") as file:
            json.dump(asdict(self), file)
            file.flush()
            os.environ[_VARIABLE] = file.name
            try:
                yield
            finally:
                del os.environ[_VARIABLE]

    @classmethod
    def inherited(cls) -> Invocation | None:
        return cls(**json.loads(Path(os.environ[_VARIABLE]).read_text())) if _VARIABLE in os.environ else None
