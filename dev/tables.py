"""The manual's tables that judge no claim. Each is made from docs/results."""

import re
from functools import partial
from pathlib import Path

import pandas as pd
from pandas import DataFrame, Series

import analyze
import benchmark
from one_network import BOSS, COPIES
from sweep import hierarchy
from sweep.suites import MAP, PARTS, PARTS_STEPS, ROOMS, ZOO
from sweep.tiers import METHODS, SB3_ARM, STREAM_METHODS, TIERS


def median_and_range(values: Series) -> str:
    if len(values) == 1:
        return f"{values.iloc[0]:.3f}"
    return f"{values.median():.3f} ({values.min():.2f}-{values.max():.2f})"


def arms_of(results: Path, *suites: str) -> dict[str, analyze.Arm]:
    return {x.name: x for suite in suites for x in analyze.load(results / suite / "runs.zip")}


def evaluations(arm: analyze.Arm, measure: str, row: int) -> Series:
    """Each seed's first evaluation (0), or its last (-1)."""
    return Series([run.logs["evals"][measure].iloc[row] for run in arm.runs])


def zoo(results: Path) -> DataFrame:
    arms = arms_of(results, "map", "zoo")
    rows = []
    for label, task in (MAP | ZOO).items():
        last = evaluations(arms[label], task.measure, -1)
        minutes = Series([float(run.slim["finished"] or "nan") for run in arms[label].runs])
        rows.append((label, f"{task.steps // 1000}k", median_and_range(last), minutes.median()))
    table = DataFrame(rows, columns=["Task", "Steps", "Return", "Minutes"])
    return table.assign(Minutes=table["Minutes"].map("{:.1f}".format))


def hierarchical(results: Path) -> DataFrame:
    arms = arms_of(results, "hierarchical")
    rows = []
    for label, (_, steps, _) in hierarchy.HARD.items():
        row = {"Task": label, "Steps": f"{steps // 1000}k"}
        for title, index in ("Untrained", 0), ("Trained", -1):
            returns = evaluations(arms[label], "return", index)
            row[title] = median_and_range(returns) if index else f"{returns.median():.2f}"
            row[f"{title}, won"] = f"{evaluations(arms[label], 'success', index).median():.1%}"
        rows.append(row)
    return DataFrame(rows)


def hierarchical_parts(results: Path) -> DataFrame:
    evals = analyze.evaluations(results / "hierarchical-parts" / "runs.zip").sort_values("seed")
    rows = []
    for part, is_trained in [*((x, True) for x in hierarchy.PARTS), ("nothing", False)]:
        row = {"Without": part.replace("-", " ") if is_trained else "training"}
        for label, (env_id, steps, _) in hierarchy.EARLY.items():
            own = evals[evals["arm"].str.startswith(f"no-{part} ") & (evals["env_id"] == env_id)]
            returns = own["return"][own["step"] == steps * is_trained]
            row[f"{label}, {steps // 1000}k"] = "/".join(returns.map("{:.2f}".format))
        rows.append(row)
    return DataFrame(rows)


def one_network(results: Path) -> DataFrame:
    """Each seed's mean share of wins over a group of tasks."""
    won = {"Untrained": pd.read_csv(results / "all" / "hierarchical.csv", index_col=0)["untrained"]}
    for path in sorted((results / "one-network").glob("*.csv")):
        won[f"Seed {path.stem}"] = pd.read_csv(path, index_col="env_id")["success"]
    shares = DataFrame(won).dropna()

    groups = shares.groupby(group_of)
    table = groups.mean().map("{:.1%}".format)
    table.insert(0, "Count", groups.size())
    return table.rename_axis("Tasks").reset_index()


def group_of(env_id: str) -> str:
    if env_id == BOSS:
        return "BabyAI's BossLevel"
    return f"{env_id.partition('-')[0]}, {'trained' if env_id in COPIES else 'held out'}"


def edges(results: Path) -> DataFrame:
    return with_and_without_edges(results / "edges" / "runs.zip")


def switches(results: Path) -> DataFrame:
    return with_and_without_edges(results / "switches" / "runs.zip")


def with_and_without_edges(pack: Path) -> DataFrame:
    """The last return on each task, and on each that was evaluated and never trained."""
    arms = analyze.load(pack)
    evals = pd.concat([analyze.gather(arms, log) for log in ("evals", "heldout")])
    evals["arm"] = evals["arm"].str.split().str[0]
    rows = []
    for env_id, own in evals.groupby("env_id"):
        last = own[own["step"] == own["step"].max()].groupby("arm")["return"]
        graph, control = last.get_group("graph"), last.get_group("no-edges")
        low, high, _ = analyze.t_test(graph, control, analyze.ALPHA)
        row = {"Task": re.sub(r".*:|^\w+-(?!v)|-v\d", "", env_id)}
        row["Untrained"] = f"{own['return'][own['step'] == 0].mean():.2f}"
        row["Graph"] = analyze.mean_and_sd(graph)
        row["No edges"] = analyze.mean_and_sd(control)
        rows.append(row | {"Gain": analyze.within(graph.mean() - control.mean(), low, high, "+")})
    return DataFrame(rows)


def race(results: Path) -> DataFrame:
    """Each seed's CPU seconds."""
    runs = pd.read_csv(results / "race" / "race.csv")
    ours = {"solver": "Solver", "hierarchical": "Hierarchical"}
    runs["who"] = runs["agent"].map(ours).fillna("Stable-Baselines3")
    runs["shown"] = runs["seconds"].map("{:.1f}".format).where(runs["reached"], "-")
    cells = runs.groupby(["task", "who"], sort=False)["shown"].agg(" / ".join).unstack(sort=False)
    return cells[["Stable-Baselines3", *ours.values()]].rename_axis("Task").reset_index()


def parts(results: Path) -> DataFrame:
    evals = analyze.evaluations(results / "parts" / "runs.zip").sort_values("seed")
    rows = []
    for part in ("nothing", *PARTS):
        row = {"Without": part}
        for label, steps in PARTS_STEPS.items():
            own = evals[evals["arm"].str.startswith(f"no-{part} ") & (evals["step"] == steps)]
            returns = own["return"][own["env_id"] == ZOO[label].env_id]
            row[f"{label}, {steps // 1000}k"] = "/".join(returns.map("{:.2f}".format))
        rows.append(row)
    return DataFrame(rows)


def is_on(env_id: str, run: analyze.Run) -> bool:
    return run.env_id == env_id


def encoders(results: Path) -> DataFrame:
    """A seed's score in larger rooms is its mean over them."""
    arms = analyze.load(results / "encoders" / "runs.zip")
    columns = {"final_return": "Final", "heldout_return": "Larger"}
    rows = []
    for label, (env_id, *_) in ROOMS.items():
        own = analyze.restricted(arms, partial(is_on, env_id))
        seeds = analyze.score(own).dropna().groupby(["arm", "seed", "metric"], as_index=False)
        scores = seeds["value"].mean()
        found = analyze.arm_rows(analyze.best_first(own, scores, columns), scores, columns)
        rows += [{"Task": label} | row for row in found]
    table = DataFrame(rows)[["Task", "Arm", *columns.values()]]
    table["Task"] = table["Task"].mask(table["Task"].duplicated(), "")
    return table


def sequence(results: Path) -> DataFrame:
    """Its runs come from several machines, so their minutes cannot be compared."""
    table = benchmark.table(analyze.load(results / "sequence" / "runs.zip"))
    return table.drop(columns=["Seeds", "Final success", "Minutes"])


def stream(results: Path) -> DataFrame:
    """The smaller reservoirs have a picture of their own."""
    table = benchmark.table(analyze.load(results / "stream" / "runs.zip"))
    hidden = ["Seeds", "Final success", "Note"]
    return table[~table["Arm"].str.startswith("reservoir-")].drop(columns=hidden)


def tried_on_the_stream(results: Path) -> dict[tuple[str, str], dict[float, float]]:
    """For each arm and its tuned flag, the score of each value, as --tune works it out."""
    arms = analyze.load(results / "stream-tuning" / "runs.zip")
    scores = analyze.score(arms).query("env_id == 'all'")
    means = scores[scores["metric"].isin(TIERS["stream"].measures)].groupby("arm")["value"].mean()
    flags = {name: method.flag for name, (_, method) in STREAM_METHODS.items()}
    found = {}
    for name, flag in (flags | {SB3_ARM: "--learning-rate"}).items():
        key = flag.removeprefix("--").replace("-", "_")
        own = [arm for arm in arms if arm.name.startswith(name)]
        found[name, flag] = dict(sorted((arm.settings[key], means[arm.label]) for arm in own))
    return found


def tuning_grids(results: Path) -> DataFrame:
    """Every value that was tried on either tier, with the score that judged it."""
    scores = analyze.scores(results / "tuning" / "runs.zip")
    final = scores.query("metric == 'final_performance' and env_id == 'all'")
    means = final.groupby("arm")["value"].mean()
    rows = []
    for name, method in METHODS.items():
        rows += [("sequence", name, method.flag, x, means[f"{name}-{x}"]) for x in method.tried]
    for (name, flag), tried in tried_on_the_stream(results).items():
        rows += [("stream", name, flag, x, score) for x, score in tried.items()]
    table = DataFrame(rows, columns=["tier", "arm", "flag", "value", "score"])
    return table.assign(flag=table["flag"].str.removeprefix("--"))


TABLES = [zoo, race, parts, encoders, sequence, stream]
TABLES += [hierarchical, hierarchical_parts, one_network, edges, switches]
MAKERS = {maker.__name__: maker for maker in TABLES}
