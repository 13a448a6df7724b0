"""Train one hierarchical agent on 16 tasks at once, and play both libraries' tasks with it.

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
COPIES = {  # of the 32 environments that are played side by side
    BOSS: 12,
    "BabyAI-MiniBossLevel-v0": 4,
    "BabyAI-Unlock-v1": 2,
    "BabyAI-GoToImpUnlock-v1": 2,
    "BabyAI-UnblockPickup-v0": 1,
    "BabyAI-SynthS5R2-v0": 1,
    "BabyAI-GoToSeqS5R2-v0": 1,
    "BabyAI-PutNextLocal-v0": 1,
    "BabyAI-PickupLoc-v0": 1,
    "MiniGrid-LavaCrossingS9N2-v0": 1,
    "MiniGrid-MultiRoom-N6-v0": 1,
    "MiniGrid-DoorKey-8x8-v0": 1,
    "MiniGrid-Fetch-8x8-N3-v0": 1,
    "MiniGrid-GoToDoor-8x8-v0": 1,
    "MiniGrid-KeyCorridorS4R3-v0": 1,
    "MiniGrid-ObstructedMaze-2Dlhb-v1": 1,
}
PHASE = 100_000
FLAGS = f"""--total-timesteps 4000000 --phase-steps {PHASE} --anneal-lr --eval-episodes 0
    --num-envs 32 --num-minibatches 4"""


@dataclass
class Args:
    seed: int = 1
    runs: Path = Path("runs", "one_network")
    """gets the script, and a run folder for each seed"""
    out: Path = ROOT / "docs" / "results" / "one-network"
    """the folder of the CSV files"""


def python(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], check=True)


def train(folder: Path, seed: int) -> None:
    script = folder.with_name("ppo_hierarchical_joint.py")
    if not script.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        example = ROOT / "examples" / "ppo_hierarchical.py"
        python(ROOT / "tools" / "recipe.py", "make", "joint", example, "--out", script)
    tasks = ["--env-ids", *COPIES, "--task-steps", *(PHASE * x for x in COPIES.values())]
    python(script, *FLAGS.split(), *tasks, "--seed", seed, "--run-dir", folder, "--resume")


def other_tasks() -> list[str]:
    """Dynamic-Obstacles has three actions, and the network has seven."""
    ids = tasks_of("BabyAI") + tasks_of("MiniGrid")
    return [x for x in ids if x != BOSS and "Dynamic-Obstacles" not in x]


def played(folder: Path, env_ids: list[str], episodes: int) -> pd.DataFrame:
    path = folder / f"played_{episodes}.csv"
    if not path.exists():
        flags = ["--env-ids", *env_ids, "--episodes", episodes, "--out", path]
        python(ROOT / "tools" / "evaluate.py", folder, *flags)
    return pd.read_csv(path)


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    folder = args.runs / str(args.seed)
    train(folder, args.seed)

    table = pd.concat([played(folder, [BOSS], 500), played(folder, other_tasks(), 16)])
    args.out.mkdir(parents=True, exist_ok=True)
    table.round(3).to_csv(args.out / f"{args.seed}.csv", index=False, lineterminator="\n")


if __name__ == "__main__":
    main()
