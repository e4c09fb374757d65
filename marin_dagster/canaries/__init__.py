"""Canaries: small runs that do real work on a schedule, to catch a regression before a large run does."""

from marin_dagster.canaries.canary import Canary, nightly_canaries

__all__ = ["Canary", "nightly_canaries"]
