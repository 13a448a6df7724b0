# Checksum of the release: plain 41eb08c7
# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6", "torch-geometric>=2.6", "gymnasium>=1.0", "minigrid>=3.0",
#     "numpy>=2", "tyro>=1.0", "tensorboard>=2.21", "tqdm>=4.66", "pillow>=10", "filelock>=3.21"]
# ///
"""PPO with a graph encoder (MP-PPO) on a MiniGrid task whose objects change their look.

    python ppo_gnn_domain.py --seed 3

The algorithm:  Settings, Experiment, Inputs, Encoder, Agent, PPO, Training
Its support:    Speed, Evaluation, Run folder, Command line

Search for "EDIT:" to find where a change goes. The three sibling scripts differ from this one
only between >>> and <<<. Tables and equations are those of Mathematics 2025, 13(16), 2542.
"""

import sys

OPENED: set[tuple] = set()  # noted before any other import, so that a run knows what it has read
sys.addaudithook(lambda x, how: x in {"open", "os.listdir", "os.scandir"} and OPENED.add(how))

import csv
import errno
import hashlib
import io
import json
import linecache
import os
import random
import re
import shlex
import shutil
import threading
import time
import zipfile
import zlib
from ast import literal_eval
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import cache, lru_cache, partial
from importlib import import_module, metadata, util
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from minigrid.core.constants import COLOR_TO_IDX, IDX_TO_COLOR, OBJECT_TO_IDX, STATE_TO_IDX
from minigrid.core.grid import Grid
from minigrid.core.world_object import Wall
from minigrid.envs.babyai.core import roomgrid_level
from minigrid.minigrid_env import MiniGridEnv
from numpy import ndarray as Array
from numpy.random import Generator
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

# >>> encoder
from torch_geometric.nn import DenseSAGEConv
# <<< encoder


# ==== Settings ====================================================================================
@dataclass
class Args:
    exp_name: str = Path(__file__).stem
    """names the run folder, and the arm in analyze.py"""
    seed: int = 1
    """every random stream derives from it"""
    cuda: bool = True
    """train on a GPU when there is one"""
    torch_deterministic: bool = True
    """on a GPU, choose kernels that repeat their results"""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """the encoder's arithmetic; auto takes bf16 where the hardware has it natively"""
    track: bool = False
    """mirror TensorBoard to Weights & Biases"""
    capture_video: bool = False
    """after training, save a GIF of each evaluated condition"""
    run_dir: str = ""
    """where to write; by default, a new folder under runs/"""
    resume: bool = False
    """continue the run in --run-dir with its saved flags, or start it"""
    resume_edited: bool = False
    """let --resume go on with edited code, whose own state a checkpoint may lack"""
    keep_checkpoints: bool = False
    """also keep the weights of every phase"""
    init_from: str = ""
    """start from the weights in this run folder; {seed} in its path stands for --seed"""

    # >>> experiment
    env_id: str = "MiniGrid-Empty-8x8-v0"
    """any MiniGrid environment; module:id imports your module first"""
    total_timesteps: int = 140_000
    """steps to train, over all environment copies together"""
    switch_prob: float = 0.5
    """chance that objects are shown relabelled"""
    switch_every: Literal["episode", "step"] = "episode"
    """how often that chance is drawn"""
    switch_start: int = 0
    """phases that start before this step never switch"""
    relabel: tuple[str, ...] = (
        "wall:lava", "door:wall", "key:goal", "ball:floor",
        "box:door", "goal:box", "lava:ball", "floor:key",
        "red:purple", "purple:red", "green:yellow", "yellow:green", "blue:grey", "grey:blue",
    )  # fmt: skip
    """real:shown pairs of types or of colours; what is not listed stays"""
    # <<< experiment
    # >>> encoder
    graph: Literal["king", "rook", "complete", "none"] = "king"
    """a node's neighbours: the 8 around it, the 4 beside it, all others, or none"""
    readout: Literal["flatten", "mean"] = "flatten"
    """how the nodes become one vector"""
    # <<< encoder
    features: Literal["ids", "scaled", "onehot", "relational"] = "ids"
    """how a cell is described; scaled is ids / 255; relational is blind to relabelling"""
    observe_mission: bool = False
    """add a plane that marks the objects which the mission names"""
    phase_steps: int = 14_000
    """steps in a phase, which ends with an evaluation and a checkpoint"""
    eval_episodes: int = 32
    """episodes for each condition in an evaluation; 0 turns evaluation off"""

    learning_rate: float = 2.5e-4
    """Adam's step size"""
    anneal_lr: bool = False
    """lower it linearly to 0 over the whole run; off, since late tasks must be learned too"""
    num_envs: int = 8
    """environment copies played side by side; 8 x 125 steps divide a phase evenly"""
    num_steps: int = 125
    """steps of each copy in a rollout; 14 such rollouts fill a phase"""
    gamma: float = 0.95
    """discount for each step; low, so that an old task's values fade. Raise it for long tasks"""
    gae_lambda: float = 0.95
    """0 gives one-step advantages, 1 gives whole returns"""
    num_minibatches: int = 4
    """gradient steps in a pass over a rollout"""
    update_epochs: int = 4
    """passes over each rollout"""
    clip_coef: float = 0.2
    """how far the probability ratio may move from 1 (epsilon in Eq. 1)"""
    ent_coef: float = 0.003
    """weight of the entropy bonus; small, because raw advantages are small"""
    vf_coef: float = 1.0
    """weight of half the mean squared value error; 1 equals Stable-Baselines3's 0.5"""
    max_grad_norm: float = 0.5
    """longer gradients are scaled down to this length"""
    norm_adv: bool = False
    """standardise each minibatch's advantages; off, since without reward that magnifies noise"""
    norm_adv_eps: float = 1e-8
    """added to their SD by --norm-adv; 0.05 standardises large advantages and spares noise"""

    eval_env_ids: tuple[str, ...] = ()
    """environments that are evaluated and never trained"""
    view_size: int = 7
    """cells along each side of the agent's view; odd"""
    shortcuts: tyro.conf.DisallowNone[bool | None] = None
    """all tricks of the Speed section, or none; by default an edited copy reuses no outputs"""
    # EDIT: a flag is a field with a default. Its limits go in check_limits.


# ==== Experiment ==================================================================================
# >>> experiment
EXPERIMENT = "domain"
DOMAINS = ("original", "switched", "unseen")


class DomainSwitch(gym.ObservationWrapper):
    """Shows objects under other labels, and leaves the world as it is (Definition 1)."""

    def __init__(
        self, env: gym.Env, pairs: tuple[str, ...] | None, prob: float, every: str = "episode"
    ) -> None:
        super().__init__(env)
        self.prob = prob
        self.every = every
        self.shuffle = pairs is None  # no pairs: new labels in each episode
        self.types = np.arange(table_sizes()[0])  # real id -> shown id
        self.colours = np.arange(table_sizes()[1])
        for pair in pairs or ():
            real, shown = pair.split(":")
            if real in OBJECT_TO_IDX:
                self.types[OBJECT_TO_IDX[real]] = OBJECT_TO_IDX[shown]
            else:
                self.colours[COLOR_TO_IDX[real]] = COLOR_TO_IDX[shown]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, Any]:
        if seed is not None:
            self.rng = np.random.default_rng([seed, 1])  # its own stream: layouts stay the same
        if self.shuffle:
            types = list(object_types().values())
            colours = list(COLOR_TO_IDX.values())
            self.types[types] = self.rng.permutation(types)
            self.colours[colours] = self.rng.permutation(colours)

        self.switched = self.rng.random() < self.prob
        self.steps = 0
        self.switched_steps = 0
        return super().reset(seed=seed, options=options)

    def step(self, action: int) -> tuple[Array, Any, bool, bool, dict[str, Any]]:
        self.steps += 1
        self.switched_steps += self.switched
        if self.every == "step":
            self.switched = self.rng.random() < self.prob

        view, reward, terminated, truncated, info = super().step(action)
        info = info | {"switched": self.switched_steps / self.steps}
        return view, reward, terminated, truncated, info

    def observation(self, view: Array) -> Array:
        if self.switched:  # in place: make_env hands over a new array each time
            is_object = view[..., 0] > OBJECT_TO_IDX["empty"]  # empty and unseen have no colour
            view[..., 0] = self.types[view[..., 0]]
            view[..., 1] = self.colours[view[..., 1]] * is_object
        return view


def schedule(args: Args) -> tuple[str, ...]:
    """The environments that the phases take in turn."""
    return (args.env_id,)


def make_train_env(args: Args, phase: int) -> gym.Env:
    has_begun = phase * args.phase_steps >= args.switch_start
    prob = args.switch_prob if has_begun else 0
    return DomainSwitch(make_env(args, args.env_id), args.relabel, prob, args.switch_every)


def make_eval_env(args: Args, env_id: str, domain: str) -> Any:
    pairs = None if domain == "unseen" else args.relabel
    prob = 0 if domain == "original" else 1
    return DomainSwitch(make_env(args, env_id), pairs, prob)


# <<< experiment
# ==== Inputs ======================================================================================
def object_types() -> dict[str, int]:
    """The id of each kind of object, with any that an environment's module has added."""
    others = ("unseen", "empty", "agent")
    return {name: i for name, i in OBJECT_TO_IDX.items() if name not in others}


def table_sizes() -> list[int]:
    """How many ids of types, colours and states there are."""
    return [max(table.values()) + 1 for table in (OBJECT_TO_IDX, COLOR_TO_IDX, STATE_TO_IDX)]


class GridView(gym.ObservationWrapper):
    """Shows a (7, 7, 3) view, indexed [x, y]: type, colour, state. The mission is a fourth."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.args = args
        self.world: Any = env.unwrapped
        shape = (args.view_size, args.view_size, 4 if args.observe_mission else 3)
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)

    def observation(self, obs: Any) -> Array:
        parts = obs if isinstance(obs, dict) else {"image": obs}
        if self.world.step_count == 0 or (parts["image"] >= table_sizes()).any():
            check_view(self.args, self.world.spec.id, parts.get("image"))
        view = parts["image"].astype(np.uint8)
        mission = parts["mission"] if isinstance(parts.get("mission"), str) else self.world.mission
        if self.args.observe_mission:
            view = np.dstack([view, named_objects(mission)[view[..., 0], view[..., 1]]])
        return view

    def step(self, action: int) -> tuple[Array, Any, bool, bool, dict[str, Any]]:
        view, reward, terminated, truncated, info = super().step(action)
        info = {"is_success": terminated and float(reward) > 0} | info
        info.pop("episode", None)  # make_env records its own
        return view, reward, terminated, truncated, info


def make_env(args: Args, env_id: str) -> Any:
    name, *settings = env_id.split("@")  # as in MiniGrid-DoorKey-8x8-v0@size=6@max_steps=100
    options = {key: literal_eval(value) for key, _, value in (x.partition("=") for x in settings)}
    env = gym.make(name, disable_env_checker=True, **options)
    prepare_world(args, env.unwrapped)
    # EDIT: a wrapper that changes the task, or ends episodes, goes here.
    env = GridView(env, args)
    env = gym.wrappers.RecordEpisodeStatistics(env)
    # EDIT: one that shapes rewards goes here. Logs and evaluations do not see it.
    return env


@lru_cache(maxsize=1024)
def named_objects(mission: str) -> Array:
    """A (type, colour) table with 1 for what is named: "the red door", "a key", "an object"."""
    named = np.zeros(table_sizes()[:2], np.uint8)
    avoided = r"\b(avoid|without|(not|never|don't) \w+).*?(?=\b(get|go|reach|find|pick|open)\b|$)"
    wanted = re.sub(avoided, "", mission.lower())
    colours = "|".join(map(re.escape, COLOR_TO_IDX))
    nouns = "|".join(map(re.escape, object_types()))
    for colour, noun in re.findall(rf"\b(?:({colours}) )?({nouns}|object)s?\b", wanted):
        names = ("door", "key", "ball", "box") if noun == "object" else (noun,)
        columns = COLOR_TO_IDX[colour] if colour else slice(None)
        for name in names:
            named[OBJECT_TO_IDX[name], columns] = 1
    return named


def to_planes(views: Tensor, features: str) -> Tensor:
    """Views (batch, 7, 7, 3 or 4) -> float planes (batch, channels, 7, 7)."""
    planes = [views[..., :3]]
    if features == "scaled":
        planes = [views[..., :3] / 255]
    elif features == "onehot":
        blanks = [torch.zeros(*views.shape[:3], n, device=views.device) for n in table_sizes()]
        planes = [x.scatter_(3, views[..., i, None].long(), 1) for i, x in enumerate(blanks)]
    elif features == "relational":
        planes = relational_features(*views[..., :3].long().split(1, dim=3))
    return torch.cat([*planes, views[..., 3:].float()], dim=3).permute(0, 3, 1, 2)


def relational_features(kind: Tensor, colour: Tensor, state: Tensor) -> list[Tensor]:
    """Describe a cell by the cells that equal it, which no relabelling changes (Proposition 1)."""
    types, colours, _ = table_sizes()
    look = kind * colours + colour  # (batch, 7, 7, 1)

    ids = torch.cat([kind, look], dim=3).flatten(1, 2)  # (batch, 49, 2)
    counts = ids.new_zeros(len(ids), types * colours, 2).scatter_add(1, ids, torch.ones_like(ids))
    rarity = 1 / counts.gather(1, ids)  # 1 for the only cell of its type, or of its look

    padded = nn.functional.pad(look[..., 0], (1, 1, 1, 1), value=-1)
    around = padded.unfold(1, 3, 1).unfold(2, 3, 1).flatten(3)  # (batch, 7, 7, 9)
    is_empty = kind == OBJECT_TO_IDX["empty"]
    is_unseen = kind == OBJECT_TO_IDX["unseen"]
    return [is_empty, is_unseen, state, rarity.unflatten(1, kind.shape[1:3]), around == look]


# ==== Encoder =====================================================================================
# EDIT: any network from planes (batch, channels, 7, 7) to (batch, 128).
# >>> encoder
ENCODER = "gnn"


def adjacency(graph: str, side: int) -> Tensor:
    """(nodes, nodes), with 1 for an edge. Node i is at (x, y) = (i // side, i % side)."""
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    gap = (places[:, None] - places).abs()  # (nodes, nodes, 2)
    edges = {
        "king": gap.amax(2) == 1,
        "rook": gap.sum(2) == 1,
        "complete": gap.sum(2) > 0,
        "none": torch.zeros(side**2, side**2),
    }
    return edges[graph].float()


class Encoder(nn.Module):
    """Two convolutions make the nodes, and GraphSAGE passes messages twice (Table 1, Eq. 6)."""

    def __init__(self, args: Args, channels: int) -> None:
        super().__init__()
        first = nn.Conv2d(channels, 16, 2)
        second = nn.Conv2d(16, 32, 2)
        self.stem = nn.Sequential(first, nn.ReLU(), second, nn.ReLU())
        side = args.view_size - 2  # the node at (x, y) sees cells x..x+2, y..y+2
        self.adjacency = nn.Buffer(adjacency(args.graph, side), persistent=False)
        self.graph_layers = nn.ModuleList([DenseSAGEConv(32, 64), DenseSAGEConv(64, 128)])
        self.flatten = args.readout == "flatten"
        self.readout = nn.Linear(side**2 * 128 if self.flatten else 128, 128)
        for layer in (first, second, *self.graph_layers, self.readout):
            initialise(layer)

    def forward(self, planes: Tensor) -> Tensor:
        nodes = self.stem(planes).flatten(2).mT  # (batch, 25, 32)
        edges = self.adjacency.to(nodes.dtype)
        for layer in self.graph_layers:
            nodes = layer(nodes, edges).relu()  # (batch, 25, 64), then (batch, 25, 128)
        pooled = nodes.flatten(1) if self.flatten else nodes.mean(1)
        return self.readout(pooled).relu()  # (batch, 128)


# <<< encoder
# ==== Agent =======================================================================================
def initialise(module: nn.Module, gain: float = 2**0.5) -> nn.Module:
    """Orthogonal weights and zero biases."""
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            continue  # its size was given as -1, so it waits for `Agent`
        if name.endswith("weight") and parameter.dim() > 1:
            nn.init.orthogonal_(parameter, gain)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)
    return module


def head(outputs: int, gain: float) -> nn.Module:
    return nn.Sequential(
        initialise(nn.Linear(128, 64)),
        nn.Tanh(),
        initialise(nn.Linear(64, 64)),
        nn.Tanh(),
        initialise(nn.Linear(64, outputs), gain),
    )


class Agent(nn.Module):
    """An actor and a critic on one encoder. It is told neither the task nor the domain."""

    def __init__(self, args: Args, precision: str = "fp32") -> None:
        super().__init__()
        self.args = args
        self.features = args.features
        self.precision = precision
        with make_env(args, schedule(args)[0]) as env:
            planes = to_planes(torch.zeros(1, *env.observation_space.shape), args.features)

        self.encoder = Encoder(args, channels=planes.shape[1])
        if lazy := {k: x for k, x in self.encoder.named_parameters() if nn.parameter.is_lazy(x)}:
            self.encoder.eval()(planes)  # a first pass sizes them
            initialise(nn.ParameterDict({k.replace(".", "_"): x for k, x in lazy.items()}))
        self.actor = head(int(env.action_space.n), gain=0.01)  # starts nearly uniform
        self.critic = head(1, gain=1.0)
        # EDIT: state that outlives a phase goes in an nn.Buffer, and so into the checkpoint.

    def forward(self, views: Tensor | Array) -> tuple[Tensor, Tensor]:
        """Views (batch, 7, 7, 3) -> logits (batch, actions) and values (batch,)."""
        views = torch.as_tensor(views, device=device_of(self))
        planes = to_planes(views, self.features)
        with torch.autocast(planes.device.type, torch.bfloat16, self.precision == "bf16"):
            hidden = self.encoder(planes).float()
        logits = self.actor(hidden)
        return logits, self.critic(hidden).squeeze(1)


def device_of(agent: nn.Module) -> torch.device:
    return next(agent.parameters()).device


# ==== PPO =========================================================================================
class Batch(NamedTuple):
    """A rollout, or a part of one, with a row for each step."""

    views: Tensor
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    returns: Tensor


Episode = dict[str, Any]  # the info of its last step, and the "step" of the rollout at its end


def sample(logits: Array, rng: Generator) -> tuple[Array, Array]:
    """An action for each row, and its log-probability."""
    actions = rng.gumbel(logits).argmax(1)  # the largest noisy logit is a draw from the softmax
    log_policy = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return actions, log_policy[range(len(logits)), actions]


@torch.no_grad()
def collect_rollout(
    args: Args, agent: Agent, envs: list[gym.Env], views: list[Array], steps: int, rng: Generator
) -> tuple[Batch, list[Episode]]:
    """Play `steps` steps in each environment, from `views`, which moves along."""
    shape = (steps, len(envs))
    seen = np.zeros(shape + views[0].shape, views[0].dtype)
    actions = np.zeros(shape, np.int64)
    log_probs = np.zeros(shape, np.float32)
    values = np.zeros(shape, np.float32)
    rewards = np.zeros(shape, np.float32)
    terminated = np.zeros(shape, bool)
    ended = np.zeros(shape, bool)  # terminated, or cut by the time limit
    timeout_views = []
    episodes = []

    for t in range(steps):
        seen[t] = views
        logits, state_values = agent(np.array(views))
        values[t] = state_values.cpu().numpy()
        actions[t], log_probs[t] = sample(logits.cpu().numpy(), rng)

        for i, env in enumerate(envs):
            views[i], reward, terminated[t, i], truncated, info = env.step(int(actions[t, i]))
            # EDIT: a reward bonus goes here. Logged returns stay the environment's own.
            rewards[t, i] = reward
            if terminated[t, i] or truncated:
                ended[t, i] = True
                episodes.append(info | {"step": (t + 1) * len(envs)})
                if not terminated[t, i]:
                    timeout_views.append(views[i])
                views[i], _ = env.reset()

    # The value of where each step led. After a time limit, that is not the next episode's start.
    final_values = agent(np.array(views + timeout_views))[1].cpu().numpy()
    next_values = np.vstack([values[1:], final_values[: len(envs)]])
    next_values[ended & ~terminated] = final_values[len(envs) :]
    advantages = gae(args, rewards, values, next_values, terminated, ended)
    returns = advantages + values

    arrays = (seen, actions, log_probs, advantages, returns)
    columns = [torch.as_tensor(array, device=device_of(agent)).flatten(0, 1) for array in arrays]
    return Batch(*columns), episodes


def gae(
    args: Args, rewards: Array, values: Array, next_values: Array, terminated: Array, ended: Array
) -> Array:
    """Advantages (steps, envs). Only termination zeroes the future, but any end cuts the sum."""
    advantages = rewards + args.gamma * next_values * ~terminated - values  # one-step errors
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += args.gamma * args.gae_lambda * ~ended[t] * advantages[t + 1]
    return advantages


def ppo_loss(args: Args, agent: Agent, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss on a minibatch, and the figures to log under losses/."""
    logits, values = agent(batch.views)
    log_policy = logits.log_softmax(1)
    log_probs = log_policy.gather(1, batch.actions[:, None]).squeeze(1)
    log_ratio = log_probs - batch.log_probs
    ratio = log_ratio.exp()  # the action's probability now, over that when it was played

    advantages = batch.advantages
    if args.norm_adv:
        spread = advantages.std() if len(advantages) > 1 else 0
        advantages = (advantages - advantages.mean()) / (spread + args.norm_adv_eps)

    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * advantages, clipped * advantages).mean()  # Eq. 1
    value_loss = 0.5 * (values - batch.returns).square().mean()
    entropy = -(log_policy.exp() * log_policy).sum(1).mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy

    stats = {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "old_approx_kl": -log_ratio.mean(),
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clipfrac": (ratio != clipped).float().mean(),
    }
    # EDIT: an extra loss goes here.
    return loss, stats


def update(
    args: Args, agent: Agent, optimizer: Optimizer, batch: Batch, rng: Generator
) -> dict[str, float]:
    """Several passes of minibatch gradient steps over one rollout."""
    size = len(batch.views)
    minibatches = max(1, min(args.num_minibatches, size // 2))  # a last rollout may be short
    history: dict[str, list[Tensor]] = {}

    agent.train()
    for _ in range(args.update_epochs):
        order = torch.as_tensor(rng.permutation(size), device=batch.views.device)
        for rows in order.tensor_split(minibatches):
            minibatch = Batch(*(column[rows] for column in batch))
            loss, stats = ppo_loss(args, agent, minibatch)
            optimizer.zero_grad()
            loss.backward()
            # EDIT: a change to the gradients goes here.
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
            optimizer.step()
            for name, value in stats.items():
                history.setdefault(name, []).append(value.detach().float())
    agent.eval()

    # Before the first gradient step the ratio is 1. approx_kl is about half its squared error.
    is_exact = batch.views.is_cpu and agent.precision == "fp32"
    if history["approx_kl"][0] > (1e-6 if is_exact else 1e-4):
        warn("the update sees another policy than the one that acted: dropout, or batch norm?")

    means = {name: torch.stack(values).mean() for name, values in history.items()}
    unexplained = batch.advantages.var(correction=0) / (batch.returns.var(correction=0) + 1e-12)
    means["explained_variance"] = 1 - unexplained
    norm = nn.utils.get_total_norm([*means.values(), *agent.parameters()])
    require(norm.isfinite(), "the loss or the weights turned non-finite; the checkpoint is kept")
    return {f"losses/{name}": value.item() for name, value in means.items()}


# ==== Training ====================================================================================
def derive_seed(seed: int, purpose: str, phase: int = 0, index: int = 0) -> int:
    """An independent stream for each use. With `seed + index`, runs would share environments."""
    key = [seed, zlib.crc32(purpose.encode()), phase, index]
    return np.random.SeedSequence(key).generate_state(1, "uint64").item()


def seed_libraries(seed: int) -> None:
    """For the first weights, and for a copy that draws from a library's global stream."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def task_of(args: Args, phase: int) -> str:
    return schedule(args)[phase % len(schedule(args))]


def train_phase(args: Args, agent: Agent, optimizer: Optimizer, run: "Run") -> None:
    """All chance starts anew from (seed, phase), so a checkpoint needs no environment."""
    phase = run.step // args.phase_steps
    end = min(run.step + args.phase_steps, args.total_timesteps)
    seed_libraries(derive_seed(args.seed, "torch", phase))
    rng = np.random.default_rng(derive_seed(args.seed, "actions and minibatches", phase))

    envs = [make_train_env(args, phase) for _ in range(args.num_envs)]
    seeds = [derive_seed(args.seed, "layout", phase, i) for i in range(args.num_envs)]
    views = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
    # EDIT: an action at a switch goes here, if `task_of` this phase and of the last one differ.

    while run.step < end:
        started = time.perf_counter()
        if args.anneal_lr:
            for group, rate in zip(optimizer.param_groups, run.first_rates, strict=True):
                group["lr"] = rate * (1 - run.step / args.total_timesteps)
        steps = min(args.num_steps, (end - run.step) // args.num_envs)
        batch, episodes = collect_rollout(args, agent, envs, views, steps, rng)
        scalars = update(args, agent, optimizer, batch, rng)

        scalars["charts/learning_rate"] = optimizer.param_groups[0]["lr"]
        scalars["charts/SPS"] = len(batch.views) / (time.perf_counter() - started)
        run.advance(len(batch.views), episodes, scalars)
    # EDIT: what must be kept of this phase goes here, before its evaluation and checkpoint.

    for env in envs:
        env.close()


def main() -> None:
    args = parse_args()
    device, precision = device_and_precision(args)
    seed_libraries(derive_seed(args.seed, "weights"))
    agent = Agent(args, precision).to(device).eval()
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    run = Run(args, agent, optimizer)  # a resumed run gets its weights and its step back

    if not run.is_finished:
        with run.opened():
            if run.step == 0:
                log_evaluation(args, agent, run)
            while run.step < args.total_timesteps:
                train_phase(args, agent, optimizer, run)
                log_evaluation(args, agent, run)
                run.save()
            if args.capture_video:
                for env_id, domain in conditions(args):
                    path = run.path(re.sub(UNSAFE, "_", f"{env_id}_{domain}.gif"))
                    record_video(agent, make_eval_env(args, env_id, domain), args.seed, path)
    run.show_results()


# The algorithm ends here. The rest is support, and can stay unread.
# ==== Speed =======================================================================================
# Reusing outputs pays where views repeat, as on Empty. It needs an output to depend on its view
# alone, and nothing to watch the forward pass. Tests show that for the script as released.
def reusing(function: Callable[..., Any], trick: Callable[..., Any]) -> Callable[..., Any]:
    """While `function` runs with --shortcuts, `agent(views)` goes through `trick`."""

    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        agent = next((x for x in [*arguments, *keywords.values()] if isinstance(x, Agent)), None)
        if not agent or not agent.args.shortcuts:
            return function(*arguments, **keywords)
        with patch.object(agent, "forward", partial(trick, agent.forward, {})):
            return function(*arguments, **keywords)

    return wrapped


def skip_known(forward: Any, known: dict[bytes, Array], views: Array) -> tuple[Tensor, Tensor]:
    """The weights stay as they are, so views that have all been met need no second pass."""
    keys = [view.tobytes() for view in views]
    if not all(key in known for key in keys):
        with torch.inference_mode():
            rows = torch.column_stack(forward(views)).cpu().numpy()
        known.update(zip(keys, rows, strict=True))
    outputs = np.array([known[key] for key in keys])
    return torch.from_numpy(outputs[:, :-1]), torch.from_numpy(outputs[:, -1])


def skip_repeats(forward: Any, _known: object, views: Tensor) -> tuple[Tensor, ...]:
    """Pass each distinct view once. Autograd adds up the gradients of its repeats."""
    if not views.is_cpu:
        return forward(views)
    rows = views.flatten(1).contiguous().numpy()
    keys = rows.view(f"V{rows[0].nbytes}").ravel()  # each row as one run of bytes
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    padded = np.resize(first, (len(first) + 15) // 16 * 16)  # each new size builds kernels
    return tuple(x.index_select(0, torch.as_tensor(inverse)) for x in forward(views[padded]))


collect_rollout = reusing(collect_rollout, skip_known)
update = reusing(update, skip_repeats)


def fast_view(world: Any) -> dict[str, Any]:
    """Where walls hide nothing, read the view from the grid. MiniGrid copies and rotates it."""
    if not world.see_through_walls or type(world.grid) is not Grid:
        return MiniGridEnv.gen_obs(world)

    size = world.agent_view_size
    x, y = map(int, world.agent_pos)
    dx, dy = [(1, 0), (0, 1), (-1, 0), (0, -1)][world.agent_dir]
    grid = world.grid
    wall = bytes(Wall().encode())  # what MiniGrid shows beyond the grid
    empty = bytes([OBJECT_TO_IDX["empty"], 0, 0])

    codes = bytearray()
    for right, ahead in product(range(-(size // 2), size // 2 + 1), reversed(range(size))):
        i = x + ahead * dx - right * dy
        j = y + ahead * dy + right * dx
        if 0 <= i < grid.width and 0 <= j < grid.height:
            cell = grid.grid[j * grid.width + i] if ahead or right else world.carrying
            codes.extend(cell.encode() if cell else empty)
        else:
            codes += wall

    image = np.frombuffer(codes, np.uint8).reshape(size, size, 3)
    return {"image": image, "direction": world.agent_dir, "mission": world.mission}


def place_or_give_up(world: Any, obj: Any, *arguments: Any, **options: Any) -> Any:
    """A RoomGrid may try for ever to place the agent. On this error BabyAI draws a new layout."""
    world.grid.agent_tries = getattr(world.grid, "agent_tries", 0) + (obj is None)
    if world.grid.agent_tries > 1000:
        raise RecursionError("the agent has no free place")
    return type(world).place_obj(world, obj, *arguments, **options)


def prepare_world(args: Args, world: Any) -> None:
    require(isinstance(world, MiniGridEnv), f"{world.spec.id} is not built on MiniGrid")
    vars(roomgrid_level)["print"] = lambda *_: None  # BabyAI reports each layout that it rejects
    if isinstance(world, roomgrid_level.RoomGrid):
        vars(world)["place_obj"] = partial(place_or_give_up, world)
    if world.agent_view_size == 7:  # any other size was chosen on purpose
        world.agent_view_size = args.view_size

    # `fast_view` stands in for these methods, so none may be overridden or patched.
    methods = [world.gen_obs, world.gen_obs_grid, world.get_view_exts, Grid.get, Grid.set]
    methods += [Grid.slice, Grid.rotate_left, Grid.process_vis, Grid.encode]
    homes = {getattr(method, "__globals__", {}).get("__name__") for method in methods}
    if args.shortcuts is not False and homes == {MiniGridEnv.__module__, Grid.__module__}:
        world.gen_obs = partial(fast_view, world)


def device_and_precision(args: Args) -> tuple[str, str]:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # more gain little, and runs side by side would fight over cores

    if args.cuda and torch.cuda.is_available():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for cuBLAS to repeat itself
        torch.use_deterministic_algorithms(args.torch_deterministic, warn_only=True)
        device = "cuda"
        # On ROCm torch says yes for every card.
        native = not torch.version.hip and torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        if args.cuda and shutil.which("nvidia-smi"):
            warn(f"torch {torch.__version__} can use no GPU with this NVIDIA driver; using the CPU")
        device = "cpu"
        capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()  # new in torch 2.11
        native = capabilities.get("avx512_bf16", False)

    if args.precision != "auto":
        return device, args.precision
    if is_resumed(args):
        return device, read_config(args.run_dir)["precision"]
    return device, "bf16" if native and args.shortcuts is not False else "fp32"


# ==== Evaluation ==================================================================================
# Each phase seeds all streams anew, so nothing that is drawn here can reach training.
def conditions(args: Args) -> Iterator[tuple[str, str]]:
    return product(dict.fromkeys([*schedule(args), *args.eval_env_ids]), DOMAINS)


def make_eval_envs(args: Args, env_id: str, domain: str) -> list[gym.Env]:
    """If levels come in turn whatever the seed, as with ReseedWrapper, each copy gets the next."""
    layouts = set()
    with make_env(args, env_id) as trial:
        for _ in range(4):
            seed_libraries(derive_seed(args.seed, "eval libraries"))
            trial.reset(seed=0)
            layouts.add((trial.get_wrapper_attr("hash")(), trial.np_random_seed))

    count = args.eval_episodes if len(layouts) == 1 else 1
    envs = [make_eval_env(args, env_id, domain) for _ in range(count)]
    while len(envs) < args.eval_episodes:
        envs.append(deepcopy(envs[-1]))
        envs[-1].reset(seed=0)
    return envs


@partial(reusing, trick=skip_known)
@torch.no_grad()
def play(agent: Agent, envs: list[Any], seed: int) -> list[Episode]:
    """One whole episode in each environment, on streams that training never uses."""
    views = [x.reset(seed=derive_seed(seed, "eval layout", 0, i))[0] for i, x in enumerate(envs)]
    seeds = [derive_seed(seed, "eval actions", 0, i) for i in range(len(envs))]
    rngs = [np.random.default_rng(x) for x in seeds]

    ended: dict[int, Episode] = {}
    limit = int(np.clip(2 * envs[0].unwrapped.max_steps, 10_000, 100_000))
    for _ in range(limit):
        logits = agent(np.array(views))[0].cpu().numpy()
        for i, env in enumerate(envs):
            if i not in ended:
                action = int(rngs[i].gumbel(logits[i]).argmax())
                views[i], _, terminated, truncated, info = env.step(action)
                if terminated or truncated:
                    ended[i] = info
                    env.close()
        if len(ended) == len(envs):
            return [ended[i] for i in range(len(envs))]
    sys.exit(f"error: an episode has not ended in {limit} steps: give the environment a time limit")


def random_views(args: Args, env_id: str, count: int) -> list[Array]:
    """What a random policy sees in the original domain: the same views at each call."""
    rng = np.random.default_rng(derive_seed(args.seed, "probe actions"))
    with make_eval_env(args, env_id, "original") as env:
        views = [env.reset(seed=derive_seed(args.seed, "probe layout"))[0]]
        while len(views) < count:
            view, _, terminated, truncated, _ = env.step(int(rng.integers(env.action_space.n)))
            views.append(env.reset()[0] if terminated or truncated else view)
    return views


@torch.no_grad()
def output_of(layer: nn.Module, agent: Agent, views: Tensor) -> Tensor:
    """What `layer` first gives when the agent looks at `views`."""
    outputs = []
    with layer.register_forward_hook(lambda _, __, output: outputs.append(output)):
        agent(views)
    return (outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]).float()


def measure(agent: Agent, views: Tensor) -> dict[str, float]:
    """The rows of metrics.csv, at each evaluation. The views are those of a random policy."""
    hidden = output_of(agent.encoder, agent, views)  # (views, 128)
    metrics = {"dormant": (hidden == 0).all(0).float().mean().item()}
    metrics["weight_norm"] = nn.utils.get_total_norm(agent.parameters()).item()
    if tanhs := [layer for layer in agent.actor.modules() if isinstance(layer, nn.Tanh)]:
        squashed = output_of(tanhs[0], agent, views)
        metrics["saturated"] = (squashed.abs() > 0.99).float().mean().item()
    # EDIT: a metric goes here. analyze.py draws and compares any name.
    return metrics


def log_evaluation(args: Args, agent: Agent, run: "Run") -> None:
    if not args.eval_episodes:
        return
    for env_id, domain in conditions(args):
        episodes = play(agent, make_eval_envs(args, env_id, domain), args.seed)
        mean = np.mean([episode["episode"]["r"] for episode in episodes], dtype=float)
        success = np.mean([episode["is_success"] for episode in episodes])
        name = "heldout" if env_id in args.eval_env_ids else "evals"
        run.append(name, [(run.step, env_id, domain, len(episodes), mean, success)])
        run.writer.add_scalar(f"eval/{env_id}/{domain}/return", mean, run.step)
        run.writer.add_scalar(f"eval/{env_id}/{domain}/success", success, run.step)

    seed_libraries(derive_seed(args.seed, "metrics"))
    views = np.vstack([random_views(args, x, 256) for x in dict.fromkeys(schedule(args))])
    for name, value in measure(agent, torch.as_tensor(views, device=device_of(agent))).items():
        run.append("metrics", [(run.step, name, float(value))])
        run.writer.add_scalar(f"metrics/{name}", value, run.step)


def record_video(agent: Agent, env: Any, seed: int, path: Path) -> None:
    """One evaluation episode as a GIF: the world, and beside it what the agent is shown."""
    frames = []

    def film(view: Array) -> Array:
        cells = view[..., :3].copy()  # MiniGrid draws only its own types and colours
        cells[cells[..., 0] > OBJECT_TO_IDX["lava"], 0] = OBJECT_TO_IDX["floor"]
        cells[~np.isin(cells[..., 1], list(IDX_TO_COLOR)), 1] = COLOR_TO_IDX["grey"]
        drawn = Grid.decode(cells)[0].render(32, (len(view) // 2, len(view) - 1), agent_dir=3)
        world = env.unwrapped.get_frame()
        shown = Image.fromarray(drawn).resize((len(world), len(world)))
        frames.append(Image.fromarray(np.hstack([world, np.array(shown)])))
        return view

    play(agent, [gym.wrappers.TransformObservation(env, film, None)], seed)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=200, loop=0)


# ==== Run folder ==================================================================================
FORMAT = 1
PACKAGES = ("torch", "torch_geometric", "gymnasium", "minigrid", "numpy")
LOGS = {
    "episodes": "step,phase,env_id,switched,return,length",
    "evals": "step,env_id,domain,episodes,return,success",
    "heldout": "step,env_id,domain,episodes,return,success",
    "metrics": "step,name,value",
}
SCRIPT = Path(main.__code__.co_filename)  # in a sweep a snapshot, while `__file__` is the original
SOURCE = SCRIPT.read_text("utf-8-sig").encode()  # the same, whatever its line ends
SHA256 = hashlib.sha256(SOURCE).hexdigest()
STAMP, _, BODY = SOURCE.partition(b"\n")
RELEASE = STAMP.split()[-2].decode() if STAMP.endswith(b" %08x" % zlib.crc32(BODY)) else "edited"
IS_TESTED = RELEASE != "edited" and __name__ == "__main__"  # an importer may have patched it
UNSTAMPED = "3c35e9 353e86 4086d5 dc2693 cfb15d 18951c 0d8539 fce419 0e22f7"  # early releases
FIRST_FILES: dict[str, str] = {}  # those of `own_files` that any seed reads, before it trains
NOT_OWN = r"(site|dist|egg)-(pack|info)|^/(etc|proc|sys|usr/(lib|share))/|/\.(cache|config|git)/"


def is_resumed(args: Args) -> bool:
    return args.resume and Path(args.run_dir, "config.json").exists()


def read_config(run_dir: str | Path) -> dict[str, Any]:
    path = Path(run_dir, "config.json")
    try:
        config = json.loads(path.read_bytes())
        require(config["format"] <= FORMAT, f"{path} has the newer format {config['format']}")
        is_ours = config["encoder"] == ENCODER and config["experiment"] == EXPERIMENT
        require(is_ours, f"another script made {run_dir}")
        sys.path += [x for x in config.get("import_path", []) if x not in sys.path]
        flags: Any = {k: tuple(x) if isinstance(x, list) else x for k, x in config["args"].items()}
        flags.setdefault("norm_adv", True)  # as the script did before it had this flag
        config.setdefault("first_files", config.get("modules", {}))  # its earlier name
        return {"files": {}} | config | {"args": asdict(Args(**flags))}
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"error: {path} is missing, damaged, or another script's: {error}")


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not look at the checksums
            require(archive.testzip() is None, f"{path} is damaged")
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        sys.exit(f"error: {path} is missing, damaged, or no checkpoint: {error}")


def is_own(checkpoint: dict[str, Any], config: dict[str, Any]) -> bool:
    """Whether this very code wrote the checkpoint, or another release of the same script."""
    hashes = config["edits"] or [config["script_sha256"]]
    code = ["plain"] if all(x[:6] in UNSTAMPED for x in hashes) else hashes
    return not {SHA256, RELEASE}.isdisjoint(set(checkpoint.get("code", code)) - {"edited"})


def load_agent(run_dir: str | Path, checkpoint: str = "checkpoint.pt", check: bool = True) -> Agent:
    """The trained agent. The run's flags are its `args`."""
    folder = Path(run_dir).expanduser()
    config = read_config(folder)
    saved = read_checkpoint(folder / checkpoint)
    args = Args(**config["args"])
    for env_id, _ in conditions(args):
        full_env_id(args, env_id)  # its module may extend MiniGrid's tables
    has_changed = any(config["files"].get(x, now) != now for x, now in own_files(args).items())
    require(
        is_own(saved, config) and not has_changed or not check,
        f"other code trained {folder}, and its network may differ. Import the script in that "
        "folder with your files as they were, or pass check=False if the network is the same",
    )
    agent = Agent(args, config["precision"])
    load_weights(agent, saved["agent"], folder)
    return agent.eval()


def load_weights(agent: Agent, weights: dict[str, Tensor], folder: Path) -> None:
    try:
        agent.load_state_dict(weights)
    except RuntimeError as error:
        sys.exit(f"error: the agent of {folder} does not fit: {str(error).splitlines()[1].strip()}")


def start_from(folder: Path, agent: Agent) -> dict[str, Any]:
    """Take a saved agent's network, and leave its memories. Gives the record of that run."""
    saved = read_checkpoint(folder / "checkpoint.pt")
    network = ("encoder.", "actor.", "critic.", *dict(agent.named_parameters()))
    memories = {k: x for k, x in agent.state_dict().items() if not k.startswith(network)}
    weights = {k: x for k, x in saved["agent"].items() if k.startswith(network)}
    load_weights(agent, weights | memories, folder)
    sha256 = hashlib.sha256((folder / "checkpoint.pt").read_bytes()).hexdigest()
    config = json.loads((folder / "config.json").read_bytes())
    return config | {"sha256": sha256, "step": saved["step"]}


def own_files(args: Args) -> dict[str, str]:
    """A hash of each of the user's files that was read, and of each listing of their folders."""
    named = {re.split("[.:]", x)[0] for x, _ in conditions(args) if re.match("[^@]*:", x)}
    if IS_TESTED and not named:
        return {}
    made = {path for path, *how in list(OPENED) if how and how[1] & os.O_CREAT}
    read = {x for x, *_ in list(OPENED)} - {*made, *sys.path_importer_cache, *linecache.cache}
    if not IS_TESTED:  # something may have been imported before the first line
        read |= {getattr(x, "__dict__", {}).get("__file__") for x in list(sys.modules.values())}
    paths = {os.path.abspath(x) for x in read if isinstance(x, str | Path)}
    paths = {re.sub(r"__pycache__.(\w+)\..*", r"\1.py", path) for path in paths}

    ours: list[Any] = [os.path.dirname(os.__file__), args.run_dir, args.init_from, SCRIPT, __file__]
    ours += [x for name in PACKAGES for x in getattr(sys.modules.get(name), "__path__", [])]
    prefixes = tuple(os.path.abspath(path) + os.sep for path in ours if path)

    hashes = {}
    for path in sorted((x for x in paths if not (x + os.sep).startswith(prefixes)), reverse=True):
        if not re.search(NOT_OWN, path) or named & set(re.findall(r"-packages.(\w+)", path)):
            if os.path.isfile(path):
                hashes[path] = hashlib.sha256(Path(path).read_bytes()).hexdigest()
            elif os.path.isdir(path) and path in map(os.path.dirname, hashes):
                hashes[path] = hashlib.sha256(ascii(sorted(os.listdir(path))).encode()).hexdigest()
    return hashes | {x: digest for x, digest in FIRST_FILES.items() if x.endswith(".py")}


class Run:
    """A run folder. The checkpoint is the truth: it holds each log's size and checksum."""

    def __init__(self, args: Args, agent: Agent, optimizer: Optimizer) -> None:
        self.args = args
        self.agent = agent
        self.optimizer = optimizer
        self.first_rates = [group["lr"] for group in optimizer.param_groups]
        self.dir = Path(args.run_dir)
        self.step = 0
        self.is_finished = False
        self.logged: dict[str, tuple[int, int]] = {}

        is_free = is_resumed(args) or not any(self.dir.glob("[!.]*"))
        require(is_free, f"--run-dir {self.dir} is in use; --resume continues a run")
        is_due = args.init_from and not (self.dir / "checkpoint.pt").exists()
        self.source = start_from(Path(args.init_from), agent) if is_due else None
        try:
            self.lock = filelock.FileLock(self.dir / ".lock", blocking=False).acquire()
        except filelock.Timeout:
            sys.exit(f"error: another process is writing this run, or {self.dir}/.lock is stale")
        except (OSError, NotImplementedError) as error:
            sys.exit(f"error: --run-dir {self.dir} is not writable, or has no file locks: {error}")
        self.identity = (self.dir / ".lock").stat()

        if self.path("checkpoint.pt").exists() or any(self.dir.glob("*.csv")):
            self.restore(read_checkpoint(self.path("checkpoint.pt")))  # it precedes any log

    def restore(self, saved: dict[str, Any]) -> None:
        self.step = saved["step"]
        self.logged = saved["logged"]
        total = self.args.total_timesteps
        can_grow = self.step < total and self.step % self.args.phase_steps == 0
        require(can_grow or self.step == total, f"{total} steps have no phase end at {self.step}")
        self.is_finished = self.step == total and self.path("finished").exists()
        if self.is_finished:
            print("this run is finished; tools/evaluate.py evaluates or films its agent anew")
            return

        is_whole = IS_TESTED and not FIRST_FILES or self.step in (0, total)
        require(
            self.args.resume_edited or is_whole and is_own(saved, read_config(self.dir)),
            "this code is edited, uses your modules, or did not begin the run. A checkpoint holds "
            "weights, buffers and the optimiser, but no attribute or global: see --resume-edited",
        )
        self.agent.load_state_dict(saved["agent"])
        self.optimizer.load_state_dict(saved["optimizer"])

    def path(self, name: str) -> Path:
        lock = self.dir / ".lock"
        is_ours = lock.exists() and os.path.samestat(lock.stat(), self.identity)
        require(is_ours, f"{self.dir} was moved, deleted or replaced during this run")
        return self.dir / name

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Ends in the file `finished`, or in the command that goes on."""
        command = shlex.join([sys.executable, *sys.argv, "--resume", "--run-dir", str(self.dir)])
        threading.excepthook = lambda x: x.exc_type is OSError or threading.__excepthook__(x)
        pause = 0.2 if sys.stderr.isatty() else 60  # a log file gets one redraw a minute
        try:
            self.start()
            self.writer = SummaryWriter(str(self.dir), purge_step=self.step + 1 if self.step else 0)
            self.bar = tqdm(initial=self.step, total=self.args.total_timesteps, mininterval=pause)
            with self.writer, self.bar:
                self.writer.add_text("hyperparameters", f"    {self.args}", self.step)
                yield
            self.write("finished", b"")
        except KeyboardInterrupt:
            sys.exit(f"stopped; to go on: {command}")
        except OSError as error:  # TensorBoard's thread raises its own again in ours
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            sys.exit(f"error: {error}; to go on: {command}")

    def start(self) -> None:
        """Record what is about to run, and cut the logs back to the checkpoint."""
        is_due = {"metrics": self.args.eval_episodes, "heldout": self.args.eval_env_ids}
        for name in {name for name in LOGS if is_due.get(name, True)} - set(self.logged):
            require(not self.path(f"{name}.csv").exists(), f"move your own {name}.csv elsewhere")
            self.logged[name] = (0, 0)
        logs = {name: self.read(name) for name in self.logged}

        self.config = config = self.describe()
        self.path("finished").unlink(missing_ok=True)
        self.save()
        is_first = config["script_sha256"] == SHA256
        self.write(config["script"] if is_first else f"edit_{SHA256[:8]}.py", SOURCE)
        for name, data in logs.items():
            self.write(f"{name}.csv", data)
            self.append(name, [])  # the header, if it has none

        if self.args.track:
            options = {"resume": "allow", "allow_val_change": True, "sync_tensorboard": True}
            where = {"id": config["wandb_id"], "name": self.dir.name, "dir": self.dir}
            import_module("wandb").init(config=config, **where, **options)
        print(f"{device_of(self.agent).type}, {self.agent.precision}, from step {self.step}")

    def describe(self) -> dict[str, Any]:
        setup = {
            "device": device_of(self.agent).type,
            "threads": torch.get_num_threads(),
            "versions": {name: metadata.version(name) for name in PACKAGES if name in sys.modules},
        }
        config: dict[str, Any] = setup | {
            "format": FORMAT,
            "encoder": ENCODER,
            "experiment": EXPERIMENT,
            "script": SCRIPT.name,
            "script_sha256": SHA256,
            "release": RELEASE if IS_TESTED else "edited",
            "first_files": FIRST_FILES,
            "files": FIRST_FILES,
            "edits": [],
            "parameters": sum(parameter.numel() for parameter in self.agent.parameters()),
            "precision": self.agent.precision,
            "source": self.source,
            "told": re.findall(r"(?m)^ *Told: (.*)", __doc__ or ""),
        }
        if is_resumed(self.args):
            config = read_config(self.dir)
        config["args"] = asdict(self.args)
        if self.args.track:
            config.setdefault("wandb_id", os.urandom(4).hex())

        last = config.get("changes", [config])[-1]
        if any(last[name] != setup[name] for name in setup):
            warn(f"the setup is now {setup}, so rounding may differ")
            config.setdefault("changes", []).append({"step": self.step} | setup)
        return config

    def write_config(self, config: dict[str, Any]) -> None:
        """The user's files stay where they lie. Note their hashes, and where to find them."""
        files = own_files(self.args)
        began_with = {config["script_sha256"], *config["first_files"].values()}
        edits = {SHA256, *FIRST_FILES.values()} - began_with
        edits |= {now for path, now in files.items() if config["files"].get(path, now) != now}
        if edits:
            warn("the script, or a file that it reads, differs from the one that began the run")
            config["edits"] = sorted({*config["edits"], *edits})
        if files:
            config["files"] = config["files"] | files
            config["working_dir"] = os.getcwd()
            config["import_path"] = [os.path.abspath(x) for x in sys.path if "-packages" not in x]
        config["stored"] = sum(x.nbytes for x in self.agent.state_dict().values())
        config["episodes"] = len(self.read("episodes").splitlines()[1:])  # so that a cut log shows
        self.write("config.json", json.dumps(config, indent=2).encode())

    def advance(self, steps: int, episodes: list[Episode], scalars: dict[str, float]) -> None:
        """Log a rollout, and count its steps."""
        phase = self.step // self.args.phase_steps
        env_id = task_of(self.args, phase)
        require(all("episode" in x for x in episodes), "what ends episodes must go inside make_env")
        returns = [episode["episode"]["r"] for episode in episodes]
        lengths = [episode["episode"]["l"] for episode in episodes]
        rows = [
            (self.step + x["step"], phase, env_id, f"{x.get('switched', 0):g}", f"{r:g}", length)
            for x, r, length in zip(episodes, returns, lengths, strict=True)
        ]
        self.append("episodes", rows)
        self.step += steps

        if episodes:
            scalars["charts/episodic_return"] = float(np.mean(returns))
            scalars["charts/episodic_length"] = float(np.mean(lengths))
            self.bar.set_postfix_str(f"return {np.mean(returns):.2f}", refresh=False)
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, self.step)
        self.writer.flush()
        self.bar.update(steps)

    def append(self, name: str, rows: Sequence[Sequence[Any]]) -> None:
        size, checksum = self.logged[name]
        header = [] if size else [LOGS[name].split(",")]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([*header, *rows])
        data = text.getvalue().encode()
        write_to_disk(self.path(f"{name}.csv"), "ab", data)
        self.logged[name] = size + len(data), zlib.crc32(data, checksum)

    def read(self, name: str) -> bytes:
        """A log as it was at the checkpoint, whatever line ends it has been saved with since."""
        size, checksum = self.logged.get(name, (0, 0))
        path = self.path(f"{name}.csv")
        data = path.read_text("utf-8-sig", "replace").encode()[:size] if path.exists() else b""
        require(zlib.crc32(data) == checksum, f"{path} was changed, cut or removed: put it back")
        return data

    def save(self) -> None:
        self.write_config(self.config)
        code = [SHA256, RELEASE] if __name__ == "__main__" else []
        state = {"agent": self.agent.state_dict(), "step": self.step, "code": code}
        states = {f"checkpoints/{self.step}.pt": state} if self.args.keep_checkpoints else {}
        state = state | {"optimizer": self.optimizer.state_dict(), "logged": self.logged}
        for name, content in (states | {"checkpoint.pt": state}).items():
            file = io.BytesIO()  # on a file, torch.save turns a full disk into a RuntimeError
            torch.save(content, file)
            self.write(name, file.getvalue())

    def write(self, name: str, data: bytes) -> None:
        """Whenever the process dies, the file holds all of the old content or all of the new."""
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        write_to_disk(self.path(".partial"), "wb", data)
        self.path(".partial").replace(self.path(name))

    def show_results(self) -> None:
        lines = (self.read("evals") + self.read("heldout")).decode().splitlines()
        for step, task, domain, _, mean, won in csv.reader(lines):
            if step == str(self.step):
                print(f"{task:32}  {domain:8}  return {float(mean):.3f}  success {float(won):.3f}")
        print(f"run folder: {self.dir}")


def write_to_disk(path: Path, mode: str, data: bytes) -> None:
    with open(path, mode) as file:
        file.write(data)
        file.flush()
        os.fsync(file)


# ==== Command line ================================================================================
FREE_FLAGS = """exp_name cuda torch_deterministic track capture_video run_dir resume resume_edited
    keep_checkpoints eval_episodes eval_env_ids shortcuts""".split()  # --resume may change these
UNSAFE = r'[/\\:*?"<>|\x00-\x1f]'  # in a file's name


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"error: {message}")


@cache  # says each thing once
def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)


def parse_args() -> Args:
    """The command line. A resumed run's saved flags are the defaults, and most must stay."""
    args = tyro.cli(Args, description=(__doc__ or "").partition("\n\n")[0])
    args.run_dir = run_dir = os.path.expanduser(args.run_dir)
    require(run_dir or not args.resume, "--resume needs --run-dir")
    saved = read_config(run_dir)["args"] if is_resumed(args) else {}
    if saved:  # trust in edited code is never inherited
        trust = {"resume_edited": False, "shortcuts": saved["shortcuts"] and None}
        args = tyro.cli(Args, default=Args(**saved | trust))
    check_args(args)

    for name, old in saved.items():
        new = getattr(args, name)
        is_free = name in FREE_FLAGS or name == "total_timesteps" and not args.anneal_lr
        require(new == old or is_free, f"--resume cannot change {flag(name)} from {old} to {new}")
    args.shortcuts = (IS_TESTED or None) if args.shortcuts is None else args.shortcuts
    if args.shortcuts is None:
        print("this script is edited or imported, so it reuses no outputs; --shortcuts would")

    stamp = time.strftime("%Y%m%d-%H%M%S-") + os.urandom(3).hex()  # jobs share seconds
    task = schedule(args)[0].partition("@")[0].rpartition(":")[2]
    name = re.sub(UNSAFE, "_", f"{task}__{args.exp_name}__{args.seed}__{stamp}")
    args.run_dir = run_dir or f"runs/{name}"
    FIRST_FILES.update(own_files(args))
    return args


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_limits(args: Args) -> None:
    """NaN fails every comparison, so it is refused too."""
    rollout = min(args.num_envs * args.num_steps, args.phase_steps)
    limits: dict[str, tuple[float, float]] = {
        "num_envs": (1, 4096),
        "num_steps": (1, 2**17 // max(args.num_envs, 1)),
        "phase_steps": (args.num_envs, 10**15),
        "total_timesteps": (rollout, 10**15),
        "num_minibatches": (1, rollout // 2),
        "update_epochs": (1, 10**6),
        "learning_rate clip_coef max_grad_norm norm_adv_eps": (1e-37, 1e37),
        "ent_coef vf_coef switch_start": (0, 1e37),
        "gamma gae_lambda switch_prob": (0, 1),
        "eval_episodes": (0, 10_000),
        "seed": (0, 2**32 - 1),
        "view_size": (3, 31),
    }
    for names, (low, high) in limits.items():
        for name in names.split():
            value = getattr(args, name, low)  # a sibling script may lack the flag
            require(low <= value <= high, f"{flag(name)} must be from {low} to {high}, not {value}")
    require(args.view_size % 2, "--view-size must be odd")


def check_args(args: Args) -> None:
    """Refuse what would train wrongly, round the budgets, and complete the ids."""
    check_limits(args)
    args.init_from = os.path.expanduser(args.init_from.replace("{seed}", str(args.seed)))
    require(not args.track or util.find_spec("wandb"), "--track needs a package: pip install wandb")
    for name in ("phase_steps", "total_timesteps"):
        if extra := getattr(args, name) % args.num_envs:
            setattr(args, name, getattr(args, name) - extra)
            print(f"{flag(name)} is rounded down to {getattr(args, name)}, to suit --num-envs")

    seed_libraries(0)  # so that all seeds read the same first files
    check_experiment(args)
    args.eval_env_ids = tuple(full_env_id(args, env_id) for env_id in args.eval_env_ids)
    require(set(args.eval_env_ids).isdisjoint(schedule(args)), "--eval-env-ids has a trained id")

    actions = {}
    for env_id, _ in conditions(args):
        with make_env(args, env_id) as env:
            env.reset(seed=0)
        actions[env_id] = space = env.action_space
        is_plain = isinstance(space, gym.spaces.Discrete) and space.start == 0
        require(is_plain, f"{env_id} must have Discrete actions that start at 0, not {space}")
        limit = min(env.unwrapped.max_steps, env.spec.max_episode_steps or np.inf)
        if env_id in schedule(args) and limit > args.phase_steps // args.num_envs:
            warn("a phase is shorter than the time limit, so episodes.csv misses long episodes")
    require(len(set(map(str, actions.values()))) == 1, f"all need the same actions, not {actions}")


def full_env_id(args: Args, env_id: str) -> str:
    """The id with its version, once a reset has shown that it works."""
    name, *settings = env_id.split("@")
    require(re.fullmatch(r"(\w[\w.]*:)?[^:]+", name), f"{env_id!r} is neither ID nor module:ID")
    sys.path += [] if "" in sys.path else [""]  # the module may lie in the current folder
    try:
        with make_env(args, env_id) as env:
            env.reset(seed=0)
    except Exception if settings else (gym.error.Error, ModuleNotFoundError) as error:  # noqa: B030
        cause = re.sub("^malformed node.*", "a value is no literal; text needs quotes", str(error))
        sys.exit(f"error: {env_id}: {cause.partition(' was raised from')[0] or repr(error)}")
    settings.sort(key=lambda setting: setting.partition("=")[0])  # one id for one task
    return "@".join(["".join(name.rpartition(":")[:2]) + env.unwrapped.spec.id, *settings])


def check_view(args: Args, env_id: str, view: Any) -> None:
    is_grid = isinstance(view, Array) and view.shape[1:] == (len(view), 3) and len(view) % 2
    has_ids = is_grid and view.dtype.kind in "iu" and view.min() >= 0
    require(has_ids, f"{env_id} must show MiniGrid's square view of ids, with an odd side")
    require(len(view) == args.view_size, f"{env_id} needs --view-size {len(view)}")
    is_agent = view[..., 0] == OBJECT_TO_IDX["agent"]  # in a whole grid. Its state is a direction
    require(not is_agent.any() or args.features != "onehot", f"{env_id} needs other --features")
    for i, name in enumerate(["type", "colour", "state"]):
        top = view[~is_agent, i].max()
        require(top < table_sizes()[i], f"{env_id} shows {name} {top}, beyond MiniGrid's tables")


# >>> experiment
def check_experiment(args: Args) -> None:
    args.env_id = full_env_id(args, args.env_id)
    reals = {pair.partition(":")[0] for pair in args.relabel}
    require(0 < len(reals) == len(args.relabel), "--relabel needs pairs, at most one for a name")
    types = list(object_types())
    colours = list(COLOR_TO_IDX)
    for pair in args.relabel:
        real, _, shown = pair.partition(":")
        is_valid = {real, shown} <= set(types) or {real, shown} <= set(colours)
        require(is_valid, f"--relabel {pair} must pair two of {types} or two of {colours}")

    last_start = (args.total_timesteps - 1) // args.phase_steps * args.phase_steps
    if args.switch_start > last_start:
        warn(f"nothing is switched: the last phase starts at {last_start}, before --switch-start")


# <<< experiment
if __name__ == "__main__":
    main()
