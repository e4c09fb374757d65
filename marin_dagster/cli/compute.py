"""Commands on compute profiles and their jobs: doctor and cancel."""

import argparse
import sys
from typing import Any

from marin_dagster.cli.command import Reply, add_command, add_lab_option, positive
from marin_dagster.cli.opening import open_lab
from marin_dagster.cli.text import table
from marin_dagster.core import UserError
from marin_dagster.core.planner import Planner
from marin_dagster.launch.cluster.api import ClusterUnavailable
from marin_dagster.launch.doctor import examine
from marin_dagster.launch.packs.following import LivePacks
from marin_dagster.launch.profile import all_profiles, with_fallbacks

_WORDS = {True: "ok", False: "FAILED", None: "skipped"}


def register(commands: Any) -> None:
    parsers = [add_command(commands, "doctor", doctor), add_command(commands, "cancel", cancel)]
    for parser in parsers:
        add_lab_option(parser)
    parsers[0].add_argument(
        "profile", nargs="?", default="default", metavar="PROFILE", help="the profile to check; default: 'default'"
    )
    parsers[0].add_argument("--wait", type=positive, default=20, metavar="MINUTES", help="for its job; default: 20")
    parsers[1].add_argument("name", metavar="NAME", help="a step of the lab")


def doctor(args: argparse.Namespace, reply: Reply) -> int:
    """Check a compute profile's store, cluster, credentials and devices, and run one collective on it.

    Exits 1 if a check fails.
    """
    lab, store = open_lab(args, args.file)
    profiles = all_profiles(lab.compute.profiles)
    if args.profile not in profiles:
        raise UserError(f"There is no profile {args.profile!r}. The lab has {', '.join(sorted(profiles))}.")
    findings = list(examine(profiles[args.profile], store, args.wait, lambda text: print(text, file=sys.stderr)))
    passed = all(one.passed for one in findings)
    reply(
        {"profile": args.profile, "passed": passed, "checks": [one._asdict() for one in findings]},
        table([[_WORDS[one.passed], one.check, one.detail] for one in findings]),
    )
    return 0 if passed else 1


def cancel(args: argparse.Namespace, reply: Reply) -> None:
    """Stop a step's job, queued or running, such as one that has outlived its run. Training saves first."""
    lab, store = open_lab(args, args.file)
    if args.name not in lab.steps:
        raise UserError(f"The lab has no step {args.name!r}. `marin-dagster plan` lists them.")
    step = lab.steps[args.name]
    launchers = [profile.launcher for profile in with_fallbacks(lab.compute.profiles, step).values()]
    # The step may have been edited since its job started.
    decision = Planner(store).plan([step])[-1]
    keys = {decision.key, store.names.latest(step.name)}
    if not any(store.log(key).live_claim() for key in keys if key):
        keys.add(LivePacks(store, lab.compute.profiles).key_of(decision))
    stopped: list[str] = []
    unreached: ClusterUnavailable | None = None
    for key in filter(None, keys):
        claim = store.log(key).live_claim()
        for launcher in launchers:
            try:
                job = launcher.find(store, key) or (launcher.attach(claim.record) if claim else None)
            except ClusterUnavailable as error:  # That may be why the job went to a fallback.
                unreached = error
                continue
            if job:
                job.stop()
                stopped.append(key)
                if claim and claim.record["token"] == job.token:
                    store.log(key).fail(claim, "cancelled", "It was cancelled.")
                break
    if unreached and not stopped:
        raise unreached
    reply({"name": step.name, "stopped": stopped}, f"{step.name} {'was stopped' if stopped else 'has no job'}.")
