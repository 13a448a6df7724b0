"""A task that needs several relations. From the repository's root, its id is envs.chain:Chain-v0.

It follows Box-World (Zambaldi et al. 2018).
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from minigrid.core.constants import COLOR_NAMES
from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Ball, Door, Key, Wall
from minigrid.minigrid_env import MiniGridEnv

LOCK_ROW = 2  # what a lock yields lies behind it, and the hall is the two rows before it


class Chain(MiniGridEnv):
    """A hall has locked doors along one wall, and each shows what lies behind it. The key in hand
    opens a door of its colour, and is traded for that thing: the next key, or at last the ball.

    One key fits a second door too, which yields a key that fits none and ends the episode. So an
    agent that does not look ahead wins half. `length` counts the doors on the way to the ball;
    of several lengths, each episode draws one.
    """

    carrying: Any

    def __init__(
        self,
        length: int | Sequence[int] = (1, 2),
        colours: Sequence[str] = ("blue", "green", "purple", "red", "yellow"),
        max_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.lengths = [length] if isinstance(length, int) else list(length)
        self.colours = sorted(set(colours))
        longest = max(self.lengths)
        if min(self.lengths) < 1:
            raise ValueError("length must be 1 or more")
        if len(self.colours) <= longest or not set(colours) <= set(COLOR_NAMES):
            raise ValueError(f"colours must hold {longest + 1} or more of {COLOR_NAMES}")
        super().__init__(
            MissionSpace(lambda: "trade keys until you hold the ball"),
            width=max(4, longest + 1) + 2,
            height=LOCK_ROW + 4,
            max_steps=max_steps or 30 * longest,
            see_through_walls=True,
            **kwargs,
        )

    def _gen_grid(self, width: int, height: int) -> None:
        self.grid = Grid(width, height)
        self.grid.wall_rect(0, 0, width, height)
        self.grid.horz_wall(0, LOCK_ROW - 1)
        self.grid.horz_wall(0, LOCK_ROW)

        spare, *colours = self._rand_subset(self.colours, self._rand_elem(self.lengths) + 1)
        self.first_key = Key(colours[0])
        self.dead_key = Key(spare)
        boxes = list(zip(colours, [*map(Key, colours[1:]), Ball(spare)], strict=True))
        boxes.append((self._rand_elem(colours), self.dead_key))
        columns = self._rand_subset(range(1, width - 1), len(boxes))
        for x, (colour, content) in zip(columns, boxes, strict=True):
            self.put_obj(Door(colour, is_locked=True), x, LOCK_ROW)
            self.put_obj(content, x, LOCK_ROW - 1)
        self.place_agent()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        _, info = super().reset(seed=seed, options=options)  # it empties the agent's hands
        self.carrying = self.first_key
        return self.gen_obs(), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        x, y = self.front_pos
        faced = self.grid.get(x, y)
        if isinstance(faced, Door) and faced.is_open:
            self.carrying = self.grid.get(x, y - 1)
            self.grid.vert_wall(x, y - 1, 2, Wall)
            has_won = isinstance(self.carrying, Ball)
            terminated = has_won or self.carrying is self.dead_key
            reward = self._reward() if has_won else 0
            obs = self.gen_obs()
        return obs, reward, terminated, truncated, info


gym.register("Chain-v0", Chain)
