"""Fits a model of domains on one sample, and its offsets on a second."""

import math
from functools import partial
from typing import Any

import numpy as np
from safetensors.numpy import load, save
from scipy import sparse

from marin_dagster.core import Artifact, HubFiles, StorePath, UserError
from marin_dagster.data.domains.embedders import Embedder, StaticEmbedder, TermEmbedder
from marin_dagster.data.domains.kmeans import balance, kmeans, merge
from marin_dagster.data.domains.model import Model, domain_scores
from marin_dagster.data.domains.steps import STATIC_FILES, Fitting, StaticEmbedding
from marin_dagster.data.domains.terms import BITS, count_terms
from marin_dagster.data.stages.parts import Part, split_into_parts
from marin_dagster.data.stages.sampling import Picked, draw, pick
from marin_dagster.data.stages.workers import Workers

# Term counts are far larger than vectors, so the SVD sees fewer documents.
_MOST_FOR_SVD = 20_000
# Standard errors by which a sample's largest domain stays below the bound.
_SAFETY = 4


def fit(workers: Workers, documents: Artifact, step: Fitting) -> tuple[Model, dict[str, Any]]:
    parts, total = split_into_parts([documents]), documents.result["documents"]
    count, sample, seed, characters = int(step.count), int(step.sample), int(step.seed), int(step.characters)
    wanted = int(step.centres or count)
    if total < wanted:
        setting = "centres" if step.centres else "count"
        raise UserError(
            f"{step.name}: {setting} is {wanted:,}, but {documents.name} has {total:,} documents. Lower it."
        )
    positions = draw(workers, parts, 2 * sample, seed=seed, distinct=False).rows["position"].to_numpy()
    embedder: Embedder
    if isinstance(step.embedding, StaticEmbedding):
        embedder = _static(step.embedding)
    else:
        counts = _counts(workers, parts, positions[: min(sample, _MOST_FOR_SVD)], characters)
        embedder = TermEmbedder.fit(counts, int(step.embedding.dimensions), seed)
    shards = workers.map("embed", partial(_embed, embedder, characters), pick(parts, positions))
    vectors = np.concatenate([load((shard.folder / "vectors").read_bytes())["vectors"] for shard in shards])
    vectors = vectors[np.searchsorted(np.sort(positions), positions)]

    centres, domains = _cluster(vectors[:sample].astype(np.float32), step)
    # Documents lie closer to centres that they shaped, so offsets for unseen documents are learned on unseen ones.
    is_whole = len(vectors) == total
    scores = domain_scores(vectors if is_whole else vectors[sample:], centres, domains)
    offsets, labels = balance(scores, _limit(len(scores), count, step.max_imbalance, 0 if is_whole else _SAFETY))
    figures = {"sampled": len(vectors), "sample_imbalance": np.bincount(labels).max() * count / len(labels)}
    return Model(embedder, characters, centres, domains, offsets), figures


def _limit(rows: int, count: int, max_imbalance: float | None, safety: float = 0) -> int:
    if max_imbalance is None:
        return rows
    most = max_imbalance * rows / count
    return max(math.floor(most - safety * math.sqrt(most)), math.ceil(rows / count))


def _cluster(vectors: np.ndarray, step: Fitting) -> tuple[np.ndarray, np.ndarray]:
    """The centres and the domain of each. Domains are numbered from the sample's largest down."""
    count = int(step.count)
    limit = _limit(len(vectors), count, step.max_imbalance)
    run = partial(kmeans, vectors, seed=int(step.seed), restarts=int(step.restarts), iterations=int(step.iterations))
    if step.centres:
        centres, labels = run(int(step.centres), None)
        groups = merge(centres, np.bincount(labels, minlength=len(centres)), count, limit)
    else:
        (centres, labels), groups = run(count, limit), np.arange(count)
    domains = np.argsort(np.argsort(-np.bincount(groups[labels], minlength=count), kind="stable"))[groups]
    order = np.argsort(domains, kind="stable")
    return centres[order], domains[order]


def _static(embedding: StaticEmbedding) -> StaticEmbedder:
    source = embedding.source
    if isinstance(source, HubFiles):
        found = {path.name: StorePath(path) for path in source.download().iterdir()}
    else:
        found = {file.name: file.path for file in source.listing}
    if missing := [name for name in STATIC_FILES if name not in found]:
        raise UserError(f"{source} has no {' or '.join(missing)}. Give a model in model2vec's format.")
    embedder = StaticEmbedder({name: found[name].read_bytes() for name in STATIC_FILES})
    embedder(["A model that cannot be used fails here, and not in every worker."])
    return embedder


def _counts(workers: Workers, parts: list[Part], positions: np.ndarray, characters: int) -> sparse.csr_array:
    shards = workers.map("terms", partial(_count, characters), pick(parts, positions))
    stored = (load((shard.folder / "counts").read_bytes()) for shard in shards)
    rows = [
        sparse.csr_array((one["counts"], one["hashes"], one["ends"]), shape=(len(one["ends"]) - 1, 1 << BITS))
        for one in stored
    ]
    return sparse.vstack(rows, format="csr")


def _count(characters: int, task: Picked, folder: StorePath) -> None:
    counts = sparse.vstack([count_terms(texts) for texts in task.texts(characters)], format="csr")
    (folder / "counts").write_bytes(save({"counts": counts.data, "hashes": counts.indices, "ends": counts.indptr}))


def _embed(embedder: Embedder, characters: int, task: Picked, folder: StorePath) -> None:
    vectors = np.concatenate([embedder(texts) for texts in task.texts(characters)])
    (folder / "vectors").write_bytes(save({"vectors": vectors.astype(np.int16)}))
