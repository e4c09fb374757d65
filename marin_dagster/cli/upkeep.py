"""Commands that look after a store: verify, gc, copy, pin, unpin, forget, restore, adopt and logs."""

import argparse
import sys
import time
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from marin_dagster import adoption
from marin_dagster.cli.command import Reply, add_command, add_lab_option, days, positive
from marin_dagster.cli.inspect import show_artifact
from marin_dagster.cli.lab import rebuild_damaged
from marin_dagster.cli.oneoff import build_one
from marin_dagster.cli.opening import open_lab, store_of
from marin_dagster.cli.text import counted, describe_progress, printable, size, table
from marin_dagster.core import Artifact, Store, UserError, copying
from marin_dagster.core.collect import collect
from marin_dagster.core.events import EventReader
from marin_dagster.core.holds import Holds
from marin_dagster.core.names import check_name
from marin_dagster.core.notices import Reading
from marin_dagster.core.verify import verify as verify_store


def register(commands: Any) -> None:
    parser = add_command(commands, "verify", verify)
    parser.add_argument("names", nargs="*", metavar="NAME", help="artifacts to check; default: all")
    parser.add_argument("--rebuild", action="store_true", help="build the lab's damaged steps again")
    add_lab_option(parser)

    parser = add_command(commands, "gc", gc)
    parser.add_argument("--delete", action="store_true", help="remove the files; without it, only list them")
    parser.add_argument("--older-than", type=days, default=0.0, metavar="DAYS", help="spare anything newer")

    parser = add_command(commands, "copy", copy)
    parser.add_argument("target", metavar="URL", help="the store to copy to; it is started if it is new")
    parser.add_argument("names", nargs="*", metavar="NAME", help="artifacts to copy; default: all, in every namespace")
    parser.add_argument("--without-inputs", action="store_true", help="of ancestors, copy records and no files")

    for name, handler in (("pin", pin), ("unpin", unpin), ("forget", forget), ("restore", restore)):
        add_command(commands, name, handler).add_argument("name", metavar="NAME", help="a name in the store")

    parser = add_command(commands, "adopt", adopt)
    parser.add_argument("name", metavar="NAME", help="what to call the result")
    parser.add_argument("location", metavar="PATH", help="a folder, file or URL")
    parser.add_argument(
        "--as", dest="produces", choices=adoption.KINDS, help="what they are; default: judged from the files"
    )
    parser.add_argument("--text-field", metavar="FIELD", help="holds a record's text; default: text")
    parser.add_argument("--id-field", metavar="FIELD", help="holds a record's id; default: id")

    parser = add_command(commands, "logs", logs)
    parser.add_argument("name", metavar="NAME", help="a step that has started")
    parser.add_argument("--no-follow", action="store_true", help="print what there is, and return")
    parser.add_argument("--attempt", type=positive, metavar="N", help="as `show` numbers them; default: the latest")


def verify(args: argparse.Namespace, reply: Reply) -> int:
    """Read every file in the store and compare it with its manifest."""
    lab, store = open_lab(args, args.file) if args.rebuild else (None, store_of(args, args.file))
    checked, problems = verify_store(store, args.names)
    rebuilt: list[str] = []
    if lab:
        rebuilt = rebuild_damaged(lab, store, {problem.key for problem in problems if problem.in_files})
        checked, problems = verify_store(store, args.names) if rebuilt else (checked, problems)
    lines = [f"Rebuilt {', '.join(rebuilt)}."] if rebuilt else []
    lines += [printable(f"{one.name or one.key}: {one.problem} (in {one.path})") for one in problems]
    lines.append(
        f"Checked {counted(checked, 'artifact')}: {len(problems) or 'no'} problem{'s' * (len(problems) != 1)}."
    )
    if any(problem.in_files for problem in problems):
        lines.append(
            "Those are pinned, or are not this lab's current steps. Restore the files from a copy."
            if lab
            else "Restore the files from a copy, or build those steps again with `marin-dagster verify --rebuild`."
        )
    reply({"checked": checked, "problems": [*map(asdict, problems)], "rebuilt": rebuilt}, "\n".join(lines))
    return 1 if problems else 0


def gc(args: argparse.Namespace, reply: Reply) -> None:
    """List the files that nothing needs any more, and with --delete remove them.

    It spares whatever is named, pinned, being built, being read or waiting for an eval, in any namespace.
    """
    found = collect(store_of(args), delete=args.delete, older_than=timedelta(days=args.older_than))
    total = sum(garbage.size for garbage in found)
    listed = [{field: getattr(one, field) for field in ("name", "key", "folder", "size", "reason")} for one in found]
    closing = f"Removed {size(total)}." if args.delete else f"{size(total)} would be removed. Pass --delete to do it."
    reply(
        {"deleted": args.delete, "bytes": total, "garbage": listed},
        f"{table([one.folder, size(one.size), one.reason] for one in found)}\n{closing}"
        if found
        else "Nothing to remove.",
    )


def copy(args: argparse.Namespace, reply: Reply) -> int:
    """Copy artifacts to another store, with their names, children and ancestors, and check every byte there.

    Run it again to go on after an interruption, or to send what is new.
    """

    def report(one: copying.Copied) -> None:
        if one.outcome in ("copied", "record"):
            print(f"{one.name}: {size(one.bytes) if one.outcome == 'copied' else 'its record'}", file=sys.stderr)

    source, target = store_of(args), Store(args.target, args.namespace)
    done = copying.copy(source, target, args.names, inputs=not args.without_inputs, report=report)
    outcomes = ("copied", "present", "record", "adopted", "failed")
    names = {outcome: [one.name for one in done if one.outcome == outcome] for outcome in outcomes}
    errors, total = {one.name: one.problem for one in done if one.problem}, sum(one.bytes for one in done)
    lines = [printable(f"{name} was not copied: {problem.rstrip('.')}.") for name, problem in errors.items()]
    lines += [f"{name} is adopted, so its files stay where they lie." for name in names["adopted"]]
    lines.append(
        f"Copied {counted(len(names['copied']), 'artifact')} ({size(total)}) and "
        f"{counted(len(names['record']), 'bare record')} to {target.root}. {len(names['present'])} were there already."
    )
    reply({"target": target.root.url, **names, "errors": errors, "bytes": total}, "\n".join(lines))
    return 1 if errors else 0


def pin(args: argparse.Namespace, reply: Reply) -> None:
    """Freeze a name, so that an edit gives an error and a diff instead of a rebuild."""
    store = store_of(args)
    check_name(args.name)
    with Reading(store) as reading:
        artifact = reading.find(args.name)
        store.names.pin(args.name, artifact.key)
    reply(
        {"name": args.name, "key": artifact.key, "digest": artifact.digest},
        f"Pinned {args.name} at {artifact.digest[:12]}.",
    )


def unpin(args: argparse.Namespace, reply: Reply) -> None:
    """Let a pinned name move again."""
    store = store_of(args)
    if args.name not in store.names.pins():
        raise UserError(f"{args.name!r} is not pinned. These are: {', '.join(store.names.pins()) or 'none'}.")
    store.names.pin(args.name, None)
    reply({"name": args.name}, f"Unpinned {args.name}.")


def forget(args: argparse.Namespace, reply: Reply) -> None:
    """Drop a name, so that gc may take its artifact; or have checkpoints stop waiting for the evals of that name."""
    store = store_of(args)
    check_name(args.name)
    holds = Holds(store, args.name)
    if not holds.held() and not store.names.latest(args.name):
        store.find(args.name)
        raise UserError(
            f"{args.name} is a child, and goes with its parent. Forget the parent, or set keep_checkpoints."
        )
    if store.names.latest(args.name):
        store.names.forget(args.name)
    holds.release()
    reply({"name": args.name}, f"Forgot {args.name}. Its files stay until `marin-dagster gc --delete`.")


def restore(args: argparse.Namespace, reply: Reply) -> None:
    """Bring back the artifact that a rebuild retired, after that rebuild has failed or been cancelled."""
    store = store_of(args)
    check_name(args.name)
    log = store.log(key := store.names.current(args.name) or store.find(args.name).key)
    with Reading(store) as reading:
        reading.protect([key])
        commit = log.commits()[-1]
        if problems := Artifact(store, key, commit, args.name).damage():
            raise UserError(f"{args.name} cannot be restored: {problems[0]}.")
        if not log.restore(commit):
            raise UserError(f"{args.name} has an artifact, or a job that is building one. There is nothing to restore.")
    show_artifact(store.find(args.name), reply, briefly=True)


def adopt(args: argparse.Namespace, reply: Reply) -> None:
    """Register existing data or a checkpoint as an artifact, without copying it."""
    produces = args.produces or adoption.guess_produces(args.location)
    options = {field: getattr(args, field) for field in ("text_field", "id_field") if getattr(args, field)}
    if options and produces != "documents":
        raise UserError(f"--text-field and --id-field are for documents, and {args.location} holds {produces}.")
    step = adoption.adopt(args.name, args.location, produces, **options)
    show_artifact(build_one(step, store_of(args)), reply, briefly=True)


def logs(args: argparse.Namespace, reply: Reply) -> int:
    """Print a job's log and progress, and follow it until it ends. Exits 1 if the job failed."""
    store, name = store_of(args).split(args.name)
    check_name(name)
    log = store.log(store.names.latest(name) or store.find(name).key)
    numbers = [attempt["attempt"] for attempt in log.attempts()]
    if (number := args.attempt or numbers[-1]) not in numbers:
        raise UserError(f"{args.name} has the attempts {', '.join(map(str, numbers))}, not {number}.")
    reader, events, progress_due = EventReader(log.events_folder(number)), [], 0.0
    while True:
        # Read before the events, so that an ended attempt's last ones are certain to be seen.
        attempt = log.attempts()[numbers.index(number)]
        chunk = reader.read()
        events += chunk if reply.as_json else []
        for event in [] if reply.as_json else chunk:
            if event["type"] == "log":
                reply.line(printable(event["text"]))
            elif event["time"] >= progress_due:
                progress_due = event["time"] + 5
                reply.line(describe_progress(event))
        reply.flush()
        if attempt["outcome"] != "running" or args.no_follow:
            break
        try:
            time.sleep(0.5 if store.root.is_local else 2)
        except KeyboardInterrupt:
            print(f"The job goes on. `marin-dagster cancel {name}` stops it.", file=sys.stderr)
            return 130
    # It is raised after the log has closed, and so is kept in the attempt's record.
    trace = log.read(number + 1).record.get("traceback") if attempt.get("cause") == "error" else None
    if trace and not reply.as_json:
        reply.line(printable(trace.rstrip()))
    closing = f"Attempt {number}: {attempt['outcome']}. {attempt.get('error', '')}".strip()
    closing = f"Attempt {number}: cancelled." if attempt.get("cause") == "cancelled" else closing
    claim = log.read(number).record
    closing += " It ran inline, so what it printed went to that terminal." * (claim.get("launcher") == claim["builder"])
    reply({**attempt, "events": events, "traceback": trace}, printable(closing))
    return 0 if attempt["outcome"] in ("committed", "running") else 1
