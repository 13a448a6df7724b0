"""The studies of examples/ppo_hierarchical.py. Each run is also evaluated before training."""

from sweep.entry import Entry

SCRIPT = "examples/ppo_hierarchical.py"
HARD = {  # each task's id, its steps, and the episodes of an evaluation
    "KeyCorridorS6R3": ("MiniGrid-KeyCorridorS6R3-v0", 120_000, 32),
    "ObstructedMaze-Full": ("MiniGrid-ObstructedMaze-Full-v1", 600_000, 16),
    "LockedRoom": ("MiniGrid-LockedRoom-v0", 150_000, 128),
    "Dynamic-Obstacles-16x16": ("MiniGrid-Dynamic-Obstacles-16x16-v0", 60_000, 128),
    "GoToLocal": ("BabyAI-GoToLocal-v0", 20_000, 200),
    "PutNextLocal": ("BabyAI-PutNextLocal-v0", 120_000, 200),
    "GoTo": ("BabyAI-GoTo-v0", 120_000, 200),
}
EARLY = {  # for the parts, stopped while the agent still learns
    "ObstructedMaze-2Dlhb": ("MiniGrid-ObstructedMaze-2Dlhb-v1", 60_000, 16),
    "LockedRoom": ("MiniGrid-LockedRoom-v0", 70_000, 32),
    "KeyCorridorS6R3": ("MiniGrid-KeyCorridorS6R3-v0", 60_000, 16),
}
PARTS = {
    "nothing": "",
    "the-mask": "--mask-floor 1e6",
    "the-bonus-for-cells": "--explore-coef 0",
    "the-bonus-for-effects": "--effect-coef 0",
}
EDGE_TASKS = {  # likewise, and then larger ones that are never trained
    "Chain": ("envs.chain:Chain-v0", 40_000, 64),
    "PutNextLocal": ("BabyAI-PutNextLocal-v0", 40_000, 64),
    "ObstructedMaze": ("MiniGrid-ObstructedMaze-2Dlhb-v1", 120_000, 8),
    "GoToSeqS5R2": ("BabyAI-GoToSeqS5R2-v0", 40_000, 64),
}
LARGER = {
    "Chain": "envs.chain:Chain-v0@length=3 envs.chain:Chain-v0@length=4",
    "ObstructedMaze": "MiniGrid-ObstructedMaze-Full-v1",
}
SWITCHED = "envs.switched:Switched-v0"
SWITCHES = {  # the paper's two experiments, the second for three cycles
    "domain": f"""--env-ids {SWITCHED} --total-timesteps 140000
        --eval-env-ids {SWITCHED}@prob=0 {SWITCHED}@prob=1 {SWITCHED}@unseen=True""",
    "tasks": """--env-ids MiniGrid-Empty-8x8-v0 MiniGrid-GoToDoor-8x8-v0
        MiniGrid-GoToObject-8x8-N2-v0 --total-timesteps 126000""",
}
ARMS = {"graph": "", "no-edges": "--no-edges"}


def entry(label: str, name: str, task: tuple[str, int, int], more: str = "") -> Entry:
    env_id, steps, episodes = task
    flags = f"--exp-name {name} --env-ids {env_id} --total-timesteps {steps}"
    flags += f" --phase-steps {steps} --eval-episodes {episodes} {more}"
    return Entry(label, "task", flags.strip(), encoders=("hierarchical",), example=SCRIPT)


def with_and_without_edges(label: str) -> list[Entry]:
    larger = f"--eval-env-ids {LARGER[label]}" if label in LARGER else ""
    task = EDGE_TASKS[label]
    return [entry(f"{label}-{arm}", arm, task, f"{own} {larger}") for arm, own in ARMS.items()]


def under_a_switch(label: str, arm: str) -> Entry:
    flags = f"--exp-name {arm} {SWITCHES[label]} --phase-steps 14000 {ARMS[arm]}"
    return Entry(f"{label}-{arm}", "task", flags, encoders=("hierarchical",), example=SCRIPT)


SUITES = {
    "hierarchical": [entry(label, label, task) for label, task in HARD.items()],
    "hierarchical-parts": [
        entry(f"{label}-no-{part}", f"no-{part}", task, flags)
        for label, task in EARLY.items()
        for part, flags in PARTS.items()
    ],
    "edges": [entry for label in EDGE_TASKS for entry in with_and_without_edges(label)],
    "switches": [under_a_switch(label, arm) for label in SWITCHES for arm in ARMS],
}
