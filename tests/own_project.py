"""A researcher's folder: an environment that reads a secret, a level and a room."""

import pandas as pd

SECRET = "token-4f9d2c"
FLAGS = """--env-ids my_envs:Room-v0 --num-envs 2 --num-steps 16 --phase-steps 32 --view-size 3
    --total-timesteps 64 --update-epochs 1 --eval-episodes 2 --no-cuda""".split()
MODULE = """
import json
import random
from pathlib import Path

import gymnasium as gym
from minigrid.envs import EmptyEnv

import my_secrets

SIZE = int(Path(__file__).with_name("level.txt").read_text())


class Room(EmptyEnv):
    def step(self, action):
        with open("steps.log", "a") as log:
            log.write(".")
        return self.gen_obs(), self.pay, True, False, {}

    def reset(self, **options):
        self.pay = json.loads(Path("room.json").read_text())["pay"]
        return super().reset(**options)


class Levels(EmptyEnv):
    def reset(self, **options):
        random.choice(sorted(Path("levels").glob("*.txt"))).read_text()
        return super().reset(**options)


gym.register("Room-v0", Room, kwargs={"size": SIZE, "max_steps": 8})
gym.register("Levels-v0", Levels, kwargs={"size": SIZE, "max_steps": 8})
"""


def write_project(folder):
    folder.mkdir(exist_ok=True)
    (folder / "my_envs.py").write_text(MODULE)
    (folder / "my_secrets.py").write_text(f"TOKEN = {SECRET!r}\n")
    (folder / "my_secrets.py").chmod(0o600)
    (folder / "level.txt").write_text("5")
    (folder / "room.json").write_text('{"pay": 0.25}')
    return folder


def final_return(run_dir):
    return pd.read_csv(run_dir / "evals.csv")["return"].iloc[-1]
