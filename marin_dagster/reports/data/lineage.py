"""Follows receipts back through the data stages above some artifacts. It needs their records, and no files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from marin_dagster.core import Artifact, UserError

DATA = ("documents", "attributes", "tokens", "buckets")
"""What data stages produce."""

Mention = Mapping[str, str]
"""An input as a receipt has it: name, key and digest."""


@dataclass(frozen=True, eq=False)
class Node:
    artifact: Artifact
    inputs: tuple["Node", ...]
    depth: int

    @property
    def name(self) -> str:
        return self.artifact.name

    @property
    def datasets(self) -> list["Node"]:
        """The inputs whose rows it read, as against documents that it only compared them with."""
        config, found = self.artifact.config, [one for one in self.inputs if one.artifact.produces == "documents"]
        read = [digest for field, digest in config.items() if field.partition("[")[0] in ("documents", "inputs")]
        return [one for one in found if one.artifact.digest in read] or found


def require_data(name: str, produces: str) -> None:
    if produces not in DATA:
        raise UserError(f"{name} produces {produces}. Name a data stage: one that produces {', '.join(DATA)}.")


def recorded(beside: Artifact, name: str, key: str, digest: str) -> Artifact | None:
    """The newest generation of a key with this digest, whether or not it still has its files."""
    for entry in beside.store.log(key).newest_first():
        if entry.record["event"] == "committed" and entry.record["digest"] == digest:
            return Artifact(beside.store, key, entry, name)
    return None


def lineage(last: Sequence[Artifact], known: Sequence[Artifact] | None = None) -> list[Node]:
    """The artifacts and their data ancestors, inputs first.

    A receipt goes out of date when an input is built anew with an equal digest, so what has that name and digest now
    stands in for it: in `known`, or else in the store. One that has lost its name is called `name@key`.
    """
    by_name = {one.name: one for one in (*(known or ()), *last)}
    by_key = {one.key: one for one in by_name.values()}

    def named(name: str) -> Artifact | None:
        return by_name.get(name) or (last[0].store.lookup(name) if known is None else None)

    nodes: dict[str, Node] = {}
    for artifact in last:
        path = [(artifact, list[Artifact]())]
        while path:
            current, inputs = path[-1]
            if current.name in nodes:
                path.pop()
            elif inputs and all(one.name in nodes for one in inputs):
                nodes[current.name] = _node(current, [nodes[one.name] for one in inputs])
            else:
                below = {one.key for one, found in path if found} | {current.key}
                inputs += _inputs(current, named, by_key, below)
                path += [(one, []) for one in reversed(inputs)]
                if not inputs:
                    nodes[current.name] = _node(current, [])
    return sorted(nodes.values(), key=lambda node: node.depth)


def _node(artifact: Artifact, inputs: list[Node]) -> Node:
    return Node(artifact, tuple(dict.fromkeys(inputs)), 1 + max((one.depth for one in inputs), default=-1))


def _inputs(
    artifact: Artifact, named: Callable[[str], Artifact | None], by_key: Mapping[str, Artifact], below: set[str]
) -> Iterator[Artifact]:
    """`below` keeps a stage that took over its input's name from becoming its own input."""
    mention: Mention
    for mention in artifact.entry.record["receipt"]["inputs"]:
        name, key, digest = mention["name"], mention["key"], mention["digest"]
        holder = named(name)
        candidates = (one for one in (holder, by_key.get(key)) if one and one.key not in below)
        found = next((one for one in candidates if one.digest == digest), None)
        if found is None and key not in below and (found := recorded(artifact, name, key, digest)):
            found = replace(found, name=f"{name}@{key[:8]}")
        if found and found.produces in DATA:
            yield found
