"""The manual's own pictures: the README's three results, and the study of encoders."""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from pandas import DataFrame

import analyze
from sweep.suites import ROOMS

HARD = ("DoorKey-8x8", "KeyCorridorS3R3", "MultiRoom-N6", "UnlockPickup")
METHODS = ("fine-tuning", "ewc", "reservoir", "joint")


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


def draw(results: Path) -> None:
    encoders = analyze.load(results / "encoders" / "runs.zip")
    with plt.rc_context(analyze.PRINT_STYLE):
        headline(results, encoders)
        looks(results, encoders)
    plt.close("all")
