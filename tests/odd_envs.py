"""Environments and wrappers as people bring them. A test copies this file beside a script."""

import os
import random

import gymnasium as gym
import numpy as np
from minigrid import wrappers
from minigrid.core.world_object import Ball
from minigrid.envs import EmptyEnv


def room(**options):
    return EmptyEnv(size=5, max_steps=12, **options)


class Tips(EmptyEnv):
    """Pays for each move. The goal is too far for the time limit."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + 0.001, *rest


class Endless(EmptyEnv):
    def step(self, action):
        return self.gen_obs(), 0, False, False, {}


class Levels(EmptyEnv):
    """The level of seed 0 pays nothing, and the others pay 1."""

    def reset(self, *, seed=None, options=None):
        self.pay = float(seed != 0)
        return super().reset(seed=seed, options=options)

    def step(self, action):
        return self.gen_obs(), self.pay, True, False, {}


class Judge(EmptyEnv):
    def step(self, action):
        return self.gen_obs(), 0, False, True, {"is_success": True}


class Records(EmptyEnv):
    def reset(self, **options):
        os.makedirs("open", exist_ok=True)
        open(f"open/{id(self)}", "w").close()
        return super().reset(**options)

    def close(self):
        if os.path.exists(f"open/{id(self)}"):
            os.remove(f"open/{id(self)}")


class Drawn(EmptyEnv):
    """Takes its level from Python's global stream."""

    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        self.agent_dir = random.randrange(4)


class Odd(EmptyEnv):
    """From `start` on, the agent carries a thing with these ids."""

    def __init__(self, ids, start):
        super().__init__(size=5, max_steps=12)
        self.thing = Ball()
        self.thing.encode = lambda: ids
        self.start = start

    def gen_obs(self):
        self.carrying = self.thing if self.step_count >= self.start else None
        return super().gen_obs()


def with_actions(space):
    env = gym.Wrapper(room())
    env.action_space = space
    return env


def halved(obs):
    return obs | {"image": obs["image"] / np.float32(2)}


MAKERS = {
    "Plain": room,
    "Image": lambda: wrappers.ImgObsWrapper(room()),
    "Counted": lambda: gym.wrappers.RecordEpisodeStatistics(room()),
    "Direction": lambda: wrappers.DirectionObsWrapper(room()),
    "Words": lambda: wrappers.DictObservationSpaceWrapper(room()),
    "Whole7": lambda: wrappers.FullyObsWrapper(EmptyEnv(size=7, max_steps=12)),
    "Whole8": lambda: wrappers.FullyObsWrapper(EmptyEnv(size=8)),
    "Pixels": lambda: wrappers.RGBImgPartialObsWrapper(room()),
    "OneHot": lambda: wrappers.OneHotPartialObsWrapper(room()),
    "Flat": lambda: wrappers.FlatObsWrapper(room()),
    "Symbolic": lambda: wrappers.SymbolicObsWrapper(EmptyEnv(size=7)),
    "Stacked": lambda: gym.wrappers.FrameStackObservation(wrappers.ImgObsWrapper(room()), 3),
    "Halved": lambda: gym.wrappers.TransformObservation(room(), halved, None),
    "FromOne": lambda: with_actions(gym.spaces.Discrete(3, start=1)),
    "Multi": lambda: with_actions(gym.spaces.MultiDiscrete([3, 2])),
    "Continuous": lambda: with_actions(gym.spaces.Box(0, 1)),
    "Tips": lambda: Tips(size=8, max_steps=5),
    "Endless": lambda: Endless(size=5),
    "Levels": lambda: wrappers.ReseedWrapper(Levels(size=5), seeds=[0, 1, 2, 3]),
    "Drawn": lambda: Drawn(size=5),
    "Type13": lambda: Odd((13, 0, 0), start=0),
    "State9": lambda: Odd((4, 0, 9), start=0),
    "Later": lambda: Odd((4, 7, 0), start=3),
    "Judge": lambda: Judge(size=5),
    "Records": lambda: Records(size=5, max_steps=12),
}
for name, maker in MAKERS.items():
    gym.register(f"{name}-v0", maker)
