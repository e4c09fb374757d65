import subprocess
import sys

import dagster as dg
import pytest
from dagster._core.definitions.data_version import CachingStaleStatusResolver

from marin_dagster import ComputeResource, StoreResource, UserError, build_definitions
from marin_dagster.orchestration.reporting import asset_key
from tests.kinds import join, write
from tests.shell import ROOT


@pytest.fixture
def instance(tmp_path):
    with dg.DagsterInstance.ephemeral(str(tmp_path), settings={"telemetry": {"enabled": False}}) as instance:
        yield instance


def define(store, *steps):
    return build_definitions(steps, resources={"store": StoreResource(url=store.root.url)})


def materialize(defs, instance, *names):
    result = defs.resolve_implicit_global_asset_job_def().execute_in_process(
        instance=instance, asset_selection=[asset_key(name) for name in names] or None
    )
    events = [event.materialization for event in result.get_asset_materialization_events()]
    return {event.asset_key.to_user_string(): event for event in events}


def stale(defs, instance):
    """What Dagster itself would flag. The tags that it reads are not public, hence this test of them."""
    from dagster._core.loader import LoadingContextForTest

    graph = defs.resolve_asset_graph()
    resolver = CachingStaleStatusResolver(instance, graph, LoadingContextForTest(instance))
    return {key.to_user_string() for key in graph.get_all_asset_keys() if resolver.get_status(key).value != "FRESH"}


def chain(text="a"):
    return join("data/last", parts=[join("data/middle", parts=[write("first", text=text)])])


def test_an_asset_builds_its_missing_ancestors_and_none_shows_as_stale(store, instance):
    defs = define(store, chain())
    events = materialize(defs, instance, "data/last")
    assert list(events) == ["first", "data/middle", "data/last"]
    for name, event in events.items():
        assert event.tags["dagster/data_version"] == event.metadata["digest"].value == store.find(name).digest
        assert event.metadata["status"].value == "built"
    assert stale(defs, instance) == set()
    assert stale(define(store, chain("b")), instance) == set(events)


def test_a_hit_is_still_a_materialization(store, instance):
    defs = define(store, write("only"))
    materialize(defs, instance)
    assert materialize(defs, instance)["only"].metadata["status"].value == "reused"
    assert len(store.find("only").receipt["attempts"]) == 1


def test_names_that_dagster_would_confuse_or_refuse_keep_their_edges(store, instance):
    names = ["a-b", "a_b", "a.b", "a/b", "config", "input", "class"]
    defs = define(store, join("output", parts=[write(name, text=name) for name in names]))
    assert defs.resolve_asset_graph().get(asset_key("output")).parent_keys == set(map(asset_key, names))
    dg.Definitions.validate_loadable(defs)


def test_wrong_resources_are_explained():
    with pytest.raises(UserError, match="must be a StoreResource"):
        build_definitions([write("a")], resources={"store": "s3://bucket"})
    with pytest.raises(UserError, match="must be a Profile"):
        ComputeResource(profiles={"gpu": "h100"})
    with pytest.raises(UserError, match="is a kind of step"):
        build_definitions([write])


def test_the_lab_loads_without_heavy_libraries_the_network_or_the_store(tmp_path):
    program = """
import socket, sys
def refuse(*args): raise AssertionError("network")
socket.socket.connect = socket.getaddrinfo = refuse
import marin_dagster
assert "dagster" not in sys.modules
import dagster, definitions
dagster.Definitions.validate_loadable(definitions.defs)
print(sorted({"jax", "datatrove", "lm_eval", "torch", "polars", "pyarrow", "tokenizers"} & set(sys.modules)))
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env={"PYTHONPATH": ROOT}, capture_output=True, text=True
    )
    assert done.stdout == "[]\n", done.stderr
    assert list(tmp_path.iterdir()) == []


def test_training_imports_neither_dagster_nor_polars():
    program = "import sys, marin_dagster.training.loop; print({'dagster', 'polars'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
