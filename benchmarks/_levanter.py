"""The peer of benchmarks/train.py, in Levanter's own environment. For each name on standard input it times one step."""

import json
import sys
from importlib.metadata import version

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from _timing import DENSE, expert_operands, timed, with_gradients
from levanter.grug.grug_moe import moe_mlp
from levanter.models.llama import LlamaConfig
from levanter.models.lm_model import LmExample


def dense(remat):
    """Its model and loss in a plain AdamW loop, which spares it the cost of its Trainer."""
    config = LlamaConfig(
        max_seq_len=DENSE["seq_len"],
        hidden_dim=DENSE["width"],
        intermediate_dim=DENSE["mlp_width"],
        num_layers=DENSE["layers"],
        num_heads=DENSE["heads"],
        num_kv_heads=DENSE["heads"],
        gradient_checkpointing=remat,
    )
    model, optimizer = config.build(hax.Axis("vocab", DENSE["vocab_size"]), key=jax.random.key(0)), optax.adamw(3e-4)
    ids = np.random.default_rng(0).integers(DENSE["vocab_size"], size=(DENSE["batch"], DENSE["seq_len"]))
    example = hax.vmap(LmExample.causal, "batch")(hax.named(jnp.asarray(ids), ("batch", "position")))
    state = [model, optimizer.init(eqx.filter(model, eqx.is_inexact_array))]

    @eqx.filter_jit(donate="all-except-first")
    def step(example, model, moments):
        loss, gradients = eqx.filter_value_and_grad(lambda model: model.compute_next_token_loss(example).scalar())(
            model
        )
        updates, moments = optimizer.update(gradients, moments, model)
        return loss, eqx.apply_updates(model, updates), moments

    def run():
        with hax.axis_mapping({"batch": "data"}):
            loss, *state[:] = step(example, *state)
        return jax.block_until_ready((loss, state))[0]

    return run


def main():
    answers, sys.stdout = sys.stdout, sys.stderr
    x, chosen, weights, gate, up, down = expert_operands(16)
    experts = with_gradients(moe_mlp, x, chosen, weights, jnp.concatenate([gate, up], axis=-1), down)
    work = {"dense": dense(remat=True), "dense_without_remat": dense(remat=False), "experts16": experts}
    mesh = jax.make_mesh((1, 1), ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    print(json.dumps({name: version(name) for name in ("marin-levanter", "jax")}), file=answers, flush=True)
    for name in map(str.strip, sys.stdin):
        with jax.set_mesh(mesh if name.startswith("dense") else None):
            print(json.dumps(timed(work[name])), file=answers, flush=True)


if __name__ == "__main__":
    main()
