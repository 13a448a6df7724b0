"""Hierarchical MP-PPO: a graph network picks a thing and an action, and the agent walks there.

    python ppo_hierarchical.py --env-ids MiniGrid-KeyCorridorS6R3-v0

The agent draws a map from its own views, and the things on that map are the nodes of a graph.
What to do is learned. Walking is programmed, and so is matching the mission's nouns to things.

The algorithm:  Settings, Experiment, Inputs, Map, Paths, Graph, Walk, Network, PPO, Training
Its support:    MiniGrid, Evaluation, Fingerprint, Saved agents, Run folder, Files, Command line

Search for "EDIT:" to find where a change goes.

It has these recipes:
- joint: all tasks at once, for the same total of steps. It is a reference, which a method can beat.
  Told: all tasks at once
"""

import csv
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
from collections import defaultdict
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
from scipy import ndimage
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

Episode = dict[str, Any]  # the info of its last step, and the "step" of the rollout at its end
Scalars = dict[str, float]  # figures to log, by name
ENCODER = "hierarchical"  # its name in config.json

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

    # >>> experiment
    env_ids: tuple[str, ...] = ("MiniGrid-KeyCorridorS6R3-v0",)
    """MiniGrid tasks, taken in turn; module:id imports your module first"""
    task_steps: tuple[int, ...] = ()
    """steps in a visit to a task, in whole phases: one value, or one for each (default: a phase)"""
    total_timesteps: int = 120_000
    """the environment's own steps to train, over all copies; rounded down to suit --num-envs"""
    # <<< experiment
    phase_steps: int = 20_000
    """steps in a phase, which ends with an evaluation and a checkpoint; rounded likewise"""
    eval_episodes: int = 32
    """episodes for each condition in an evaluation; 0 turns evaluation off"""
    eval_env_ids: tuple[str, ...] = ()
    """environments that are evaluated and never trained"""

    view_size: int = 7
    """cells along each side of the agent's view; odd"""
    features: Literal["onehot", "relational"] = "onehot"
    """relational hides types and colours from the network, which then acts alike in every look"""
    max_nodes: int = 64
    """nodes in the graph; if the map has more things, the farthest are left out with a warning"""
    edges: bool = True
    """pass messages along the edges; without them, each node sends its messages to itself"""
    rounds: int = 2
    """rounds of messages"""
    mask_floor: float = 0.01
    """a choice that seems to do nothing keeps this share of its odds"""
    explore_coef: float = 0.005
    """the reward for a choice, times the root of the number of cells that it shows first"""
    effect_coef: float = 0.02
    """the reward for the first time in an episode that an action changes a kind of thing"""

    learning_rate: float = 1e-3
    """Adam's step size"""
    anneal_lr: bool = False
    """lower it linearly to 0 over the whole run"""
    num_envs: int = 16
    """environment copies played side by side"""
    num_steps: int = 16
    """choices of each copy in a rollout"""
    gamma: float = 0.99
    """discount for each of the environment's steps, so a long walk costs more than a short one"""
    gae_lambda: float = 0.9
    """0 gives one-choice advantages, 1 gives whole returns"""
    num_minibatches: int = 2
    """gradient steps in a pass over a rollout"""
    update_epochs: int = 4
    """passes over each rollout"""
    clip_coef: float = 0.2
    """how far the probability ratio may move from 1"""
    ent_coef: float = 0.005
    """weight of the entropy bonus"""
    vf_coef: float = 1.0
    """weight of half the mean squared value error"""
    max_grad_norm: float = 0.5
    """longer gradients are scaled down to this length"""
    norm_adv: bool = True
    """standardise each minibatch's advantages"""
    norm_adv_eps: float = 0.05
    """added to their SD by --norm-adv, so that noise is not magnified"""
    # EDIT: a flag is a field with a default. Its limits go in check_agent.


# ==== Experiment ==================================================================================
# >>> experiment
EXPERIMENT = "task"
DOMAINS = ("original",)


def schedule(args: Args) -> tuple[str, ...]:
    """The environments that the phases take in turn. A visit repeats its task."""
    visits = np.resize(args.task_steps or args.phase_steps, len(args.env_ids)) // args.phase_steps
    return tuple(np.repeat(args.env_ids, visits).tolist())


class Named(gym.Wrapper):
    """Tells episodes.csv which task this copy plays."""

    def __init__(self, env: gym.Env, env_id: str) -> None:
        super().__init__(env)
        self.env_id = env_id

    def step(self, action: int) -> tuple[Array, Any, bool, bool, dict[str, Any]]:
        view, reward, terminated, truncated, info = super().step(action)
        return view, reward, terminated, truncated, info | {"env_id": self.env_id}


def make_train_env(args: Args, phase: int) -> Any:
    env_id = schedule(args)[phase % len(schedule(args))]
    return Named(make_env(args, env_id), env_id)


def make_eval_env(args: Args, env_id: str, domain: str) -> Any:
    return Navigator(make_env(args, env_id), args)  # this experiment has only the original domain


def check_experiment(args: Args) -> None:
    require(args.env_ids, "--env-ids needs at least one id")
    args.env_ids = tuple(full_env_id(args, env_id) for env_id in args.env_ids)

    is_listed = len(args.task_steps) in (0, 1, len(args.env_ids))
    require(is_listed, "--task-steps needs one value, or one for each task")
    for steps in args.task_steps:
        is_valid = steps % args.phase_steps == 0 and 1 <= steps // args.phase_steps <= 10_000
        require(is_valid, f"--task-steps {steps} must be 1 to 10,000 phases of {args.phase_steps}")

    if not (args.resume and has_trained(Path(args.run_dir))):
        due = np.resize(args.task_steps, len(args.env_ids)).sum()
        require(due <= args.total_timesteps, f"--task-steps need --total-timesteps {due} or more")


# <<< experiment
# ==== Inputs ======================================================================================
LEFT, RIGHT, FORWARD, PICK_UP, DROP = range(5)  # MiniGrid's first actions
UNSEEN = OBJECT_TO_IDX["unseen"]
EMPTY = OBJECT_TO_IDX["empty"]  # the agent knows no other ids
MOST_NOUNS = 8  # of a mission, so that a bit for each fits in a byte
MOST_WORDS = 12  # around a noun
VOCABULARY = 512  # words are known by their hash


def object_types() -> dict[str, int]:
    """The id of each kind of object, with any that an environment's module has added."""
    return {x: i for x, i in OBJECT_TO_IDX.items() if x not in {"unseen", "empty", "agent"}}


def table_sizes() -> list[int]:
    """How many ids of types, colours and states there are."""
    return [max(table.values()) + 1 for table in (OBJECT_TO_IDX, COLOR_TO_IDX, STATE_TO_IDX)]


class Mission(NamedTuple):
    named: Array  # (types, colours): bit k is set where noun k names such a thing
    words: Array  # (nouns, MOST_WORDS): the hashes of the words around each noun, and then zeros


@lru_cache(maxsize=4096)
def read_mission(text: str) -> Mission:
    """Find phrases such as "red door", "key" and "object", and the words around each."""
    colours = "|".join(map(re.escape, COLOR_TO_IDX))
    nouns = "|".join(map(re.escape, object_types()))
    parts = re.split(rf"\b(?:({colours}) )?({nouns}|object)s?\b", text.lower())
    phrases = list(zip(parts[1::3], parts[2::3], strict=True))
    gaps = [re.findall(r"\w+", gap) for gap in parts[::3]]  # before, between and after them
    if len(phrases) > MOST_NOUNS:
        warn(f"only the first {MOST_NOUNS} nouns of a mission are read", stacklevel=1)

    named = np.zeros(table_sizes()[:2], np.uint8)
    words = np.zeros((min(len(phrases), MOST_NOUNS), MOST_WORDS))
    for k, (colour, noun) in enumerate(phrases[:MOST_NOUNS]):
        rows = slice(EMPTY + 1, None) if noun == "object" else OBJECT_TO_IDX[noun]
        columns = COLOR_TO_IDX[colour] if colour else slice(None)
        named[rows, columns] |= 1 << k

        before = [f"{word} _" for word in gaps[k][-8:]]
        after = [f"_ {word}" for word in gaps[k + 1][:4]]
        for i, word in enumerate(before + after):
            words[k, i] = 1 + zlib.crc32(word.encode()) % (VOCABULARY - 1)
    return Mission(named, words)


class GridView(gym.ObservationWrapper):
    """Shows a (7, 7, 4) view, indexed [x, y]: type, colour, state, and the nouns that name it."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.name = env.unwrapped.spec.id  # type: ignore[union-attr]
        self.observation_space = gym.spaces.Box(0, 255, (args.view_size,) * 2 + (4,), np.uint8)
        self.highest = np.full((args.view_size, args.view_size, 3), table_sizes(), np.uint8) - 1

    def observation(self, obs: Any) -> Array:
        parts = obs if isinstance(obs, dict) else {"image": obs}
        image = np.asarray(parts.get("image"))
        if image.shape != self.highest.shape or image.dtype != np.uint8:
            wanted = f"--view-size needs MiniGrid's ids in the shape {self.highest.shape}"
            sys.exit(f"error: {self.name} shows {image.dtype} {image.shape}, but {wanted}")
        if np.count_nonzero(image > self.highest):
            x, y, channel = np.argwhere(image > self.highest)[0]
            table = ["OBJECT_TO_IDX", "COLOR_TO_IDX", "STATE_TO_IDX"][channel]
            sys.exit(f"error: {self.name} shows the id {image[x, y, channel]}, not in {table}")

        text = parts.get("mission", "")
        require(isinstance(text, str), "the mission must be text")
        self.reading = read_mission(text)
        nouns = self.reading.named[image[..., 0], image[..., 1], None]
        return np.concatenate([image, nouns], axis=2)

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


# ==== Map =========================================================================================
AHEAD = [(0, -1), (1, 0), (0, 1), (-1, 0)]  # for each heading. North is where the agent first faced
CONTRADICTION = 10  # how much more it counts if terrain has moved than if a thing has


class Pose(NamedTuple):
    x: int
    y: int
    heading: int

    def after(self, move: int) -> "Pose":
        if move == FORWARD:
            dx, dy = AHEAD[self.heading]
            return Pose(self.x + dx, self.y + dy, self.heading)
        return Pose(self.x, self.y, (self.heading + (1 if move == RIGHT else -1)) % 4)


def packed(view: Array) -> Array:
    """A cell's four bytes as one number, its look. That of an unseen cell is 0."""
    return view.view("<u4")[..., 0]


def unpacked(looks: Array) -> Array:
    return looks[..., None].view(np.uint8)


def type_and_state(look: int) -> tuple[int, int]:
    kind, _, state, _ = int(look).to_bytes(4, "little")
    return kind, state


class Map:
    """What was last seen in each cell. The agent works out its pose from its moves and views."""

    def __init__(self, view: Array) -> None:
        self.side = len(view)
        self.margin = self.side + 1  # so that any view after the next move lies inside
        self.looks = np.zeros((2 * self.margin + 1,) * 2, "<u4")
        self.idle = np.zeros_like(self.looks)  # a bit for each action that did nothing there
        self.worked = np.zeros_like(self.looks)  # and for each that changed something
        self.faced = np.zeros_like(self.looks)  # the step at which it was last faced

        self.start = self.pose = Pose(self.margin, self.margin, 0)
        self.steps = 0
        self.passes = np.zeros(table_sizes()[::2])  # by type and state: steps onto it, less bumps
        self.passes[EMPTY] = np.inf
        self.can_shut = np.zeros(len(self.passes), bool)  # by type
        self.looks[self.pose[:2]] = EMPTY
        self.draw(view)

    def window(self, pose: Pose) -> Array:
        """The part of the map that a view from this pose covers, turned as that view is."""
        far = self.side - 1
        cells = self.looks[pose.x - far : pose.x + far + 1, pose.y - far : pose.y + far + 1]
        if pose.heading % 2:
            cells = cells.T[:, ::-1]
        if pose.heading >= 2:
            cells = cells[::-1, ::-1]
        return cells[far // 2 : -far // 2, : self.side]

    def surroundings(self, view: Array) -> Array:
        looks = packed(view).copy()
        looks[self.side // 2, -1] = UNSEEN  # the view shows there what the agent carries
        return looks

    def draw(self, view: Array) -> None:
        looks = self.surroundings(view)
        np.copyto(self.window(self.pose), looks, where=looks != UNSEEN)
        self.carried = int(packed(view)[self.side // 2, -1])
        self.steps += 1
        self.faced[self.front()] = self.steps

    def front(self) -> tuple[int, int]:
        return self.pose.after(FORWARD)[:2]

    def can_enter(self, cell: tuple[int, int]) -> bool:
        return self.passes[type_and_state(self.looks[cell])] > 0

    def expect_openings(self) -> None:
        """A type that has been seen in a state above 0 is worth a try in state 0, as a door is."""
        ids = unpacked(self.looks.ravel())
        types = ids[ids[:, 2] > 0, 0]
        self.passes[types[~self.can_shut[types]], 0] += 2
        self.can_shut[types] = True

    def terrain(self) -> Array:
        """The looks of which three lie in a row somewhere, such as walls and rivers of lava."""
        found = []
        for rows in self.looks, self.looks.T:
            middle = rows[1:-1]
            found.append(middle[(middle > EMPTY) & (middle == rows[:-2]) & (middle == rows[2:])])
        return np.array(list(set(np.concatenate(found).tolist())))

    def conflicts(self, view: Array, pose: Pose) -> int:
        """How badly the view fits the map, if it was seen from this pose."""
        old = self.window(pose)
        new = self.surroundings(view)
        differs = (old != new) & np.logical_and(old, new)
        if not np.count_nonzero(differs):
            return 0
        is_terrain = np.stack([old[differs], new[differs]])[..., None] == self.terrain()
        return np.where(is_terrain.any((0, 2)), CONTRADICTION, 1).sum()

    def follow(self, action: int, view: Array) -> None:
        """Take the pose that the action should give, unless another fits the view much better."""
        pose = self.pose
        is_blocked = action == FORWARD and not self.can_enter(self.front())
        expected = pose if action > FORWARD or is_blocked else pose.after(action)
        self.pose = expected

        if self.conflicts(view, expected) >= (1 if is_blocked else CONTRADICTION):
            doubts = {
                x: CONTRADICTION - 1 for x in [pose, *map(pose.after, (LEFT, RIGHT, FORWARD))]
            }
            doubts[expected] = 0
            if is_blocked:  # only trying shows what can be walked on
                doubts[pose.after(FORWARD)] = 1
            self.pose = min(doubts, key=lambda x: (doubts[x] + self.conflicts(view, x), x == pose))

        if action == FORWARD:
            ahead = pose.after(FORWARD)
            self.passes[type_and_state(self.looks[ahead[:2]])] += 1 if self.pose == ahead else -1
        self.grow()
        self.draw(view)

    def grow(self) -> None:
        x, y, heading = self.pose
        width, height = self.looks.shape
        if min(x, y, width - 1 - x, height - 1 - y) >= self.margin:
            return
        west, east, north, south = (
            4 * (z < self.margin) for z in (x, width - 1 - x, y, height - 1 - y)
        )
        for name in "looks", "idle", "worked", "faced":
            setattr(self, name, np.pad(getattr(self, name), [(west, east), (north, south)]))
        self.pose = Pose(x + west, y + north, heading)
        self.start = Pose(self.start.x + west, self.start.y + north, 0)


def check_moves(args: Args, env_id: str) -> None:
    """Each move must give the view that the map expects more often than one that contradicts it."""
    problem = f"""in {env_id}, actions 0, 1 and 2 do not turn left, turn right and step forward.
The solver learns its moves: python tools/recipe.py make solver ppo_gnn_task.py --without map"""
    votes = [0, 0, 0]
    with make_env(args, env_id) as env:
        require(env.action_space.n >= 3, problem)
        view, _ = env.reset(seed=0)
        for move in default_rng(0).integers(3, size=300).tolist():
            before = Map(view)
            view, _, terminated, truncated, _ = env.step(move)
            if terminated or truncated:
                view, _ = env.reset()
            elif move != FORWARD or before.can_enter(before.front()):
                if before.conflicts(view, before.pose.after(move)) >= CONTRADICTION:
                    votes[move] -= 1
                elif before.conflicts(view, before.pose) >= CONTRADICTION:
                    votes[move] += 1
    require(min(votes) >= 0, problem)


# ==== Paths =======================================================================================
@lru_cache(maxsize=64)
def pose_graph(width: int, height: int) -> tuple[Array, Array, csr_array]:
    """Each heading's step in cells, the poses that face each cell, and each pose's three moves."""
    strides = np.array([dx * height + dy for dx, dy in AHEAD])
    poses = np.arange(4 * width * height).reshape(-1, 4)  # a pose's number is 4 * cell + heading
    behind = (poses - 4 * strides).T % poses.size

    left = np.roll(poses, 1, axis=1)
    right = np.roll(poses, -1, axis=1)
    targets = np.stack([left, right, poses], axis=2).ravel().astype(np.int32)
    firsts = np.arange(0, len(targets) + 1, 3, dtype=np.int32)
    return strides, behind.copy(), csr_array((np.ones(len(targets)), targets, firsts))


class Paths:
    """The shortest way to face each cell of a map. Cells are numbered, row after row."""

    def __init__(self, known: Map) -> None:
        self.strides, behind, graph = pose_graph(*known.looks.shape)
        ids = unpacked(known.looks.ravel())
        self.here = known.pose.x * known.looks.shape[1] + known.pose.y

        free = np.flatnonzero((known.passes > 0)[ids[:, 0], ids[:, 2]])
        forward = graph.indices[FORWARD::3].reshape(-1, 4)
        forward[:] = 0  # a move that is blocked leads to a far corner, which is never seen
        forward[free[:, None] - self.strides, range(4)] = 4 * free[:, None] + range(4)

        first = 4 * self.here + known.pose.heading
        steps, self.previous = dijkstra(graph, indices=first, return_predecessors=True)
        steps[:4] = np.inf  # that corner

        # An agent faces a cell from the one behind it. Where there is no way, it takes infinity.
        self.by_heading = steps[behind]  # (headings, cells)
        self.steps = self.by_heading.min(0)

    def moves_to_face(self, cell: int) -> list[int]:
        heading = self.by_heading[:, cell].argmin()
        pose = 4 * (cell - self.strides[heading]) + heading
        moves = []
        while (before := self.previous[pose]) >= 0:
            turn = (pose - before) % 4
            moves.append([FORWARD, RIGHT, None, LEFT][turn])
            pose = before
        return moves[::-1]

    def nearest_first(self, cells: Array) -> Array:
        return cells[self.steps[cells].argsort(stable=True)]


# ==== Graph =======================================================================================
# A graph is an array with a row for each node, and then rows of zeros. These are its columns.
ROLE = 0
IDS = slice(1, 5)  # type, colour, state and nouns, as in a view
PLACE = slice(5, 7)  # (x, y) from the start
WORDS = slice(7, 7 + MOST_WORDS)
FACTS = slice(7 + MOST_WORDS, None)  # see `facts_of`
NO_NODE, SELF, THING, FRONTIER, NOUN = range(5)  # the roles
MOST_FRONTIERS = 6


def first_of_each(labels: Array) -> list[int]:
    listed = labels.tolist()
    return [listed.index(label) for label in dict.fromkeys(listed)]


def things_on(known: Map, paths: Paths, terrain: Array) -> Array:
    """Each cell that holds something, nearest first. Of a terrain, only the nearest counts."""
    cells = paths.nearest_first(np.flatnonzero(known.looks > EMPTY))
    looks = known.looks.flat[cells]
    is_node = (looks[:, None] != terrain).all(1)
    is_node[first_of_each(looks)] = True
    return cells[is_node]


def frontiers_on(known: Map, paths: Paths) -> tuple[Array, Array]:
    """The nearest cell and the size of each stretch of unseen cells that the agent can face."""
    is_frontier = (known.looks == UNSEEN) & (paths.steps < np.inf).reshape(known.looks.shape)
    cells = paths.nearest_first(np.flatnonzero(is_frontier))
    if len(cells) == 0:
        return cells, cells

    stretches = ndimage.label(is_frontier, np.ones((3, 3)))[0].flat[cells]
    nearest = first_of_each(stretches)[:MOST_FRONTIERS]
    return cells[nearest], np.bincount(stretches)[stretches[nearest]]


def facts_of(known: Map, paths: Paths, cells: Array, sizes: Array, actions: int) -> Array:
    """What the network is told of the nodes that have a cell, apart from their ids."""
    steps = paths.steps[cells]
    steps[0] = 0  # the agent itself
    is_reachable = steps < np.inf
    faced = known.faced.flat[cells]
    faced_since = (faced > faced[:, None]).sum(1)  # how many of the others
    bits = 1 << np.arange(actions)

    facts = [
        is_reachable,
        np.where(is_reachable, np.minimum(steps, 60) / 15, 0),
        3 / (3 + steps),
        np.minimum(sizes, 8) / 4,
        faced > 0,
        (faced > 0) / (1 + faced_since),
        known.idle.flat[cells][:, None] & bits > 0,
        known.worked.flat[cells][:, None] & bits > 0,
    ]
    return np.column_stack(facts)


# ==== Walk ========================================================================================
class Navigator(gym.Wrapper):
    """Shows the map as a graph. A step is a choice: walk to a node, and do an action there."""

    def __init__(self, env: Any, args: Args) -> None:
        super().__init__(env)
        self.args = args
        self.actions = int(env.action_space.n)
        self.action_space = gym.spaces.Discrete(args.max_nodes * self.actions)
        self.shape = (args.max_nodes, FACTS.start + 6 + 2 * self.actions)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.shape, np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, Any]:
        view, info = self.env.reset(seed=seed, options=options)
        self.known = Map(view)
        self.effects: set[tuple[int, int]] = set()  # each action and look that it has changed
        return self.graph(), info

    def graph(self) -> Array:
        """The agent comes first, then things, frontiers, and the mission's nouns."""
        known = self.known
        known.expect_openings()
        self.paths = Paths(known)
        terrain = known.terrain()
        things = things_on(known, self.paths, terrain)
        frontiers, lengths = frontiers_on(known, self.paths)
        words = self.env.get_wrapper_attr("reading").words
        room = self.args.max_nodes - 1 - len(frontiers) - len(words)
        if len(things) > room:
            warn("the map's farthest things are left out: raise --max-nodes", stacklevel=1)
            things = things[:room]

        self.cells = np.concatenate([[self.paths.here], things, frontiers])
        looks = known.looks.flat[self.cells]
        looks[0] = known.carried
        is_terrain = (known.looks.flat[things][:, None] == terrain).any(1)
        self.loose_things = things[~is_terrain]
        sizes = np.concatenate([[0], 8 * is_terrain, lengths])

        graph = np.zeros(self.shape, np.float32)
        roles = np.repeat([SELF, THING, FRONTIER, NOUN], [1, len(things), len(lengths), len(words)])
        graph[: len(roles), ROLE] = roles
        placed = graph[: len(self.cells)]
        placed[:, IDS] = unpacked(looks)
        placed[:, PLACE] = np.column_stack(np.divmod(self.cells, known.looks.shape[1]))
        placed[:, PLACE] -= known.start[:2]
        placed[:, FACTS] = facts_of(known, self.paths, self.cells, sizes, self.actions)
        nouns = graph[len(self.cells) : len(roles)]
        nouns[:, IDS.stop - 1] = 1 << np.arange(len(words))
        nouns[:, WORDS] = words
        return graph

    def place_to_drop(self, node: int) -> int | None:
        """The nearest empty cell beside that thing. For the agent's own node, one beside none."""
        paths = self.paths
        is_free = (self.known.looks.ravel() == EMPTY) & (paths.steps < np.inf)
        if node == 0:
            is_free[self.loose_things[:, None] + paths.strides] = False
            cells = np.flatnonzero(is_free)
        else:
            beside = self.cells[node] + paths.strides
            cells = beside[is_free[beside]]
        return paths.nearest_first(cells)[0] if len(cells) else None

    def goal_of(self, node: int, action: int) -> int | None:
        """The cell to face before the action, or None to do it on the spot."""
        if action == DROP and self.known.carried != EMPTY:
            return self.place_to_drop(node)
        return self.cells[node] if node > 0 else None

    def plan(self, node: int, action: int) -> Iterator[int]:
        """The environment's actions for a choice, one at a time. News from the map may end it."""
        known = self.known
        goal = self.goal_of(node, action)
        if goal is None:
            yield from self.attempt(action, node)
            return

        look = known.looks.flat[goal]
        x, y = np.subtract(divmod(goal, known.looks.shape[1]), known.start[:2])
        for move in self.paths.moves_to_face(goal):
            if move == FORWARD and not known.can_enter(known.front()):
                return  # something has moved into the way
            expected = known.pose.after(move).heading
            yield move
            has_changed = known.looks[known.start.x + x, known.start.y + y] != look
            if has_changed or known.pose.heading != expected:
                return
        if known.front() == (known.start.x + x, known.start.y + y):
            yield from self.attempt(action, node)

    def attempt(self, action: int, node: int) -> Iterator[int]:
        """Do the action, and note on the map whether it changed anything."""
        known = self.known
        before = (known.pose, known.carried, int(known.looks[known.front()]))
        yield action
        self.had_effect = before != (known.pose, known.carried, known.looks[known.front()])
        if not self.had_effect:
            known.idle[known.front() if node else known.pose[:2]] |= 1 << action
        elif action > FORWARD:
            known.idle[:] = 0  # what failed may work now
            known.worked[known.front()] |= 1 << action
            self.effects.add((action, before[2]))

    def step(self, choice: int, most: float = np.inf) -> tuple[Array, float, bool, bool, Any]:
        """Takes at most so many of the environment's steps. The reward is their discounted sum."""
        node, action = divmod(choice, self.actions)
        if node >= len(self.cells) or self.paths.steps[self.cells[node]] == np.inf:
            node = 0  # only a random policy makes such a choice
        self.had_effect = True  # unless the action itself is reached, and has none
        cells = np.count_nonzero(self.known.looks)
        effects = len(self.effects)

        total = 0.0
        steps = 0
        for move in self.plan(node, action):
            if steps == most:
                break
            view, reward, terminated, truncated, info = self.env.step(move)
            self.known.follow(move, view)
            total += self.args.gamma**steps * float(reward)
            steps += 1
            if terminated or truncated:
                break

        bonus = self.args.explore_coef * (np.count_nonzero(self.known.looks) - cells) ** 0.5
        bonus += self.args.effect_coef * (len(self.effects) - effects)
        info = info | {"steps": steps, "bonus": bonus, "had_effect": self.had_effect}
        return self.graph(), total, terminated, truncated, info


# ==== Network =====================================================================================
WIDTH = 64  # numbers in a node
MESSAGE = 16  # numbers in a message
EDGE_KINDS = 4


def edges_of(graphs: Tensor) -> Tensor:
    """(batch, kinds, nodes, nodes): same type, same colour, touching, and names or is named."""
    kind, colour, _, nouns = graphs[..., IDS].byte().unbind(2)
    x, y = graphs[..., PLACE].unbind(2)
    is_noun = graphs[..., ROLE] == NOUN
    others = ~torch.eye(graphs.shape[1], dtype=torch.bool, device=graphs.device)
    are_things = (kind[:, None] > EMPTY) & (kind[..., None] > EMPTY) & others

    same_type = are_things & (kind[:, None] == kind[..., None])
    same_colour = are_things & (colour[:, None] == colour[..., None])
    gaps = (x[:, None] - x[..., None]).abs() + (y[:, None] - y[..., None]).abs()
    touching = are_things & (gaps <= 1)
    names = (nouns[:, None] & nouns[..., None] > 0) & (is_noun[:, None] != is_noun[..., None])
    return torch.stack([same_type, same_colour, touching, names], dim=1).float()


def features_of(graphs: Tensor, edges: Tensor, features: str) -> Tensor:
    """(batch, nodes, features): what a node is, and how it relates to the agent and the mission."""
    kind, colour, state, nouns = graphs[..., IDS, None].long().unbind(2)
    types, colours, states = (torch.arange(n, device=graphs.device) for n in table_sizes())
    is_thing = kind > EMPTY
    parts = [
        graphs[..., ROLE, None] == torch.arange(SELF, NOUN + 1, device=graphs.device),
        (state == states) & is_thing,
        nouns >> torch.arange(MOST_NOUNS, device=graphs.device) & 1,
        graphs[..., PLACE].sign(),
        graphs[..., FACTS],
        is_thing[:, :1].expand_as(is_thing),  # whether the agent carries something
        edges[:, :2, 0].mT,  # whether that has this node's type, and its colour
        is_thing / (1 + edges[:, :3].sum(3).mT),  # how few share its type or colour, or touch it
    ]
    if features == "onehot":
        parts += [kind == types, (colour == colours) & is_thing]
    return torch.cat([part.float() for part in parts], dim=2)


def summary_of(nodes: Tensor, is_node: Tensor) -> Tensor:
    """(batch, 2 * WIDTH): the agent's own node, and the largest value of each unit."""
    return torch.cat([nodes[:, 0], (nodes * is_node).max(1).values], dim=1)


class Messages(nn.Module):
    """A node's own numbers, and the mean of its neighbours' for each kind of edge: an R-GCN."""

    def __init__(self) -> None:
        super().__init__()
        self.send = nn.Linear(WIDTH, EDGE_KINDS * MESSAGE, bias=False)
        self.receive = nn.Linear(WIDTH + EDGE_KINDS * MESSAGE, WIDTH)

    def forward(self, nodes: Tensor, shares: Tensor) -> Tensor:
        sent = self.send(nodes).unflatten(2, (EDGE_KINDS, MESSAGE)).transpose(1, 2)
        received = (shares @ sent).transpose(1, 2).flatten(2)  # (batch, nodes, kinds * MESSAGE)
        return self.receive(torch.cat([nodes, received], dim=2))


class Encoder(nn.Module):
    """In each round a node hears from its neighbours, and a summary of the whole graph."""

    def __init__(self, args: Args, features: int) -> None:
        super().__init__()
        self.has_edges = args.edges
        self.first = nn.Linear(features, WIDTH)
        self.words = nn.Embedding(VOCABULARY, WIDTH, padding_idx=0)
        nn.init.normal_(self.first.weight, std=0.4)
        self.words.weight.data *= 0.1

        rounds = range(args.rounds)
        self.messages = nn.ModuleList(Messages() for _ in rounds)
        self.broadcasts = nn.ModuleList(nn.Linear(2 * WIDTH, WIDTH) for _ in rounds)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in rounds)

    def forward(self, graphs: Tensor, features: Tensor, edges: Tensor) -> Tensor:
        is_node = graphs[..., ROLE, None] != NO_NODE
        is_noun = graphs[..., ROLE] == NOUN
        nodes = self.first(features).float()
        nodes[is_noun] += self.words(graphs[is_noun][:, WORDS].long()).sum(1)
        nodes = nodes.relu()

        if not self.has_edges:
            edges = torch.eye(nodes.shape[1], device=nodes.device)
        shares = edges / edges.sum(-1, keepdim=True).clamp(min=1)
        for messages, broadcast, norm in zip(
            self.messages, self.broadcasts, self.norms, strict=True
        ):
            news = messages(nodes, shares) + broadcast(summary_of(nodes, is_node))[:, None]
            nodes = norm(nodes + news).relu()
        return nodes  # (batch, nodes, WIDTH)


class Agent(nn.Module):
    """Scores each action at each node. A small network of its own guesses which do nothing."""

    def __init__(self, args: Args, precision: str = "fp32") -> None:
        super().__init__()
        self.args = args
        self.precision = precision
        with Navigator(make_env(args, schedule(args)[0]), args) as env:
            self.actions = env.actions
            blank = torch.zeros(1, *env.shape)
        features = features_of(blank, edges_of(blank), args.features).shape[2]

        self.encoder = Encoder(args, features)
        self.actor = nn.Linear(WIDTH, self.actions)
        self.critic = nn.Sequential(nn.Linear(2 * WIDTH, 64), nn.Tanh(), nn.Linear(64, 1))
        self.effects = nn.Sequential(
            nn.Linear(features, 32), nn.ReLU(), nn.Linear(32, self.actions)
        )
        self.actor.weight.data *= 0.05  # starts nearly uniform
        self.critic.get_parameter("2.weight").data *= 0.1
        self.usual_bonus = nn.Buffer(torch.zeros(1))  # for each of the environment's steps
        # EDIT: state that outlives a phase goes in an nn.Buffer, and so into the checkpoint.

    def allowed(self, graphs: Tensor) -> Tensor:
        """(batch, nodes, actions). The agent may do anything; to a frontier it can only walk."""
        role = graphs[..., ROLE, None]
        action = torch.arange(self.actions, device=graphs.device)
        is_reachable = graphs[..., FACTS.start, None] > 0
        at_things = (role == THING) & is_reachable & (action >= FORWARD)
        return (role == SELF) | at_things | (role == FRONTIER) & (action == FORWARD)

    def forward(self, views: Tensor | Array) -> tuple[Tensor, Tensor, Tensor]:
        """Graphs -> logits (batch, choices), values, and each choice's log-odds of an effect."""
        graphs = torch.as_tensor(views, device=device_of(self))
        used = int(graphs[..., ROLE].count_nonzero(1).max())
        graphs = graphs[:, :used]
        edges = edges_of(graphs)
        features = features_of(graphs, edges, self.args.features)
        with torch.autocast(graphs.device.type, torch.bfloat16, self.precision == "bf16"):
            nodes = self.encoder(graphs, features, edges).float()

        effects = 4 * self.effects(features) + 1  # 4: to learn faster
        logits = self.actor(nodes) + (effects.detach().sigmoid() + self.args.mask_floor).log()
        logits = logits.where(self.allowed(graphs), -1e4).flatten(1)
        unused = self.args.max_nodes * self.actions - logits.shape[1]
        logits = nn.functional.pad(logits, (0, unused), value=-1e4)

        values = self.critic(summary_of(nodes, graphs[..., ROLE, None] != NO_NODE))
        return logits, values.squeeze(1), effects.flatten(1)


def device_of(agent: nn.Module) -> torch.device:
    return next(agent.parameters()).device


# ==== PPO =========================================================================================
class Rollout(NamedTuple):  # a whole one, or a minibatch of it, with a row for each choice
    views: Tensor
    actions: Tensor
    log_probs: Tensor
    had_effect: Tensor
    advantages: Tensor
    returns: Tensor


@torch.no_grad()
def collect_rollout(
    args: Args, agent: Agent, envs: list[Navigator], views: list[Array], most: int, rng: Generator
) -> tuple[Rollout, list[Episode], int]:
    """Make --num-steps choices in each environment, or take `most` steps in all, from `views`."""
    rows: dict[str, list[Any]] = defaultdict(list)  # the copies take turns, so a rollout may be cut
    usual_bonus = agent.usual_bonus.item()
    episodes = []
    steps = 0
    for turn in range(args.num_steps * len(envs)):
        i = turn % len(envs)
        if i == 0:
            logits, values, _ = agent(np.array(views))
            log_policy = logits.log_softmax(1).cpu().numpy()
            choices = (log_policy + rng.gumbel(size=log_policy.shape)).argmax(1)
            rows["values"] += values.tolist()
        rows["views"].append(views[i])
        rows["actions"].append(choices[i])
        rows["log_probs"].append(log_policy[i, choices[i]])

        views[i], reward, terminated, truncated, info = envs[i].step(int(choices[i]), most - steps)
        steps += info["steps"]
        # EDIT: a reward bonus goes here. Logged returns stay the environment's own.
        bonus = info["bonus"] - usual_bonus * info["steps"]  # so that staying alive earns nothing
        usual_bonus += bonus / 2000

        rows["next_views"].append(views[i])
        rows["rewards"].append(reward + bonus)
        rows["discounts"].append(0 if terminated else args.gamma ** info["steps"])
        rows["ended"].append(terminated or truncated)
        rows["had_effect"].append(info["had_effect"])
        if terminated or truncated:
            episodes.append(info | {"step": steps})
            views[i], _ = envs[i].reset()
        if steps == most:
            break
    agent.usual_bonus.fill_(usual_bonus)

    arrays = {name: np.array(column[: turn + 1]) for name, column in rows.items()}
    next_values = agent(arrays["next_views"])[1].cpu().numpy()
    arrays["advantages"] = gae(args, arrays, next_values)
    arrays["returns"] = arrays["advantages"] + arrays["values"].astype(np.float32)
    columns = [torch.as_tensor(arrays[name], device=device_of(agent)) for name in Rollout._fields]
    return Rollout(*columns), episodes, steps


def gae(args: Args, rows: dict[str, Array], next_values: Array) -> Array:
    """A choice of k steps discounts its future by gamma^k. Any end of an episode cuts the sum."""
    advantages = rows["rewards"] + rows["discounts"] * next_values - rows["values"]
    carried = rows["discounts"] * args.gae_lambda * ~rows["ended"]
    for row in reversed(range(len(advantages) - args.num_envs)):
        advantages[row] += carried[row] * advantages[row + args.num_envs]  # that copy's next choice
    return advantages.astype(np.float32)


def ppo_loss(args: Args, agent: Agent, batch: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss on a minibatch, and the figures to log under losses/."""
    logits, values, effects = agent(batch.views)
    log_policy = logits.log_softmax(1)
    log_probs = log_policy.gather(1, batch.actions[:, None]).squeeze(1)
    log_ratio = log_probs - batch.log_probs
    ratio = log_ratio.exp()  # the choice's probability now, over that when it was played

    advantages = batch.advantages
    if args.norm_adv:
        spread = advantages.std() if len(advantages) > 1 else 0
        advantages = (advantages - advantages.mean()) / (spread + args.norm_adv_eps)

    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * advantages, clipped * advantages).mean()
    value_loss = 0.5 * (values - batch.returns).square().mean()
    entropy = -(log_policy.exp() * log_policy).sum(1).mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy

    guesses = effects.gather(1, batch.actions[:, None]).squeeze(1)
    effect_loss = nn.functional.binary_cross_entropy_with_logits(guesses, batch.had_effect.float())
    loss = loss + effect_loss

    stats = {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "effect_loss": effect_loss,
        "old_approx_kl": -log_ratio.mean(),
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clipfrac": (ratio != clipped).float().mean(),
    }
    # EDIT: an extra loss goes here.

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
    return schedule(args)[0]  # always the same, so nothing takes a new phase for a switch


def train_phase(args: Args, agent: Agent, optimizer: Optimizer, run: "Run") -> None:
    """All chance starts anew from (seed, phase), so a checkpoint needs no environment."""
    phase = run.step // args.phase_steps
    end = min(run.step + args.phase_steps, args.total_timesteps)
    seed_libraries(derive_seed(args.seed, "torch", phase))
    rng = default_rng(derive_seed(args.seed, "actions and minibatches", phase))

    phases = [phase + i * len(schedule(args)) // args.num_envs for i in range(args.num_envs)]
    envs = [make_train_env(args, x) for x in phases]
    envs = [Navigator(env, args) for env in envs]
    seeds = [derive_seed(args.seed, "layout", phase, i) for i in range(args.num_envs)]
    views = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
    # EDIT: an action at a switch goes here, if `task_of` this phase and of the last one differ.

    while run.step < end:
        started = time.perf_counter()
        if args.anneal_lr:
            for group, rate in zip(optimizer.param_groups, run.first_rates, strict=True):
                group["lr"] = rate * (1 - run.step / args.total_timesteps)
        batch, episodes, steps = collect_rollout(args, agent, envs, views, end - run.step, rng)
        # EDIT: what uses a rollout before the update goes here.
        scalars = update(args, agent, optimizer, batch, rng)
        # EDIT: what follows each update goes here, such as a scheduler's step.

        scalars["charts/learning_rate"] = optimizer.param_groups[0]["lr"]
        scalars["charts/SPS"] = steps / (time.perf_counter() - started)
        run.advance(steps, episodes, scalars)
    # EDIT: what must be kept of this phase goes here, before its evaluation and checkpoint.
    for env in envs:
        env.close()


def check_agent(args: Args) -> None:
    limit(args, "max_nodes", 1 + MOST_FRONTIERS + MOST_NOUNS + 1, 1000)
    limit(args, "rounds", 0, 100)
    limit(args, "mask_floor", 1e-37, 1e37)
    limit(args, "explore_coef effect_coef", 0, 1e37)
    nodes = args.num_envs * args.num_steps * args.max_nodes
    require(nodes <= 2e6, "--num-envs times --num-steps would fill the memory")
    for env_id in evaluated_ids(args):
        check_moves(args, env_id)


def main() -> None:
    args = parse_args()
    check_agent(args)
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

    for env_id, domain in conditions(args):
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
    tasks = dict.fromkeys(schedule(args))
    views = np.vstack([random_views(args, env_id, 256) for env_id in tasks])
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
CHECKSUM = b"3913ab06"  # of the rest of this file. It no longer fits after an edit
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
            where = [episode["env_id"], f"{episode.get('switched', 0):g}"]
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
        "joint": True,
    }


def edits_since(earlier: dict[str, Any], tasks: dict[str, str]) -> list[str]:
    """The digests of all the scripts and tasks that did not begin the run, but go on with it."""
    edits = {SHA256, *earlier.get("edits", [])}
    for task, first in earlier.get("fingerprint", {}).items():
        if task in tasks and tasks[task] != first[:8]:
            edits.add(tasks[task])
    return sorted(edits - {earlier["script_sha256"]})


def stored_bytes(kept: dict[str, Any]) -> int:
    """What the method remembers, apart from its optimiser."""
    total = 0
    for name in kept.keys() - {"optimizer"}:
        values = kept[name].state_dict().values()
        total += sum(value.nbytes for value in values if isinstance(value, Tensor))
    return total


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
