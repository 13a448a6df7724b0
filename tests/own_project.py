"""A researcher's folder: a package of environments that reads a secret, levels and a large file."""

import pandas as pd

SECRET = "token-4f9d2c"
FLAGS = """--env-ids lab.rooms:Room-v0 --num-envs 2 --num-steps 16 --phase-steps 32 --view-size 3
    --total-timesteps 64 --update-epochs 1 --eval-episodes 2 --no-cuda""".split()
MODULE = """
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
from minigrid.envs import EmptyEnv

from lab import settings

HERE = Path(__file__).parent
TEXTURES = np.memmap(HERE / "textures.bin", mode="r")
Path("cache.txt").write_text(str(os.getpid()))


class Room(EmptyEnv):
    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        levels = sorted(HERE.glob("levels/*.txt"))
        self.agent_dir = int(levels[self._rand_int(0, len(levels))].read_text())

    def step(self, action):
        self.step_count += 1
        is_over = self.step_count == 8  # further than the steps of a fingerprint go
        return self.gen_obs(), is_over * float(Path("pay.txt").read_text()), is_over, False, {}


class Shaky(Room):
    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        self.agent_dir = os.urandom(1)[0] % 4


gym.register("Room-v0", Room, kwargs={"size": 5, "max_steps": 8})
gym.register("Shaky-v0", Shaky, kwargs={"size": 5, "max_steps": 8})
"""
FILES = {
    "lab/__init__.py": "",
    "lab/rooms.py": MODULE,
    "lab/settings.py": "TOKEN = open('.env').read()\n",
    "lab/levels/a.txt": "0",
    "lab/levels/b.txt": "1",
    "lab/textures.bin": "0",
    ".env": SECRET,
    "pay.txt": "0.25",
}


def write_project(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def final_return(run_dir):
    return pd.read_csv(run_dir / "evals.csv")["return"].iloc[-1]
