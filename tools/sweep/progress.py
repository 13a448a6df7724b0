"""A bar for a sweep that counts the steps in its runs' logs, and so knows the time left."""

import contextlib
import os
import re
import statistics
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from sweep.launch import Job


def last_step(log: Path) -> int:
    try:
        with open(log, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1024))
            steps = re.findall(rb"\n(\d+),", file.read())
    except OSError:
        return 0
    return int(steps[-1]) if steps else 0


BUDGETS: dict[Path, int] = {}  # on Windows a run cannot replace its config.json while it is read


def budget(job: Job) -> int | None:
    """From its config.json, or from its flags if it has not begun."""
    folder = job.run_dir.absolute()
    if folder not in BUDGETS and (saved := job.config.get("args", {}).get("total_timesteps")):
        BUDGETS[folder] = saved
    asked = re.findall(r"--total[-_]timesteps[ =](\d[\d_]*)", " ".join(job.flags))
    return BUDGETS.get(folder) or (int(asked[-1]) if asked else None)


def steps_of(jobs: list[Job]) -> tuple[int, int]:
    """Those done and those due. A budget that is not known yet is taken to be like the rest."""
    budgets = [budget(job) for job in jobs]
    usual = round(statistics.mean([x for x in budgets if x] or [0]))
    done = 0
    for job, due in zip(jobs, budgets, strict=True):
        logged = max(last_step(job.run_dir / name) for name in ("episodes.csv", "evals.csv"))
        done += (due or usual) if job.finished else logged
    return done, sum(due or usual for due in budgets)


@contextlib.contextmanager
def shown(jobs: list[Job]) -> Iterator[None]:
    done, due = steps_of(jobs)
    pause = max(1, len(jobs) / 200) if sys.stderr.isatty() else 60  # a log file gets few lines
    has_ended = threading.Event()

    warned: set[Path] = set()

    def redraw() -> None:
        for path in {job.run_dir / "warning.txt" for job in jobs} - warned:
            if path.exists() and (text := path.read_text(encoding="utf-8")):
                bar.write(f"warning: {path.parent}: {text}")
                warned.add(path)
        bar.n, bar.total = steps_of(jobs)
        bar.set_postfix_str(f"{sum(job.finished for job in jobs)} of {len(jobs)} runs")

    def watch() -> None:
        while not has_ended.wait(pause):
            redraw()

    watcher = threading.Thread(target=watch)
    with tqdm(initial=done, total=due, unit="step", unit_scale=True, smoothing=0) as bar:
        watcher.start()
        try:
            yield
        finally:
            has_ended.set()
            watcher.join()
            redraw()
