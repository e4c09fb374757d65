"""`marin-dagster run`: a plan carried out as a Dagster run, followed from the terminal."""

import dagster as dg

from marin_dagster.core import Decision, Step, Store
from marin_dagster.core.notices import Reading
from marin_dagster.core.planner import Planner
from marin_dagster.launch import Outcome, Watcher
from marin_dagster.launch.runner import approved_plan, record
from marin_dagster.orchestration.follower import Follower
from marin_dagster.orchestration.instance import open_instance
from marin_dagster.orchestration.invocation import Invocation
from marin_dagster.orchestration.lab import Lab, asset_key
from marin_dagster.orchestration.loading import asset_job
from marin_dagster.orchestration.reporting import INVOCATION, Reporter
from marin_dagster.orchestration.upkeep import close_dead_runs

# Each report takes about 20 ms, so past this many hits only those that Dagster has wrong are reported.
_ALWAYS_REPORTED = 200


def execute(
    lab: Lab, store: Store, targets: list[Step], watcher: Watcher, *, over_budget: bool = False
) -> list[Outcome]:
    """Reports the hits, and runs an op for each other step. The lab must have come from `load_lab`."""
    planner = Planner(store)
    with Reading(store) as reading:
        decisions = approved_plan(planner, targets, lab.policy(over_budget=over_budget), reading)
        invocation = Invocation([step.name for step in targets], over_budget)
        misses = {lab.op_owner(one.name) for one in decisions if one.action in ("build", "depends")}
        misses &= {one.name for one in decisions}
        with open_instance(store) as instance:
            close_dead_runs(instance)
            reporter = Reporter(lab, planner, instance, invocation.id)
            outcomes = _report_hits(
                instance, reporter, decisions, {p for m in misses for p in lab.parents(lab.steps[m])}
            )
            for outcome in outcomes.values():
                watcher.finished(outcome)
            follower = Follower(instance, lab, store, invocation.id, watcher, outcomes)
            if misses:
                with invocation.shared(), follower:
                    dg.execute_job(
                        dg.reconstructable(asset_job),
                        instance,
                        asset_selection=[asset_key(name) for name in misses],
                        tags={INVOCATION: invocation.id},
                        run_config={"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}},
                    )
    if follower.interrupted:
        raise KeyboardInterrupt
    for decision in decisions:
        if decision.name not in outcomes:
            outcomes[decision.name] = _unheard_of(decision, outcomes, planner, follower.failure)
            watcher.finished(outcomes[decision.name])
    return [outcomes[decision.name] for decision in decisions]


def _unheard_of(decision: Decision, outcomes: dict[str, Outcome], planner: Planner, failure: str | None) -> Outcome:
    """For a step that the run said nothing about: one below a failure, or a member that Dagster already had right."""
    step = decision.step
    parents = [one for one in step.parents if one.name in outcomes]
    if above := [one.name for one in parents if outcomes[one.name].artifact is None or outcomes[one.name].error]:
        return Outcome(step, "skipped", f"{above[0]} {'failed' if outcomes[above[0]].error else 'was not built'}")
    for parent in parents:
        planner.settle(planner.decisions[parent.name], outcomes[parent.name].artifact)  # type: ignore[arg-type]
    if (latest := planner.decide_again(step)).action == "reuse":
        return Outcome.of(latest)
    return Outcome(step, "failed", failure or "Dagster did not run it.")


def _report_hits(
    instance: dg.DagsterInstance, reporter: Reporter, decisions: list[Decision], feeding: set[str]
) -> dict[str, Outcome]:
    """The ops of `feeding`'s children look for these events, so those are always reported."""
    settled = [Outcome.of(decision) for decision in decisions if decision.action in ("reuse", "blocked")]
    for outcome in settled:
        record(outcome)
        only_news = len(settled) > _ALWAYS_REPORTED and outcome.step.name not in feeding
        for event in reporter.events(outcome, only_news=only_news):
            instance.report_runless_asset_event(event)
    return {outcome.step.name: outcome for outcome in settled}
