"""A process's place among those that run one job together. A launcher states it in the environment."""

import json
import os
from typing import NamedTuple

_VARIABLE = "MARIN_GANG"


class Gang(NamedTuple):
    rank: int = 0
    size: int = 1
    coordinator: str | None = None
    """host:port, where the first process listens. None until the others have been started."""
    devices: int | None = None
    """How many the job is to use, over all its processes. None is all that it finds."""

    @classmethod
    def current(cls) -> "Gang":
        return cls(**json.loads(os.environ.get(_VARIABLE) or "{}"))

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(self._asdict())} if self != Gang() else {}
