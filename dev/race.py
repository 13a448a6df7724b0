"""Race examples/ppo_solver.py against Stable-Baselines3's PPO.

    python dev/race.py --check    does Stable-Baselines3 reach the return that its zoo publishes?
    python dev/race.py            the race; it skips the rows that --out holds

Each trains on one thread until its last 100 episodes reach the task's target on average. The solver
goes first. Stable-Baselines3 then gets 20 times its CPU time. On a task's first seed it starts
twice: with its zoo's settings, and with the CNN of MiniGrid's training guide. The better goes on.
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
from typing import Any, NamedTuple
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch
import tyro
from minigrid.wrappers import FlatObsWrapper, ImgObsWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(ROOT / "tools"), str(ROOT / "examples")]
from sweep.suites import ZOO  # noqa: E402

PATIENCE = 20


@dataclass
class Args:
    tasks: tuple[str, ...] = (
        "Empty-Random-5x5",
        "DoorKey-5x5",
        "Unlock",
        "DoorKey-8x8",
        "MultiRoom-N4-S5",
    )
    """rows of the suite zoo"""
    seeds: tuple[int, ...] = (1, 2, 3)
    out: Path = ROOT / "docs" / "results" / "zoo" / "race.csv"
    """gets a row for each task, seed and agent"""
    check: bool = False
    """train with the zoo's settings for its 100,000 steps on DoorKey-5x5, and print the return"""


class Result(NamedTuple):
    reached: bool
    steps: int
    seconds: float
    mean_return: float


class Over(Exception):
    """The target is reached, or the time is up."""


class Judge:
    """Watches one contestant's training episodes and its CPU time."""

    def __init__(self, target: float, seconds: float = float("inf")) -> None:
        self.target = target
        self.limit = seconds
        self.returns = deque([0.0] * 100, maxlen=100)
        self.steps = 0
        self.start = time.process_time()

    def result(self) -> Result:
        mean = sum(self.returns) / 100
        seconds = time.process_time() - self.start
        return Result(mean >= self.target, self.steps, round(seconds, 1), round(mean, 3))

    def watch(self, steps: int, infos: Iterable[dict[str, Any]]) -> bool:
        self.steps += steps
        self.returns.extend(float(info["episode"]["r"]) for info in infos if "episode" in info)
        result = self.result()
        if result.reached or result.seconds > self.limit:
            raise Over
        return True


# ==== The contestants =============================================================================
def with_zoo_settings(env_id: str, seed: int) -> PPO:
    """As in hyperparams/ppo.yml of rl_zoo3. The rest are Stable-Baselines3's defaults."""

    def make() -> gym.Env:  # in FlatObsWrapper's uint8, a normalised -3.0 would be stored as 253
        return gym.wrappers.DtypeObservation(FlatObsWrapper(gym.make(env_id)), np.float32)

    envs = VecNormalize(make_vec_env(make, n_envs=8, seed=seed))
    return PPO("MlpPolicy", envs, 2.5e-4, n_steps=128, seed=seed, device="cpu")


class GuideCNN(BaseFeaturesExtractor):
    def __init__(self, space: gym.Space) -> None:
        super().__init__(space, features_dim=128)
        self.layers = nn.Sequential()
        for before, after in [(3, 16), (16, 32), (32, 64)]:
            self.layers += nn.Sequential(nn.Conv2d(before, after, 2), nn.ReLU())
        self.layers += nn.Sequential(nn.Flatten(), nn.Linear(64 * 4 * 4, 128), nn.ReLU())

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        return self.layers(views)


def with_guide_cnn(env_id: str, seed: int) -> PPO:
    network = {"features_extractor_class": GuideCNN}
    env = ImgObsWrapper(gym.make(env_id))
    return PPO("CnnPolicy", env, policy_kwargs=network, seed=seed, device="cpu")


RIVALS = {"sb3-zoo": with_zoo_settings, "sb3-cnn": with_guide_cnn}


def theirs(rival: str, task: str, seed: int, seconds: float) -> Result:
    judge = Judge(ZOO[task].target, seconds)
    model = RIVALS[rival](ZOO[task].env_id, seed)
    with contextlib.suppress(Over):
        model.learn(10**9, lambda names, _: judge.watch(model.n_envs, names["infos"]))
    return judge.result()


def ours(task: str, seed: int) -> Result:
    script = importlib.import_module("ppo_solver")
    judge = Judge(ZOO[task].target)
    advance = script.Run.advance

    def watched(run: Any, steps: int, episodes: list[Any], scalars: dict[str, float]) -> None:
        advance(run, steps, episodes, scalars)
        judge.watch(steps, episodes)

    flags = f"--env-ids {ZOO[task].env_id} --eval-episodes 0 --seed {seed} --no-cuda --run-dir"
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


# ==== The race ====================================================================================
def heat(task: str, seed: int, rivals: list[str]) -> dict[str, Result]:
    """A second rival stops once it is slower than a first that reached the target."""
    results = {"solver": ours(task, seed)}
    limit = PATIENCE * results["solver"].seconds
    for rival in rivals:
        results[rival] = theirs(rival, task, seed, limit)
        limit = min(limit, results[rival].seconds)
    return results


def better_rival(rows: list[dict[str, str]]) -> str:
    """On the first seed: the first to reach the target, or else the one that came closer."""
    rivals = [row for row in rows if row["agent"] in RIVALS][: len(RIVALS)]
    finished = [row for row in rivals if row["reached"] == "True"]
    if finished:
        return min(finished, key=lambda row: float(row["seconds"]))["agent"]
    return max(rivals, key=lambda row: float(row["mean_return"]))["agent"]


def race(args: Args) -> None:
    if not args.out.exists():
        args.out.write_text(",".join(["task", "seed", "agent", *Result._fields]) + "\n")
    for seed, task in [(seed, task) for seed in args.seeds for task in args.tasks]:
        rows = [x for x in csv.DictReader(args.out.read_text().splitlines()) if x["task"] == task]
        if any(row["seed"] == str(seed) for row in rows):
            continue
        results = heat(task, seed, [better_rival(rows)] if rows else list(RIVALS))
        with open(args.out, "a", newline="") as file:
            for agent, result in results.items():
                csv.writer(file, lineterminator="\n").writerow([task, seed, agent, *result])
                print(task, seed, agent, result, flush=True)


def check() -> None:
    model: Any = with_zoo_settings("MiniGrid-DoorKey-5x5-v0", seed=1).learn(100_000)
    model.env.training = False
    mean, _ = evaluate_policy(model, model.env, n_eval_episodes=200, deterministic=False)
    print(f"DoorKey-5x5, after 100,000 steps: {mean:.3f}")


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    if unknown := set(args.tasks) - set(ZOO):
        sys.exit(f"error: {min(unknown)} is none of {', '.join(ZOO)}")
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # its late imports would count for the first contestant
    check() if args.check else race(args)


if __name__ == "__main__":
    main()
