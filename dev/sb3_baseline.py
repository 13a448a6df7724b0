"""Stable-Baselines3's PPO with our networks and settings: a yardstick for speed and the loss."""

from typing import Any

import gymnasium as gym
import torch
from minigrid.wrappers import ImgObsWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import grid, remove_self_loops


class GraphFeatures(BaseFeaturesExtractor):
    """Table 1's graph encoder on `SAGEConv`. One edge list serves the whole batch."""

    def __init__(self, space: gym.Space) -> None:
        super().__init__(space, features_dim=128)
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 2),
            nn.ReLU(),
        )
        edges, _ = grid(5, 5)
        edges, _ = remove_self_loops(edges)
        self.edges = nn.Buffer(edges)
        self.graph_layers = nn.ModuleList([SAGEConv(32, 64), SAGEConv(64, 128)])
        self.readout = nn.Linear(3200, 128)

    def forward(self, planes: Tensor) -> Tensor:
        nodes = self.stem(planes).flatten(2).mT  # (batch, 25, 32)
        for layer in self.graph_layers:
            nodes = layer(nodes, self.edges).relu()
        return self.readout(nodes.flatten(1)).relu()


class ConvFeatures(BaseFeaturesExtractor):
    """Table 1's CNN."""

    def __init__(self, space: gym.Space) -> None:
        super().__init__(space, features_dim=128)
        self.stem = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(64, 112, 3),
            nn.ReLU(),
        )
        self.readout = nn.Linear(2800, 128)

    def forward(self, planes: Tensor) -> Tensor:
        cells = self.stem(planes).permute(0, 2, 3, 1)  # (batch, 5, 5, 112)
        return self.readout(cells.flatten(1)).relu()


def make_model(encoder: str, env_id: str, args: Any, device: str | torch.device = "cpu") -> PPO:
    """`args` is a training script's `Args`."""

    def make_env() -> gym.Env:
        return ImgObsWrapper(gym.make(env_id, disable_env_checker=True))

    return PPO(
        "CnnPolicy",
        make_vec_env(make_env, args.num_envs, args.seed),
        learning_rate=args.learning_rate,
        n_steps=args.num_steps,
        batch_size=args.num_envs * args.num_steps // args.num_minibatches,
        n_epochs=args.update_epochs,
        gamma=args.gamma,
        gae_lambda=args.gae_lambda,
        clip_range=args.clip_coef,
        normalize_advantage=args.norm_adv,
        ent_coef=args.ent_coef,
        vf_coef=args.vf_coef / 2,  # its value loss lacks the factor of a half
        max_grad_norm=args.max_grad_norm,
        policy_kwargs={
            "features_extractor_class": GraphFeatures if encoder == "gnn" else ConvFeatures,
            "net_arch": [64, 64],
            "normalize_images": False,
        },
        seed=args.seed,
        device=device,
    )
