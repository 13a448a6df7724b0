"""The launcher, mostly on a stand-in for a training script that starts in no time. CI also runs the smoke suite."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

import launch
import reproduce
from harness import ROOT, load

STAND_IN = """
import os, pathlib, sys, time
folder, seed = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--run-dir", "--seed"))
os.makedirs(folder, exist_ok=True)
with open(f"{folder}/starts", "a") as file:
    print(os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), *sys.argv[1:], file=file)
time.sleep(300 * ("--hang" in sys.argv))
if pathlib.Path(f"fail-{seed}").exists():
    sys.exit("it went wrong")
pathlib.Path(folder, "finished").touch()
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the launcher in a folder that holds mine.py and an analysis that does nothing. Returns its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reproduce, "signal", mock.Mock())
    Path("mine.py").write_text(STAND_IN)
    Path("analyze.py").touch()

    def call(line):
        monkeypatch.setattr(reproduce, "ROOT", tmp_path if "--script" in line else ROOT)
        monkeypatch.setattr(sys, "argv", ["reproduce.py", *line.split()])
        try:
            reproduce.main()
        except SystemExit as stop:
            return stop.code

    return call


def starts():
    return {path.parent.name[-1]: path.read_text().splitlines() for path in Path("runs/mine").glob("*/starts")}


@pytest.mark.parametrize(("suite", "count"), [("paper", 40), ("invariance", 70), ("continual", 20), ("smoke", 8)])
def test_a_dry_run_prints_valid_commands_and_writes_nothing(command, capsys, monkeypatch, suite, count):
    command(f"{suite} --dry-run")
    *runs, analysis = map(shlex.split, capsys.readouterr().out.splitlines())
    assert len({run[-2] for run in runs}) == count and "analyze.py" in analysis[1] and not Path("runs").exists()
    reproduce.write_snapshots(reproduce.plan_suite(reproduce.parse_args())[1])
    for _, script, *flags in (run for run in runs if run[-2].endswith("__2")):
        monkeypatch.setattr(sys, "argv", [script, *flags])
        assert load(Path(script).resolve()).parse_args().seed == 2


def test_a_failed_run_stops_no_other_and_only_it_is_started_again(command):
    Path("fail-2").touch()
    message = command("--script mine.py --seeds 1-2,4 -- --heads 4")
    (log,) = Path("runs/mine/logs").glob("*__2.log")
    assert message.count("failed") == 1 and str(log) in message and "it went wrong" in log.read_text()
    Path("fail-2").unlink()
    assert command("--script mine.py --seeds 1-2,4 -- --heads 4") == 0
    assert {seed: len(lines) for seed, lines in starts().items()} == {"1": 1, "2": 2, "4": 1}
    assert "--heads 4 --seed 2" in starts()["2"][1] and starts()["2"][1].endswith("--resume")


def test_other_code_or_flags_get_other_folders(command):
    command("--script mine.py --seeds 1")
    command("--script mine.py --seeds 1 -- --heads 2")
    Path("mine.py").write_text(STAND_IN + "# edited")
    command("--script mine.py --seeds 1")
    assert len(list(Path("runs/mine").glob("*/finished"))) == 3


def test_an_edit_during_a_sweep_does_not_reach_it(command):
    Path("mine.py").write_text(STAND_IN + "pathlib.Path('mine.py').write_text('raise SystemExit(1)')")
    assert command("--script mine.py --seeds 1-3 --workers 1") == 0 and len(starts()) == 3


def test_workers_are_spread_over_the_gpus(command, monkeypatch):
    monkeypatch.setattr(launch, "visible_gpus", lambda: ["3", "5"])
    command("--script mine.py --seeds 1-4 --workers 4")
    assert sorted(lines[0].split()[1] for lines in starts().values()) == ["3", "3", "5", "5"]


def test_a_slurm_task_runs_on_a_node_that_cannot_import_the_tools(command, monkeypatch):
    submitit, pickles = pytest.importorskip("submitit"), []

    def submit_array(jobs):
        pickles.extend(map(pytest.importorskip("cloudpickle").dumps, jobs))
        raise RuntimeError("sbatch refuses")

    monkeypatch.setattr(submitit, "SlurmExecutor", lambda *_, **__: mock.Mock(submit_array=submit_array))
    monkeypatch.setattr(reproduce.shutil, "which", lambda name: name)
    assert command("--script mine.py --seeds 1 --slurm") == "error: sbatch refuses"
    requeued = "import pickle, sys; pickle.load(sys.stdin.buffer).checkpoint().result()"
    subprocess.run([sys.executable, "-I", "-c", requeued], input=pickles[0], check=True)
    assert list(starts()) == ["1"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("smoke --seeds 5-1", "not a list of seeds"),
        ("smoke --workers 0", "--workers"),
        ("smoke -- --seed 3", "--seed is set for each run"),
        ("--script typo.py", "typo.py"),
    ],
)
def test_bad_input(command, capsys, line, cause):
    status = command(line)
    assert status and cause in f"{status} {capsys.readouterr().err}" and not Path("runs").exists()


def test_ctrl_c_leaves_no_process_behind(command):
    flags = "--script mine.py --seeds 1-3 --workers 2 -- --hang".split()
    launcher = subprocess.Popen(
        [sys.executable, ROOT / "tools" / "reproduce.py", *flags],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    )
    while launcher.poll() is None and sum(map(len, starts().values())) < 2:
        time.sleep(0.1)
    launcher.send_signal(signal.SIGINT)
    printed = launcher.communicate(timeout=60)[1]
    assert launcher.returncode and b"stopped" in printed and b"Traceback" not in printed and len(starts()) == 2
    for lines in starts().values():
        with pytest.raises(ProcessLookupError):
            os.kill(int(lines[0].split()[0]), 0)
