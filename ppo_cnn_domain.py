# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6", "gymnasium>=1.0", "minigrid>=3.0",
#     "numpy>=2", "tyro>=1.0", "tensorboard>=2.18", "tqdm>=4.66", "pillow>=10", "filelock>=3.14"]
# ///
"""PPO with a CNN encoder (the baseline) on a MiniGrid task whose objects change their look.

    python ppo_cnn_domain.py --seed 3

The algorithm:  Settings, Experiment, Encoder, Agent, PPO, Training
Its support:    Inputs (view -> planes), Speed, Records (evaluation, logs, checkpoints), Checks

Search for "EDIT:" to find where a change goes. The three sibling scripts differ from this one
only between >>> and <<<. Tables and equations are those of Mathematics 2025, 13(16), 2542.
"""

import ast
import copy
import csv
import difflib
import hashlib
import io
import json
import math
import os
import pickle
import random
import re
import shlex
import sys
import threading
import time
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, lru_cache
from importlib import import_module, metadata, util
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict
from weakref import WeakKeyDictionary

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.utils.env_checker import data_equivalence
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
    keep_checkpoints: bool = False
    """also keep the weights of every phase"""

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

    eval_env_ids: tuple[str, ...] = ()
    """environments that are evaluated and never trained"""
    view_size: int = 7
    """cells along each side of the agent's view; odd"""
    shortcuts: bool = True
    """use the tricks in the Speed section; without them this is textbook PPO"""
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
        self.types = np.arange(table_size(OBJECT_TO_IDX))  # real id -> shown id
        self.colours = np.arange(table_size(COLOR_TO_IDX))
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
            self.colours[colours] = self.rng.permutation(self.colours[colours])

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


def make_eval_env(args: Args, env_id: str, domain: str) -> gym.Env:
    pairs = None if domain == "unseen" else args.relabel
    prob = 0 if domain == "original" else 1
    return DomainSwitch(make_env(args, env_id), pairs, prob)


# <<< experiment
# ==== Encoder =====================================================================================
# EDIT: any network from planes (batch, channels, 7, 7) to (batch, 128). The shortcuts test it
# first; pass --no-shortcuts if it keeps state outside itself, in a global list, say.
# >>> encoder
ENCODER = "cnn"
PLAIN_LAYERS = (nn.Conv2d, nn.Linear)  # the layers that `initialise` covers


class Encoder(nn.Module):
    """Three convolutions, with about as many parameters as the graph encoder (Table 1)."""

    def __init__(self, args: Args, channels: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(channels, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(64, 112, 3),
            nn.ReLU(),
        )
        side = args.view_size - 2
        self.readout = nn.Linear(side**2 * 112, 128)

    def forward(self, planes: Tensor) -> Tensor:
        cells = self.stem(planes).permute(0, 2, 3, 1)  # (batch, 5, 5, 112), as they lie in memory
        return self.readout(cells.flatten(1)).relu()  # (batch, 128)


# <<< encoder
# ==== Agent =======================================================================================
def initialise(module: nn.Module, gain: float = 2**0.5) -> nn.Module:
    """Orthogonal weights and zero biases. Other kinds of layer keep their own start."""
    for layer in plain_layers(module):
        for name, parameter in layer.named_parameters():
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
        self.features = args.features
        self.precision = precision
        env: Any = make_env(args, schedule(args)[0])
        planes = to_planes(torch.zeros(2, *env.observation_space.shape), args.features)

        self.encoder = Encoder(args, channels=planes.shape[1])
        size_lazy_layers(self.encoder, planes)
        initialise(self.encoder)
        self.actor = head(int(env.action_space.n), gain=0.01)  # starts nearly uniform
        self.critic = head(1, gain=1.0)
        # EDIT: state that outlives a phase goes in an nn.Buffer, and so into the checkpoint.

    def forward(self, views: Tensor | Array) -> tuple[Tensor, Tensor]:
        """Views (batch, 7, 7, 3) -> logits (batch, actions) and values (batch,)."""
        views = torch.as_tensor(views, device=device_of(self))
        planes = to_planes(views, self.features)
        with arithmetic(self.precision, planes):
            hidden = self.encoder(planes).float()
        return self.actor(hidden), self.critic(hidden).squeeze(1)


# ==== PPO =========================================================================================
class Batch(NamedTuple):
    """A rollout, or a part of one, with a row for each step."""

    views: Tensor
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    returns: Tensor


def sample(logits: Array, rng: Generator) -> tuple[Array, Array]:
    """An action for each row, and its log-probability."""
    actions = rng.gumbel(logits).argmax(1)  # the largest noisy logit is a draw from the softmax
    log_policy = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return actions, log_policy[range(len(logits)), actions]


def collect_rollout(
    args: Args, agent: Agent, envs: list[gym.Env], views: list[Array], steps: int, rng: Generator
) -> tuple[Batch, list["Episode"]]:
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
    known: dict[bytes, Array] = {}  # lets `consult` skip views that it has met

    for t in range(steps):
        seen[t] = views
        logits, values[t] = consult(agent, views, known)
        actions[t], log_probs[t] = sample(logits, rng)

        for i, env in enumerate(envs):
            views[i], reward, terminated[t, i], truncated, info = env.step(int(actions[t, i]))
            # EDIT: a reward bonus goes here. Logged returns stay the environment's own.
            rewards[t, i] = reward
            if terminated[t, i] or truncated:
                ended[t, i] = True
                episodes.append(episode_record(info, step=(t + 1) * len(envs)))
                if not terminated[t, i]:
                    timeout_views.append(views[i])
                views[i], _ = env.reset()

    # The value of where each step led. After a time limit, that is not the next episode's start.
    _, final_values = consult(agent, views + timeout_views, known)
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
    logits, values = forward_distinct(agent, batch.views)  # equals agent(batch.views)
    log_policy = logits.log_softmax(1)
    log_probs = log_policy.gather(1, batch.actions[:, None]).squeeze(1)
    log_ratio = log_probs - batch.log_probs
    ratio = log_ratio.exp()  # the action's probability now, over that when it was played

    advantages = batch.advantages
    if args.norm_adv:
        spread = advantages.std() if len(advantages) > 1 else 0
        advantages = (advantages - advantages.mean()) / (spread + 1e-8)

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
    # EDIT: an extra loss goes here. Pass --no-shortcuts if it reads what the forward pass
    # left outside the agent; what it left on the agent is noticed.
    return loss, stats


def update(
    args: Args, agent: Agent, optimizer: Optimizer, batch: Batch, rng: Generator
) -> dict[str, float]:
    """Several passes of minibatch gradient steps over one rollout."""
    size = len(batch.views)
    minibatches = max(1, min(args.num_minibatches, size // 2))  # a last rollout may be short
    history = []

    agent.train()
    for _ in range(args.update_epochs):
        order = torch.as_tensor(rng.permutation(size), device=batch.views.device)
        for rows in order.tensor_split(minibatches):
            minibatch = Batch(*(column[rows] for column in batch))
            loss, stats = ppo_loss(args, agent, minibatch)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
            optimizer.step()
            history.append({name: value.detach() for name, value in stats.items()})
    agent.eval()

    check_update(agent, history)
    return mean_losses(history, batch)


# ==== Training ====================================================================================
def measure(agent: Agent, views: Tensor) -> dict[str, float]:
    """The rows of metrics.csv, at each evaluation. The views are those of a random policy."""
    hidden = output_of(agent.encoder, agent, views)  # (views, 128)
    metrics = {
        "dormant": (hidden == 0).all(0).float().mean().item(),
        "weight_norm": nn.utils.get_total_norm(agent.parameters()).item(),
    }
    if tanhs := [layer for layer in agent.actor.modules() if isinstance(layer, nn.Tanh)]:
        squashed = output_of(tanhs[0], agent, views)
        metrics["saturated"] = (squashed.abs() > 0.99).float().mean().item()
    # EDIT: a metric goes here. analyze.py draws and compares any name.
    return metrics


def train_phase(args: Args, agent: Agent, optimizer: Optimizer, run: "Run", bar: tqdm) -> None:
    """All chance starts anew from (seed, phase), so a checkpoint needs no environment."""
    phase = run.step // args.phase_steps
    end = min(run.step + args.phase_steps, args.total_timesteps)
    seed_libraries(derive_seed(args.seed, "torch", phase))
    rng = np.random.default_rng(derive_seed(args.seed, "actions and minibatches", phase))

    envs = [make_train_env(args, phase) for _ in range(args.num_envs)]
    seeds = [derive_seed(args.seed, "layout", phase, i) for i in range(args.num_envs)]
    views = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
    # EDIT: an action at each switch goes here, under `if phase > 0`.
    try_shortcuts(args, agent, views[0])

    while run.step < end:
        started = time.perf_counter()
        if args.anneal_lr:
            anneal(optimizer, 1 - run.step / args.total_timesteps)
        steps = min(args.num_steps, (end - run.step) // args.num_envs)
        batch, episodes = collect_rollout(args, agent, envs, views, steps, rng)
        scalars = update(args, agent, optimizer, batch, rng)

        scalars["charts/learning_rate"] = optimizer.param_groups[0]["lr"]
        scalars["charts/SPS"] = len(batch.views) / (time.perf_counter() - started)
        run.step += len(batch.views)
        log_rollout(args, run, bar, len(batch.views), episodes, scalars)
    # EDIT: what must be kept of this phase goes here, before its evaluation and checkpoint.


def main() -> None:
    args = parse_args()
    with short_errors(args):
        device, precision = device_and_precision(args)
        seed_libraries(derive_seed(args.seed, "weights"))
        agent = Agent(args, precision).to(device).eval()
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
        run = Run(args, agent, optimizer)  # a resumed run gets its weights and its step back

        if not run.is_finished():
            with run.opened() as bar:
                if run.step == 0:
                    log_evaluation(args, agent, run)
                while run.step < args.total_timesteps:
                    train_phase(args, agent, optimizer, run, bar)
                    log_evaluation(args, agent, run)
                    run.save()
        show_results(args, agent, run)


# ==================================================================================================
# The algorithm ends here. The rest is support, and can stay unread.
# ==================================================================================================


# ==== Inputs ======================================================================================
vars(roomgrid_level)["print"] = lambda *_: None  # BabyAI reports each layout that it rejects


def object_types() -> dict[str, int]:
    """The id of each kind of object, with any that an environment's module has added."""
    return {
        name: i for name, i in OBJECT_TO_IDX.items() if name not in ("unseen", "empty", "agent")
    }


TYPES = object_types()


def table_size(ids: dict[str, int]) -> int:
    return max(ids.values()) + 1


def make_env(args: Args, env_id: str) -> gym.Env:
    """It shows a (7, 7, 3) view, indexed [x, y]: type, colour, state. The mission is a fourth."""

    def observe(obs: dict[str, Any]) -> Array:
        view = obs["image"]
        if not args.observe_mission:
            return view.copy()
        marks = named_objects(obs["mission"])[view[..., 0], view[..., 1]]
        return np.dstack([view, marks])

    env: Any = gym.make(env_id, disable_env_checker=True)
    if env.unwrapped.agent_view_size == 7:  # any other size was chosen on purpose
        env.unwrapped.agent_view_size = args.view_size
    if args.shortcuts:
        use_fast_view(env.unwrapped)
    env = gym.wrappers.RecordEpisodeStatistics(env)

    shape = (args.view_size, args.view_size, 4 if args.observe_mission else 3)
    return gym.wrappers.TransformObservation(env, observe, gym.spaces.Box(0, 255, shape, np.uint8))


@lru_cache(maxsize=1024)
def named_objects(mission: str) -> Array:
    """A (type, colour) table with 1 for what is named: "the red door", "a key", "an object"."""
    named = np.zeros((table_size(OBJECT_TO_IDX), table_size(COLOR_TO_IDX)), np.uint8)
    colours = "|".join(map(re.escape, COLOR_TO_IDX))
    nouns = "|".join(map(re.escape, object_types()))
    for colour, noun in re.findall(rf"\b(?:({colours}) )?({nouns}|object)s?\b", mission):
        names = ("door", "key", "ball", "box") if noun == "object" else (noun,)
        columns = COLOR_TO_IDX[colour] if colour else slice(None)
        for name in names:
            named[OBJECT_TO_IDX[name], columns] = 1
    return named


def to_planes(views: Tensor, features: str) -> Tensor:
    """Views (batch, 7, 7, 3 or 4) -> float planes (batch, channels, 7, 7)."""
    if features != "ids":
        ids = views[..., :3]
        if features == "scaled":
            planes = [ids / 255]
        elif features == "onehot":
            planes = onehot_features(ids.long())
        else:
            planes = relational_features(*ids.long().split(1, dim=3))
        views = torch.cat([*planes, views[..., 3:]], dim=3)
    return views.float().permute(0, 3, 1, 2)


def onehot_features(ids: Tensor) -> list[Tensor]:
    planes = []
    for channel, table in enumerate([OBJECT_TO_IDX, COLOR_TO_IDX, STATE_TO_IDX]):
        planes.append(nn.functional.one_hot(ids[..., channel], table_size(table)).float())
    return planes


def relational_features(kind: Tensor, colour: Tensor, state: Tensor) -> list[Tensor]:
    """Describe a cell by the cells that equal it, which no relabelling changes (Proposition 1)."""
    look = kind * table_size(COLOR_TO_IDX) + colour  # (batch, 7, 7, 1)
    looks = table_size(OBJECT_TO_IDX) * table_size(COLOR_TO_IDX)

    ids = torch.cat([kind, look], dim=3).flatten(1, 2)  # (batch, 49, 2)
    counts = ids.new_zeros(len(ids), looks, 2).scatter_add(1, ids, torch.ones_like(ids))
    rarity = 1 / counts.gather(1, ids)  # 1 for the only cell of its type, or of its look

    padded = nn.functional.pad(look[..., 0], (1, 1, 1, 1), value=-1)
    around = padded.unfold(1, 3, 1).unfold(2, 3, 1).flatten(3)  # (batch, 7, 7, 9)
    return [
        kind == OBJECT_TO_IDX["empty"],
        kind == OBJECT_TO_IDX["unseen"],
        state,
        rarity.unflatten(1, kind.shape[1:3]),
        around == look,
    ]


def derive_seed(seed: int, purpose: str, phase: int = 0, index: int = 0) -> int:
    """An independent stream for each use. With `seed + index`, runs would share environments."""
    key = [seed, zlib.crc32(purpose.encode()), phase, index]
    return np.random.SeedSequence(key).generate_state(1, "uint64").item()


def seed_libraries(seed: int) -> None:
    """For the first weights, and for a copy that draws from a library's global stream."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def streams_apart(seed: int) -> Iterator[None]:
    """Seed the global streams for a while, and then put them back as they were."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus):
        seed_libraries(seed)
        yield
    np.random.set_state(numpy_state)
    random.setstate(python_state)


# ==== Speed =======================================================================================
# `consult` and `forward_distinct` assume that an output depends on its own view and nothing else.
# They take their shortcut only for an agent that `try_shortcuts` has found to be so.
TRUSTED: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


@torch.inference_mode()
def consult(agent: Agent, views: list[Array], known: dict[bytes, Array]) -> tuple[Array, Array]:
    """Logits and values. Until the weights change, a `known` view needs no second pass."""
    if not TRUSTED.get(agent):
        logits, values = agent(np.array(views))
        return logits.cpu().numpy(), values.cpu().numpy()

    keys = [view.tobytes() for view in views]
    if not all(key in known for key in keys):
        logits, values = agent(np.array(views))
        rows = torch.cat([logits, values[:, None]], dim=1).cpu().numpy()
        known.update(zip(keys, rows, strict=True))
    outputs = np.array([known[key] for key in keys])
    return outputs[:, :-1], outputs[:, -1]


def forward_distinct(agent: Agent, views: Tensor) -> tuple[Tensor, Tensor]:
    """Encode each distinct view once. Autograd adds up the gradients of its repeats."""
    if not TRUSTED.get(agent) or not views.is_cpu:
        return agent(views)

    rows = views.flatten(1).contiguous().numpy()
    keys = rows.view(f"V{rows[0].nbytes}").ravel()  # each row as one run of bytes
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    padded = np.resize(first, 16 * math.ceil(len(first) / 16))  # each new size builds kernels
    logits, values = agent(views[padded])
    places = torch.as_tensor(inverse)
    return logits.index_select(0, places), values.index_select(0, places)


def try_shortcuts(args: Args, agent: Agent, view: Array) -> None:
    """Probe a copy of the agent. One that has failed is not trusted again."""
    if not args.shortcuts or TRUSTED.get(agent) is False:
        TRUSTED[agent] = False
        return

    with streams_apart(0):
        try:
            fault = hidden_dependence(agent, view)
        except Exception as error:  # an edited network can fail in any way
            fault = f"could not be probed ({type(error).__name__})"
    TRUSTED[agent] = not fault
    if fault:
        warn(f"the network {fault}, so every view gets its own forward pass")


@torch.no_grad()
def hidden_dependence(agent: Agent, view: Array) -> str:
    """What a forward pass does besides turning each view into its output, if anything."""
    if any(layer._forward_hooks or layer._forward_pre_hooks for layer in agent.modules()):
        return "has hooks"  # a copy would call them too

    twin = copy.deepcopy(agent).cpu()
    twin.precision = "fp32"
    repeated = np.array([view] * 4)
    mixed = np.array([np.roll(view, shift, axis=(0, 1)) for shift in range(4)])

    for training in (False, True):
        twin.train(training)
        attributes = snapshot(list(twin.modules()))
        streams = random_streams()
        first = torch.column_stack(twin(repeated))
        again = torch.column_stack(twin(repeated))
        in_company = torch.column_stack(twin(mixed))

        if random_streams() != streams:
            return "draws random numbers"
        if snapshot(list(twin.modules())) != attributes:
            return "changes its attributes in a forward pass"
        if not first.equal(again):
            return "gives one view different outputs"
        alone = torch.column_stack(twin(repeated[:1]))  # another size rounds in another way
        if not first[0].equal(in_company[0]) or not first.allclose(alone, rtol=1e-3, atol=1e-3):
            return "looks across the batch"
    return ""


def random_streams() -> bytes:
    return pickle.dumps([torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()])


def snapshot(layers: list[nn.Module]) -> bytes:
    """All that the layers hold. Functions and classes, which may not pickle, go by identity."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            if isinstance(thing, Tensor):
                return zlib.crc32(thing.detach().float().numpy().tobytes())
            return id(thing) if hasattr(thing, "__name__") else None

    file = io.BytesIO()
    Pickler(file).dump([vars(layer) for layer in layers])
    return file.getvalue()


def fast_view(world: Any) -> dict[str, Any]:
    """Where walls hide nothing, read the view from the grid. MiniGrid copies and rotates it."""
    size = world.agent_view_size
    x, y = map(int, world.agent_pos)
    dx, dy = world.dir_vec.tolist()
    width = world.width
    height = world.height
    grid = world.grid.grid
    wall = bytes(Wall().encode())  # what MiniGrid shows beyond the grid
    empty = bytes([OBJECT_TO_IDX["empty"], 0, 0])

    codes = bytearray()
    for right in range(-(size // 2), size // 2 + 1):
        for ahead in range(size - 1, -1, -1):
            i = x + ahead * dx - right * dy
            j = y + ahead * dy + right * dx
            if 0 <= i < width and 0 <= j < height:
                cell = grid[j * width + i] if ahead or right else world.carrying
                codes.extend(cell.encode() if cell else empty)
            else:
                codes += wall

    image = np.frombuffer(codes, np.uint8).reshape(size, size, 3)
    return {"image": image, "direction": world.agent_dir, "mission": world.mission}


@dataclass
class CheckedView:
    """`fast_view`, held against the environment's own view at first and at every 100th call."""

    world: Any
    calls: int = 0

    def __call__(self) -> dict[str, Any]:
        self.calls += 1
        if not self.world.see_through_walls:
            return MiniGridEnv.gen_obs(self.world)
        if self.calls % 100 != 1:
            return fast_view(self.world)

        own = MiniGridEnv.gen_obs(self.world)
        if not data_equivalence(fast_view(self.world), own, exact=True):
            warn("fast_view differs from the environment's own view, which is used instead")
            del self.world.gen_obs
        return own


def use_fast_view(world: Any) -> None:
    if not getattr(world, "see_through_walls", False):
        return
    # A view of its own may differ only now and then, which a trial could miss.
    methods = ("gen_obs", "gen_obs_grid", "get_view_exts")
    if all(getattr(world, x) == getattr(MiniGridEnv, x).__get__(world) for x in methods):
        world.gen_obs = CheckedView(world)
    else:
        warn("the environment makes its own view, so fast_view is not used")


def device_of(agent: nn.Module) -> torch.device:
    return next(agent.parameters()).device


def arithmetic(precision: str, planes: Tensor) -> torch.autocast:
    device = "cuda" if planes.is_cuda else "cpu"
    return torch.autocast(device, torch.bfloat16, enabled=precision == "bf16")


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
        device = "cpu"
        capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()  # new in torch 2.11
        native = capabilities.get("avx512_bf16", False)

    if args.precision != "auto":
        return device, args.precision
    if not is_resumed(args):
        return device, "bf16" if native and args.shortcuts else "fp32"

    precision = read_config(Path(args.run_dir))["precision"]
    if precision == "bf16" and not native:
        warn("this run keeps the bf16 in which it began, which may be slow on this hardware")
    return device, precision


# ==== Records: evaluation =========================================================================
class Evaluation(NamedTuple):
    """A row of evals.csv or heldout.csv."""

    step: int
    env_id: str
    domain: str
    episodes: int
    mean_return: float
    success: float


def play(agent: Agent, envs: list[gym.Env], seed: int) -> Array:
    """The return of one whole episode in each environment, on streams that training never uses."""
    views = []
    rngs = []
    for i, env in enumerate(envs):
        views.append(env.reset(seed=derive_seed(seed, "eval layout", index=i))[0])
        rngs.append(np.random.default_rng(derive_seed(seed, "eval actions", index=i)))

    returns = np.zeros(len(envs))
    playing = np.ones(len(envs), bool)
    known: dict[bytes, Array] = {}
    while playing.any():
        logits, _ = consult(agent, views, known)
        for i in np.flatnonzero(playing).tolist():
            action = int(rngs[i].gumbel(logits[i]).argmax())
            views[i], reward, terminated, truncated, _ = envs[i].step(action)
            returns[i] += reward
            playing[i] = not (terminated or truncated)
    return returns


def evaluate(
    args: Args, agent: Agent, step: int, env_ids: Sequence[str] | None = None
) -> tuple[list[Evaluation], dict[str, float]]:
    """Each environment (by default, those trained) in each domain: rows, and TensorBoard's tags."""
    rows: list[Evaluation] = []
    scalars: dict[str, float] = {}
    if not args.eval_episodes:
        return rows, scalars

    for env_id, domain in conditions(schedule(args) if env_ids is None else env_ids):
        with streams_apart(derive_seed(args.seed, "eval libraries")):
            envs = [make_eval_env(args, env_id, domain) for _ in range(args.eval_episodes)]
            if agent not in TRUSTED:
                try_shortcuts(args, agent, random_views(args, env_id, 1)[0])
            returns = play(agent, envs, args.seed)

        row = Evaluation(step, env_id, domain, len(returns), returns.mean(), (returns > 0).mean())
        rows.append(row)
        scalars[f"eval/{env_id}/{domain}/return"] = row.mean_return
        scalars[f"eval/{env_id}/{domain}/success"] = row.success
    return rows, scalars


def conditions(env_ids: Iterable[str]) -> Iterable[tuple[str, str]]:
    return product(dict.fromkeys(env_ids), DOMAINS)


def random_views(args: Args, env_id: str, count: int) -> list[Array]:
    """What a random policy sees in the original domain: the same views at each call."""
    env: Any = make_eval_env(args, env_id, "original")
    rng = np.random.default_rng(derive_seed(args.seed, "probe actions"))
    views = [env.reset(seed=derive_seed(args.seed, "probe layout"))[0]]
    while len(views) < count:
        view, _, terminated, truncated, _ = env.step(int(rng.integers(env.action_space.n)))
        views.append(env.reset()[0] if terminated or truncated else view)
    return views


@torch.no_grad()
def output_of(layer: nn.Module, agent: Agent, views: Tensor) -> Tensor:
    """What `layer` first gives when the agent looks at `views`."""
    outputs = []

    def keep(_layer: nn.Module, _inputs: Any, output: Any) -> None:
        outputs.append((output[0] if isinstance(output, tuple) else output).float().clone())

    with layer.register_forward_hook(keep):
        agent(views)
    return outputs[0]


def log_evaluation(args: Args, agent: Agent, run: "Run") -> None:
    run.log("evals", *evaluate(args, agent, run.step))
    if not args.eval_episodes:
        return

    if args.eval_env_ids and "heldout" in run.logged:
        run.log("heldout", *evaluate(args, agent, run.step, args.eval_env_ids))
    if "metrics" in run.logged:
        with streams_apart(derive_seed(args.seed, "metrics")):
            views = [random_views(args, env_id, 256) for env_id in dict.fromkeys(schedule(args))]
            metrics = measure(agent, torch.as_tensor(np.vstack(views), device=device_of(agent)))
        rows = [(run.step, name, float(value)) for name, value in metrics.items()]
        run.log("metrics", rows, {f"metrics/{name}": value for _, name, value in rows})


def record_video(agent: Agent, env: Any, seed: int, path: Path) -> None:
    """One evaluation episode as a GIF: the world, and beside it what the agent is shown."""
    frames = []

    def film(view: Array) -> Array:
        world = env.unwrapped.get_frame()
        shown = Image.fromarray(draw_view(view)).resize((len(world), len(world)))
        frames.append(Image.fromarray(np.hstack([world, np.array(shown)])))
        return view

    play(agent, [gym.wrappers.TransformObservation(env, film, None)], seed)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=200, loop=0)


def draw_view(view: Array) -> Array:
    """MiniGrid decodes only its own types and the colours that it can name: others are floor."""
    cells = view[..., :3].copy()
    cells[cells[..., 0] > OBJECT_TO_IDX["lava"], 0] = OBJECT_TO_IDX["floor"]
    cells[~np.isin(cells[..., 1], list(IDX_TO_COLOR)), 1] = COLOR_TO_IDX["grey"]
    grid, _ = Grid.decode(cells)
    return grid.render(32, agent_pos=(len(view) // 2, len(view) - 1), agent_dir=3)


def show_results(args: Args, agent: Agent, run: "Run") -> None:
    """The last evaluation as it was logged. One that the logs lack is made now."""
    for name, env_ids in {"evals": schedule(args), "heldout": args.eval_env_ids}.items():
        logged = logged_evaluations(run.dir / f"{name}.csv", run.step)
        wanted = [(env_id, domain, args.eval_episodes) for env_id, domain in conditions(env_ids)]
        is_logged = [(row.env_id, row.domain, row.episodes) for row in logged] == wanted
        rows = logged if is_logged else evaluate(args, agent, run.step, env_ids)[0]
        for _, env_id, domain, _, mean_return, success in rows:
            print(f"{env_id:32}  {domain:8}  return {mean_return:.3f}  success {success:.3f}")

    if args.capture_video:
        for env_id, domain in conditions([*schedule(args), *args.eval_env_ids]):
            run.claim.check()
            path = run.dir / file_name(f"{env_id}_{domain}.gif")
            record_video(agent, make_eval_env(args, env_id, domain), args.seed, path)
    print(f"run folder: {run.dir}")


# ==== Records: logs ===============================================================================
LOGS = {
    "episodes": "step,phase,env_id,switched,return,length",
    "evals": "step,env_id,domain,episodes,return,success",
}
OPTIONAL_LOGS = {"heldout": LOGS["evals"], "metrics": "step,name,value"}
Mark = tuple[int, int]  # how far a log has come: its size, and its checksum


class Episode(TypedDict):
    r: float  # Gymnasium's names: the return, the length and the seconds
    l: int  # noqa: E741
    t: float
    step: int  # steps of the rollout that were done when it ended
    switched: float  # the share of its views that were switched


def episode_record(info: dict[str, Any], step: int) -> Episode:
    require("episode" in info, "a wrapper that ends episodes must go inside make_env")
    return info["episode"] | {"step": step, "switched": info.get("switched", 0)}


def mean_losses(history: list[dict[str, Tensor]], batch: Batch) -> dict[str, float]:
    means = {}
    for name in history[-1]:
        values = [stats[name] for stats in history if name in stats]
        means[name] = torch.stack(values).float().mean()
    unexplained = batch.advantages.var(correction=0) / (batch.returns.var(correction=0) + 1e-12)
    means["explained_variance"] = 1 - unexplained
    return {f"losses/{name}": value.item() for name, value in means.items()}


def log_rollout(
    args: Args, run: "Run", bar: tqdm, size: int, episodes: list[Episode], scalars: dict[str, float]
) -> None:
    """Log the `size` steps that have just brought the run to its step."""
    start = run.step - size
    phase = start // args.phase_steps
    env_id = schedule(args)[phase % len(schedule(args))]
    rows = [
        (start + e["step"], phase, env_id, f"{e['switched']:g}", f"{e['r']:g}", e["l"])
        for e in episodes
    ]
    if episodes:
        scalars["charts/episodic_return"] = float(np.mean([e["r"] for e in episodes]))
        scalars["charts/episodic_length"] = float(np.mean([e["l"] for e in episodes]))
        bar.set_postfix_str(f"return {scalars['charts/episodic_return']:.2f}", refresh=False)
    run.log("episodes", rows, scalars)
    bar.update(size)


def append_rows(path: Path, rows: Iterable[Sequence[Any]], mark: Mark) -> Mark:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    data = text.getvalue().encode()
    with open(path, "ab") as file:  # buffered, so a short write is an error
        file.write(data)
        file.flush()
        os.fsync(file)
    size, checksum = mark
    return size + len(data), zlib.crc32(data, checksum)


def read_up_to(path: Path, mark: Mark) -> bytes:
    """The log as it was at the mark, whatever line ends it has been saved with since."""
    size, checksum = mark
    data = path.read_text("utf-8-sig", "replace").encode()[:size] if path.exists() else b""
    require(
        zlib.crc32(data) == checksum,
        f"{path} was changed, cut or removed; a spreadsheet that saves it rewrites its numbers. "
        "Put the original back, or train again in a new folder with the same flags",
    )
    return data


def logged_evaluations(path: Path, step: int) -> list[Evaluation]:
    rows = []
    lines = path.read_text("utf-8-sig", "replace").splitlines() if path.exists() else []
    for row in csv.reader(lines):
        if len(row) == 6 and row[0] == str(step):
            with suppress(ValueError):  # a damaged row counts as missing
                rows.append(Evaluation(step, row[1], row[2], int(row[3]), *map(float, row[4:])))
    return rows


# ==== Records: settings and code ==================================================================
FORMAT = 1
PACKAGES = ("torch", "torch_geometric", "gymnasium", "minigrid", "numpy")
SCRIPT = Path(__file__)
SOURCE = SCRIPT.read_bytes()
SHA256 = hashlib.sha256(SOURCE).hexdigest()
Config = dict[str, Any]  # what config.json holds

# A saved run that lacks one of these flags goes on as the script did before the flag existed.
ADDED_FLAGS = {"norm_adv": True, "eval_env_ids": (), "view_size": 7, "shortcuts": True}


def is_resumed(args: Args) -> bool:
    return bool(args.resume and args.run_dir) and Path(args.run_dir, "config.json").exists()


def read_config(run_dir: Path) -> Config:
    path = run_dir / "config.json"
    try:
        config = json.loads(path.read_bytes())
        require(
            config["format"] <= FORMAT,
            f"{run_dir} has format {config['format']}, which is newer than this script",
        )
        is_ours = config["encoder"] == ENCODER and config["experiment"] == EXPERIMENT
        require(is_ours, f"another script made {run_dir}")
        flags: dict[str, Any] = dict(ADDED_FLAGS)
        for name, value in config["args"].items():
            flags[name] = tuple(value) if isinstance(value, list) else value
        return config | {"args": asdict(Args(**flags))}
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"error: {path} is missing, damaged, or another script's: {error}")


def is_library(module_name: str) -> bool:
    """Whether a loaded module is part of Python or of an installed package."""
    package = module_name.partition(".")[0]
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    is_installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return bool(is_installed) or package in PACKAGES or package in sys.stdlib_module_names


def imports_in(source: bytes) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def own_modules(args: Args) -> dict[str, bytes]:
    """The user's files that training rests on, by their paths from where Python imports them."""
    waiting = list(imports_in(SOURCE))
    for env_id in schedule(args):
        waiting.append(env_id.rpartition(":")[0])
        waiting.append(type(make_env(args, env_id).unwrapped).__module__)

    found = {}
    while waiting:
        package = waiting.pop().partition(".")[0]
        if is_library(package):
            continue
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            file = Path(getattr(sys.modules[name], "__file__", None) or "")
            key = name.replace(".", "/") + ("/__init__.py" if file.stem == "__init__" else ".py")
            if (
                file.suffix == ".py"
                and file != SCRIPT
                and key not in found
                and not is_library(name)
            ):
                found[key] = file.read_bytes()
                waiting += imports_in(found[key])
    return dict(sorted(found.items()))


def sha256(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()


def current_setup(agent: Agent) -> Config:
    """What can change a run's rounding, and so its course."""
    return {
        "device": device_of(agent).type,
        "threads": torch.get_num_threads(),
        "versions": {name: metadata.version(name) for name in PACKAGES if name in sys.modules},
    }


def new_config(args: Args, agent: Agent, modules: dict[str, bytes]) -> Config:
    return {
        "script": SCRIPT.name,
        "script_sha256": SHA256,
        "modules": {name: sha256(source) for name, source in modules.items()},
        "edits": [],
        "format": FORMAT,
        "encoder": ENCODER,
        "experiment": EXPERIMENT,
        "parameters": sum(parameter.numel() for parameter in agent.parameters()),
        "args": asdict(args),
        "precision": agent.precision,
        **current_setup(agent),
    }


def note_setup(config: Config, agent: Agent, step: int) -> None:
    """Say so, and record it, when a run goes on with another setup than it last had."""
    changes = config.get("changes", [])
    last = changes[-1] if changes else config
    setup = current_setup(agent)
    changed = [name for name in setup if setup[name] != last[name]]
    for name in changed:
        warn(f"{name} was {last[name]} and is now {setup[name]}, so rounding may differ")
    if changed:
        config["changes"] = [*changes, {"step": step, **setup}]


def sort_code(config: Config, modules: dict[str, bytes]) -> tuple[dict[str, bytes], list[bytes]]:
    """The files that are as when the run began, by name, and those that have been edited."""
    recorded = config.get("modules", {}) | {config["script"]: config["script_sha256"]}
    originals = {}
    edits = []
    for name, source in (modules | {config["script"]: SOURCE}).items():
        if sha256(source) == recorded.get(name):
            originals[name] = source
        else:
            what = "this script" if source is SOURCE else name
            warn(f"{what} differs from the one that began the run, which its folder holds")
            edits.append(source)
    return originals, edits


# ==== Records: checkpoints and the run folder =====================================================
def write_atomically(path: Path, data: bytes | dict[str, Any]) -> None:
    """Whenever the process dies, `path` holds all of the old content or all of the new."""
    content = data if isinstance(data, bytes) else serialise(data)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name(".partial"), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file)
    os.replace(file.name, path)


def serialise(state: dict[str, Any]) -> bytes:
    """In memory, because torch.save turns a full disk or a Ctrl-C into a RuntimeError."""
    file = io.BytesIO()
    torch.save(state, file)
    return file.getvalue()


def read_checkpoint(path: Path, agent: Agent) -> dict[str, Any]:
    """Load the weights into `agent`, wherever they were saved, and return all the file holds."""
    try:
        is_whole = zipfile.ZipFile(path).testzip() is None  # torch.load ignores the checksums
        require(is_whole, f"{path} is damaged")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        agent.load_state_dict(checkpoint["agent"])
        return checkpoint
    except Exception as error:
        sys.exit(f"error: {path} is missing, damaged, or another network's: {error}")


def load_agent(run_dir: str | Path, checkpoint: str = "checkpoint.pt") -> Agent:
    folder = Path(os.path.expanduser(run_dir))
    config = read_config(folder)
    args = Args(**config["args"])
    for env_id in [*schedule(args), *args.eval_env_ids]:
        full_env_id("the run's environment", env_id)  # its module may extend MiniGrid's tables
    agent = Agent(args, config["precision"])
    read_checkpoint(folder / checkpoint, agent)
    return agent.eval()


def restore_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    full_rates = [group["lr"] for group in optimizer.param_groups]
    optimizer.load_state_dict(state)
    for group, rate in zip(optimizer.param_groups, full_rates, strict=True):
        group.setdefault("full_lr", rate)  # the saved "lr" may be an annealed one
        if "initial_lr" in group:
            warn("a scheduler's own state is not in the checkpoint: set its rate from run.step")


class Claim:
    """One process's hold on a run folder."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / ".lock"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            sys.exit(f"error: --run-dir {folder} is not writable: {error.strerror}")

        try:
            self.lock = filelock.FileLock(self.path, blocking=False).acquire()
        except filelock.Timeout:
            sys.exit(
                f"error: {self.path} says that another process is writing this run. "
                "If none is, it is stale: delete it, and use a file system that has file locks"
            )
        except (OSError, NotImplementedError) as error:
            sys.exit(f"error: --run-dir must allow file locks, but {self.path} gives: {error}")
        self.identity = self.path.stat()

    def check(self) -> None:
        """Before each write: the name may have come to mean another run's folder."""
        is_held = self.path.exists() and os.path.samestat(self.path.stat(), self.identity)
        require(is_held, f"{self.path.parent} was moved, deleted or replaced during this run")


class Run:
    """A run folder, and how far training has come. A checkpoint holds the marks of the logs."""

    def __init__(self, args: Args, agent: Agent, optimizer: Optimizer) -> None:
        self.args = args
        self.agent = agent
        self.optimizer = optimizer
        self.dir = Path(args.run_dir)
        self.step = 0
        self.logged: dict[str, Mark] = dict.fromkeys(LOGS, (0, 0))

        resumed = is_resumed(args)
        is_empty = not any(self.dir.glob("[!.]*"))
        require(resumed or is_empty, f"--run-dir {self.dir} is in use; --resume continues a run")
        self.claim = Claim(self.dir)
        self.lock = self.claim.lock
        if args.resume and not resumed:
            print(f"{self.dir} holds no run to resume, so this is a new one")

        modules = own_modules(args)
        self.config = read_config(self.dir) if resumed else new_config(args, agent, modules)
        self.originals, self.edits = sort_code(self.config, modules)
        if (self.dir / "checkpoint.pt").exists() or any(self.dir.glob("*.csv")):
            saved = read_checkpoint(self.dir / "checkpoint.pt", agent)  # it precedes any log
            restore_optimizer(optimizer, saved["optimizer"])
            self.step = saved["step"]
            self.logged = saved["logged"]
            check_new_total(args, self.config["args"]["total_timesteps"], self.step)

    def is_finished(self) -> bool:
        return self.step == self.args.total_timesteps and (self.dir / "finished").exists()

    @contextmanager
    def opened(self) -> Iterator[tqdm]:
        """Start, give a progress bar, and mark the run as finished unless an error ends it."""
        if self.args.eval_episodes:
            self.add_log("metrics")
            if self.args.eval_env_ids:
                self.add_log("heldout")
        self.start()

        setup = f"{device_of(self.agent).type}, {self.agent.precision}"
        tasks = ", then ".join(schedule(self.args))
        print(f"{setup}; phases of {self.args.phase_steps} steps on {tasks}")
        pause = 0.2 if sys.stderr.isatty() else 60  # a log file gets one redraw a minute
        total = self.args.total_timesteps
        with tqdm(initial=self.step, total=total, unit="step", mininterval=pause) as bar:
            with self.writer:
                yield bar
        self.write("finished", b"")

    def add_log(self, name: str) -> None:
        if name in self.logged or not (self.dir / f"{name}.csv").exists():
            self.logged.setdefault(name, (0, 0))
        else:
            warn(f"this script did not write {name}.csv, so it leaves that file as it is")

    def start(self) -> None:
        """Record what is about to run, and cut the logs back to the checkpoint."""
        logs = {name: read_up_to(self.dir / f"{name}.csv", x) for name, x in self.logged.items()}
        self.claim.check()
        (self.dir / "finished").unlink(missing_ok=True)
        self.write_settings()
        self.save()
        for name, data in logs.items():
            self.write(f"{name}.csv", data)
            if not data and name in OPTIONAL_LOGS:
                (self.dir / f"{name}.csv").unlink()

        if self.args.track:
            self.config["wandb_id"] = start_tracking(self.dir, self.config)
            self.write_settings()
        self.writer = start_tensorboard(self.dir, self.args, self.step)

    def write_settings(self) -> None:
        files = dict(self.originals)
        if self.step < self.args.total_timesteps:  # an edit counts only if it trains
            note_setup(self.config, self.agent, self.step)
            self.config["edits"] = sorted({*self.config["edits"], *map(sha256, self.edits)})
            files |= {f"edit_{sha256(source)[:8]}.py": source for source in self.edits}
        self.config["args"] = asdict(self.args)
        self.write("config.json", json.dumps(self.config, indent=2).encode())
        for name, source in files.items():
            self.write(name, source)

    def log(self, name: str, rows: Sequence[Sequence[Any]], scalars: dict[str, float]) -> None:
        self.claim.check()
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, self.step)
        self.writer.flush()

        size, _ = self.logged[name]
        header = [] if size else [(LOGS | OPTIONAL_LOGS)[name].split(",")]
        self.claim.check()
        path = self.dir / f"{name}.csv"
        self.logged[name] = append_rows(path, [*header, *rows], self.logged[name])

    def save(self) -> None:
        state = {"agent": self.agent.state_dict(), "step": self.step}
        if self.args.keep_checkpoints:
            self.write(f"checkpoints/{self.step}.pt", serialise(state))
        state |= {"optimizer": self.optimizer.state_dict(), "logged": self.logged}
        self.write("checkpoint.pt", serialise(state))

    def write(self, name: str, data: bytes) -> None:
        self.claim.check()
        write_atomically(self.dir / name, data)


def start_tracking(folder: Path, config: Config) -> str:
    """Returns the id of the Weights & Biases run, under which a resumed run goes on."""
    tracked = import_module("wandb").init(
        id=config.get("wandb_id"),
        resume="allow",
        name=folder.name,
        config=config,
        allow_val_change=True,
        dir=folder,
        sync_tensorboard=True,
    )
    return tracked.id


def start_tensorboard(folder: Path, args: Args, step: int) -> SummaryWriter:
    writer = SummaryWriter(str(folder), purge_step=step + 1 if step else 0)  # hides lost steps
    if step == 0:
        lines = [f"    {name}: {value}\n" for name, value in vars(args).items()]
        writer.add_text("hyperparameters", "".join(lines), 0)
    return writer


# ==== Checks: an edited copy ======================================================================
def plain_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The PLAIN_LAYERS in a network, but for those inside another library's layer."""
    is_container = type(module) in (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
    if isinstance(module, PLAIN_LAYERS):
        yield module
    elif is_container or type(module).__module__ == __name__ or not is_library(module.__module__):
        for child in module.children():
            yield from plain_layers(child)


def size_lazy_layers(encoder: nn.Module, planes: Tensor) -> None:
    """A layer like DenseGCNConv(-1, 64) has no weights until it has seen an input."""
    if any(map(nn.parameter.is_lazy, encoder.parameters())):
        with torch.no_grad():
            encoder.eval()(planes)
        encoder.train()


def anneal(optimizer: Optimizer, share: float) -> None:
    """Set each parameter group to this share of its own first rate."""
    for group in optimizer.param_groups:
        require("initial_lr" not in group, "--anneal-lr would overwrite your scheduler's rate")
        group["lr"] = group.setdefault("full_lr", group["lr"]) * share


def check_update(agent: Agent, history: list[dict[str, Tensor]]) -> None:
    figures = [value.float() for stats in history for value in stats.values()]
    is_finite = nn.utils.get_total_norm([*figures, *agent.parameters()], foreach=True).isfinite()
    require(
        is_finite, "the loss or the weights turned non-finite; the last good checkpoint is kept"
    )

    # Before the first gradient step the ratio is 1. approx_kl is about half its squared error.
    is_exact = device_of(agent).type == "cpu" and getattr(agent, "precision", "fp32") == "fp32"
    if history[0].get("approx_kl", 0) > (1e-6 if is_exact else 1e-4):
        warn(
            "the probability ratio is not 1 before the first gradient step. Likely causes: "
            "dropout, noise, batch normalisation, or a hidden state that the update lacks"
        )


# ==== Checks: the command line ====================================================================
VIEW_SIZES = range(3, 32, 2)
FREE_FLAGS = """
    exp_name cuda torch_deterministic track capture_video run_dir resume keep_checkpoints
    eval_episodes eval_env_ids
""".split()  # a resumed run may change these


class Rule(NamedTuple):
    flags: str  # one that a script lacks is skipped
    expected: str
    holds: Callable[[Any], bool]  # NaN fails every comparison, so every rule refuses it


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"error: {message}")


@cache  # says each thing once
def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)


@contextmanager
def short_errors(args: Args) -> Iterator[None]:
    """End a stopped run, or one that cannot write, with the command that continues it."""

    def thread_failed(failure: threading.ExceptHookArgs) -> None:
        if not isinstance(failure.exc_value, OSError):  # TensorBoard raises it again in ours
            threading.__excepthook__(failure)

    threading.excepthook = thread_failed
    command = shlex.join([sys.executable, *sys.argv, "--resume", "--run-dir", args.run_dir])
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(f"stopped; to go on: {command}")
    except OSError as error:
        sys.exit(f"error: {error}; to go on: {command}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def file_name(text: str) -> str:
    return re.sub(r'[/\\:*?"<>|\x00-\x1f]', "_", text)


def without_modules(ids: object) -> str:
    """Environment ids as text, with "my_envs:MyRoom-v0" as "MyRoom-v0"."""
    return re.sub(r"[\w.]+:", "", str(ids))


def parse_args() -> Args:
    """The command line. A resumed run's saved flags are the defaults, and most must stay."""
    description = (__doc__ or "").partition("\n\n")[0]
    args = tyro.cli(Args, description=description)
    args.run_dir = run_dir = os.path.expanduser(args.run_dir)
    if is_resumed(args):
        saved = Args(**read_config(Path(run_dir))["args"])
        args = replace(tyro.cli(Args, default=saved), run_dir=run_dir)
        check_args(args)
        check_resumed(args, saved)
    else:
        check_args(args)

    if not run_dir:
        stamp = time.strftime("%Y%m%d-%H%M%S-") + os.urandom(3).hex()  # jobs share seconds
        name = f"{without_modules(schedule(args)[0])}__{args.exp_name}__{args.seed}__{stamp}"
        args.run_dir = f"runs/{file_name(name)}"
    return args


def check_args(args: Args) -> None:
    """Refuse bad settings, round the budgets, and complete the ids."""
    check_limits(args)
    for name in ("phase_steps", "total_timesteps"):
        if extra := getattr(args, name) % args.num_envs:
            rounded = getattr(args, name) - extra
            setattr(args, name, rounded)
            print(f"{flag(name)} is rounded down to {rounded}, a multiple of --num-envs")

    require(args.run_dir or not args.resume, "--resume needs --run-dir")
    require(not args.track or util.find_spec("wandb"), "--track needs a package: pip install wandb")
    args.eval_env_ids = tuple(full_env_id("--eval-env-ids", x) for x in args.eval_env_ids)
    check_experiment(args)
    check_environments(args)


def check_limits(args: Args) -> None:
    rollout = min(args.num_envs * args.num_steps, args.phase_steps)
    rules = [
        Rule("num_envs", "from 1 to 4,096", lambda x: 1 <= x <= 4096),
        Rule("num_steps num_minibatches update_epochs", "1 or more", lambda x: x >= 1),
        Rule("learning_rate clip_coef", "above 0 and at most 1e37", lambda x: 0 < x <= 1e37),
        Rule("max_grad_norm", "finite and above 0", lambda x: 0 < x < math.inf),
        Rule("ent_coef vf_coef switch_start", "from 0 to 1e37", lambda x: 0 <= x <= 1e37),
        Rule("gamma gae_lambda switch_prob", "from 0 to 1", lambda x: 0 <= x <= 1),
        Rule("eval_episodes", "from 0 to 10,000", lambda x: 0 <= x <= 10_000),
        Rule("seed", "from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32),
        Rule("view_size", "odd, from 3 to 31", lambda x: x in VIEW_SIZES),
        Rule("phase_steps", "at least --num-envs", lambda x: x >= args.num_envs),
        Rule("num_steps", "at most 131,072 / --num-envs", lambda x: x * args.num_envs <= 2**17),
        Rule("num_minibatches", f"at most half a rollout of {rollout}", lambda x: 2 * x <= rollout),
        Rule("total_timesteps", f"at least one rollout of {rollout}", lambda x: x >= rollout),
    ]
    for rule in rules:
        for name, value in asdict(args).items():
            if name in rule.flags.split():
                require(rule.holds(value), f"{flag(name)} must be {rule.expected}, not {value}")


def full_env_id(flag: str, env_id: str) -> str:
    """The id with its version, once a reset has shown that it works."""
    module, colon, name = env_id.rpartition(":")
    try:
        env: Any = gym.make(env_id, disable_env_checker=True)
        env.reset(seed=0)
    except gym.error.Error as error:
        nearest = difflib.get_close_matches(name, gym.registry, n=1, cutoff=0)[0]
        cause = error if nearest == name else f"unknown; the nearest id is {nearest}"
        sys.exit(f"error: {flag} {env_id}: {cause}")
    except (ImportError, ValueError) as error:
        sys.exit(f"error: {flag} {env_id}: {error}")
    require(hasattr(env.unwrapped, "agent_view_size"), f"{flag} {env_id}: not MiniGrid")
    return module + colon + env.spec.id


def check_environments(args: Args) -> None:
    """One network must fit them all."""
    trained = {without_modules(env_id) for env_id in schedule(args)}
    for env_id in args.eval_env_ids:
        require(without_modules(env_id) not in trained, f"--eval-env-ids {env_id} is also trained")

    env_ids = [*schedule(args), *args.eval_env_ids]
    check_actions("--eval-env-ids", args, env_ids)
    for env_id in env_ids:
        size = len(make_env(args, env_id).reset(seed=0)[0])
        require(
            size == args.view_size or size not in VIEW_SIZES,  # or it is no grid of cells
            f"--view-size is {args.view_size}, but {env_id} shows {size}: pass --view-size {size}",
        )


def check_actions(flag: str, args: Args, env_ids: Sequence[str]) -> None:
    spaces = {env_id: str(make_env(args, env_id).action_space) for env_id in env_ids}
    require(len(set(spaces.values())) == 1, f"{flag}: all need the same actions, not {spaces}")


def check_resumed(args: Args, saved: Args) -> None:
    for name, old in asdict(saved).items():
        new = getattr(args, name)
        if name in ("env_id", "env_ids") and without_modules(new) == str(old):
            setattr(args, name, old)  # the logs keep the id that they have
        elif name != "total_timesteps" or saved.anneal_lr:  # see check_new_total
            require(
                new == old or name in FREE_FLAGS,
                f"--resume cannot change this run's {flag(name)} from {old} to {new}",
            )


def check_new_total(args: Args, old: int, step: int) -> None:
    """Any total will do if a run of that length would have begun with the saved steps."""
    new = args.total_timesteps
    change = f"--resume cannot change this run's --total-timesteps from {old} to {new}"
    require(new >= step, f"{change}: it has trained {step} steps")
    require(new == step or step % args.phase_steps == 0, f"{change}: it ended inside a phase")


# >>> experiment
def check_experiment(args: Args) -> None:
    args.env_id = full_env_id("--env-id", args.env_id)

    reals = {pair.partition(":")[0] for pair in args.relabel}
    require(
        0 < len(reals) == len(args.relabel),
        "--relabel needs at least one pair, and at most one for each name",
    )
    types = list(object_types())
    colours = list(COLOR_TO_IDX)
    for pair in args.relabel:
        real, _, shown = pair.partition(":")
        require(
            {real, shown} <= set(types) or {real, shown} <= set(colours),
            f"--relabel {pair} must pair two of {types} or two of {colours}",
        )

    last_start = (args.total_timesteps - 1) // args.phase_steps * args.phase_steps
    if args.switch_start > last_start:
        warn(f"nothing is switched: the last phase starts at {last_start}, before --switch-start")


# <<< experiment
if __name__ == "__main__":
    main()
