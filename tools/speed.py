"""Time our scripts beside Stable-Baselines3: the same networks and settings, one thread each, evaluation off.

python tools/speed.py                             whole runs, which take hours
python tools/speed.py --steps 5000 --envs empty   a quick look

The contestants take turns within each repeat, so that a change in the machine's load meets them all.
"""

import contextlib
import importlib
import io
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

from sb3_baseline import make_model
from suites import ENVS

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
COLUMNS = "encoder|task|precision|steps/s|SB3 steps/s|ratio|environment|acting|update|update / matmul rate".split("|")


@dataclass
class Args:
    steps: int = 140_000
    """steps in each run: a multiple of 1,000, the size of a rollout"""
    repeats: int = 3
    """runs of each contestant, with seeds 1, 2, ..."""
    encoders: tuple[Literal["cnn", "gnn"], ...] = ("cnn", "gnn")
    envs: tuple[Literal["empty", "door", "object"], ...] = ("empty", "door", "object")
    precisions: tuple[Literal["fp32", "bf16"], ...] = ()
    """ours (default: fp32, and bf16 where it is native); Stable-Baselines3 has only fp32"""
    device: Literal["cpu", "cuda"] = "cpu"


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def matmul_rate(precision: str, device: str) -> float:
    """Floating-point operations a second on large square matrices, at best."""
    size, seconds = 1024 if device == "cpu" else 8192, []
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    for _ in range(10):
        start = clock()
        torch.mm(matrix, matrix)
        seconds.append(clock() - start)
    return 2 * size**3 / min(seconds)


def operations_per_view(script: Any) -> float:
    """Of one forward and one backward pass."""
    agent = script.Agent(script.Args())
    with FlopCounterMode(display=False) as counter:
        torch.column_stack(agent(torch.zeros(16, 7, 7, 3, dtype=torch.uint8))).sum().backward()
    return counter.get_total_flops() / 16


def time_ours(script: Any, flags: str) -> Counter:
    """A whole run, logs and checkpoints included: the seconds in its parts, and the views that the updates encoded."""
    spent: Any = Counter()

    def timed(function: Callable) -> Callable:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start, result = clock(), function(*args, **kwargs)
            spent[function.__name__] += clock() - start
            return result

        return wrapper

    def forward(agent: Any, views: Any, plain: Callable = script.Agent.forward) -> Any:
        spent["views"] += len(views) * agent.training
        return plain(agent, views)

    parts = {name: timed(getattr(script, name)) for name in ("main", "collect_rollout", "consult", "update")}
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.multiple(script, **parts),  # type: ignore[call-overload]
        patch.object(script.Agent, "forward", forward),
        patch("sys.argv", ["speed", *flags.split(), "--eval-episodes", "0", "--run-dir", folder]),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        script.main()
    return spent


def time_theirs(script: Any, env_id: str, steps: int, seed: int, device: str) -> float:
    torch.use_deterministic_algorithms(False)  # our scripts turn it on for a GPU; Stable-Baselines3 does not
    start = clock()
    make_model(script.ENCODER, env_id, script.Args(seed=seed), device).learn(steps)
    return clock() - start


def median_and_range(values: list[float], digits: int) -> str:
    return "{:.{d}f} ({:.{d}f}-{:.{d}f})".format(statistics.median(values), min(values), max(values), d=digits)


def figures(steps: int, ours: list[Counter], theirs: list[float], view_seconds: float) -> list[str]:
    """A row of the table. `view_seconds` is what one view would cost an update at the matrix-multiply rate."""
    total: Counter = sum(ours, Counter())
    parts = total["collect_rollout"] - total["consult"], total["consult"], total["update"]
    return [
        median_and_range([steps / run["main"] for run in ours], 0),
        median_and_range([steps / seconds for seconds in theirs], 0),
        median_and_range([seconds / run["main"] for run, seconds in zip(ours, theirs, strict=True)], 1),
        *(f"{seconds / total['main']:.0%}" for seconds in parts),
        f"{total['views'] * view_seconds / total['update']:.0%}",
    ]


def race(args: Args, script: Any, env_id: str, steps: int, repeats: int) -> tuple[dict[str, list], list[float]]:
    ours: dict[str, list] = {precision: [] for precision in args.precisions}
    theirs = []
    for seed in range(1, repeats + 1):
        flags = f"--env-id {env_id} --switch-prob 0 --total-timesteps {steps} --seed {seed}"
        for precision, runs in ours.items():
            runs.append(time_ours(script, f"{flags} --precision {precision}" + " --no-cuda" * (args.device == "cpu")))
        theirs.append(time_theirs(script, env_id, steps, seed, args.device))
    return ours, theirs


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    if args.steps < 1 or args.steps % 1000 or args.repeats < 1:
        sys.exit("error: --steps must be a positive multiple of 1,000, and --repeats 1 or more")
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: --device cuda, but torch finds no GPU")
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    scripts = {encoder: importlib.import_module(f"ppo_{encoder}_domain") for encoder in args.encoders}
    native = {script.device_and_precision(script.Args(cuda=args.device == "cuda"))[1] for script in scripts.values()}
    args.precisions = args.precisions or (("fp32", "bf16") if "bf16" in native else ("fp32",))
    rates: dict[str, float] = {precision: matmul_rate(precision, args.device) for precision in args.precisions}
    print(f"{args.device}, {args.steps} steps, median (least-most) of {args.repeats}; matrix multiply in GFLOP/s:")
    print(", ".join(f"{precision} {rate / 1e9:.0f}" for precision, rate in rates.items()) + "\n")
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    for encoder, script in scripts.items():
        race(args, script, ENVS["empty"], 1000, 1)  # untimed: late imports and first kernels would hit one side only
        for env in args.envs:
            ours, theirs = race(args, script, ENVS[env], args.steps, args.repeats)
            for precision, runs in ours.items():
                row = figures(args.steps, runs, theirs, operations_per_view(script) / rates[precision])
                print("| " + " | ".join([encoder, env, precision, *row]) + " |", flush=True)


if __name__ == "__main__":
    main()
