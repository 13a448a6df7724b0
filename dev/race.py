"""Race the solver against Stable-Baselines3's PPO, with the MiniGrid settings of its zoo.

    python dev/race.py

Each trains on one thread until its last 100 episodes reach the task's target on average. The solver
goes first, within its steps. Stable-Baselines3 then gets ten times its CPU time, or as much if the
solver has failed. A row that --out holds is skipped.
"""

import contextlib
import csv
import importlib
import io
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import torch
import tyro
from minigrid.wrappers import FlatObsWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tools"))
import recipe  # noqa: E402
from sweep.suites import RACE, ZOO  # noqa: E402

COLUMNS = ["task", "seed", "agent", "reached", "steps", "seconds", "return"]
PATIENCE = 10
# As in hyperparams/ppo.yml of rl_zoo3 2.9.2. The rest are Stable-Baselines3's defaults.
ZOO_SETTINGS: dict[str, Any] = {"n_steps": 128, "learning_rate": 2.5e-4}


@dataclass
class Args:
    tasks: tuple[str, ...] = RACE
    """rows of the zoo suite"""
    seeds: tuple[int, ...] = (1, 2, 3)
    out: Path = ROOT / "docs" / "results" / "zoo" / "race.csv"
    """gets a row for each task, seed and agent"""


class Over(Exception):
    """The target is reached, or the time is up."""


class Judge:
    """Watches one contestant's training episodes and its CPU time."""

    def __init__(self, target: float, seconds: float = float("inf")) -> None:
        self.target = target
        self.limit = seconds
        self.returns: deque[float] = deque(maxlen=100)
        self.steps = 0
        self.start = time.process_time()

    def result(self) -> dict[str, Any]:
        mean = sum(self.returns) / max(len(self.returns), 1)
        reached = len(self.returns) == self.returns.maxlen and mean >= self.target
        seconds = time.process_time() - self.start
        return {"reached": reached, "steps": self.steps, "seconds": seconds, "return": mean}

    def watch(self, steps: int, infos: Iterable[dict[str, Any]]) -> bool:
        self.steps += steps
        self.returns.extend(float(info["episode"]["r"]) for info in infos if "episode" in info)
        result = self.result()
        if result["reached"] or result["seconds"] > self.limit:
            raise Over
        return True


def ours(script: Any, task: str, seed: int) -> dict[str, Any]:
    row = ZOO[task]
    judge = Judge(row.target)
    advance = script.Run.advance

    def watched(run: Any, steps: int, episodes: list[Any], scalars: dict[str, float]) -> None:
        advance(run, steps, episodes, scalars)
        judge.watch(steps, episodes)

    flags = f"{row.flags()} --eval-episodes 0 --seed {seed} --no-cuda --run-dir"
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(script.Run, "advance", watched),
        patch("sys.argv", ["race", *flags.split(), folder]),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(Over),
    ):
        script.main()
    return judge.result()


def theirs(task: str, seed: int, seconds: float) -> dict[str, Any]:
    row = ZOO[task]
    judge = Judge(row.target, seconds)
    envs = make_vec_env(lambda: FlatObsWrapper(gym.make(row.env_id)), n_envs=8, seed=seed)
    model = PPO("MlpPolicy", VecNormalize(envs), seed=seed, device="cpu", **ZOO_SETTINGS)
    with contextlib.suppress(Over):
        model.learn(10**9, lambda names, _: judge.watch(envs.num_envs, names["infos"]))
    return judge.result()


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    if unknown := set(args.tasks) - set(ZOO):
        sys.exit(f"error: {min(unknown)} is none of {', '.join(ZOO)}")
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # its late imports would count for the first contestant
    if not args.out.exists():
        args.out.write_text(",".join(COLUMNS) + "\n", encoding="utf-8")
    rows = csv.DictReader(args.out.read_text("utf-8-sig").splitlines())
    done = {(row["task"], int(row["seed"])) for row in rows}

    with tempfile.TemporaryDirectory() as folder:
        source = recipe.apply("solver", ROOT / "ppo_gnn_task.py")
        Path(folder, "raced_solver.py").write_text(source, encoding="utf-8")
        sys.path.insert(0, folder)
        script = importlib.import_module("raced_solver")
        for task, seed in [(x, y) for y in args.seeds for x in args.tasks if (x, y) not in done]:
            results = {"solver": ours(script, task, seed)}
            patience = PATIENCE if results["solver"]["reached"] else 1
            results["sb3"] = theirs(task, seed, patience * results["solver"]["seconds"])
            with open(args.out, "a", encoding="utf-8", newline="") as file:
                for agent, found in results.items():
                    cells = [task, seed, agent, found["reached"], found["steps"]]
                    cells += [f"{found['seconds']:.1f}", f"{found['return']:.3f}"]
                    csv.writer(file, lineterminator="\n").writerow(cells)
                    print(*cells, flush=True)


if __name__ == "__main__":
    main()
