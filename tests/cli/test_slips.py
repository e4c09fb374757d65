"""What a newcomer gets wrong in a lab, and what the commands then say."""

import pytest

from marin_dagster import Files, Output, UserError, plan, step
from marin_dagster.cli.evaluation import _result_of
from marin_dagster.cli.oneoff import model_named
from tests.kinds import write


@step(version=1)
def stopped(ctx, how):
    for label in ("step-1", "step-2"):
        with ctx.child(label) as child:
            child.commit(Output(result={"label": label}))
    if how == "cancel":
        raise KeyboardInterrupt
    return {}["txt"]


@step(version=1, produces="checkpoint")
def weights(ctx, size):
    return {"size": size}


@step(version=1, produces="scores")
def scored(ctx, model, task):
    return {"task": task}


def test_commands_in_the_wrong_folder_lead_to_the_lab(shell):
    assert "cd 'my lab'" in shell.text("init", "my lab")
    for words in (["plan"], ["show", "d64"], ["index"]):
        assert "`cd 'my lab'`" in shell.error(*words)
    (shell.folder / "my lab/store").mkdir()
    process = shell.start("plan", "lengths", "-f", "my lab")
    shell.finish(process)
    assert f"and not {shell.folder / 'my lab/store'}" in process.log.read_text()
    shell.folder /= "my lab"
    assert "built nothing yet" in shell.text("ls")
    shell.folder /= "assets"
    assert "`cd ..`" in shell.text("ls")


def test_a_step_left_off_the_list_and_a_mistyped_keyword(shell):
    shell.text("init", ".")
    with (shell.folder / "assets/first_model.py").open("a") as file:
        print("mine = Ingest('mine', source='notes')", file=file, flush=True)
        assert "first_model.py declares 'mine', but" in shell.error("run", "mine")
        print("MuonH(learning_rat=1)", file=file, flush=True)
        assert "Did you mean learning_rate?" in shell.error("plan")


def test_commands_without_steps_use_the_labs_own_store_and_namespace(shell):
    shell.text("init", ".")
    resources = shell.folder / "resources/__init__.py"
    stock, own = resources.read_text(), "StoreResource(\n    url='kept', namespace='ada')"
    resources.write_text(stock.replace("StoreResource()", own))
    assert shell.json("run", "lengths", "--inline")["built"]
    assert "lengths" in shell.text("ls")
    assert "lengths" in shell.text("ls", "--store", "kept")
    assert not (shell.folder / "store").exists()

    (shell.folder / "assets/first_model.py").write_text("1 +")
    assert "give --store and --namespace" in shell.error("show", "lengths")
    assert "lengths" in shell.text("ls", "--store", "kept", "--namespace", "ada")
    resources.write_text(stock + "# StoreResource(url='kept')\n")
    assert "built nothing yet" in shell.text("ls")


def test_a_cancelled_step_says_what_is_kept(store, build):
    with pytest.raises(KeyboardInterrupt):
        build(run := stopped("run", how="cancel"))
    assert plan([run], store)[0].reason == "its last attempt was cancelled, and run/step-2 is kept"
    with pytest.raises(UserError, match=r"was cancelled\.\nIt has committed run/step-2"):
        store.find("run")


def test_logs_gives_a_traceback_that_starts_at_the_steps_own_code(shell, build):
    with pytest.raises(KeyError):
        build(stopped("run", how="bug"))
    lines = shell.text("logs", "run", status=1).splitlines()
    assert lines[lines.index("Traceback (most recent call last):") + 1].endswith("in stopped")


def test_ls_widens_a_pattern(shell, build):
    build(write("d64"))
    assert "Try '*d6*'" in shell.text("ls", "d6")
    assert "\n1 artifact, " in shell.text("ls")


def test_a_slip_in_a_models_name_is_not_taken_for_a_hub_id_in_silence(store, build, capsys):
    build(weights("d64", size=1))
    with pytest.raises(UserError, match="Did you mean 'd64'"):
        model_named("d46", store)
    assert model_named("owner/model", store) == "owner/model" and "hub id" not in capsys.readouterr().err
    assert model_named("unbuilt", store) == "unbuilt" and "taken for a hub id" in capsys.readouterr().err


def test_compare_takes_a_model_for_its_only_result(store, build):
    model, other = build(weights("d64", size=1)), build(weights("d32", size=2))
    build(scored("first", model=model, task="a"))
    assert _result_of(model, store).name == "first"
    with pytest.raises(UserError, match="d32 has no scores yet"):
        _result_of(other, store)
    build(scored("second", model=model, task="b"))
    with pytest.raises(UserError, match="Name one: first, second"):
        _result_of(model, store)


def test_braces_in_a_glob(tmp_path):
    (tmp_path / "a.md").write_text("text")
    with pytest.raises(UserError, match="Braces are not expanded"):
        Files(tmp_path / "*.{txt,md}").observe()
