"""Interrupted, damaged and diverging runs. Faults are injected; everything else is real."""

import shutil
from dataclasses import dataclass

import numpy as np
import optax
import pytest

from marin_dagster import launch
from marin_dagster.core import Store, UserError, plan
from marin_dagster.training import saver
from marin_dagster.training.checkpoints import load_checkpoint
from marin_dagster.training.divergence import Diverged
from tests.training.lab import Bigram, Fault, Sgd, bigram_run, children, grug_run, loader_fails_in, mathematics


def test_resumed_grug_is_the_unbroken_one(build, tokens, unbroken_grug):
    run = grug_run(tokens, checkpoint_every=640)
    with loader_fails_in(step=13):
        build(run)
    resumed = build(run)
    assert resumed.metrics["resumed_from"] == 10
    assert resumed.digest == unbroken_grug.digest
    assert mathematics(resumed) == mathematics(unbroken_grug)


def test_a_save_cut_short_is_never_used(build, store, tokens, unbroken_bigram, monkeypatch):
    run, real = bigram_run(tokens, checkpoint_every=192), saver.write_arrays

    def write_half(folder, arrays, first):
        cut = int(arrays["model/steps_taken"].shards[0][1]) == 9
        real(folder, dict(list(arrays.items())[:3]) if cut else arrays)
        if cut:
            raise Fault

    with loader_fails_in(step=5):
        build(run)
    with monkeypatch.context() as patch, pytest.raises(Fault):
        patch.setattr(saver, "write_arrays", write_half)
        build(run)
    assert [child.result["step"] for child in children(run, store)] == [3, 6]
    resumed = build(run)
    assert (resumed.metrics["resumed_from"], resumed.digest) == (6, unbroken_bigram.digest)
    assert mathematics(resumed) == mathematics(unbroken_bigram)


def test_damaged_checkpoints_are_retired_and_written_again(build, store, tokens, unbroken_bigram, capsys):
    run = bigram_run(tokens, checkpoint_every=128)
    with loader_fails_in(step=10):
        build(run)
    second, fourth, sixth, eighth = children(run, store)
    shutil.rmtree(second.path.local)  # The history must not depend on older checkpoints.
    (sixth.path.local / "model/head/c.0.0").unlink()
    chunk = eighth.path.local / "optimizer/head/direction/mu/head/c.0.0"
    chunk.write_bytes(chunk.read_bytes()[::-1])

    resumed = build(run)
    assert (resumed.metrics["resumed_from"], resumed.digest) == (4, unbroken_bigram.digest)
    assert mathematics(resumed) == mathematics(unbroken_bigram)
    assert mathematics(fourth) == mathematics(unbroken_bigram)[:4]
    assert [(child.digest, child.damage()) for child in resumed.children()[2:4]] == [
        (sixth.digest, []),
        (eighth.digest, []),
    ]
    log = capsys.readouterr().out
    assert "bigram/step-000006 is damaged" in log
    assert "model/head/c.0.0" in log


def test_loading_needs_neither_optimizer_state_nor_ancestors(unbroken_bigram, finished, tmp_path):
    shutil.copytree(finished.folder / "store", tmp_path / "copy")
    copy = Store(tmp_path / "copy").get(unbroken_bigram.key)
    shutil.rmtree(copy.path.local / "optimizer")
    for folder in [*tmp_path.glob("copy/**/tokenizer")]:
        if folder.parent != copy.path.local:
            shutil.rmtree(folder.parent)
    checkpoint = load_checkpoint(copy)
    assert (checkpoint.step, checkpoint.tokens, int(checkpoint.model.steps_taken)) == (12, 768, 12)
    assert checkpoint.tokenizer.decode(checkpoint.tokenizer.encode("the heron")) == "the heron"


def test_a_loss_that_is_not_finite_ends_the_run(build, store, tokens):
    run = bigram_run(tokens, model=Bigram(vocab_size=320, seq_len=16, width=8, breaks_at=6), checkpoint_every=256)
    with pytest.raises(Diverged) as caught:
        build(run)
    for part in (
        "at step 6: the loss is nan",
        "step 5: loss 5.",
        "marin-dagster batch bigram 6",
        "is bigram/step-000004",
    ):
        assert part in str(caught.value)
    assert [child.result["step"] for child in children(run, store)] == [4]
    assert plan([run], store)[-1].action == "build"


@dataclass(frozen=True, kw_only=True)
class Overflowing(Sgd):
    def transform(self, run, groups):
        return optax.scale(np.inf)


@pytest.mark.parametrize("overrides", [{"checkpoint_every": 64}, {"tokens": 64}])
def test_an_update_that_overflows_is_never_saved(build, store, tokens, overrides):
    run = bigram_run(tokens, optimizer=Overflowing(learning_rate=1), **overrides)
    with pytest.raises(Diverged, match=r"step 1: its update left values that are not finite.* model/embedding"):
        build(run)
    assert children(run, store) == []


@pytest.mark.integration
def test_on_s3(s3_store, tokens, unbroken_bigram, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = bigram_run(tokens, checkpoint_every=256)
    with loader_fails_in(step=10):
        launch.build(run, s3_store, inline=True)
    (children(run, s3_store)[-1].path / "model/head/c.0.0").write_bytes(b"cut short")
    resumed = launch.build(run, s3_store, inline=True)
    assert (resumed.metrics["resumed_from"], resumed.digest) == (4, unbroken_bigram.digest)
    assert mathematics(resumed) == mathematics(unbroken_bigram)
    np.testing.assert_array_equal(load_checkpoint(resumed).model.head, load_checkpoint(unbroken_bigram).model.head)
    assert list(tmp_path.iterdir()) == []

    resumed.path.fs.rm((resumed.path / "model/head/c.0.0").path)
    with pytest.raises(UserError, match="Cannot read head"):
        load_checkpoint(resumed)
