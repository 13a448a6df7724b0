# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.13", "gymnasium>=1.4", "minigrid>=3.3", "numpy>=2",
#                 "tyro>=1.0", "tensorboard>=2.20", "tqdm>=4.66", "pillow>=10", "filelock>=3.12"]
# ///
"""PPO with a CNN encoder (the baseline) on MiniGrid tasks that take turns, one phase each.

`python ppo_cnn_task.py --seed 3` writes its settings, CSV logs, TensorBoard events and a checkpoint under runs/.
Tables and equations are the paper's: Mathematics 2025, 13(16), 2542. Its three siblings differ only in marked blocks.
"""

import difflib
import hashlib
import json
import math
import os
import re
import shlex
import sys
import time
import zipfile
import zlib
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from importlib import import_module, metadata, util
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX
from minigrid.core.grid import Grid
from minigrid.core.world_object import Wall
from numpy import ndarray as Array
from numpy.random import Generator
from PIL import Image
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

# >>> encoder
# <<< encoder

# ==== Settings ========================================================================================================
SCRIPT, SOURCE = Path(__file__), Path(__file__).read_bytes()
SHA256 = hashlib.sha256(SOURCE).hexdigest()
TYPES = {name: OBJECT_TO_IDX[name] for name in ("wall", "floor", "door", "key", "ball", "box", "goal", "lava")}


@dataclass
class Args:
    exp_name: str = SCRIPT.stem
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
    env_ids: tuple[str, ...] = ("MiniGrid-Empty-8x8-v0", "MiniGrid-GoToDoor-8x8-v0", "MiniGrid-GoToObject-8x8-N2-v0")
    """MiniGrid tasks, taken in turn for one phase each"""
    total_timesteps: int = 1_400_000
    """steps to train, over all environment copies together"""
    # <<< experiment
    # >>> encoder
    # <<< encoder
    features: Literal["ids", "onehot", "relational"] = "ids"
    """how a cell is described; relational is blind to one-to-one relabelling"""
    observe_mission: bool = False
    """add a plane that marks the objects which the mission names"""
    phase_steps: int = 14_000
    """steps in a phase, which ends with an evaluation and a checkpoint"""
    eval_episodes: int = 32
    """episodes for each condition in an evaluation; 0 turns evaluation off"""
    learning_rate: float = 5e-4
    """Adam's step size"""
    anneal_lr: bool = False
    """lower it linearly to 0 over the whole run, so that late phases learn slowly"""
    num_envs: int = 8
    """environment copies played side by side"""
    num_steps: int = 125
    """steps of each copy in a rollout"""
    gamma: float = 0.99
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
    """weight of the value loss, which is half the mean squared error"""
    max_grad_norm: float = 0.5
    """longer gradients are scaled down to this length"""


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"error: {message}")


def full_env_id(flag: str, env_id: str) -> str:
    """The id with its version, once a reset has shown that it works."""
    try:
        env: Any = gym.make(env_id, disable_env_checker=True)
        env.reset(seed=0)
    except (gym.error.Error, ImportError) as error:
        nearest = difflib.get_close_matches(env_id, gym.registry, n=1, cutoff=0)[0]
        sys.exit(f"error: {flag} {env_id}: {error if nearest == env_id else f'unknown; the nearest id is {nearest}'}")
    require(getattr(env.unwrapped, "agent_view_size", 0) == 7, f"{flag} {env_id}: not MiniGrid with a 7x7 view")
    return env.spec.id


def check_args(args: Args) -> None:
    """Refuse bad settings, and round the budgets. NaN fails every comparison, so every rule refuses it."""
    rollout = min(args.num_envs * args.num_steps, args.phase_steps)
    rules = [
        ("num_envs num_steps num_minibatches update_epochs", "1 or more", lambda x: x >= 1),
        ("learning_rate clip_coef max_grad_norm", "finite and above 0", lambda x: 0 < x < math.inf),
        ("ent_coef vf_coef switch_start", "finite and 0 or more", lambda x: 0 <= x < math.inf),
        ("gamma gae_lambda switch_prob", "from 0 to 1", lambda x: 0 <= x <= 1),
        ("eval_episodes", "from 0 to 10,000", lambda x: 0 <= x <= 10_000),
        ("seed", "from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32),
        ("phase_steps", "at least --num-envs", lambda x: x >= args.num_envs),
        ("num_steps", "at most 131,072 / --num-envs, the limit on a rollout", lambda x: x * args.num_envs <= 2**17),
        ("num_minibatches", f"at most half of a rollout's {rollout} steps", lambda x: 2 * x <= rollout),
        ("total_timesteps", f"enough for one update of {rollout} steps", lambda x: x >= rollout),
    ]
    for names, expected, holds in rules:  # the four scripts have the same rules; a flag that one lacks is skipped
        for name, x in asdict(args).items():
            require(name not in names.split() or holds(x), f"--{name.replace('_', '-')} must be {expected}, not {x}")
    for name in ("phase_steps", "total_timesteps"):
        if extra := getattr(args, name) % args.num_envs:
            setattr(args, name, getattr(args, name) - extra)
            print(f"--{name.replace('_', '-')} is rounded down to {getattr(args, name)}, a multiple of --num-envs")
    require(args.run_dir or not args.resume, "--resume needs --run-dir")
    require(not args.track or util.find_spec("wandb"), "--track needs a package: pip install wandb")
    check_experiment(args)


def parse_args() -> Args:
    """The command line. When a run is resumed its saved flags are the defaults, and most of them must stay."""
    args = tyro.cli(Args, description=__doc__)
    resumed = args.resume and args.run_dir and Path(args.run_dir, "config.json").exists()
    saved = Args(**read_config(Path(args.run_dir))["args"]) if resumed else args
    args = tyro.cli(Args, default=saved) if resumed else args
    check_args(args)
    free = "exp_name cuda torch_deterministic track capture_video run_dir resume keep_checkpoints eval_episodes".split()
    extendable = not saved.anneal_lr and saved.total_timesteps % saved.phase_steps == 0  # a longer run begins like it
    for name, old in asdict(saved).items():
        new = getattr(args, name)
        allowed = name in free or new == old or (name == "total_timesteps" and extendable and new > old)
        require(allowed, f"--resume cannot change this run's --{name.replace('_', '-')} from {old} to {new}")
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"  # two jobs can start in the same second
    return replace(args, run_dir=args.run_dir or f"runs/{schedule(args)[0]}__{args.exp_name}__{args.seed}__{stamp}")


def derive_seed(seed: int, purpose: str, phase: int = 0, index: int = 0) -> int:
    """An independent stream for each purpose, phase and copy. With `seed + index`, runs would share environments."""
    return np.random.SeedSequence([seed, zlib.crc32(purpose.encode()), phase, index]).generate_state(1, "uint64").item()


# ==== Experiment ======================================================================================================
# >>> experiment
EXPERIMENT, DOMAINS = "task", ("original",)


def check_experiment(args: Args) -> None:
    require(args.env_ids, "--env-ids needs at least one id")
    args.env_ids = tuple(full_env_id("--env-ids", env_id) for env_id in args.env_ids)
    spaces = {env_id: str(make_env(args, env_id).action_space) for env_id in args.env_ids}
    require(len(set(spaces.values())) == 1, f"--env-ids must all have the same actions, but they have {spaces}")


def schedule(args: Args) -> tuple[str, ...]:
    return args.env_ids  # the environments that the phases take in turn (Definition 2)


def make_train_env(args: Args, phase: int) -> gym.Env:
    return make_env(args, args.env_ids[phase % len(args.env_ids)])


def make_eval_env(args: Args, env_id: str, domain: str) -> gym.Env:
    return make_env(args, env_id)  # this experiment has only the original domain


# <<< experiment
# ==== Observation =====================================================================================================
def fast_view(world: Any) -> dict:
    """Speed: where walls hide nothing, the view is just these 49 cells. MiniGrid copies and rotates grids to get it."""
    (x, y), (dx, dy), width, height = map(int, world.agent_pos), world.dir_vec.tolist(), world.width, world.height
    offsets, wall = product(range(-3, 4), range(6, -1, -1)), Wall()  # beyond the grid, MiniGrid shows wall
    places = [(x + ahead * dx - right * dy, y + ahead * dy + right * dx) for right, ahead in offsets]
    cells = [world.grid.grid[j * width + i] if 0 <= i < width and 0 <= j < height else wall for i, j in places]
    cells[3 * 7 + 6] = world.carrying  # the agent's own cell. An empty cell is None, and is encoded as (1, 0, 0)
    image = np.frombuffer(bytes([n for cell in cells for n in (cell.encode() if cell else (1, 0, 0))]), np.uint8)
    return {"image": image.reshape(7, 7, 3), "direction": world.agent_dir, "mission": world.mission}


@lru_cache(maxsize=1024)
def named_objects(mission: str) -> Array:
    """A (type, colour) table with 1 for what the mission names: "the red door", "a key", "the green object"."""
    named = np.zeros((len(OBJECT_TO_IDX), len(COLOR_TO_IDX)), np.uint8)
    for colour, noun in re.findall(rf"\b(?:({'|'.join(COLOR_TO_IDX)}) )?({'|'.join(TYPES)}|object)s?\b", mission):
        for name in ("door", "key", "ball", "box") if noun == "object" else (noun,):
            named[TYPES[name], COLOR_TO_IDX[colour] if colour else slice(None)] = 1
    return named


def make_env(args: Args, env_id: str) -> gym.Env:
    """Its observation is a (7, 7, 3) view, indexed [x, y]: type, colour, state. The mission's marks are a fourth."""

    def observe(obs: dict) -> Array:
        view = obs["image"]
        marks = [named_objects(obs["mission"])[view[..., :1], view[..., 1:2]]] if args.observe_mission else []
        return np.concatenate([view, *marks], axis=2)

    env: Any = gym.make(env_id, disable_env_checker=True)
    if env.unwrapped.see_through_walls and type(env.unwrapped).__module__.startswith("minigrid."):
        env.unwrapped.gen_obs = partial(fast_view, env.unwrapped)  # a class from elsewhere may have a view of its own
    space = gym.spaces.Box(0, 255, (7, 7, 3 + args.observe_mission), np.uint8)
    return gym.wrappers.TransformObservation(gym.wrappers.RecordEpisodeStatistics(env), observe, space)


def relational_features(kind: Tensor, colour: Tensor, state: Tensor) -> list[Tensor]:
    """Describe each cell by the cells that are equal to it. No one-to-one relabelling changes that (Proposition 1)."""
    look = kind * len(COLOR_TO_IDX) + colour  # (batch, 7, 7, 1): one id for each type and colour, all below 66
    ids = torch.stack([kind.flatten(1), look.flatten(1)], dim=2)  # (batch, 49, 2)
    counts = ids.new_zeros(len(ids), 66, 2).scatter_add(1, ids, torch.ones_like(ids))  # cells that have each id
    rarity = 1 / counts.gather(1, ids).view(-1, 7, 7, 2)  # 1 for the only cell of its type, or of its look
    around = nn.functional.pad(look[..., 0], (1, 1, 1, 1), value=-1).unfold(1, 3, 1).unfold(2, 3, 1).flatten(3)
    return [kind == OBJECT_TO_IDX["empty"], kind == OBJECT_TO_IDX["unseen"], state, rarity, around == look]


def to_planes(views: Tensor, features: str) -> Tensor:
    """Views (batch, 7, 7, 3 or 4) -> float planes (batch, channels, 7, 7)."""
    if features != "ids":
        ids, sizes = views[..., :3].long().split(1, dim=3), (len(OBJECT_TO_IDX), len(COLOR_TO_IDX), 3)
        if features == "onehot":
            planes = [plane == torch.arange(size, device=views.device) for plane, size in zip(ids, sizes, strict=True)]
        else:
            planes = relational_features(*ids)
        views = torch.cat([*planes, views[..., 3:]], dim=3)
    return views.float().permute(0, 3, 1, 2)


# ==== Encoder =========================================================================================================
# >>> encoder
ENCODER = "cnn"


class Encoder(nn.Module):
    """Three convolutions, sized to have about as many parameters as the graph encoder (Table 1)."""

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
        self.readout = nn.Linear(25 * 112, 128)

    def forward(self, planes: Tensor) -> Tensor:
        cells = self.stem(planes).permute(0, 2, 3, 1)  # (batch, 5, 5, 112): channels last, as they lie in memory
        return self.readout(cells.flatten(1)).relu()  # (batch, 128)


# <<< encoder
# ==== Agent ===========================================================================================================
def initialise(module: nn.Module, gain: float = 2**0.5) -> nn.Module:
    """Orthogonal weights and zero biases. Going by shape, not by class, also reaches other libraries' layers."""
    for name, parameter in module.named_parameters():
        if parameter.dim() > 1:
            nn.init.orthogonal_(parameter, gain)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)
    return module


def head(outputs: int, gain: float) -> nn.Module:
    first, second = initialise(nn.Linear(128, 64)), initialise(nn.Linear(64, 64))
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), initialise(nn.Linear(64, outputs), gain))


class Agent(nn.Module):
    def __init__(self, args: Args, precision: str = "fp32") -> None:
        super().__init__()
        self.features, self.precision = args.features, precision
        env: Any = make_env(args, schedule(args)[0])
        channels = to_planes(torch.zeros(1, *env.observation_space.shape), args.features).shape[1]
        self.encoder = initialise(Encoder(args, channels))
        self.actor = head(int(env.action_space.n), gain=0.01)  # a small gain: the first policy is nearly uniform
        self.critic = head(1, gain=1.0)

    def forward(self, views: Tensor | Array) -> tuple[Tensor, Tensor]:
        """Views -> logits (batch, actions) and values (batch,). The agent is told neither the task nor the domain."""
        planes = to_planes(torch.as_tensor(views, device=next(self.parameters()).device), self.features)
        with torch.autocast("cuda" if planes.is_cuda else "cpu", torch.bfloat16, enabled=self.precision == "bf16"):
            hidden = self.encoder(planes).float()
        return self.actor(hidden), self.critic(hidden).squeeze(1)


@torch.inference_mode()
def consult(agent: Agent, views: list[Array], known: dict[bytes, Array]) -> tuple[Array, Array]:
    """Logits and values. Speed: until the weights change, a view that is `known` needs no second forward pass."""
    keys = [view.tobytes() for view in views]
    if not all(key in known for key in keys):
        known.update(zip(keys, torch.column_stack(agent(np.array(views))).cpu().numpy(), strict=True))
    outputs = np.array([known[key] for key in keys])
    return outputs[:, :-1], outputs[:, -1]


def forward_distinct(agent: Agent, views: Tensor) -> tuple[Tensor, Tensor]:
    """Speed: equal views give equal outputs, so each is encoded once, and autograd adds up its repeats' gradients."""
    if not views.is_cpu or any(re.search("Dropout|BatchNorm", type(layer).__name__) for layer in agent.modules()):
        return agent(views)  # with those layers an output depends on chance, or on the rest of the batch
    rows, rng_state = views.flatten(1).numpy(), torch.get_rng_state()  # below, "V" compares a row as one run of bytes
    _, first, inverse = np.unique(rows.view(f"V{rows[0].nbytes}").ravel(), return_index=True, return_inverse=True)
    logits, values = agent(views[np.resize(first, len(first) + -len(first) % 16)])  # pad: each new size builds kernels
    if not rng_state.equal(torch.get_rng_state()):
        return agent(views)  # it drew random numbers all the same: dropout called as a function, say
    return logits.index_select(0, torch.as_tensor(inverse)), values.index_select(0, torch.as_tensor(inverse))


# ==== PPO =============================================================================================================
class Batch(NamedTuple):  # a rollout, or a part of one, with a row for each step
    views: Tensor
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    returns: Tensor


def gae(args: Args, rewards: Array, values: Array, next_values: Array, terminated: Array, ended: Array) -> Array:
    """Advantages, (steps, envs). Only termination makes the future worthless, but any episode's end cuts the sum."""
    advantages = rewards + args.gamma * next_values * ~terminated - values  # one-step errors, summed backwards below
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += args.gamma * args.gae_lambda * ~ended[t] * advantages[t + 1]
    return advantages


def collect_rollout(args: Args, agent: Agent, envs: list, views: list, steps: int, rng: Generator) -> tuple:
    """Play `steps` steps in each environment from `views`, which moves along. Returns a Batch, and ended episodes."""
    rewards, values, log_probs = np.zeros((3, steps, len(envs)), np.float32)
    terminated, ended = np.zeros((2, steps, len(envs)), bool)  # ended: terminated, or cut by the time limit
    policy, seen, actions, timeout_views, episodes = partial(consult, agent, known={}), [], [], [], []
    for t in range(steps):
        seen += views
        logits, values[t] = policy(views)
        actions.append(rng.gumbel(logits).argmax(1))  # the largest noisy logit is an exact draw from their softmax
        log_probs[t] = logits[range(len(envs)), actions[t]] - np.logaddexp.reduce(logits, axis=1)
        for i, action in enumerate(actions[t].tolist()):
            views[i], rewards[t, i], terminated[t, i], truncated, info = envs[i].step(action)
            if terminated[t, i] or truncated:
                ended[t, i] = True
                episodes.append(info["episode"] | {"step": (t + 1) * len(envs), "switched": info.get("switched", 0)})
                if not terminated[t, i]:
                    timeout_views.append(views[i])
                views[i], _ = envs[i].reset()
    last_values, timeout_values = np.split(policy(views + timeout_views)[1], [len(envs)])
    next_values = np.vstack([values[1:], last_values])
    next_values[ended & ~terminated] = timeout_values  # from the view at the time limit, not the next episode's first
    advantages = gae(args, rewards, values, next_values, terminated, ended)
    columns = np.array(seen), np.ravel(actions), log_probs.ravel(), advantages.ravel(), (advantages + values).ravel()
    return Batch(*(torch.as_tensor(column, device=next(agent.parameters()).device) for column in columns)), episodes


def ppo_loss(args: Args, agent: Agent, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    logits, values = forward_distinct(agent, batch.views)
    log_policy = logits.log_softmax(1)
    log_ratio = log_policy.gather(1, batch.actions[:, None]).squeeze(1) - batch.log_probs
    ratio = log_ratio.exp()  # the action's probability now, over its probability when it was played
    spread = batch.advantages.std() if len(ratio) > 1 else 0  # a phase can end on a rollout of one step
    advantages = (batch.advantages - batch.advantages.mean()) / (spread + 1e-8)
    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * advantages, clipped * advantages).mean()  # Eq. 1
    value_loss = 0.5 * (values - batch.returns).square().mean()
    entropy = -(log_policy.exp() * log_policy).sum(1).mean()
    stats = dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy, old_approx_kl=-log_ratio.mean())
    stats |= dict(approx_kl=(ratio - 1 - log_ratio).mean(), clipfrac=(ratio != clipped).float().mean())
    return policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy, stats


def update(args: Args, agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, rng: Generator) -> dict:
    """Several passes of minibatch gradient steps over one rollout. Returns the mean of each logged figure."""
    agent.train()
    size, history = len(batch.views), []
    for _ in range(args.update_epochs):
        order = torch.as_tensor(rng.permutation(size), device=batch.views.device)
        for rows in order.tensor_split(max(1, min(args.num_minibatches, size // 2))):
            loss, stats = ppo_loss(args, agent, Batch(*(column[rows] for column in batch)))
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
            optimizer.step()
            history.append(torch.stack(list(stats.values())).detach())  # stays on the device: reading it would wait
    agent.eval()
    stats = dict(zip(stats, torch.stack(history).mean(0), strict=True))
    finite = nn.utils.get_total_norm([*stats.values(), *agent.parameters()]).isfinite()
    require(finite, "the loss or the weights turned non-finite; the last good checkpoint is kept")
    stats["explained_variance"] = 1 - batch.advantages.var(correction=0) / (batch.returns.var(correction=0) + 1e-12)
    return {f"losses/{name}": value.item() for name, value in stats.items()}


# ==== Records =========================================================================================================
FORMAT, PACKAGES = 1, ("torch", "torch_geometric", "gymnasium", "minigrid", "numpy")
LOGS = {"episodes": "step,phase,env_id,switched,return,length", "evals": "step,env_id,domain,episodes,return,success"}


def play(agent: Agent, envs: list, seed: int) -> Array:
    """The return of one whole episode in each environment, on random streams that training never uses."""
    views = [env.reset(seed=derive_seed(seed, "eval layout", index=i))[0] for i, env in enumerate(envs)]
    rngs = [np.random.default_rng(derive_seed(seed, "eval actions", index=i)) for i in range(len(envs))]
    returns, playing, policy = np.zeros(len(envs)), np.ones(len(envs), bool), partial(consult, agent, known={})
    while playing.any():
        logits, _ = policy(views)
        for i in np.flatnonzero(playing):
            views[i], reward, terminated, truncated, _ = envs[i].step(int(rngs[i].gumbel(logits[i]).argmax()))
            returns[i], playing[i] = returns[i] + reward, not (terminated or truncated)
    return returns


def evaluate(args: Args, agent: Agent, step: int) -> tuple[list[tuple], dict[str, float]]:
    """Every environment in every domain: the rows for evals.csv, and the same figures for TensorBoard."""
    rows, scalars = [], dict[str, float]()
    for env_id, domain in product(dict.fromkeys(schedule(args)), DOMAINS) if args.eval_episodes else ():
        returns = play(agent, [make_eval_env(args, env_id, domain) for _ in range(args.eval_episodes)], args.seed)
        mean, success = returns.mean(), (returns > 0).mean()
        rows.append((step, env_id, domain, len(returns), mean, success))
        scalars |= {f"eval/{env_id}/{domain}/return": mean, f"eval/{env_id}/{domain}/success": success}
    return rows, scalars


def record_video(agent: Agent, env: Any, seed: int, path: Path) -> None:
    """One evaluation episode as a GIF: the world on the left, and what the agent is shown on the right."""
    frames = []

    def film(view: Array) -> Array:
        world, shown = env.unwrapped.get_frame(), Grid.decode(view[..., :3])[0].render(32, (3, 6), agent_dir=3)
        shown = np.array(Image.fromarray(shown).resize((len(world), len(world))))
        frames.append(Image.fromarray(np.hstack([world, shown])))
        return view

    play(agent, [gym.wrappers.TransformObservation(env, film, None)], seed)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=200, loop=0)


def read_config(run_dir: Path) -> dict:
    try:
        config = json.loads((run_dir / "config.json").read_bytes())
        require(config["format"] <= FORMAT, f"{run_dir} has format {config['format']}, which is newer than this script")
        require(config["encoder"] == ENCODER and config["experiment"] == EXPERIMENT, f"another script made {run_dir}")
        flags: dict = {name: tuple(x) if isinstance(x, list) else x for name, x in config["args"].items()}
        return config | {"args": asdict(Args(**flags))}
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"error: {run_dir / 'config.json'} is missing, damaged, or another script's: {error}")


def read_checkpoint(path: Path, agent: Agent) -> dict:
    """Load the weights into `agent`, on whichever device they were saved, and return all that the file holds."""
    try:
        require(zipfile.ZipFile(path).testzip() is None, f"{path} is damaged")  # torch.load ignores the checksums
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        agent.load_state_dict(checkpoint["agent"])
        return checkpoint
    except Exception as error:
        sys.exit(f"error: {path} is missing, damaged, or another network's: {error}")


def load_agent(run_dir: str | Path, checkpoint: str = "checkpoint.pt") -> Agent:
    config = read_config(Path(run_dir))
    agent = Agent(Args(**config["args"]), config["precision"])
    read_checkpoint(Path(run_dir, checkpoint), agent)
    return agent.eval()


def write_atomically(path: Path, data: bytes | dict) -> None:
    """Whenever the process dies, `path` holds either all of the old content or all of the new."""
    path.parent.mkdir(exist_ok=True)
    with open(path.with_name(".partial"), "wb") as file:
        file.write(data) if isinstance(data, bytes) else torch.save(data, file)
        file.flush()
        os.fsync(file)
    os.replace(file.name, path)


class Run:
    """Claims the run folder and restores its checkpoint, which also notes how far the logs had come."""

    def __init__(self, args: Args, agent: Agent, optimizer: torch.optim.Optimizer) -> None:
        self.dir, self.args, self.agent, self.optimizer = Path(args.run_dir), args, agent, optimizer
        resumed = args.resume and (self.dir / "config.json").exists()
        require(resumed or not any(self.dir.glob("[!.]*")), f"--run-dir {self.dir} is in use; --resume continues a run")
        try:
            self.lock = filelock.FileLock(self.dir / ".lock", blocking=False).acquire()  # also makes the folder
        except OSError as error:
            cause = "is being written by another process" if isinstance(error, filelock.Timeout) else "is not writable"
            sys.exit(f"error: --run-dir {self.dir} {cause}")
        self.config = read_config(self.dir) if resumed else dict(script=SCRIPT.name, script_sha256=SHA256, edits=[])
        self.step, self.logged = 0, dict.fromkeys(LOGS, (0, 0))  # the size and checksum of each log
        if (self.dir / "checkpoint.pt").exists() or any(self.dir.glob("*.csv")):  # no log precedes the first checkpoint
            saved = read_checkpoint(self.dir / "checkpoint.pt", agent)
            optimizer.load_state_dict(saved["optimizer"])
            self.step, self.logged = saved["step"], saved["logged"]

    def start(self) -> None:
        """Record what is about to run, and open the logs where the checkpoint left them."""
        logs = {self.dir / f"{name}.csv": mark for name, mark in self.logged.items()}
        for path, (size, checksum) in logs.items():
            require(not size or zlib.crc32(path.read_bytes()[:size]) == checksum, f"{path} was changed or damaged")
        (self.dir / "finished").unlink(missing_ok=True)
        script = str(self.config["script"])
        if SHA256 != self.config["script_sha256"]:
            print(f"warning: this script differs from {self.dir / script}, which began the run", file=sys.stderr)
            script, self.config["edits"] = f"edit_{SHA256[:8]}.py", sorted({*self.config["edits"], SHA256})
        parameters = list(self.agent.parameters())
        self.config |= dict(
            format=FORMAT, encoder=ENCODER, experiment=EXPERIMENT, parameters=sum(p.numel() for p in parameters),
            args=asdict(self.args), device=parameters[0].device.type, precision=self.agent.precision,
            threads=torch.get_num_threads(), versions={p: metadata.version(p) for p in PACKAGES if p in sys.modules},
        )  # fmt: skip
        write_atomically(self.dir / "config.json", json.dumps(self.config, indent=2).encode())
        write_atomically(self.dir / script, SOURCE)
        self.save()
        for path, (size, _) in logs.items():
            path.open("a").truncate(size)
        if self.args.track:
            import_module("wandb").init(name=self.dir.name, config=self.config, dir=self.dir, sync_tensorboard=True)
        self.writer = SummaryWriter(str(self.dir), purge_step=self.step + 1 if self.step else 0)  # hides lost steps
        if self.step == 0:
            self.writer.add_text("hyperparameters", "".join(f"    {k}: {v}\n" for k, v in vars(self.args).items()), 0)

    def log(self, name: str, rows: list[tuple], scalars: dict[str, float]) -> None:
        size, checksum = self.logged[name]
        data = "".join(",".join(map(str, row)) + "\n" for row in (rows if size else [(LOGS[name],), *rows])).encode()
        with open(self.dir / f"{name}.csv", "ab", buffering=0) as file:
            self.logged[name] = (size + file.write(data), zlib.crc32(data, checksum))
            os.fsync(file)
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, self.step)
        self.writer.flush()

    def save(self) -> None:
        state = {"agent": self.agent.state_dict(), "step": self.step}
        if self.args.keep_checkpoints:
            write_atomically(self.dir / "checkpoints" / f"{self.step}.pt", state)
        resume_state = {"optimizer": self.optimizer.state_dict(), "logged": self.logged}
        write_atomically(self.dir / "checkpoint.pt", state | resume_state)


# ==== Main ============================================================================================================
def train_phase(args: Args, agent: Agent, optimizer: torch.optim.Optimizer, run: Run, bar: tqdm) -> None:
    """Everything random starts anew from (seed, phase), so a checkpoint needs no environment and no generator."""
    phase, end = run.step // args.phase_steps, min(run.step + args.phase_steps, args.total_timesteps)
    env_id = schedule(args)[phase % len(schedule(args))]
    envs = [make_train_env(args, phase) for _ in range(args.num_envs)]
    views = [env.reset(seed=derive_seed(args.seed, "layout", phase, i))[0] for i, env in enumerate(envs)]
    rng = np.random.default_rng(derive_seed(args.seed, "actions and minibatches", phase))
    torch.manual_seed(derive_seed(args.seed, "torch", phase))  # for a copy that adds dropout, say
    while run.step < end:
        start, steps = time.perf_counter(), min(args.num_steps, (end - run.step) // args.num_envs)
        rate = args.learning_rate * (1 - run.step / args.total_timesteps if args.anneal_lr else 1)
        optimizer.param_groups[0]["lr"] = rate
        batch, episodes = collect_rollout(args, agent, envs, views, steps, rng)
        scalars = update(args, agent, optimizer, batch, rng)
        scalars |= {"charts/learning_rate": rate, "charts/SPS": len(batch.views) / (time.perf_counter() - start)}
        if episodes:
            mean_return, mean_length = np.mean([(e["r"], e["l"]) for e in episodes], axis=0)
            scalars |= {"charts/episodic_return": mean_return, "charts/episodic_length": mean_length}
            bar.set_postfix_str(f"return {mean_return:.2f}", refresh=False)
        rows = [(run.step + e["step"], phase, env_id, f"{e['switched']:g}", f"{e['r']:g}", e["l"]) for e in episodes]
        run.step += len(batch.views)
        run.log("episodes", rows, scalars)
        bar.update(len(batch.views))


def device_and_precision(args: Args) -> tuple[str, str]:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # these networks gain little from more, and runs side by side would fight over cores
    device, native = "cpu", torch.cpu.get_capabilities().get("avx512_bf16")
    if args.cuda and torch.cuda.is_available():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS needs this to repeat its results
        torch.use_deterministic_algorithms(args.torch_deterministic, warn_only=True)
        device, native = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
    return device, ("bf16" if native else "fp32") if args.precision == "auto" else args.precision


def main() -> None:
    args = parse_args()
    try:
        device, precision = device_and_precision(args)
        torch.manual_seed(derive_seed(args.seed, "weights"))
        agent = Agent(args, precision).to(device).eval()
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
        run = Run(args, agent, optimizer)
        print(f"{device}, {precision}; phases of {args.phase_steps} steps on", ", then ".join(schedule(args)))
        if run.step < args.total_timesteps:
            run.start()
            if run.step == 0:
                run.log("evals", *evaluate(args, agent, run.step))
            pause = 0.2 if sys.stderr.isatty() else 60  # seconds between redraws: a log file gets one a minute
            with run.writer, tqdm(initial=run.step, total=args.total_timesteps, unit="step", mininterval=pause) as bar:
                while run.step < args.total_timesteps:
                    train_phase(args, agent, optimizer, run, bar)
                    run.log("evals", *evaluate(args, agent, run.step))
                    run.save()
        (run.dir / "finished").touch()
        for _, env_id, domain, _, mean, success in evaluate(args, agent, run.step)[0]:
            print(f"{env_id:32}  {domain:8}  return {mean:.3f}  success {success:.3f}")
        for env_id, domain in product(schedule(args), DOMAINS) if args.capture_video else ():
            record_video(agent, make_eval_env(args, env_id, domain), args.seed, run.dir / f"{env_id}_{domain}.gif")
        print(f"run folder: {run.dir}")
    except KeyboardInterrupt:
        sys.exit(f"stopped; to go on: {shlex.join([sys.executable, *sys.argv, '--resume', '--run-dir', args.run_dir])}")
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
