"""The declaration of a training run."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from marin_dagster.core import Context, Input, Output, Step, UserError, has_references, placement
from marin_dagster.core.validation import require_count, require_counts, require_number
from marin_dagster.data.buckets.references import MixtureReference
from marin_dagster.models import ModelConfig
from marin_dagster.training import heuristics
from marin_dagster.training.heuristics import RunSize
from marin_dagster.training.optimizers import MuonH, Optimizer

COMPUTE_DTYPES = ("float32", "bfloat16")
_WEIGHT = "a number that is not negative"


def checkpoint_label(step: int) -> str:
    return f"step-{step:06d}"


class Train(Step):
    """Trains a language model from random weights on a mixture of token caches.

    The artifact is the final checkpoint and `metrics.jsonl`. Checkpoints on the way are child artifacts, and an
    interrupted job resumes from the last whole one.
    """

    kind: ClassVar[str] = "train"
    version: ClassVar[int] = 1
    stage: ClassVar[str] = "training"
    # Rounding differs between devices and compilers. On one CPU machine, runs repeat bit for bit.
    deterministic: ClassVar[bool] = False
    accepts: ClassVar = {"data": "tokens"}
    produces: ClassVar[str] = "checkpoint"

    model: ModelConfig
    data: Mapping[Any, float] | Input  # Weights by input. They need not add up to 1.
    tokens: float  # Rounded down to whole steps.
    batch_size: int | None = None  # Sequences; None is the heuristic.
    optimizer: Optimizer = MuonH()
    seed: int = 0  # Of the initial weights and the order of the data.
    dtype: str = "float32"  # Of the computation. Weights and optimiser state are float32.
    checkpoint_every: float | None = placement(None)  # Tokens.
    checkpoint_minutes: float | None = placement(10)
    keep_checkpoints: int | None = placement(None)  # The newest this many. None keeps all.
    log_every: int = placement(10)  # Steps between waits for the device. Every step gets its row of metrics.

    def __post_init__(self) -> None:
        if getattr(self.data, "produces", None) == "buckets":
            raise UserError(f"{self._setting('data')} is a set of buckets. Pass its .mixture(), or one .bucket(...).")
        if isinstance(self.data, Input):
            object.__setattr__(self, "data", {self.data: 1.0})
        elif isinstance(self.data, Mapping) and any(isinstance(key, MixtureReference | tuple) for key in self.data):
            object.__setattr__(self, "data", self._with_buckets_spread(self.data))
        super().__post_init__()

    def check(self) -> None:
        if not isinstance(self.model, ModelConfig):
            raise UserError(f"{self._setting('model')} is {self.model!r}. Pass a config, such as GrugMoe.cpu(64).")
        self.model.to_json()  # A config that cannot be saved must fail now, not at the first checkpoint.
        if not isinstance(self.optimizer, Optimizer):
            raise UserError(f"{self._setting('optimizer')} is {self.optimizer!r}. Pass an Optimizer, such as MuonH().")
        if self.dtype not in COMPUTE_DTYPES:
            raise UserError(f"{self._setting('dtype')} is {self.dtype!r}. Set it to one of {COMPUTE_DTYPES}.")
        self._check_data()
        self._check_numbers()
        if self.steps < 1:
            raise UserError(
                f"{self._setting('tokens')} is {self.tokens:,.0f}, less than one batch of {self.sequences_per_step:,} "
                f"sequences of {self.model.seq_len:,} tokens. Raise it to at least {self.tokens_per_step:,}, "
                "or lower batch_size."
            )

    @property
    def mixture(self) -> Mapping[Input, float]:
        """`data`, always as a dict of weights."""
        return self.data if isinstance(self.data, Mapping) else {self.data: 1.0}

    @property
    def sequences_per_step(self) -> int:
        """`batch_size`, or the heuristic's choice."""
        self._require_known(self.batch_size)
        if self.batch_size is not None:
            return int(self.batch_size)
        self._require_known(self.tokens, self.model)
        return heuristics.batch_size(self.tokens, self.model.seq_len)

    @property
    def tokens_per_step(self) -> int:
        self._require_known(self.model)
        return self.sequences_per_step * self.model.seq_len

    @property
    def steps(self) -> int:
        self._require_known(self.tokens)
        return int(self.tokens) // self.tokens_per_step

    @property
    def size(self) -> RunSize:
        return RunSize(steps=self.steps, tokens_per_step=self.tokens_per_step, width=self.model.width)

    @property
    def flops(self) -> float:
        """Of the whole run: three times the model's true forward count, with its output head."""
        return 3.0 * self.size.tokens * self.model.flops_per_token()

    def estimate_flops(self) -> float | None:
        return None if has_references([self.model, self.tokens, self.batch_size]) else self.flops

    def saves_at(self, step: int) -> bool:
        """Whether `step` is the first to reach a multiple of `checkpoint_every` tokens, short of the last step."""
        if self.checkpoint_every is None or not 0 < step < self.steps:
            return False
        tokens = step * self.tokens_per_step
        return tokens // self.checkpoint_every > (tokens - self.tokens_per_step) // self.checkpoint_every

    def checkpoint(self, step: int) -> Any:
        """The checkpoint after `step` steps, as another step's input. The last one is this step itself."""
        require_count(self._setting("checkpoint step"), step)
        if not has_references([self.model, self.tokens, self.batch_size]):
            if step > self.steps:
                raise UserError(f"{self.name} ends at step {self.steps:,}, so it has no checkpoint at step {step:,}.")
            if step == self.steps:
                return self
        return self.child(checkpoint_label(int(step)))

    def build(self, ctx: Context) -> Output:
        from marin_dagster.training.loop import run_training

        return run_training(self, ctx)

    def _with_buckets_spread(self, data: Mapping[Any, Any]) -> dict[Any, Any]:
        """A mixture of buckets may be a key. Once they are known, they share its weight in their own proportions."""
        spread = {}
        for key, weight in data.items():
            if isinstance(key, MixtureReference):
                spread[replace(key, as_pairs=True)] = weight
            elif isinstance(key, tuple) and all(isinstance(pair, tuple) for pair in key):
                require_number(self._setting("weight for buckets"), weight, _WEIGHT, lambda weight: weight >= 0)
                total = math.fsum(share for _, share in key)
                spread |= {cache: weight * share / total for cache, share in key}
            else:
                spread[key] = weight
        return spread

    def _check_data(self) -> None:
        if not isinstance(self.data, Mapping) or not all(isinstance(cache, Input) for cache in self.data):
            raise UserError(
                f"{self._setting('data')} must be one Tokenize step, or a dict from such steps to their weights."
            )
        for cache, weight in self.data.items():
            setting = self._setting(f"weight for {cache.name}")
            require_number(setting, weight, _WEIGHT, lambda weight: weight >= 0)
        if not any(self.data.values()):
            raise UserError(f"{self._setting('data')} has no weight above 0. Give at least one token cache a weight.")

    def _check_numbers(self) -> None:
        require_number(self._setting("tokens"), self.tokens, "a number above 0", lambda tokens: tokens > 0)
        require_count(self._setting("log_every"), self.log_every)
        require_counts(self, "batch_size", "keep_checkpoints", optional=True)
        wanted = "a whole number from 0 to 2**32 - 1"
        require_number(self._setting("seed"), self.seed, wanted, lambda seed: 0 <= seed < 2**32 and seed == int(seed))
        for field in ("checkpoint_every", "checkpoint_minutes"):
            if (interval := getattr(self, field)) is not None:
                require_number(self._setting(field), interval, "a number above 0, or None", lambda value: value > 0)

    def _require_known(self, *values: Any) -> None:
        if has_references(values):
            raise UserError(f"The size of {self.name} depends on an upstream result. Build its inputs first.")

    def _setting(self, field: str) -> str:
        return f"{self.name}: {field}"
