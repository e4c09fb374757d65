"""The training job: resume, take steps, record them and save.

The state after a step depends only on the config and the step's number. When the host waits for the device, when
it saves and how often it is interrupted change nothing in it.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from marin_dagster.core import Context, Output, StorePath
from marin_dagster.data.loader import Batch
from marin_dagster.models.runtime import configure_jax
from marin_dagster.training import hardware
from marin_dagster.training.checkpoints import Position, last_whole_checkpoint, restore_state, write_checkpoint
from marin_dagster.training.divergence import Diverged, diagnose, first_bad_row, non_finite_arrays
from marin_dagster.training.metrics import History, Row
from marin_dagster.training.mixture import open_mixture
from marin_dagster.training.prefetch import prefetched
from marin_dagster.training.preview import training_preview
from marin_dagster.training.train import Train, checkpoint_label
from marin_dagster.training.trainer import Trainer, TrainState, data_parallel_mesh
from marin_dagster.training.trees import named_arrays

MAX_PREFETCH = 16  # Batches.


def run_training(train: Train, ctx: Context) -> Output:
    configure_jax()
    return _Attempt(train, ctx).run()


class _Attempt:
    """One job's part of a run: from the last whole checkpoint, if there is one, to the end."""

    def __init__(self, train: Train, ctx: Context) -> None:
        self.train, self.ctx = train, ctx
        self.size, self.batch_size = train.size, train.sequences_per_step
        self.mixture = open_mixture(train, ctx)
        mesh = data_parallel_mesh(self.batch_size, jax.local_devices())
        self.devices = list(mesh.devices.flat)
        if len(self.devices) < jax.local_device_count():
            print(
                f"WARNING: a batch of {self.batch_size} does not divide among {jax.local_device_count()} devices, "
                f"so the run uses {len(self.devices)}. Choose a batch_size that does."
            )
        self.trainer = Trainer(train.model, train.optimizer, self.size, train.dtype, mesh)

        resumed = last_whole_checkpoint(ctx)
        if resumed is None:
            self.state, self.start = self.trainer.initial_state(int(train.seed)), Position()
        else:
            self.state, self.start = restore_state(resumed, self.trainer.state_shapes, self.trainer.state_sharding)
            print(f"Resuming from {resumed.name}, at step {self.start.step:,} of {self.size.steps:,}.")
        self.step = self.start.step
        self.history = History(ctx.scratch, resumed)
        self.recent: deque[Row] = deque(maxlen=8)  # For a diagnosis.
        self.last_checkpoint = resumed.name if resumed else None
        self.seconds = dict.fromkeys(("compile", "step", "data_wait", "checkpoint"), 0.0)

    def run(self) -> Output:
        self.ctx.progress(self.start.tokens, self.size.tokens, unit="tokens")
        # With a whole window loaded ahead, the host waits for data only when the loader is slower than the device.
        depth = min(int(self.train.log_every) + 1, MAX_PREFETCH)
        with prefetched(self._load, range(self.step, self.size.steps), depth) as batches:
            began = time.perf_counter()
            take_step = self.trainer.compile()
            jax.block_until_ready(self.state)
            self.seconds["compile"] = time.perf_counter() - began
            saved_at, minutes = time.monotonic(), self.train.checkpoint_minutes
            while self.step < self.size.steps:
                self._record(self._run_window(take_step, batches))
                overdue = minutes is not None and time.monotonic() - saved_at >= 60 * minutes
                if self.step < self.size.steps and (overdue or self.train.saves_at(self.step)):
                    self._save_child()
                    saved_at = time.monotonic()
        return self._finish()

    def _position(self, step: int) -> Position:
        return Position(step=step, tokens=step * self.size.tokens_per_step, sequences=step * self.batch_size)

    def _load(self, step: int) -> Batch:
        return self.trainer.place(self.mixture.loader.batch(self._position(step).sequences, self.batch_size))

    def _run_window(self, take_step: Callable[..., tuple[TrainState, Any]], batches: Iterator[Batch]) -> list[Row]:
        """Queues steps up to the next log or save, then waits for the device once."""
        first, began = self.step + 1, time.perf_counter()
        scalars, waits = [], []
        while True:
            asked = time.perf_counter()
            batch = next(batches)
            waits.append(time.perf_counter() - asked)
            self.state, pending = take_step(self.state, batch, np.int32(self.step))
            scalars.append(pending)
            self.step += 1
            if self.step % self.train.log_every == 0 or self.step == self.size.steps or self.train.saves_at(self.step):
                break
        fetched = jax.device_get(scalars)
        seconds = time.perf_counter() - began
        self.seconds["step"] += seconds
        self.seconds["data_wait"] += sum(waits)
        return [
            {
                "step": step,
                "tokens": self._position(step).tokens,
                # Through str, for the shortest decimal that gives the float32 back.
                **{name: float(str(np.float32(value))) for name, value in values.items()},
                "tokens_per_second": round(len(fetched) * self.size.tokens_per_step / seconds, 2),
                "data_wait_seconds": round(wait, 6),
            }
            for step, (values, wait) in enumerate(zip(fetched, waits, strict=True), start=first)
        ]

    def _record(self, rows: list[Row]) -> None:
        bad = first_bad_row(rows)
        rows = rows if bad is None else rows[: bad + 1]
        self.recent.extend(rows)
        self.history.extend({name: x if math.isfinite(x) else None for name, x in row.items()} for row in rows)
        last = rows[-1]
        if bad is not None:
            raise self._diverged(f"the loss is {last['loss']:.4g} and the gradient norm {last['gradient_norm']:.4g}")
        self.ctx.progress(
            last["tokens"],
            self.size.tokens,
            unit="tokens",
            loss=round(last["loss"], 4),
            tokens_per_second=round(last["tokens_per_second"]),
        )

    def _diverged(self, finding: str) -> Diverged:
        self.history.save(self.ctx.out)  # The attempt is never committed, but its curve helps to find the cause.
        return diagnose(self.train.name, finding, list(self.recent), self.batch_size, self.last_checkpoint)

    def _require_finite_state(self) -> None:
        if names := non_finite_arrays(named_arrays(self.state._asdict())):
            raise self._diverged(f"its update left values that are not finite in {len(names)} arrays, first {names[0]}")

    def _write(self, folder: StorePath) -> Output:
        position = self._position(self.step)
        return write_checkpoint(
            folder, self.state, position, self.train.model, self.mixture.tokenizer, self.train.dtype
        )

    def _save_child(self) -> None:
        began, label = time.perf_counter(), checkpoint_label(self.step)
        self._require_finite_state()
        with self.ctx.child(label, produces="checkpoint") as child:
            output = self._write(child.out)
            self.history.save_packed(child.out)
            child.commit(replace(output, metrics={"loss": self.recent[-1]["loss"]}))
        self.last_checkpoint = f"{self.train.name}/{label}"
        self.seconds["checkpoint"] += time.perf_counter() - began
        print(f"Saved {self.last_checkpoint}, loss {self.recent[-1]['loss']:.4f}.")
        self._apply_retention()

    def _apply_retention(self) -> None:
        if self.train.keep_checkpoints is None:
            return
        oldest_first = sorted(self.ctx.children(), key=lambda child: child.result["step"])
        try:
            for name in self.ctx.drop_children(oldest_first[: -int(self.train.keep_checkpoints)]):
                print(f"Removed {name}.")
        except OSError as error:
            print(f"WARNING: old checkpoints stay for now, as they could not be removed: {error}")

    def _finish(self) -> Output:
        began = time.perf_counter()
        self._require_finite_state()
        output = self._write(self.ctx.out)
        self.history.save(self.ctx.out)
        self.seconds["checkpoint"] += time.perf_counter() - began

        # Speeds are this attempt's alone: an earlier one may have had other devices.
        tokens_per_second = (self.size.tokens - self.start.tokens) / self.seconds["step"]
        flops_per_second = tokens_per_second * self.train.flops / self.size.tokens
        metrics = {
            "final_loss": self.recent[-1]["loss"],
            "parameters": self.train.model.parameter_count(),
            "flops": self.train.flops,
            "tokens_per_second": tokens_per_second,
            "mfu": hardware.model_flops_utilization(flops_per_second, [device.device_kind for device in self.devices]),
            "devices": len(self.devices),
            "peak_host_bytes": hardware.peak_host_bytes(),
            "peak_device_bytes": hardware.peak_device_bytes(self.devices),
            "epochs": self.mixture.epochs,
            "resumed_from": self.start.step or None,
            **{f"{activity}_seconds": round(seconds, 3) for activity, seconds in self.seconds.items()},
        }
        return replace(output, metrics=metrics, preview=training_preview(self.history.rows(), metrics))
