"""Turn another library's training logs into run folders, which analyze.py draws beside ours.

    python tools/import_logs.py logs/seed1 logs/seed2 --name sb3 --env-id MiniGrid-Empty-8x8-v0

Each path is one run: a monitor.csv, a folder with one for each copy of the environment, or
TensorBoard's event files. They hold training returns, which a report labels as such. All are cut
to the length of the shortest, so that they count as seeds of one method.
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
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.util.tensor_util import make_ndarray


@dataclass
class Args:
    logs: tyro.conf.Positional[list[Path]]
    """a file or a folder for each run"""
    name: str
    """what the report calls these runs"""
    env_id: str
    """the environment on which they trained"""
    experiment: Literal["domain", "task"] = "domain"
    """the kind of script whose runs they will be shown with"""
    phase_steps: int = 14_000
    """a point is the mean of the episodes that ended in so many steps"""
    seeds: tuple[int, ...] = ()
    """one for each path (default: 1, 2, ...)"""
    tag: str = ""
    """the scalar to take from TensorBoard (default: a monitor.csv, or charts/episodic_return)"""
    out: Path = Path("runs")
    """gets a new folder for each run"""


def read_monitor(path: Path) -> DataFrame:
    """Stable-Baselines3 writes a line of JSON, then each episode's return, length and time."""
    lines = path.read_text("utf-8-sig").splitlines()
    headers = [i for i, x in enumerate(lines) if {"r", "l"} <= set(re.split(r'[,;"\s]', x.lower()))]
    if not headers:
        raise ValueError("it is no monitor.csv, since it lacks the header r,l,t")
    separator = max(",;\t", key=lines[headers[0]].count)
    body = io.StringIO("\n".join(lines[headers[0] :]))
    cells = pd.read_csv(body, sep=separator, header=None, dtype=str, keep_default_na=False)
    cells = cells.map(str.strip)
    cells.columns = cells.iloc[0].str.lower()
    cells = cells[1:].loc[(cells != "").any(axis=1)].filter(["r", "l", "t"]).reset_index(drop=True)

    text = " ".join(cells.to_numpy().ravel())
    if "," in text and "." in text or cells["l"].str.contains(r"[.,](?!0$)").any():
        raise ValueError("its numbers may have thousands separators. Save it without them")
    table = cells.replace(",", ".", regex=True).apply(pd.to_numeric, errors="coerce").astype(float)
    if not (is_whole := np.isfinite(table).all(axis=1) & (table["l"] > 0)).all():
        raise ValueError(f"episode {is_whole.idxmin() + 1} is cut short, or is not all numbers")
    time = table.get("t", table["l"].cumsum())
    if not time.is_monotonic_increasing:
        raise ValueError("its times go backwards, so it was sorted or holds two attempts")
    start = re.search(r"t_start\W+(\d+[.,]?\d*)", "".join(lines[: headers[0]]))
    time = time + (float(start[1].replace(",", ".")) if start else 0)
    return DataFrame({"return": table["r"], "length": table["l"], "time": time})


def read_monitors(paths: list[Path]) -> DataFrame:
    """One file for each copy of the environment. The steps are those of all copies together."""
    if len({re.sub(r"\d", "", path.name.lower()) for path in paths}) > 1:
        names = " and ".join(path.name for path in paths)
        raise ValueError(f"{names} may not all be training logs. Give the one that is")
    copies = []
    for path in paths:
        try:
            copies.append(read_monitor(path))
        except ValueError as error:
            raise ValueError(f"{path.name}: {error}" if len(paths) > 1 else error) from error

    episodes = pd.concat(copies, ignore_index=True)
    if np.ptp([copy["length"].sum() for copy in copies]) <= episodes["length"].max():
        steps = pd.concat([copy["length"].cumsum() for copy in copies], ignore_index=True)
        return episodes.assign(step=steps * len(copies))  # they stepped together
    episodes = episodes.sort_values("time", kind="stable")
    return episodes.assign(step=episodes["length"].cumsum())


def read_events(paths: list[Path], tag: str) -> DataFrame:
    """As in TensorBoard, an attempt that goes back to a step replaces all from that step on."""
    files = [list(EventFileLoader(str(path)).Load()) for path in paths]
    tags = set()
    replaced = 0
    points: list[tuple[int, float]] = []
    for events in sorted(filter(None, files), key=lambda events: events[0].wall_time):
        values = [(event.step, value) for event in events for value in event.summary.value]
        tags |= {value.tag for _, value in values}
        own = [(step, make_ndarray(x.tensor).item()) for step, x in values if x.tag == tag]
        for i, (step, value) in enumerate(own):
            while points and (points[-1][0] > step or i == 0 and points[-1][0] == step):
                points.pop()
                replaced += 1
            points.append((step, float(value)))
    if not points:
        raise ValueError(f"it has no {tag}. Choose with --tag from {sorted(tags)}")

    table = DataFrame(points, columns=["step", "return"]).dropna()  # NaN: no episode had ended
    if replaced:
        print(f"  dropped {replaced} points that a later attempt replaced")
    if len(table) < len(points):
        print(f"  dropped {len(points) - len(table)} points that are NaN")
    return table


def read_episodes(path: Path, tag: str) -> DataFrame:
    """The return of each episode, and the step at which it ended."""
    if not path.exists():
        raise ValueError("it does not exist")
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    events = [file for file in files if "tfevents" in file.name]
    monitors = [x for x in files if x.name.lower().endswith("monitor.csv" if x != path else ".csv")]
    training = [
        x for x in monitors if x == path or not re.search("eval|test|valid", x.name.lower())
    ]

    chosen = training if training and not tag else events
    if not chosen:
        wanted = "no TensorBoard events for --tag" if tag else "no monitor.csv and no events"
        raise ValueError(f"it holds {wanted}. Give each run's own folder")
    for file in monitors + events:
        print(f"  {'read' if file in chosen else 'left out'} {file.name}")

    if chosen is training:
        print("  curve: the return of each episode")
        return read_monitors(training)
    tag = tag or "charts/episodic_return"
    print(f"  curve: {tag}")
    return read_events(events, tag)


def read_run(args: Args, path: Path) -> DataFrame:
    print(f"{path}:")
    try:
        episodes = read_episodes(path.expanduser(), args.tag)
        if not np.isfinite(episodes["return"]).all():
            raise ValueError("one of its returns is infinite")
        if phases_in(episodes, args) == 0:
            raise ValueError(f"it covers fewer steps than --phase-steps {args.phase_steps}")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    print(f"  {len(episodes):,} points, up to step {episodes['step'].max():,.0f}")
    return episodes


def phases_in(episodes: DataFrame, args: Args) -> int:
    """A last stretch counts if the log covers nine tenths of it."""
    return int(max(episodes["step"], default=0) / args.phase_steps + 0.1)


def curve(episodes: DataFrame, args: Args, phases: int) -> DataFrame:
    """The rows of evals.csv."""
    ends = np.ceil(episodes["step"].clip(lower=1) / args.phase_steps).astype(int)
    returns = episodes.groupby(ends)["return"]
    every = range(1, phases + 1)
    table = DataFrame({"step": np.array(every) * args.phase_steps}, every)
    table = table.assign(env_id=args.env_id, domain="original")
    table["episodes"] = returns.size().reindex(every, fill_value=0)
    table["return"] = returns.mean().reindex(every, method="bfill")  # a later episode spans a gap
    return table.assign(success=np.nan)


def files_of(args: Args, table: DataFrame, seed: int) -> dict[str, str]:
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
    if not re.fullmatch(r"\w.*", args.env_id):
        raise ValueError(f"--env-id {args.env_id!r} is no environment's id")
    name, *settings = args.env_id.split("@")  # spelled as the training scripts spell it
    version = "-v0" if re.fullmatch(r"(MiniGrid|BabyAI)-(?!.*-v\d+$).*", name) else ""
    args.env_id = "@".join([name + version, *sorted(settings)])

    runs = [read_run(args, path) for path in args.logs]
    phases = min(phases_in(episodes, args) for episodes in runs)
    end = phases * args.phase_steps
    print(f"all are scored up to step {end:,}, the last that each of them reaches")

    folders = {}
    for path, episodes, seed in zip(args.logs, runs, seeds, strict=True):
        if later := (episodes["step"] > end).sum():
            print(f"  dropped {later:,} later points of {path}")
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.name}__{seed}")
        folder = args.out.expanduser() / name
        if folder.exists():
            raise ValueError(f"{folder} exists, and is never overwritten. Give other --seeds")
        folders[folder] = files_of(args, curve(episodes, args, phases), seed)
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
