"""The manual's tables for the suites that judge no claim."""

from pathlib import Path

import pandas as pd
from pandas import DataFrame, Series

import analyze
from claims import name_of
from sweep.suites import ENVS, METHODS, ROOMS, ZOO_STEPS, primary_metrics

ARMS = ["objects", "no-edges", "small-cnn", "paper-gnn"]
MEASURES = {
    "area": "mean return while learning",
    "final_return": "final return",
    "heldout_return": "return in the larger room",
    "switch_gap": "lost under the switched look",
    "unseen_gap": "lost under unseen looks",
}


def median_and_range(values: Series) -> str:
    return f"{values.median():.3f} ({values.min():.2f}-{values.max():.2f})"


def mean_and_sd(values: Series) -> str:
    return f"{values.mean():z.2f} ± {values.std():.2f}"


def zoo(published: Path, _report: Path) -> DataFrame:
    evals = analyze.evaluations(published / "runs.zip")
    reference = pd.read_csv(published / "reference.csv", index_col="env_id")
    minutes = pd.read_csv(published / "minutes.csv").groupby("env_id")["minutes"].median()
    rows = []
    for env_id, steps in ZOO_STEPS.items():
        last = evals[(evals["env_id"] == env_id) & (evals["step"] == steps)]
        row = {"Task": analyze.short(env_id), "Steps": f"{steps:,}"}
        row["Minutes"] = f"{minutes[env_id]:.1f}"
        row["Return"] = median_and_range(last["return"])
        row["Success"] = f"{last['success'].median():.0%}"
        if env_id in reference.index:
            row["The zoo's return"] = f"{reference['return'][env_id]:.3f}"
            row["Its steps"] = f"{reference['steps'][env_id]:,}"
        rows.append(row)
    return DataFrame(rows).fillna("")


def encoders(_published: Path, report: Path) -> DataFrame:
    """An arrow marks an arm that differs from `objects`."""
    scores = pd.read_csv(report / "scores.csv").groupby(["env_id", "metric", "arm"])["value"]
    differing = pd.read_csv(report / "comparisons.csv").query("verdict == 'differs'")
    gaps = differing.set_index(["env_id", "metric", "arm_a"])["difference"].to_dict()
    rows = []
    for trained, larger in ROOMS.values():
        for metric, words in MEASURES.items():
            where = f"{larger} after {trained}" if metric == "heldout_return" else trained
            row = {"Task": analyze.short(trained), "Measure": words}
            for arm in ARMS:
                row[arm] = mean_and_sd(scores.get_group((where, metric, arm)))
                if gap := gaps.get((where, metric, arm)):
                    row[arm] += " ↑" if gap > 0 else " ↓"
            rows.append(row)
    return DataFrame(rows)


def cells(_published: Path, report: Path) -> DataFrame:
    late = pd.read_csv(report / "scores.csv").query("metric == 'late_return'").sort_values("seed")
    rows = []
    for env_id, own in late.groupby("env_id"):
        seeds = own.groupby("arm")["value"].agg(lambda x: ", ".join(x.map("{:.2f}".format)))
        rows.append((analyze.short(env_id), seeds["cells"], seeds["positions"]))
    return DataFrame(rows, columns=["Task", "Without positions", "With positions"])


def invariance(published: Path, _report: Path) -> DataFrame:
    """Its runs on ids are those of the suite `retraining`."""
    rows = []
    for features, folder in {
        "ids": published.with_name("retraining"),
        "relational": published,
    }.items():
        evals = analyze.evaluations(folder / "runs.zip")
        last = evals[(evals["env_id"] == ENVS["empty"]) & (evals["step"] == evals["step"].max())]
        for arm, own in last.groupby("arm"):
            looks = own.groupby("domain")["return"].agg(median_and_range)
            rows.append({"Input": features, "Encoder": name_of(arm)} | looks.to_dict())
    return DataFrame(rows)


def precision(published: Path, _report: Path) -> DataFrame:
    """Its runs in bf16 are those of the suite `paper`."""
    zips = [published / "runs.zip", published.with_name("paper") / "runs.zip"]
    runs, _ = analyze.read_runs(zips)
    runs = [x for x in runs if x.env_id == ENVS["empty"] and x.config["encoder"] == "gnn"]
    analyze.name_arms(runs, ())
    analyze.label_arms(runs, ["ppo_gnn_domain=bf16"])
    pairs = analyze.arm_pairs(runs, ["fp32"])
    compared = analyze.compare(runs, pairs, primary_metrics("precision"), analyze.MARGIN)
    return analyze.verdict_tables(compared, analyze.MARGIN)[0].drop(columns="Where")


def tuning(published: Path, _report: Path) -> DataFrame:
    scores = analyze.scores(published / "runs.zip")
    final = scores.query("metric == 'final_performance' and env_id == 'all'")
    means = final.groupby("arm")["value"].mean()
    rows = []
    for name, method in METHODS.items():
        tried = [f"{value}: {means[f'{name}-{value}']:.3f}" for value in method.tried]
        rows.append((name, method.flag, *tried, str(method.chosen)))
    return DataFrame(rows, columns=["Recipe", "Flag", "Weak", "Medium", "Strong", "Chosen"])


def sequence(published: Path, _report: Path) -> DataFrame:
    return analyze.sequence_table(analyze.load(published / "runs.zip"))


MAKERS = {x.__name__: x for x in (zoo, encoders, cells, invariance, precision, tuning, sequence)}
