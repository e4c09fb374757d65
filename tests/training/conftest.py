from types import SimpleNamespace

import pytest

from marin_dagster import launch
from marin_dagster.core import Store
from tests.training.lab import bigram_run, grug_run, token_cache


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A store whose artifacts tests only read."""
    folder = tmp_path_factory.mktemp("finished")
    store = Store(folder / "store")
    return SimpleNamespace(folder=folder, store=store, build=lambda step: launch.build(step, store, inline=True))


@pytest.fixture(scope="session")
def tokens(finished):
    return token_cache(finished.folder)


@pytest.fixture(scope="session")
def unbroken_grug(finished, tokens):
    return finished.build(grug_run(tokens))


@pytest.fixture(scope="session")
def unbroken_bigram(finished, tokens):
    return finished.build(bigram_run(tokens))
