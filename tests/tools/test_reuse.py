"""A sweep keeps the runs of the user's code only when it is told to."""

import json
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest
import tyro

import analyze
import reproduce
from harness import FORMAT_1, ROOT, contents, edited, load
from own_project import FLAGS, SECRET, final_return, write_project
from studies import STAND_IN, finished, launcher
from sweep import suites

RESULTS = ROOT / "docs" / "results"
SWEEP = f"--seeds 1 -- {' '.join(FLAGS)}"


@pytest.fixture
def command(tmp_path, monkeypatch):
    write_project(tmp_path)
    return launcher(tmp_path, monkeypatch)


def planned(command, capsys, line, **options):
    capsys.readouterr()
    assert not command(f"--dry-run {line}", **options)
    *runs, analysis = map(shlex.split, capsys.readouterr().out.splitlines())
    return [Path(run[-2]).name for run in runs], analysis


def test_a_sweep_follows_the_users_files_and_copies_none(command, capsys):
    """The script opens data beside itself too, and lies in another folder than the sweep's."""
    Path("code").mkdir()
    shutil.move("lab", "code")
    reads = "import tyro\n\nPath(__file__).with_name('lab').stat()\n"
    edited("ppo_cnn_task", Path("code/mine.py"), ("import tyro\n", reads))
    line = f"--script code/mine.py {SWEEP}"
    assert command(line) == 0
    (first,) = finished()
    assert not any(SECRET.encode() in data for data in contents(Path("runs")).values())

    Path("pay.txt").write_text("0.5")  # no look at the code could show this
    before = contents(Path("runs"))
    assert all(x in command(line) for x in ("--resume", "another --out", first.name))
    assert contents(Path("runs")) == before

    assert (
        command(f"--resume {line}") == 0
        and "1 of the 1 runs were reused" in capsys.readouterr().out
    )
    assert command(f"--out new {line}") == 0
    assert [final_return(x) for x in (first, *Path("new").glob("mine__*"))] == [0.25, 0.5]


@pytest.mark.parametrize("more", ["", "--seeds 2", "--grid x=1,2", "-- --x 1", "--pack x.zip"])
def test_no_earlier_run_of_a_script_reaches_a_report_unasked(command, more):
    assert command("--script mine.py --seeds 1 --pack x.zip") == 0
    if "pack" in more:
        shutil.rmtree("runs")
    assert "keep them with --resume" in command(f"--script mine.py --seeds 1 {more}")
    assert command(f"--resume --script mine.py --seeds 1 {more}") == 0


@pytest.mark.parametrize(
    ("flags", "is_own"),
    [
        ("--relabel red:blue", False),
        ("--eval-env-ids MiniGrid-Empty-5x5-v0 lab.rooms:Room-v0", True),
        ("--env_id=lab.rooms:Room-v0", True),
    ],
)
def test_a_suite_needs_resume_only_on_an_environment_from_a_module(
    command, tmp_path, flags, is_own
):
    for script in ROOT.glob("ppo_*.py"):
        Path(script.name).write_text(STAND_IN)
    assert command(f"smoke --seeds 1 -- {flags}", tmp_path) == 0
    assert bool(command(f"smoke --seeds 1 -- {flags}", tmp_path)) == is_own


def test_a_run_that_failed_before_it_trained_is_nothing_to_keep(command):
    Path("mine.py").write_text(STAND_IN.replace('"step"] = 64', '"step"] = 0'))
    Path("fail-1").touch()
    assert "it went wrong" in command("--script mine.py --seeds 1")
    Path("fail-1").unlink()
    assert command("--script mine.py --seeds 1") == 0


def test_a_folder_that_is_marked_outdated_stays_out_of_reports(tmp_path):
    (shutil.copytree(FORMAT_1, tmp_path / "old") / "outdated").touch()
    runs, left_out = analyze.read_runs([tmp_path])
    assert not runs and "outdated" in str(left_out)


def test_a_run_of_another_release_is_neither_reused_nor_mixed_in(command, capsys):
    runs, analysis = planned(command, capsys, f"retraining --pack {RESULTS}/retraining/runs.zip")
    assert len(runs) == 10 and not any("runs.zip" in word for word in analysis)


@pytest.mark.parametrize("suite", sorted(set(suites.SUITES) - {"smoke"}))
@pytest.mark.publishing
def test_each_published_run_has_its_suites_flags(command, monkeypatch, tmp_path, suite):
    monkeypatch.syspath_prepend(ROOT)
    with mock.patch("reproduce.run_study") as study:
        command(suite)
    made = study.call_args.args[1]
    jobs = {reproduce.without_hash(job.run_dir.name): job for job in made.jobs}
    runs, _ = analyze.read_runs([RESULTS / suite / "runs.zip"])
    runs = [run for run in runs if run.config["encoder"] != "other"]  # no script of ours made those
    assert runs

    arms = analyze.grouped(runs, lambda run: Path(run.path).name.rpartition("__")[0])
    for first, *others in arms.values():
        job = jobs[reproduce.without_hash(Path(first.path).name)]
        (tmp_path / job.script.name).write_bytes(made.snapshots[job.script])
        script = load(tmp_path / job.script.name)
        args = tyro.cli(script.Args, args=job.flags)
        script.check_args(args)
        wanted = json.loads(json.dumps(asdict(args)))
        settings = wanted.keys() & first.flags.keys() - {"seed", "run_dir", "resume", "precision"}
        for run in first, *others:
            assert {x: run.flags[x] for x in settings} == {x: wanted[x] for x in settings}
