"""Reports: pages and charts made from artifacts."""

from marin_dagster.reports.steps import Report

__all__ = ["Report"]
