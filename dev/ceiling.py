"""The stream's row `perfect-play`: the shortest solution of each evaluation layout.

    python dev/ceiling.py --seed 1

It searches the whole world breadth first, so no agent can score more. Nothing may move by itself.
"""

import sys
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import tyro

sys.path.append(str(Path(__file__).resolve().parent.parent / "tools"))
from stream import Policy, Stream  # noqa: E402


def state_of(world: Any, doors: list[Any]) -> tuple[Any, ...]:
    pose = (tuple(world.agent_pos), world.agent_dir)
    return *pose, world.carrying, tuple(world.grid.grid), *((x.is_open, x.is_locked) for x in doors)


def restore(world: Any, doors: list[Any], state: tuple[Any, ...]) -> None:
    world.agent_pos, world.agent_dir, world.carrying, cells, *settings = state
    world.grid.grid = list(cells)
    for door, setting in zip(doors, settings, strict=True):
        door.is_open, door.is_locked = setting


def best_return(world: Any) -> float:
    """That of the first win found. It leaves the world in need of a reset."""
    doors = [cell for cell in world.grid.grid if cell and cell.type == "door"]
    waiting = deque([(state_of(world, doors), 0)])
    seen = {waiting[0][0]}
    while waiting:
        state, steps = waiting.popleft()
        for action in range(world.action_space.n):
            restore(world, doors, state)
            world.step_count = steps
            _, reward, terminated, truncated, _ = world.step(action)
            if reward > 0:
                return float(reward)
            if not (terminated or truncated) and (after := state_of(world, doors)) not in seen:
                seen.add(after)
                waiting.append((after, steps + 1))
    return 0.0


RETURNS: dict[tuple[str, int], float] = {}  # by task and layout, since looks do not matter


@dataclass
class Perfect(Stream):
    exp_name: str = "perfect-play"

    def play(self, env: gym.Env, policy: Policy, layout: int) -> tuple[float, bool]:
        world: Any = env.unwrapped
        key = (f"{world.spec.id} {world.spec.kwargs}", layout)
        if key not in RETURNS:
            world.gen_obs = dict  # a search needs no views
            world.reset(seed=layout)
            RETURNS[key] = best_return(world)
        return RETURNS[key], RETURNS[key] > 0


def main() -> None:
    for phase in tyro.cli(Perfect, description=__doc__).phases(id, told="the whole world"):
        env = phase.make_env()
        env.reset()
        env.step(0)  # it learns nothing, but a phase without a step is refused


if __name__ == "__main__":
    main()
