"""The launcher's grids, own modules and zips."""

import json
import re
import shlex
import shutil
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import tyro

import ppo_cnn_domain
from harness import ROOT, tiny
from studies import STAND_IN, example, finished, launcher, starts
from sweep import pack, progress
from sweep.launch import Job

MY_ENVS = """
import gymnasium as gym
gym.register("MyRoom-v0", "minigrid.envs:EmptyEnv", kwargs={"size": 5, "max_steps": 12})
"""
COPY_A_RUN = f"""
import shutil, sys
shutil.copytree({str(ROOT / "tests" / "fixtures" / "format1")!r}, sys.argv[-2])
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    return launcher(tmp_path, monkeypatch, resumes=True)


@pytest.fixture
def planned(command, capsys):
    """From a command line to each run's flags."""

    def call(line):
        capsys.readouterr()
        assert not command(f"--dry-run {line}")
        return [shlex.split(run)[2:] for run in capsys.readouterr().out.splitlines()[:-1]]

    return call


def folders(runs):
    return {Path(flags[-2]) for flags in runs}


# ==== Grids =======================================================================================
def test_the_manuals_grid_runs_every_combination_for_every_seed(command):
    assert command(example("A grid of settings")) == 0
    seen = set()
    for folder in finished():
        flags = (folder / "starts").read_text().split()[2:]
        args = tyro.cli(ppo_cnn_domain.Args, args=flags)
        seen.add((args.learning_rate, args.ent_coef, args.seed))
    assert seen == {(x, y, s) for x in (1e-4, 5e-4) for y in (0.01, 0.05) for s in range(1, 6)}
    assert re.fullmatch(r"mine__ent-coef=0.01_learning-rate=1e-4__\w{8}__1", finished()[0].name)


def test_the_manuals_table_of_values(planned):
    page = (ROOT / "docs" / "studies.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\| `(--grid .*?)` \| `(.*?)` \| `(.*?)` \|", page)
    assert len(rows) == 3
    for option, *expected in rows:
        runs = planned(f"--script mine.py --seeds 1 {option}")
        assert [" ".join(flags[: flags.index("--seed")]) for flags in runs] == expected
        for flags in runs:
            tyro.cli(ppo_cnn_domain.Args, args=flags)


def test_a_wider_or_reordered_grid_keeps_its_folders(planned):
    narrow = folders(planned("--script mine.py --grid a-b=1,2 --grid c=x"))
    assert narrow < folders(planned("--script mine.py --grid c=y,x --grid a_b=3,2,1"))


def test_values_stay_text_and_each_gets_a_plain_folder_of_its_own(command):
    long = "é" * 300
    values = ["../../x", "a/b", "a:b", "A-b", "a-b", "$(id);'", "~", long + "1", long + "2"]
    option = shlex.quote(f"exp-name={','.join(values)}")
    assert command(f"--script mine.py --seeds 1 --grid {option}") == 0
    assert len({folder.name.lower() for folder in finished()}) == len(values)
    assert all(re.fullmatch(r"[\w.=+-]+", folder.name, re.ASCII) for folder in finished())
    assert {(folder / "starts").read_text().split()[3] for folder in finished()} == set(values)


def test_a_suite_takes_a_grid(planned):
    runs = planned("smoke --grid gamma=0.5,0.9")
    assert len(folders(runs)) == 16
    for flags in runs:
        assert f"__smoke__gamma={flags[flags.index('--gamma') + 1]}__" in flags[-2]


# ==== Own modules =================================================================================
def test_the_manuals_own_environment_reaches_the_report(command):
    shutil.copy(ppo_cnn_domain.__file__, "mine.py")
    Path("my_envs.py").write_text(MY_ENVS)
    line = example("Sweeping your own environment").replace("--seeds 1-3", "--seeds 1")
    sizes_only = tiny(ppo_cnn_domain)[2:]
    assert command(f"{line} {shlex.join(sizes_only)}", root=ROOT) == 0
    assert "MyRoom-v0" in Path("runs/mine/report/scores.csv").read_text()


# ==== Progress ====================================================================================
def test_progress_counts_the_steps_of_runs_that_are_under_way(tmp_path):
    jobs = [Job(Path("mine.py"), [], tmp_path / name) for name in ("done", "half", "waiting")]
    for job in jobs[:2]:
        job.run_dir.mkdir()
        (job.run_dir / "config.json").write_text('{"args": {"total_timesteps": 1000}}')
    (tmp_path / "done" / "finished").touch()
    (tmp_path / "half" / "episodes.csv").write_text("step,phase\n" + "8,0\n" * 500 + "480,0\n49")
    assert progress.steps_of(jobs) == (1480, 3000)
    jobs[2].flags = ["--total-timesteps", "5000"]
    assert progress.steps_of(jobs) == (1480, 7000)


def test_a_runs_warning_is_shown_once_and_while_it_trains(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    (tmp_path / "warning.txt").write_text("it keeps too much")
    with progress.shown([Job(Path(), [], tmp_path)]):
        deadline = time.monotonic() + 30
        while "it keeps too much" not in capsys.readouterr().out:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert not capsys.readouterr().out


def test_the_bar_shows_steps_and_the_time_left(command, capsys):
    command("--script mine.py --seeds 1-2")
    assert re.search(r"1.02k/1.02k \[00:\d\d<00:00, .*step/s, 2 of 2 runs", capsys.readouterr().err)


# ==== Zips ========================================================================================
def test_the_manuals_zip_carries_a_study_to_another_machine(command, tmp_path):
    for script in ROOT.glob("ppo_*.py"):
        Path(script.name).write_text(STAND_IN)
    line = example("Keeping runs in a zip")
    assert command(f"{line} --seeds 1", root=tmp_path) == 0

    shutil.rmtree("runs")
    assert command(line, root=tmp_path) == 0
    assert [file.parent.name[-1] for file in Path("runs").rglob("starts")] == ["2"] * 4
    assert len(pack.held(Path("smoke.zip"))) == 8
    assert Path("analysed").read_text() == "smoke.zip"


def test_the_real_analysis_scores_a_packed_run_as_it_scores_its_folder(command):
    Path("mine.py").write_text(COPY_A_RUN)
    scores = Path("runs/mine/report/scores.csv")
    line = "--script mine.py --seeds 1"
    assert command(line, root=ROOT) == 0
    from_the_folder = scores.read_text()
    assert command(f"{line} --pack x.zip", root=ROOT) == 0

    shutil.rmtree("runs")
    assert command(f"{line} --pack x.zip", root=ROOT) == 0
    assert scores.read_text() == from_the_folder
    assert not finished()


def test_a_run_is_in_the_zip_before_the_study_ends(command):
    wait = "for _ in range(200):\n    time.sleep(0.05)\n    assert not os.path.exists('z/x.zip')"
    Path("fail-2").write_text(wait)
    assert "AssertionError" in command("--script mine.py --seeds 1-2 --pack z/x.zip")
    assert pack.held(Path("z/x.zip")) == {finished()[0].name}
    assert [path.name for path in Path("z").glob("[!.]*")] == ["x.zip"]


def test_earlier_runs_are_added_and_each_is_analysed_once(command, planned):
    command("--script mine.py --seeds 1-2")
    assert command("--script mine.py --seeds 1 --pack runs/mine/x.zip") == 0
    assert Path("analysed").read_text().split() == ["runs/mine/x.zip", str(finished()[1])]
    assert all(len(lines) == 1 for lines in starts().values())
    with zipfile.ZipFile("runs/mine/x.zip") as archive:
        assert json.loads(archive.read(f"{finished()[0].name}/config.json"))
    assert len(planned("--script mine.py --pack runs/mine/x.zip")) == 4
    assert len(planned("--script mine.py")) == 5


def test_a_failure_to_pack_stops_no_run_and_spares_the_zip(command, capsys, monkeypatch):
    command("--script mine.py --seeds 1 --pack x.zip")
    before = Path("x.zip").read_bytes()
    monkeypatch.setattr("analyze.pack", mock.Mock(side_effect=OSError("no space")))
    assert command("--script mine.py --seeds 1-3 --pack x.zip").count("not in x.zip") == 2
    assert len(finished()) == 3 and Path("x.zip").read_bytes() == before
    assert "no space" in capsys.readouterr().out


def test_two_sweeps_that_share_a_zip_keep_each_others_runs(command, monkeypatch):
    command("--script mine.py --seeds 1-2")
    monkeypatch.setattr("os.fsync", lambda _: time.sleep(0.3))  # so that the two overlap
    jobs = [[Job(Path("mine.py"), [], folder)] for folder in finished()]
    with ThreadPoolExecutor() as threads:
        list(threads.map(pack.add_finished, [Path("x.zip")] * 2, jobs))
    assert pack.held(Path("x.zip")) == {folder.name for folder in finished()}


@pytest.mark.parametrize("damage", [lambda x: x[:-30], lambda x: x[:70] + bytes(20) + x[90:]])
def test_a_damaged_zip_is_refused_and_left_alone(command, damage):
    command("--script mine.py --seeds 1 --pack x.zip")
    damaged = damage(Path("x.zip").read_bytes())
    Path("x.zip").write_bytes(damaged)
    assert "x.zip is damaged" in command("--script mine.py --pack x.zip")
    assert len(finished()) == 1 and Path("x.zip").read_bytes() == damaged
