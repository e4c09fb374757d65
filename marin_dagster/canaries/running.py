"""One run of a canary: real work, then a verdict."""

from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import timedelta

from marin_dagster.canaries.canary import Canary
from marin_dagster.canaries.history import History, Result, Status
from marin_dagster.canaries.reporting import post_webhook
from marin_dagster.core import Store, UserError
from marin_dagster.core.collect import collect
from marin_dagster.core.gates import judge
from marin_dagster.core.planner import Planner
from marin_dagster.core.receipt import current_state, describe_devices
from marin_dagster.launch import Outcome, Watcher
from marin_dagster.launch.runner import Policy, Runner

# Errors that say more about the machine, the devices or the store than about the code.
_INFRASTRUCTURE = (
    "OSError", "ConnectionError", "ConnectionRefusedError", "ConnectionResetError", "EndpointConnectionError",
    "TimeoutError", "ReadTimeoutError", "PermissionError", "LeaseLost", "Unable to initialize backend", "UNAVAILABLE",
)  # fmt: skip


def run_canary(
    canary: Canary, store: Store, policy: Policy, watcher: Watcher | None = None, log: Callable[[str], None] = print
) -> Result:
    store.create()
    history = History(canary, store)
    settle_lapse(canary, store, log)
    if not history.begin():
        return Result(canary.name, "not run", ["another run of it is under way"])
    try:
        result = _attempt(canary, store, policy, watcher, history)
    except UserError as error:
        result = Result(canary.name, "not run", [str(error)])
    except Exception as error:
        result = Result(canary.name, "infrastructure failure", [f"{type(error).__name__}: {error}"])
    except BaseException:
        _publish(canary, history, Result(canary.name, "not run", ["it was interrupted"]), log)
        raise
    _publish(canary, history, result, log)
    expire(canary, store)
    return result


def settle_lapse(canary: Canary, store: Store, log: Callable[[str], None] = print) -> Result | None:
    """Records the verdict of a run that died or never began, if one is owed."""
    history = History(canary, store)
    if result := history.lapse():
        _publish(canary, history, result, log)
    return result


def _publish(canary: Canary, history: History, result: Result, log: Callable[[str], None]) -> None:
    history.add("judged", result=asdict(result))
    if canary.webhook and (problem := post_webhook(canary.webhook, result)):
        log(problem)


def _own_keys(canary: Canary, store: Store) -> set[str]:
    entries = (entry for step in canary.own_steps(store.namespace) for entry in store.names.history(step.name))
    return {entry.record["key"] for entry in entries if entry.record["key"]}


def expire(canary: Canary, store: Store) -> None:
    """Removes the files of its runs that are older than `keep_days`, but for the latest."""
    keys = _own_keys(canary, store)
    keys |= {child for key in keys for child in store.child_keys(key)}
    collect(store, delete=True, older_than=timedelta(days=canary.keep_days), keys=keys)


def _attempt(canary: Canary, store: Store, policy: Policy, watcher: Watcher | None, history: History) -> Result:
    store.start_afresh(_own_keys(canary, store), "a canary always does real work")
    planner, steps = Planner(store), canary.own_steps(store.namespace)
    outcomes = {outcome.step.name: outcome for outcome in Runner(planner, policy, watcher).run(steps)}
    own = [outcomes[step.name] for step in steps]
    artifact = own[-1].artifact
    if failures := [outcome for outcome in outcomes.values() if outcome.error]:
        identity = planner.decisions[own[-1].step.name].identity
        changes = history.changes(identity.stored if identity else None, current_state(), None)
        reasons = [f"{outcome.step.name}: {outcome.error}" for outcome in failures]
        return Result(canary.name, _classify(failures[0]), reasons, changes=changes)
    if artifact is None or (idle := [outcome.step.name for outcome in own if outcome.status != "built"]):
        return Result(canary.name, "not run", [f"it did not build {idle[0]}" if artifact else own[-1].reason])

    record = artifact.entry.record
    device = describe_devices(record["receipt"])
    verdicts = judge(canary.gates, artifact)
    figures = {verdict.gate: verdict.value for verdict in verdicts}
    reasons = [verdict.message for verdict in verdicts if not verdict.passed and verdict.blocking]
    reasons += history.drifts(figures, device) + [outcome.warning for outcome in own if outcome.warning]
    result = Result(canary.name, "regression" if reasons else "pass", reasons, figures, device)
    changes = history.changes(record["identity"], record["receipt"], device)
    return replace(result, changes=changes, identity=record["identity"], receipt=record["receipt"])


def _classify(outcome: Outcome) -> Status:
    if outcome.cause in ("budget", "cancelled"):
        return "not run"
    from_outside = outcome.cause == "error" and any(sign in outcome.reason for sign in _INFRASTRUCTURE)
    return "infrastructure failure" if from_outside or outcome.cause in ("died", "launcher") else "regression"
