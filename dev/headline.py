"""The README's picture: tasks solved, forgetting, and a new look."""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

import analyze
from claims import name_of

HARD = ("DoorKey-8x8", "KeyCorridorS3R3", "MultiRoom-N6", "UnlockPickup")


def panel(ax: Axes, title: str, runs: list[analyze.Run], look: str, label: str) -> None:
    evals = analyze.gather(runs, "evals")
    analyze.bands(ax, runs, evals[evals["domain"] == look], "return", label)
    ax.set(title=title, ylim=(0, 1.02))

    styles = analyze.styles_of(runs)
    lines = [Line2D([], [], color=style["color"]) for style in styles.values()]
    options = {"ncols": 2, "frameon": False, "fontsize": 7, "columnspacing": 1, "handlelength": 1.2}
    ax.legend(
        lines,
        map(analyze.short, styles),
        loc="upper center",
        bbox_to_anchor=(0.5, -0.25),
        **options,
    )


def one_look(results: Path) -> list[analyze.Run]:
    runs = []
    for suite in ("retraining", "invariance"):
        for run in analyze.load(results / suite / "runs.zip"):
            run.name = run.arm = f"{name_of(run.name)}, {run.flags['features']}"
            runs.append(run)
    return runs


def draw(results: Path) -> None:
    zoo = [run for run in analyze.load(results / "zoo" / "runs.zip") if run.name in HARD]
    sequence = [run for run in analyze.load(results / "sequence" / "runs.zip") if run.is_sequence]
    with plt.rc_context(analyze.PRINT_STYLE):
        figure, axes = plt.subplots(1, 3, figsize=(8, 3), layout="constrained")
        panel(axes[0], "One agent on hard tasks", zoo, "original", "return")
        panel(axes[1], "Five tasks, one after another", sequence, "original", "mean return")
        panel(
            axes[2],
            "Empty, trained in one look",
            one_look(results),
            "unseen",
            "return in unseen looks",
        )
        figure.supxlabel("Means, with 95% intervals over 5 seeds (10 in the middle)", fontsize=7)
        figure.savefig(results / "headline.png", dpi=170)
        plt.close(figure)
