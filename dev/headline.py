"""The README's picture: the paper's two experiments, and the sequence."""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.lines import Line2D

import analyze
from claims import name_of
from sweep.suites import ENVS


def draw(results: Path) -> None:
    paper = analyze.load(results / "paper" / "runs.zip")
    sequence = analyze.load(results / "sequence" / "runs.zip")
    panels = {
        "New looks: Empty, when switched": [x for x in paper if x.env_id == ENVS["empty"]],
        "The paper's three tasks, in turns": [x for x in paper if x.experiment == "task"],
        "Five tasks, one after another": [x for x in sequence if not x.is_reference],
    }
    with plt.rc_context(analyze.PRINT_STYLE):
        figure, axes = plt.subplots(1, 3, figsize=(8, 2.7), layout="constrained")
        for ax, (title, runs) in zip(axes, panels.items(), strict=True):
            evals = analyze.gather(runs, "evals")
            look = "switched" if runs[0].experiment == "domain" else "original"
            analyze.bands(ax, runs, evals[evals["domain"] == look], "return", "mean return")
            ax.set(title=title, ylim=(0, 1))

            styles = analyze.styles_of(runs)
            lines = [Line2D([], [], color=style["color"]) for style in styles.values()]
            names = [name_of(arm) for arm in styles]
            place = "upper left" if len(names) > 2 else "lower right"
            ax.legend(lines, names, loc=place, frameon=False, fontsize=7, labelspacing=0.2)
        figure.supxlabel("Bands: 95% intervals over 10 seeds or more", fontsize=7)
        figure.savefig(results / "headline.png", dpi=170)
        plt.close(figure)
