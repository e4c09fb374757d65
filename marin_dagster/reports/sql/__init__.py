"""SQL over a store. DuckDB is imported only when a query runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from marin_dagster.core import Store

if TYPE_CHECKING:
    import pyarrow as pa


def query(sql: str, store: Store | None = None) -> pa.Table:
    """All the rows of one read-only DuckDB query over the store's views. `SHOW TABLES` lists those."""
    from marin_dagster.reports.sql.statement import run_statement

    with run_statement(sql, store or Store()) as result:
        return result.batches().read_all()
