"""Commands on a training run: fit and batch."""

import argparse
import dataclasses
import json
import os
from typing import Any

from marin_dagster.cli.command import Reply, add_command, add_lab_option, positive
from marin_dagster.cli.lab import select
from marin_dagster.cli.oneoff import reach_lab_models
from marin_dagster.cli.opening import open_lab, store_of
from marin_dagster.cli.text import size, table
from marin_dagster.core import UserError
from marin_dagster.core.devices import DEVICES
from marin_dagster.core.planner import Planner
from marin_dagster.core.references import has_references
from marin_dagster.launch.profile import find_profile
from marin_dagster.training import Train
from marin_dagster.training.hardware import OFFLINE_TPU
from marin_dagster.training.mesh import describe

_EXCERPT = 70  # Characters.


def register(commands: Any) -> None:
    parser = add_command(commands, "fit", fit)
    parser.add_argument("name", metavar="NAME", help="a Train step of the lab")
    add_lab_option(parser)
    parser.add_argument("--device", choices=list(DEVICES), help="to fit; default: that of the step's compute profile")
    parser.add_argument("--devices", type=positive, metavar="N", help="how many; for TPUs, chips")
    parser.add_argument("--estimate", action="store_true", help="do not compile")
    parser = add_command(commands, "batch", batch)
    parser.add_argument("run", metavar="RUN", help="a Train, Sft or Dpo step that has started")
    parser.add_argument("step", metavar="STEP", type=positive, help="as in its metrics, from 1")
    parser.add_argument("--score", metavar="CHECKPOINT", help="give each document's loss under it, worst first")


def fit(args: argparse.Namespace, reply: Reply) -> int:
    """Say whether a training run fits the memory of its compute profile's devices.

    Exits 1 if it does not.
    """
    os.environ.update(OFFLINE_TPU)  # Before the lab, which may import JAX.
    lab, store = open_lab(args, args.file)
    train, *others = select(lab, [args.name])
    if others or not isinstance(train, Train):
        runs = [name for name, step in lab.steps.items() if isinstance(step, Train)]
        raise UserError(f"{args.name} is not one Train step. The lab has {', '.join(runs[:10]) or 'none'}.")
    if has_references([train.model, train.tokens, train.batch_size, train.optimizer]):
        resolved = Planner(store).plan([train])[-1].resolved
        if not isinstance(resolved, Train):
            raise UserError(f"The size of {train.name} depends on an upstream result. Build its inputs first.")
        train = resolved
    profile = find_profile(lab.compute.profiles, train)
    device, count = args.device or profile.device, args.devices or profile.total_devices
    import jax

    from marin_dagster.training.fit import fit as measure

    if not device and profile.accelerator == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif not device and profile.accelerator and (profile.accelerator == "tpu" or jax.default_backend() != "gpu"):
        raise UserError(
            f"The profile {train.compute} does not say which {profile.accelerator.upper()} it has. "
            "Set its device and devices, or pass --device and --devices."
        )
    share = {**os.environ, **profile.env}.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    found = measure(
        train, device, int(count) if count else None, estimate=args.estimate, gpu_share=float(share) if share else None
    )
    needed = "more than" if found.needed_bytes is None else f"{size(found.needed_bytes)} of"
    how = "by the compiler's figures" if found.source == "compiler" else "by an ESTIMATE"
    lines = [
        f"{train.name} {'fits' if found.fits else 'does not fit'}, {how}: it needs {needed} "
        f"{size(found.available_bytes)} on each {found.device}.",
        f"Mesh {describe(found.mesh)}; remat {found.remat}; weights and optimiser take {size(found.state_bytes)}.",
        found.note,
        "" if found.fits else "Try a smaller microbatch_size, remat='full', dtype='bfloat16', or more devices.",
    ]
    reply({"name": train.name, **dataclasses.asdict(found)}, "\n".join(filter(None, lines)))
    return int(not found.fits)


def batch(args: argparse.Namespace, reply: Reply) -> None:
    """Show the documents that one step of a training run read."""
    from marin_dagster.posttraining.tuning.feed import TuningFeed
    from marin_dagster.training.batch_documents import documents, feed_plan
    from marin_dagster.training.feed import Feed, as_it_was_read

    reach_lab_models()
    store = store_of(args)
    if "examples" not in (plan := feed_plan(store, args.run)):
        rows = list(documents(Feed.reopen(plan, store), args.step, store.find(args.score) if args.score else None))
    elif args.score:
        raise UserError(f"--score is for Train steps, and {args.run} read conversations. Leave it out.")
    else:
        rows = list(TuningFeed(plan, [as_it_was_read(one, store) for one in plan["examples"]]).conversations(args.step))
    if args.score:
        rows.sort(key=lambda row: -row["loss"] * row["tokens"])
    columns = ["sequence", "cache", "source_id", "tokens", *(["loss"] if args.score else [])]
    cells = [
        [
            *(row[name] if row[name] is not None else row["id"] for name in columns),
            json.dumps(row["text"][:_EXCERPT], ensure_ascii=False),
        ]
        for row in rows
    ]
    reply(rows, table([[*(name.upper() for name in columns), "TEXT"], *cells]))
