"""A sweep reuses a run for its code, flags and fingerprint, and never for its name."""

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
from harness import ROOT, contents, edited, load
from own_project import FLAGS, SECRET, final_return, write_project
from studies import finished, launcher
from sweep import plan, suites
from sweep.launch import Job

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
    assert command(line) == 0 and "1 of the 1 runs were reused" in capsys.readouterr().out

    Path("pay.txt").write_text("0.5")  # only a whole episode shows this
    assert command(line) == 0
    assert finished() == [first] and final_return(first) == 0.5
    assert [final_return(x) for x in Path("runs/mine/outdated").iterdir()] == [0.25]
    assert not any(SECRET.encode() in data for data in contents(Path("runs")).values())

    Path("code/lab/levels/c.txt").write_text("2")
    assert planned(command, capsys, line)[0] != [first.name]


def test_an_interrupted_run_with_own_modules_starts_afresh(tmp_path):
    job = Job(Path("mine.py"), [], tmp_path)
    assert job.is_resumable
    (tmp_path / "config.json").write_text('{"fingerprint": {"modules": "0"}}')
    assert not job.is_resumable
    job.flags.append("--resume-edited")
    assert job.is_resumable


def test_a_run_of_another_release_is_neither_reused_nor_mixed_in(command, capsys):
    runs, analysis = planned(command, capsys, f"retraining --pack {RESULTS}/retraining/runs.zip")
    assert len(runs) == 10 and not any("runs.zip" in word for word in analysis)


@pytest.mark.parametrize("suite", sorted(set(suites.SUITES) - {"smoke"}))
def test_each_published_run_has_its_suites_flags(command, monkeypatch, tmp_path, suite):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(plan.reuse, "fingerprints", lambda asked: [""] * len(asked))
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
