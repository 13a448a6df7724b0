"""The benchmark's two tiers: their schedules, their arms, and the same arms on any schedule."""

import argparse
import shlex
from typing import NamedTuple

from sweep.entry import Entry


class Schedule(NamedTuple):
    env_ids: tuple[str, ...]
    task_steps: tuple[int, ...]  # one for each id
    phase_steps: int
    eval_episodes: int
    looks: int = 0  # a stream's scripts alone have them
    total_timesteps: int = 0  # by default, one cycle

    def flags(self) -> str:
        total = self.total_timesteps or sum(self.task_steps) * max(self.looks, 1)
        words = ["--env-ids", *self.env_ids, "--task-steps", *self.task_steps]
        words += ["--total-timesteps", total, "--phase-steps", self.phase_steps]
        words += ["--eval-episodes", self.eval_episodes]
        words += ["--looks", self.looks] if self.looks else []
        return shlex.join(map(str, words))

    def first(self, tasks: int | None) -> "Schedule":
        return self._replace(env_ids=self.env_ids[:tasks], task_steps=self.task_steps[:tasks])

    def alone(self, env_id: str) -> "Schedule":
        steps = self.task_steps[self.env_ids.index(env_id)]
        looks = min(self.looks, 1)
        return Schedule((env_id,), (steps,), self.phase_steps, self.eval_episodes, looks)


class Arm(NamedTuple):
    recipes: str
    flags: str = ""
    encoder: str = "gnn"
    without: tuple[str, ...] = ()

    def plus(self, recipe: str) -> "Arm":
        return self._replace(recipes=f"{self.recipes}+{recipe}")

    def given(self, flag: str, value: float) -> "Arm":
        return self._replace(flags=f"{self.flags} {flag} {value}".strip())

    def entry(self, label: str, name: str, schedule: Schedule) -> Entry:
        flags = f"{schedule.flags()} --exp-name {name} {self.flags}".strip()
        return Entry(label, "task", flags, self.recipes, (self.encoder,), self.without)


class Tier(NamedTuple):
    schedule: Schedule
    arms: dict[str, Arm]
    best: str  # the published arm with the highest mean of the `measures`, apart from `joint`
    measures: tuple[str, ...]  # their mean also judges the values of --tune
    references: dict[str, Arm]  # each of these agents also learns each task alone
    tuning_tasks: int | None = None  # --tune takes so many of the first tasks, or all


class Method(NamedTuple):
    flag: str
    tried: tuple[float, ...]
    chosen: float


# ==== The sequence ================================================================================
SEQUENCE = {  # each visit is long enough to learn its task alone
    "MiniGrid-DoorKey-5x5-v0": 50_000,
    "MiniGrid-LavaGapS7-v0": 50_000,
    "MiniGrid-KeyCorridorS3R1-v0": 50_000,
    "MiniGrid-MultiRoom-N2-S4-v0": 30_000,
    "MiniGrid-Unlock-v0": 70_000,
}
METHODS = {  # a recipe's flag, the values that were tried, and the best of them
    "l2": Method("--l2-coef", (0, 0.00001, 0.0001, 0.001, 0.01, 0.1, 1), 0.0001),
    "ewc": Method("--ewc-coef", (100, 1000, 10_000), 1000),
    "shrink_perturb": Method("--perturb", (0.0008, 0.004, 0.02, 0.1, 0.5), 0.004),
    "replay": Method("--replay-coef", (0.001, 0.01, 0.1, 1, 10), 0.01),
    "reservoir": Method("--reservoir-coef", (0.1, 1, 10), 1),
}
SEQUENCE_AGENT = "objects+count_bonus+fast_walls"
SMALL_RESERVOIR = "--reservoir-size 4000"  # both tiers tuned it at this size
UNTUNED = {"reservoir": SMALL_RESERVOIR, "packnet": "--packnet-at 0.75"}


def sequence_arm(name: str) -> Arm:
    return Arm(f"{SEQUENCE_AGENT}+{name}", UNTUNED.get(name, ""))


SEQUENCE_ARMS = {
    "fine-tuning": Arm(SEQUENCE_AGENT),
    **{name: sequence_arm(name).given(x.flag, x.chosen) for name, x in METHODS.items()},
    **{name: sequence_arm(name) for name in ("reset", "task_id", "packnet", "joint")},
}

# ==== The stream ==================================================================================
STREAM = (
    "DoorKey-5x5 LavaGapS6 RedBlueDoors-6x6 MultiRoom-N2-S4 Unlock SimpleCrossingS9N1 DistShift1"
)
STREAM_IDS = tuple(f"MiniGrid-{name}-v0@max_steps=100" for name in STREAM.split())
CEILING = "perfect-play"  # the row of dev/ceiling.py
SB3_ARM = "sb3_stream"  # the row of examples/sb3_stream.py
WALKER = "hierarchical_stream"  # the row of examples/hierarchical_stream.py
OUTSIDE_ARMS = {CEILING, SB3_ARM, WALKER}
SOLVER = Arm("solver+stream", without=("text",))
GRAPH = Arm("solver+stream+relations", "--max-nodes 12", without=("projections", "text"))
CNN = Arm("solver+stream+small_cnn+no_ids", "--precision fp32", "cnn", GRAPH.without)
STREAM_METHODS = {  # each arm's agent, and its one tuned flag
    "fine-tuning": (SOLVER, Method("--learning-rate", (0.0003, 0.001, 0.003), 0.001)),
    "ewc": (SOLVER.plus("ewc"), Method("--ewc-coef", (100, 1000, 10_000, 100_000), 10_000)),
    "packnet": (SOLVER.plus("packnet"), Method("--packnet-at", (0.25, 0.5, 0.75, 0.9), 0.5)),
    "reservoir": (SOLVER.plus("reservoir"), Method("--reservoir-coef", (0.1, 1, 10), 1)),
    "sure_rehearsal": (
        SOLVER.plus("sure_rehearsal"),
        Method("--rehearsal-coef", (0.01, 0.1, 1, 10), 0.1),
    ),
    "graph-no-ids": (GRAPH, Method("--learning-rate", (0.0001, 0.0003, 0.001, 0.003), 0.0003)),
    "cnn-no-ids": (CNN, Method("--learning-rate", (0.0001, 0.0003, 0.001, 0.003), 0.0003)),
    "narrow-cnn-no-ids": (
        CNN.given("--filters", 18),  # as many weights as the graph
        Method("--learning-rate", (0.00003, 0.0001, 0.0003, 0.001, 0.003), 0.0001),
    ),
}
TUNED = {name: arm.given(x.flag, x.chosen) for name, (arm, x) in STREAM_METHODS.items()}
RESERVOIRS = {"reservoir-10": 10, "reservoir-100": 100, "reservoir-1000": 1000, "reservoir": 5000}
STREAM_ARMS = {
    **TUNED,
    **{k: TUNED["reservoir"].given("--reservoir-size", views) for k, views in RESERVOIRS.items()},
    "joint": SOLVER.plus("joint"),
}

TIERS = {
    "sequence": Tier(
        Schedule(tuple(SEQUENCE), tuple(SEQUENCE.values()), 10_000, 16),
        SEQUENCE_ARMS,
        best="reservoir",
        measures=("final_performance",),
        references={"alone": Arm(SEQUENCE_AGENT)},
        tuning_tasks=3,
    ),
    "stream": Tier(
        Schedule(STREAM_IDS, (12_000,) * len(STREAM_IDS), 4000, 8, looks=3),
        STREAM_ARMS,
        best="reservoir",
        measures=("lifetime_return", "final_performance"),
        references={"alone": SOLVER},
    ),
}


# ==== Their runs ==================================================================================
def entries_of(tier: Tier, schedule: Schedule, arms: list[str] | None = None) -> list[Entry]:
    """The named arms, or all, and each task alone for the agents that they build on."""
    chosen = {name: tier.arms[name] for name in arms or tier.arms}
    entries = [arm.entry(name, name, schedule) for name, arm in chosen.items()]
    for name, agent in tier.references.items():
        if any(arm.recipes.startswith(agent.recipes) for arm in chosen.values()):
            for env_id, label in labels_of(schedule.env_ids).items():
                label += name.removeprefix("alone")
                entries.append(agent.entry(label, name, schedule.alone(env_id)))
    return entries


def labels_of(env_ids: tuple[str, ...]) -> dict[str, str]:
    """A word for each task's folders: DoorKey, or else its place in the schedule."""
    tasks = list(dict.fromkeys(env_ids))
    words = [x.split("-")[1] if x.startswith("MiniGrid-") else "" for x in tasks]
    is_clear = all(word.isalnum() for word in words) and len(set(words)) == len(words)
    return {x: words[i] if is_clear else f"task{i + 1}" for i, x in enumerate(tasks)}


def tuning_entry(name: str, value: float) -> Entry:
    label = f"{name}-{value}"
    arm = sequence_arm(name).given(METHODS[name].flag, value)
    tier = TIERS["sequence"]
    return arm.entry(label, label, tier.schedule.first(tier.tuning_tasks))


def stream_tuning_entry(name: str, value: float) -> Entry:
    label = f"{name}-{value}"
    arm, method = STREAM_METHODS[name]
    arm = arm._replace(flags=SMALL_RESERVOIR) if name == "reservoir" else arm
    return arm.given(method.flag, value).entry(label, label, TIERS["stream"].schedule)


def with_a_free_name(tier: Tier, stem: str, flags: list[str]) -> list[str]:
    """A user's arm that is called like one of ours becomes my-NAME."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--exp-name", "--exp_name", default=stem)
    given, others = parser.parse_known_args(flags)
    is_taken = given.exp_name in {*tier.arms, *tier.references, *OUTSIDE_ARMS}
    return [*others, "--exp-name", f"my-{given.exp_name}"] if is_taken else flags


def split_flags(usual: Schedule, flags: list[str]) -> tuple[Schedule, list[str]]:
    """The schedule that a user's flags ask for, and their other flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name, default in usual._asdict().items():
        kind = str if name == "env_ids" else int
        spellings = {f"--{name}", "--" + name.replace("_", "-")}
        if name != "looks" or usual.looks:
            parser.add_argument(
                *spellings, type=kind, nargs="+" if type(default) is tuple else None
            )
    asked, others = parser.parse_known_args(flags)
    given = {name: value for name, value in vars(asked).items() if value is not None}

    env_ids = tuple(given.get("env_ids", usual.env_ids))
    known = dict(zip(usual.env_ids, usual.task_steps, strict=True))
    common = usual.task_steps[0] if len(set(usual.task_steps)) == 1 else None
    steps = given.get("task_steps") or [known.get(env_id, common) for env_id in env_ids]
    if None in steps or len(steps) not in (1, len(env_ids)):
        raise ValueError("your --env-ids need --task-steps: one value, or one for each task")
    given |= {"env_ids": env_ids, "task_steps": tuple(steps) * (len(env_ids) // len(steps))}
    return usual._replace(**given), others
