"""Small kinds of step that tests of the core, the launcher and the adapter share."""

import os
import time
from pathlib import Path

from marin_dagster import Output, Step, placement, step


@step(deterministic=True)
def write(ctx, text="hello", nonce=0):
    """Writes one file. `nonce` changes the key but not the result."""
    (ctx.out / "text.txt").write_text(text)
    return {"length": len(text)}


@step(deterministic=True)
def join(ctx, parts, suffix=""):
    (ctx.out / "text.txt").write_text("".join((part.path / "text.txt").read_text() for part in parts) + suffix)


@step
def read(ctx, source):
    (ctx.out / "text.txt").write_text("".join(file.path.read_text() for file in source.listing))


@step
def echo(ctx, value):
    return {"value": value}


@step
def gated(ctx, label="", gate=placement("")):
    """Announces its process in the folder `gate`, then waits for a file named `open` there."""
    print("waiting at the gate")
    with ctx.child("early") as child:
        (child.out / "text.txt").write_text("early")
        child.commit(Output())
    ctx.progress(1, 2, "halves")
    (Path(gate) / f"{os.getpid()}.pid").touch()
    wait_for(lambda: (Path(gate) / "open").exists())
    (ctx.out / "text.txt").write_text(f"through {label}")


class Costly(Step):
    flops: float

    def estimate_flops(self):
        return self.flops if isinstance(self.flops, float) else None

    def build(self, ctx):
        return {"flops": self.flops}


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def pids(gate):
    return sorted(int(file.stem) for file in Path(gate).glob("*.pid"))


def is_running(pid):
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def actions(decisions):
    return {decision.name: decision.action for decision in decisions}
