import itertools
import json
import shlex
import signal
import time

import pytest
import torch

import faults
from faults import at, kill
from harness import (
    ROOT,
    TWO,
    Process,
    assert_refused,
    assert_same_run,
    contents,
    resume,
    run,
    scalars,
    table,
    tiny,
    train,
    weights,
)

SCRIPTS = ["ppo_gnn_domain"]
KILLS = {
    "before the config": at("Run.write_config", 1, kill),
    "before the first checkpoint": faults.before_a_move(0, kill),
    "between the logs and the checkpoint": faults.before_a_move(2, kill),
    "before the first evaluation": at("log_evaluation", 1, kill),
    "in the first phase": at("update", 2, kill),
    "in a rollout": at("gae", 4, kill),
    "in an evaluation": at("play", 8, kill),
}


def shown(run_dir):
    return {tag: points for tag, points in scalars(run_dir).items() if tag != "charts/SPS"}


def test_one_seed_gives_one_run(script, finished_run, tmp_path):
    train(script, tmp_path / "same")
    train(script, tmp_path / "other", "--seed", 2)
    assert_same_run(tmp_path / "same", finished_run)
    assert not table(tmp_path / "other", "episodes").equals(table(finished_run, "episodes"))


@pytest.mark.parametrize("moment", KILLS)
def test_a_killed_run_ends_as_an_unbroken_one(script, finished_run, tmp_path, moment):
    assert resume(script, tmp_path, *tiny(script), prepare=KILLS[moment]).code == -signal.SIGKILL
    assert not (tmp_path / "finished").exists()
    result = resume(script, tmp_path, *tiny(script))
    assert result.code == 0, result.err
    assert_same_run(tmp_path, finished_run)
    assert shown(tmp_path) == shown(finished_run)  # each step once


def test_a_write_that_is_torn_at_any_place_costs_no_more_than_a_phase(tmp_path):
    script = ROOT / "ppo_cnn_domain.py"
    flags = [*tiny(script), "--total-timesteps", 64, "--view-size", 3, "--eval-episodes", 1]
    assert resume(script, tmp_path / "whole", *flags).code == 0
    for call in itertools.count(1):
        fault = faults.half_a_write(call)
        if resume(script, tmp_path / str(call), *flags, prepare=fault).code == 0:
            break
        assert resume(script, tmp_path / str(call), *flags).code == 0
        assert_same_run(tmp_path / str(call), tmp_path / "whole")
    assert call > 10


@pytest.mark.parametrize("script", TWO, indirect=True)
def test_a_run_killed_again_and_again_needs_no_flags_to_go_on(script, finished_run, tmp_path):
    assert (
        run(script, *tiny(script), "--run-dir", tmp_path, prepare=at("update", 4, kill)).code
        == -signal.SIGKILL
    )
    for fault in at("update", 1, kill), at("log_evaluation", 2, kill):
        assert resume(script, tmp_path, prepare=fault).code == -signal.SIGKILL
    assert resume(script, tmp_path).code == 0
    assert_same_run(tmp_path, finished_run)
    assert shown(tmp_path) == shown(finished_run)


def test_ctrl_c_prints_the_command_that_resumes(script, finished_run, tmp_path):
    result = run(script, *tiny(script), prepare=at("update", 4, faults.ctrl_c), cwd=tmp_path)
    assert_refused(result, "to go on: ")
    _, *command = shlex.split(result.err.split("to go on: ")[1])
    assert run(*command, cwd=tmp_path).code == 0
    (run_dir,) = tmp_path.glob("runs/*")
    assert_same_run(run_dir, finished_run)


def test_a_run_is_extended(script, finished_run, tmp_path):
    train(script, tmp_path, "--total-timesteps", 128)
    assert resume(script, tmp_path, "--total-timesteps", 192).code == 0
    assert_same_run(tmp_path, finished_run)
    assert json.loads((tmp_path / "config.json").read_text())["args"]["total_timesteps"] == 192


@pytest.mark.parametrize("flags", ["--total-timesteps 96", "--total-timesteps 64 --anneal-lr"])
def test_a_run_that_a_longer_one_would_not_begin_like_is_not_extended(script, tmp_path, flags):
    train(script, tmp_path, *flags.split())
    assert_refused(resume(script, tmp_path, "--total-timesteps", 192), flags.split()[1])


@pytest.mark.parametrize(
    ("flag", "old", "new"),
    [
        ("--seed", 1, 2),
        ("--gamma", 0.95, 0.9),
        ("--features", "ids", "onehot"),
    ],
)
def test_another_setting_is_refused_with_the_runs_own(script, copy, flag, old, new):
    before = contents(copy)
    assert_refused(resume(script, copy, flag, new), f"this run has {flag[2:]} {old}")
    assert contents(copy) == before


def flip_a_byte(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


DAMAGE = {
    "flipped byte": ("checkpoint.pt", flip_a_byte, "checkpoint.pt is damaged"),
    "cut checkpoint": (
        "checkpoint.pt",
        lambda data: data[:1000],
        "checkpoint.pt is missing or damaged",
    ),
    "cut config": ("config.json", lambda data: data[:100], "config.json is missing or damaged"),
    "newer format": (
        "config.json",
        lambda data: data.replace(b'"format": 1', b'"format": 2'),
        "newer format",
    ),
    "sibling": (
        "config.json",
        lambda data: data.replace(b'"env_id"', b'"env_ids"'),
        "another script",
    ),
    "cut log": ("episodes.csv", lambda data: data[:-9], "episodes.csv was changed"),
    "lost checkpoint": ("checkpoint.pt", None, "checkpoint.pt"),
    "lost episodes": ("episodes.csv", None, "episodes.csv was changed, cut or removed"),
    "lost evaluations": ("evals.csv", None, "evals.csv"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_folder_is_named_and_left_as_it_is(script, copy, damage):
    name, change, message = DAMAGE[damage]
    (copy / name).write_bytes(change((copy / name).read_bytes())) if change else (
        copy / name
    ).unlink()
    before = contents(copy)
    assert_refused(resume(script, copy, "--total-timesteps", 256), message)
    assert contents(copy) == before


def test_a_folder_that_a_live_process_writes_is_left_to_it(script, tmp_path):
    folder = tmp_path / "run"
    first = Process(
        script,
        *tiny(script),
        "--run-dir",
        folder,
        prepare=at("update", 3, faults.hang),
        cwd=tmp_path,
    )
    try:
        while first.process.is_alive() and not (tmp_path / "hanging").exists():
            time.sleep(0.05)
        before = contents(folder)
        assert_refused(resume(script, folder), "another process")
        assert contents(folder) == before
    finally:
        first.process.kill()
        first.result()


def test_a_finished_run_trains_no_further(script, copy):
    before = contents(copy)
    result = resume(script, copy)
    assert result.code == 0 and contents(copy) == before and "tools/evaluate.py" in result.out


def test_keep_checkpoints_keeps_the_weights_of_each_phase(script, tmp_path):
    train(script, tmp_path / "long", "--keep-checkpoints")
    train(script, tmp_path / "short", "--total-timesteps", 64)
    assert sorted(int(path.stem) for path in tmp_path.glob("long/checkpoints/*.pt")) == [
        0,
        64,
        128,
        192,
    ]
    first_phase = script.load_agent(tmp_path / "long", "checkpoints/64.pt").state_dict()
    torch.testing.assert_close(first_phase, weights(tmp_path / "short"), rtol=0, atol=0)


def test_a_checkpoint_marked_as_a_gpus_loads_on_the_cpu(script, copy, monkeypatch):
    checkpoint = torch.load(copy / "checkpoint.pt", weights_only=True)
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    torch.save(checkpoint, copy / "checkpoint.pt")
    assert b"cuda:0" in (copy / "checkpoint.pt").read_bytes()
    torch.testing.assert_close(
        script.load_agent(copy).state_dict(), checkpoint["agent"], rtol=0, atol=0
    )
    assert resume(script, copy, "--total-timesteps", 256).code == 0
