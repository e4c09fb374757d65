import gzip
import json
import os
import shutil
import signal

import marin_dagster as md
from marin_dagster.data import read_documents
from marin_dagster.orchestration.instance import open_instance
from marin_dagster.orchestration.upkeep import close_dead_runs
from tests.cli.test_run import declare
from tests.kinds import is_running, pids, wait_for, write


def test_pin_budget_gates_and_gc_from_the_command_line(shell, store):
    def lab(text="a", flops=1e15, least=1):
        (shell.folder / "definitions.py").write_text(
            "from marin_dagster import *\nfrom tests.kinds import *\n"
            f"top = write('top', text={text!r}, gates=[Gate('length', at_least={least})])\n"
            f"steps = [join('last', parts=[top]), Costly('big', flops={flops})]\n"
            "defs = build_definitions(steps, resources={'compute': ComputeResource(budget=Budget(device_hours=1))})\n"
        )

    lab(least=2)
    (big,) = (one for one in shell.json("plan") if one["name"] == "big")
    assert (big["flops"], round(big["device_hours"])) == (1e15, 9)
    assert "--over-budget" in shell.error("run")
    report = shell.json("run", "--over-budget", status=1)
    assert (report["built"], report["failed"], report["skipped"]) == (["top", "big"], ["top"], ["last"])
    assert shell.json("run", status=1)["errors"] == report["errors"]
    assert "over-budget" in shell.error("run", "big", "--rebuild")

    lab()
    shell.text("run", "--inline")
    shell.text("pin", "last")
    lab(text="bb")
    assert "last: it is pinned, but top would be built (text changed: 'a' -> 'bb')" in shell.error("run")
    shell.text("unpin", "last")
    shell.text("run", "--inline")
    assert shell.json("gc")["bytes"] == shell.json("gc", "--delete")["bytes"] == 2
    assert shell.json("gc")["garbage"] == []

    (store.find("top").path / "text.txt").write_text("xx")
    assert "verify --rebuild" in shell.text("verify", status=1)
    assert shell.json("verify", "--rebuild") == {"checked": 3, "problems": [], "rebuilt": ["top"]}


def test_a_failed_rebuild_can_be_undone_and_inline_failures_are_reported_like_any(shell, store):
    (shell.folder / "definitions.py").write_text(
        "import os, sys\nfrom marin_dagster import *\n"
        "@step\n"
        "def make(ctx):\n"
        "    with ctx.child('c') as child:\n"
        "        child.commit(Output(result={'random': os.urandom(8).hex()}))\n"
        "    (ctx.out / 'f').write_bytes(os.urandom(8))\n"
        "    if 'BOOM' in os.environ: sys.exit(0)\n"
        "x = make('x')\n"
    )
    shell.text("run", "--inline")
    good, child = store.find("x"), store.find("x/c")
    shell.env["BOOM"] = "1"
    assert shell.json("run", "x", "--rebuild", "--inline", status=1)["failed"] == ["x"]
    shell.text("gc", "--delete")
    assert "marin-dagster restore x" in shell.error("show", "x")
    assert shell.json("restore", "x")["digest"] == good.digest
    shell.text("gc", "--delete")
    assert (store.find("x").damage(), store.find("x/c").digest) == ([], child.digest)
    assert shell.json("run", "--inline")["reused"] == ["x"]


def test_a_killed_run_keeps_no_slot_and_is_closed_and_logs_follows_its_job(shell, store, gate):
    declare(shell, f"last = gated('slow', gate={str(gate)!r})")
    run = shell.start("run")
    wait_for(lambda: pids(gate))
    os.killpg(run.pid, signal.SIGKILL)
    shell.finish(run, -signal.SIGKILL)
    with open_instance(store) as instance:
        close_dead_runs(instance)
        assert [run.status.value for run in instance.get_runs()] == ["FAILURE"]
    logs = shell.start("logs", "slow")
    assert logs.stdout.readline() == "waiting at the gate\n"
    (gate / "open").touch()
    assert logs.stdout.read().endswith("Attempt 1: committed.\n")
    assert md.build(write("next"), store, profiles={"default": md.Profile(max_jobs=1)})


def test_terminating_a_command_line_run_from_dagster_stops_its_job(shell, store, gate):
    declare(shell, f"last = gated('slow', gate={str(gate)!r})")
    run = shell.start("run")
    (job,) = wait_for(lambda: pids(gate))
    with open_instance(store) as instance:
        close_dead_runs(instance)
        instance.report_run_canceling(instance.get_runs()[0])
        shell.finish(run, 130)
        assert instance.get_runs()[0].status.value == "CANCELED"
    assert not is_running(job)


def test_run_builds_members_through_their_owner_and_retries_only_failures(shell):
    members = "{'a': write('m/a', text='a'), 'b': %s}"
    declare(
        shell,
        "from tests.launch.test_jobs import misbehave\nlast = Partitioned('m', members=%s)"
        % (members % "misbehave('m/b', how='raise')"),
    )
    report = shell.json("run", status=1)
    assert (report["built"], report["failed"], report["skipped"]) == (["m/a"], ["m/b"], ["m"])
    declare(shell, "last = Partitioned('m', members=%s)" % (members % "write('m/b')"))
    assert shell.json("run")["built"] == ["m/b", "m"]
    assert "is a member of m" in shell.error("run", "m/a")


def test_adopted_data_is_used_in_place_equals_ingested_data_and_is_never_removed(shell, store, build):
    file = shell.folder / "raw/a.jsonl.gz"
    file.parent.mkdir()
    file.write_bytes(gzip.compress("\n".join(json.dumps({"body": f"text number {n % 3}"}) for n in range(9)).encode()))
    shown = shell.json("adopt", "web", "raw", "--text-field", "body")
    assert (shown["path"], (store.root / "artifacts").files()) == (str(file.parent), {})
    assert shown["digest"] == build(md.Ingest("copy", source=file.parent, text_field="body")).digest
    assert len(list(read_documents(build(md.ExactDedup("unique", inputs=md.Stored("web")))))) == 3

    tokenizer = md.Tokenizer.bpe("bpe", md.Stored("web"), vocab_size=260)
    tokens = build(md.Tokenize("tokens", documents=md.Stored("web"), tokenizer=tokenizer))
    shutil.copytree(tokens.path, shell.folder / "cache")
    assert shell.json("adopt", "cache", "cache")["result"] == tokens.result
    assert shell.text("data", "cat", "cache") == shell.text("data", "cat", "tokens")

    shell.text("forget", "web")
    shell.text("gc", "--delete")
    assert file.exists()
    file.write_bytes(b"changed")
    assert "a.jsonl.gz has 7 bytes" in shell.text("verify", status=1)


def test_an_adopted_checkpoint_scores_as_its_folder_does(shell, shared_data):
    folder = shared_data / "reference/grugmoe-tiny"
    (shell.folder / "in.jsonl").write_text('{"tokens": [1, 2, 3]}')
    assert shell.json("adopt", "tiny", folder)["kind"] == "adopt-checkpoint"
    assert shell.json("score", "tiny", "in.jsonl") == shell.json("score", folder, "in.jsonl")
    shutil.copytree(folder, shell.folder / "cut", copy_function=shutil.copyfile)
    os.truncate(shell.folder / "cut/model.safetensors", 100_000)
    assert "model.safetensors is missing or cut short" in shell.error("adopt", "cut", "cut")
