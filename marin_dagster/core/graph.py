"""The graph that steps form through their inputs."""

from collections.abc import Iterable

from marin_dagster.core.errors import UserError
from marin_dagster.core.identity import Identifier
from marin_dagster.core.steps import Step


def with_ancestors(steps: Iterable[Step], *, above: Iterable[str] = ()) -> list[Step]:
    """The steps and their ancestors, parents first, one for each name. Nothing `above` those names is followed.

    Two objects may share a name only if they declare the same thing.
    """
    stop = set(above)
    identifier = Identifier()
    named: dict[str, Step] = {}
    seen: set[Step] = set()
    pending = [(_checked(step), False) for step in reversed(list(steps))]
    while pending:
        step, expanded = pending.pop()
        if expanded:
            first = named.setdefault(step.name, step)
            if first is not step and identifier.declared_version(first) != identifier.declared_version(step):
                raise UserError(f"Two different steps are named {step.name!r}. Rename one.")
        elif step not in seen:
            seen.add(step)
            pending.append((step, True))
            if step.name not in stop:
                pending += [(parent, False) for parent in reversed(step.parents)]
    return list(named.values())


def sinks(steps: list[Step]) -> list[Step]:
    """Those of `steps` that none of the others needs to finish."""
    used = {name for step in steps for name in step.awaited}
    return [step for step in steps if step.name not in used]


def _checked(step: object) -> Step:
    if isinstance(step, Step):
        return step
    if isinstance(step, type) and issubclass(step, Step):
        raise UserError(f"{step.__name__} is a kind of step. Call it with a name to declare one: {step.__name__}('x').")
    raise UserError(f"Expected a step, not {step!r}.")
