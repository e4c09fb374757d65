"""Real text to an evaluated checkpoint, and what a rerun, an edit and a kill do to it."""

import inspect
import json
import os
import shutil
import signal

from marin_dagster import Store
from tests.kinds import wait_for

LAB = """
from marin_dagster import *

text = Ingest("text", source="text", split_bytes=2000)
tokenizer = Tokenizer.bpe("tokenizer", [text], vocab_size=300)
tokens = Tokenize("tokens", documents=text, tokenizer=tokenizer)
model = Train(
    "model",
    model=GrugMoe.cpu(64, layers=1, vocab_size=300, seq_len=32),
    data={tokens: 1},
    tokens=600 * 64,
    batch_size=2,
    optimizer=MuonH(learning_rate=0.02),
    checkpoint_every=50 * 64,
)
"""


def test_the_quickstart_on_a_users_folder(shell):
    (shell.folder / "data").mkdir()
    (shell.folder / "data/prose.txt").write_text(inspect.getsource(inspect)[:30_000])
    first = shell.json("quickstart", "--data", "data")
    assert first["reused"] == []
    assert first["bits_per_byte"]["prose"]["model"] < first["bits_per_byte"]["prose"]["unigram"]
    assert (
        "<svg" in Store(shell.folder / "store").find("quickstart/report").path.local.joinpath("report.html").read_text()
    )

    shutil.move(shell.folder / "store", shell.folder / "moved")
    (shell.folder / "data/prose.txt").touch()
    second = shell.json("quickstart", "--data", "data", "--store", "moved/")
    assert (second["built"], second["reused"]) == ([], first["built"])

    (shell.folder / "faster.py").write_text(
        "from dataclasses import replace\n"
        "from marin_dagster import build_definitions\n"
        "from marin_dagster.quickstart import quickstart\n"
        "report = quickstart('data')\n"
        "model = replace(report.runs['model'], optimizer=replace(report.runs['model'].optimizer, learning_rate=0.03))\n"
        "defs = build_definitions(replace(report.scores['model'], model=model))\n"
    )
    changed = [one for one in shell.json("plan", "-f", "faster.py", "--store", "moved") if one["action"] != "reuse"]
    assert [(one["name"], one["action"]) for one in changed] == [
        ("quickstart/model", "build"),
        ("quickstart/scores", "depends"),
    ]
    assert changed[0]["reason"].startswith("optimizer.learning_rate changed: ")


def test_training_killed_twice_ends_as_an_unbroken_run_does(shell, store):
    (shell.folder / "text").mkdir()
    (shell.folder / "text/a.txt").write_text(inspect.getsource(inspect))
    (shell.folder / "definitions.py").write_text(LAB)
    shell.json("run", "tokens", "--inline")
    shutil.copytree(store.root, shell.folder / "unbroken")

    def checkpoints():
        key = store.names.latest("model")
        return len(store.children(key, "model")) if key else 0

    for _ in range(2):
        saved, run = checkpoints(), shell.start("run", "--json")
        wait_for(lambda saved=saved: checkpoints() > saved)
        os.kill(store.log(store.names.latest("model")).live_claim().record["builder"]["pid"], signal.SIGKILL)
        assert json.loads(shell.finish(run, 1))["failed"] == ["model"]
    assert shell.json("run")["built"] == shell.json("run", "--store", "unbroken", "--inline")["built"] == ["model"]

    resumed = shell.json("show", "model")
    assert resumed["digest"] == shell.json("show", "model", "--store", "unbroken")["digest"]
    assert resumed["metrics"]["resumed_from"]
    assert [attempt.get("cause") for attempt in resumed["receipt"]["attempts"]] == ["died", "died", None]
    assert shell.json("verify")["problems"] == []
