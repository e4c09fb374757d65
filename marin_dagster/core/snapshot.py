"""Has imports of lab modules use the text that went into a key, whatever has happened to their files since."""

import contextlib
import importlib.machinery
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from marin_dagster.core.syntax import frozen_sources


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, text: str) -> None:
        super().__init__(name, path)
        self._text = text

    def get_source(self, fullname: str) -> str:
        return self._text

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._text, self.path, "exec", dont_inherit=True)


class _Finder:
    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = texts

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None or spec.origin not in self.texts:
            return None
        spec.loader = _Loader(name, spec.origin, self.texts[spec.origin])
        return spec


def planned_texts() -> dict[str, str]:
    """The texts that imports use now, for a process that this one starts."""
    finders = [finder for finder in reversed(sys.meta_path) if isinstance(finder, _Finder)]
    return {name: text for finder in finders for name, text in finder.texts.items()}


@contextlib.contextmanager
def as_planned(texts: Mapping[str, str]) -> Iterator[None]:
    """`texts` is source by file name."""
    finder: Any = _Finder(texts)
    if texts:
        sys.meta_path.insert(0, finder)
    try:
        with frozen_sources(texts):
            yield
    finally:
        if texts:
            sys.meta_path.remove(finder)
