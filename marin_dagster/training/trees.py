"""Names for the arrays of a pytree, such as `layers/0/attention/query`.

A name is made of field names, dict keys and list positions only. How haliax flattens a NamedArray takes no part,
so names are the same under every version of it.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import haliax as hax
import jax
import numpy as np

from marin_dagster.core import UserError

Tree = TypeVar("Tree")


def named_nodes(tree: Any) -> dict[str, Any]:
    """Every NamedArray and every other leaf by name, in flattening order."""
    nodes: dict[str, Any] = {}
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, hax.NamedArray)):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if name in nodes:
            raise UserError(f"Two arrays would both be saved as {name}. Rename the field or dict key of one.")
        nodes[name] = node
    return nodes


def named_leaves(tree: Any) -> dict[str, Any]:
    """The same, where a NamedArray gives the raw array inside it."""
    return {name: leaf for name, node in named_nodes(tree).items() for leaf in jax.tree.leaves(node)}


def named_arrays(tree: Any) -> dict[str, Any]:
    """The leaves that are arrays or their shapes. A module may hold others, such as an activation function."""
    kinds = (jax.Array, jax.ShapeDtypeStruct, np.ndarray)
    return {name: leaf for name, leaf in named_leaves(tree).items() if isinstance(leaf, kinds)}


def with_arrays(tree: Tree, arrays: Mapping[str, Any]) -> Tree:
    """`tree` with the named leaves replaced."""
    leaves = [arrays.get(name, leaf) for name, leaf in named_leaves(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
