"""Declares a datatrove block without importing it."""

import difflib
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from marin_dagster.core import UserError
from marin_dagster.core.labcode import is_lab, locate

_OWN_MODULES = ("heuristics", "junk", "words")


@dataclass(frozen=True, init=False)
class Block:
    """A class or a function, and its arguments by name. Both are in the key, and workers make the object.

    `target` is the name of one of datatrove's classes, a dotted path into an installed package, or the thing itself.
    An argument may be another Block, or Files, HubFiles or a step, which arrive as a path.
    """

    target: str | Callable[..., Any]
    arguments: dict[str, Any]

    def __init__(
        self, target: str | Callable[..., Any], arguments: Mapping[str, Any] | None = None, **named: Any
    ) -> None:
        object.__setattr__(self, "target", _normalised(target))
        if not isinstance(arguments, Mapping | None):
            raise UserError(f"Give the arguments of Block({self.label!r}) by name. {arguments!r} has none.")
        object.__setattr__(self, "arguments", {**(arguments or {}), **named})
        for value in self.arguments.values():
            _refuse_live(value)

    @property
    def label(self) -> str:
        if isinstance(self.target, str):
            return self.target.rpartition(".")[2]
        target = getattr(self.target, "func", self.target)
        return getattr(target, "__name__", type(target).__name__)


@functools.cache
def known_classes() -> dict[str, str]:
    """The module of each class that a bare name can stand for, read from the source."""
    root = Path(locate("datatrove") or "").parent
    files = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path
        for path in sorted([*root.glob("pipeline/*/*.py"), *root.glob("utils/*.py")])
    }
    files |= {f"{__package__}.{name}": Path(__file__).with_name(f"{name}.py") for name in _OWN_MODULES}
    return {
        name.decode(): module
        for module, path in files.items()
        for name in re.findall(rb"\nclass ([A-Z]\w*)", path.read_bytes())
    }


def _normalised(target: Any) -> Any:
    """A known class becomes its bare name, so that each way to say it gives one key."""
    _refuse_live(target)
    if isinstance(target, type):
        is_known = known_classes().get(target.__name__) == target.__module__
        return target.__name__ if is_known else target
    if callable(target):
        return target
    if not isinstance(target, str) or not all(part.isidentifier() for part in target.split(".")):
        raise UserError(f"{target!r} is not a block. Give a class, a function or a name, as Block('RegexFilter', ...).")
    module, _, name = target.rpartition(".")
    if name in known_classes() and (not module or f"{known_classes()[name]}.".startswith(f"{module}.")):
        return name
    if not module:
        close = difflib.get_close_matches(name, known_classes(), 1)
        hint = f"Did you mean {close[0]!r}?" if close else "For a block of your own, pass the class itself."
        raise UserError(f"datatrove has no block called {name!r}. {hint}")
    if is_lab(module) or not locate(module):
        raise UserError(
            f"{module!r} is not installed. If {name} is the lab's own, import it and pass Block({name}, ...), "
            "so that its code is in the key."
        )
    return target


def _refuse_live(value: Any) -> None:
    if any(base.__module__ == "datatrove.pipeline.base" for base in type(value).__mro__):
        name = type(value).__name__
        raise UserError(
            f"A {name} that is already made holds counters and other state, which cannot be part of a key. "
            f"In place of {name}(...), write Block({name}, ...) with the same arguments by name."
        )
