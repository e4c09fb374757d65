"""Stand for buckets in a later step's config. Which buckets there are is known only once they are built."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from marin_dagster.core import Artifact, UserError
from marin_dagster.core.references import ResultReference
from marin_dagster.core.validation import require_number
from marin_dagster.data.buckets.layout import Domain


@dataclass(frozen=True, kw_only=True)
class Bucket:
    """What the functions given to `Buckets.mixture` are told of a bucket."""

    label: str
    domains: tuple[Domain, ...]
    """One, except in the tail."""
    levels: tuple[int, ...]
    """The levels of quality that it holds, counted from 0."""
    quality: tuple[float, float] | None
    """The lower edge of the first of those, and the upper edge of the last."""
    documents: int
    tokens: int
    bytes: int

    @property
    def domain(self) -> Domain:
        """None if it has several."""
        return self.domains[0] if len(self.domains) == 1 else None


def buckets_of(artifact: Artifact) -> list[Bucket]:
    return [
        Bucket(
            label=label,
            domains=tuple(facts["domains"]),
            levels=tuple(facts["levels"]),
            quality=facts["quality"] and tuple(facts["quality"]),
            **{name: facts[name] for name in ("documents", "tokens", "bytes")},
        )
        for label, facts in sorted(artifact.result["buckets"].items())
    ]


@dataclass(frozen=True, eq=False, kw_only=True)
class _BucketsReference(ResultReference):
    path: tuple[str | int, ...] = ()

    @property
    def needs_files(self) -> bool:
        return True

    def map(self, function: Callable[[Any], Any]) -> Any:
        raise UserError(f"Buckets of {self.step.name} cannot be mapped. Use {self.step.name}.mixture(weight=...).")

    def _cache(self, parent: Artifact, label: str) -> Artifact:
        # By its record, which is all that a finished step below it needs.
        key = parent.store.child_key(parent.key, label)
        commit, _ = parent.store.log(key).newest_commit()
        if commit is None:
            raise UserError(f"{parent.name} has lost {label}. Run `marin-dagster run {parent.name} --rebuild`.")
        return Artifact(parent.store, key, commit, f"{parent.name}/{label}")


@dataclass(frozen=True, eq=False, kw_only=True)
class BucketReference(_BucketsReference):
    """The token cache of exactly one domain and level."""

    domain: Domain
    level: int

    def declared(self) -> list[Any]:
        return ["bucket", self.domain, self.level]

    def read(self, artifact: Artifact) -> Artifact:
        buckets, name = buckets_of(artifact), artifact.name
        own = [bucket for bucket in buckets if self.domain in bucket.domains]
        if not own:
            domains = dict.fromkeys(domain for bucket in buckets for domain in bucket.domains)
            raise UserError(f"{name} has no documents of the domain {self.domain!r}. It has {listed(domains)}.")
        bucket = next((bucket for bucket in own if self.level in bucket.levels), None)
        of_domain = f" of the domain {self.domain!r}" * (self.domain is not None)
        asked = f"documents{of_domain}" + f" at quality {self.level}" * (own[0].quality is not None)
        if bucket is None:
            raise UserError(f"{name} has no {asked}. The nearest buckets are {listed(one.label for one in own)}.")
        if len(bucket.domains) > 1 or len(bucket.levels) > 1:
            raise UserError(
                f"{name} has no bucket for only the {asked}: small buckets were merged into {bucket.label!r}. "
                f"Use .child({bucket.label!r}) for all of that, or lower min_tokens."
            )
        return self._cache(artifact, bucket.label)


@dataclass(frozen=True, eq=False, kw_only=True)
class MixtureReference(_BucketsReference):
    """Token caches with their weights."""

    weight: Callable[[Bucket], float] | None
    where: Callable[[Bucket], bool] | None
    as_pairs: bool = False
    """Gives a tuple in place of a dict, so that it can be a key in a larger mixture."""

    def declared(self) -> list[Any]:
        return ["mixture", self.weight, self.where]

    def read(self, artifact: Artifact) -> Any:
        buckets, weights = buckets_of(artifact), {}
        for bucket in buckets:
            try:
                if self.where and not self.where(bucket):
                    continue
                weight = self.weight(bucket) if self.weight else bucket.tokens
            except Exception as error:
                raise UserError(
                    f"A function given to the mixture of {artifact.name} failed on {bucket}: "
                    f"{type(error).__name__}: {error}"
                ) from error
            setting = f"The weight of {artifact.name}/{bucket.label}"
            require_number(setting, weight, "a number that is not negative", lambda weight: weight >= 0)
            if weight:
                weights[self._cache(artifact, bucket.label)] = float(weight)
        if not weights:
            labels = listed(bucket.label for bucket in buckets)
            raise UserError(f"The mixture gives no bucket of {artifact.name} a weight. It has {labels}.")
        return tuple(weights.items()) if self.as_pairs else weights


def listed(values: Iterable[Any], most: int = 20) -> str:
    shown = [*map(repr, values)]
    return ", ".join(shown[:most]) + f" and {len(shown) - most:,} more" * (len(shown) > most)
