"""Race the solver and the hierarchical agent against Stable-Baselines3's PPO.

    python dev/race.py search    find the rival's quickest set-up, on seeds above 100
    python dev/race.py race      on an idle machine

Each contestant trains on one thread, until its last 100 episodes reach the task's target on
average. All get the scripts' quick view. Rows that the CSV files hold are skipped.
"""

import contextlib
import importlib
import io
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pandas as pd
import torch
import tyro
from minigrid.wrappers import FlatObsWrapper, ImgObsWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "examples"))
OURS = {name: importlib.import_module(f"ppo_{name}") for name in ("solver", "hierarchical")}


class Task(NamedTuple):
    target: float
    patience: int = 3  # the rival gets so many times the solver's time
    seeds: tuple[int, ...] = (1, 2, 3)


TASKS = {  # the first three targets lie about 0.02 below the best return
    "Empty-Random-5x5": Task(0.948),
    "DoorKey-5x5": Task(0.94),
    "Unlock": Task(0.945),
    "DoorKey-8x8": Task(0.9),
    "MultiRoom-N4-S5": Task(0.683, patience=2, seeds=(1,)),
    "KeyCorridorS6R3": Task(0.75, patience=1, seeds=(1,)),
}
SEARCHED = list(TASKS)[:3]  # the harder tasks get the best set-up of the last of these
SEARCH_SEEDS = (101, 102)
SEARCH_SECONDS = 30


@dataclass
class Args:
    stage: tyro.conf.Positional[Literal["search", "race"]]
    out: Path = ROOT / "docs" / "results" / "race"
    """the folder of search.csv and race.csv"""


# ==== The judge ===================================================================================
class Result(NamedTuple):
    reached: bool
    steps: int
    seconds: float
    mean_return: float


class Over(Exception):
    """The target is reached, or the time is up."""


class Judge:
    """Watches one contestant's training episodes and its CPU time."""

    def __init__(self, target: float, seconds: float) -> None:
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


# ==== The rival's set-ups =========================================================================
FIRST_PLACES = (20 * np.arange(7 * 7)[:, None] + [0, 11, 17]).ravel()  # of types, colours, states


def quick_env(env_id: str) -> gym.Env:
    env = gym.make(env_id, disable_env_checker=True)
    OURS["solver"].prepare_world(OURS["solver"].Args(), env.unwrapped)
    return env


def one_hot(observation: dict[str, Any]) -> np.ndarray:
    cells = np.zeros(7 * 7 * 20, np.float32)
    cells[FIRST_PLACES + observation["image"].ravel()] = 1
    return cells


def on_one_hot_cells(env_id: str, seed: int, copies: int = 20, **changes: Any) -> PPO:
    """The solver's own settings for PPO, with normalised inputs and rewards."""

    def make() -> gym.Env:
        space = gym.spaces.Box(0, 1, (7 * 7 * 20,))
        return gym.wrappers.TransformObservation(quick_env(env_id), one_hot, space)

    settings: Any = dict(learning_rate=1e-3, n_steps=50, batch_size=250, n_epochs=4, ent_coef=0.01)
    envs = VecNormalize(make_vec_env(make, copies, seed), gamma=0.98)
    return PPO("MlpPolicy", envs, gamma=0.98, seed=seed, device="cpu", **settings | changes)


def as_in_its_zoo(env_id: str, seed: int) -> PPO:
    """As in hyperparams/ppo.yml of rl_zoo3. The rest are Stable-Baselines3's defaults."""

    def make() -> gym.Env:  # in FlatObsWrapper's uint8, a normalised -3.0 would be stored as 253
        return gym.wrappers.DtypeObservation(FlatObsWrapper(quick_env(env_id)), np.float32)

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


def as_in_minigrids_guide(env_id: str, seed: int) -> PPO:
    network = {"features_extractor_class": GuideCNN}
    env = ImgObsWrapper(quick_env(env_id))
    return PPO("CnnPolicy", env, policy_kwargs=network, seed=seed, device="cpu")


SETUPS: dict[str, Callable[[str, int], PPO]] = {
    "one-hot": on_one_hot_cells,
    "one-hot-rate-0.003": partial(on_one_hot_cells, learning_rate=3e-3),
    "one-hot-rate-0.01": partial(on_one_hot_cells, learning_rate=1e-2),
    "one-hot-rate-0.0003": partial(on_one_hot_cells, learning_rate=3e-4),
    "one-hot-short-rollouts": partial(on_one_hot_cells, n_steps=25),
    "one-hot-40-copies": partial(on_one_hot_cells, copies=40, n_steps=25),
    "one-hot-no-entropy": partial(on_one_hot_cells, ent_coef=0.0),
    "zoo": as_in_its_zoo,
    "guide": as_in_minigrids_guide,
}


# ==== One run =====================================================================================
def train_theirs(setup: str, env_id: str, seed: int, judge: Judge) -> None:
    model = SETUPS[setup](env_id, seed)
    model.learn(10**9, lambda names, _: judge.watch(model.n_envs, names["infos"]))


def train_ours(agent: str, env_id: str, seed: int, judge: Judge) -> None:
    script = OURS[agent]
    advance = script.Run.advance

    def watched(run: Any, steps: int, episodes: list[Any], scalars: dict[str, float]) -> None:
        advance(run, steps, episodes, scalars)
        judge.watch(steps, episodes)

    flags = f"--env-ids {env_id} --total-timesteps 1000000 --eval-episodes 0 --seed {seed}"
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(script.Run, "advance", watched),
        patch("sys.argv", ["race", *flags.split(), "--no-cuda", "--run-dir", folder]),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        script.main()


def timed(path: Path, task: str, seed: int, agent: str, seconds: float = np.inf) -> float:
    """The run's CPU seconds. Unless the file has its row, it is made now."""
    if not path.exists():
        path.write_text(",".join(["task", "seed", "agent", *Result._fields]) + "\n")
    known = pd.read_csv(path, index_col=["task", "seed", "agent"])["seconds"].to_dict()
    if (task, seed, agent) in known:
        return known[task, seed, agent]

    judge = Judge(TASKS[task].target, seconds)
    train = train_ours if agent in OURS else train_theirs
    with contextlib.suppress(Over):
        train(agent, f"MiniGrid-{task}-v0", seed, judge)
    result = judge.result()
    with open(path, "a") as file:
        print(task, seed, agent, *result, sep=",", file=file)
    print(task, seed, agent, result, flush=True)
    return result.seconds


# ==== The search and the race =====================================================================
def search(out: Path, task: str) -> str:
    """The set-up with the least time over the seeds. One that can no longer win is stopped."""
    totals: dict[str, float] = {}
    for setup in SETUPS:
        best = min(totals.values(), default=np.inf)
        total = 0.0
        for seed in SEARCH_SEEDS:
            if total <= best:
                seconds = min(SEARCH_SECONDS, best - total + 0.1)  # rows are rounded to 0.1
                total += timed(out / "search.csv", task, seed, setup, seconds)
        totals[setup] = total
    return min(totals, key=totals.__getitem__)


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # its late imports would count for the first contestant

    best = {task: search(args.out, task) for task in SEARCHED}
    print("the rival's set-ups:", best)
    if args.stage == "race":
        for name, task in TASKS.items():
            rival = best.get(name, best[SEARCHED[-1]])
            for seed in task.seeds:
                heat = partial(timed, args.out / "race.csv", name, seed)
                solver_seconds = heat("solver")
                heat("hierarchical")
                heat(rival, task.patience * solver_seconds)


if __name__ == "__main__":
    main()
