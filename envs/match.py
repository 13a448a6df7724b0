"""A task that needs one relation. From the repository's root, its id is envs.match:Match-v0."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from minigrid.core.constants import COLOR_NAMES
from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Door, Key
from minigrid.minigrid_env import MiniGridEnv


class Match(MiniGridEnv):
    """Each wall has a locked door of another colour, and the agent holds the key to one of them.
    Trying a door ends the episode, and pays if it opens. A guess wins one episode in four."""

    carrying: Any

    def __init__(
        self,
        size: int = 6,
        colours: Sequence[str] = ("blue", "green", "purple", "red", "yellow"),
        max_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.colours = sorted(set(colours))
        if len(self.colours) < 4 or not set(colours) <= set(COLOR_NAMES):
            raise ValueError(f"colours must hold 4 or more of {COLOR_NAMES}")
        if size < 4:
            raise ValueError("size must be 4 or more")
        mission = MissionSpace(lambda: "open the door that your key fits")
        max_steps = max_steps or 4 * size**2
        super().__init__(mission, size, max_steps=max_steps, see_through_walls=True, **kwargs)

    def _gen_grid(self, width: int, height: int) -> None:
        self.grid = Grid(width, height)
        self.grid.wall_rect(0, 0, width, height)
        north, south, west, east = (self._rand_int(1, width - 1) for _ in range(4))
        places = [(north, 0), (south, height - 1), (0, west), (width - 1, east)]
        colours = self._rand_subset(self.colours, 4)
        for place, colour in zip(places, colours, strict=True):
            self.put_obj(Door(colour, is_locked=True), *place)
        self.key = Key(self._rand_elem(colours))
        self.place_agent()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        _, info = super().reset(seed=seed, options=options)  # it empties the agent's hands
        self.carrying = self.key
        return self.gen_obs(), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        faced = self.grid.get(*self.front_pos)
        if action == self.actions.toggle and isinstance(faced, Door):
            terminated = True
            reward = self._reward() if faced.is_open else 0
        return obs, reward, terminated, truncated, info


gym.register("Match-v0", Match)
