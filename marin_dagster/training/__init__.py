"""Pretraining: the `Train` step and its optimisers. Importing this package imports no JAX."""

from marin_dagster.training.heuristics import RunSize
from marin_dagster.training.optimizers import AdamH, MuonH, Optimizer
from marin_dagster.training.train import Train

__all__ = ["AdamH", "MuonH", "Optimizer", "RunSize", "Train"]
