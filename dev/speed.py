"""Time our scripts beside Stable-Baselines3, with the same networks and settings.

    python dev/speed.py                             whole runs, which take hours
    python dev/speed.py --steps 5000 --envs empty   a quick look

Each has one thread and no evaluation. Ours run as they are, and with the recipe `reuse`. They
take turns within each repeat, so that a change in the machine's load meets them all.
"""

import contextlib
import importlib
import io
import os
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(ROOT), str(ROOT / "tools")]
import recipe  # noqa: E402
from sb3_baseline import make_model  # noqa: E402
from sweep.suites import ENVS  # noqa: E402

COLUMNS = [
    "encoder",
    "task",
    "recipe",
    "precision",
    "steps/s",
    "SB3 steps/s",
    "ratio",
    "environment",
    "acting",
    "update",
    "update / matmul rate",
]
Spent = dict[str, float]  # seconds in each function of a run, and the "views" that it encoded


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
    baseline_steps: int | None = None
    """time Stable-Baselines3 on so many instead; its cost for a step hardly changes as it learns"""


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def matmul_rate(precision: str, device: str) -> float:
    """Floating-point operations a second on large square matrices, at best."""
    size = 1024 if device == "cpu" else 8192
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    seconds = []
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


def time_ours(script: Any, flags: str) -> Spent:
    """A whole run, with its logs and checkpoints."""
    spent: Any = Counter()

    def timed(name: str, function: Callable) -> Callable:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = clock()
            result = function(*args, **kwargs)
            spent[name] += clock() - start
            return result

        return wrapper

    def forward(agent: Any, views: Any, plain: Callable = script.Agent.forward) -> Any:
        if agent.training:  # only in an update
            spent["views"] += len(views)
        return plain(agent, views)

    def call(agent: Any, views: Any) -> Any:
        plain = torch.nn.Module.__call__
        return (plain if agent.training else timed("acting", plain))(agent, views)

    names = ("main", "collect_rollout", "update")
    parts = {name: timed(name, getattr(script, name)) for name in names}
    command = ["speed", *flags.split(), "--eval-episodes", "0", "--run-dir"]
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.multiple(script, **parts),  # type: ignore[call-overload]
        patch.object(script.Agent, "forward", forward),
        patch.object(script.Agent, "__call__", call),
        patch("sys.argv", [*command, folder]),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        script.main()
    return spent


def time_theirs(script: Any, env_id: str, steps: int, seed: int, device: str) -> float:
    torch.use_deterministic_algorithms(False)  # only our scripts turn it on for a GPU
    start = clock()
    make_model(script.ENCODER, env_id, script.Args(seed=seed), device).learn(steps)
    return clock() - start


def median_and_range(values: list[float], digits: int) -> str:
    median = statistics.median(values)
    return f"{median:.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def figures(steps: int, ours: list[Spent], theirs: list[float], view_seconds: float) -> list[str]:
    """A row of the table. `view_seconds` is one view's cost to an update at the matmul rate."""
    total = {name: sum(run[name] for run in ours) for name in ours[0]}
    environment = total["collect_rollout"] - total["acting"]
    parts = (environment, total["acting"], total["update"])
    ratios = [seconds / run["main"] for run, seconds in zip(ours, theirs, strict=True)]
    return [
        median_and_range([steps / run["main"] for run in ours], 0),
        median_and_range([steps / seconds for seconds in theirs], 0),
        median_and_range(ratios, 1),
        *(f"{seconds / total['main']:.0%}" for seconds in parts),
        f"{total['views'] * view_seconds / total['update']:.0%}",
    ]


def load_variant(base: str, names: str, folder: str, without: tuple[str, ...] = ()) -> Any:
    """The script with these recipes, or as it is, imported from a folder on the path."""
    path = ROOT / f"{base}.py"
    name = "timed_" + re.sub(r"\W", "_", f"{base}_{names}_{without}")
    text = recipe.apply(names, path, without) if names else recipe.read(path)
    Path(folder, f"{name}.py").write_text(text, encoding="utf-8")
    importlib.invalidate_caches()
    return importlib.import_module(name)


def race(
    args: Args, scripts: dict[str, Any], env_id: str, steps: int, repeats: int
) -> tuple[dict[tuple[str, str], list[Spent]], list[float]]:
    """Our runs in each form, and Stable-Baselines3's seconds for as many steps."""
    ours: dict[Any, list[Spent]] = {pair: [] for pair in product(scripts, args.precisions)}
    theirs = []
    for seed in range(1, repeats + 1):
        flags = f"--env-id {env_id} --switch-prob 0 --total-timesteps {steps} --seed {seed}"
        if args.device == "cpu":
            flags += " --no-cuda"
        for (names, precision), runs in ours.items():
            runs.append(time_ours(scripts[names], f"{flags} --precision {precision}"))
        timed = min(steps, args.baseline_steps or steps)
        theirs.append(time_theirs(scripts[""], env_id, timed, seed, args.device) * steps / timed)
    return ours, theirs


def print_row(cells: list[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    if args.steps < 1 or args.steps % 1000 or args.repeats < 1:
        sys.exit("error: --steps must be a positive multiple of 1,000, and --repeats 1 or more")
    if args.baseline_steps is not None and (args.baseline_steps < 1 or args.baseline_steps % 1000):
        sys.exit("error: --baseline-steps must be a positive multiple of 1,000")
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: --device cuda, but torch finds no GPU")

    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    if not args.precisions:
        cnn = importlib.import_module("ppo_cnn_domain")
        _, best = cnn.device_and_precision(cnn.Args(cuda=args.device == "cuda"))
        args.precisions = ("fp32", "bf16") if best == "bf16" else ("fp32",)
    rates: dict[str, float] = {x: matmul_rate(x, args.device) for x in args.precisions}

    print(f"{args.device}, {args.steps} steps, median (least-most) of {args.repeats}")
    for precision, rate in rates.items():
        print(f"matrix multiply in {precision}: {rate / 1e9:.0f} GFLOP/s")
    print()
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))

    with tempfile.TemporaryDirectory() as folder:
        sys.path.insert(0, folder)
        for encoder in args.encoders:
            scripts = {x: load_variant(f"ppo_{encoder}_domain", x, folder) for x in ("", "reuse")}
            race(args, scripts, ENVS["empty"], 1000, 1)  # or late imports would slow one side only
            for env in args.envs:
                ours, theirs = race(args, scripts, ENVS[env], args.steps, args.repeats)
                for (names, precision), runs in ours.items():
                    view_seconds = operations_per_view(scripts[names]) / rates[precision]
                    row = figures(args.steps, runs, theirs, view_seconds)
                    print_row([encoder, env, names or "none", precision, *row])


if __name__ == "__main__":
    main()
