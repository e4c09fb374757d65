"""The `step` decorator, which makes a kind of step out of a plain function."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any, overload

from marin_dagster.core.context import Context
from marin_dagster.core.errors import UserError
from marin_dagster.core.steps import Step

StepFactory = Callable[..., Step]


@overload
def step(function: Callable[..., Any], /) -> StepFactory: ...
@overload
def step(
    *,
    version: int | str | None = ...,
    kind: str | None = ...,
    deterministic: bool = ...,
    stage: str = ...,
    produces: str = ...,
) -> Callable[[Callable[..., Any]], StepFactory]: ...
def step(
    function: Callable[..., Any] | None = None,
    /,
    *,
    version: int | str | None = None,
    kind: str | None = None,
    deterministic: bool = False,
    stage: str = "custom",
    produces: str = "files",
) -> Any:
    """Makes a kind of step from `function(ctx, **config)`. The options are the class attributes of `Step`.

        @step
        def line_count(ctx, corpus, minimum=1): ...

        lines = line_count("lines", corpus=web)

    Arguments that are steps arrive as their artifacts. The function writes under `ctx.out` and may return a dict
    of results.
    """
    options = {"version": version, "deterministic": deterministic, "stage": stage, "produces": produces}
    if kind is not None:
        options["kind"] = kind
    return functools.partial(_make_kind, options=options) if function is None else _make_kind(function, options)


def _make_kind(function: Callable[..., Any], options: dict[str, Any]) -> type[Step]:
    if not callable(function) or not hasattr(function, "__qualname__") or isinstance(function, type):
        raise UserError(f"@step decorates a function, not {function!r}. Its options are keywords: @step(version=2).")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise UserError(f"@step {function.__name__} must be a plain function, not async or a generator.")
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or parameters[0].kind not in (parameters[0].POSITIONAL_ONLY, parameters[0].POSITIONAL_OR_KEYWORD):
        raise UserError(f"@step {function.__name__} must take the context as its first parameter: (ctx, ...).")
    namespace: dict[str, Any] = {
        "__module__": function.__module__,
        "__qualname__": function.__qualname__,
        "__doc__": function.__doc__,
        "__annotations__": {parameter.name: Any for parameter in parameters[1:]},
        "_function": staticmethod(function),
        "build": _call_function,
        **options,
    }
    for parameter in parameters[1:]:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UserError(f"@step {function.__name__}: give each config value a named parameter, not {parameter}.")
        if parameter.name in ("name", "kind") or hasattr(Step, parameter.name):
            raise UserError(f"@step {function.__name__}: every step has a `{parameter.name}`. Rename the parameter.")
        if parameter.default is not parameter.empty:
            # A default of placement(...) is already a field.
            namespace[parameter.name] = (
                parameter.default
                if isinstance(parameter.default, dataclasses.Field | Step)
                else dataclasses.field(default_factory=functools.partial(deepcopy, parameter.default))
            )
    return type(function.__name__, (Step,), namespace)


def _call_function(self: Any, ctx: Context) -> Any:
    names = list(inspect.signature(self._function).parameters)[1:]
    return self._function(ctx, **{name: getattr(self, name) for name in names})
