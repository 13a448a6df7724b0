"""Which value of a tuned flag did best, and whether the grid reached far enough."""

from collections.abc import Sequence
from pathlib import Path

from sweep.grid import Axis


def at_the_edge(best: str, tried: list[str]) -> bool:
    try:
        numbers = sorted(map(float, tried))
    except ValueError:  # words have no order
        return False
    return float(best) in (numbers[0], numbers[-1])


def advice(axis: Axis, folders: dict[str, list[Path]], measures: Sequence[str]) -> str:
    """`folders` has the runs of each value, which are judged by the mean of the `measures`."""
    import analyze

    means = {}
    for value, runs in folders.items():
        scores = analyze.scores(*runs)
        own = scores[(scores["env_id"] == "all") & scores["metric"].isin(measures)]
        means[value] = own["value"].mean()
    best = max(means, key=lambda value: means[value])
    listed = ", ".join(f"{value}: {mean:.3f}" for value, mean in means.items())
    names = " and ".join(analyze.METRICS[measure] for measure in measures)
    lines = [f"mean {names} by --{axis.flag}: {listed}"]
    lines.append(f"best: {' '.join(axis.words(best))}")
    if at_the_edge(best, axis.values):
        lines.append("warning: that lies at the grid's edge, so add a value beyond it")
    return "\n".join(lines)
