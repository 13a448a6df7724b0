"""The picture of a grid: the score against each flag that varies."""

import textwrap
from itertools import product
from pathlib import Path

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from pandas import DataFrame

import analyze


def rows_of(arms: list[analyze.Arm]) -> DataFrame:
    """The scores of arms of one exp_name, once for each flag that varies among them."""
    scores = analyze.score(arms)
    tables = [DataFrame(columns=["env_id", "metric"])]
    for namesakes in analyze.grouped(arms, lambda arm: arm.settings["exp_name"]).values():
        flags = set(analyze.varying(*(arm.settings for arm in namesakes)))
        for flag, arm in product(flags - {"script", "files", "task"}, namesakes):
            family = analyze.as_key(arm.settings | {flag: None})
            tick = analyze.show_setting(arm.settings, flag)
            own = analyze.scores_of(scores, arm)
            own = own[own["env_id"].isin([run.env_id for run in arm.runs])]
            tables.append(own.assign(flag=flag, tick=tick, family=family))
    table = pd.concat(tables[1:] or tables)
    return table[table["metric"].isin([*analyze.HEADLINES, "lifetime_return"])]


def figure_of(arms: list[analyze.Arm], rows: DataFrame) -> Figure:
    """A grey line joins arms that differ in that panel's flag alone."""
    panels = rows.groupby(["metric", "env_id", "flag"])
    figure, axes = analyze.facets([analyze.short(x) for (_, x, _), _ in panels], 2, 1.8)
    for ax, ((metric, _, flag), own) in zip(axes, panels, strict=True):
        ticks = own["tick"].drop_duplicates()
        ticks = ticks.iloc[pd.to_numeric(ticks, errors="coerce").to_numpy().argsort()].tolist()
        family, families = pd.factorize(own["family"])
        shift = 0.4 * ((family + 0.5) / len(families) - 0.5)
        own = own.assign(x=own["tick"].map(ticks.index) + shift).reset_index()
        common = {"x": "x", "y": "value", "ax": ax, "legend": False}
        sns.lineplot(own, style="family", dashes=False, color="0.75", errorbar=None, **common)
        for arm, seeds in own.groupby("arm"):
            style = {"color": analyze.colours_of(arms)[arm], "marker": "o", "err_style": "bars"}
            sns.lineplot(seeds, errorbar=analyze.student_interval, **style, **common)
        ax.set_xticks(range(len(ticks)), [textwrap.fill(x, 36 // len(ticks) + 4) for x in ticks])
        ax.set(xlabel="--" + flag.replace("_", "-"), xlim=(-0.5, len(ticks) - 0.5))
        ax.set_ylabel(textwrap.fill(analyze.METRICS[metric], 24))
    return analyze.with_legend(figure, arms, rows, "Mean and 95% interval over seeds")


def draw(paths: list[str], report: Path) -> None:
    arms, _, _ = analyze.open_arms(analyze.Args(list(map(Path, paths))), lambda _: None)
    if len(rows := rows_of(arms)):
        analyze.plt.switch_backend("agg")
        with analyze.plt.rc_context(analyze.PRINT_STYLE):
            files = analyze.pictures_of("grid", figure_of(arms, rows))
        analyze.write_report(report / "grid", files)
        print(f"the score against each flag: {report / 'grid' / 'grid.png'}")
