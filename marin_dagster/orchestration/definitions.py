"""The adapter: a lab's steps become one Dagster code location."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import dagster as dg

from marin_dagster.core import Step, UserError
from marin_dagster.core.graph import with_ancestors
from marin_dagster.core.identity import Identifier
from marin_dagster.launch.interface import find_profile
from marin_dagster.orchestration.materialize import materialize_step
from marin_dagster.orchestration.reporting import asset_key
from marin_dagster.orchestration.resources import ComputeResource, StoreResource


@dataclass(frozen=True)
class Lab:
    """What `build_definitions` was given. It rides in the definitions as the resource "lab"."""

    steps: Mapping[str, Step]
    """By name, parents first."""
    versions: Mapping[str, str]
    """Each asset's code version: the hash of its step's config and its ancestors'."""
    store: StoreResource
    compute: ComputeResource


def build_definitions(steps: Iterable[Step] | Step, *, resources: Mapping[str, Any] | None = None) -> dg.Definitions:
    """An asset for each of `steps` and their ancestors. It reads neither the store nor any data.

    `resources` may hold a `StoreResource` as "store" and a `ComputeResource` as "compute".
    """
    resources = {"store": StoreResource(), "compute": ComputeResource(), **(resources or {})}
    for name, expected in (("store", StoreResource), ("compute", ComputeResource)):
        if not isinstance(resources[name], expected):
            raise UserError(f"The resource {name!r} must be a {expected.__name__}, not {resources[name]!r}.")
    order = with_ancestors([steps] if isinstance(steps, Step) else steps)
    identifier = Identifier()
    versions = {step.name: identifier.declared_version(step)[:32] for step in order}
    lab = Lab({step.name: step for step in order}, versions, resources["store"], resources["compute"])
    for step in order:
        find_profile(lab.compute.profiles, step)
    executor = dg.multiprocess_executor.configured(
        {
            "max_concurrent": lab.compute.jobs,
            "start_method": {"forkserver": {"preload_modules": ["marin_dagster.orchestration.warm"]}},
        },
        name="forkserver",
    )
    op_names: set[str] = set()
    assets = [_asset(step, versions, _op_name(step, op_names)) for step in order]
    return dg.Definitions(assets=assets, resources={**resources, "lab": lab}, executor=executor)


def _identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", text)


def _op_name(step: Step, taken: set[str]) -> str:
    """Dagster's op names are narrower than step names: no `-` or `.`, and no keywords."""
    name = f"build_{_identifier(step.name)}"
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _asset(step: Step, versions: Mapping[str, str], op_name: str) -> dg.AssetsDefinition:
    # Inputs are numbered, since Dagster would derive one name from both `a-b` and `a_b` and lose an edge.
    parents = dict.fromkeys(parent.name for parent in step.parents)
    ins = {f"input_{n}": dg.AssetIn(key=asset_key(name), dagster_type=dg.Nothing) for n, name in enumerate(parents)}
    out = dg.AssetOut(
        key=asset_key(step.name),
        dagster_type=dg.Nothing,
        description=step.summary or None,
        group_name=_identifier(step.stage),
        code_version=versions[step.name],
        kinds={_identifier(step.kind)[:50]},
        metadata={"compute": step.compute},
    )

    @dg.multi_asset(name=op_name, ins=ins, outs={"artifact": out}, required_resource_keys={"store", "compute"})
    def launch(context: dg.AssetExecutionContext) -> Iterator[Any]:
        yield from materialize_step(context, step, versions)

    return launch
