import os
import shutil
import time

import pytest

import marin_dagster as md
from marin_dagster import Files, Store, Stored, UserError, plan, run
from marin_dagster.core import hashing
from tests.kinds import actions, echo, gated, join, read, write


def chain(text="a", nonce=0, suffix="", first="first"):
    top = write(first, text=text, nonce=nonce)
    return join("last", parts=[join("middle", parts=[top], suffix=suffix)])


def built(step, store):
    return [outcome.step.name for outcome in run([step], store, inline=True) if outcome.status == "built"]


def reasons(step, store):
    return {decision.name: decision.reason for decision in plan([step], store)}


def test_a_plan_writes_nothing(store):
    assert actions(plan([chain()], store)) == {"first": "build", "middle": "depends", "last": "depends"}
    assert not store.root.exists()


def test_a_second_run_builds_nothing(any_store):
    assert built(chain(), any_store) == ["first", "middle", "last"]
    assert built(chain(), any_store) == []
    assert built(chain(), Store(any_store.root.url + "//")) == []


def test_a_moved_store_is_reused(store, tmp_path):
    built(chain(), store)
    shutil.move(store.root, tmp_path / "elsewhere")
    moved = Store(tmp_path / "elsewhere")
    assert built(chain(), moved) == []
    assert (moved.find("last").path / "text.txt").read_text() == "a"


def test_renaming_a_step_builds_nothing(store):
    built(chain(), store)
    assert built(chain(first="renamed"), store) == []
    assert store.find("renamed").digest == store.find("first").digest


def test_the_plan_names_the_field_and_then_the_input(store):
    built(chain(), store)
    assert actions(plan([chain(suffix="!")], store)) == {"first": "reuse", "middle": "build", "last": "depends"}
    assert reasons(chain(suffix="!"), store)["middle"] == "suffix changed: '' -> '!'"
    built(chain(suffix="!").parents[0], store)
    assert reasons(chain(suffix="!"), store)["last"].startswith("input middle changed: digest ")


def test_an_equal_digest_stops_the_rebuild(store):
    built(chain(), store)
    assert built(chain(nonce=1), store) == ["first"]


def test_going_back_to_an_old_config_reuses_it_and_the_name_keeps_its_history(store):
    for text in ("a", "b"):
        built(chain(text), store)
    assert built(chain("a"), store) == []
    keys = [entry.record["key"] for entry in store.names.history("last") if entry.record["event"] == "moved"]
    assert keys[0] == keys[2] != keys[1]


def test_namespaces_share_keys_but_not_names(store):
    alice, bob = store.in_namespace("alice"), store.in_namespace("bob")
    built(chain("a"), alice)
    assert built(chain("a", suffix="!"), bob) == ["middle", "last"]
    assert alice.find("last").digest != bob.find("last").digest
    assert bob.find("alice:last").digest == alice.find("last").digest
    assert md.build(join("both", parts=[Stored("alice:last"), Stored("last")]), bob, inline=True).size == 3


def test_a_finished_step_needs_none_of_its_ancestors_files(store):
    built(chain(), store)
    shutil.rmtree(store.find("first").path)
    store.find("middle").retire("collected")
    assert built(chain(), store) == []


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(b"b"), lambda path: path.fs.rm(path.path)])
def test_a_damaged_input_is_rebuilt_as_a_new_generation_and_never_consumed(any_store, harm):
    built(chain(), any_store)
    harm(any_store.find("first").path / "text.txt")
    assert "damaged: text.txt" in reasons(chain(suffix="!"), any_store)["first"]
    assert built(chain(suffix="!"), any_store) == ["first", "middle", "last"]
    assert (any_store.find("last").path / "text.txt").read_text() == "a!"
    first = any_store.find("first")
    assert [attempt["generation"] for attempt in first.receipt["attempts"]] == [1, 2]


def test_a_damaged_artifact_given_directly_is_refused(build):
    artifact = build(write("a"))
    (artifact.path / "text.txt").write_text("jello")
    with pytest.raises(UserError, match=r"input a is damaged: text\.txt has changed"):
        build(join("b", parts=[artifact]))


def test_keys_below_a_lost_step_that_is_not_deterministic_wait_for_it(store, tmp_path):
    (tmp_path / "in.txt").write_text("x")
    top = read("top", source=Files(tmp_path / "in.txt"))
    below = join("below", parts=[top])
    built(below, store)
    shutil.rmtree(store.find("top").path)
    assert actions(plan([top, below], store)) == {"top": "build", "below": "depends"}


@pytest.mark.parametrize(("text", "expected"), [("a", ["setting"]), ("b", ["setting", "model", "scores"])])
def test_lost_files_are_rebuilt_only_once_a_step_turns_out_to_need_them(store, text, expected):
    def graph(**setting):
        return join("scores", parts=[write("model"), write("setting", **setting)])

    built(graph(text="a"), store)
    shutil.rmtree(store.find("model").path)
    assert sorted(built(graph(text=text, nonce=1), store)) == sorted(expected)


def test_a_function_that_fails_on_a_result_fails_its_own_step_only(store):
    bad = echo("bad", value=write("top").result("length").map(lambda n: n["x"]))
    outcomes = {outcome.step.name: outcome for outcome in run([bad, write("good", text="g")], store)}
    assert "test_plan.py, line" in outcomes["bad"].error
    assert outcomes["good"].status == "built"


def test_config_can_refer_to_a_result(store):
    def follower(text):
        return echo("follower", value={"n": write("top", text=text).result("length").map(lambda n: 2 * n)})

    assert actions(plan([follower("abc")], store))["follower"] == "depends"
    assert md.build(follower("abc"), store, inline=True).result == {"value": {"n": 6}}
    assert built(follower("xyz"), store) == ["top"]
    assert built(echo("typed", value={"n": 6}), store) == []
    with pytest.raises(UserError, match=r"has no 'width'\. It has 'length'"):
        plan([echo("x", value=write("top", text="abc").result("width"))], store)
    with pytest.raises(UserError, match="not known while steps are being declared"):
        bool(write("top").result("length"))


def test_a_child_is_an_input(store, tmp_path):
    (tmp_path / "open").touch()
    parent = gated("parent", gate=str(tmp_path))
    assert built(join("user", parts=[parent.child("early")]), store) == ["parent", "user"]
    assert (store.find("user").path / "text.txt").read_text() == "early"
    assert [artifact.name for artifact in store.artifacts()] == ["parent", "parent/early", "user"]
    late = plan([join("user", parts=[parent.child("late")])], store)[-1]
    assert (late.action, late.reason) == ("blocked", "parent finished without committing 'late'. It has early")


def test_two_steps_share_a_name_only_if_they_are_the_same(store):
    assert len(plan([write("a"), write("a")], store)) == 1
    with pytest.raises(UserError, match="Two different steps are named 'a'"):
        plan([write("a"), write("a", text="other")], store)


def test_a_very_deep_graph_can_be_planned(store):
    step = write("0")
    for depth in range(1, 3000):
        step = join(str(depth), parts=[step])
    assert len(plan([step], store)) == 3000


class TestOutsideData:
    @pytest.fixture
    def folder(self, tmp_path):
        (tmp_path / "data [1]/deep").mkdir(parents=True)
        (tmp_path / "data [1]/a.txt").write_text("a" * 300_000)
        (tmp_path / "data [1]/deep/b.txt").write_text("b")
        return tmp_path / "data [1]"

    def test_touching_moving_and_litter_rebuild_nothing(self, folder, store):
        built(read("r", source=Files(folder)), store)
        (folder / "a.txt").touch()
        (folder / ".DS_Store").write_text("litter")
        (folder / "deep/loop").symlink_to("..")
        moved = folder.rename(folder.with_name("moved"))
        assert built(read("r", source=Files(moved)), store) == []

    def test_one_changed_byte_is_noticed_even_with_its_time_restored(self, folder, store, monkeypatch):
        monkeypatch.setattr(hashing, "_SETTLED_NS", 0)
        step, file = read("r", source=Files(folder)), folder / "a.txt"
        built(step, store)
        before = file.stat()
        time.sleep(0.02)
        with file.open("r+") as handle:
            handle.write("A")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert reasons(step, store) == {"r": "source changed: a.txt"}

    def test_a_large_file_is_read_once(self, folder, monkeypatch):
        monkeypatch.setattr(hashing, "_SETTLED_NS", 0)
        identity = Files(folder / "a.txt").identity()
        monkeypatch.setattr(hashing, "hash_file", None)
        assert Files(folder / "a.txt").identity() == identity

    def test_globs_and_objects(self, folder, any_store):
        (any_store.root / "raw").upload(folder)
        raw = (any_store.root / "raw").url
        names = lambda location: [file.name for file in Files(location).listing]  # noqa: E731
        assert names(raw) == names(f"{raw}/**/*.txt") == names(f"{raw}/*") == ["a.txt", "deep/b.txt"]
        assert names(f"{raw}/*.txt") == names(f"{raw}/a.txt") == ["a.txt"]
        built(read("r", source=Files(raw)), any_store)
        (any_store.root / "raw/deep/b.txt").write_text("c")
        assert reasons(read("r", source=Files(raw)), any_store) == {"r": "source changed: deep/b.txt"}

    def test_a_pinned_source_can_be_deleted_but_not_changed(self, folder, store):
        pin = Files(folder).identity()
        built(read("r", source=Files(folder)), store)
        (folder / "deep/b.txt").write_text("c")
        with pytest.raises(UserError, match="is pinned to"):
            built(echo("other", value=Files(folder, pin=pin)), store)
        shutil.rmtree(folder)
        assert built(read("r", source=Files(folder, pin=pin)), store) == []

    def test_a_file_that_changes_during_the_build_is_not_committed(self, folder, store):
        @md.step
        def meddle(ctx, source):
            source.listing[0].path.write_text("changed")
            return {"done": True}

        with pytest.raises(UserError, match=r"a\.txt changed while it was being read"):
            built(meddle("m", source=Files(folder)), store)
        assert store.lookup("m") is None

    @pytest.mark.parametrize(("name", "message"), [("nope", "does not exist"), ("*.csv", "No file matches")])
    def test_missing_data_is_named(self, folder, store, name, message):
        with pytest.raises(UserError, match=f"^r: .*{message}"):
            plan([read("r", source=Files(folder / name))], store)


@pytest.mark.integration
def test_a_hub_revision_resolves_to_a_commit():
    files = md.HubFiles("openai-community/gpt2", patterns=("config.json",)).observe()
    assert len(files.revision) == 40
    assert (files.download() / "config.json").is_file()
