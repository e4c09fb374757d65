"""Commands on evidence: audit and receipts."""

import argparse
import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from marin_dagster.cli.command import Reply, add_command, add_lab_option, size
from marin_dagster.cli.lab import select
from marin_dagster.cli.nearby import DEFINITIONS
from marin_dagster.cli.opening import open_lab, store_of
from marin_dagster.cli.output import add_output_options, writing_out
from marin_dagster.cli.text import table
from marin_dagster.core import UserError


def register(commands: Any) -> None:
    parser = add_command(commands, "audit", audit)
    parser.add_argument("selection", nargs="*", metavar="SELECTION", help="names or patterns; default: every claim")
    where = parser.add_mutually_exclusive_group()
    add_lab_option(where, "the lab's definitions, or its folder; default: ./definitions.py, else the store's names")
    where.add_argument("--stored", action="store_true", help="audit the store's names, whatever is declared")
    parser.add_argument("--as-built", action="store_true", help="audit each claim for the source in its receipt")
    parser.add_argument("--device", help="demand a platform such as gpu, or a device such as h100, of every claim")
    parser.add_argument(
        "--max-file-bytes", type=size, metavar="SIZE", help="check larger files by size alone, as in 100MB"
    )
    parser.add_argument("--strict", action="store_true", help="accept nothing that was skipped or not recomputed")
    parser = add_command(commands, "receipts", receipts)
    parser.add_argument("selection", nargs="*", metavar="SELECTION", help="names or patterns; default: all")
    add_output_options(parser, "where to write them; default: standard output")


def audit(args: argparse.Namespace, reply: Reply) -> int:
    """Check receipts against their files, and list each claim as accepted, failed, missing or deferred.

    Exits 1 if any claim has failed or is missing.
    """
    from marin_dagster.studies.audit.auditing import audit_steps, audit_store
    from marin_dagster.studies.audit.checks.findings import STATUSES
    from marin_dagster.studies.audit.claims import claiming

    options = {
        "as_built": args.as_built,
        "device": args.device,
        "max_file_bytes": args.max_file_bytes,
        "strict": args.strict,
    }
    if is_declared := not args.stored and bool(args.file or Path(DEFINITIONS).exists()):
        lab, store = open_lab(args, args.file)
        steps = select(lab, args.selection) if args.selection else claiming(lab.steps.values())
        findings = audit_steps(steps, store, **options)
    else:
        findings = audit_store(store_of(args, args.file), args.selection, **options)
    if not findings:
        raise UserError(
            f"There is no claim among the {'declarations' if is_declared else 'names in the store'}: no training, "
            "scores, experiment, gate or required device. Name the steps to audit, or give '*' for all."
        )

    counted = Counter(finding.status for finding in findings)
    counts = {status: counted[status] for status in STATUSES}
    rows = []
    for one in findings:
        rows += [[one.status, one.name, one.reason], *(["", "", f"note: {note}"] for note in one.notes)]
    closing = ", ".join(f"{count} {status}" for status, count in counts.items()) + "."
    if any("for other source" in problem for one in findings for problem in one.problems):
        closing += " `run NAME --rebuild` gives a receipt for the present source, and --as-built audits the old one."
    document = {
        "of": "declarations" if is_declared else "store",
        "source": "as built" if args.as_built else "present",
        "counts": counts,
        "claims": [asdict(finding) for finding in findings],
    }
    reply(document, f"{table(rows)}\n{closing}")
    return 1 if counts["failed"] or counts["missing"] else 0


def receipts(args: argparse.Namespace, reply: Reply) -> None:
    """Export receipts, with those of their ancestors, as JSON with no secrets, hosts, users or private paths."""
    from marin_dagster.studies.audit.export import export_receipts

    document = export_receipts(store := store_of(args), args.selection)
    text, count = json.dumps(document, indent=1), len(document["receipts"])
    if args.out is None:
        reply(document, text)
        return
    with writing_out(args, store) as path:
        path.write_text(text + "\n")
    reply({"path": str(args.out), "receipts": count}, f"Wrote {count} receipt{'s' * (count != 1)} to {args.out}.")
