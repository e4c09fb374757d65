"""The declaration of a canary, and the built-in ones."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from marin_dagster.canaries.text import CanaryText
from marin_dagster.core import Artifact, Gate, Step, UserError
from marin_dagster.core.fields import Link, replace_links, with_fields
from marin_dagster.core.graph import with_ancestors
from marin_dagster.core.names import check_name
from marin_dagster.core.references import Reference
from marin_dagster.core.validation import require_counts, require_number
from marin_dagster.data import ExactDedup, Tokenize, Tokenizer
from marin_dagster.models import GrugMoe, ModelConfig
from marin_dagster.training import MuonH, Optimizer, Train

# The digest of the built-in text's token cache. It moves only with the version of a data kind.
DATA_DIGEST = "1f4721bb6e91b16ceaea9dd1839434f72ba0ecf15517263165ce888784c8804a"
_VOCABULARY = 512


@dataclass(frozen=True, eq=False)
class Canary:
    """Builds `steps` from nothing on every run, under keys and names of its own, and judges the last of them.

    Their other ancestors are reused as usual. `gates` are the fixed limits. `drift` gives, for a gate's figure, the
    share by which it may rise (positive) or fall (negative) from the median of the `history` latest green runs on
    the same kind of device; 0 allows no change. `webhook` names the environment variable that holds a URL.
    """

    name: str
    _: KW_ONLY
    steps: Sequence[Step]
    gates: Sequence[Gate]
    drift: Mapping[str, float] = field(default_factory=dict)
    history: int = 5
    cron: str = "0 2 * * *"
    timezone: str = "UTC"
    overdue_hours: float = 36
    keep_days: float = 7
    webhook: str | None = None

    def __post_init__(self) -> None:
        check_name(self.name, slashes=False)
        if not self.steps or not all(isinstance(step, Step) for step in self.steps):
            raise UserError(f"{self.name}: steps must be a list of one or more steps.")
        if not self.gates or not all(isinstance(gate, Gate) for gate in self.gates):
            raise UserError(f"{self.name}: gates must be a list of one or more Gates, or the canary could not fail.")
        for figure, share in self.drift.items():
            if figure not in [gate.name for gate in self.gates]:
                raise UserError(f"{self.name}: drift names {figure!r}, which is not the name of one of its gates.")
            require_number(f"{self.name}: drift of {figure}", share, "a share such as 0.05 or -0.3", lambda _: True)
        require_counts(self, "history")
        for setting in ("overdue_hours", "keep_days"):
            require_number(f"{self.name}: {setting}", getattr(self, setting), "0 or more", lambda value: value >= 0)
        if self.webhook is not None and not re.fullmatch(r"[A-Za-z_]\w*", self.webhook):
            raise UserError(f"{self.name}: webhook is the name of an environment variable, since the URL is a secret.")

    def own_steps(self, namespace: str) -> list[Step]:
        """Salted copies of `steps`, parents first, so that rebuilding them retires nothing that others use."""
        listed = {step.name for step in self.steps}
        copies: dict[str, Step] = {}

        def swap(link: Link) -> Any:
            if isinstance(link, Reference):
                return replace(link, step=swap(link.step))
            return copies.get(link.name, link) if isinstance(link, Step) else link

        for step in with_ancestors(self.steps):
            if step.name in listed:
                name, salt = (
                    f"canary/{self.name}/{step.name}",
                    f"canary {namespace}:{self.name} {step.salt or ''}".strip(),
                )
                after = tuple(map(swap, step.after))
                copies[step.name] = with_fields(replace_links(step, swap), name=name, salt=salt, after=after)
        judged = copies.pop(self.steps[-1].name)
        return [*copies.values(), judged]

    @classmethod
    def data(cls, name: str = "data", *, compute: str = "cpu", **options: Any) -> Canary:
        """Ingests, deduplicates and tokenizes the built-in text. The cache's digest must be the known one."""
        gates = [Gate("data_digest", measure=_digest, equals=DATA_DIGEST), Gate("tokens", at_least=1)]
        return cls(name, steps=_data_steps("", compute), gates=gates, **{"drift": {"data_digest": 0}, **options})

    @classmethod
    def training(
        cls,
        compute: str = "cpu",
        *,
        name: str | None = None,
        model: ModelConfig | None = None,
        optimizer: Optimizer | None = None,
        tokens: int = 65_536,
        tokens_per_step: int = 512,
        max_loss: float = 3.5,
        min_tokens_per_second: float = 500,
        max_memory_bytes: float = 4e9,
        drift: Mapping[str, float] | None = None,
        **options: Any,
    ) -> Canary:
        """Trains a small model on the built-in text. Its limits are in tokens, so they hold at any sequence length."""
        model = model or GrugMoe.cpu(64, vocab_size=_VOCABULARY)
        train = Train(
            "model",
            model=model,
            data=_data_steps("canary/text/", "cpu")[-1],
            tokens=tokens,
            batch_size=max(1, tokens_per_step // model.seq_len),
            optimizer=optimizer or MuonH(learning_rate=0.015, adam_learning_rate=0.03),
            compute=compute,
        )
        gates = [
            Gate("loss", measure=_closing_loss, at_most=max_loss),
            Gate("tokens", at_least=tokens - train.tokens_per_step + 1),
            Gate("tokens_per_second", at_least=min_tokens_per_second),
            Gate("memory_bytes", measure=_memory, at_most=max_memory_bytes),
            Gate("data_digest", measure=_input_digest, equals=DATA_DIGEST),
        ]
        drift = {"loss": 0.03, "tokens_per_second": -0.3, "memory_bytes": 0.5, "data_digest": 0, **(drift or {})}
        return cls(name or f"train-{compute}", steps=[train], gates=gates, drift=drift, **options)


def nightly_canaries(profiles: Iterable[str] = ("cpu",), **options: Any) -> list[Canary]:
    """The data canary, and a training canary for each compute profile. `options` go to each `Canary`."""
    profiles = [profiles] if isinstance(profiles, str) else profiles
    return [Canary.data(**options), *(Canary.training(profile, **options) for profile in profiles)]


def _data_steps(prefix: str, compute: str) -> list[Step]:
    text = CanaryText(f"{prefix}raw", compute=compute)
    unique = ExactDedup(f"{prefix}unique", inputs=[text], compute=compute)
    tokenizer = Tokenizer.bpe(f"{prefix}tokenizer", [unique], vocab_size=_VOCABULARY, compute=compute)
    return [
        text,
        unique,
        tokenizer,
        Tokenize(f"{prefix}tokens", documents=unique, tokenizer=tokenizer, compute=compute),
    ]


def _digest(artifact: Artifact) -> str:
    return artifact.digest


def _input_digest(artifact: Artifact) -> str:
    return artifact.receipt["inputs"][0]["digest"]


def _memory(artifact: Artifact) -> int:
    return artifact.metrics["peak_device_bytes"] or artifact.metrics["peak_host_bytes"]


def _closing_loss(artifact: Artifact) -> float:
    """The mean over the last tenth of the tokens, which one hard batch does not move."""
    from marin_dagster.training.metrics import read_metrics

    losses = [row["loss"] for row in read_metrics(artifact) if row["tokens"] > 0.9 * artifact.result["tokens"]]
    return sum(losses) / len(losses)
