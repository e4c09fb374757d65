"""Tells a lab's own code from installed code, and hashes lab modules from their files without importing them."""

import ast
import functools
import importlib.machinery
import importlib.util
import pkgutil
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from marin_dagster.core.syntax import dotted_names, hash_syntax, source_file

LIBRARY = ("marin_dagster", "marin_kernels")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def is_library(module: str) -> bool:
    return module.partition(".")[0] in LIBRARY


@functools.cache
def _installed_folders() -> tuple[Path, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    return tuple(Path(folder).resolve() for folder in [*folders, *site.getsitepackages(), site.getusersitepackages()])


@functools.lru_cache(maxsize=4096)
def _is_installed(filename: str) -> bool:
    path = Path(filename).resolve()
    return "site-packages" in path.parts or any(path.is_relative_to(folder) for folder in _installed_folders())


def locate(module: str) -> str | None:
    """A module's file, or a namespace package's folder. Nothing is imported to find it."""
    if loaded := sys.modules.get(module):
        return getattr(loaded, "__file__", None) or next(iter(getattr(loaded, "__path__", ())), None)
    parent, _, last = module.rpartition(".")
    if not parent:
        spec = importlib.util.find_spec(module) if module else None
    elif (above := locate(parent)) and (above.endswith("__init__.py") or Path(above).is_dir()):
        folder = Path(above) if Path(above).is_dir() else Path(above).parent
        spec = importlib.machinery.PathFinder.find_spec(last, [str(folder)])
    else:
        return None
    if spec is None:
        return None
    return spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)


def submodules(package: str) -> list[str]:
    """Every module below a package, whether or not this process has loaded it."""
    found = pkgutil.iter_modules(getattr(sys.modules.get(package), "__path__", ()), f"{package}.")
    return [name for one in sorted(found, key=lambda one: one.name) for name in (one.name, *submodules(one.name))]


def search_root(module: str | None) -> Path | None:
    """The folder that a loaded module's top-level package lies in."""
    if not module or not (filename := getattr(sys.modules.get(module), "__file__", None)):
        return None
    return Path(filename).absolute().parents[module.count(".") + filename.endswith("__init__.py")]


def is_lab(module: str | None, own_package: str = "") -> bool:
    """Lab code is whatever is not installed, and also `own_package` wherever that lies."""
    if not module or is_library(module):
        return False
    top = module.partition(".")[0]
    if top in ("__main__", "__mp_main__", own_package):
        return True
    filename = locate(module)
    if filename is None:
        # Code loaded from a file under a made-up name, or built into the interpreter.
        return module not in sys.modules and top not in sys.stdlib_module_names and locate(top) is None
    return not _is_installed(filename)


def imports_in(node: ast.AST, package: str) -> Iterator[tuple[str, str | None]]:
    """(module, name) for each import below `node`; the name is None where the whole module is taken."""
    for child in ast.walk(node):
        if isinstance(child, ast.Import):
            for parts in (alias.name.split(".") for alias in child.names):
                yield from ((".".join(parts[:length]), None) for length in range(1, len(parts) + 1))
        elif isinstance(child, ast.ImportFrom) and (package or not child.level):
            module = importlib.util.resolve_name("." * child.level + (child.module or ""), package)
            for alias in child.names:
                yield module, None if alias.name == "*" else alias.name
                if alias.name != "*" and locate(f"{module}.{alias.name}"):
                    yield f"{module}.{alias.name}", None


class Slice(NamedTuple):
    hash: str
    imports: list[tuple[str, str | None]]
    filename: str
    text: str


def module_slice(module: str, name: str | None) -> Slice | None:
    """The hash of what `name` needs from a module's file (all of it, for None), and the imports in that part.

    Undecorated functions and classes count only if something that counts names them. Other statements all count.
    """
    filename = locate(module)
    file = source_file(filename, reread=module not in sys.modules) if filename and filename.endswith(".py") else None
    if file is None:
        return None
    body = file.tree.body
    optional = [node for node in body if name and isinstance(node, _DEFINITIONS) and not node.decorator_list]
    kept = {node for node in body if node not in optional}
    while True:
        named = {name, *(chain[0] for node in kept for chain in dotted_names(node))}
        if not (more := [node for node in optional if node not in kept and node.name in named]):
            break
        kept.update(more)
    nodes = [node for node in body if node in kept]
    package = module if file.filename.endswith("__init__.py") else module.rpartition(".")[0]
    imports = [found for node in nodes for found in imports_in(node, package)]
    return Slice(hash_syntax(*nodes), imports, file.filename, file.text)
