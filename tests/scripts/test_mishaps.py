"""Whatever happens to a run, nothing is lost, and nothing changes without a word."""

import errno
import os
import shlex
import sys
from functools import partial

import pytest

import faults
from faults import at, kill
from harness import (
    assert_refused,
    assert_same_run,
    config,
    contents,
    resume,
    run,
    table,
    tiny,
    train,
)
from madeup import report

SCRIPTS = ["ppo_gnn_domain"]


FAULTS = {
    "a short write to a log": at("Run.save", 3, faults.room_for_three_bytes),
    "a full disk in a checkpoint": at("Run.save", 3, partial(faults.disk_fills, 100_000)),
    "a full disk in TensorBoard": at("update", 4, partial(faults.disk_fills, 2000)),
    "Ctrl-C as a checkpoint is made": at("torch.save", 3, faults.ctrl_c),
    "Ctrl-C as it is written": faults.before_a_move(2, faults.ctrl_c),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_write_gives_the_command_that_resumes(script, finished_run, tmp_path, fault):
    result = run(script, *tiny(script), "--run-dir", tmp_path, prepare=FAULTS[fault])
    assert result.code == 1 and ("Traceback" not in result.err or "TensorBoard" in fault)
    assert not (tmp_path / "finished").exists()
    _, *command = shlex.split(result.err.split("to go on: ")[1].splitlines()[0])
    assert run(*command).code == 0
    assert_same_run(tmp_path, finished_run)


@pytest.mark.parametrize("had_bf16", [True, False])
def test_a_run_keeps_its_precision_on_another_cpu(script, tmp_path, had_bf16):
    precision = "bf16" if had_bf16 else "fp32"
    train(script, tmp_path / "whole", "--precision", precision)
    flags = [*tiny(script), "--total-timesteps", 64]
    assert resume(script, tmp_path / "moved", *flags, prepare=faults.cpu(had_bf16)).code == 0

    other_cpu = faults.cpu(not had_bf16)
    result = resume(script, tmp_path / "moved", "--total-timesteps", 192, prepare=other_cpu)
    assert f"cpu, {precision}" in result.out
    assert config(tmp_path / "moved")["precision"] == precision
    assert_same_run(tmp_path / "moved", tmp_path / "whole")


def test_resuming_nothing_says_that_the_run_starts_at_0(script, copy, tmp_path):
    assert "from step 0" in train(script, tmp_path / "typo", "--resume").out
    assert "from step 192" in resume(script, copy, "--total-timesteps", 256).out


@pytest.mark.parametrize("updates", [1, 2])
def test_an_extension_can_be_taken_back(script, finished_run, copy, tmp_path, updates):
    assert resume(script, copy, "--total-timesteps", 1920, prepare=at("update", updates, kill)).code
    assert_refused(resume(script, copy, "--total-timesteps", 128), "128 steps", "192")
    assert resume(script, copy, "--total-timesteps", 192).code == 0
    assert_same_run(copy, finished_run)
    assert (copy / "finished").exists() and not report(tmp_path).scores.empty


@pytest.mark.parametrize("options", [{"sep": ";"}, {"lineterminator": "\r\n"}, {"index": True}])
def test_a_log_that_a_spreadsheet_rewrote_gets_the_cause_and_a_way_out(script, copy, options):
    table(copy, "evals").to_csv(copy / "evals.csv", **{"index": False} | options)
    before = contents(copy)
    result = resume(script, copy, "--total-timesteps", 256)
    assert_refused(result, "evals.csv", "was changed", "put it back")
    assert contents(copy) == before


def test_a_run_finishes_and_resumes_under_the_rules_of_windows(script, finished_run, tmp_path):
    flags = [*tiny(script), "--keep-checkpoints", "--total-timesteps"]
    for steps in 128, 192:
        assert resume(script, tmp_path, *flags, steps, prepare=faults.windows).code == 0
    assert_same_run(tmp_path, finished_run)


@pytest.mark.parametrize("where", ["Run.save", "log_evaluation", "update"])
def test_a_run_that_was_stopped_in_a_notebook_resumes(script, tmp_path, monkeypatch, where):
    """A notebook lives on, and keeps the error with all that its frames hold."""
    flags = [*tiny(script), "--run-dir", str(tmp_path), "--resume", "--resume-edited"]
    monkeypatch.setattr(sys, "argv", ["ppo.py", *flags])

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patches, pytest.raises(SystemExit, match="to go on") as kept:
        patches.setattr(f"{script.__name__}.{where}", interrupt)
        script.main()
    script.main()
    assert kept.traceback and (tmp_path / "finished").exists()


def test_a_script_that_is_pasted_into_a_cell_says_how_to_run_it(script):
    with pytest.raises(SystemExit, match="^error: in a notebook.*%run ppo.py`$"):
        exec(script.SOURCE, {"__name__": "__main__"})


def test_a_name_stays_a_name(script, tmp_path):
    flags = [*tiny(script), "--total-timesteps", 32, "--exp-name", "../lr/3e-4"]
    assert run(script, *flags, cwd=tmp_path).code == 0
    (folder,) = tmp_path.glob("runs/*")
    assert config(folder)["args"]["exp_name"] == "../lr/3e-4"


def go_home(module):
    os.environ["HOME"] = os.path.abspath("home")


def test_a_tilde_is_the_home_folder(script, tmp_path):
    for flags in [*tiny(script), "--total-timesteps", 64], ["--resume", "--total-timesteps", 128]:
        assert run(script, *flags, "--run-dir=~/run", prepare=go_home, cwd=tmp_path).code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert table(tmp_path / "home" / "run", "evals")["step"].max() == 128


def test_a_file_system_without_locks_is_named(script, tmp_path):
    result = resume(script, tmp_path, *tiny(script), prepare=faults.without_locks(errno.ENOLCK))
    assert_refused(result, "No locks", str(tmp_path))


def test_a_stale_lock_is_named(script, copy):
    """Where flock is missing, filelock takes the mere presence of the file for a lock."""
    (copy / ".lock").touch()
    result = resume(script, copy, prepare=faults.without_locks(errno.ENOSYS))
    assert_refused(result, str(copy), ".lock")
