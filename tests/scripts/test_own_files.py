"""The user's modules and data are used where they lie. A run keeps their hashes, and no copy."""

import hashlib
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

from faults import at, kill
from harness import (
    FORMAT_1,
    ROOT,
    assert_refused,
    assert_same_run,
    config,
    contents,
    edited,
    resume,
    run,
    table,
)
from madeup import edit_config, report
from own_project import FLAGS, SECRET, final_return, write_project

SCRIPT = ROOT / "ppo_cnn_task.py"
REGISTER = "import gymnasium\ngymnasium.register('Own-v0', 'minigrid.envs:EmptyEnv')"
EVALUATE = ROOT / "tools" / "evaluate.py"


@pytest.fixture
def home(tmp_path):
    return write_project(tmp_path / "home")


def train(home, name, *flags, script=SCRIPT, **options):
    result = run(script, *FLAGS, "--run-dir", f"runs/{name}", *flags, cwd=home, **options)
    assert result.code == 0 or options, result.err
    return home / "runs" / str(name)


def install(site, _script):
    sys.path.append(str(site))


def arms(home):
    return sorted(map(list, report(home / "runs").scores.groupby("arm")["seed"].unique()))


def test_a_run_holds_the_hash_of_each_file_and_the_text_of_none(home):
    for name in "first", "from the bytecode":
        folder = train(home, name)
        names = ["level.txt", "my_envs.py", "my_secrets.py", "room.json"]
        hashes = {str(home / x): hashlib.sha256((home / x).read_bytes()).hexdigest() for x in names}
        assert config(folder)["files"] == hashes
        assert not any(SECRET.encode() in data for data in contents(folder).values())


@pytest.mark.parametrize("place", ["import tyro\n", "import sys\n"])
def test_a_copy_may_import_the_module_anywhere(home, place):
    mine = edited(SCRIPT.stem, home / "mine.py", (place, f"import my_envs\n{place}"))
    folder = train(home, "run", "--env-ids", "Room-v0", script=mine)
    assert {"my_envs.py", "room.json"} <= {Path(path).name for path in config(folder)["files"]}


@pytest.mark.parametrize("name", ["room.json", "level.txt", "my_secrets.py"])
def test_another_version_of_any_file_makes_another_arm(home, name):
    train(home, "1", "--seed", 1)
    moved = shutil.copytree(home, home.with_name("moved"), ignore=shutil.ignore_patterns("runs"))
    shutil.copytree(train(moved, "2", "--seed", 2), home / "runs" / "2")
    (home / name).write_text((home / name).read_text() + "\n")
    train(home, "3", "--seed", 3)
    assert arms(home) == [[1, 2], [3]]


def test_an_installed_module_counts_if_an_id_names_it(home):
    site = home / "envs" / "site-packages"
    site.mkdir(parents=True)
    (site / "envs.py").write_text(f"import other\n{REGISTER}")
    (site / "other.py").touch()
    folder = train(home, "run", "--env-ids", "envs:Own-v0", prepare=partial(install, site))
    assert list(config(folder)["files"]) == [str(site / "envs.py")]


def test_seeds_may_read_different_levels_of_one_folder(home):
    (home / "levels").mkdir()
    for number in range(200):
        (home / "levels" / f"{number}.txt").write_text("5")
    flags = ["--env-ids", "my_envs:Levels-v0", "--seed"]
    first, second = (config(train(home, seed, *flags, seed))["files"] for seed in (1, 2))
    assert first.keys() != second.keys()
    (home / "levels" / "new.txt").write_text("5")
    train(home, 3, *flags, 3)
    assert arms(home) == [[1, 2], [3]]


def rewrite(name, function, *arguments):
    Path(name).write_text(Path(name).read_text() + "\n")
    return function(*arguments)


def rewrite_the_room(*arguments):
    return rewrite("room.json", *arguments)


def rewrite_the_module(*arguments):
    return rewrite("my_envs.py", *arguments)


@pytest.mark.parametrize(("edit", "mixed"), [(rewrite_the_room, True), (rewrite_the_module, False)])
def test_data_that_changes_under_a_run_reaches_it_and_a_module_does_not(home, edit, mixed):
    train(home, "1", "--seed", 1)
    train(home, "2", "--seed", 2, prepare=at("update", 1, edit))
    assert arms(home) == ([[1], [2]] if mixed else [[1, 2]])


def test_a_module_may_hold_state_so_its_run_resumes_only_when_told(home):
    whole = train(home, "whole")
    cut = train(home, "cut", prepare=at("update", 2, kill))
    assert_refused(resume(SCRIPT, cut, cwd=home), "your modules", "--resume-edited")
    assert resume(SCRIPT, cut, "--resume-edited", cwd=home).code == 0
    assert_same_run(cut, whole)
    assert not config(cut)["edits"]


def test_a_run_is_played_from_any_folder_and_after_a_move(home, tmp_path):
    folder = train(home, "run")
    expected = f"return {final_return(folder):.3f}"
    assert expected in run(EVALUATE, folder, "--out", "x.csv", cwd=tmp_path).out
    assert (tmp_path / "x.csv").exists()
    moved = home.rename(tmp_path / "moved")
    assert_refused(run(EVALUATE, moved / "runs" / "run"), "my_envs")
    assert expected in run(EVALUATE, "runs/run", cwd=moved).out


@pytest.mark.parametrize("name", ["room.json", "my_envs.py"])
def test_only_the_files_that_last_trained_are_played(home, name):
    folder = train(home, "run")
    (home / name).write_text((home / name).read_text() + "\n")
    assert_refused(run(EVALUATE, folder, cwd=home), name, "has changed")
    assert run(EVALUATE, folder, "--no-check", cwd=home).code == 0

    result = resume(SCRIPT, folder, "--resume-edited", "--total-timesteps", 96, cwd=home)
    assert "differs from the one that began" in result.err and config(folder)["edits"]
    assert run(EVALUATE, folder, cwd=home).code == 0


def test_a_released_folder_plays_from_its_copies_of_modules(tmp_path):
    folder = shutil.copytree(FORMAT_1.with_name("format1_modules"), tmp_path / "run")
    result = run(EVALUATE, folder)
    assert f"return {table(folder, 'evals')['return'].iloc[-1]:.3f}" in result.out, result.err
    edit_config(shutil.copytree(folder, tmp_path / "other"), modules={"my_envs.py": "0" * 64})
    assert report(tmp_path).scores["arm"].nunique() == 2
