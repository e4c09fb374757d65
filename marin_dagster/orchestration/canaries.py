"""Canaries in Dagster: an asset that shows each one's verdicts, and a schedule for each time of day."""

from typing import Any

import dagster as dg

from marin_dagster.canaries import Canary
from marin_dagster.canaries.history import History, Result
from marin_dagster.canaries.reporting import history_markdown, summary
from marin_dagster.canaries.running import run_canary
from marin_dagster.core import Store, UserError
from marin_dagster.orchestration.lab import Lab, asset_key, identifier, unique
from marin_dagster.orchestration.ops import OpWatcher, run_policy


def canary_definitions(lab: Lab, names: set[str]) -> dg.Definitions:
    """Canaries of one schedule run one after another, so that none disturbs another's throughput."""
    groups: dict[tuple[str, str], list[Canary]] = {}
    for canary in lab.canaries:
        groups.setdefault((canary.cron, canary.timezone), []).append(canary)
    schedules = [_schedule(lab, group, unique("nightly_canaries", names), names) for group in groups.values()]
    specs = [
        dg.AssetSpec(
            asset_key(f"canaries/{canary.name}"),
            description=f"Rebuilds {', '.join(step.name for step in canary.steps)} at `{canary.cron}`, and judges it.",
            group_name="canaries",
            kinds={"canary"},
        )
        for canary in lab.canaries
    ]
    return dg.Definitions(assets=specs, schedules=schedules)


def _schedule(lab: Lab, canaries: list[Canary], name: str, names: set[str]) -> dg.ScheduleDefinition:
    ops = [_op(lab, canary, unique(f"canary_{identifier(canary.name)}", names)) for canary in canaries]

    @dg.job(name=name, executor_def=dg.in_process_executor, description="Runs the canaries now.")
    def job() -> None:
        for op in ops:
            op()

    try:
        return dg.ScheduleDefinition(
            name=name,
            job=job,
            cron_schedule=canaries[0].cron,
            execution_timezone=canaries[0].timezone,
            default_status=dg.DefaultScheduleStatus.RUNNING,
        )
    except dg.DagsterInvalidDefinitionError as error:
        raise UserError(f"{canaries[0].name}: {error}") from None


def _op(lab: Lab, canary: Canary, name: str) -> dg.OpDefinition:
    @dg.op(name=name, out=dg.Out(dg.Nothing), required_resource_keys={"store"})
    def run(context: dg.OpExecutionContext) -> None:
        store = context.resources.store.open()
        with OpWatcher(context, lab) as watcher:
            result = run_canary(canary, store, run_policy(context, lab), watcher, context.log.warning)
        context.log_event(verdict_event(canary, store, result))
        if result.verdict != "pass":
            raise dg.Failure(summary(result), allow_retries=False)

    return run


def verdict_event(canary: Canary, store: Store, result: Result) -> dg.AssetMaterialization:
    shown: dict[str, Any] = {
        "verdict": result.verdict,
        "why": "; ".join(result.reasons),
        "changed since the last green": "; ".join(result.changes),
        "device": result.device,
        "history": dg.MetadataValue.md(history_markdown(History(canary, store).results())),
    }
    shown = {name: value for name, value in {**shown, **result.figures, **shown}.items() if value not in (None, "")}
    return dg.AssetMaterialization(asset_key(f"canaries/{canary.name}"), result.verdict, shown)
