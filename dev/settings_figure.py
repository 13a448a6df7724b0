"""Draw what each of the usual PPO settings for MiniGrid does to the task switch, in place of ours.

python dev/settings_figure.py runs/settings --out docs/results/settings
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import tyro
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

USUAL = {"gamma": 0.99, "norm_adv": True, "ent_coef": 0.01, "learning_rate": 5e-4}
MEASURES = {
    "return": "Training return",
    "entropy": "Policy entropy",
    "saturated": "Saturated units",
}
COLOURS = ["#0072B2", "#D55E00", "#009E73"]


@dataclass
class Args:
    runs: tyro.conf.Positional[Path]
    """a folder that holds runs of one task script, at any depth"""
    out: Path = Path("report")
    """where to write phases.csv and settings.png"""
    steps: int = 420_000
    """longer runs are cut here"""


def setting_of(flags: dict[str, object]) -> str:
    words = []
    for name, value in USUAL.items():
        if flags[name] == value:
            words.append(f"--{name.replace('_', '-')} {value}".removesuffix(" True"))
    if len(words) == len(USUAL):
        return "all four"
    return " ".join(words) or "defaults"


def phases_of(folder: Path) -> pd.DataFrame:
    """A row for each phase: its mean return and entropy, and the saturation at its end."""
    flags = json.loads((folder / "config.json").read_bytes())["args"]
    length = flags["phase_steps"]
    episodes = pd.read_csv(folder / "episodes.csv").groupby("phase")
    phases = episodes.agg({"env_id": "first", "return": "mean"})
    phases["step"] = (phases.index + 1) * length

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    entropy = pd.Series({event.step: event.value for event in events.Scalars("losses/entropy")})
    phases["entropy"] = entropy.groupby((entropy.index - 1) // length).mean()

    metrics = pd.read_csv(folder / "metrics.csv").query("name == 'saturated'")
    phases["saturated"] = phases["step"].map(metrics.set_index("step")["value"])
    phases = phases.assign(setting=setting_of(flags), seed=flags["seed"])
    return phases[["setting", "seed", "step", "env_id", *MEASURES]]


def draw(phases: pd.DataFrame) -> Figure:
    settings = sorted(set(phases["setting"]), key=lambda setting: (setting != "defaults", setting))
    colours = dict(zip(phases["env_id"].unique(), COLOURS, strict=True))
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    axes = figure.subplots(len(MEASURES), len(settings), sharex=True, sharey="row", squeeze=False)

    for setting, (returns, entropy, saturated) in zip(settings, axes.T, strict=True):
        returns.set_title(setting, fontsize=10)
        saturated.set(xlabel="Steps", ylim=(0, 1.03))
        saturated.xaxis.set_major_formatter(EngFormatter(sep=""))
        for _, run in phases[phases["setting"] == setting].groupby("seed"):
            saturated.plot(run["step"], run["saturated"], color="0.3", linewidth=1)
            for env_id, visits in run.groupby("env_id"):
                returns.plot(visits["step"], visits["return"], color=colours[env_id], linewidth=1)
                entropy.plot(visits["step"], visits["entropy"], color=colours[env_id], linewidth=1)

    for ax, label in zip(axes[:, 0], MEASURES.values(), strict=True):
        ax.set_ylabel(label)
    handles = [Line2D([], [], color=colour) for colour in colours.values()]
    names = [env_id.split("-")[1] for env_id in colours]
    title = "A line for each seed, through the phases that train:"
    figure.legend(handles, names, title=title, loc="outside lower center", ncols=3, frameon=False)
    return figure


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    folders = sorted(path.parent for path in args.runs.rglob("metrics.csv"))
    if not folders:
        sys.exit(f"error: {args.runs} holds no run with a metrics.csv")

    phases = pd.concat(map(phases_of, folders))
    phases = phases[phases["step"] <= args.steps].sort_values(["setting", "seed", "step"])
    args.out.mkdir(parents=True, exist_ok=True)
    phases.to_csv(args.out / "phases.csv", index=False, float_format="%.4g")
    draw(phases).savefig(args.out / "settings.png", dpi=130)


if __name__ == "__main__":
    main()
