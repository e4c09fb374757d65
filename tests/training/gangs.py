"""Runs a training job as a gang of two, where the only network is loopback, and prints how it ended."""

import contextlib
import fcntl
import json
import socket
import struct
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from marin_dagster import Mesh, Profile, Store, launch, plan
from marin_dagster.core import Gang
from tests.training.lab import Bigram, bigram_run, grug_run, token_cache


@dataclass(frozen=True, kw_only=True)
class FailsOnRankOne(Bigram):
    def init(self, *, key):
        if Gang.current().rank == 1:
            raise OSError("this host's disk is gone")
        return super().init(key=key)


def declare(scenario, tokens):
    if scenario == "grug":
        return grug_run(tokens, mesh=Mesh(data=2, expert=2), validation={"seen": tokens}, validation_tokens=256)
    model = (FailsOnRankOne if scenario == "error" else Bigram)(vocab_size=320, seq_len=16, width=256)
    return bigram_run(tokens, model=model, tokens=64 * 10**7, stall_minutes=3)


def main(scenario, folder):
    with socket.socket() as control, contextlib.suppress(PermissionError):
        fcntl.ioctl(control, 0x8914, struct.pack("16sH14x", b"lo", 0x49))  # Brings loopback up.
    store, tokens = Store(folder / "store"), token_cache(folder)
    launch.build(tokens, store, inline=True)
    run, ranks = declare(scenario, tokens), []

    class Meddling(launch.Watcher):
        def event(self, name, event):
            if event["type"] == "log":
                print(event["text"], file=sys.stderr)
            elif event["type"] == "progress" and not ranks:
                ranks.extend(psutil.Process().children(recursive=True))
                if scenario in ("kill", "terminate"):
                    getattr(ranks[1], scenario)()
                elif scenario == "kill-first":
                    ranks[0].kill()

    profiles = {"default": Profile(accelerator="cpu", devices=4, processes=2)}
    outcome = launch.run([run], store, profiles=profiles, watcher=Meddling())[-1]
    time.sleep(1)
    alive = [rank.pid for rank in ranks if rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE]
    saved = [
        child.result["step"] for child in store.children(plan([run], store)[-1].key, run.name) if not child.damage()
    ]
    print(json.dumps({"error": outcome.error, "alive": alive, "saved": saved}))


if __name__ == "__main__":
    from tests.training import gangs  # So that the model's class has an importable home.

    gangs.main(sys.argv[1], Path(sys.argv[2]))
