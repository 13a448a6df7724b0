"""A task that needs a memory. From the repository's root, its id is envs.cue:Cue-v0."""

from typing import Any

import gymnasium as gym
from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Ball, Key
from minigrid.minigrid_env import MiniGridEnv


class Cue(MiniGridEnv):
    """The first view shows a key or a ball. The fifth action wins if it is left for a key, or
    right for a ball. The agent cannot move, so it cannot keep the answer in where it stands:
    without a memory it wins half of the episodes."""

    def __init__(self, delay: int = 4, **kwargs: Any) -> None:
        mission = MissionSpace(lambda: "remember what you saw")
        super().__init__(mission, grid_size=5, see_through_walls=True, **kwargs)
        self.action_space = gym.spaces.Discrete(2)  # MiniGrid's left and right
        self.delay = delay

    def _gen_grid(self, width: int, height: int) -> None:
        self.grid = Grid(width, height)
        self.grid.wall_rect(0, 0, width, height)
        self.agent_pos = (2, 2)
        self.agent_dir = 0

        is_key = self._rand_bool()
        self.grid.set(3, 2, Key("yellow") if is_key else Ball("red"))  # in front of the agent
        self.answer = self.actions.left if is_key else self.actions.right

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.step_count += 1
        self.grid.set(3, 2, None)

        terminated = self.step_count > self.delay
        reward = float(terminated and action == self.answer)
        return self.gen_obs(), reward, terminated, False, {}


gym.register("Cue-v0", Cue)
