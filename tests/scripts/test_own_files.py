"""The user's modules and data are used where they lie. A run keeps a fingerprint, and no copy."""

import hashlib
import os
import shutil
import zipfile

import pytest

import analyze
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
EVALUATE = ROOT / "tools" / "evaluate.py"


@pytest.fixture
def home(tmp_path):
    return write_project(tmp_path / "home")


def train(home, name, *flags, script=SCRIPT, **options):
    result = run(script, *FLAGS, "--run-dir", f"runs/{name}", *flags, cwd=home, **options)
    assert result.code == 0 or options, result.err
    return home / "runs" / str(name)


def arms(home):
    return sorted(map(list, report(home / "runs").scores.groupby("arm")["seed"].unique()))


def change(path, text="\n"):
    path.write_text(path.read_text() + text)


def test_neither_a_run_nor_a_zip_gives_away_a_file_and_a_zip_names_no_path(home):
    folder = train(home, "run", "--run-dir", home / "runs" / "run")
    hashed = hashlib.sha256(SECRET.encode()).hexdigest()
    assert not any(
        x.encode() in data for x in (SECRET, hashed) for data in contents(folder).values()
    )

    older = shutil.copytree(FORMAT_1, home / "runs" / "older")
    files = {str(home / ".env"): hashed}
    edit_config(
        older, files=files, first_files=files, working_dir=str(home), import_path=[str(home)]
    )
    analyze.pack(analyze.read_runs([home / "runs"])[0], home / "runs.zip")
    with zipfile.ZipFile(home / "runs.zip") as archive:
        packed = b"".join(map(archive.read, archive.namelist())).decode()
    assert not any(x in packed for x in (SECRET, hashed[:8], str(home), str(ROOT), ".env"))
    assert len(analyze.load(home / "runs.zip")) == 2


@pytest.mark.parametrize(("name", "text"), [("levels/a.txt", "2"), ("levels/c.txt", "3")])
def test_arms_between_which_the_task_changed_get_no_verdict(home, name, text):
    train(home, "1", "--exp-name", "before")
    (home / "lab" / name).touch()
    change(home / "lab" / name, text)
    train(home, "2", "--exp-name", "after")
    result = report(home / "runs")
    assert "get no verdict: the task differs" in result.text
    assert not result.comparisons["primary"].any()


@pytest.mark.parametrize("env_id", ["Room-v0", "Shaky-v0"])
def test_a_cache_a_move_and_chance_do_not_part_seeds_and_a_module_does(home, env_id):
    flags = ["--env-ids", f"lab.rooms:{env_id}", "--seed"]
    train(home, "1", *flags, 1)
    moved = shutil.copytree(home, home.with_name("moved"), ignore=shutil.ignore_patterns("runs"))
    shutil.copytree(train(moved, "2", *flags, 2), home / "runs" / "2")
    change(home / "lab" / "settings.py")
    train(home, "3", *flags, 3)
    assert arms(home) == [[1, 2], [3]]


def test_a_temporary_module_of_torch_geometric_is_none_of_the_users(make, tmp_path):
    variant = make("edge_index", "ppo_gnn_task")
    folder = train(tmp_path, "run", "--env-ids", "MiniGrid-Empty-5x5-v0", script=variant)
    assert config(folder)["fingerprint"]["modules"] == ""


def test_a_mapped_file_is_not_read(home):
    os.truncate(home / "lab" / "textures.bin", 2**40)  # it takes no room, and hours to read
    assert (train(home, "run") / "finished").exists()


def test_a_module_counts_however_late_it_is_imported(home):
    mark = "    # EDIT: what must be kept"
    mine = edited("ppo_cnn_task", home / "mine.py", (mark, f"    if phase: import late\n{mark}"))
    for seed, text in enumerate(["A = 1", "A = 1", "A = 2"], 1):
        (home / "late.py").write_text(text)
        train(home, seed, "--env-ids", "MiniGrid-Empty-5x5-v0", "--seed", seed, script=mine)
    assert arms(home) == [[1, 2], [3]]


def test_a_run_that_went_on_with_another_module_is_of_neither_version(home):
    prints = [config(train(home, "old"))["fingerprint"]["modules"]]
    cut = train(home, "cut", prepare=at("update", 2, kill))
    change(home / "lab" / "settings.py")
    assert resume(SCRIPT, cut, "--resume-edited", cwd=home).code == 0
    prints += [config(x)["fingerprint"]["modules"] for x in (cut, train(home, "new"))]
    assert len(set(prints)) == 3


def test_an_older_fingerprint_of_the_same_task_still_gets_a_verdict(home):
    """It had a digest of the task's classes after that of its behaviour."""
    old = train(home, "1", "--exp-name", "before")
    edit_config(old, fingerprint={k: x + "01234567" for k, x in config(old)["fingerprint"].items()})
    train(home, "2", "--exp-name", "after")
    assert report(home / "runs").comparisons["primary"].any()


def test_a_module_may_hold_state_so_its_run_resumes_only_when_told(home):
    whole = train(home, "whole")
    cut = train(home, "cut", prepare=at("update", 2, kill))
    assert_refused(resume(SCRIPT, cut, cwd=home), "your own", "--resume-edited")
    assert resume(SCRIPT, cut, "--resume-edited", cwd=home).code == 0
    assert_same_run(cut, whole)
    assert not config(cut)["edits"]


def test_a_run_is_played_from_any_folder_and_after_a_move(home, tmp_path):
    folder = train(home, "run")
    expected = f"return {final_return(folder):.3f}"
    assert expected in run(EVALUATE, folder, "--out", "x.csv", cwd=tmp_path).out
    assert (tmp_path / "x.csv").exists()
    moved = home.rename(tmp_path / "moved")
    assert expected in run(EVALUATE, moved / "runs" / "run").out
    assert_refused(run(EVALUATE, shutil.copytree(moved / "runs" / "run", tmp_path / "x")), "lab")
    assert expected in run(EVALUATE, "runs/run", cwd=moved).out


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [("lab/levels/a.txt", "2", "has changed"), ("pay.txt", "9", "cannot repeat")],
)
def test_a_changed_task_is_played_only_when_told(home, name, text, cause):
    folder = train(home, "run")
    (home / name).write_text(text)
    assert_refused(run(EVALUATE, folder, cwd=home), cause)
    assert run(EVALUATE, folder, "--no-check", cwd=home).code == 0

    assert resume(SCRIPT, folder, "--resume-edited", "--total-timesteps", 96, cwd=home).code == 0
    assert run(EVALUATE, folder, cwd=home).code == 0


def test_a_released_folder_plays_from_its_copies_of_modules(tmp_path):
    folder = shutil.copytree(FORMAT_1.with_name("format1_modules"), tmp_path / "run")
    result = run(EVALUATE, folder)
    assert f"return {table(folder, 'evals')['return'].iloc[-1]:.3f}" in result.out, result.err
    edit_config(shutil.copytree(folder, tmp_path / "other"), modules={"my_envs.py": "0" * 64})
    assert report(tmp_path).scores["arm"].nunique() == 2
