"""Verdicts, on a canary whose figures the test sets. tests/integration runs the built-in ones on a schedule."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import marin_dagster as md
from marin_dagster import Budget, Canary, Gate, GrugMoe, Output
from marin_dagster.canaries import history as histories
from marin_dagster.canaries.history import History
from marin_dagster.canaries.reporting import history_markdown
from marin_dagster.canaries.running import run_canary, settle_lapse
from marin_dagster.launch.runner import Policy
from tests.kinds import Costly, gated, pids, wait_for, write


@md.step
def measured(ctx, data, loss=2.0, speed=100.0, error=None):
    if error:
        raise {"OSError": OSError, "ValueError": ValueError}[error]("<!channel> & more")
    (ctx.out / "file").write_text("x")
    return Output(metrics={"loss": loss, "speed": speed})


def canary(*, options=None, **figures):
    gates = [Gate("loss", at_most=3), Gate("speed", at_least=1)]
    steps = [measured("model", data=write("data"), **figures)]
    return Canary("c", steps=steps, gates=gates, drift={"loss": 0.1, "speed": -0.3}, **(options or {}))


def verdict(canary, store, **policy):
    return run_canary(canary, store, Policy(**policy))


def test_every_run_does_real_work_under_its_own_keys_and_old_outputs_expire(store):
    theirs = md.build(canary().steps[0], store, inline=True)
    outputs = []
    for keep_days in (7, 7, 0):
        assert verdict(canary(options={"keep_days": keep_days}), store).verdict == "pass"
        outputs.append(store.find("canary/c/model"))
        assert [bool(one.path.files()) for one in outputs] == [bool(keep_days)] * (len(outputs) - 1) + [True]
    assert [one.generation for one in outputs] == [1, 2, 3]
    assert (store.find("model").generation, store.find("data").generation, theirs.damage()) == (1, 1, [])
    assert history_markdown(History(canary(), store).results()).count("data:image/svg+xml") == 2


def test_fixed_limits_and_drift_from_recent_greens_are_regressions(store):
    assert verdict(canary(loss=3.5), store).reasons == ["loss is 3.5, and must be at most 3"]
    assert verdict(canary(), store).verdict == "pass"
    worse = verdict(canary(loss=2.5, speed=60.0), store)
    assert (worse.verdict, len(worse.reasons)) == ("regression", 2)
    assert worse.changes == ["loss changed: 2.0 -> 2.5; speed changed: 100.0 -> 60.0"]
    history = History(canary(), store)
    assert history.drifts({"loss": 1.0, "speed": 900}, worse.device) == []
    assert history.drifts(worse.figures, "1 x another kind of device") == []
    history.accept()
    assert verdict(canary(loss=2.5), store).verdict == "pass"


@pytest.mark.parametrize(("error", "expected"), [("OSError", "infrastructure failure"), ("ValueError", "regression")])
def test_a_failure_is_classified_and_posted_in_slacks_format(store, monkeypatch, error, expected):
    posted = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_error(500)

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("HOOK", f"http://127.0.0.1:{server.server_port}/secret")
        logged = []
        result = run_canary(canary(error=error, options={"webhook": "HOOK"}), store, Policy(), log=logged.append)
    assert result.verdict == expected
    assert posted[0]["text"] == f"Canary c: {expected}\n- canary/c/model: {error}: &lt;!channel&gt; &amp; more"
    assert logged == ["The webhook in $HOOK failed: HTTPError 500"]


def test_a_killed_job_is_an_infrastructure_failure_and_a_second_run_meanwhile_is_not_run(store, gate):
    slow = Canary("c", steps=[gated("g", gate=str(gate))], gates=[Gate("any", measure=bool)])
    with ThreadPoolExecutor() as pool:
        running = pool.submit(verdict, slow, store)
        try:
            (job,) = wait_for(lambda: pids(gate))
            assert verdict(slow, store).verdict == "not run"
            os.kill(job, signal.SIGKILL)
        finally:
            (gate / "open").touch()
    assert running.result().verdict == "infrastructure failure"
    assert verdict(slow, store).verdict == "pass"


def test_a_refusal_a_dead_launcher_and_a_missed_night_each_leave_a_verdict(store):
    costly = Canary("c", steps=[Costly("x", flops=1e20)], gates=[Gate("flops", at_least=1)])
    assert verdict(costly, store, budget=Budget(flops=1)).verdict == "not run"
    assert settle_lapse(costly, store) is None
    dead = histories.Process.current()._replace(started="earlier")
    History(costly, store).add("started", process=dead._asdict())
    assert settle_lapse(costly, store).verdict == "infrastructure failure"
    assert (
        settle_lapse(md.Canary("c", steps=costly.steps, gates=costly.gates, overdue_hours=0), store).verdict
        == "not run"
    )


def test_the_built_in_data_canary_gives_its_known_digest(store):
    assert verdict(Canary.data(), store).reasons == []


def test_limits_are_in_tokens_so_doubling_the_sequence_length_keeps_them():
    short, long = (Canary.training(model=GrugMoe.cpu(64, seq_len=length)) for length in (512, 1024))
    assert short.steps[0].steps == 2 * long.steps[0].steps
    for one in (short, long):
        (tokens,) = (gate for gate in one.gates if gate.name == "tokens")
        assert tokens.holds(one.steps[0].size.tokens)
        assert not tokens.holds(one.steps[0].size.tokens - one.steps[0].tokens_per_step)
