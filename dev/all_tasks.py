"""Train an example on each task of a library that pays, with its defaults and seed 1.

    python dev/all_tasks.py --workers 2
    python dev/all_tasks.py --agent hierarchical --library BabyAI

It is evaluated after each phase in whose second half it won most episodes. If 90% of those 32
episodes are won, it plays 200 fresh ones. If 90% of these are won too, the task is solved and
training stops. A task that is not solved within its steps ends with 100 fresh episodes. A task that
the agent's CSV file holds is skipped.
"""

import contextlib
import csv
import importlib
import io
import os
import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import Pool
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import gymnasium as gym
import minigrid  # noqa: F401
import numpy as np
import tyro

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "examples"))
RESULTS = ROOT / "docs" / "results" / "all"
FILES = {"solver": "tasks.csv", "hierarchical": "hierarchical.csv"}
STEPS = {"solver": 500_000, "hierarchical": 1_000_000}
SUCCESS = 0.9
# `untrained` is the share won of 16 episodes before training. The four before it describe the
# failed episodes: how many ran out of time, and their medians.
COLUMNS = """env_id solved steps minutes success return out_of_time cells doors things
    untrained""".split()


@dataclass
class Args:
    agent: Literal["solver", "hierarchical"] = "solver"
    library: Literal["MiniGrid", "BabyAI"] = "MiniGrid"
    env_ids: tuple[str, ...] = ()
    """by default, all of the library's"""
    workers: int = 1
    runs: Path = Path("runs", "all_tasks")
    """keeps each task's agent, for tools/evaluate.py"""
    out: Path = RESULTS
    """the folder of the CSV files"""


def tasks_of(library: str) -> list[str]:
    """MiniGrid ships its WFC mazes without their patterns, and Playground pays nothing."""
    ids = [env_id for env_id in gym.registry if env_id.startswith(f"{library}-")]
    return [env_id for env_id in ids if "WFC" not in env_id and "Playground" not in env_id]


class Over(Exception):
    """Carries a task's row."""


class Trail(gym.Wrapper):
    """Counts the cells that an episode walks on, the doors it opens and the things it picks up."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.met: dict[str, set[Any]] = {"cells": set(), "doors": set(), "things": set()}

    def step(self, action: int) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        view, reward, terminated, truncated, info = super().step(action)
        world: Any = self.unwrapped
        self.met["cells"].add(tuple(world.agent_pos))
        faced = world.grid.get(*np.clip(world.front_pos, 0, [world.width - 1, world.height - 1]))
        if getattr(faced, "is_open", False):
            self.met["doors"].add(id(faced))
        if world.carrying:
            self.met["things"].add(id(world.carrying))
        counts = {name: len(found) for name, found in self.met.items()}
        return view, reward, terminated, truncated, info | counts | {"out_of_time": not terminated}


def scores(agent: Any, episodes: int, seed: int) -> dict[str, float]:
    script: Any = sys.modules[type(agent).__module__]
    flags = replace(agent.args, eval_episodes=episodes)
    envs = script.make_eval_envs(flags, flags.env_ids[0], "original")
    for env in envs:
        env.env = Trail(env.env)  # inside, where each step is one of the world's
    played = script.play(agent, envs, seed)
    found = {"success": np.mean([x["is_success"] for x in played])}
    found["return"] = np.mean([x["episode"]["r"] for x in played])
    if failed := [x for x in played if not x["is_success"]]:
        found["out_of_time"] = np.mean([x["out_of_time"] for x in failed])
        found |= {x: np.median([y[x] for y in failed]) for x in ("cells", "doors", "things")}
    return {name: round(float(value), 3) for name, value in found.items()}


def judge(args: Any, agent: Any, run: Any) -> None:
    """Stands in for the script's evaluation."""
    if run.step == 0:
        run.untrained = scores(agent, 16, args.seed)["success"]
    known = {"steps": run.step, "untrained": run.untrained}
    late = [x for x in run.rows["episodes"] if x[0] > run.step - args.phase_steps / 2]
    wins_most = sum(float(x[4]) > 0 for x in late) > len(late) / 2
    fresh_seed = 1_000_000 + run.step
    if wins_most and scores(agent, 32, args.seed)["success"] >= SUCCESS:
        found = scores(agent, 200, fresh_seed)
        if found["success"] >= SUCCESS:
            run.save()
            raise Over({"solved": True} | known | found)
    if run.step == args.total_timesteps:
        run.save()
        raise Over({"solved": False} | known | scores(agent, 100, fresh_seed + 1))


def train(args: Args, env_id: str) -> dict[str, Any]:
    script: Any = importlib.import_module(f"ppo_{args.agent}")
    start = time.process_time()
    folder = args.runs / f"{env_id}__{os.urandom(3).hex()}"
    flags = ["--env-ids", env_id, "--run-dir", str(folder)]
    flags += ["--total-timesteps", str(STEPS[args.agent])]
    try:
        with (
            patch.object(script, "log_evaluation", judge),
            patch("sys.argv", [script.__file__, *flags]),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            script.main()
    except Over as over:
        minutes = round((time.process_time() - start) / 60, 2)
        return {"env_id": env_id, "minutes": minutes} | over.args[0]
    except SystemExit as refusal:  # it would end a worker without a word
        raise RuntimeError(f"{env_id}: {refusal}") from None
    raise RuntimeError(f"{env_id} was never judged")


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    path = args.out / FILES[args.agent]
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(",".join(COLUMNS) + "\n")
    done = {row["env_id"] for row in csv.DictReader(path.read_text().splitlines())}
    todo = [env_id for env_id in args.env_ids or tasks_of(args.library) if env_id not in done]
    with Pool(args.workers) as pool:
        for row in pool.imap_unordered(partial(train, args), todo):
            with open(path, "a", newline="") as file:
                csv.DictWriter(file, COLUMNS, lineterminator="\n").writerow(row)
            print(row, flush=True)


if __name__ == "__main__":
    main()
