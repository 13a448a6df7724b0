"""Write the scripts in examples/ from the recipes. With --check, only see that they are fresh."""

import argparse
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tools"))
import recipe  # noqa: E402
from variants.notes import HEADING  # noqa: E402
from variants.stamp import stamped  # noqa: E402

SOLVER = """PPO that solves MiniGrid's standard tasks, with one setting for all of them.

    python ppo_solver.py --env-ids MiniGrid-DoorKey-8x8-v0

Hard tasks need a larger --total-timesteps. Given several ids, it trains on them in turn."""
STREAM = """The stream's agent, with nothing against forgetting. Copy it, and add your method.

    python ppo_stream.py --seed 1

If your method is told more about the tasks, add a line here such as "Told: the task, in training".
"""
GUIDE = """

The algorithm:  Settings, Experiment, Inputs, Encoder, Agent, PPO, Training
Its support:    MiniGrid, Evaluation, Fingerprint, Saved agents, Run folder, Files, Command line

Search for "EDIT:" to find where a change goes. Each idea below is explained where its code begins,
and tools/recipe.py adds further ones."""
SOLVER_DEFAULTS = {
    r"total_timesteps: int = 1_400_000": "total_timesteps: int = 100_000",
    r"phase_steps: int = 14_000": "phase_steps: int = 20_000",
    r"(?s)(    env_ids: .*? = )\(.*?\)": r'\1("MiniGrid-DoorKey-8x8-v0",)',
}


def example(opening: str, source: str) -> str:
    """It has an opening of its own, and no siblings whose blocks would need marks."""
    source = f'"""{opening.strip()}{GUIDE}{HEADING}{source.partition(HEADING)[2]}'
    return stamped(re.sub(r"(?m)^ *# (>>>|<<<) .*\n", "", source))


def examples() -> dict[str, str]:
    solver = recipe.apply("solver", ROOT / "ppo_gnn_task.py")
    for old, new in SOLVER_DEFAULTS.items():
        solver = re.sub(old, new, solver, count=1)
    stream = recipe.apply("solver+stream", ROOT / "ppo_gnn_task.py", without=["text"])
    return {
        "ppo_solver.py": example(SOLVER, solver),
        "ppo_stream.py": example(STREAM, stream),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing")
    only_checks = parser.parse_args().check
    for name, source in examples().items():
        path = ROOT / "examples" / name
        if not only_checks:
            path.write_text(source, encoding="utf-8", newline="\n")
        elif path.read_text(encoding="utf-8") != source:
            sys.exit(f"error: {path} is out of date. Run: python dev/examples.py")


if __name__ == "__main__":
    main()
