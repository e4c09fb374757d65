"""Writes a Hugging Face folder as a checkpoint, holding one weight in memory at a time."""

from dataclasses import replace

from marin_dagster.core import Artifact, Context, Files, HubFiles, Output, StorePath
from marin_dagster.data.tokenizer import TextTokenizer
from marin_dagster.models.hf import HfFolder
from marin_dagster.models.sources import local_folder
from marin_dagster.training.arrays import HostArray, hash_blocks, write_arrays
from marin_dagster.training.checkpoints import Description, Position


def convert(source: Artifact | Files | HubFiles, ctx: Context) -> Output:
    folder = local_folder(source, ctx.scratch)
    found, tokenizer = HfFolder(folder), TextTokenizer.load(StorePath(folder))
    config, names = found.blank.config, list(found.blank.weights())
    hashes: dict[str, str] = {}
    for done, name in enumerate(names, start=1):
        arrays = {"model/" + name.replace(".", "/"): HostArray.of(found.read(name))}
        write_arrays(ctx.out, arrays)
        hashes |= hash_blocks(ctx.out, arrays)
        ctx.progress(done, len(names), unit="weights")
    output = Description(config=config, tokenizer=tokenizer, dtype="float32", position=Position()).write(
        ctx.out, hashes
    )
    return replace(
        output, result={**output.result, "model": config.to_json()}, metrics={"parameters": config.parameter_count()}
    )
