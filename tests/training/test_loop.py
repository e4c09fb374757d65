import base64
import math
import re
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

from marin_dagster.core import Input, Step, UserError
from marin_dagster.data.cache import TokenCache
from marin_dagster.data.loader import MixtureLoader
from marin_dagster.training import MuonH
from marin_dagster.training.checkpoints import load_checkpoint
from marin_dagster.training.layout import arrange
from marin_dagster.training.metrics import read_metrics
from marin_dagster.training.setup import make_trainer
from marin_dagster.training.trees import named_arrays, named_leaves
from tests.training.lab import Bigram, Sgd, bigram_run, grug_run, token_cache


def test_golden_losses(unbroken_grug):
    """If a change of the mathematics moves these on purpose, raise Train.version."""
    losses = [row["loss"] for row in read_metrics(unbroken_grug)]
    assert losses[0] == pytest.approx(math.log(320), abs=0.2)
    assert [losses[i] for i in (0, 1, 3, 7)] == pytest.approx([5.7876, 5.6942, 5.4104, 5.0083], abs=2e-3)
    assert losses[-1] == pytest.approx(4.212, abs=0.03)


def test_one_row_for_each_step(unbroken_grug):
    rows = read_metrics(unbroken_grug)
    assert [(row["step"], row["tokens"]) for row in rows] == [(step, 128 * step) for step in range(1, 25)]
    assert [rows[i]["learning_rate"] for i in (0, 1, 23)] == pytest.approx([0.015, 0.03, 0.03 / 23])
    for row in rows:
        assert 0 < row["loss"] - row["cross_entropy"] < 0.01  # The z-loss.
        assert row["min_expert_load"] <= 1 <= row["max_expert_load"]
        assert min(row["gradient_norm"], row["tokens_per_second"]) > 0 <= row["data_wait_seconds"]


def test_summary(unbroken_grug, finished, tokens):
    metrics = unbroken_grug.metrics
    assert unbroken_grug.result == {"step": 24, "tokens": 3072, "total_tokens": 3072}
    assert metrics["final_loss"] == read_metrics(unbroken_grug)[-1]["loss"]
    assert metrics["flops"] == grug_run(tokens).flops
    assert (metrics["mfu"], metrics["peak_device_bytes"], metrics["resumed_from"]) == (None, None, None)
    assert metrics["peak_host_bytes"] > 50 << 20
    size = TokenCache(finished.build(tokens)).num_tokens
    assert metrics["epochs"] == pytest.approx({"words-tokens": 3072 / size}, rel=0.01)
    chart = re.search(r"base64,([^)]+)\)", unbroken_grug.preview)[1]
    assert ElementTree.fromstring(base64.b64decode(chart)).tag.endswith("svg")


def test_matrices_move_on_their_spheres_and_the_router_is_balanced(unbroken_grug):
    early, late = (load_checkpoint(artifact).model for artifact in (unbroken_grug.children()[0], unbroken_grug))
    before, after = jax.device_get((named_arrays(early), named_arrays(late)))
    for name, group in named_leaves(late.parameter_groups()).items():
        assert not np.array_equal(before[name], after[name]), name
        if group in ("matrix", "head"):
            norms = [np.linalg.norm(arrays[name], axis=(-2, -1)) for arrays in (before, after)]
            np.testing.assert_allclose(*norms, rtol=1e-5, err_msg=name)
    np.testing.assert_allclose(after["layers/experts/router_bias"].sum(axis=-1), 0, atol=1e-5)


class NextLoss(Step):
    """The loss of a checkpoint on the batch that training read next."""

    model: Input
    data: Input

    def build(self, ctx):
        checkpoint = load_checkpoint(ctx.input(self.model))
        loader = MixtureLoader([(TokenCache(ctx.input(self.data)), 1)], seq_len=16, seed=0)
        loss, _ = jax.jit(lambda model, batch: model.loss(*batch))(
            checkpoint.model, loader.batch(4 * checkpoint.step, 4)
        )
        return {"loss": loss, "tokens": checkpoint.tokens, "vocabulary": checkpoint.tokenizer.vocab_size}


def test_a_checkpoint_is_another_steps_input(build, tokens):
    run = bigram_run(tokens, checkpoint_every=320, optimizer=Sgd(learning_rate=2))
    result = build(NextLoss("next", model=run.checkpoint(5), data=tokens)).result
    rows = read_metrics(build(run))
    assert result == {"loss": pytest.approx(rows[5]["loss"], rel=1e-6), "tokens": 320, "vocabulary": 300}
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.05


def test_saving_and_logging_leave_the_digest_alone(build, tokens, unbroken_bigram):
    saved_often = build(bigram_run(tokens, checkpoint_every=448, checkpoint_minutes=1e-9, keep_timed_checkpoints=None))
    reasons = {child.result["step"]: child.metrics["saved_for"] for child in saved_often.children()}
    assert (reasons.pop(7), set(reasons.values())) == ("tokens", {"time"})
    assert unbroken_bigram.children() == []
    assert (saved_often.key, saved_often.digest) == (unbroken_bigram.key, unbroken_bigram.digest)


class Proposal(Step):
    def build(self, ctx):
        return {"tokens": 768.0, "weight": 0.5, "width": 8, "warmup": 0.01}


def test_config_from_an_upstream_result(build, tokens, unbroken_bigram, tmp_path):
    proposal, unused = Proposal("proposal"), token_cache(tmp_path, "other", seed=1, tokenizer=tokens.tokenizer)
    run = bigram_run(
        {unused: 0, tokens: proposal.result("weight")},
        tokens=proposal.result("tokens"),
        model=Bigram(vocab_size=320, seq_len=16, width=proposal.result("width")),
        optimizer=MuonH(warmup=proposal.result("warmup")),
    )
    assert build(run).digest == unbroken_bigram.digest


def test_seed_and_dtype_reach_the_run(build, tokens, unbroken_bigram):
    losses = [row["loss"] for row in read_metrics(unbroken_bigram)]
    assert read_metrics(build(bigram_run(tokens, seed=2**32 - 1)))[0]["loss"] != losses[0]
    half = build(bigram_run(tokens, dtype="bfloat16"))
    assert [row["loss"] for row in read_metrics(half)] == pytest.approx(losses, abs=0.01)
    assert [row["loss"] for row in read_metrics(half)] != losses
    checkpoint = load_checkpoint(half)
    assert (checkpoint.dtype, checkpoint.model.head.dtype) == ("bfloat16", np.float32)


def test_a_step_consumes_its_state(finished, tokens):
    run = bigram_run(tokens)
    trainer = make_trainer(run, arrange(run.mesh.shape(1, [4]), jax.devices()), "cpu")
    loader = MixtureLoader([(TokenCache(finished.build(tokens)), 1)], seq_len=16, seed=0)
    state = trainer.initial_state(0)
    trainer.compile(4)(state, trainer.place(4, loader.rows), np.int32(0))
    assert all(array.is_deleted() for array in jax.tree.leaves(state))


def test_tokenizer_must_fit_the_model(build, tokens):
    with pytest.raises(UserError, match=r"has 300 tokens.* room for 280.* vocab_size=300"):
        build(bigram_run(tokens, model=Bigram(vocab_size=280, seq_len=16, width=8)))


def test_mixed_tokenizers_are_refused(build, tokens, tmp_path):
    with pytest.raises(UserError, match="different tokenizers"):
        build(bigram_run({tokens: 1, token_cache(tmp_path, "other", vocab_size=270): 1}))


def test_other_artifacts_are_not_checkpoints(finished, tokens):
    with pytest.raises(UserError, match="words-tokens is not a checkpoint"):
        load_checkpoint(finished.build(tokens))
    with pytest.raises(UserError, match="words-tokens holds no training metrics"):
        read_metrics(finished.build(tokens))
