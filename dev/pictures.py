"""The manual's own pictures: the encoders, what memory buys, and every task of two libraries."""

import re
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from pandas import DataFrame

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


def bar(ax: Axes, y: float, height: float, row: Any, colour: str) -> None:
    ax.barh(y, row["steps"] / 1000, height=height, color=colour if row["solved"] else "0.85")
    if not row["solved"]:
        ax.text(11, y, f"missed: {row['success']:.0%} won", va="center", color=colour, fontsize=5)


def library_panel(panel: Any, library: str, tables: dict[str, DataFrame]) -> None:
    """A bar for each agent and task, in three columns."""
    ids = sorted(next(iter(tables.values())).index, key=by_size)
    height = 0.84 / len(tables)
    for ax, column in zip(panel.subplots(1, 3), np.array_split(ids, 3), strict=True):
        for i, table in enumerate(tables.values()):
            for y, env_id in enumerate(column):
                bar(
                    ax, y - 0.42 + height * (i + 0.5), height, table.loc[env_id], analyze.COLOURS[i]
                )
        names = [analyze.short(x).removeprefix(f"{library}-") for x in column]
        ax.set_yticks(range(len(column)), names)
        ax.set(xscale="log", xlim=(10, 1000), ylim=(len(column), -1))
        ax.set_xticks([10, 100, 1000], ["10k", "100k", "1M"])

    labels = [f"{x}: {y['solved'].sum()} of {len(ids)} solved" for x, y in tables.items()]
    lines = [Line2D([], [], color=colour, linewidth=5) for colour in analyze.COLOURS[: len(tables)]]
    panel.legend(lines, labels, loc="outside lower center", ncols=2, frameon=False)
    panel.suptitle(library, fontweight="bold")


def all_tasks(results: Path) -> None:
    agents = {"hierarchical agent": "hierarchical.csv", "solver": "tasks.csv"}
    tables = {x: pd.read_csv(results / "all" / file, index_col=0) for x, file in agents.items()}
    figure = plt.figure(figsize=(9, 10), layout="constrained")
    places = figure.add_gridspec(2)
    for row, library in enumerate(["MiniGrid", "BabyAI"]):
        panel = figure.add_subfigure(places[row])
        own = {agent: table.filter(like=library, axis=0) for agent, table in tables.items()}
        library_panel(panel, library, {agent: x for agent, x in own.items() if len(x)})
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
