"""The declarations of Transform, Filter, Annotate, HostSignals and Select."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from marin_dagster.core import Context, Files, Input, Output, UserError, placement
from marin_dagster.core.references import has_references
from marin_dagster.core.validation import require_counts
from marin_dagster.data.filters.blocks import Block
from marin_dagster.data.filters.presets import Rules, declared, expanded
from marin_dagster.data.stages.steps import Sieve, Stage, as_inputs, require_encoding
from marin_dagster.data.stages.workers import Workers


class Transform(Sieve):
    """Runs datatrove blocks over a dataset, and accounts for what they remove, change and add."""

    kind: ClassVar[str] = "transform"
    version: ClassVar[int] = 2
    deterministic: ClassVar[bool] = False
    accepts: ClassVar = {"documents": "documents"}

    documents: Input
    blocks: Rules

    def __post_init__(self) -> None:
        with _naming(self.name):
            object.__setattr__(self, "blocks", _declared(self.blocks))
        super().__post_init__()

    def check(self) -> None:
        if not self.blocks:
            raise UserError(f"{self.name}: blocks is empty. Give one or more, such as Block('PIIFormatter').")

    def build(self, ctx: Context) -> Output:
        with Workers(ctx, self.workers) as workers:
            from marin_dagster.data.filters.transform import transform

            return transform(workers, ctx.input(self.documents), expanded(self.blocks))


class Filter(Sieve):
    """Removes documents by heuristics: one set for the dataset, or a set for each value of the field `by`."""

    kind: ClassVar[str] = "filter"
    version: ClassVar[int] = 2
    accepts: ClassVar = {"documents": "documents"}

    documents: Input
    rules: Rules | Mapping[str, Rules]
    by: str = "source"
    default: Rules | None = None

    def __post_init__(self) -> None:
        with _naming(self.name):
            is_mapping = isinstance(self.rules, Mapping)
            given = self.rules if isinstance(self.rules, Mapping) else {"": self.rules}
            rules = {value: _declared(one) for value, one in given.items()}
            default = None if self.default is None else _declared(self.default)
        object.__setattr__(self, "rules", rules if is_mapping else rules[""])
        object.__setattr__(self, "default", default)
        # Nothing is known of blocks other than the presets' own.
        chains = [chain for chain in (*rules.values(), default) if isinstance(chain, tuple)]
        object.__setattr__(self, "deterministic", all(isinstance(one, str) for chain in chains for one in chain))
        super().__post_init__()

    def check(self) -> None:
        _require_names(self, "by")
        if not self.rules:
            raise UserError(f"{self.name}: rules is empty. Give a preset, such as 'web', or one for each {self.by}.")
        if not isinstance(self.rules, Mapping):
            if self.default is not None or self.by != "source":
                raise UserError(f"{self.name}: by and default go with a dict of rules, such as {{'go*': 'code'}}.")
        elif odd := [value for value in self.rules if not isinstance(value, str)]:
            raise UserError(f"{self.name}: rules has the key {odd[0]!r}. Write each value as a string, as in JSON.")

    def build(self, ctx: Context) -> Output:
        with Workers(ctx, self.workers) as workers:
            from marin_dagster.data.filters.routing import Router, filter_documents

            rules, default = (self.rules, self.default) if isinstance(self.rules, Mapping) else ({}, self.rules)
            chains = {value: expanded(one) for value, one in rules.items()}
            router = Router(ctx.name, self.by, chains, None if default is None else expanded(default))
            return filter_documents(workers, ctx.input(self.documents), router)


class Annotate(Stage):
    """Attributes from a lab's own scorer, which takes a list of texts and gives a number or a dict for each."""

    kind: ClassVar[str] = "annotate"
    version: ClassVar[int] = 1
    deterministic: ClassVar[bool] = False
    accepts: ClassVar = {"documents": "documents"}
    produces: ClassVar[str] = "attributes"

    documents: Input
    function: Callable[[list[str]], Any] | Block
    column: str = "score"
    batch_size: int = 256

    def check(self) -> None:
        if not callable(self.function) and not isinstance(self.function, Block):
            raise UserError(f"{self.name}: function is {self.function!r}. Give a function that takes a list of texts.")
        _require_names(self, "column")
        require_counts(self, "batch_size")

    def build(self, ctx: Context) -> Output:
        with Workers(ctx, self.workers) as workers:
            from marin_dagster.data.filters.scoring import Scorer, score

            function = self.function if isinstance(self.function, Block) else Block(self.function)
            scorer = Scorer(ctx.name, function, self.column, int(self.batch_size))
            return score(workers, ctx.input(self.documents), scorer)


class HostSignals(Stage):
    """Attributes from a table of hosts, such as web-graph ranks, joined by the host of each document's URL."""

    kind: ClassVar[str] = "host-signals"
    version: ClassVar[int] = 1
    accepts: ClassVar = {"documents": "documents"}
    produces: ClassVar[str] = "attributes"

    documents: Input
    table: Files | str | os.PathLike[str]
    url_field: str = "url"
    host_column: str | None = None
    reversed_hosts: bool | None = None
    columns: Sequence[str] | None = None
    parent_domains: bool = True
    """A host that the table lacks gets the values of its nearest parent domain."""
    encoding: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.table, str | os.PathLike):
            object.__setattr__(self, "table", Files(self.table))
        if isinstance(self.columns, str):
            object.__setattr__(self, "columns", (self.columns,))
        super().__post_init__()

    def check(self) -> None:
        if not isinstance(self.table, Files):
            raise UserError(f"{self.name}: table is {self.table!r}. Give a file, a folder, a glob or Files.")
        _require_names(
            self, "url_field", *(one for one in ("host_column", "encoding") if getattr(self, one) is not None)
        )
        if not isinstance(self.parent_domains, bool) or not isinstance(self.reversed_hosts, bool | None):
            raise UserError(f"{self.name}: parent_domains and reversed_hosts are True or False.")
        is_list = isinstance(self.columns, list | tuple) and {*map(type, self.columns)} == {str}
        if self.columns is not None and not is_list:
            raise UserError(f"{self.name}: columns is {self.columns!r}. Give a list of names, or None for all.")
        require_encoding(self.name, self.encoding)

    def build(self, ctx: Context) -> Output:
        with Workers(ctx, self.workers) as workers:
            from marin_dagster.data.filters.host_tables import HostTable
            from marin_dagster.data.filters.hosts import join_hosts

            assert isinstance(self.table, Files)
            table = HostTable(self.table.listing, self.host_column, self.reversed_hosts, self.columns, self.encoding)
            documents = ctx.input(self.documents)
            return join_hosts(workers, documents, table, self.url_field, parents=self.parent_domains)


class Select(Sieve):
    """Keeps the documents for which every SQL condition on their attributes and fields is true."""

    kind: ClassVar[str] = "select"
    version: ClassVar[int] = 1
    accepts: ClassVar = {"documents": "documents", "attributes": "attributes"}

    documents: Input
    where: str | Mapping[str, str]
    attributes: Input | Sequence[Input] | Mapping[str, Input] = ()
    max_removed: float | None = placement(None)

    def __post_init__(self) -> None:
        if not isinstance(self.attributes, Mapping):
            object.__setattr__(self, "attributes", as_inputs(self.attributes))
        super().__post_init__()

    def check(self) -> None:
        where = self.where if isinstance(self.where, Mapping) else {"where": self.where}
        if not where or not all(isinstance(one, str) and one.strip() for pair in where.items() for one in pair):
            raise UserError(
                f"{self.name}: where is {self.where!r}. Give a condition such as 'quality > 0.5', "
                "or a dict from the reason for a removal to the condition for staying."
            )
        given: Any = self.attributes.values() if isinstance(self.attributes, Mapping) else self.attributes
        if not isinstance(self.attributes, Mapping | list | tuple) or not all(isinstance(one, Input) for one in given):
            raise UserError(f"{self.name}: attributes must be a list or a dict of steps that produce attributes.")
        for prefix in self.attributes if isinstance(self.attributes, Mapping) else ():
            if not isinstance(prefix, str) or not prefix.isidentifier() or prefix == "extra":
                raise UserError(f"{self.name}: attributes has the key {prefix!r}. Use a plain word other than 'extra'.")

    def build(self, ctx: Context) -> Output:
        with Workers(ctx, self.workers) as workers:
            from marin_dagster.data.filters.selection import select

            given = self.attributes
            pairs = given.items() if isinstance(given, Mapping) else [("attributes", one) for one in as_inputs(given)]
            where = self.where if isinstance(self.where, Mapping) else {"where": self.where}
            return select(workers, ctx.input(self.documents), [(key, ctx.input(one)) for key, one in pairs], where)


def _declared(rules: Any) -> Any:
    """An upstream result may stand for a preset's name until it is known."""
    items = rules if isinstance(rules, list | tuple) else [rules]
    return rules if any(has_references(one) and not isinstance(one, Block) for one in items) else declared(rules)


@contextmanager
def _naming(step: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{step}: {error}") from None


def _require_names(step: Stage, *fields: str) -> None:
    for field in fields:
        if not isinstance(value := getattr(step, field), str) or not value:
            raise UserError(f"{step.name}: {field} is {value!r}. Give a name.")
