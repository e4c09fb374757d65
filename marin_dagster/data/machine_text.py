"""A small corpus of real text that comes with any Python installation, so the quickstart downloads none."""

import ast
import email
import importlib.util
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, Literal

from marin_dagster.core import Context, Files, Output, Step, UserError
from marin_dagster.data.splitting import split_text

# Short documents give even a 1% holdout text from several modules.
_DOCUMENT_BYTES = 4096


class MachineText(Step):
    """Takes one kind of text from this machine's Python: code, docstrings or package descriptions."""

    kind: ClassVar[str] = "machine-text"
    version: ClassVar[int] = 1
    stage: ClassVar[str] = "data"
    deterministic: ClassVar[bool] = True
    produces: ClassVar[str] = "documents"

    source: Files
    domain: Literal["code", "docstrings", "packages"]

    def build(self, ctx: Context) -> Output:
        from marin_dagster.data.document_writer import dataset_output, write_rows
        from marin_dagster.data.rows import Removed, Row, new_row

        extract = {"code": _code, "docstrings": _docstrings, "packages": _description}[self.domain]

        def rows() -> Iterator[Row | Removed]:
            for done, file in enumerate(self.source.listing, 1):
                try:
                    text = extract(file.path.read_bytes())
                except (SyntaxError, ValueError):
                    # Nobody chose these files, so one that is broken is counted instead of stopping the quickstart.
                    yield Removed(Row("", file.name, "", "{}", ""), "unreadable")
                    continue
                for number, piece in enumerate(split_text([text], _DOCUMENT_BYTES), 1):
                    yield new_row(piece, f"{file.name}#{number}")
                ctx.progress(done, len(self.source.listing), unit="files")

        output = dataset_output(ctx, [write_rows(ctx.out, rows())])
        if output.result["documents"] == 0:
            raise UserError(f"This Python installation has no text for {ctx.name}. Pass your own with --data DIR.")
        return output


def machine_corpus() -> dict[str, Step]:
    """A step that produces documents for each of the domains "code", "docstrings" and "packages"."""
    # Top-level modules only: that leaves out tests, site-packages and generated files such as _sysconfigdata.
    modules = Files(str(Path(sysconfig.get_path("stdlib")) / "[a-z]*.py"))
    packages = Files(str(_site_packages() / "*.dist-info" / "METADATA"))
    return {
        "code": MachineText(name="quickstart/code-raw", source=modules, domain="code"),
        "docstrings": MachineText(name="quickstart/docstrings-raw", source=modules, domain="docstrings"),
        "packages": MachineText(name="quickstart/packages-raw", source=packages, domain="packages"),
    }


def _site_packages() -> Path:
    """Where our dependencies lie, which under `pip install --user` is not the interpreter's own folder."""
    spec = importlib.util.find_spec("datatrove")
    return Path(spec.origin).parents[1] if spec and spec.origin else Path(sysconfig.get_path("purelib"))


def _code(raw: bytes) -> str:
    source = importlib.util.decode_source(raw)  # Honours PEP 263 declarations.
    lines = source.encode().splitlines(keepends=True)  # The parser counts columns in UTF-8 bytes.
    for statement, _, is_whole_body in reversed(list(_find_docstrings(ast.parse(source)))):
        first, last = statement.lineno - 1, (statement.end_lineno or statement.lineno) - 1
        before, after = lines[first][: statement.col_offset], lines[last][statement.end_col_offset :]
        needed = is_whole_body or (before + after).strip()
        lines[first : last + 1] = [before + b"pass" + after] if needed else []
    return b"".join(lines).decode()


def _docstrings(raw: bytes) -> str:
    texts = [text for _, text, _ in _find_docstrings(ast.parse(importlib.util.decode_source(raw)))]
    return "\n\n".join(texts).encode(errors="backslashreplace").decode()  # An escape can spell a lone surrogate.


def _find_docstrings(node: ast.AST) -> Iterator[tuple[ast.stmt, str, bool]]:
    """In source order: each docstring's statement and text, and whether it is all that its body holds."""
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        text = ast.get_docstring(node)
        if text is not None:
            yield node.body[0], text, len(node.body) == 1 and not isinstance(node, ast.Module)
    # Expressions hold no docstrings, and are most of the tree.
    for block in ("body", "handlers", "cases", "orelse", "finalbody"):
        for child in getattr(node, block, ()):
            yield from _find_docstrings(child)


def _description(raw: bytes) -> str:
    metadata = email.message_from_string(raw.decode().replace("\r\n", "\n"))
    if re.sub(r"[-_.]+", "-", metadata.get("Name", "")).lower() == "marin-dagster":
        return ""
    return str(metadata.get_payload() or metadata.get("Description", ""))
