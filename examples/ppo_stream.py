"""The stream's agent, with nothing against forgetting. Copy it, and add your method.

    python ppo_stream.py --seed 1

If your method is told more about the tasks, add a line here such as "Told: the task, in training".

The algorithm:  Settings, Experiment, Inputs, Encoder, Agent, PPO, Training
Its support:    MiniGrid, Evaluation, Fingerprint, Saved agents, Run folder, Files, Command line

Search for "EDIT:" to find where a change goes. Each idea below is explained where its code begins,
and tools/recipe.py adds further ones.

It has these recipes:
- count_bonus: pay the agent for views that are new to its episode, and rare in its life.
- fast_walls: make the view quickly in worlds whose walls hide things, such as DoorKey.
- forget_wins: empty the memory of self-imitation at a switch.
  Told: the switches
- idle_mask: learn which actions do nothing here, and seldom try them.
- projections: an encoder that asks only in which rows and columns each kind of thing lies.
- rare_rewards: the input and the PPO settings for tasks that seldom pay.
- self_imitation: do again what once paid better than the critic now expects.
- solver: the agent that solves MiniGrid's standard tasks, under one name.
- stream: a long run of tasks, each of which comes back in other looks.
- touch_bonus: pay the agent for holding one thing up to another, if it has seldom done so.
- zero_mean_bonus: take the usual bonus off every step, so that merely staying alive earns nothing.
"""

import csv
import gc
import io
import json
import os
import random
import re
import shlex
import subprocess
import sys
import time
import zipfile
import zlib
from ast import literal_eval
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import cache, lru_cache, partial
from hashlib import sha256
from importlib import metadata
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple
from warnings import warn

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from minigrid.core.constants import COLOR_TO_IDX, DIR_TO_VEC, OBJECT_TO_IDX, STATE_TO_IDX
from minigrid.core.grid import Grid, Wall
from minigrid.core.roomgrid import MiniGridEnv, RoomGrid
from numpy import ndarray as Array
from numpy.random import Generator, default_rng
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

Episode = dict[str, Any]  # the info of its last step, and the "step" of the rollout at its end
Scalars = dict[str, float]  # figures to log, by name
ENCODER = "projections"  # its name in config.json

if "__file__" not in globals():  # a run keeps a copy of its script, so there must be a file
    sys.exit("error: in a notebook, start this cell with `%%writefile ppo.py`, then `%run ppo.py`")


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
    precision: Literal["auto", "fp32", "bf16"] = "fp32"
    """the encoder's arithmetic; this one is too small to gain from bf16"""
    track: bool = False
    """mirror TensorBoard to Weights & Biases"""
    wandb_project_name: str = ""
    """the project that --track logs to; by default, W&B chooses"""
    wandb_entity: str = ""
    """the team or user that owns that project; by default, you"""
    capture_video: bool = False
    """after training, save a GIF of each evaluated condition"""
    run_dir: str = ""
    """where to write; by default, a new folder under runs/"""
    resume: bool = False
    """continue the run in --run-dir with its saved flags, or start it"""
    resume_edited: bool = False
    """let --resume go on with edited code, if all that it remembers is in main's `kept`"""
    keep_checkpoints: bool = False
    """also keep the weights of every phase"""
    init_from: str = ""
    """start from the weights in this run folder; {seed} in its path stands for --seed"""

    env_ids: tuple[str, ...] = (
        "MiniGrid-DoorKey-5x5-v0@max_steps=100",
        "MiniGrid-LavaGapS6-v0@max_steps=100",
        "MiniGrid-RedBlueDoors-6x6-v0@max_steps=100",
        "MiniGrid-MultiRoom-N2-S4-v0@max_steps=100",
        "MiniGrid-Unlock-v0@max_steps=100",
        "MiniGrid-SimpleCrossingS9N1-v0@max_steps=100",
        "MiniGrid-DistShift1-v0@max_steps=100",
    )
    """MiniGrid tasks, taken in turn; module:id imports your module first"""
    task_steps: tuple[int, ...] = (12_000,)
    """steps in a visit to a task, in whole phases: one value, or one for each"""
    total_timesteps: int = 252_000
    """steps to train, over all environment copies together; rounded down to suit --num-envs"""
    features: Literal["ids", "scaled", "onehot", "relational"] = "onehot"
    """how a cell is described; scaled is ids / 255; relational is blind to relabelling"""
    observe_mission: bool = False
    """add a plane that marks the objects which the mission names"""
    phase_steps: int = 4000
    """steps in a phase, which ends with an evaluation and a checkpoint; rounded likewise"""
    eval_episodes: int = 8
    """episodes for each condition in an evaluation; 0 turns evaluation off"""

    learning_rate: float = 1e-3
    """Adam's step size"""
    anneal_lr: bool = False
    """lower it linearly to 0 over the whole run; off, since late tasks must be learned too"""
    num_envs: int = 20
    """environment copies played side by side; many make acting cheaper"""
    num_steps: int = 50
    """steps of each copy in a rollout"""
    gamma: float = 0.98
    """discount for each step"""
    gae_lambda: float = 0.95
    """0 gives one-step advantages, 1 gives whole returns"""
    num_minibatches: int = 4
    """gradient steps in a pass over a rollout"""
    update_epochs: int = 4
    """passes over each rollout"""
    clip_coef: float = 0.2
    """how far the probability ratio may move from 1 (epsilon in Eq. 1)"""
    ent_coef: float = 0.01
    """weight of the entropy bonus"""
    vf_coef: float = 1.0
    """weight of half the mean squared value error; 1 equals Stable-Baselines3's 0.5"""
    max_grad_norm: float = 0.5
    """longer gradients are scaled down to this length"""
    norm_adv: bool = True
    """standardise each minibatch's advantages"""
    norm_adv_eps: float = 0.05
    """added to their SD by --norm-adv; 0.05 standardises large advantages and spares noise"""
    eval_env_ids: tuple[str, ...] = ()
    """environments that are evaluated and never trained"""
    view_size: int = 7
    """cells along each side of the agent's view; odd"""
    # EDIT: a flag is a field with a default. Its limits go in check_args.
    bonus_coef: float = 0.02
    """the reward for a view that no episode has met before"""
    mask_floor: float = 0.02
    """an action that seems idle keeps this share of its odds"""
    imitation_size: int = 5000
    """steps remembered"""
    imitation_batch: int = 64
    """steps drawn for a minibatch"""
    imitation_coef: float = 0.4
    """weight of the imitation loss"""
    looks: int = 3
    """looks in which each task comes"""
    surveys: int = 7
    """evaluations of all the tasks met so far, in a cycle"""
    touch_coef: float = 0.2
    """the reward for a pair of a carried and a faced cell that no episode has met before"""


# ==== Experiment ==================================================================================
EXPERIMENT = "task"
DOMAINS = ("original",)


def schedule(args: Args) -> tuple[str, ...]:
    """The environments that the phases take in turn (Definition 2). A visit repeats its task."""
    visits = np.resize(args.task_steps or args.phase_steps, len(args.env_ids)) // args.phase_steps
    order = default_rng(derive_seed(args.seed, "order")).permutation(len(visits))
    return tuple(np.repeat(np.array(args.env_ids)[order], visits[order]).tolist())


BUDGET = 3_560_873  # bytes that a method may keep: 1 MB more than fine-tuning does


class Look(gym.ObservationWrapper):
    """Shows objects under other labels, and leaves the world as it is.

    Each of --env-ids becomes --looks tasks, with @look=0, @look=1 and so on in its id. Look 0 is
    the original, and the others relabel types and colours at random. The tables and the order of
    the visits follow from the seed alone. Each phase evaluates the task that it trained. A survey
    evaluates all the tasks met so far. That is costly, so there are only --surveys of them in a
    pass through all the tasks.
    """

    def __init__(self, env: gym.Env, seed: int) -> None:
        super().__init__(env)
        rng = default_rng(seed)
        things = list(object_types().values())
        self.types = np.arange(table_sizes()[0])  # real id -> shown id
        self.types[things] = rng.permutation(things)
        self.colours = rng.permutation(table_sizes()[1])

    def observation(self, view: Array) -> Array:
        is_object = view[..., 0] > OBJECT_TO_IDX["empty"]  # empty and unseen have no colour
        view[..., 0] = self.types[view[..., 0]]  # in place: GridView hands over a new array
        view[..., 1] = self.colours[view[..., 1]] * is_object
        return view


def due_conditions(args: Args, step: int) -> list[tuple[str, str]]:
    """The task that was trained last, and at a survey all that were met or are held out."""
    phases = -(-step // args.phase_steps)
    period = -(-len(schedule(args)) // args.surveys)
    due = [task_of(args, max(phases - 1, 0))]
    if phases % period == 0 or step == args.total_timesteps:
        due += [*schedule(args)[:phases], *args.eval_env_ids]
    return [condition for condition in conditions(args) if condition[0] in due]


def make_train_env(args: Args, phase: int) -> gym.Env:
    return make_env(args, task_of(args, phase))


def make_eval_env(args: Args, env_id: str, domain: str) -> Any:
    return make_env(args, env_id)  # this experiment has only the original domain


def check_experiment(args: Args) -> None:
    require(args.env_ids, "--env-ids needs at least one id")
    if not any("@look=" in env_id for env_id in args.env_ids):  # or they are listed already
        args.env_ids = tuple(f"{x}@look={i}" for i in range(args.looks) for x in args.env_ids)
        args.task_steps *= args.looks if len(args.task_steps) > 1 else 1
    args.env_ids = tuple(full_env_id(args, env_id) for env_id in args.env_ids)
    held_out = {full_env_id(args, x if "@look=" in x else f"{x}@look=0") for x in args.eval_env_ids}
    require(held_out.isdisjoint(args.env_ids), "--eval-env-ids has a trained id")

    is_listed = len(args.task_steps) in (0, 1, len(args.env_ids))
    require(is_listed, "--task-steps needs one value, or one for each task")
    for steps in args.task_steps:
        is_valid = steps % args.phase_steps == 0 and 1 <= steps // args.phase_steps <= 10_000
        require(is_valid, f"--task-steps {steps} must be 1 to 10,000 phases of {args.phase_steps}")

    if not (args.resume and has_trained(Path(args.run_dir))):
        due = np.resize(args.task_steps, len(args.env_ids)).sum()
        require(due <= args.total_timesteps, f"--task-steps need --total-timesteps {due} or more")


# ==== Inputs ======================================================================================
# EDIT: for another game, change `GridView` and `to_planes`, and leave out `prepare_world`.
def object_types() -> dict[str, int]:
    """The id of each kind of object, with any that an environment's module has added."""
    return {x: i for x, i in OBJECT_TO_IDX.items() if x not in {"unseen", "empty", "agent"}}


def table_sizes() -> list[int]:
    """How many ids of types, colours and states there are."""
    return [max(table.values()) + 1 for table in (OBJECT_TO_IDX, COLOR_TO_IDX, STATE_TO_IDX)]


class GridView(gym.ObservationWrapper):
    """Shows a (7, 7, ids) view, indexed [x, y]: type, colour, state, and then any mission."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.args = args
        self.world: Any = env.unwrapped
        shape = (args.view_size, args.view_size, 4 if args.observe_mission else 3)
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.highest = np.full((*shape[:2], 3), table_sizes(), np.uint8) - 1
        if args.features != "onehot":
            self.highest[..., 2] += 1  # a view of the whole grid has the agent's direction there

    def ids_in(self, image: Array) -> Array:
        """A new array of the image's ids, each of which must be in MiniGrid's tables."""
        name = self.world.spec.id
        if image.shape != self.highest.shape or image.dtype.kind not in "iu":
            wanted = f"--view-size needs MiniGrid's ids in the shape {self.highest.shape}"
            sys.exit(f"error: {name} shows {image.dtype} {image.shape}, but {wanted}")

        view = image.astype(np.uint8)
        is_unknown = view > self.highest
        if is_unknown.any():
            x, y, channel = np.argwhere(is_unknown)[0]
            table = ["OBJECT_TO_IDX", "COLOR_TO_IDX", "STATE_TO_IDX"][channel]
            sys.exit(f"error: {name} shows the id {image[x, y, channel]}, which is not in {table}")
        return view

    def observation(self, obs: Any) -> Array:
        parts = obs if isinstance(obs, dict) else {"image": obs}
        view = self.ids_in(np.asarray(parts.get("image")))
        mission = parts["mission"] if isinstance(parts.get("mission"), str) else self.world.mission
        if self.args.observe_mission:
            view = np.dstack([view, named_objects(mission)[view[..., 0], view[..., 1]]])
        return view

    def step(self, action: int) -> tuple[Array, Any, bool, bool, dict[str, Any]]:
        view, reward, terminated, truncated, info = super().step(action)
        info = {"is_success": terminated and float(reward) > 0} | info
        info["task_reward"] = float(reward)  # without any bonus
        info.pop("episode", None)  # make_env records its own
        return view, reward, terminated, truncated, info


class TouchBonus(gym.Wrapper):
    """Pay the agent for holding one thing up to another, if it has seldom done so.

    Most new views are the same room from another side. Progress is mostly a new pair of a carried
    and a faced cell: a key in hand, then that key at a locked door, then at an open one. The first
    time that an episode meets a pair, it earns --touch-coef / sqrt(n), where n counts the episodes
    that have met it.

    Source: counts by hashing (Tang et al. 2017), here of two cells in place of the whole view.
    """

    def __init__(self, env: gym.Env, touches: Array, coef: float) -> None:
        super().__init__(env)
        self.touches = touches  # shared by all copies
        self.coef = coef
        self.met: set[int] = set()  # in this episode

    def step(self, action: int) -> tuple[Array, Any, bool, bool, dict[str, Any]]:
        view, reward, terminated, truncated, info = super().step(action)
        pair = info.get("real_view", view)[len(view) // 2, -2:, :3]
        slot = zlib.crc32(pair.tobytes()) % len(self.touches)
        if slot not in self.met:
            self.met.add(slot)
            self.touches[slot] += 1
            reward += self.coef / self.touches[slot] ** 0.5
        if terminated or truncated:
            self.met.clear()
        return view, reward, terminated, truncated, info


class CountBonus(gym.Wrapper):
    """Pay the agent for views that are new to its episode, and rare in its life.

    The first time that an episode meets a view, it earns --bonus-coef / sqrt(n), where n counts the
    episodes that have met that view. Meeting it again earns nothing. The view at the reset is not
    yet met, so standing still pays once, at an episode's first step, and never after. Views are
    counted by their hash, in a table of fixed size. Logged returns stay the environment's own.

    Source: counts by hashing (Tang et al. 2017), paid once an episode as in NovelD (Zhang et al.
    2021).
    """

    def __init__(self, env: gym.Env, meetings: Array, coef: float) -> None:
        super().__init__(env)
        self.meetings = meetings  # shared by all copies
        self.coef = coef
        self.met: set[int] = set()  # in this episode

    def step(self, action: int) -> tuple[Array, Any, bool, bool, dict[str, Any]]:
        view, reward, terminated, truncated, info = super().step(action)
        slot = zlib.crc32(info.get("real_view", view)[..., :3].tobytes()) % len(self.meetings)
        if slot not in self.met:
            self.met.add(slot)
            self.meetings[slot] += 1
            reward += self.coef / self.meetings[slot] ** 0.5
        if terminated or truncated:
            self.met.clear()
        return view, reward, terminated, truncated, info


def make_env(args: Args, env_id: str) -> Any:
    name, *settings = env_id.split("@")  # as in MiniGrid-DoorKey-8x8-v0@size=6@max_steps=100
    options = {key: literal_eval(value) for key, _, value in (x.partition("=") for x in settings)}
    look = options.pop("look", 0)
    env = gym.make(name, disable_env_checker=True, **options)
    prepare_world(args, env.unwrapped)
    # EDIT: a wrapper that changes the task, or ends episodes, goes here.
    env = GridView(env, args)
    env = Look(env, derive_seed(args.seed, "look", look)) if look else env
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
    """Views (batch, 7, 7, ids) -> float planes (batch, channels, 7, 7)."""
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
from torch.nn.functional import one_hot


def regions(side: int) -> Tensor:
    """(49, regions), with 1 for a region's cells. The carried cell lies in its own alone."""
    x, y = torch.cartesian_prod(torch.arange(side), torch.arange(side)).T
    distance = (x - side // 2).abs() + side - 1 - y
    halves = torch.stack([x < side // 2, x > side // 2, distance > 0], dim=1)
    wide = torch.cat([one_hot(x), one_hot(y), halves], dim=1) * (distance > 0)[:, None]
    return torch.cat([wide, torch.eye(side**2)[:, distance <= 2]], dim=1)


class Encoder(nn.Module):
    """What lies in each region of the view, and then two linear layers.

    Each plane is added up along every row, along every column, and over the left, the right and the
    whole of the view, and each sum is capped at 1. The cells within two steps of the agent also
    count one by one. Two linear layers follow. It takes the graph's place and passes no messages,
    so it is several times cheaper. It knows that a key and something red lie in one column, but not
    that the key is red.
    """

    def __init__(self, args: Args, channels: int) -> None:
        super().__init__()
        self.regions = nn.Buffer(regions(args.view_size), persistent=False)
        first = initialise(nn.Linear(channels * self.regions.shape[1], 128))
        self.stem = nn.Sequential(first, nn.LayerNorm(128), nn.ReLU())
        self.readout = initialise(nn.Linear(128, 128))
        self.norm = nn.LayerNorm(128)

    def forward(self, planes: Tensor) -> Tensor:
        sums = planes.flatten(2).contiguous() @ self.regions  # (batch, channels, 26)
        hidden = self.stem(nn.functional.hardtanh(sums).flatten(1))
        return self.norm(self.readout(hidden)).relu()  # (batch, 128)


# ==== Agent =======================================================================================
def initialise(module: nn.Module, gain: float = 2**0.5) -> nn.Module:
    """Orthogonal weights and zero biases."""
    for name, parameter in module.named_parameters():
        if name.endswith("weight") and parameter.data.dim() > 1:
            nn.init.orthogonal_(parameter, gain)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter.data)
    return module


def size_lazy_layers(encoder: nn.Module, planes: Tensor) -> None:
    """A layer whose size was given as -1 gets its weights in a first pass."""
    lazy = nn.ParameterDict()
    for name, parameter in encoder.named_parameters():
        if nn.parameter.is_lazy(parameter):
            lazy[name.replace(".", "_")] = parameter
    if lazy:
        encoder.eval()(planes)
        initialise(lazy)


def head(outputs: int, gain: float) -> nn.Module:
    hidden = [initialise(nn.Linear(128, 64)), nn.Tanh(), initialise(nn.Linear(64, 64)), nn.Tanh()]
    return nn.Sequential(*hidden, initialise(nn.Linear(64, outputs), gain))


class Wins(nn.Module):
    """The newest steps of episodes that paid, in a ring.

    The agent keeps the newest steps of the episodes that it won, each with its discounted return G.
    Each minibatch draws some, and with gap = max(G - value, 0) the loss gains -gap x
    log-probability and a small pull on the value.

    Source: self-imitation learning (Oh et al. 2018), which keeps every episode whole and draws its
    steps by their gap.
    """

    def __init__(self, size: int, env: Any) -> None:
        super().__init__()
        blank = np.zeros((size, *env.observation_space.shape), env.observation_space.dtype)
        self.views = nn.Buffer(torch.as_tensor(blank))
        self.actions = nn.Buffer(torch.zeros(size, dtype=torch.int64))
        self.returns = nn.Buffer(torch.zeros(size))
        self.written = nn.Buffer(torch.tensor(0))
        self.held = 0  # rows that are in use; worked out anew after each rollout

    def add(self, steps: list[tuple[Array, int, float]]) -> None:
        size = len(self.views)
        if steps := steps[-size:]:
            rows = (self.written + torch.arange(len(steps), device=self.views.device)) % size
            buffers = (self.views, self.actions, self.returns)
            for buffer, column in zip(buffers, zip(*steps, strict=True), strict=True):
                buffer[rows] = torch.as_tensor(np.array(column)).to(buffer)
            self.written.add_(len(steps))
        self.held = min(int(self.written), size)

    def loss(self, agent: nn.Module, count: int) -> Tensor:
        rows = torch.randint(self.held, (count,), device=self.views.device)
        logits, values = agent(self.views[rows])
        log_probs = logits.log_softmax(1).gather(1, self.actions[rows, None]).squeeze(1)
        gaps = (self.returns[rows] - values).clamp(min=0)
        return (-gaps.detach() * log_probs + 0.025 * gaps.square()).mean()


class NoteWins(gym.Wrapper):
    """Adds the view, the action and G of each step of a won episode to `wins`, without loops.

    A loop ends in the place and with the view of its start, earns nothing, and leaves no door or
    thing changed. The agent works out its place from its own actions and views, as if actions 0, 1
    and 2 turn left, turn right and step forward. With other moves, or where a loop changes
    something hidden, useful steps between two equal views may be cut. Scores stay true.
    """

    def __init__(self, env: gym.Env, wins: list[tuple[Array, int, float]], gamma: float) -> None:
        super().__init__(env)
        self.wins = wins  # shared by all copies
        self.gamma = gamma

    def reset(self, **options: Any) -> tuple[Array, Any]:
        self.view, info = super().reset(**options)
        self.pose = (0, 0, 0)  # x, y and quarter turns to the right, from the start
        self.path: dict[Any, tuple[Array, int, float]] = {}  # by state, in order
        self.changes: set[Any] = set()  # what sets the world apart from that at the start
        return self.view, info

    def pose_after(self, action: int, view: Array) -> tuple[int, int, int]:
        x, y, heading = self.pose
        if action < 2:
            return x, y, (heading + (1 if action else -1)) % 4

        was_free = self.view[len(view) // 2, -2, 0] == OBJECT_TO_IDX["empty"]
        if action == 2 and (was_free or (view[..., 0] != self.view[..., 0]).any()):
            dx, dy = [(0, -1), (1, 0), (0, 1), (-1, 0)][heading]
            return x + dx, y + dy, heading
        return self.pose

    def step(self, action: int) -> tuple[Array, Any, bool, bool, dict[str, Any]]:
        pose = self.pose
        state = (pose, self.view.tobytes(), frozenset(self.changes))
        while state in self.path:  # all is as it was before, so that was a loop
            self.path.popitem()

        view, reward, terminated, truncated, info = super().step(action)
        self.path[state] = (self.view, action, info["task_reward"])
        faced = [x[len(view) // 2, -2, :3].tobytes() for x in (self.view, view)]
        self.pose = self.pose_after(action, view)
        if self.pose == pose and faced[0] != faced[1]:  # undoing it takes both out again
            self.changes ^= {(pose, cell) for cell in faced}
        if info["task_reward"] > 0:
            self.changes.add(len(self.path))
        self.view = view

        if (terminated or truncated) and (info["is_success"] or info["episode"]["r"] > 0):
            future = 0.0
            for seen, taken, paid in reversed(self.path.values()):
                future = paid + self.gamma * future
                self.wins.append((seen, taken, future))
        return view, reward, terminated, truncated, info


class IdleMask(nn.Module):
    """Learn which actions do nothing here, and seldom try them.

    A small network sees two cells, the carried and the faced one, and guesses for each action
    whether it will change the view. The logits gain log(guess + --mask-floor), so no action is ever
    forbidden. It knows no rule of MiniGrid: it learns from the agent's own steps. A weak pull on
    made-up pairs of cells keeps it from ruling out what was never tried. It learns after each
    update, so the update sees the policy that acted.

    Source: a network that learns which actions to drop, as in Zahavy et al. 2018. That one is told
    by its environment which actions failed, and forbids them.
    """

    def __init__(self, args: Args, actions: int) -> None:
        super().__init__()
        self.args = args
        self.channels = to_planes(torch.zeros(1, 3, 3, 3), args.features).shape[1]  # no mission
        self.hidden = nn.Linear(2 * self.channels, 64)
        self.output = nn.Linear(64, actions)

    def forward(self, planes: Tensor) -> Tensor:
        """(batch, actions): the log-odds that each action changes the view."""
        cells = planes[:, : self.channels, planes.shape[2] // 2, -2:]  # faced, and carried
        return 4 * self.output(self.hidden(cells.flatten(1)).relu())  # 4: to learn faster

    @torch.no_grad()
    def penalties(self, planes: Tensor) -> Tensor:
        return (self(planes).sigmoid() + self.args.mask_floor).log()

    def learn(self, views: Tensor, actions: Tensor, optimizer: Optimizer) -> None:
        """From a rollout. A copy's next view lies --num-envs rows on, and a reset is a change."""
        after = views[self.args.num_envs :]
        before = views[: len(after)]
        if not len(after) or not any(x.requires_grad for x in self.parameters()):
            return
        changed = (before != after).flatten(1).any(1).float()
        planes = to_planes(before, self.args.features)
        others = torch.randperm(len(planes), device=planes.device)
        made_up = torch.cat([planes[..., :-1], planes[others, ..., -1:]], dim=3)  # another's hands

        for _ in range(8):
            log_odds = self(planes).gather(1, actions[: len(after), None]).squeeze(1)
            error = nn.functional.binary_cross_entropy_with_logits(log_odds, changed)
            doubt = -nn.functional.logsigmoid(self(made_up)).mean()  # the untried may work
            optimizer.zero_grad()  # so this step moves the mask alone
            (error + 0.02 * doubt).backward()
            optimizer.step()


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
        size_lazy_layers(self.encoder, planes)
        self.actor = head(int(env.action_space.n), gain=0.01)  # starts nearly uniform
        self.critic = head(1, gain=1.0)
        # EDIT: state that outlives a phase goes in an nn.Buffer, and so into the checkpoint.
        self.meetings = nn.Buffer(torch.zeros(2**18, dtype=torch.int32))  # by a view's hash
        self.mask = IdleMask(args, int(env.action_space.n))
        self.wins = Wins(args.imitation_size, env)
        self.touches = nn.Buffer(torch.zeros(2**16, dtype=torch.int32))  # by a pair's hash
        self.usual_bonus = nn.Buffer(torch.zeros(1))

    def forward(self, views: Tensor | Array) -> tuple[Tensor, Tensor]:
        """Views (batch, 7, 7, ids) -> logits (batch, actions) and values (batch,)."""
        views = torch.as_tensor(views, device=device_of(self))
        planes = to_planes(views, self.features)
        with torch.autocast(planes.device.type, torch.bfloat16, self.precision == "bf16"):
            hidden = self.encoder(planes).float()
        logits = self.actor(hidden)
        logits = logits + self.mask.penalties(planes)
        return logits, self.critic(hidden).squeeze(1)


def device_of(agent: nn.Module) -> torch.device:
    return next(agent.parameters()).device


# ==== PPO =========================================================================================
class Rollout(NamedTuple):  # a whole one, or a minibatch of it, with a row for each step
    views: Tensor
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    returns: Tensor


@torch.no_grad()
def collect_rollout(
    args: Args, agent: Agent, envs: list[gym.Env], views: list[Array], steps: int, rng: Generator
) -> tuple[Rollout, list[Episode]]:
    """Play `steps` steps in each environment, from `views`, which moves along."""
    shape = (steps, len(envs))
    seen = np.zeros(shape + views[0].shape, views[0].dtype)
    actions = np.zeros(shape, np.int64)
    log_probs = np.zeros(shape, np.float32)
    values = np.zeros(shape, np.float32)
    rewards = np.zeros(shape, np.float32)
    terminated = np.zeros(shape, bool)
    ended = np.zeros(shape, bool)  # terminated, or cut by the time limit
    usual_bonus = agent.usual_bonus.item()
    timeout_views = []
    episodes = []
    for t in range(steps):
        seen[t] = views
        logits, values[t] = (output.cpu().numpy() for output in agent(np.array(views)))
        actions[t] = rng.gumbel(logits).argmax(1)  # the largest noisy logit: a draw from softmax
        log_policy = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        log_probs[t] = log_policy[range(len(envs)), actions[t]]

        for i, env in enumerate(envs):
            views[i], reward, terminated[t, i], truncated, info = env.step(int(actions[t, i]))
            # EDIT: a reward bonus goes here. Logged returns stay the environment's own.
            rewards[t, i] = reward
            # A bonus that is never negative would pay for staying alive, so its mean is taken off.
            bonus = float(rewards[t, i]) - info["task_reward"]  # all of them, wherever added
            usual_bonus += (bonus - usual_bonus) / 500
            rewards[t, i] -= usual_bonus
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
    agent.usual_bonus.fill_(usual_bonus)
    arrays = (seen, actions, log_probs, advantages, returns)
    columns = [torch.as_tensor(array, device=device_of(agent)).flatten(0, 1) for array in arrays]
    return Rollout(*columns), episodes


def gae(
    args: Args, rewards: Array, values: Array, next_values: Array, terminated: Array, ended: Array
) -> Array:
    """Advantages (steps, envs). Only termination zeroes the future, but any end cuts the sum."""
    advantages = rewards + args.gamma * next_values * ~terminated - values  # one-step errors
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += args.gamma * args.gae_lambda * ~ended[t] * advantages[t + 1]
    return advantages


def ppo_loss(args: Args, agent: Agent, batch: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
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
    if agent.wins.held and args.imitation_coef:
        stats["imitation"] = agent.wins.loss(agent, args.imitation_batch)
        loss = loss + args.imitation_coef * stats["imitation"]

    return loss, stats


def update(
    args: Args, agent: Agent, optimizer: Optimizer, batch: Rollout, rng: Generator
) -> Scalars:
    """Several passes of minibatch gradient steps over one rollout."""
    size = len(batch.views)
    minibatches = max(1, min(args.num_minibatches, size // 2))  # a last rollout may be short
    history: dict[str, list[Tensor]] = {}
    agent.train()
    for _ in range(args.update_epochs):
        order = torch.as_tensor(rng.permutation(size), device=batch.views.device)
        for rows in order.tensor_split(minibatches):
            minibatch = Rollout(*(column[rows] for column in batch))
            loss, stats = ppo_loss(args, agent, minibatch)
            optimizer.zero_grad()
            loss.backward()
            # EDIT: a change to the gradients goes here.
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
            optimizer.step()
            for name, value in stats.items():
                history.setdefault(name, []).append(value.detach().float())
    agent.eval()

    if history["approx_kl"][0] > 1e-4:  # before the first gradient step it is 0, up to rounding
        warn("the update sees another policy than the one that acted: dropout?", stacklevel=2)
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
    rng = default_rng(derive_seed(args.seed, "actions and minibatches", phase))

    envs = [make_train_env(args, phase) for _ in range(args.num_envs)]
    new_wins: list[tuple[Array, int, float]] = []
    envs = [NoteWins(env, new_wins, args.gamma) for env in envs]
    seeds = [derive_seed(args.seed, "layout", phase, i) for i in range(args.num_envs)]
    views = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
    # EDIT: an action at a switch goes here, if `task_of` this phase and of the last one differ.
    meetings = agent.meetings.cpu().numpy().copy()
    envs = [CountBonus(env, meetings, args.bonus_coef) for env in envs]
    # At a switch the wins are forgotten, or imitating them would be rehearsal.
    looks_change = 0 <= run.step - getattr(args, "switch_start", 0) < args.phase_steps
    if looks_change or task_of(args, phase) != task_of(args, phase - 1):
        agent.wins.written.zero_()
    touches = agent.touches.cpu().numpy().copy()
    envs = [TouchBonus(env, touches, args.touch_coef) for env in envs]

    while run.step < end:
        started = time.perf_counter()
        if args.anneal_lr:
            for group, rate in zip(optimizer.param_groups, run.first_rates, strict=True):
                group["lr"] = rate * (1 - run.step / args.total_timesteps)
        steps = min(args.num_steps, (end - run.step) // args.num_envs)
        batch, episodes = collect_rollout(args, agent, envs, views, steps, rng)
        # EDIT: what uses a rollout before the update goes here.
        agent.wins.add(new_wins)
        new_wins.clear()
        scalars = update(args, agent, optimizer, batch, rng)
        # EDIT: what follows each update goes here, such as a scheduler's step.
        agent.mask.learn(batch.views, batch.actions, optimizer)

        scalars["charts/learning_rate"] = optimizer.param_groups[0]["lr"]
        scalars["charts/SPS"] = len(batch.views) / (time.perf_counter() - started)
        run.advance(len(batch.views), episodes, scalars)
    # EDIT: what must be kept of this phase goes here, before its evaluation and checkpoint.
    agent.meetings.copy_(torch.as_tensor(meetings))
    agent.touches.copy_(torch.as_tensor(touches))
    for env in envs:
        env.close()


def main() -> None:
    args = parse_args()
    device, precision = device_and_precision(args)
    seed_libraries(derive_seed(args.seed, "weights"))
    agent = Agent(args, precision).to(device).eval()
    source = start_from(args, agent)  # it takes the weights of --init-from, if that is given
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)

    kept: dict[str, Any] = {"agent": agent, "optimizer": optimizer}  # what a checkpoint holds
    # EDIT: anything else with a state_dict goes in `kept`, such as a scheduler or a teacher.

    run = Run(args, kept, source)
    with run.opened():  # a resumed run gets its step back, and all that is kept
        if run.step == 0:
            log_evaluation(args, agent, run)
        while run.step < args.total_timesteps:
            train_phase(args, agent, optimizer, run)
            log_evaluation(args, agent, run)
            run.save()
        if args.capture_video:
            record_videos(args, agent)
    print(f"run folder: {run.dir}")


# The algorithm ends here. The rest is support, and can stay unread.
# ==== MiniGrid ====================================================================================
# Only this section of the support knows MiniGrid. Another game needs no change here.
def prepare_world(args: Args, world: Any) -> None:
    """Set the size of its view and of its films, and make it quick and quiet."""
    require(isinstance(world, MiniGridEnv), f"{world.spec.id} is not built on MiniGrid")
    require(args.view_size in range(3, 32, 2), "--view-size must be odd, from 3 to 31")
    if world.agent_view_size == 7:  # any other size was chosen on purpose
        world.agent_view_size = args.view_size
    world.render_mode = world.render_mode or "rgb_array"
    world.tile_size = max(4, 160 // world.width)  # large frames fill the memory fast

    if has_minigrids_view(world):
        world.gen_obs = partial(fast_view, world)
    if type(world).__module__.startswith("minigrid.envs.babyai"):
        world._gen_grid = partial(lay_out_quietly, world)
    if isinstance(world, RoomGrid):
        vars(world)["place_obj"] = partial(place_or_give_up, world)


def has_minigrids_view(world: Any) -> bool:
    """Whether nobody has overridden or patched the methods for which `fast_view` stands in."""
    methods = [world.gen_obs, world.gen_obs_grid, world.get_view_exts]
    methods += [Grid.get, Grid.set, Grid.slice, Grid.rotate_left, Grid.process_vis, Grid.encode]
    homes = {getattr(method, "__globals__", {}).get("__name__") for method in methods}
    return homes == {MiniGridEnv.__module__, Grid.__module__}


@lru_cache(maxsize=4096)
def cells_in_view(x: int, y: int, direction: int, size: int, width: int, height: int) -> list[int]:
    """Where each cell of the view lies in the grid's list, to which `fast_view` adds two."""
    dx, dy = DIR_TO_VEC[direction].tolist()
    places = []
    for right in range(-(size // 2), size // 2 + 1):
        for ahead in reversed(range(size)):
            i = x + ahead * dx - right * dy
            j = y + ahead * dy + right * dx
            if ahead == right == 0:
                places.append(-1)  # what the agent carries
            elif 0 <= i < width and 0 <= j < height:
                places.append(j * width + i)
            else:
                places.append(-2)  # a wall
    return places


@lru_cache(maxsize=65536)
def spread_light(lit: frozenset[int], is_clear: tuple[bool, ...]) -> tuple[Any, frozenset[int]]:
    """The columns of a row that are seen, and those at which the light enters the next row."""
    seen = list(lit)
    lit_ahead = set()
    for column in seen:  # it grows as the light spreads along the row
        if is_clear[column]:
            around = {max(column - 1, 0), column, min(column + 1, len(is_clear) - 1)}
            seen += around.difference(seen)
            lit_ahead |= around
    return seen, frozenset(lit_ahead)


def walled_view(world: Any) -> dict[str, Any]:
    """MiniGrid's own view, bit for bit, made row by row from the agent outwards.

    Light passes from a cell that is no obstacle to the two beside it and the three ahead.
    """
    grid = world.grid
    size = world.agent_view_size
    x, y = map(int, world.agent_pos)
    places = cells_in_view(x, y, world.agent_dir, size, grid.width, grid.height)
    cells = [*grid.grid, Wall(), grid.get(x, y)]
    empty = (OBJECT_TO_IDX["empty"], 0, 0)

    codes = bytearray(size * size * 3)  # all unseen
    lit = frozenset([size // 2])
    for j in reversed(range(size)):
        row = [cells[place] for place in places[j::size]]
        seen, lit = spread_light(lit, tuple([not cell or cell.see_behind() for cell in row]))
        for i in seen:
            start = 3 * (i * size + j)
            codes[start : start + 3] = row[i].encode() if row[i] else empty
        if not lit:
            break

    image = np.frombuffer(codes, np.uint8).reshape(size, size, 3)
    image[size // 2, -1] = world.carrying.encode() if world.carrying else empty
    return {"image": image, "direction": world.agent_dir, "mission": world.mission}


def fast_view(world: Any) -> dict[str, Any]:
    """Where walls hide nothing, read the view from the grid. MiniGrid copies and rotates it."""
    grid = world.grid
    if type(grid) is Grid and not world.see_through_walls:
        return walled_view(world)
    if type(grid) is not Grid or not world.see_through_walls:
        return MiniGridEnv.gen_obs(world)

    size = world.agent_view_size
    x, y = map(int, world.agent_pos)
    places = cells_in_view(x, y, world.agent_dir, size, grid.width, grid.height)
    cells = [*grid.grid, Wall(), world.carrying]
    empty = (OBJECT_TO_IDX["empty"], 0, 0)
    codes = bytearray()
    for place in places:
        cell = cells[place]
        codes.extend(cell.encode() if cell else empty)

    image = np.frombuffer(codes, np.uint8).reshape(size, size, 3)
    return {"image": image, "direction": world.agent_dir, "mission": world.mission}


def lay_out_quietly(world: Any, width: int, height: int) -> None:
    """BabyAI prints a line for each layout that it rejects."""
    with redirect_stdout(None):
        type(world)._gen_grid(world, width, height)


def place_or_give_up(world: Any, obj: Any, *arguments: Any, **options: Any) -> Any:
    """A RoomGrid may try for ever to place the agent. On this error BabyAI draws a new layout."""
    if obj is None:  # the agent
        world.grid.agent_tries = getattr(world.grid, "agent_tries", 0) + 1
        if world.grid.agent_tries > 1000:
            raise RecursionError("the agent has no free place")
    return type(world).place_obj(world, obj, *arguments, **options)


def layout_of(world: Any, view: Array) -> list[object]:
    """What tells the starts of two episodes apart. Of another game, only the view is known."""
    if isinstance(world, MiniGridEnv):
        return [world.hash(), world.mission, world.max_steps, world.np_random_seed]
    return [view.tobytes()]


def state_of(world: Any, view: Array) -> list[object]:
    """What tells two moments of an episode apart."""
    if isinstance(world, MiniGridEnv):
        return [world.hash(), world.step_count]
    return [view.tobytes()]


def most_steps(world: Any) -> int:
    """An episode that lasts longer than this is taken to be endless."""
    if isinstance(world, MiniGridEnv) and world.max_steps <= 5000:
        return 10_000
    return 100_000


# ==== Evaluation ==================================================================================
def evaluated_ids(args: Args) -> list[str]:
    return list(dict.fromkeys([*schedule(args), *args.eval_env_ids]))


def conditions(args: Args) -> list[tuple[str, str]]:
    return list(product(evaluated_ids(args), DOMAINS))


def make_eval_envs(args: Args, env_id: str, domain: str) -> list[gym.Env]:
    """An environment for each episode of an evaluation."""
    with make_env(args, env_id) as trial:
        levels = {behaviour(trial, layouts=1, steps=0) for _ in range(4)}
    if len(levels) == 1:
        return [make_eval_env(args, env_id, domain) for _ in range(args.eval_episodes)]

    # Its levels come in turn whatever the seed, so each copy is moved on to the next one.
    envs = [make_eval_env(args, env_id, domain)]
    while len(envs) < args.eval_episodes:
        envs.append(deepcopy(envs[-1]))
        envs[-1].reset(seed=0)
    return envs


@torch.no_grad()
def play(agent: Agent, envs: list[gym.Env], seed: int) -> list[Episode]:
    """One whole episode in each environment, on streams that training never uses."""
    views = {}  # of the episodes that still go on
    rngs = {}
    for i, env in enumerate(envs):
        views[i], _ = env.reset(seed=derive_seed(seed, "eval layout", 0, i))
        rngs[i] = default_rng(derive_seed(seed, "eval actions", 0, i))

    ended = {}
    for _ in range(most_steps(envs[0].unwrapped)):
        live = list(views)
        outputs = agent(np.array([views[i] for i in live]))
        for i, logits in zip(live, outputs[0].cpu().numpy(), strict=True):
            action = np.argmax(logits + rngs[i].gumbel(size=len(logits)))
            views[i], _, terminated, truncated, info = envs[i].step(int(action))
            if terminated or truncated:
                ended[i] = info
                envs[i].close()
                del views[i]
        if not views:
            return [ended[i] for i in sorted(ended)]
    sys.exit("error: an episode does not end: give the environment a time limit")


def random_views(args: Args, env_id: str, count: int) -> list[Array]:
    """What a random policy sees in the original domain: the same views at each call."""
    rng = default_rng(derive_seed(args.seed, "probe actions"))
    with make_eval_env(args, env_id, "original") as env:
        view, _ = env.reset(seed=derive_seed(args.seed, "probe layout"))
        views = [view]
        while len(views) < count:
            view, _, terminated, truncated, _ = env.step(int(rng.integers(env.action_space.n)))
            if terminated or truncated:
                view, _ = env.reset()
            views.append(view)
    return views


def output_of(layer: nn.Module, agent: Agent, views: Tensor) -> Tensor:
    """What one of the agent's layers gives for these views."""
    outputs = []

    def note(_layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        outputs.append(output.float())

    with layer.register_forward_hook(note):
        agent(views)
    return torch.cat(outputs)


@torch.no_grad()
def measure(agent: Agent, views: Tensor) -> Scalars:
    """The rows of metrics.csv, at each evaluation. The views are those of a random policy."""
    hidden = output_of(agent.encoder, agent, views)  # (views, 128)
    metrics = {
        "dormant": (hidden == 0).all(0).float().mean().item(),
        "weight_norm": nn.utils.get_total_norm(agent.parameters()).item(),
    }

    tanhs = [layer for layer in agent.actor.modules() if isinstance(layer, nn.Tanh)]
    if tanhs:
        is_saturated = output_of(tanhs[0], agent, views).abs() > 0.99
        metrics["saturated"] = is_saturated.float().mean().item()
    # EDIT: a metric goes here. analyze.py draws and compares any name.
    return metrics


def log_evaluation(args: Args, agent: Agent, run: "Run") -> None:
    if args.eval_episodes == 0:
        return

    for env_id, domain in due_conditions(args, run.step):
        episodes = play(agent, make_eval_envs(args, env_id, domain), args.seed)
        mean = np.mean([episode["episode"]["r"] for episode in episodes], dtype=float)
        success = np.mean([episode["is_success"] for episode in episodes])

        log = "heldout" if env_id in args.eval_env_ids else "evals"
        run.rows[log].append([run.step, env_id, domain, len(episodes), mean, success])
        run.writer.add_scalar(f"eval/{env_id}/{domain}/return", mean, run.step)
        run.writer.add_scalar(f"eval/{env_id}/{domain}/success", success, run.step)
        if run.step == args.total_timesteps:
            tqdm.write(f"{env_id:32}  {domain:8}  return {mean:.3f}  success {success:.3f}")

    seed_libraries(derive_seed(args.seed, "metrics"))
    phases = max(1, -(-run.step // args.phase_steps))
    for env_id in schedule(args)[:phases]:
        if env_id not in run.views:
            run.views[env_id] = random_views(args, env_id, 256)
    views = np.vstack(list(run.views.values()))
    metrics = measure(agent, torch.as_tensor(views, device=device_of(agent)))
    for name, value in metrics.items():
        run.rows["metrics"].append([run.step, name, float(value)])
        run.writer.add_scalar(f"metrics/{name}", value, run.step)


def record_videos(args: Args, agent: Agent) -> None:
    for env_id, domain in conditions(args):
        film: Any = gym.wrappers.RenderCollection(make_eval_env(args, env_id, domain))
        play(agent, [film], args.seed)

        frames = map(Image.fromarray, film.frame_list)
        path = Path(args.run_dir, file_name(f"{env_id}_{domain}.gif"))
        next(frames).save(path, save_all=True, append_images=frames, duration=200, loop=0)


# ==== Fingerprint =================================================================================
SOURCE = Path(main.__code__.co_filename).read_text("utf-8-sig").encode()  # in a sweep, a snapshot
SHA256 = sha256(SOURCE).hexdigest()
CHECKSUM = b"9f1d5ce8"  # of the rest of this file. It no longer fits after an edit
IS_EDITED = zlib.crc32(SOURCE.replace(CHECKSUM, b"", 1)) != int(CHECKSUM, 16)

PACKAGES = ["torch", "torch_geometric", "gymnasium", "minigrid", "numpy"]
LIBRARIES = {*PACKAGES, "mp_ppo", "sitecustomize", "_remote_module_non_scriptable"}
LIBRARIES |= sys.stdlib_module_names


def digest(thing: object) -> str:
    return sha256(repr(thing).encode()).hexdigest()[:8]


def behaviour(env: Any, layouts: int = 64, steps: int = 6) -> str:
    """A digest of some layouts, and of what a few random steps in each change and pay."""
    seed_libraries(0)
    seen = []
    for layout in range(layouts):
        view, _ = env.reset(seed=layout)
        seen += layout_of(env.unwrapped, view)

        for action in default_rng(layout).integers(env.action_space.n, size=steps):
            view, _, terminated, truncated, _ = env.step(int(action))
            if terminated or truncated:
                break
        seen += state_of(env.unwrapped, view)
        seen.append(float(env.get_wrapper_attr("episode_returns")))
    return digest(seen)


def fingerprint(args: Args) -> dict[str, str]:
    """The behaviour of each task, unless two copies of it behave differently."""
    digests = {}
    for env_id in evaluated_ids(args):
        with make_env(args, env_id) as env, make_env(args, env_id) as twin:
            first = behaviour(env)
            digests[env_id] = first if first == behaviour(twin) else "(random)"
    return digests


@cache  # Python does not read a module again either
def digest_if_own(file: str) -> str:
    """Nothing for this script, for an installed package, or for a part of Python."""
    path = Path(file)
    if path == Path(__file__) or not path.is_file():
        return ""
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return ""
    if path.is_relative_to(Path(os.__file__).parent):
        return ""
    return digest(path.read_text("latin-1"))


def own_modules() -> set[str]:
    """A digest of each module of yours that has been imported so far."""
    digests = set()
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if file and name.partition(".")[0] not in LIBRARIES:
            digests.add(digest_if_own(file))
    return digests - {""}


# ==== Saved agents ================================================================================
def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    with refusing(f"{path} is missing or damaged"):
        config = json.loads(path.read_bytes())
        require(config["format"] == 1, f"{path} has a newer format than this script knows")
    return config


def has_trained(folder: Path) -> bool:
    """Until its first phase is saved, a run has nothing to lose and may be started anew."""
    return (folder / "config.json").exists() and read_config(folder).get("step") != 0


def saved_args(folder: Path) -> Args:
    with refusing(f"{folder} has another script's flags"):
        flags = {"norm_adv": True} | read_config(folder)["args"]  # older folders lack this one
        flags.pop("shortcuts", None)  # or have this one
        for name, value in flags.items():
            if isinstance(value, list):
                flags[name] = tuple(value)
        return Args(**flags)


def read_checkpoint(path: Path) -> dict[str, Any]:
    with refusing(f"{path} is missing or damaged"), zipfile.ZipFile(path) as archive:
        require(archive.testzip() is None, f"{path} is damaged")  # torch would not notice
        saved = torch.load(path, map_location="cpu", weights_only=True)

    if "logged" in saved:  # an older one
        saved["kept"] = {"agent": saved["agent"], "optimizer": saved["optimizer"]}
        saved["log_sizes"] = {name: sizes[0] for name, sizes in saved["logged"].items()}
    return saved


def outputs_of(agent: Agent, views: Tensor) -> Tensor:
    """Its logits and values, by which `load_agent` knows the code that trained it."""
    state = deepcopy(agent.state_dict())
    seed_libraries(0)
    outputs = agent(views.to(device_of(agent)))
    agent.load_state_dict(state)  # a pass may change buffers
    return torch.column_stack(outputs[:2]).detach().cpu()


def load_agent(run_dir: str | Path, checkpoint: str = "checkpoint.pt", check: bool = True) -> Agent:
    """The trained agent, if this code gives the outputs that it gave. Its `args` are the run's."""
    folder = Path(run_dir).expanduser()
    args = saved_args(folder)
    for env_id in evaluated_ids(args):
        full_env_id(args, env_id)  # this imports its module, which may add to the inputs

    saved = read_checkpoint(folder / checkpoint)
    agent = Agent(args, read_config(folder)["precision"]).eval()
    with refusing(f"the agent of {folder} does not fit"):
        agent.load_state_dict(saved["agent"])
    if not check:
        return agent

    if "outputs" in saved:
        outputs = outputs_of(agent, saved["views"])
        is_same = outputs.allclose(saved["outputs"], rtol=0.03, atol=0.03)
    else:  # an older checkpoint, which says only whether its script was edited
        is_same = not IS_EDITED and "edited" not in saved.get("code", [])
    require(is_same, f"other code trained {folder}, or its state is not in buffers")
    return agent


def start_from(args: Args, agent: Agent) -> dict[str, Any] | None:
    """Give a new run all that --init-from has saved of its agent. Returns that run's record."""
    if not args.init_from or has_trained(Path(args.run_dir)):
        return None
    folder = Path(args.init_from)
    source = read_config(folder)
    saved = read_checkpoint(folder / "checkpoint.pt")
    require(saved["step"] > 0, f"--init-from {folder} has trained for no step")

    with refusing(f"the agent of {folder} does not fit"):
        added, lost = agent.load_state_dict(saved["agent"], strict=False)
    require(not lost, f"the agent of {folder} does not fit: no place for {', '.join(lost)}")
    # EDIT: a check that the saved agent suits this run goes here.
    print(f"starting fresh: {', '.join(['the optimiser', *added])}")

    source["step"] = saved["step"]
    source["sha256"] = sha256((folder / "checkpoint.pt").read_bytes()).hexdigest()
    return source


# ==== Run folder ==================================================================================
LOGS = {
    "episodes": "step,phase,env_id,switched,return,length",
    "evals": "step,env_id,domain,episodes,return,success",
    "heldout": "step,env_id,domain,episodes,return,success",
    "metrics": "step,name,value",
}
NEEDS_TRUST = """this code or task is your own, or did not begin the run.
A checkpoint holds only what `main` puts in `kept`, so a scheduler or a teacher belongs there.
If all that your code remembers is in it, pass --resume-edited"""


class Run:
    """A run folder. Each phase adds its rows to the logs, and then replaces the checkpoint."""

    def __init__(self, args: Args, kept: dict[str, Any], source: dict[str, Any] | None) -> None:
        self.args = args
        self.kept = kept
        self.agent = kept["agent"]
        self.first_rates = [group["lr"] for group in kept["optimizer"].param_groups]

        self.dir = Path(args.run_dir)
        self.config = describe(args, self.agent, source)
        self.step = 0
        self.views: dict[str, list[Array]] = {}  # for `measure`, of each task met so far
        self.modules = own_modules()
        self.rows: dict[str, list[Any]] = {log: [] for log in LOGS}  # since the last checkpoint

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Start the run, or resume it. However it ends, the folder is free again afterwards."""
        with ExitStack() as stack:
            stack.enter_context(locked(self.dir))
            stack.enter_context(refusing(how_to_go_on(self.dir), KeyboardInterrupt, OSError))
            if self.args.resume and has_trained(self.dir):
                self.resume()
            else:
                self.start()
            self.save()
            print(f"{device_of(self.agent).type}, {self.agent.precision}, from step {self.step}")

            if self.args.track:
                stack.enter_context(track(self.args, self.config["wandb_id"]))
            first_lost = self.step + 1 if self.step else 0  # TensorBoard hides what a kill undid
            self.writer = stack.enter_context(SummaryWriter(str(self.dir), purge_step=first_lost))
            self.writer.add_text("hyperparameters", f"    {self.args}", self.step)
            self.bar = stack.enter_context(progress_bar(self.step, self.args.total_timesteps))

            yield
            write(self.dir / "finished", b"")

    def start(self) -> None:
        if (self.dir / "config.json").exists():
            require(not has_trained(self.dir), f"--run-dir {self.dir} is in use by another run")
        else:
            require(not any(self.dir.glob("[!.]*")), f"--run-dir {self.dir} is in use")

        self.write_config()
        write(self.dir / self.config["script"], SOURCE)
        for log, header in LOGS.items():
            write(self.dir / f"{log}.csv", f"{header}\n".encode())

    def resume(self) -> None:
        """Every check comes before the first write, so a folder that is refused stays as it is."""
        earlier = read_config(self.dir)
        saved = read_checkpoint(self.dir / "checkpoint.pt")
        self.step = saved["step"]
        self.modules.update(saved.get("modules", []))
        self.check_budget()

        edits = edits_since(earlier, self.config["fingerprint"])
        needs_trust = edits or self.modules or self.config["edited"] or earlier.get("edited")
        require(self.args.resume_edited or not needs_trust, NEEDS_TRUST)
        self.config |= earlier | {"args": asdict(self.args), "edits": edits}

        names = list(saved["kept"])
        require(set(names) == set(self.kept), f"this run's `kept` has {', '.join(names)}")
        for name in names:
            with refusing(f"the {name} of {self.dir} does not fit"):
                self.kept[name].load_state_dict(saved["kept"][name])
        self.agent.precision = earlier["precision"]

        logs = {log: read_log(self.dir, log, saved["log_sizes"].get(log)) for log in LOGS}
        self.config["episodes"] = logs["episodes"].count(b"\n") - 1

        (self.dir / "finished").unlink(missing_ok=True)
        for log, data in logs.items():
            write(self.dir / f"{log}.csv", data)
        if earlier["script_sha256"] != SHA256:
            write(self.dir / f"edit_{SHA256[:8]}.py", SOURCE)
        self.write_config()

    def check_budget(self) -> None:
        total = self.args.total_timesteps
        if self.step != total:
            can_grow = self.step < total and self.step % self.args.phase_steps == 0
            require(can_grow, f"{total} steps have no phase end at {self.step}")
        elif (self.dir / "finished").exists():
            print("this run is finished; tools/evaluate.py evaluates or films its agent anew")
            sys.exit(0)

    def advance(self, steps: int, episodes: list[Episode], scalars: Scalars) -> None:
        """Count a rollout's steps, and log its episodes and figures."""
        phase = self.step // self.args.phase_steps
        returns = []
        lengths = []
        for episode in episodes:
            require("episode" in episode, "what ends episodes must go inside make_env")
            returns.append(episode["episode"]["r"])
            lengths.append(episode["episode"]["l"])
            when = [self.step + episode["step"], phase]
            where = [task_of(self.args, phase), f"{episode.get('switched', 0):g}"]
            self.rows["episodes"].append([*when, *where, f"{returns[-1]:g}", lengths[-1]])
        self.step += steps

        if episodes:
            scalars["charts/episodic_return"] = np.mean(returns)
            scalars["charts/episodic_length"] = np.mean(lengths)
            self.bar.set_postfix_str(f"return {np.mean(returns):.2f}", refresh=False)
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, self.step)
        self.writer.flush()
        self.bar.update(steps)

    def save(self) -> None:
        """The checkpoint notes how long each log is, and resuming cuts off what came later."""
        self.config["episodes"] += len(self.rows["episodes"])  # so that a cut log shows
        log_sizes = {}
        for log, rows in self.rows.items():
            log_sizes[log] = append(self.dir / f"{log}.csv", rows)
            rows.clear()

        views = torch.as_tensor(np.array(random_views(self.args, task_of(self.args, 0), 32)))
        state = {"step": self.step, "code": [SHA256], "views": views}
        state["outputs"] = outputs_of(self.agent, views)
        state["agent"] = self.agent.state_dict()
        if self.args.keep_checkpoints:
            write_checkpoint(self.dir / "checkpoints" / f"{self.step}.pt", state)

        self.modules |= own_modules()
        state["modules"] = sorted(self.modules)
        state["log_sizes"] = log_sizes
        state["kept"] = {name: part.state_dict() for name, part in self.kept.items()}
        write_checkpoint(self.dir / "checkpoint.pt", state)
        self.write_config()

    def write_config(self) -> None:
        self.config["step"] = self.step
        self.config["stored"] = max(self.config["stored"], stored_bytes(self.kept))
        if self.config["stored"] > BUDGET and not (self.dir / "warning.txt").exists():
            warn_of_size(self.dir, self.kept)
        self.config["fingerprint"]["modules"] = digest(sorted(self.modules)) if self.modules else ""
        write(self.dir / "config.json", json.dumps(self.config, indent=2).encode())


def describe(args: Args, agent: Agent, source: dict[str, Any] | None) -> dict[str, Any]:
    """The config.json of a new run."""
    return {
        "format": 1,
        "encoder": ENCODER,
        "experiment": EXPERIMENT,
        "args": asdict(args),
        "program": sys.argv[0],
        "command": sys.argv[1:],
        "script": Path(__file__).name,
        "script_sha256": SHA256,
        "edited": IS_EDITED or __name__ != "__main__",  # what imports a script may patch it
        "told": re.findall(r"(?m)^ *Told: (.*)", __doc__ or ""),
        "fingerprint": fingerprint(args),
        "source": source,
        "parameters": sum(weight.numel() for weight in agent.parameters()),
        "device": device_of(agent).type,
        "precision": agent.precision,
        "versions": {name: metadata.version(name) for name in PACKAGES if name in sys.modules},
        "wandb_id": os.urandom(4).hex(),
        "episodes": 0,
        "stored": 0,
        # EDIT: more to record of a run goes here.
        "schedule": schedule(args),
    }


def edits_since(earlier: dict[str, Any], tasks: dict[str, str]) -> list[str]:
    """The digests of all the scripts and tasks that did not begin the run, but go on with it."""
    edits = {SHA256, *earlier.get("edits", [])}
    for task, first in earlier.get("fingerprint", {}).items():
        if task in tasks and tasks[task] != first[:8]:
            edits.add(tasks[task])
    return sorted(edits - {earlier["script_sha256"]})


def bytes_in(thing: Any, seen: dict[int, Any]) -> int:
    """The data that it holds, at any depth. A number counts 8, and a library's own data nothing."""
    if isinstance(thing, int | float):
        return 8
    if id(thing) in seen or type(thing) is type(sys):
        return 0
    seen[id(thing)] = thing

    if isinstance(thing, Tensor | Array | np.generic):
        return thing.nbytes
    if isinstance(thing, bytes | bytearray):
        return len(thing)

    parts = []
    if isinstance(thing, nn.Module) or not callable(thing):
        parts = gc.get_referents(thing)  # all that Python knows it to hold
    elif getattr(thing, "__module__", "") == __name__:  # a class or a function of this script
        parts = [x for name, x in vars(thing).items() if not name.startswith("__")]
    return sum(bytes_in(part, seen) for part in parts)


def sizes_of(kept: dict[str, Any]) -> Counter[str]:
    """The bytes in each part of the agent, of `kept` and of the globals, but the optimiser."""
    agent = kept["agent"]
    own = [*agent.named_children(), *agent.named_buffers(recurse=False), *vars(agent).items()]
    parts = {f"agent.{name}": x for name, x in own}
    parts |= kept
    parts |= {name: x for name, x in globals().items() if not name.startswith("__")}
    seen = {id(kept["optimizer"]): None, id(SOURCE): None}
    return Counter({name: bytes_in(part, seen) for name, part in parts.items()})


def warn_of_size(folder: Path, kept: dict[str, Any]) -> None:
    """A sweep shows this file as soon as it is there."""
    sizes = sizes_of(kept)
    largest = ", ".join(f"{name} {size:,}" for name, size in sizes.most_common(3))
    text = f"it keeps {sizes.total():,} bytes, of {BUDGET:,} allowed. The largest parts: {largest}"
    tqdm.write(f"warning: {text}", sys.stderr)
    write(folder / "warning.txt", text.encode())


def stored_bytes(kept: dict[str, Any]) -> int:
    return sizes_of(kept).total()


def track(args: Args, run_id: str) -> Any:
    import wandb
    from wandb.integration import tensorboard

    tensorboard.unpatch()  # in a notebook, an earlier run has patched it
    tensorboard.patch(save=False)  # W&B could otherwise read its own copies of the events again
    return wandb.init(
        project=args.wandb_project_name or None,
        entity=args.wandb_entity or None,
        name=Path(args.run_dir).name,
        config=asdict(args),
        id=run_id,
        resume="allow",
        allow_val_change=True,
    )


def progress_bar(step: int, total: int) -> tqdm:
    pause = 0.2 if sys.stderr.isatty() else 60  # a log file gets one redraw a minute
    return tqdm(initial=step, total=total, mininterval=pause)


# ==== Files =======================================================================================
def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text)


def locked(folder: Path) -> Any:
    """Keeps other processes out of the folder, until the `with` block ends."""
    with refusing(f"--run-dir {folder} is not writable", OSError):
        with refusing(f"another process has the .lock in {folder}", filelock.Timeout):
            return filelock.FileLock(folder / ".lock", blocking=False).acquire()


def write(path: Path, data: bytes) -> None:
    """Whenever the process dies, the file holds all of the old content or all of the new."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(".partial")
    with open(draft, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file)
    os.replace(draft, path)


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    file = io.BytesIO()
    torch.save(state, file)

    file.seek(0)
    strangers = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    require(not strangers, f"a state_dict may hold tensors and plain values, not {strangers}")
    write(path, file.getvalue())


def append(path: Path, rows: list[Any]) -> int:
    """Returns the log's new size."""
    with open(path, "a", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
        file.flush()
        os.fsync(file)
    return path.stat().st_size


def read_log(folder: Path, log: str, size: int | None) -> bytes:
    """A log as it was at the checkpoint, which noted its size."""
    path = folder / f"{log}.csv"
    header = f"{LOGS[log]}\n".encode()
    data = path.read_bytes() if path.exists() else b""
    if not size:  # an older run may not have written this log
        require(size == 0 or data in (b"", header), f"move your own {path} away")
        return header

    is_whole = data.startswith(header) and data[size - 1 : size] == b"\n"
    require(is_whole, f"{path} was changed, cut or removed: put it back")
    return data[:size]


# ==== Command line ================================================================================
MAY_CHANGE = """exp_name cuda torch_deterministic track wandb_project_name wandb_entity run_dir
    capture_video resume resume_edited keep_checkpoints eval_episodes eval_env_ids""".split()


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"error: {message}")


@contextmanager
def refusing(message: str, *errors: type[BaseException]) -> Iterator[None]:
    """Turn these errors, or any if none is named, into a short message."""
    errors = errors or (Exception,)
    try:
        yield
    except errors as error:
        sys.exit(f"error: {message}\n{error}".strip())


def how_to_go_on(folder: Path) -> str:
    words = [sys.executable, *sys.argv, "--resume", "--run-dir", str(folder)]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return f"stopped; to go on: {join(words)}"


def parse_args() -> Args:
    args = tyro.cli(Args, description=(__doc__ or "").partition("\n\n")[0])
    require(args.run_dir or not args.resume, "--resume needs --run-dir")
    folder = Path(args.run_dir).expanduser()

    if args.resume and has_trained(folder):
        return resumed_args(folder)
    if args.resume and (folder / "config.json").exists():  # it starts again, with its command
        args = tyro.cli(Args, args=read_config(folder)["command"] + sys.argv[1:])
    check_args(args)

    if not args.run_dir:
        stamp = time.strftime("%Y%m%d-%H%M%S-") + os.urandom(3).hex()  # jobs share seconds
        name = f"{schedule(args)[0]}__{args.exp_name}__{args.seed}__{stamp}"
        args.run_dir = f"runs/{file_name(name)}"
    return args


def resumed_args(folder: Path) -> Args:
    """The run's saved flags are the defaults, and those that affect learning must stay."""
    saved = saved_args(folder)
    saved.resume_edited = False
    args = tyro.cli(Args, default=saved)
    check_args(args)

    fixed = vars(saved).keys() - MAY_CHANGE
    if not args.anneal_lr:
        fixed.remove("total_timesteps")
    for name in sorted(fixed):
        value = getattr(saved, name)
        require(getattr(args, name) == value, f"this run has {name} {value}")
    return args


def limit(args: Args, names: str, low: float, high: float) -> None:
    for name in names.split():
        flag = "--" + name.replace("_", "-")
        require(low <= getattr(args, name) <= high, f"{flag} must be from {low} to {high}")


def check_args(args: Args) -> None:
    """Refuse what would train wrongly or fill the memory. Round the budgets, and complete ids."""
    limit(args, "num_envs update_epochs", 1, 10_000)
    limit(args, "num_steps", 1, 100_000)
    limit(args, "eval_episodes", 0, 10_000)
    limit(args, "phase_steps total_timesteps", args.num_envs, 10**15)
    limit(args, "num_minibatches", 1, args.num_envs * args.num_steps // 2)
    limit(args, "learning_rate clip_coef max_grad_norm norm_adv_eps", 1e-37, 1e37)
    limit(args, "seed ent_coef vf_coef", 0, 2**32 - 1)
    limit(args, "gamma gae_lambda", 0, 1)
    # EDIT: the limits of a flag go here.
    limit(args, "bonus_coef", 0, 1e37)
    limit(args, "mask_floor", 1e-37, 1e37)
    limit(args, "imitation_size imitation_batch", 1, 100_000)
    limit(args, "imitation_coef", 0, 1e37)
    limit(args, "looks surveys", 1, 1000)
    limit(args, "touch_coef", 0, 1e37)

    cells = args.num_envs * args.num_steps * args.view_size**2  # in a rollout
    require(cells <= 2e8, "--num-envs times --num-steps would fill the memory")
    require(cells / args.num_minibatches <= 4e6, "--num-minibatches is too low for the memory")
    require(not args.track or find_spec("wandb"), "--track needs a package: pip install wandb")

    args.run_dir = os.path.expanduser(args.run_dir)
    args.init_from = os.path.expanduser(args.init_from.replace("{seed}", str(args.seed)))
    args.phase_steps -= args.phase_steps % args.num_envs
    args.total_timesteps -= args.total_timesteps % args.num_envs

    check_experiment(args)
    args.eval_env_ids = tuple(full_env_id(args, env_id) for env_id in args.eval_env_ids)
    require(set(args.eval_env_ids).isdisjoint(schedule(args)), "--eval-env-ids has a trained id")
    actions = {env_id: make_env(args, env_id).action_space for env_id in evaluated_ids(args)}
    require(len(set(map(str, actions.values()))) == 1, f"all need the same actions, not {actions}")


def full_env_id(args: Args, env_id: str) -> str:
    """The id with its version and with its arguments in order, once a reset has worked."""
    name, *settings = env_id.split("@")
    if "" not in sys.path:
        sys.path.append("")  # its module may lie in the current folder

    # A wrong argument can cause any error. Without arguments, a bug keeps its traceback.
    errors = [Exception] if settings else [gym.error.Error, ModuleNotFoundError]
    with refusing(env_id, *errors), make_env(args, env_id) as env:
        env.reset(seed=0)
    actions = env.action_space
    is_discrete = isinstance(actions, gym.spaces.Discrete) and actions.start == 0
    require(is_discrete, f"the actions of {env_id} must be Discrete(n)")

    module, colon, _ = name.rpartition(":")
    return "@".join([module + colon + env.unwrapped.spec.id, *sorted(settings)])


def device_and_precision(args: Args) -> tuple[str, str]:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # more gain little, and runs side by side would fight over cores

    if args.cuda and torch.cuda.is_available():
        device = "cuda"
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for cuBLAS to repeat itself
        torch.use_deterministic_algorithms(args.torch_deterministic, warn_only=True)
        torch.backends.cudnn.allow_tf32 = False  # or convolutions would round fp32 to 19 bits
        has_bf16 = not torch.version.hip and torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        device = "cpu"
        can_tell = hasattr(torch.cpu, "get_capabilities")  # from torch 2.11 on
        has_bf16 = can_tell and torch.cpu.get_capabilities().get("avx512_bf16", False)

    if args.precision == "auto":
        return device, "bf16" if has_bf16 else "fp32"
    return device, args.precision


if __name__ == "__main__":
    main()
