"""A user's own metric, environment and held-out tasks get from a copied script to the report."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from faults import at, kill
from harness import (
    FORMAT_1,
    ROOT,
    assert_refused,
    assert_same_run,
    edited,
    resume,
    run,
    table,
    tiny,
    train,
    warnings_of,
)
from madeup import report
from samples import random_views

SCRIPTS = ["ppo_gnn_domain"]
MANUAL = (ROOT / "docs" / "modify.md").read_text()
ROOM = "my_envs:MyRoom-v0"
HELD_OUT = "MiniGrid-GoToDoor-6x6-v0"
EXTENDED = """
import gymnasium as gym
import numpy as np
from minigrid.core import constants
from minigrid.core.world_object import Ball, WorldObj
from minigrid.envs import EmptyEnv

for name in "orange", "pink":
    constants.COLOR_TO_IDX[name] = len(constants.COLOR_TO_IDX)
    constants.COLORS[name] = np.array([255, 150, 100])
constants.OBJECT_TO_IDX["gem"] = 13
constants.STATE_TO_IDX["shiny"] = 3


class Gem(WorldObj):
    def encode(self):
        return 13, constants.COLOR_TO_IDX["pink"], 3

    def render(self, image):
        image[:] = 200


class Mine(EmptyEnv):
    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        self.put_obj(Gem("gem", "pink"), 2, 2)
        self.put_obj(Ball("orange"), 3, 1)
        self.mission = "find the pink gem"


gym.register("mine/Gems-v0", Mine, kwargs={"size": 5, "max_steps": 6})
"""


def example(heading, language):
    return re.search(rf"## {heading}\n.*?```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]


def env_flag(script):
    return "--env-id" if script.EXPERIMENT == "domain" else "--env-ids"


@pytest.fixture
def mine(script, tmp_path):
    """A copy of the script, with the manual's environment beside it."""
    (tmp_path / "my_envs.py").write_text(example("Your own environment", "python"))
    return edited(script.__name__, tmp_path / f"my_{script.EXPERIMENT}.py")


def test_the_three_measures_on_a_network_made_by_hand(script):
    agent, views = script.Agent(script.Args()), random_views(script)
    for parameter in agent.parameters():
        parameter.data.zero_()
    agent.encoder.readout.bias.data[:32] = 1
    agent.actor[0].bias.data[:3] = torch.tensor([4.0, -4.0, 2.0])  # tanh(2) is 0.96
    expected = {"dormant": 96 / 128, "saturated": 2 / 64, "weight_norm": (32 + 36) ** 0.5}
    assert script.measure(agent, views) == pytest.approx(expected)


def test_the_manuals_metric_is_scored_and_compared(tmp_path):
    lines = example("Your own metric", "diff").splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] == sign) for sign in "-+")
    for base in "ppo_cnn_domain", "ppo_gnn_domain":
        path = edited(base, tmp_path / f"{base}.py", (old, new))
        train(path, tmp_path / "runs" / base)

    logged = table(tmp_path / "runs" / "ppo_gnn_domain", "metrics")
    assert list(logged) == ["step", "name", "value"]
    values = logged.pivot(index="step", columns="name", values="value")
    assert list(values) == ["activation", "dormant", "saturated", "weight_norm"]
    assert values.index.tolist() == [0, 64, 128, 192]

    result = report(tmp_path / "runs")
    score = result.scores.query("arm == 'ppo_gnn_domain' and metric == 'activation'")["value"]
    assert score.tolist() == pytest.approx([values["activation"][192]])
    assert "activation" in set(result.comparisons["metric"])


def test_a_metrics_file_of_the_users_own_is_left_alone(domain_script, tmp_path):
    """The release that wrote this folder had no such log."""
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    (tmp_path / "metrics.csv").write_text("step,name,value\n1,mine,2\n")
    result = resume(domain_script, tmp_path, "--total-timesteps", 768, "--resume-edited")
    assert_refused(result, "your own", "metrics.csv")
    assert (tmp_path / "metrics.csv").read_text() == "step,name,value\n1,mine,2\n"


def test_the_manuals_environment_is_resumed_filmed_loaded_and_reported(script, mine, tmp_path):
    whole, cut = tmp_path / "whole", tmp_path / "runs" / "cut"
    flags = [*tiny(mine), env_flag(script), ROOM]
    train(mine, whole, *flags)
    assert run(mine, *flags, "--run-dir", cut, prepare=at("update", 4, kill)).code < 0

    result = resume(cut / mine.name, cut, "--capture-video", "--resume-edited", cwd=tmp_path)
    assert result.code == 0 and not warnings_of(result)
    assert_same_run(cut, whole)
    assert Image.open(cut / "my_envs_MyRoom-v0_original.gif").size == (156, 156)
    assert ROOM in set(report(tmp_path / "runs").scores["env_id"])

    program = f"import {mine.stem} as ppo; print(type(ppo.load_agent('runs/cut')).__name__)"
    loaded = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert loaded.stdout == b"Agent\n"


@pytest.mark.parametrize("features", ["onehot", "relational"])
def test_minigrids_tables_may_be_extended(tmp_path, features):
    (tmp_path / "gems.py").write_text(EXTENDED)
    mine = edited("ppo_gnn_domain", tmp_path / "mine.py")
    flags = "--env-id gems:mine/Gems-v0 --observe-mission --capture-video"
    flags += f" --relabel gem:key key:gem pink:red red:pink --features {features}"
    train(mine, tmp_path / "run", *flags.split())
    assert len(list(tmp_path.glob("run/*.gif"))) == 3

    stem = torch.load(tmp_path / "run" / "checkpoint.pt")["agent"]["encoder.stem.0.weight"]
    assert stem.shape[1] == {"onehot": 14 + 8 + 4 + 1, "relational": 14 + 1}[features]


@pytest.mark.parametrize("size", [3, 9])
def test_another_view_size_trains(script, tmp_path, size):
    flags = f"--view-size {size} --features relational --observe-mission --capture-video"
    assert not warnings_of(train(script, tmp_path, *flags.split(), "--total-timesteps", 64))
    width = {"gnn": 128, "cnn": 112}[script.ENCODER]
    assert script.load_agent(tmp_path).encoder.readout.in_features == (size - 2) ** 2 * width


def test_babyai_keeps_its_rejections_to_itself(script, capsys):
    env = script.make_env(script.Args(), "BabyAI-GoToLocal-v0")
    tries = []
    generate = env.unwrapped.gen_mission
    env.unwrapped.gen_mission = lambda: tries.append(1) or generate()
    for seed in range(30):
        env.reset(seed=seed)
    assert len(tries) > 30 and capsys.readouterr().out == ""


def test_held_out_tasks_are_evaluated_apart(script, finished_run, tmp_path):
    folder = tmp_path / "run"
    flags = [*tiny(script), "--eval-env-ids", HELD_OUT]
    assert resume(script, folder, *flags, prepare=at("measure", 3, kill)).code < 0
    assert HELD_OUT in resume(script, folder).out
    assert_same_run(folder, finished_run)
    assert table(finished_run, "heldout").empty

    held_out = table(folder, "heldout")
    assert list(held_out) == list(table(folder, "evals")) and set(held_out["env_id"]) == {HELD_OUT}
    assert held_out["step"].tolist() == np.repeat([0, 64, 128, 192], len(script.DOMAINS)).tolist()

    result = report(tmp_path)
    trained = result.scores.query("env_id != @HELD_OUT").reset_index(drop=True)
    without = report(shutil.copytree(finished_run, tmp_path / "plain" / "run").parent).scores
    assert trained.merge(without).shape == without.shape and "GoToDoor-6x6" in result.text
