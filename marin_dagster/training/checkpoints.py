"""The checkpoint format, shared by a run's final artifact and its children.

    checkpoint.json   format, model config, compute dtype, tokenizer digest, position, the other files' sizes
    model/<name>/     one zarr3 array for each array of the model
    optimizer/<name>/ the same for the optimiser's state
    tokenizer/

A checkpoint needs no other artifact. Its digest covers all four, but not how the arrays are cut into files.
"""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any

import equinox as eqx
import jax

from marin_dagster.core import Artifact, Context, Output, StorePath, UserError
from marin_dagster.data.tokenizer import TextTokenizer
from marin_dagster.models import ModelConfig
from marin_dagster.models.base import LanguageModel
from marin_dagster.training.arrays import digest_arrays, read_arrays, write_arrays
from marin_dagster.training.folders import HEADER_FILE
from marin_dagster.training.trainer import TrainState
from marin_dagster.training.trees import named_arrays, with_arrays

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Position:
    """How far a run has come. `sequences` is where the loader goes on."""

    step: int = 0
    tokens: int = 0
    sequences: int = 0


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    model: LanguageModel
    tokenizer: TextTokenizer
    dtype: str  # The compute dtype of training, which evaluation should use too.
    step: int
    tokens: int


def write_checkpoint(
    folder: StorePath, state: TrainState, position: Position, config: ModelConfig, tokenizer: TextTokenizer, dtype: str
) -> Output:
    """Writes the files, and returns the output to commit them with."""
    header = {
        "format": FORMAT,
        "model": config.to_json(),
        "dtype": dtype,
        "tokenizer": tokenizer.digest,
        "position": asdict(position),
    }
    arrays = named_arrays(state._asdict())
    write_arrays(folder, arrays)
    tokenizer.save(folder / "tokenizer")
    # The sizes let whoever finds a copy of this folder tell whether all of it has arrived.
    sizes = {name: info.size for name, info in folder.files().items()}
    (folder / HEADER_FILE).write_text(json.dumps({**header, "files": sizes}, indent=2, sort_keys=True) + "\n")
    content = json.dumps({**header, "arrays": digest_arrays(arrays)}, sort_keys=True)
    return Output(
        content=hashlib.sha256(content.encode()).hexdigest(), result={"step": position.step, "tokens": position.tokens}
    )


def load_checkpoint(source: Artifact | StorePath) -> Checkpoint:
    """Loads the model onto the default device, from an artifact or a copy of one. No optimiser state is read."""
    header = _read_header(source)
    folder = source.path if isinstance(source, Artifact) else source
    config = ModelConfig.from_json(header["model"])
    skeleton = eqx.filter_eval_shape(config.init, key=jax.random.key(0))
    device = jax.device_put(0).sharding
    return Checkpoint(
        model=with_arrays(skeleton, read_arrays(folder / "model", named_arrays(skeleton), device)),
        tokenizer=TextTokenizer.load(folder / "tokenizer"),
        dtype=header["dtype"],
        step=header["position"]["step"],
        tokens=header["position"]["tokens"],
    )


def restore_state(
    artifact: Artifact, shapes: TrainState, sharding: jax.sharding.Sharding
) -> tuple[TrainState, Position]:
    """Reads everything that training needs to go on, onto any number of devices."""
    position = Position(**_read_header(artifact)["position"])
    tree = shapes._asdict()
    return TrainState(**with_arrays(tree, read_arrays(artifact.path, named_arrays(tree), sharding))), position


def last_whole_checkpoint(ctx: Context) -> Artifact | None:
    """The child to resume from. Damaged ones after it are retired, so that the run can write them again."""
    for child in sorted(ctx.children(), key=lambda child: child.result["step"], reverse=True):
        damage = child.damage()
        if not damage:
            return child
        reason = "; ".join(damage[:3]) + (f"; and {len(damage) - 3} more" if len(damage) > 3 else "")
        print(f"WARNING: {child.name} is damaged, so it is retired and an earlier state is used: {reason}")
        child.retire(reason)
    return None


def _read_header(artifact: Artifact | StorePath) -> dict[str, Any]:
    folder = artifact.path if isinstance(artifact, Artifact) else artifact
    if isinstance(artifact, Artifact) and HEADER_FILE not in artifact.files:
        raise UserError(f"{artifact.name} is not a checkpoint. Name a Train step or one of its checkpoints.")
    try:
        header = json.loads((folder / HEADER_FILE).read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise UserError(
            f"{HEADER_FILE} of {artifact.name} is missing or damaged. Run `marin-dagster verify`."
        ) from error
    if header["format"] != FORMAT:
        raise UserError(
            f"{artifact.name} has checkpoint format {header['format']}, and this version reads format {FORMAT}. "
            "Upgrade marin-dagster."
        )
    return header
