import os
import subprocess
import sys
from types import SimpleNamespace

import gymnasium as gym
import pytest
from PIL import Image

import faults
from harness import assert_refused, assert_same_run, config, run, table, tiny, train


class SeedSpy(gym.Wrapper):
    def __init__(self, env, seeds):
        super().__init__(env)
        self.seeds = seeds

    def reset(self, seed=None, options=None):
        self.seeds += [] if seed is None else [seed]
        return super().reset(seed=seed, options=options)


def test_layout_seeds_differ_between_runs_phases_training_and_evaluation(script, monkeypatch):
    seeds = []
    make_env = script.make_env
    door = "MiniGrid-GoToDoor-5x5-v0"
    agent = script.Agent(script.Args())
    optimizer = SimpleNamespace(param_groups=[{"lr": 0}])
    monkeypatch.setattr(script, "make_env", lambda args, _: SeedSpy(make_env(args, door), seeds))
    monkeypatch.setattr(script, "update", lambda *_: {})

    for seed in 0, 1, 2:
        args = script.Args(seed=seed, phase_steps=8)
        log = Steps()
        for _ in range(3):
            script.train_phase(args, agent, optimizer, log)
        script.play(agent, [script.make_eval_env(args, door, "original") for _ in range(8)], seed)
    assert len(set(seeds)) == len(seeds) == 3 * (3 * 8 + 8)


class Steps:
    step = 0

    def advance(self, steps, *_):
        self.step += steps


def test_evaluation_leaves_training_as_it_is(script, finished_run, tmp_path):
    train(script, tmp_path, "--eval-episodes", 0)
    assert table(tmp_path, "evals").empty
    assert_same_run(tmp_path, finished_run, logs=["episodes.csv"])


def test_relational_features_score_the_same_in_every_domain(domain_script, tmp_path):
    train(
        domain_script,
        tmp_path,
        "--features",
        "relational",
        "--env-id",
        "MiniGrid-Empty-5x5-v0",
        "--eval-episodes",
        8,
    )
    returns = table(tmp_path, "evals").groupby("step")["return"]
    assert (returns.nunique() == 1).all() and returns.first().nunique() > 1


def test_a_gif_for_each_evaluated_condition(script, tmp_path):
    slow = ["--env-id", "MiniGrid-Empty-5x5-v0"] * (
        script.EXPERIMENT == "domain"
    )  # a GoTo episode can end at once
    train(script, tmp_path, "--capture-video", *slow)
    conditions = table(tmp_path, "evals")[["env_id", "domain"]].drop_duplicates().values
    assert {path.name for path in tmp_path.glob("*.gif")} == {
        f"{env_id}_{domain}.gif" for env_id, domain in conditions
    }
    gifs = [Image.open(path) for path in tmp_path.glob("*.gif")]
    assert len(gifs) == 3 and max(gif.n_frames for gif in gifs) > 1


def test_track_without_wandb_says_what_to_install(script, tmp_path):
    assert_refused(
        run(script, *tiny(script), "--track", prepare=faults.without_wandb, cwd=tmp_path),
        "install wandb",
    )
    assert not list(tmp_path.rglob("config.json"))


@pytest.mark.parametrize("script", ["ppo_cnn_task"], indirect=True)
def test_track_mirrors_tensorboard(script, tmp_path):
    pytest.importorskip("wandb")
    offline = dict(
        WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_CACHE_DIR=str(tmp_path / "cache")
    )
    command = [
        sys.executable,
        script.__file__,
        *tiny(script),
        "--track",
        "--run-dir",
        tmp_path / "run",
    ]
    command += "--wandb-project-name my-project --wandb-entity my-lab".split()
    options = {"env": os.environ | offline, "cwd": tmp_path, "check": True, "timeout": 200}
    subprocess.run(command, **options)
    subprocess.run([*command, "--resume", "--total-timesteps", "320"], **options)

    records = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {x.name for x in records} == {f"run-{config(tmp_path / 'run')['wandb_id']}.wandb"}
    for record, updates in zip(records, (6, 4), strict=True):
        assert all(
            x in record.read_bytes() for x in (b"/original/return", b"my-project", b"my-lab")
        )
        assert (
            updates <= record.read_bytes().count(b"losses/value_loss") <= 2 * updates
        )  # summaries
