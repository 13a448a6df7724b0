"""The manual's own pictures: the README's, the encoders, what memory buys, and all of MiniGrid."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from pandas import DataFrame

import analyze
from sweep.suites import ROOMS
from sweep.tiers import RESERVOIRS

HARD = ("DoorKey-8x8", "KeyCorridorS3R3", "MultiRoom-N6", "UnlockPickup")
METHODS = ("fine-tuning", "ewc", "reservoir", "sure_rehearsal")


def panel(ax: Axes, title: str, runs: list[analyze.Run], rows: DataFrame, label: str) -> None:
    analyze.bands(ax, runs, rows, "return", label)
    ax.set(title=title, ylim=(0, 1.02))

    colours = analyze.colours_of(runs)
    lines = [Line2D([], [], color=colour) for colour in colours.values()]
    options = {"ncols": 2, "frameon": False, "fontsize": 7, "columnspacing": 1, "handlelength": 1.2}
    ax.legend(lines, list(colours), loc="upper center", bbox_to_anchor=(0.5, -0.25), **options)


def in_unseen_looks(runs: list[analyze.Run], label: str) -> DataFrame:
    evals = analyze.gather(runs, "evals")
    return evals[(evals["domain"] == "unseen") & (evals["env_id"] == ROOMS[label][0])]


def headline(results: Path, encoders: list[analyze.Run]) -> None:
    zoo = [run for run in analyze.load(results / "zoo" / "runs.zip") if run.name in HARD]
    stream = [run for run in analyze.load(results / "stream" / "runs.zip") if run.name in METHODS]
    curves = {(run.arm, run.seed): analyze.overall(run) for run in stream}
    surveys = pd.concat(curves, names=["arm", "seed", "step"]).reset_index(name="return")
    unseen = in_unseen_looks(encoders, "Match")

    figure, axes = plt.subplots(1, 3, figsize=(8, 3), layout="constrained")
    panel(axes[0], "One agent on hard tasks", zoo, analyze.gather(zoo, "evals"), "return")
    panel(axes[1], "Seven tasks in three looks, in turn", stream, surveys, "return on those met")
    panel(axes[2], "Which door does the key fit?", encoders, unseen, "return in unseen looks")
    figure.supxlabel("Means, with 95% intervals over seeds", fontsize=7)
    figure.savefig(results / "headline.png", dpi=170)


def looks(results: Path, runs: list[analyze.Run]) -> None:
    figure, axes = analyze.facets(list(ROOMS), len(ROOMS), 1.8)
    for ax, label in zip(axes, ROOMS, strict=True):
        analyze.bands(ax, runs, in_unseen_looks(runs, label), "return", "")
        ax.set_ylim(0, 1.02)
    axes[0].set_ylabel("return in unseen looks")
    analyze.with_legend(figure, runs, analyze.gather(runs, "evals"))
    figure.savefig(results / "encoders" / "unseen.png", dpi=200)


def memory(results: Path) -> None:
    """A reservoir without views is fine-tuning."""
    views = {"fine-tuning": 0} | RESERVOIRS
    scores = analyze.scores(results / "stream" / "runs.zip").query("env_id == 'all'")
    scores = scores.assign(views=scores["arm"].map(views)).dropna(subset="views")
    measures = {"lifetime_return": "lifetime return", "final_performance": "final return"}

    figure, axes = plt.subplots(1, 2, figsize=(6, 2.3), sharey=True, layout="constrained")
    for ax, (metric, label) in zip(axes, measures.items(), strict=True):
        own = scores[scores["metric"] == metric]
        ax.plot(own["views"], own["value"], ".", color="0.7")
        ax.plot(own.groupby("views")["value"].mean(), "o-", color=analyze.COLOURS[0])
        ax.set_xscale("symlog", linthresh=10)
        ax.set_xticks(list(views.values()), [f"{count:,}" for count in views.values()])
        ax.set(title=label, xlabel="views that reservoir keeps", ylim=(0, 1))
    figure.supxlabel("Each seed, and their mean. With no views it is fine-tuning", fontsize=7)
    figure.savefig(results / "stream" / "memory.png", dpi=170)


def all_tasks(results: Path) -> None:
    """A bar for each task, in three columns, with the families apart."""
    tasks = pd.read_csv(results / "all" / "tasks.csv")
    tasks["name"] = tasks["env_id"].map(analyze.short).str.removeprefix("MiniGrid-")
    families = tasks["name"].str.extract(r"^(\D+?)(?:-|S?\d|$)")[0]
    tasks = tasks.assign(family=families).sort_values("name", key=lambda x: x.map(by_size))
    rows: list[Any] = []
    for _, own in tasks.groupby("family"):
        rows += [*own.itertuples(), None]

    figure, axes = plt.subplots(1, 3, figsize=(9, 5.6), layout="constrained")
    gaps = [i for i, row in enumerate(rows) if row is None]
    cuts = [min(gaps, key=lambda i: abs(i - k * len(rows) / 3)) + 1 for k in (1, 2, 3)]
    columns = [rows[start:end] for start, end in pairwise([0, *cuts])]
    for ax, column in zip(axes, columns, strict=True):
        shown = {y: row for y, row in enumerate(column) if row}
        for y, row in shown.items():
            ax.barh(y, row.steps / 1000, color=analyze.COLOURS[0] if row.solved else "0.8")
            words = f"{row.steps // 1000}k" if row.solved else f"missed: {row.success:.0%} won"
            ax.text(row.steps / 1000 + 6 if row.solved else 6, y, words, va="center", fontsize=6.5)
        ax.set_yticks(list(shown), [row.name for row in shown.values()])
        ax.set(xlim=(0, 560), ylim=(max(map(len, columns)) - 1, -1), xlabel="thousands of steps")
    solved = f"{tasks['solved'].sum()} of {len(tasks)} tasks are solved"
    figure.suptitle(f"{solved}: steps until 90% of 200 fresh episodes are won, on one seed")
    figure.savefig(results / "all" / "tasks.png", dpi=150)


def by_size(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(2), name)


def draw(results: Path) -> None:
    encoders = analyze.load(results / "encoders" / "runs.zip")
    with plt.rc_context(analyze.PRINT_STYLE):
        headline(results, encoders)
        looks(results, encoders)
        memory(results)
        all_tasks(results)
    plt.close("all")
