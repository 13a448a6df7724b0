"""The commands that `pip install` makes. Each runs its file just as `python FILE` does."""

import runpy
import sys
from functools import partial
from pathlib import Path

TOOLS = Path(__file__).resolve().parent


def run(path: Path) -> None:
    """A script that is imported cannot tell whether it was patched, so it is run as a program."""
    sys.path.insert(0, str(path.parent))
    runpy.run_path(str(path), run_name="__main__")


ppo_cnn_domain = partial(run, TOOLS.parent / "ppo_cnn_domain.py")
ppo_gnn_domain = partial(run, TOOLS.parent / "ppo_gnn_domain.py")
ppo_cnn_task = partial(run, TOOLS.parent / "ppo_cnn_task.py")
ppo_gnn_task = partial(run, TOOLS.parent / "ppo_gnn_task.py")
reproduce = partial(run, TOOLS / "reproduce.py")
recipe = partial(run, TOOLS / "recipe.py")
evaluate = partial(run, TOOLS / "evaluate.py")
import_logs = partial(run, TOOLS / "import_logs.py")
benchmark = partial(run, TOOLS / "benchmark.py")
