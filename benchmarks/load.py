"""Times loading a lab with an 840-member partitioned asset and 500 other assets, in a new process.

That covers imports, declaring the steps, and resolving every asset and job, as a code server does.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _report import emit

LAB = """
from marin_dagster import *

tokenizer = Tokenizer.pretrained("openai-community/gpt2")
raw = [Ingest(f"raw/{n}", source=f"s3://corpora/{n}", gates=[Gate("documents", at_least=1)]) for n in range(168)]
caches = [Tokenize(f"tokens/{n}", documents=one, tokenizer=tokenizer) for n, one in enumerate(raw)]
model = GrugMoe.may_recipe(512)
members = {
    f"m{n}": Train(f"swarm/{n}", model=model, tokens=1e9, data={one: 1 + (n * i) % 97 for i, one in enumerate(caches)})
    for n in range(840)
}
runs = [Train(f"runs/{n}", model=model, tokens=1e9, data=caches[n]) for n in range(82)]
scores = [Evaluate(f"scores/{n}", model=one, domains={"held out": raw[0]}) for n, one in enumerate(runs[:81])]
defs = build_definitions([Partitioned("swarm", members=members), *runs, *scores])
"""
LOAD = """
import dagster, lab
dagster.Definitions.validate_loadable(lab.defs)
graph = lab.defs.resolve_asset_graph()
members = graph.get(dagster.AssetKey(["swarm", "members"])).partitions_def
print(len(graph.materializable_asset_keys), members.get_num_partitions())
"""
LIMIT_SECONDS = 10


def main():
    timings = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "lab.py").write_text(LAB)
        for _ in range(3):
            started = time.perf_counter()
            assets, members = map(int, subprocess.check_output([sys.executable, "-c", LOAD], cwd=folder).split())
            timings.append(time.perf_counter() - started)
    seconds = statistics.median(timings)
    emit(
        {"load_cost": seconds / LIMIT_SECONDS}, {"seconds": seconds, "assets": assets, "members": members}, ["dagster"]
    )


if __name__ == "__main__":
    main()
