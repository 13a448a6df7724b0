"""Turn another library's training logs into run folders, which analyze.py draws beside ours.

    python tools/import_logs.py logs/seed1 logs/seed2 --name sb3 --env-id MiniGrid-Empty-8x8-v0

Each path is one run: a monitor.csv, a folder with that of each environment copy, or TensorBoard's
events. These are training returns, so a report says so, and judges them against no evaluation.
"""

import io
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import tyro
from pandas import DataFrame
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


@dataclass
class Args:
    logs: tyro.conf.Positional[list[Path]]
    """a file or a folder for each run"""
    name: str
    """of their arm"""
    env_id: str
    """as in the runs that they are to stand beside"""
    experiment: Literal["domain", "task"] = "domain"
    """the kind of script that made those runs"""
    phase_steps: int = 14_000
    """a point is the mean of the episodes that ended in so many steps"""
    seeds: tuple[int, ...] = ()
    """one for each path (default: 1, 2, ...)"""
    tag: str = "charts/episodic_return"
    """the scalar to take from TensorBoard"""
    out: Path = Path("runs")
    """gets a new folder for each run"""


def read_monitor(path: Path) -> DataFrame:
    """Stable-Baselines3 writes a line of JSON, then r,l,t for each episode."""
    text = path.read_text("utf-8-sig")
    lines = [line for line in text.splitlines() if line.strip(",; \t") and line[0] not in '#"']
    if not lines or not re.match(r"\s*r\s*[,;\t]\s*l\b", lines[0]):
        raise ValueError(f"{path} is no monitor.csv: it lacks the header r,l,t")
    separator = max(",;\t", key=lines[0].count)
    decimal = "," if separator != "," and re.search(r"\d,\d", "\n".join(lines)) else "."
    options = {"sep": separator, "decimal": decimal, "index_col": False, "skipinitialspace": True}
    table = pd.read_csv(io.StringIO("\n".join(lines)), **options).rename(columns=str.strip)

    numbers = table.iloc[:, :3].apply(pd.to_numeric, errors="coerce").astype(float)
    if not (is_whole := np.isfinite(numbers).all(axis=1)).all():
        raise ValueError(f"{path}: episode {is_whole.idxmin() + 1} is torn, or not three numbers")
    return DataFrame({"step": numbers["l"].cumsum(), "return": numbers["r"]})


def read_events(path: Path, tag: str) -> DataFrame:
    events = EventAccumulator(str(path), size_guidance={"scalars": 0}).Reload()  # 0: every one
    if tag not in (tags := events.Tags()["scalars"]):
        raise ValueError(f"{path} has no {tag}. Choose with --tag from {tags}")
    return DataFrame([(x.step, x.value) for x in events.Scalars(tag)], columns=["step", "return"])


def read_episodes(path: Path, tag: str) -> DataFrame:
    """The return of each episode, and the steps of all copies together at its end."""
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    if monitors := [x for x in files if x.name.endswith("monitor.csv" if x != path else ".csv")]:
        episodes = pd.concat(map(read_monitor, monitors), ignore_index=True)
        return episodes.assign(step=episodes["step"] * len(monitors))  # copies step together
    if any("tfevents" in file.name for file in files):
        return read_events(path, tag)
    raise ValueError(f"{path} holds no monitor.csv and no events. Give each run's own folder")


def curve(episodes: DataFrame, args: Args) -> DataFrame:
    """The columns of evals.csv. A last stretch counts if the log covers nine tenths of it."""
    total = (episodes["step"].max() / args.phase_steps + 0.1) // 1 * args.phase_steps
    ends = np.ceil(episodes["step"].clip(lower=1) / args.phase_steps).astype(int) * args.phase_steps
    table = episodes.groupby(ends)["return"].agg(episodes="size", **{"return": "mean"})
    table = table[table.index <= total].reset_index()
    table.insert(1, "env_id", args.env_id)
    table.insert(2, "domain", "original")
    return table.assign(success=np.nan)


def files_of(args: Args, path: Path, seed: int) -> dict[str, str]:
    table = curve(read_episodes(path, args.tag), args)
    if table.empty:
        raise ValueError(f"{path} covers fewer steps than --phase-steps {args.phase_steps}")
    flags = {"exp_name": args.name, "seed": seed, "phase_steps": args.phase_steps}
    flags |= {"total_timesteps": int(table["step"].max())}
    flags |= {"env_id": args.env_id} if args.experiment == "domain" else {"env_ids": [args.env_id]}
    config = {"format": 1, "returns": "training", "experiment": args.experiment, "args": flags}
    config |= {"encoder": "other", "script_sha256": ""}
    return {
        "config.json": json.dumps(config, indent=2),
        "evals.csv": table.to_csv(index=False, lineterminator="\n"),
        "finished": "",
    }


def convert(args: Args) -> None:
    """Nothing is written until every log has been read."""
    seeds = args.seeds or range(1, len(args.logs) + 1)
    if not args.logs or len(set(seeds)) != len(args.logs) or args.phase_steps < 1:
        raise ValueError("give a path and a seed of its own for each run, and --phase-steps from 1")
    if not re.fullmatch(r"\w[^,\n]*", args.env_id):
        raise ValueError(f"--env-id {args.env_id!r} is no environment's id")

    folders = {}
    for path, seed in zip(args.logs, seeds, strict=True):
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.name}__{seed}")
        folder = args.out.expanduser() / name
        if folder.exists():
            raise ValueError(f"{folder} exists, and is never overwritten. Give other --seeds")
        folders[folder] = files_of(args, path.expanduser(), seed)
    for folder, files in folders.items():
        folder.mkdir(parents=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8", newline="\n")
        print(f"wrote {folder}")


def main() -> None:
    try:
        convert(tyro.cli(Args, description=__doc__))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
