"""The export command."""

import argparse
import shutil
import sys
import uuid
from pathlib import Path, PurePath
from typing import Any

from marin_dagster.cli.command import Reply, add_command, positive_size
from marin_dagster.cli.inspect import show_artifact
from marin_dagster.cli.oneoff import build_one, model_named, name_part, reach_lab_models
from marin_dagster.cli.opening import store_of
from marin_dagster.core import Artifact, Store, UserError
from marin_dagster.core.notices import Reading
from marin_dagster.inference.export.steps import DTYPES, SHARD_BYTES, Export


def register(commands: Any) -> None:
    add = add_command(commands, "export", export).add_argument
    add("model", metavar="MODEL", help="an artifact's name, a checkpoint's or Hugging Face folder, or a hub id")
    add("--name", help="what to call the result; default: export/MODEL, and the dtype unless it is float32")
    add("--dtype", choices=DTYPES, default="float32", help="of the weights; default: float32, which loses nothing")
    add(
        "--shard-bytes",
        type=positive_size,
        default=SHARD_BYTES,
        metavar="SIZE",
        help="of each weights file, as in 500MB; default: 2GB",
    )
    add("--out", metavar="DIR", help="also copy it to this new or empty folder")


def export(args: argparse.Namespace, reply: Reply) -> None:
    """Write a model in Hugging Face format, with its tokenizer, chat template and stop tokens."""
    reach_lab_models()
    store = store_of(args)
    target = None if args.out is None else _free_folder(args.out, store)
    model = model_named(args.model, store)
    name = f"export/{name_part(PurePath(model).name if isinstance(model, str) else model.name)}"
    name = args.name or (name if args.dtype == "float32" else f"{name}-{args.dtype}")
    if args.name and store.exists() and (taken := store.lookup(name)) and taken.kind != Export.kind:
        raise UserError(f"{name} is the name of a {taken.kind} artifact. Give the export a --name of its own.")
    artifact = build_one(Export(name, model=model, dtype=args.dtype, shard_bytes=args.shard_bytes), store)
    if target:
        with Reading(store) as reading:
            reading.protect([artifact.key])
            _copy(artifact, target)
        print(f"Copied to {target}.", file=sys.stderr)
    show_artifact(artifact, reply, briefly=True)


def _free_folder(text: str, store: Store) -> Path:
    if "://" in text or not text:
        raise UserError(f"--out takes a local folder, not {text!r}.")
    target = Path(text).expanduser().resolve()
    if store.root.is_local and target.is_relative_to(store.root.local.resolve()):
        raise UserError(f"{text} is inside the store. Name a folder elsewhere.")
    if target == Path.cwd() or (target.exists() and (not target.is_dir() or any(target.iterdir()))):
        raise UserError(f"{text} is in use. Name a new or empty folder.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"The folder {target.parent} cannot be made: {error.strerror}. Name another.") from None
    return target


def _copy(artifact: Artifact, target: Path) -> None:
    """The folder appears whole or not at all."""
    staged = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        for name in artifact.files:
            (artifact.path / name).download(staged / name)
        staged.rename(target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
