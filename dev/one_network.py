"""Train one hierarchical agent on 13 tasks in turn, and play every task of both libraries with it.

    python dev/one_network.py --seed 1

Started again, it goes on from its checkpoint. It writes SEED.csv, with the columns of evals.csv.
"""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import tyro

from all_tasks import ROOT, tasks_of

BOSS = "BabyAI-BossLevel-v0"
CYCLE = {  # the steps of each visit
    "MiniGrid-LavaCrossingS9N2-v0": 10_000,
    "MiniGrid-MultiRoom-N6-v0": 10_000,
    "MiniGrid-KeyCorridorS4R3-v0": 10_000,
    "MiniGrid-ObstructedMaze-2Dlhb-v1": 10_000,
    "BabyAI-PickupLoc-v0": 10_000,
    "BabyAI-PutNextLocal-v0": 10_000,
    "BabyAI-GoToSeqS5R2-v0": 10_000,
    "BabyAI-SynthS5R2-v0": 10_000,
    "BabyAI-UnblockPickup-v0": 10_000,
    "BabyAI-Unlock-v1": 10_000,
    "BabyAI-GoToImpUnlock-v1": 10_000,
    "BabyAI-MiniBossLevel-v0": 30_000,
    BOSS: 60_000,
}
FLAGS = "--total-timesteps 4000000 --phase-steps 10000 --anneal-lr --eval-episodes 0"


@dataclass
class Args:
    seed: int = 1
    runs: Path = Path("runs", "one_network")
    """gets a run folder for each seed"""
    out: Path = ROOT / "docs" / "results" / "one-network"
    """the folder of the CSV files"""


def python(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], cwd=ROOT, check=True)


def played(folder: Path, env_ids: list[str], episodes: int) -> pd.DataFrame:
    path = ROOT / folder / f"played_{episodes}.csv"
    if not path.exists():
        flags = ["--env-ids", *env_ids, "--episodes", episodes, "--out", path]
        python("tools/evaluate.py", folder, *flags)
    return pd.read_csv(path)


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    folder = args.runs / str(args.seed)
    flags = [*FLAGS.split(), "--env-ids", *CYCLE, "--task-steps", *CYCLE.values()]
    flags += ["--seed", args.seed, "--run-dir", folder, "--resume"]
    python("examples/ppo_hierarchical.py", *flags)

    others = [x for x in tasks_of("BabyAI") + tasks_of("MiniGrid") if x != BOSS]
    table = pd.concat([played(folder, [BOSS], 500), played(folder, others, 16)])
    args.out.mkdir(parents=True, exist_ok=True)
    table.round(3).to_csv(args.out / f"{args.seed}.csv", index=False, lineterminator="\n")


if __name__ == "__main__":
    main()
