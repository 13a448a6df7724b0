"""Time a step of the solver, without its map and with a graph as its encoder.

    python dev/recipe_speed.py

Each has one thread and no evaluation. They take turns within each repeat.
"""

import os
import sys
import tempfile
from dataclasses import dataclass

import torch
import tyro

from speed import load_variant, median_and_range, print_row, time_ours

CONTESTANTS = {  # the recipes, and those that are left out
    "without the map": ("solver", ("map",)),
    "the solver": ("solver", ()),
    "a graph, and no map": ("solver+objects", ("projections",)),
}


@dataclass
class Args:
    env_id: str = "MiniGrid-DoorKey-6x6-v0"
    steps: int = 10_000
    repeats: int = 3


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    flags = f"--env-ids {args.env_id} --no-cuda --precision fp32 --total-timesteps"

    with tempfile.TemporaryDirectory() as folder:
        sys.path.insert(0, folder)
        scripts = [load_variant("ppo_gnn_task", x, folder, y) for x, y in CONTESTANTS.values()]
        for script in scripts:
            time_ours(script, f"{flags} 1000")  # or late imports would slow the first alone
        seconds = [
            [time_ours(script, f"{flags} {args.steps} --seed {seed}")["main"] for script in scripts]
            for seed in range(1, args.repeats + 1)
        ]

    print_row(["Agent", "Steps a second", "Cost of a step, against the first"])
    print_row(["---"] * 3)
    for i, name in enumerate(CONTESTANTS):
        speeds = median_and_range([args.steps / repeat[i] for repeat in seconds], 0)
        print_row(
            [name, speeds, median_and_range([repeat[i] / repeat[0] for repeat in seconds], 2)]
        )


if __name__ == "__main__":
    main()
