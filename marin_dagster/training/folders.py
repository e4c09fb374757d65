"""Recognises a checkpoint that another program has put in a folder, and tells whether all of it has arrived."""

import json
import re
from dataclasses import dataclass
from typing import Any

from marin_dagster.core import StorePath

HEADER_FILE = "checkpoint.json"
_UNFINISHED = re.compile(r"\.(tmp|temp|part|partial|incomplete|crdownload|filepart)$|(^|/)\.[^/]+\.\w{6}$")
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


class Incomplete(Exception):
    """A folder is not a whole checkpoint, or not yet. The message says what it lacks."""


@dataclass(frozen=True)
class Progress:
    step: int | None
    tokens: int | None


def inspect_folder(folder: StorePath) -> Progress:
    """How far the checkpoint in our own or Hugging Face's format had trained. It reads headers only."""
    sizes = {name: info.size for name, info in folder.files().items()}
    if partial := [name for name in sizes if _UNFINISHED.search(name)]:
        raise Incomplete(f"{partial[0]} is still being written")
    try:
        return _our_own(folder, sizes) if HEADER_FILE in sizes else _hugging_face(folder, sizes)
    except (AttributeError, KeyError, TypeError) as error:
        raise Incomplete(f"its JSON files are not those of a checkpoint ({error!r})") from None


def _our_own(folder: StorePath, sizes: dict[str, int]) -> Progress:
    header = _json(folder, HEADER_FILE)
    for name, size in header["files"].items():
        if sizes.get(name) != size:
            raise Incomplete(f"{name} is missing or cut short")
    return Progress(header["position"]["step"], header["position"]["total_tokens"])


def _hugging_face(folder: StorePath, sizes: dict[str, int]) -> Progress:
    documents = {name: _json(folder, name) for name in {"config.json", *sizes} if re.fullmatch(r"[^/]+\.json", name)}
    index = documents.get("model.safetensors.index.json")
    for name in sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]:
        if name not in sizes or _declared_size(folder / name) != sizes[name]:
            raise Incomplete(f"{name} is missing or cut short")
    state = documents.get("trainer_state.json", {})
    numbers = re.findall(r"\d+", folder.name)
    step = state.get("global_step") or (int(numbers[-1]) if numbers else None)
    return Progress(step, state.get("num_input_tokens_seen") or None)


def _json(folder: StorePath, name: str) -> Any:
    try:
        return json.loads((folder / name).read_bytes())
    except (FileNotFoundError, ValueError):
        raise Incomplete(f"{name} is missing or cut short") from None


def _declared_size(path: StorePath) -> int | None:
    """A safetensors file is 8 bytes of length, a JSON header of that length, and the tensors that it locates."""
    length = int.from_bytes(path.read_range(0, 8), "little")
    try:
        header = json.loads(path.read_range(8, 8 + min(length, _LONGEST_HEADER)))
    except ValueError:
        return None
    ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
    return 8 + length + max(ends, default=0)
