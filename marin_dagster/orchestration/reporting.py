"""How an artifact appears in Dagster: asset keys, metadata, and the tags behind staleness."""

from collections.abc import Mapping
from typing import Any

import dagster as dg

from marin_dagster.core import Artifact
from marin_dagster.launch import Outcome

INVOCATION = "marin/invocation"
"""Ties a run to the hits that `marin-dagster run` reported for it. On events it is a tag, as on the run."""
_MOST_FIGURES = 60


def asset_key(name: str) -> dg.AssetKey:
    return dg.AssetKey(name.split("/"))


def metadata(outcome: Outcome) -> dict[str, Any]:
    artifact = outcome.artifact
    assert artifact
    shown: dict[str, Any] = {"status": outcome.status, "reason": outcome.reason}
    if artifact.preview:
        shown["preview"] = dg.MetadataValue.md(artifact.preview)
    shown |= {
        "digest": artifact.digest,
        "key": artifact.key,
        "generation": artifact.generation,
        "path": dg.MetadataValue.path(artifact.path.url),
        "size_bytes": artifact.size,
        "config": dg.MetadataValue.json(artifact.config),
        "receipt": dg.MetadataValue.json(artifact.entry.record["receipt"]),
    }
    for name, value in list({**artifact.result, **artifact.metrics}.items())[:_MOST_FIGURES]:
        if value is not None:
            value = dg.MetadataValue.json(value) if isinstance(value, dict | list) else value
            shown[f"result/{name}" if name in shown else name] = value
    return shown


def provenance(outcome: Outcome, artifacts: Mapping[str, Artifact], invocation: str) -> dict[str, str]:
    """The digests that a step was built from, in the tags that Dagster compares to find stale assets."""
    tags = {INVOCATION: invocation}
    for parent in outcome.step.parents:
        if artifact := artifacts.get(parent.name):
            tags[f"dagster/input_data_version/{parent.name}"] = artifact.digest
            tags[f"dagster/input_event_pointer/{parent.name}"] = "NULL"
    return tags


def materialization(
    outcome: Outcome, artifacts: Mapping[str, Artifact], versions: Mapping[str, str], invocation: str
) -> dg.AssetMaterialization:
    """For a step that has no op in the run: a hit, or an ancestor built along the way."""
    assert outcome.artifact
    tags = {
        **provenance(outcome, artifacts, invocation),
        "dagster/code_version": versions[outcome.step.name],
        "dagster/data_version": outcome.artifact.digest,
        "dagster/data_version_is_user_provided": "true",
    }
    return dg.AssetMaterialization(asset_key(outcome.step.name), metadata=metadata(outcome), tags=tags)


def is_current(latest: dg.AssetMaterialization | None, event: dg.AssetMaterialization) -> bool:
    """Whether Dagster already shows the versions in `event`, so that reporting it would tell nothing new."""

    def versions(one: dg.AssetMaterialization) -> dict[str, str]:
        return {name: value for name, value in (one.tags or {}).items() if "_version" in name}

    return latest is not None and versions(latest) == versions(event)
