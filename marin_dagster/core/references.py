"""Config values that are known only once an upstream step has been built."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from marin_dagster.core.errors import UserError
from marin_dagster.core.fields import Link, is_record, links_in, links_of

if TYPE_CHECKING:
    from marin_dagster.core.artifact import Artifact
    from marin_dagster.core.steps import Step


@dataclass(frozen=True, eq=False)
class Reference(Link, ABC):
    step: Step

    @abstractmethod
    def declared(self) -> list[Any]:
        """What was asked of `step`, as config values."""

    @property
    def needs_files(self) -> bool:
        """Whether `step` is to be built again if its files are lost. Most references need its record only."""
        return False

    def __bool__(self) -> bool:
        raise UserError(
            f"A result of {self.step.name!r} is not known while steps are being declared, so it cannot be tested. "
            "Use .map(function) to compute with it."
        )


@dataclass(frozen=True, eq=False)
class ResultReference(Reference):
    """A value in a step's result. The key holds the value itself, exactly as if it had been typed there."""

    is_value: ClassVar[bool] = True

    path: tuple[str | int, ...]
    functions: tuple[Callable[[Any], Any], ...] = ()

    def map(self, function: Callable[[Any], Any]) -> Any:
        """A reference to `function(value)`, for example `fit.result("width").map(GrugMoe.may_recipe)`."""
        return replace(self, functions=(*self.functions, function))

    def declared(self) -> list[Any]:
        return [self.path, self.functions]

    def read(self, artifact: Artifact) -> Any:
        value: Any = artifact.result
        for part in self.path:
            try:
                value = value[part]
            except (KeyError, IndexError, TypeError):
                there = f"It has {', '.join(map(repr, value)) or 'nothing'}" if isinstance(value, dict) else f"{value=}"
                raise UserError(f"The result of {self.step.name!r} has no {part!r}. {there}.") from None
        for function in self.functions:
            try:
                value = function(value)
            except Exception as error:
                code = getattr(function, "__code__", None)
                where = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
                raise UserError(
                    f"The function mapped over a result of {self.step.name!r}{where} failed on {value!r}: "
                    f"{type(error).__name__}: {error}"
                ) from error
        return value


@dataclass(frozen=True, eq=False)
class ChildReference(Reference):
    """An artifact that a step commits while it runs, such as a checkpoint. It is an input like any other."""

    label: str

    @property
    def name(self) -> str:
        return f"{self.step.name}/{self.label}"

    def declared(self) -> list[Any]:
        return [self.label]

    @property
    def needs_files(self) -> bool:
        return self.step.is_made_of_children

    @property
    def stands_alone(self) -> bool:
        """Whether it can be used while `step` is running or has failed. A blocking gate must have its say first."""
        return not self.needs_files and not any(gate.blocking for gate in self.step.gates)


def has_references(config: Any) -> bool:
    """Whether a step or a config value holds something that waits for an upstream result, so cannot be validated."""
    links = links_of(config) if is_record(config) and not isinstance(config, Reference) else links_in(config)
    return any(link.is_value for link in links)
