"""Runs in a process with 8 CPU devices: 20 steps of a model on one device, and on each named placement."""

import json
import re
import sys
from dataclasses import replace

import jax
import numpy as np

from marin_dagster.data.loader import Batch
from marin_dagster.models import GrugMoe, Llama, Qwen3Moe
from marin_dagster.training import AdamW, Mesh, Muon, MuonH, Train
from marin_dagster.training.layout import arrange
from marin_dagster.training.setup import make_trainer, pass_sizes
from marin_kernels import Backends
from tests.training.test_train import WEB

SIZES = {"vocab_size": 64, "seq_len": 32}
GRUG = GrugMoe.cpu(32, **SIZES, heads=4, kv_heads=2, head_dim=8, window=8, balance_tokens=64)
OPTIONS = {"dense_width": 48, "latent_width": 16, "kv_latent": 16, "query_latent": 24, "ngram_buckets": 96}
DECODER = {**SIZES, "width": 32, "layers": 2, "heads": 4, "kv_heads": 1, "head_dim": 8, "mlp_width": 64}
RUNS = {
    "grug": {"model": GRUG},
    "options": {"model": replace(GRUG, layers=5, pko=True, capacity_factor=1.0, **OPTIONS)},
    "fp8": {"model": GRUG, "fp8": True},
    "llama": {"model": Llama(**DECODER | {"heads": 3}, tied_embeddings=True), "optimizer": AdamW(learning_rate=0.01)},
    "qwen": {
        "model": Qwen3Moe(**DECODER, experts=8, active_experts=2, expert_width=16, balance_loss=0.05),
        "optimizer": Muon(learning_rate=0.01),
    },
}
PLACEMENTS = {
    "one": {"mesh": Mesh(data=1)},
    "fsdp": {"mesh": Mesh(data=8)},
    "all_to_all": {"mesh": Mesh(expert=8)},
    "ring": {"mesh": Mesh(expert=4, dispatch="ring"), "remat": "keep_matmuls"},
    "tensor": {"mesh": Mesh(model=4), "remat": "full"},
    "mixed": {"mesh": Mesh(data=2, expert=2, model=2), "microbatch_size": 4, "remat": "keep_moe"},
    "replicas": {"mesh": Mesh(replica=2, data=2, expert=2)},
    "microbatches": {"mesh": Mesh(data=1), "microbatch_size": 2, "remat": "keep_moe"},
    "tpu_kernels": {"mesh": Mesh(data=2, expert=2, model=2), "remat": "full"},
}


def batch(step, rows):
    """Counting up, with documents of uneven length and some targets left out."""
    generators = [np.random.default_rng([step, row]) for row in rows]
    stream = np.array([(rng.integers(64) + np.cumsum(rng.integers(1, 3, 33))) % 64 for rng in generators], np.int32)
    segments = np.cumsum(stream[:, :-1] % 16 == 0, axis=1, dtype=np.int32)
    return Batch(stream[:, :-1], stream[:, 1:], segments, (stream[:, 1:] > 12).astype(np.float32))


def history(run, placement, steps=20):
    settings = {"optimizer": MuonH(learning_rate=0.01, adam_learning_rate=0.01), **RUNS[run], **PLACEMENTS[placement]}
    train = Train("run", data=WEB, tokens=20 * 8 * 32, batch_size=8, **settings)
    devices = jax.devices()
    trainer = make_trainer(
        train, arrange(train.mesh.shape(len(devices), pass_sizes(train), may_idle=True), devices), "cpu"
    )
    if placement == "tpu_kernels":
        trainer.use(Backends(attention="splash", experts="fused_tpu", interpret=True))
    take_step, state, rows = trainer.compile(8), trainer.initial_state(0), []
    for step in range(steps):
        state, scalars = take_step(state, trainer.place(8, lambda rows, step=step: batch(step, rows)), np.int32(step))
        rows.append({name: float(value) for name, value in scalars.items()})
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    collectives = sorted(
        set(re.findall(r"= .*?(\w+)\[\S* (all-to-all|all-reduce|collective-permute)\(", take_step.as_text()))
    )
    return {**columns, "devices": trainer.mesh.size, "collectives": collectives}


if __name__ == "__main__":
    print(json.dumps({placement: history(sys.argv[1], placement) for placement in ["one", *sys.argv[2:]]}))
