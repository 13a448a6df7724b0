"""The names that version 1.0's tools offered, called as a user's program would call them."""

import sys
from argparse import Namespace
from pathlib import Path

import pytest

import launch
import ppo_cnn_domain
import reproduce
import sb3_baseline
import suites
import sync

SOURCE = b"import os, sys; os.makedirs(sys.argv[-2]); open(sys.argv[-2] + '/finished', 'w')"


def test_a_sweep_keeps_its_folders_and_can_be_run_step_by_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "visible_gpus", list)
    Path("mine.py").write_bytes(SOURCE)
    args = Namespace(
        script=Path("mine.py"),
        flags=["--heads", "4"],
        seeds=reproduce.seed_list("3,1-2"),
        out=Path("out"),
        slurm=False,
        workers=2,
    )
    jobs, snapshots = reproduce.plan_sweep(args)
    assert snapshots == {Path("out/scripts/abdf6441/mine.py"): SOURCE}
    assert reproduce.fingerprint(SOURCE) == "abdf6441"
    assert jobs[0] == launch.Job(
        script=Path("out/scripts/abdf6441/mine.py"),
        flags=["--heads", "4", "--seed", "1"],
        run_dir=Path("out/mine__eefd220f__1"),
    )
    assert jobs[0].log == Path("out/logs/mine__eefd220f__1.log")
    assert jobs[0].command[-3:] == ["--run-dir", "out/mine__eefd220f__1", "--resume"]

    reproduce.write_snapshots(snapshots)
    reproduce.train(args, jobs[:1])
    assert list(launch.run_locally(jobs[1:2], workers=1)) == jobs[1:2]
    assert jobs[2].start(NAME="value").wait() == 0
    assert all(job.finished for job in jobs)


def test_a_suite_keeps_its_folders(monkeypatch):
    monkeypatch.setattr(sys, "argv", "reproduce.py smoke -- --gamma 0.5".split())
    jobs, snapshots = reproduce.plan_suite(reproduce.parse_args())
    assert jobs[0].run_dir == Path("runs/smoke/ppo_cnn_domain__smoke-5d2fdc5c__1")
    assert snapshots[jobs[0].script] == (reproduce.ROOT / "ppo_cnn_domain.py").read_bytes()

    args = Namespace(suite="paper", flags=[], seeds=[1, 2], out=Path("out"))
    jobs, _ = reproduce.plan_suite(args)
    assert jobs[3].script == Path("out/scripts/ppo_gnn_domain.py")
    assert [job.run_dir.name for job in jobs[5:9]] == [
        "ppo_gnn_domain__object__1",
        "ppo_cnn_task__tasks__1",
        "ppo_gnn_task__tasks__1",
        "ppo_cnn_domain__empty__2",
    ]


def test_suites():
    entry = suites.unswitched("door", "ids", mission=True)
    flags = f"--env-id {suites.ENVS['door']} --switch-prob 0 --features ids --observe-mission"
    assert entry == suites.Entry(label="door-ids-mission", experiment="domain", flags=flags)
    assert suites.SUITES["continual"][1].recipe == "replay"


@pytest.mark.parametrize("norm_adv", [False, True])
def test_the_baseline_normalises_advantages_only_when_the_script_does(norm_adv):
    args = ppo_cnn_domain.Args()
    args.norm_adv = norm_adv
    model = sb3_baseline.make_model("cnn", "MiniGrid-Empty-5x5-v0", args)
    assert model.normalize_advantage == norm_adv


def test_sync(tmp_path):
    block = "# >>> encoder\nb = 2\n# <<< encoder\n"
    for name in sync.SCRIPTS:
        (tmp_path / name).write_text(f'"""Mine."""\na = 1\n{block}')
    source = tmp_path / "ppo_cnn_task.py"
    assert sync.split(source) == [
        ("own", '"""Mine."""\n'),
        ("shared", "a = 1\n"),
        ("encoder", block),
        ("shared", ""),
    ]

    source.write_text(source.read_text().replace("a = 1", "a = 3"))
    assert sync.carried_over(source, tmp_path / "ppo_gnn_task.py") == source.read_text()
    assert "a = 3" in sync.drift(tmp_path)
    sync.sync(source)
    assert sync.drift(tmp_path) == ""
