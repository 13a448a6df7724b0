"""The picture of a grid: the score against each flag that varies."""

import io
import json
import textwrap
from pathlib import Path

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from pandas import DataFrame

import analyze


def rows_of(runs: list[analyze.Run]) -> DataFrame:
    """The scores of arms of one exp_name, once for each flag that varies among them."""
    tables = [DataFrame(columns=["env_id", "metric"])]
    for namesakes in analyze.grouped(runs, lambda run: run.settings["exp_name"]).values():
        for flag in set(analyze.varying_settings(*namesakes)) - {"script", "files", "task"}:
            for own in analyze.arms_of(namesakes):
                family = json.dumps(own[0].settings | {flag: None}, sort_keys=True)
                marks = {"flag": flag, "tick": analyze.show_setting(own[0], flag), "family": family}
                places = [run.env_id for run in own]
                scores = analyze.score_runs(own)
                tables.append(scores[scores["env_id"].isin(places)].assign(**marks))
    table = pd.concat(tables[1:] or tables)
    return table[table["metric"].isin([*analyze.HEADLINES, "lifetime_return"])]


def figure_of(runs: list[analyze.Run], rows: DataFrame) -> Figure:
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
            style = {"color": analyze.colours_of(runs)[arm], "marker": "o", "err_style": "bars"}
            sns.lineplot(seeds, errorbar=analyze.student_interval, **style, **common)
        ax.set_xticks(range(len(ticks)), [textwrap.fill(x, 36 // len(ticks) + 4) for x in ticks])
        ax.set(xlabel="--" + flag.replace("_", "-"), xlim=(-0.5, len(ticks) - 0.5))
        ax.set_ylabel(textwrap.fill(analyze.METRICS[metric], 24))
    return analyze.with_legend(figure, runs, rows, "Mean and 95% interval over seeds")


def draw(paths: list[str], report: Path) -> None:
    runs, _, _ = analyze.open_runs(analyze.Args(list(map(Path, paths))), lambda _: None)
    if len(rows := rows_of(runs)):
        analyze.plt.switch_backend("agg")
        with analyze.plt.rc_context(analyze.PRINT_STYLE):
            figure = figure_of(runs, rows)
            files = {}
            for kind in "png", "pdf":
                figure.savefig(file := io.BytesIO(), format=kind, dpi=200)
                files[f"grid.{kind}"] = file.getvalue()
        analyze.write_report(report / "grid", files)
        print(f"the score against each flag: {report / 'grid' / 'grid.png'}")
