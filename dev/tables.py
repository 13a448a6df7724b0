"""The manual's tables that judge no claim. Each is made from docs/results."""

import math
from pathlib import Path

from pandas import DataFrame, Series

import analyze
import benchmark
from sweep.suites import MAP, PARTS, PARTS_STEPS, ROOMS, ZOO, Task
from sweep.tiers import METHODS, SB3_ARM, STREAM_METHODS, TIERS


def median_and_range(values: Series) -> str:
    if len(values) == 1:
        return f"{values.iloc[0]:.3f}"
    return f"{values.median():.3f} ({values.min():.2f}-{values.max():.2f})"


def steps_to_target(run: analyze.Run, task: Task) -> float:
    """Those of its first evaluation that reaches the target, or infinity."""
    evals = run.logs["evals"]
    return min([math.inf, *evals["step"][evals[task.measure] >= task.target]])


def zoo(results: Path, suite: str = "zoo", tasks: dict[str, Task] = ZOO) -> DataFrame:
    """A run's minutes are shared out evenly over its steps."""
    arms = analyze.grouped(analyze.load(results / suite / "runs.zip"), lambda run: run.name)
    rows = []
    for label, task in tasks.items():
        runs = arms[label]
        last = Series([run.logs["evals"][task.measure].iloc[-1] for run in runs])
        steps = Series([steps_to_target(run, task) for run in runs])
        minutes = (
            steps / task.steps * Series([float(run.slim["finished"] or "nan") for run in runs])
        )
        row = {"Task": label, "Target": f"{task.target:g}", "Budget": f"{task.steps // 1000}k"}
        row["Last"] = median_and_range(last) + ("" if last.median() >= task.target else " ✗")
        row["Seeds"] = f"{(steps < math.inf).sum()}/{len(runs)}"
        if steps.median() < math.inf:
            row |= {"Steps": f"{steps.median() / 1000:g}k", "Minutes": f"{minutes.median():.1f}"}
        rows.append(row)
    return DataFrame(rows).fillna("-")


def with_map(results: Path) -> DataFrame:
    return zoo(results, "map", MAP)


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


def encoders(results: Path) -> DataFrame:
    """A seed's score in larger rooms is its mean over them."""
    runs = analyze.load(results / "encoders" / "runs.zip")
    columns = {"area": "Learning", "final_return": "Final", "unseen_gap": "Lost"}
    columns["heldout_return"] = "Larger"
    rows = []
    for label, (env_id, *_) in ROOMS.items():
        own = [run for run in runs if run.env_id == env_id]
        scores = analyze.score_runs(own).groupby(["arm", "seed", "metric"], as_index=False)
        found = analyze.arm_rows(own, scores["value"].mean(), columns)
        rows += [{"Task": label} | row for row in found]
    table = DataFrame(rows)[["Task", "Arm", *columns.values()]]
    table["Lost"] = table["Lost"].str.lstrip(analyze.BEST + analyze.TIED)  # failing loses least
    table["Task"] = table["Task"].mask(table["Task"].duplicated(), "")
    return table


def sequence(results: Path) -> DataFrame:
    """Its runs come from several machines, so their minutes cannot be compared."""
    table = benchmark.table(analyze.load(results / "sequence" / "runs.zip"))
    return table.drop(columns=["Seeds", "Final success", "Minutes"])


def stream(results: Path) -> DataFrame:
    """The smaller reservoirs have a picture of their own."""
    table = benchmark.table(analyze.load(results / "stream" / "runs.zip"))
    hidden = ["Seeds", "Final success"]
    return table[~table["Arm"].str.startswith("reservoir-")].drop(columns=hidden)


def tried_on_the_stream(results: Path) -> dict[tuple[str, str], dict[float, float]]:
    """For each arm and its tuned flag, the score of each value, as --tune works it out."""
    runs = analyze.load(results / "stream-tuning" / "runs.zip")
    scores = analyze.score_runs(runs).query("env_id == 'all'")
    means = scores[scores["metric"].isin(TIERS["stream"].measures)].groupby("arm")["value"].mean()
    flags = {name: method.flag for name, (_, method) in STREAM_METHODS.items()}
    found = {}
    for name, flag in (flags | {SB3_ARM: "--learning-rate"}).items():
        key = flag.removeprefix("--").replace("-", "_")
        own = [run for run in runs if run.name.startswith(name)]
        found[name, flag] = dict(sorted({run.flags[key]: means[run.arm] for run in own}.items()))
    return found


def stream_tuning(results: Path) -> DataFrame:
    tried = tried_on_the_stream(results).items()
    rows = [
        (name, f"{flag} {max(means, key=means.__getitem__):g}") for (name, flag), means in tried
    ]
    return DataFrame(rows, columns=["Arm", "Tuned value"])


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


TABLES = (zoo, with_map, parts, encoders, sequence, stream, stream_tuning)
MAKERS = {maker.__name__: maker for maker in TABLES}
