"""Stable-Baselines3's PPO on the stream. It needs: pip install . stable-baselines3"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from mp_ppo.stream import Stream
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize


@dataclass
class Args(Stream):
    learning_rate: float = 3e-4


def one_hot(view: np.ndarray) -> np.ndarray:
    """A cell's type (11 values), colour (6) and state (3)."""
    return np.eye(20, dtype=np.float32)[view + [0, 11, 17]].sum(2).ravel()


def copies(make_env: Callable[[], gym.Env]) -> DummyVecEnv:
    space = gym.spaces.Box(0, 1, (7 * 7 * 20,))
    return DummyVecEnv([lambda: gym.wrappers.TransformObservation(make_env(), one_hot, space)] * 20)


def main() -> None:
    args = tyro.cli(Args)
    torch.set_num_threads(1)
    first = copies(lambda: args.make_env(args.tasks()[0]))  # only to show the spaces
    envs = VecNormalize(first, gamma=0.98)
    settings: Any = dict(n_steps=50, batch_size=250, n_epochs=4, gamma=0.98, ent_coef=0.01)
    model = PPO("MlpPolicy", envs, args.learning_rate, seed=args.seed, device="cpu", **settings)

    def policy(view: np.ndarray) -> np.ndarray:
        return model.predict(envs.normalize_obs(one_hot(view)))[0]

    keeps = {"weights": model.policy.state_dict(), "statistics": (envs.obs_rms, envs.ret_rms)}
    for phase in args.phases(policy, keeps, told="nothing"):
        envs.venv = copies(phase.make_env)  # the running statistics carry over
        model.set_env(envs)
        model.learn(phase.steps, reset_num_timesteps=False)


if __name__ == "__main__":
    main()
