"""Carries a job's spec from launcher to job. These bytes go by pipe or private file, and never through a store.

Lab code travels by module path, with the source that was hashed. Only what has no path (closures, lambdas, a script's
or notebook's own functions) travels by value.
"""

import contextlib
import io
import marshal
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from marin_dagster.core import UserError
from marin_dagster.core.snapshot import as_planned
from marin_dagster.launch.interface import JobSpec


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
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
    return pickle.dumps((search_path, script, spec.identity.texts, payload.getvalue()))


@contextlib.contextmanager
def unpacked(data: bytes) -> Iterator[JobSpec]:
    """Sets this process up to import what the launcher could, and gives the spec."""
    sys.path[:], script, texts, payload = pickle.loads(data)
    # A script's versioned kinds are keyed by the script's name, and its paths by the script's folder.
    sys.modules["__main__"].__file__ = script
    with as_planned(texts):
        yield pickle.loads(payload)
