"""What the study consists of: its runs, their seeds, and the measures that get a verdict.

All of it is fixed before a suite's first run. docs/results.md says how the seeds were sized.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sweep import hierarchy
from sweep.entry import Entry
from sweep.tiers import (
    METHODS,
    STREAM_METHODS,
    TIERS,
    entries_of,
    stream_tuning_entry,
    tuning_entry,
)


class Task(NamedTuple):
    """A row of the zoo: a task, and the steps that a run gets."""

    env_id: str
    steps: int
    phase_steps: int
    measure: str = "return"
    episodes: int = 64

    def flags(self, steps: int = 0) -> str:
        budget = f"--total-timesteps {steps or self.steps} --phase-steps {self.phase_steps}"
        return f"--env-ids {self.env_id} {budget} --eval-episodes {self.episodes}"


ENVS = {
    "empty": "MiniGrid-Empty-8x8-v0",
    "door": "MiniGrid-GoToDoor-8x8-v0",
    "object": "MiniGrid-GoToObject-8x8-N2-v0",
}
ZOO_TASKS = [
    Task("MiniGrid-DoorKey-8x8-v0", 50_000, 10_000),
    Task("MiniGrid-ObstructedMaze-1Dlh-v0", 150_000, 15_000),
    Task("MiniGrid-UnlockPickup-v0", 200_000, 20_000),
    Task("MiniGrid-KeyCorridorS3R3-v0", 160_000, 20_000),
    Task("MiniGrid-MultiRoom-N6-v0", 200_000, 20_000),
    Task("MiniGrid-Empty-Random-5x5-v0", 20_000, 5000),
    Task("MiniGrid-DoorKey-5x5-v0", 30_000, 5000),
    Task("MiniGrid-GoToDoor-5x5-v0", 30_000, 5000),
    Task("MiniGrid-Unlock-v0", 50_000, 10_000),
    Task("MiniGrid-LavaCrossingS9N1-v0", 60_000, 10_000),
    Task("MiniGrid-KeyCorridorS3R1-v0", 70_000, 10_000),
    Task("MiniGrid-MultiRoom-N4-S5-v0", 140_000, 20_000),
    Task("BabyAI-GoToLocal-v0", 60_000, 20_000, "success", 1000),
    Task("MiniGrid-PutNear-6x6-N2-v0", 120_000, 20_000),
    Task("MiniGrid-KeyCorridorS4R3-v0", 300_000, 50_000),
    Task("MiniGrid-ObstructedMaze-2Dlh-v0", 300_000, 50_000),
]
ZOO = {task.env_id.partition("-")[2].removesuffix("-v0"): task for task in ZOO_TASKS}
MAP_TASKS = [
    Task("MiniGrid-RedBlueDoors-6x6-v0", 60_000, 20_000, episodes=32),
    Task("MiniGrid-MemoryS9-v0", 100_000, 20_000),
    Task("MiniGrid-DoorKey-16x16-v0", 100_000, 50_000, episodes=8),
    Task("MiniGrid-FourRooms-v0", 150_000, 50_000, episodes=128),
    Task("MiniGrid-LockedRoom-v0", 250_000, 125_000),
    Task("MiniGrid-KeyCorridorS6R3-v0", 500_000, 250_000, episodes=16),
]
MAP = {task.env_id.partition("-")[2].removesuffix("-v0"): task for task in MAP_TASKS}
READING = (  # GoToLocal pays often and soon, and needs no search
    "--gamma 0.7 --bonus-coef 0 --touch-coef 0 --imitation-coef 0.3 --ent-coef 0.02 "
    "--num-envs 10 --num-steps 25 --num-minibatches 2 --anneal-lr"
)
PARTS = ("idle_mask", "self_imitation", "count_bonus", "touch_bonus", "zero_mean_bonus", "map")
PARTS_STEPS = {
    "DoorKey-8x8": 20_000,
    "MultiRoom-N6": 40_000,
    "PutNear-6x6-N2": 60_000,
    "KeyCorridorS3R3": 60_000,
}
ROOMS = {  # a task that is trained, then larger ones that are only evaluated
    "Match": ("envs.match:Match-v0", "@size=8"),
    "Chain": ("envs.chain:Chain-v0", "@length=3", "@length=4"),
    "DoorKey": ("MiniGrid-DoorKey-8x8-v0", "@max_steps=200@size=10"),
    "Lava": ("MiniGrid-LavaCrossingS9N1-v0", "@max_steps=200@size=11"),
}
CONTENDERS = {  # each one's script, the recipes that the solver gains, and its flags
    "relations": ("gnn", "relations", "--switch-prob 0"),
    "no-typed-edges": ("gnn", "relations", "--switch-prob 0 --no-typed-edges"),
    "objects": ("gnn", "objects", "--switch-prob 0 --max-nodes 16"),
    "cnn-random-looks": ("cnn", "small_cnn+random_looks", "--precision fp32"),
    "cnn-no-ids": ("cnn", "small_cnn+no_ids", "--switch-prob 0 --precision fp32"),
}
GNN = ("gnn",)


# ==== The runs ====================================================================================
def unswitched(env: str, features: str, mission: bool) -> Entry:
    label = f"{env}-{features}"
    flags = f"--env-id {ENVS[env]} --switch-prob 0 --features {features}"
    if mission:
        label += "-mission"
        flags += " --observe-mission"
    return Entry(label, "domain", flags)


def graph_variant(graph: str, readout: str) -> Entry:
    label = f"{graph}-{readout}"
    flags = f"--exp-name {label} {DOOR} --observe-mission --graph {graph} --readout {readout}"
    return Entry(label, "domain", flags, encoders=GNN)


def zoo_row(label: str) -> Entry:
    """A task script with one task evaluates the original look alone."""
    flags = f"--exp-name {label} {ZOO[label].flags()}"
    if label == "GoToLocal":
        return Entry(label, "task", f"{flags} {READING}", "solver+objects", GNN, ("projections",))
    return Entry(label, "task", flags, "solver", GNN)


def map_row(label: str) -> Entry:
    return Entry(label, "task", f"--exp-name {label} {MAP[label].flags()}", "solver+map", GNN)


def without_a_part(label: str, part: str) -> Entry:
    """Without "nothing" it is the whole solver."""
    flags = f"--exp-name no-{part} --env-ids {ZOO[label].env_id} --phase-steps 20000"
    flags += f" --total-timesteps {PARTS_STEPS[label]}"
    return Entry(label, "task", flags, "solver", GNN, () if part == "nothing" else (part,))


def contender(label: str, arm: str) -> Entry:
    """The solver with another encoder, and without the mission's words, which name ids."""
    trained, *larger = ROOMS[label]
    encoder, recipes, own = CONTENDERS[arm]
    flags = f"--exp-name {arm} {own} --env-id {trained} --total-timesteps 50000 --phase-steps 10000"
    flags += f" --eval-episodes {8 if label == 'DoorKey' else 16} --eval-env-ids "
    flags += " ".join(trained + arguments for arguments in larger)
    without = ("projections", "text")
    return Entry(f"{label}-{arm}", "domain", flags, f"solver+{recipes}", (encoder,), without)


def cells_forms(env: str) -> list[Entry]:
    flags = f"--env-id {ENVS[env]} --exp-name"
    return [
        Entry(env, "domain", f"{flags} cells", "cells", GNN),
        Entry(f"{env}-positions", "domain", f"{flags} positions --positions", "cells", GNN),
    ]


# The luck of its layouts gives a blind agent's GoTo score an SD of up to 0.5 / sqrt(episodes).
# Empty has one layout, and a task run's score is a mean over three tasks.
EMPTY = f"--env-id {ENVS['empty']}"
DOOR = f"--env-id {ENVS['door']} --eval-episodes 256"
OBJECT = f"--env-id {ENVS['object']} --eval-episodes 256"
TASKS = "--eval-episodes 128"

SB3 = (
    "--num-envs 1 --num-steps 2048 --num-minibatches 32 --update-epochs 10 --learning-rate 3e-4 "
    "--no-anneal-lr --gamma 0.99 --gae-lambda 0.95 --clip-coef 0.2 --ent-coef 0 --vf-coef 1 "
    "--max-grad-norm 0.5 --norm-adv --features scaled"
)
CONTINUAL = f"{TASKS} --total-timesteps 420000 --observe-mission --features onehot"
BREAKOUT = (  # the game as gymnax has it
    "--env-ids MinAtar/Breakout-v1@sticky_action_prob=0@max_episode_steps=1000 --exp-name breakout "
    "--total-timesteps 1500000 --phase-steps 250000 --eval-episodes 100 --anneal-lr"
)
SMOKE = "--total-timesteps 3000 --phase-steps 1000 --eval-episodes 2"

SUITES = {
    "paper": [
        Entry("empty", "domain", EMPTY),
        Entry("door", "domain", DOOR),
        Entry("object", "domain", OBJECT),
        Entry("tasks", "task", TASKS),
    ],
    "retraining": [unswitched("empty", "ids", mission=False)],
    "precision": [Entry("fp32", "domain", f"{EMPTY} --precision fp32 --exp-name fp32", "", GNN)],
    "sb3": [
        Entry("empty", "domain", f"{EMPTY} {SB3}"),
        Entry("door", "domain", f"{DOOR} {SB3}"),
        Entry("object", "domain", f"{OBJECT} {SB3}"),
    ],
    "graphs": [
        graph_variant("king", "flatten"),
        graph_variant("none", "flatten"),
        graph_variant("king", "mean"),
        graph_variant("none", "mean"),
    ],
    "invariance": [
        unswitched("empty", "ids", mission=False),
        unswitched("empty", "relational", mission=False),
        unswitched("door", "ids", mission=True),
        unswitched("door", "relational", mission=True),
        unswitched("object", "ids", mission=True),
        unswitched("object", "relational", mission=True),
        unswitched("empty", "relational", mission=True),
    ],
    "continual": [
        Entry("mission", "task", CONTINUAL),
        Entry("mission", "task", f"{CONTINUAL} --replay-coef 1", recipe="replay"),
        Entry("mission", "task", f"{CONTINUAL} --rehearsal-coef 0.1", "sure_rehearsal", GNN),
        Entry("mission", "task", CONTINUAL, "self_imitation", GNN),  # a part of the one above
    ],
    "cells": [entry for env in ENVS for entry in cells_forms(env)],
    "zoo": [zoo_row(label) for label in ZOO],
    "map": [map_row(label) for label in MAP],
    "parts": [without_a_part(label, part) for label in PARTS_STEPS for part in ("nothing", *PARTS)],
    "encoders": [contender(label, arm) for label in ROOMS for arm in CONTENDERS],
    "minatar": [
        Entry("breakout", "task", BREAKOUT, "minatar+small_cnn", ("cnn",), ("rare_rewards",))
    ],
    "tuning": [tuning_entry(name, value) for name, x in METHODS.items() for value in x.tried],
    "stream-tuning": [
        stream_tuning_entry(name, value)
        for name, (_, method) in STREAM_METHODS.items()
        for value in method.tried
    ],
    **{name: entries_of(tier, tier.schedule) for name, tier in TIERS.items()},
    **hierarchy.SUITES,
    "smoke": [
        Entry("smoke", "domain", SMOKE),
        Entry("smoke", "task", SMOKE),
    ],
}


# ==== Their seeds and arms ========================================================================
MARGIN = 0.05  # in units of return: two arms that are shown to be closer are equivalent


class Design(NamedTuple):
    seeds: int = 5
    baselines: tuple[str, ...] = ()  # by default, the CNN
    primary: tuple[str, ...] = ()  # those by which dev/claims.py compares arms, if it does
    first_seed: int = 1

    def planned_seeds(self) -> list[int]:
        return list(range(self.first_seed, self.first_seed + self.seeds))


DOMAIN_MEASURES = ("switch_gap", "area", "late_sd")
DESIGNS = {
    "paper": Design(20, primary=(*DOMAIN_MEASURES, "average_performance", "forgetting")),
    "sb3": Design(primary=DOMAIN_MEASURES),
    "precision": Design(20, primary=("late_return", "area")),
    "graphs": Design(10, baselines=("none-flatten", "none-mean"), primary=("area",)),
    "continual": Design(
        baselines=("ppo_cnn_task", "ppo_gnn_task", "ppo_gnn_task_self_imitation"),
        primary=("forgetting",),
    ),
    "cells": Design(3),
    "minatar": Design(3),
    "parts": Design(3, first_seed=101),
    "encoders": Design(
        10, ("relations",), primary=("area", "final_return", "unseen_gap", "heldout_return")
    ),
    "tuning": Design(2, first_seed=101),
    "stream-tuning": Design(2, first_seed=101),
    "sequence": Design(
        10,
        baselines=("fine-tuning",),
        primary=("final_performance", "forgetting", "forward_transfer"),
    ),
    "stream": Design(
        10,
        baselines=("fine-tuning", "ewc", "reservoir", "cnn-no-ids", "narrow-cnn-no-ids"),
        primary=("lifetime_return", "final_performance"),
    ),
    "hierarchical-parts": Design(3, first_seed=101),
    "edges": Design(10, primary=("final_performance", "heldout_return")),
    "smoke": Design(2),
}


def design_of(suite: str) -> Design:
    return DESIGNS.get(suite, Design())


def analysis_flags(suite: str, baselines: Sequence[str] = ()) -> list[str]:
    """What makes analyze.py judge the suite as is fixed here."""
    flags = ["--margin", str(MARGIN)]
    for metric in design_of(suite).primary:
        flags += ["--primary", metric]
    for arm in baselines or design_of(suite).baselines:
        flags += ["--baseline", arm]
    return flags
