"""Carries a job's spec from launcher to job. These bytes go by pipe or private file, and never through a store.

Lab code travels by module path. Only what has none (closures, lambdas, a script's or notebook's own functions)
travels by value, with its source, so that the job can check its key like any other.
"""

import io
import marshal
import pickle
import sys
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from marin_dagster.core import UserError
from marin_dagster.core.syntax import known_source, remember_source
from marin_dagster.launch.interface import JobSpec


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, str] = {}

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        if text := known_source(value.co_filename):
            self.sources[value.co_filename] = text
        # cloudpickle would drop the file's name.
        return marshal.loads, (marshal.dumps(value),)


def pack(spec: JobSpec) -> bytes:
    pickler = _Pickler(payload := io.BytesIO())
    try:
        pickler.dump(spec)
    except Exception as error:
        raise UserError(
            f"{spec.step.name} cannot be sent to a job ({error}). Define its code at the top level of a module."
        ) from error
    search_path = [str(Path(entry).absolute()) for entry in sys.path]
    script = getattr(sys.modules["__main__"], "__file__", "main")
    return pickle.dumps((search_path, script, pickler.sources, payload.getvalue()))


def unpack(data: bytes) -> JobSpec:
    """Sets this process up to import what the launcher could, and returns the spec."""
    sys.path[:], script, sources, payload = pickle.loads(data)
    # A script's versioned kinds are keyed by the script's name.
    sys.modules["__main__"].__file__ = script
    for filename, text in sources.items():
        remember_source(filename, text)
    return pickle.loads(payload)
