"""The manual's own pictures: the encoders, what memory buys, and all of MiniGrid."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from pandas import DataFrame, Series

import analyze
from sweep.suites import ROOMS
from sweep.tiers import RESERVOIRS


def in_unseen_looks(arms: list[analyze.Arm], label: str) -> DataFrame:
    evals = analyze.gather(arms, "evals")
    return evals[(evals["domain"] == "unseen") & (evals["env_id"] == ROOMS[label][0])]


def looks(results: Path, arms: list[analyze.Arm]) -> None:
    figure, axes = analyze.facets(list(ROOMS), len(ROOMS), 1.8)
    for ax, label in zip(axes, ROOMS, strict=True):
        analyze.bands(ax, arms, in_unseen_looks(arms, label), "return", "")
        ax.set_ylim(0, 1.02)
    axes[0].set_ylabel("return in unseen looks")
    analyze.with_legend(figure, arms, analyze.gather(arms, "evals"))
    figure.savefig(results / "encoders" / "unseen.png", dpi=200)


def memory(results: Path) -> None:
    """A reservoir without views is fine-tuning."""
    views = {"fine-tuning": 0} | RESERVOIRS
    scores = analyze.score(analyze.load(results / "stream" / "runs.zip")).query("env_id == 'all'")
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


def bar(ax: Axes, y: float, row: Any, colour: str) -> None:
    ax.barh(y, row["steps"] / 1000, height=0.42, color=colour if row["solved"] else "0.85")
    if not row["solved"]:
        ax.text(11, y, f"missed: {row['success']:.0%} won", va="center", color=colour, fontsize=5)


def all_tasks(results: Path) -> None:
    """Two bars for each task, in three columns, with the families apart."""
    agents = {"hierarchical agent": "hierarchical.csv", "solver": "tasks.csv"}
    tables = {x: pd.read_csv(results / "all" / file, index_col=0) for x, file in agents.items()}
    ids = Series(sorted(tables["solver"].index, key=by_size))
    rows: list[str] = []
    for _, family in ids.groupby(ids.str.extract(r"^MiniGrid-(\D+?)(?:-|S?\d|$)")[0]):
        rows += [*family, ""]

    figure, axes = plt.subplots(1, 3, figsize=(9, 7), layout="constrained")
    gaps = [i for i, env_id in enumerate(rows) if not env_id]
    cuts = [min(gaps, key=lambda i: abs(i - k * len(rows) / 3)) + 1 for k in (1, 2, 3)]
    columns = [rows[start:end] for start, end in pairwise([0, *cuts])]
    for ax, column in zip(axes, columns, strict=True):
        shown = {y: env_id for y, env_id in enumerate(column) if env_id}
        for i, table in enumerate(tables.values()):
            for y, env_id in shown.items():
                bar(ax, y + 0.42 * i - 0.21, table.loc[env_id], analyze.COLOURS[i])
        names = [analyze.short(x).removeprefix("MiniGrid-") for x in shown.values()]
        ax.set_yticks(list(shown), names)
        ax.set(xscale="log", xlim=(10, 1000), ylim=(max(map(len, columns)) - 1, -1))
        ax.set_xticks([10, 100, 1000], ["10k", "100k", "1M"])

    labels = [f"{x}: {y.loc[ids, 'solved'].sum()} of {len(ids)} solved" for x, y in tables.items()]
    lines = [Line2D([], [], color=colour, linewidth=5) for colour in analyze.COLOURS[:2]]
    figure.legend(lines, labels, loc="outside lower center", ncols=2, frameon=False)
    title = "Steps until 90% of 200 fresh episodes are won, on one seed"
    figure.suptitle(f"{title}. Only the solver has to learn to walk")
    figure.savefig(results / "all" / "tasks.png", dpi=150)


def by_size(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(2), name)


def draw(results: Path) -> None:
    encoders = analyze.load(results / "encoders" / "runs.zip")
    with plt.rc_context(analyze.PRINT_STYLE):
        looks(results, encoders)
        memory(results)
        all_tasks(results)
    plt.close("all")
