"""The product as others install it: from a wheel and from a git URL, away from this checkout."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import termios
import urllib.request
from pathlib import Path

import pytest

from tests.conftest import free_port
from tests.kinds import wait_for
from tests.shell import ROOT, Shell

pytestmark = pytest.mark.integration
BIN = Path(sys.executable).parent


def install(folder, requirement):
    subprocess.run([BIN / "uv", "venv", "--quiet", "--python", sys.executable, folder / "venv"], check=True)
    command = [BIN / "uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", folder / "venv/bin/python"]
    subprocess.run([*command, "-c", ROOT / "constraints.txt", requirement], check=True, cwd=folder)
    return Shell(folder, folder / "venv/bin/marin-dagster", python_path=None)


def test_the_default_quickstart_runs_from_a_wheel(tmp_path):
    subprocess.run([BIN / "uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    shell = install(tmp_path, next(tmp_path.glob("*.whl")))
    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))
    report = shell.json("quickstart")
    assert report["tokens"] >= 400_000
    assert all(bits["model"] < 0.8 * bits["unigram"] for bits in report["bits_per_byte"].values())
    assert shell.json("quickstart")["built"] == []
    assert "definitions.py" in shell.json("init", "lab")["files"]


@pytest.mark.long
def test_the_quickstart_runs_from_a_git_url_on_an_s3_store(tmp_path, s3_store, shared_data):
    shell = install(tmp_path, f"git+file://{ROOT}")
    data = shared_data / "corpus/wiki_news.jsonl.zst"
    assert "quickstart/report" in shell.json("quickstart", "--data", data, "--store", s3_store.root.url)["built"]
    assert shell.json("verify", "--store", s3_store.root.url)["problems"] == []
    head = subprocess.check_output(["git", "-C", ROOT, "rev-parse", "HEAD"], text=True).strip()
    assert s3_store.find("quickstart/model").receipt["source"]["library"] == {"commit": head, "dirty": False}
    assert not (tmp_path / "store").exists()
    assert not (tmp_path / "s3:").exists()


def assets_served(port):
    query = json.dumps({"query": "{ assetNodes { assetKey { path } } }"}).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/graphql", query, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=30) as response:
            return ["/".join(node["assetKey"]["path"]) for node in json.load(response)["data"]["assetNodes"]]
    except OSError:
        return []


def test_dagster_dev_loads_the_workspace(tmp_path):
    (tmp_path / "dagster.yaml").write_text("telemetry: {enabled: false}")
    shell, port = Shell(tmp_path, BIN / "dagster", python_path=None), free_port()
    shell.env["DAGSTER_HOME"] = str(tmp_path)
    shell.start("dev", "-w", ROOT / "workspace.yaml", "--port", port)
    try:
        assert "quickstart/model" in wait_for(lambda: assets_served(port))
    finally:
        shell.close()


def test_ui_shows_the_quickstart_where_there_is_no_lab(shell):
    port = free_port()
    usual = signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a script's background job.
    ui = shell.start("ui", "--port", port)
    signal.signal(signal.SIGINT, usual)
    assert "quickstart/model" in wait_for(lambda: assets_served(port))
    ui.terminate()
    ui.wait(60)
    assert not assets_served(port)


def test_ctrl_c_at_a_terminal_lets_dagster_finish_its_shutdown(shell):
    port, (keyboard, terminal) = free_port(), os.openpty()
    with subprocess.Popen(
        [shell.program, "ui", "--port", str(port)],
        cwd=shell.folder,
        env=shell.env,
        stdin=terminal,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
    ) as ui:
        assert any(line.startswith("Open ") for line in ui.stdout)
        os.write(keyboard, b"\x03")
        assert "Aborted" not in ui.stdout.read()
    assert ui.returncode == 0
    assert not assets_served(port)
    for end in (keyboard, terminal):
        os.close(end)
