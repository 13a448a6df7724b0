"""The stream for an agent of any library: Gymnasium environments in, a run folder out.

    for phase in Stream(seed=1).phases(policy, keeps=network):
        learn(phase.make_env(), phase.steps)

A seed has the same tasks, looks and evaluation layouts here as in examples/ppo_stream.py.
"""

import csv
import json
import os
import pickle
import re
import sys
import zlib
from ast import literal_eval
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import filelock
import gymnasium as gym
import numpy as np
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX
from minigrid.wrappers import ImgObsWrapper

TASKS = (
    "DoorKey-5x5 LavaGapS6 RedBlueDoors-6x6 MultiRoom-N2-S4 Unlock SimpleCrossingS9N1 DistShift1"
)
BUDGET = 3_560_873  # bytes that a method may keep: 1 MB more than fine-tuning does
RENEW = "Make new environments with its make_env, and hand them to your agent (set_env)"
Policy = Callable[[np.ndarray], Any]  # from one (7, 7, 3) view to an action


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"error: {message}")


def derive_seed(seed: int, purpose: str, phase: int = 0, index: int = 0) -> int:
    key = [seed, zlib.crc32(purpose.encode()), phase, index]
    return np.random.SeedSequence(key).generate_state(1, "uint64").item()


class Look(gym.ObservationWrapper):
    """Shows objects under other labels, and leaves the world as it is."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        super().__init__(env)
        rng = np.random.default_rng(seed)
        things = [i for x, i in OBJECT_TO_IDX.items() if x not in {"unseen", "empty", "agent"}]
        self.types = np.arange(max(OBJECT_TO_IDX.values()) + 1)
        self.types[things] = rng.permutation(things)
        self.colours = rng.permutation(max(COLOR_TO_IDX.values()) + 1)

    def observation(self, view: np.ndarray) -> np.ndarray:
        shown = view.copy()
        shown[..., 0] = self.types[view[..., 0]]
        shown[..., 1] = self.colours[view[..., 1]] * (view[..., 0] > OBJECT_TO_IDX["empty"])
        return shown


@dataclass
class Phase:
    """A stretch of training on one task. All environments together allow `steps` steps."""

    stream: "Stream"
    number: int
    env_id: str
    steps: int
    copies: int = 0

    def make_env(self) -> gym.Env:
        self.copies += 1
        seed = derive_seed(self.stream.seed, "layout", self.number, self.copies - 1)
        return Seeded(self.stream.make_env(self.env_id), seed)


class Seeded(gym.Wrapper):
    """Seeds its first reset if you do not."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        super().__init__(env)
        self.first_seed: int | None = seed

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        seed = self.first_seed if seed is None else seed
        self.first_seed = None
        return super().reset(seed=seed, options=options)


class Meter:
    """A stream's steps since its last phase ended. Those of an evaluation are free."""

    def __init__(self) -> None:
        self.phase: Phase | None = None
        self.is_evaluating = False
        self.steps = 0

    def count(self, env_id: str) -> None:
        if not self.is_evaluating:
            self.steps += 1
            self.check(env_id)

    def check(self, env_id: str) -> None:
        if phase := self.phase:
            is_due = env_id == phase.env_id
            require(is_due, f"phase {phase.number} trains {phase.env_id}, not {env_id}. {RENEW}")
            advice = "Let your rollouts divide that. Copies of an environment count too"
            require(self.steps <= phase.steps, f"a phase has {phase.steps} steps. {advice}")


METERS: dict[tuple[int, int], Meter] = {}  # by process and stream, so that no copy has its own


@dataclass
class MeteredStep:
    """Takes the place of a world's own `step`, and so goes with any copy of that world."""

    world: Any
    env_id: str
    meter: tuple[int, int]

    def __call__(self, action: Any) -> Any:
        require(self.meter[0] == os.getpid(), "steps in another process cannot be counted")
        METERS[self.meter].count(self.env_id)
        return type(self.world).step(self.world, action)


def warn_of_size(folder: Path, keeps: Any, size: int) -> None:
    parts = keeps if isinstance(keeps, dict) else {"keeps": keeps}
    sizes = Counter({name: len(pickle.dumps(part)) for name, part in parts.items()})
    largest = ", ".join(f"{name} {count:,}" for name, count in sizes.most_common(3))
    text = f"it keeps {size:,} bytes, of {BUDGET:,} allowed. The largest parts: {largest}"
    print(f"warning: {text}", file=sys.stderr)
    (folder / "warning.txt").write_text(text, encoding="utf-8")


@dataclass
class Stream:
    """The benchmark's settings. Subclass it to add flags of your own, which the run records."""

    exp_name: str = Path(sys.argv[0]).stem
    """names the run folder, and the row in the table"""
    seed: int = 1
    """decides the order of the tasks, their looks, and the layouts"""
    env_ids: tuple[str, ...] = tuple(f"MiniGrid-{x}-v0@max_steps=100" for x in TASKS.split())
    """MiniGrid tasks; module:id imports your module first"""
    looks: int = 3
    """looks in which each task comes"""
    task_steps: tuple[int, ...] = (12_000,)
    """steps in a visit to a task, in whole phases: one value, or one for each"""
    total_timesteps: int = 252_000
    """steps to train"""
    phase_steps: int = 4000
    """steps between evaluations"""
    eval_episodes: int = 8
    """episodes for each task in an evaluation"""
    surveys: int = 7
    """evaluations of all the tasks met so far, in a cycle"""
    run_dir: str = ""
    """where to write; by default, a new folder under runs/"""
    resume: bool = False
    """leave a finished run in --run-dir as it is. An unfinished one has written nothing"""

    def __post_init__(self) -> None:
        self.meter = (os.getpid(), len(METERS))
        METERS[self.meter] = Meter()
        counts = [self.looks, self.total_timesteps, self.phase_steps, self.eval_episodes]
        require(min(*counts, self.surveys, len(self.env_ids)) > 0, "every count must be 1 or more")
        require(self.seed >= 0, "--seed must be 0 or more")
        is_listed = len(self.task_steps) in (1, len(self.env_ids))
        require(is_listed, "--task-steps needs one value, or one for each task")
        is_whole = all(x > 0 and x % self.phase_steps == 0 for x in self.task_steps)
        require(is_whole, f"--task-steps must be whole phases of {self.phase_steps}")

    def make_env(self, env_id: str) -> gym.Env:
        """A task of `tasks()`. Its steps count against the phase, unless `score` takes them."""
        name, *settings = env_id.split("@")
        options = {key: literal_eval(x) for key, _, x in (x.partition("=") for x in settings)}
        look = options.pop("look", 0)
        env = ImgObsWrapper(gym.make(name, disable_env_checker=True, **options))
        world: Any = env.unwrapped
        world.step = MeteredStep(world, env_id, self.meter)
        return Look(env, derive_seed(self.seed, "look", look)) if look else env

    def tasks(self) -> list[str]:
        """Each task in each look, spelled as the scripts spell it."""
        found = []
        for look in range(self.looks):
            for name, *settings in (env_id.split("@") for env_id in self.env_ids):
                spec: Any = self.make_env("@".join([name, *settings])).unwrapped.spec
                whole = "".join(name.rpartition(":")[:2]) + spec.id
                found.append("@".join([whole, *sorted([*settings, f"look={look}"])]))
        return found

    def schedule(self) -> list[str]:
        """The task of each phase in a cycle."""
        tasks = np.array(self.tasks())
        visits = np.resize(self.task_steps, len(tasks)) // self.phase_steps
        order = np.random.default_rng(derive_seed(self.seed, "order")).permutation(len(tasks))
        return np.repeat(tasks[order], visits[order]).tolist()

    def play(self, env: gym.Env, policy: Policy, layout: int) -> tuple[float, bool]:
        """One episode's return, and whether it was won. Override it to reset a recurrent state."""
        view, _ = env.reset(seed=layout)
        total = 0.0
        while True:
            view, reward, terminated, truncated, info = env.step(np.asarray(policy(view)).item())
            total += float(reward)
            if terminated or truncated:
                return total, bool(info.get("is_success", terminated and float(reward) > 0))

    def score(self, policy: Policy, env_id: str) -> tuple[float, float]:
        """The mean return and the share of wins, on this seed's evaluation layouts."""
        layouts = [derive_seed(self.seed, "eval layout", 0, i) for i in range(self.eval_episodes)]
        METERS[self.meter].is_evaluating = True
        try:
            with self.make_env(env_id) as env:
                mean, success = np.mean([self.play(env, policy, x) for x in layouts], axis=0)
        finally:
            METERS[self.meter].is_evaluating = False
        return float(mean), float(success)

    def phases(self, policy: Policy, keeps: Any = None, told: str = "") -> Iterator[Phase]:
        """Scores `policy` at the start and after each phase. After the last it writes the folder.

        `keeps` holds all that your agent remembers, apart from its optimiser and one rollout. Its
        largest pickled size counts against the budget. `told` is as in a script's `Told:` line.
        """
        config = self.describe(told)
        schedule = config["schedule"]
        period = -(-len(schedule) // self.surveys)
        with self.free_folder() as folder:
            self.weigh(keeps, config, folder)
            rows = [(0, schedule[0], *self.score(policy, schedule[0]))]
            for number, start in enumerate(range(0, self.total_timesteps, self.phase_steps)):
                end = min(start + self.phase_steps, self.total_timesteps)
                phase = Phase(self, number, schedule[number % len(schedule)], end - start)
                yield from self.metered(phase)

                is_survey = (number + 1) % period == 0 or end == self.total_timesteps
                due = dict.fromkeys([phase.env_id, *schedule[: number + 1] * is_survey])
                rows += [(end, env_id, *self.score(policy, env_id)) for env_id in due]
                self.weigh(keeps, config, folder)
            self.write(folder, rows, config)

    def metered(self, phase: Phase) -> Iterator[Phase]:
        meter = METERS[self.meter]
        meter.phase = phase
        meter.check(phase.env_id)  # steps before the first phase belong to it
        yield phase
        require(meter.steps, f"phase {phase.number} took no step in {phase.env_id}. {RENEW}")
        meter.phase = None
        meter.steps = 0

    def weigh(self, keeps: Any, config: dict[str, Any], folder: Path) -> None:
        if keeps is not None:
            size = len(pickle.dumps(keeps))
            if config.get("stored", 0) <= BUDGET < size:
                warn_of_size(folder, keeps, size)
            config["stored"] = max(config.get("stored", 0), size)

    def describe(self, told: str) -> dict[str, Any]:
        program = Path(sys.argv[0])
        source = program.read_text("utf-8-sig") if program.suffix == ".py" else ""
        config = {
            "format": 1,
            "experiment": "task",
            "encoder": "other",
            "args": asdict(self) | {"env_ids": self.tasks()},
            "script_sha256": sha256(source.encode()).hexdigest(),
            "schedule": self.schedule(),
        }
        return config | {"told": [told]} if told else config

    @contextmanager
    def free_folder(self) -> Iterator[Path]:
        """A run that was stopped has written none of our files, so it can start again."""
        name = re.sub(r"[^\w.-]", "_", f"stream__{self.exp_name}__{self.seed}")
        folder = Path(self.run_dir or f"runs/{name}__{os.urandom(3).hex()}").expanduser()
        if self.resume and (folder / "finished").exists():
            print("this run is finished")
            sys.exit(0)

        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            sys.exit(f"error: --run-dir {folder} is in use by another process")
        with lock:
            for name in "config.json", "evals.csv":
                require(
                    not (folder / name).exists(), f"--run-dir {folder} is in use: it has {name}"
                )
            (folder / "warning.txt").unlink(missing_ok=True)
            yield folder

    def write(self, folder: Path, rows: list[Any], config: dict[str, Any]) -> None:
        (folder / "config.json").write_text(json.dumps(config, indent=2, default=str))
        with open(folder / "evals.csv", "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["step", "env_id", "domain", "episodes", "return", "success"])
            writer.writerows([x[0], x[1], "original", self.eval_episodes, *x[2:]] for x in rows)
        (folder / "finished").touch()
        print(f"run folder: {folder}")
