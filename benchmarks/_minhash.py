"""datatrove's four MinHash stages at their defaults: `_minhash.py PARQUET_FOLDER OUT WORKERS`."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup.minhash import (
    MinhashConfig,
    MinhashDedupBuckets,
    MinhashDedupCluster,
    MinhashDedupFilter,
    MinhashDedupSignature,
)
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.writers import ParquetWriter

if __name__ == "__main__":
    source, out, workers = sys.argv[1], sys.argv[2], int(sys.argv[3])
    # One task for each worker, and forks, since every task loads spaCy anew.
    stages = [
        (workers, [ParquetReader(source), MinhashDedupSignature(f"{out}/signatures")]),
        (MinhashConfig().num_buckets, [MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")]),
        (1, [MinhashDedupCluster(f"{out}/buckets", f"{out}/remove")]),
        (workers, [ParquetReader(source), MinhashDedupFilter(f"{out}/remove"), ParquetWriter(f"{out}/kept")]),
    ]
    for number, (tasks, pipeline) in enumerate(stages):
        LocalPipelineExecutor(pipeline, tasks, min(tasks, workers), f"{out}/logs/{number}", start_method="fork").run()
