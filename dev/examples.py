"""Write examples/ppo_solver.py from the recipes. With --check, only see that it is up to date."""

import argparse
import sys
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tools"))
import recipe  # noqa: E402
from variants.notes import HEADING  # noqa: E402
from variants.stamp import STAMP, stamped  # noqa: E402

SOLVER = ROOT / "examples" / "ppo_solver.py"
HEADER = '''"""PPO that solves MiniGrid's standard tasks, with one setting for all of them.

    python ppo_solver.py --env-ids MiniGrid-DoorKey-8x8-v0

Hard tasks need a larger --total-timesteps. Given several ids, it trains on them in turn.

The algorithm:  Settings, Experiment, Inputs, Encoder, Agent, PPO, Training
Its support:    Speed, Evaluation, Fingerprint, Run folder, Command line

Search for "EDIT:" to find where a change goes. This is ppo_gnn_task.py with the recipes below,
one of which puts a cheaper encoder in the place of its graph.

'''
DEFAULTS = {
    "total_timesteps: int = 1_400_000": "total_timesteps: int = 100_000",
    "phase_steps: int = 14_000": "phase_steps: int = 20_000",
}


def solver() -> str:
    source = recipe.apply("solver", ROOT / "ppo_gnn_task.py")
    release = zlib.crc32(next(STAMP.finditer(source))[1].encode()) % 2**16
    source = HEADER + source.partition(HEADING)[2]
    for old, new in DEFAULTS.items():
        source = source.replace(old, new)
    start = source.index("    env_ids: ")
    end = source.index('    """', start)
    default = '    env_ids: tuple[str, ...] = ("MiniGrid-DoorKey-8x8-v0",)\n'
    source = source[:start] + default + source[end:]
    return stamped(source, f"solver@{release:04x}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing")
    if not parser.parse_args().check:
        SOLVER.write_text(solver(), encoding="utf-8", newline="\n")
    elif SOLVER.read_text(encoding="utf-8") != solver():
        sys.exit(f"error: {SOLVER} is out of date. Run: python dev/examples.py")


if __name__ == "__main__":
    main()
