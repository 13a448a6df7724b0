"""The launcher, mostly on a stand-in for a training script. CI also runs the smoke suite."""

import inspect
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

import reproduce
from harness import ROOT, load
from studies import STAND_IN, finished, launcher, starts
from sweep import launch, suites

EDITED = STAND_IN.replace("sha256}", 'sha256, "edited": True}')
TYRO = """
import tyro
def main(gamma: float = 0.9): ...
tyro.cli(main, args={})
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    return launcher(tmp_path, monkeypatch, resumes=True)


@pytest.fixture
def slurm(monkeypatch):
    """Takes the place of sbatch. Unless a test says otherwise, no job ever starts."""
    executor = mock.Mock()
    executor.submit_array = lambda jobs: [mock.Mock(job_id=f"7_{i}") for i in range(len(jobs))]
    monkeypatch.setattr(pytest.importorskip("submitit"), "SlurmExecutor", lambda *_, **__: executor)
    monkeypatch.setattr(reproduce.shutil, "which", lambda name: name)
    return executor


def causes(message):
    return [line.partition(": ")[2] for line in message.splitlines() if line.startswith("why ")]


@pytest.mark.parametrize(
    ("suite", "count"),
    [
        ("paper", 160),
        ("paper --seeds 1-5", 40),
        ("paper --only tasks --only empty", 80),
        ("tuning --seeds 2", 23),
        ("smoke", 8),
    ],
)
def test_a_dry_run_prints_the_commands_and_writes_nothing(
    command, capsys, monkeypatch, suite, count
):
    monkeypatch.syspath_prepend(ROOT)  # for envs/
    command(f"{suite} --dry-run")
    *runs, analysis = map(shlex.split, capsys.readouterr().out.splitlines())
    assert len({run[-2] for run in runs}) == count
    assert "analyze.py" in analysis[1]
    assert not Path("runs").exists()


@pytest.mark.parametrize("what", ["paper", "--script mine.py"])
def test_an_unknown_entry_is_refused(command, capsys, what):
    assert command(f"{what} --only doors") == 2
    assert "--only doors is not one of" in capsys.readouterr().err


@pytest.mark.parametrize(("more", "is_fixed"), [("", True), ("--only king-mean", False)])
def test_a_whole_suite_is_analysed_by_its_fixed_measures(command, capsys, more, is_fixed):
    command(f"graphs --dry-run {more}")
    fixed = "--primary area --baseline none-flatten --baseline none-mean\n"
    assert capsys.readouterr().out.endswith(fixed) == is_fixed


def test_only_a_run_that_was_trained_in_one_go_gets_its_minutes(command):
    Path("fail-2").write_text("")
    command("--script mine.py --seeds 1-2")
    Path("fail-2").unlink()
    command("--script mine.py --seeds 1-2")
    whole, resumed = ((folder / "finished").read_text() for folder in finished())
    assert 0 <= float(whole) < 1 and resumed == ""


def test_the_sb3_suite_has_that_librarys_defaults(monkeypatch):
    signature = inspect.signature(pytest.importorskip("stable_baselines3").PPO)
    theirs = {name: parameter.default for name, parameter in signature.parameters.items()}
    monkeypatch.setattr(sys, "argv", ["script", *suites.SB3.split()])
    args = load(ROOT / "ppo_cnn_domain.py").parse_args()
    ours = {
        "learning_rate": args.learning_rate,
        "n_steps": args.num_envs * args.num_steps,
        "batch_size": args.num_steps / args.num_minibatches,
        "n_epochs": args.update_epochs,
        "gamma": args.gamma,
        "gae_lambda": args.gae_lambda,
        "clip_range": args.clip_coef,
        "normalize_advantage": args.norm_adv,
        "ent_coef": args.ent_coef,
        "vf_coef": args.vf_coef / 2,
        "max_grad_norm": args.max_grad_norm,
    }
    assert ours == {name: theirs[name] for name in ours}


def test_a_failed_run_stops_no_other_and_only_it_is_started_again(command):
    Path("fail-2").touch()
    message = command("--script mine.py --seeds 1-2,4 -- --heads 4")
    (log,) = Path("runs/mine/logs").glob("*__2.log")
    assert message.count("failed") == 1 and str(log) in message
    assert "it went wrong" in log.read_text()

    Path("fail-2").unlink()
    assert command("--script mine.py --seeds 1-2,4 -- --heads 4") == 0
    assert {seed: len(lines) for seed, lines in starts().items()} == {"1": 1, "2": 2, "4": 1}
    assert "--heads 4 --seed 2" in starts()["2"][1] and starts()["2"][1].endswith("--resume")


def test_each_distinct_cause_is_shown_once(command):
    for seed in 1, 3, 4:
        Path(f"fail-{seed}").write_text("sys.exit(f'error: {folder} is full')")
    Path("fail-2").touch()
    message = command("--script mine.py")
    assert causes(message) == ["error: RUN_DIR is full", "it went wrong"]
    assert "__1 and 2 more" in message and message.count("failed: ") == 4


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("sys.exit('error: bad gamma\\nsee --help')", "error: bad gamma"),
        ("raise ValueError('no room\\nat all')", "ValueError: no room"),
        ("try: 1 / 0\nexcept Exception: {}['key']", "KeyError: 'key'"),
        ("import atexit; atexit.register(int, 'x'); 1 / 0", "ZeroDivisionError: division by zero"),
        ("print('error: old news'); os.kill(os.getpid(), 9)", "killed by signal 9, often for"),
        ("print('50%', end=''); os.kill(os.getpid(), 15)", "killed by signal 15 (Terminated"),
        ("sys.exit(3)", "exit status 3, with no message"),
        ("sys.exit(0)", "the script ended without writing the file 'finished'"),
        ("os.write(2, b'bad \\xff byte'); sys.exit(1)", "bad \ufffd byte"),
    ],
)
def test_the_cause_is_that_of_the_latest_attempt(command, code, cause):
    Path("fail-1").write_text("sys.exit('error: an earlier one')")
    command("--script mine.py --seeds 1")
    Path("fail-1").write_text(code)
    (shown,) = causes(command("--script mine.py --seeds 1"))
    assert shown.startswith(cause)


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_the_message_is_taken_out_of_tyros_box(command, monkeypatch, encoding):
    unknown = [f"--unknown-flag-{i}" for i in range(9)]  # enough for several lines
    monkeypatch.setenv("PYTHONIOENCODING", encoding)
    Path("fail-1").write_text(TYRO.format(unknown))
    message = command("--script mine.py --seeds 1")
    assert causes(message) == [f"Unrecognized options: {', '.join(unknown)}"]


def test_other_code_or_flags_get_other_folders(command):
    command("--script mine.py --seeds 1")
    command("--script mine.py --seeds 1 -- --heads 2")
    Path("mine.py").write_text(STAND_IN + "# edited")
    command("--script mine.py --seeds 1")
    assert len(finished()) == 3


def test_an_edit_during_a_sweep_does_not_reach_it(command):
    Path("mine.py").write_text(STAND_IN + "pathlib.Path('mine.py').write_text('1 / 0')")
    assert command("--script mine.py --seeds 1-3 --workers 1") == 0
    assert len(starts()) == 3


def test_workers_are_spread_over_the_gpus(command, monkeypatch):
    monkeypatch.setattr(launch, "visible_gpus", lambda: ["3", "5"])
    command("--script mine.py --seeds 1-4 --workers 9999999999")
    assert sorted(lines[0].split()[1] for lines in starts().values()) == ["3", "3", "5", "5"]


def test_a_tilde_is_the_home_folder(command, monkeypatch):
    home = Path("home").absolute()
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    Path("mine.py").rename(home / "mine.py")
    assert command("--script=~/mine.py --seeds 1 --out=~/x --pack=~/x.zip") == 0
    assert list(home.glob("x/*/finished")) and (home / "x.zip").exists()
    assert not Path("~").exists()


@pytest.mark.parametrize("name", ["-x", "~"])
def test_a_folder_with_an_odd_name_reaches_the_script_as_that_folder(name):
    assert reproduce.user_path(f"./{name}") == Path.cwd() / name


def test_a_slurm_task_runs_on_a_node_that_cannot_import_the_tools(command, slurm):
    pickles = []

    def submit_array(jobs):
        pickles.extend(map(pytest.importorskip("cloudpickle").dumps, jobs))
        raise RuntimeError("sbatch refuses")

    slurm.submit_array = submit_array
    Path("my_envs.py").touch()
    Path("mine.py").write_text("import my_envs" + STAND_IN)
    assert command("--script mine.py --seeds 1 --slurm") == "error: sbatch refuses"

    requeued = "import pickle, sys; pickle.load(sys.stdin.buffer).checkpoint().result()"
    subprocess.run([sys.executable, "-I", "-c", requeued], input=pickles[0], check=True)
    assert len(finished()) == 1


def test_a_slurm_job_that_never_starts_is_not_given_an_old_cause(command, slurm, monkeypatch):
    Path("fail-1").touch()
    command("--script mine.py --seeds 1")
    monkeypatch.setattr(launch, "in_the_queue", set)
    monkeypatch.setattr(launch, "time", mock.Mock())
    (cause,) = causes(command("--script mine.py --seeds 1 --slurm"))
    assert "cancelled or lost" in cause


@pytest.mark.parametrize(
    ("squeue", "left"),
    [
        ('case "$*" in *--all*) echo 7_0;; esac', {"7_1"}),  # a hidden partition
        ('[ -n "$SQUEUE_STATES" ] || echo 7_0', {"7_1"}),
        ('[ -e "$0.asked" ] && echo 7_0 || { : > "$0.asked"; exit 1; }', {"7_1"}),  # busy at first
    ],
)
def test_no_queued_job_is_taken_to_have_ended(tmp_path, monkeypatch, squeue, left):
    (tmp_path / "squeue").write_text(f"#!/bin/sh\n{squeue}\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SQUEUE_STATES", "running")
    monkeypatch.setattr(launch, "time", mock.Mock())
    assert {"7_0", "7_1"} - launch.in_the_queue() == left


def test_the_limits_on_seeds_are_inclusive():
    assert len(reproduce.seed_list("1-10000,5-9")) == 10_000
    assert reproduce.seed_list("4294967295,0") == [0, 2**32 - 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("smoke --seeds 5-1", "not a list of seeds"),
        ("smoke --seeds 1-9999999999", "10,000 runs"),
        (f"smoke --seeds 1-{10**30}", "10,000 runs"),
        ("smoke --seeds 1-2501", "10,004 runs"),
        ("smoke --seeds 4294967296", "2**32 - 1"),
        ("smoke " + " ".join(f"--grid x{i}=1,2" for i in range(40)), "10,000 runs"),
        ("smoke --workers 0", "--workers"),
        ("smoke --partition 'a\ntouch x'", "not a partition's name"),
        ("smoke --out=~nobody-at-all/x", "unknown user"),
        ("smoke --pack runs", ".zip"),
        ("smoke -- --seed 3", "--seed is set for each run"),
        ("smoke -- --run_dir=x", "--run-dir is set for each run"),
        ("smoke --grid seed=1,2", "--seed is set for each run"),
        ("smoke --grid resume=true,false", "--resume is set for each run"),
        ("smoke --grid gamma", "not FLAG=A,B"),
        ("smoke --grid gamma=1,", "not FLAG=A,B"),
        ("smoke --grid ../x=1", "not FLAG=A,B"),
        ("smoke --grid gamma=1,1", "a value twice"),
        ("smoke --grid 'gamma=1 --seed 3'", "a flag among its values"),
        ("smoke --grid ent-coef=1 --grid ent_coef=2", "ent-coef twice"),
        ("smoke --grid gamma=0,1 -- --gamma=1", "both in --grid and after --"),
        ("smoke --grid cuda=true,false -- --no-cuda", "both in --grid and after --"),
        ("--script typo.py", "typo.py"),
    ],
)
def test_bad_input(command, capsys, line, cause):
    status = command(line)
    assert status and cause in f"{status} {capsys.readouterr().err}"
    assert not Path("runs").exists()


def test_ctrl_c_leaves_no_process_behind(command):
    Path("mine.py").write_text(EDITED.replace("time.sleep(300)", "print('hung'); time.sleep(300)"))
    flags = "--script mine.py --seeds 1-3 --workers 2 -- --hang".split()
    process = subprocess.Popen(
        [sys.executable, ROOT / "tools" / "reproduce.py", *flags],
        stderr=subprocess.PIPE,
        # a background job inherits "ignore"
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while (
        process.poll() is None and sum("hung" in x.read_text() for x in Path().rglob("*.log")) < 2
    ):
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)

    printed = process.communicate(timeout=60)[1]
    assert process.returncode and b"stopped" in printed and b"Traceback" not in printed
    assert (
        b"with --resume" in printed
        and b"2 of them have edited code, and will start again" in printed
    )
    assert len(starts()) == 2
    for lines in starts().values():
        with pytest.raises(ProcessLookupError):
            os.kill(int(lines[0].split()[0]), 0)


def test_a_squeue_that_keeps_failing_ends_in_a_message_and_cancels_nothing(
    command, slurm, monkeypatch
):
    for name, body in {
        "squeue": "echo no controller >&2; exit 1",
        "scancel": ": > cancelled",
    }.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd())
    monkeypatch.setattr(launch, "time", mock.Mock())
    assert "squeue keeps failing: no controller" in command("--script mine.py --seeds 1 --slurm")
    assert not Path("cancelled").exists()


@pytest.mark.parametrize("out", ["a\ntouch x", "100%j", "it's"])
def test_the_sbatch_file_asks_for_requeueing_and_holds_none_of_the_users_text(
    command, monkeypatch, out
):
    pytest.importorskip("submitit")
    for name in "sbatch", "srun":
        Path(name).write_text('#!/bin/sh\ncp "$1" submitted; exit 1\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd() + os.pathsep + os.environ["PATH"])
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    assert command(f"--script mine.py --seeds 1-2 --slurm --out {shlex.quote(out)}")
    text = Path("submitted").read_text()
    assert "\n#SBATCH --requeue\n" in text and "home/.cache/mp-ppo" in text and out not in text


@pytest.mark.parametrize(
    ("gpus", "gigabytes", "workers"), [(0, 0, 32), (1, 80, 4), (2, 5, 4), (1, 1, 1)]
)
def test_the_default_number_of_workers_fits_the_cards(monkeypatch, gpus, gigabytes, workers):
    card = mock.Mock(total_memory=gigabytes * 2**30)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: gpus > 0)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: card)
    assert launch.default_workers(use_gpus=True) == workers
    assert launch.default_workers(use_gpus=False) == 32


def test_reused_runs_are_counted(command, capsys):
    command("--script mine.py --seeds 1-2")
    assert "reused" not in capsys.readouterr().out
    command("--script mine.py --seeds 1-3")
    assert "2 of the 3 runs were reused, not trained now." in capsys.readouterr().out


@pytest.mark.parametrize("trust", ["", "--resume-edited", "-- --resume-edited"])
def test_an_edited_copys_run_starts_afresh_unless_it_is_trusted(command, trust):
    Path("mine.py").write_text(EDITED)
    Path("fail-1").touch()
    command("--script mine.py --seeds 1")
    Path("fail-1").unlink()
    assert command(f"--script mine.py --seeds 1 {trust}") == 0
    assert ["--resume-edited" in line for line in starts()["1"]] == (
        [False, True] if trust else [False]
    )
    assert len(list(Path("runs/mine").glob("interrupted/*/checkpoint.pt"))) == (0 if trust else 1)


def test_only_slurms_own_restarts_are_limited(command, monkeypatch):
    Path("mine.py").write_text(EDITED)
    Path("fail-1").touch()
    for _ in range(6):
        command("--script mine.py --seeds 1")
    assert len(list(Path("runs/mine/interrupted").iterdir())) == 5

    (folder,) = Path("runs/mine").glob("mine__*")
    for restarts in "3", "4":
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        with pytest.raises(RuntimeError):
            launch.Job(Path("mine.py"), ["--seed", "1"], folder)()
        assert len(list(Path("runs/mine/interrupted").iterdir())) == 6
