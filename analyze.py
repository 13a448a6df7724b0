"""From run folders to a report: the paper's tests, and the same questions with the seed as unit.

`python analyze.py runs/` writes report.md, figures, LaTeX tables and three CSV files to report/.
The steps are load, measure, compare, draw and write, with tidy data frames between them.
"""

import hashlib
import json
import math
import re
import sys
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pandas import DataFrame, Series
from scipy import stats

FORMAT = 1
EXPERIMENTS = ["domain", "task"]
DOMAINS = ["original", "switched", "unseen"]
STAGES = ["early", "middle", "late"]


@dataclass
class Args:
    paths: tyro.conf.Positional[list[Path]]
    """run folders, or folders that hold them at any depth"""
    out: Path = Path("report")
    """where to write"""
    baseline: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """an arm to compare the others with; may be repeated (default: the first arm by name)"""


# ==== Load ========================================================================================
# Runs that differ only in these flags belong to one arm.
NOT_SETTINGS = {"seed", "env_id", "run_dir", "resume", "cuda", "torch_deterministic"}
NOT_SETTINGS |= {"track", "capture_video", "keep_checkpoints", "eval_episodes"}


@dataclass
class Run:
    path: Path
    experiment: str
    seed: int
    env_id: str  # "all" in a task run
    settings: dict[str, Any]  # all that makes an arm
    evals: DataFrame
    summaries: dict[str, DataFrame]  # what the paper's figures need of the large episodes.csv
    arm: str = ""


class LeftOut(NamedTuple):
    path: Path
    reason: str


def read_log(path: Path, numbers: list[str], texts: list[str]) -> DataFrame:
    """The named columns, or a ValueError that names the file and the cause."""
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            table = pd.read_csv(path, index_col=False, skipinitialspace=True)
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from error
    table = table.dropna(how="all")

    for name in numbers + texts:
        if name not in table:
            advice = "it must start with a header, separated by commas"
            raise ValueError(f"{path.name} has no column {name}: {advice}")
        if name in numbers:
            values = pd.to_numeric(table[name], errors="coerce")
            values = values.replace([np.inf, -np.inf], np.nan)
        else:
            values = table[name].astype("str").str.strip()
        if values.isna().any():
            row = values.isna().idxmax()
            found = table[name].astype("str").fillna("")[row]
            raise ValueError(f"{path.name}, data row {row + 1}: '{found}' is no valid {name}")
        table[name] = values
    return table[numbers + texts].reset_index(drop=True)


def check_evaluations(
    evals: DataFrame, env_ids: list[str], experiment: str, phase_steps: int, total: int
) -> None:
    """The metrics need each condition exactly once at step 0 and at every phase's end."""
    steps = [*range(0, total, phase_steps), total]
    domains = DOMAINS if experiment == "domain" else ["original"]
    due = pd.MultiIndex.from_product([steps, sorted(set(env_ids)), domains])
    found = pd.MultiIndex.from_frame(evals[["step", "env_id", "domain"]])
    problems = {
        "lacks": due.difference(found),
        "repeats": found[found.duplicated()],
        "should not have": found.difference(due),
    }
    for problem, rows in problems.items():
        if len(rows):
            raise ValueError(f"evals.csv {problem} the row for step {', '.join(map(str, rows[0]))}")


def arm_settings(config: dict[str, Any]) -> dict[str, Any]:
    """All that makes an arm: the flags that can affect learning, the code and the precision."""
    args = config["args"]
    settings = {name: value for name, value in args.items() if name not in NOT_SETTINGS}
    settings["experiment"] = config["experiment"]
    settings["precision"] = config.get("precision", args.get("precision"))
    settings["script"] = config["script_sha256"]
    if edits := config.get("edits"):  # a run resumed with an edit is neither version's
        code = "".join([config["script_sha256"], *edits])
        settings["script"] = hashlib.sha256(code.encode()).hexdigest()
    return settings


def load_run(path: Path) -> Run:
    config = json.loads((path / "config.json").read_bytes())
    if config["format"] > FORMAT:
        raise ValueError(
            f"format {config['format']} is newer than this analyze.py, which reads format {FORMAT}"
        )
    args = config["args"]
    experiment = config["experiment"]
    total = args["total_timesteps"]

    evals = read_log(path / "evals.csv", ["step", "return", "success"], ["env_id", "domain"])
    last = evals["step"].max()
    if len(evals) and last < total and args.get("eval_episodes", 1):
        raise ValueError(f"unfinished: the last evaluation is at step {last:.0f} of {total}")
    if last != total and not (path / "finished").exists():
        raise ValueError("unfinished: it has neither a last evaluation nor the file 'finished'")
    if len(evals):
        env_ids = args.get("env_ids") or [args["env_id"]]
        check_evaluations(evals, env_ids, experiment, args["phase_steps"], total)

    columns = ["step", "phase", "switched", "return", "length"]
    episodes = read_log(path / "episodes.csv", columns, [])
    steps = episodes["step"]
    if not (steps.is_monotonic_increasing and steps.between(1, total).all()):
        raise ValueError("episodes.csv: its steps are out of order, or outside the run")

    summaries = {"curve": binned_returns(episodes)}
    if experiment == "task":
        summaries["stages"] = stage_returns(episodes, args["phase_steps"], total)
    elif args.get("switch_every") != "step":
        summaries["deltas"] = return_deltas(episodes)
    env_id = args.get("env_id", "all")
    return Run(path, experiment, int(args["seed"]), env_id, arm_settings(config), evals, summaries)


def load_runs(paths: list[Path]) -> tuple[list[Run], list[LeftOut]]:
    """The usable runs, and the others with the reason."""
    folders = {}
    for path, name in product(paths, ["config.json", "episodes.csv"]):
        for file in path.rglob(name):
            folders[file.parent.resolve()] = file.parent

    runs: dict[str, Run] = {}
    left_out = []
    for _, path in sorted(folders.items()):
        try:
            run = load_run(path)
            identity = json.dumps([run.settings, run.env_id, run.seed], sort_keys=True)
            first = runs.setdefault(identity, run)
            if first is not run:
                raise ValueError(f"a repeat of seed {run.seed} of {first.path}")
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            cause = f"{type(error).__name__}: {error}"
            left_out.append(LeftOut(path, f"config.json is damaged, or not a run's ({cause})"))
        except (OSError, ValueError) as error:
            left_out.append(LeftOut(path, str(error).strip()))

    name_arms(list(runs.values()))
    return sorted(runs.values(), key=lambda run: (run.arm, run.env_id, run.seed)), left_out


def varying_settings(runs: list[Run]) -> list[str]:
    keys = sorted({key for run in runs for key in run.settings})
    return [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]


def show_setting(run: Run, key: str) -> str:
    value = run.settings.get(key, "unset")
    if key == "script":
        return value[:8]
    return "+".join(map(str, np.ravel(value)))


def name_arms(runs: list[Run]) -> None:
    """An arm is named by its exp_name, and by the settings in which arms of that name differ."""
    for exp_name in {run.settings["exp_name"] for run in runs}:
        namesakes = [run for run in runs if run.settings["exp_name"] == exp_name]
        keys = varying_settings(namesakes)
        for run in namesakes:
            marks = ", ".join(f"{key}={show_setting(run, key)}" for key in keys)
            run.arm = f"{exp_name} ({marks})" if marks else exp_name


def runs_of(runs: list[Run], experiment: str) -> list[Run]:
    return [run for run in runs if run.experiment == experiment]


def arms_of(runs: list[Run]) -> list[str]:
    return sorted({run.arm for run in runs})


def gather(runs: list[Run], name: str) -> DataFrame:
    """One of the summaries, for all runs that have it."""
    parts = [
        run.summaries[name].assign(arm=run.arm, env_id=run.env_id, seed=run.seed)
        for run in runs
        if name in run.summaries
    ]
    if not parts:
        return DataFrame(columns=["arm", "env_id", "seed"])
    return pd.concat(parts, ignore_index=True)


# ==== Measure =====================================================================================
Scores = dict[str, dict[str, float]]  # by environment, then by metric
Recoveries = dict[tuple[str, str], DataFrame]  # by arm and measure


def binned_returns(episodes: DataFrame) -> DataFrame:
    """Figures 3A-C and 4A: the mean return in 1,000-step bins, each named by its last step."""
    bins = np.ceil(episodes["step"] / 1000) * 1000
    return episodes["return"].groupby(bins).mean().reset_index()


def return_deltas(episodes: DataFrame) -> DataFrame:
    """Figures 3D-F: |R(e) - R(e-1)| across a switch and within a domain, in thirds by count."""
    delta = np.abs(np.diff(episodes["return"]))
    changed = np.diff(episodes["switched"]) != 0
    rows = []
    for pairs, values in {"switch": delta[changed], "same": delta[~changed]}.items():
        thirds = np.split(values, [len(values) // 3, 2 * len(values) // 3])
        for stage, third in zip(STAGES, thirds, strict=True):
            if len(third):
                rows.append((pairs, stage, len(third), third.mean(), third.var()))
    return DataFrame(rows, columns=["pairs", "stage", "n", "mean", "variance"])


def pool_deltas(deltas: DataFrame) -> DataFrame:
    """The count, mean and sample SD of all seeds' pairs together, from each seed's own."""
    keys = ["arm", "env_id", "pairs", "stage"]
    rows = []
    if len(deltas):
        for key, seeds in deltas.groupby(keys):
            n = seeds["n"].sum()
            mean = np.average(seeds["mean"], weights=seeds["n"])
            squares = seeds["n"] * (seeds["variance"] + (seeds["mean"] - mean) ** 2)
            sd = math.sqrt(squares.sum() / (n - 1)) if n > 1 else np.nan
            rows.append((*key, n, mean, sd))
    return DataFrame(rows, columns=[*keys, "n", "mean", "sd"])


def stage_returns(episodes: DataFrame, phase_steps: int, total: int) -> DataFrame:
    """The mean return in each third of each phase; NaN where no episode ended."""
    start = episodes["phase"] * phase_steps
    length = np.minimum(phase_steps, total - start)
    stage = np.ceil(3 * (episodes["step"] - start) / length)
    means = episodes["return"].groupby([episodes["phase"], stage]).mean()

    phases = range(math.ceil(total / phase_steps))
    every = pd.MultiIndex.from_product([phases, [1, 2, 3]], names=["phase", "stage"])
    return means.reindex(every).astype(float).reset_index()


def recoveries(stages: DataFrame) -> Recoveries:
    """Figures 4B and 4C: a row for each switch, a column for each stage, NaN if one is empty."""
    tables = {}
    for arm, rows in stages.groupby("arm"):
        for over_seeds in ("mean", "max"):
            level = rows.groupby(["phase", "stage"])["return"].agg(over_seeds)
            level = level.unstack().set_axis(STAGES, axis=1)
            before_switch = level["late"].shift()
            tables[arm, f"recovery_{over_seeds}"] = level.sub(before_switch, axis=0)[1:]
    return tables


def domain_scores(run: Run) -> Scores:
    score = run.evals.pivot(index="step", columns="domain", values="return")
    trained = score[score.index > 0]
    late = score[3 * score.index > 2 * run.settings["total_timesteps"]]
    metrics = {
        "final_return": score["original"].iloc[-1],
        "area": trained["original"].mean(),
        "switched_area": trained["switched"].mean(),
        "late_return": late["original"].mean(),
        "late_sd": late["original"].std(),
        "switch_gap": (late["original"] - late["switched"]).mean(),
        "unseen_gap": (late["original"] - late["unseen"]).mean(),
    }
    return {run.env_id: metrics}


def task_scores(run: Run) -> Scores:
    table = run.evals.pivot(index="step", columns="env_id", values="return")
    table = table.reset_index(drop=True)  # row k is the score when phase k starts
    order = run.settings["env_ids"]
    phases = len(table) - 1
    scores = {}
    for task, score in table.items():
        visits = [phase for phase in range(phases) if order[phase % len(order)] == task]
        absences = pairwise([*visits, phases])
        drops = [score[k + 1] - score[back] for k, back in absences if k + 1 < phases]
        scores[task] = {
            "average_performance": score[len(order) :].mean(),
            "final_performance": score[phases],
            "learned": score[[k + 1 for k in visits]].mean(),
            "forgetting": np.mean(drops) if drops else np.nan,
            "transfer": score[visits[0]] - score[0] if visits and visits[0] > 0 else np.nan,
        }
    return scores | {"all": DataFrame(scores).mean(axis=1).to_dict()}


def score_runs(runs: list[Run]) -> DataFrame:
    """scores.csv. A metric that a run does not define has no row."""
    rows = []
    for run in runs:
        if run.evals.empty:
            continue
        scores = domain_scores(run) if run.experiment == "domain" else task_scores(run)
        for env_id, metrics in scores.items():
            for metric, value in metrics.items():
                if pd.notna(value):
                    rows.append((run.arm, run.seed, env_id, metric, value))
    return DataFrame(rows, columns=["arm", "seed", "env_id", "metric", "value"])


# ==== Compare =====================================================================================
Pair = tuple[str, str]  # an arm (a) and its baseline (b)
Moments = tuple[float, float, int]  # a sample's mean, SD and size
Row = dict[str, Any]  # of a table, by column


def arm_pairs(runs: list[Run], baselines: tuple[str, ...]) -> list[Pair]:
    """Each arm (a) with each baseline (b) of its experiment."""
    if unknown := set(baselines) - set(arms_of(runs)):
        sys.exit(f"error: --baseline {min(unknown)} is not an arm. The arms are {arms_of(runs)}")
    pairs = []
    for experiment in EXPERIMENTS:
        arms = arms_of(runs_of(runs, experiment))
        chosen = [arm for arm in arms if arm in baselines] or arms[:1]
        pairs += [(a, b) for b in chosen for a in arms if a != b]
    return pairs


def varies(*samples: Any) -> bool:
    """Whether any sample spreads beyond rounding. A test on constants gives a p of pure noise."""
    return any(len(sample) > 1 and np.ptp(sample) > 1e-9 for sample in samples)


def levene(a: np.ndarray, b: np.ndarray, center: str) -> tuple[float, float]:
    """F and p. Two values are always equally far from their centre, so it takes three."""
    distances = [abs(sample - getattr(np, center)(sample)) for sample in (a, b)]
    if min(len(a), len(b)) < 3 or not varies(*distances):
        return np.nan, np.nan
    return tuple(stats.levene(a, b, center=center))


def student(a: Moments, b: Moments) -> Row:
    """Student's t between two samples."""
    mean_a, sd_a, n_a = a
    mean_b, sd_b, n_b = b
    row = {"mean_a": mean_a, "sd_a": sd_a, "mean_b": mean_b, "sd_b": sd_b}
    if min(n_a, n_b) > 1 and max(sd_a, sd_b) > 1e-9:
        statistic, p = stats.ttest_ind_from_stats(*a, *b)
        row |= {"statistic": statistic, "df": n_a + n_b - 2, "p": p}
    return row


def describe(a: Series, b: Series) -> Row:
    return {"mean_a": a.mean(), "sd_a": a.std(), "mean_b": b.mean(), "sd_b": b.std()}


def stage_tests(recovery: DataFrame, measure: str) -> Iterator[Row]:
    """Figures 4B and 4C within one arm: each stage against the next, paired by switch."""
    for first, second in pairwise(STAGES):
        row = {"test": f"{measure}_stage_t", "env_id": "all", "stage": f"{first}-{second}"}
        if varies(recovery[first] - recovery[second]):
            test = stats.ttest_rel(recovery[first], recovery[second])
            row |= {"statistic": test.statistic, "df": test.df, "p": test.pvalue}
        yield row | describe(recovery[first], recovery[second])


def delta_tests(deltas: DataFrame, a: str, b: str) -> Iterator[Row]:
    """Figures 3D-F between two arms."""
    across = deltas[deltas["pairs"] == "switch"]
    across = across.set_index(["arm", "env_id", "stage"])[["mean", "sd", "n"]]
    for env_id, stage in product(deltas["env_id"].unique(), STAGES):
        if (a, env_id, stage) in across.index and (b, env_id, stage) in across.index:
            moments = [tuple(across.loc[arm, env_id, stage]) for arm in (a, b)]
            yield {"test": "abs_delta_t", "env_id": env_id, "stage": stage} | student(*moments)


def recovery_tests(recovery_a: DataFrame, recovery_b: DataFrame, measure: str) -> Iterator[Row]:
    """Figures 4B and 4C between two arms: their means, then their variances."""
    for stage in STAGES:
        a = recovery_a[stage]
        b = recovery_b[stage]
        row = {"env_id": "all", "stage": stage} | describe(a, b)

        means = student((a.mean(), a.std(), len(a)), (b.mean(), b.std(), len(b)))
        yield row | {"test": f"{measure}_t"} | means

        statistic, p = levene(a.to_numpy(), b.to_numpy(), "mean")
        variances = {"statistic": statistic, "df": len(a) + len(b) - 2, "p": p}
        yield row | {"test": f"{measure}_levene"} | variances


def paper_tests(deltas: DataFrame, recovery: Recoveries, pairs: list[Pair]) -> DataFrame:
    """paper_tests.csv. Episodes and switches are not independent, so these p are too small."""
    complete = {key: table.dropna() for key, table in recovery.items() if len(table.dropna())}
    rows = []
    for (arm, measure), table in complete.items():
        rows += [{"arm_a": arm, "arm_b": arm} | row for row in stage_tests(table, measure)]
    for a, b in pairs:
        tests = list(delta_tests(deltas, a, b))
        for arm, measure in complete:
            if arm == a and (b, measure) in complete:
                tests += recovery_tests(complete[a, measure], complete[b, measure], measure)
        rows += [{"arm_a": a, "arm_b": b} | row for row in tests]
    columns = "arm_a arm_b test env_id stage mean_a sd_a mean_b sd_b statistic df p"
    return DataFrame(rows, columns=columns.split())


def holm(p: Series) -> Series:
    """Holm's correction, over the rows that have a p."""
    ranked = p.dropna().sort_values()
    scaled = ranked * np.arange(len(ranked), 0, -1)
    return scaled.cummax().clip(upper=1).reindex(p.index)


def compare_seeds(a: np.ndarray, b: np.ndarray) -> Row:
    """Welch's test, P(a > b) and Brown-Forsythe's test of spread, from one value for each seed."""
    gaps = (a[:, None] - b).round(12)
    row = {
        "n_a": len(a),
        "n_b": len(b),
        "difference": a.mean() - b.mean(),
        "prob_improvement": (np.sign(gaps).mean() + 1) / 2,
        "sd_a": Series(a).std(),
        "sd_b": Series(b).std(),
        "spread_p": levene(a, b, "median")[1],
    }
    if min(len(a), len(b)) > 1 and varies(a, b):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            test = stats.ttest_ind(a, b, equal_var=False)  # it warns if one side is constant
        row["ci_low"], row["ci_high"] = test.confidence_interval(0.95)
        row["p"] = test.pvalue
    return row


def compare_arms(scores: DataFrame, pairs: list[Pair]) -> DataFrame:
    """comparisons.csv."""
    groups = scores.groupby(["arm", "env_id", "metric"], sort=False)["value"]
    samples = {key: values.to_numpy() for key, values in groups}
    rows = []
    for (a, b), (arm, env_id, metric) in product(pairs, samples):
        if arm == a and (b, env_id, metric) in samples:
            row = {"arm_a": a, "arm_b": b, "env_id": env_id, "metric": metric}
            rows.append(row | compare_seeds(samples[a, env_id, metric], samples[b, env_id, metric]))
    columns = "arm_a arm_b env_id metric n_a n_b difference ci_low ci_high p p_holm"
    columns += " prob_improvement sd_a sd_b spread_p"
    table = DataFrame(rows, columns=columns.split())
    return table.assign(p_holm=table.groupby(["arm_a", "arm_b"])["p"].transform(holm))


def interquartile_means(scores: DataFrame) -> DataFrame:
    """Each arm's IQM over environments and seeds. The bootstrap redraws within environments."""
    chosen = scores["metric"].isin(["late_return", "average_performance"])
    chosen &= scores["env_id"] != "all"
    rows = []
    for (arm, metric), table in scores[chosen].groupby(["arm", "metric"]):
        strata = [values.to_numpy() for _, values in table.groupby("env_id")["value"]]
        rng = np.random.default_rng(0)
        draws = np.hstack([rng.choice(values, (2000, len(values))) for values in strata])
        interval = np.percentile(stats.trim_mean(draws, 0.25, axis=1), [2.5, 97.5])
        if min(map(len, strata)) < 2:
            interval[:] = np.nan
        rows.append((arm, metric, len(strata), stats.trim_mean(table["value"], 0.25), *interval))
    return DataFrame(rows, columns=["arm", "metric", "environments", "iqm", "ci_low", "ci_high"])


# ==== Draw ========================================================================================
# Okabe and Ito's
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
Styles = dict[str, dict[str, Any]]  # for each arm


def arm_styles(runs: list[Run]) -> Styles:
    """A colour for each arm, by name within its experiment. After eight arms, the dashes change."""
    styles = {}
    for experiment in ("domain", "task"):
        for i, arm in enumerate(sorted({run.arm for run in runs if run.experiment == experiment})):
            styles[arm] = {"color": COLOURS[i % 8], "linestyle": ["-", "--", ":", "-."][i // 8 % 4]}
    return styles


def short(env_id: str) -> str:
    return re.sub(r"^MiniGrid-|-v\d+$", "", env_id)


def band(ax: Axes, rows: DataFrame, styles: Styles, title: str, ylabel: str) -> None:
    """Each arm's mean over seeds, in a band from the worst seed to the best."""
    for arm, returns in rows.groupby("arm"):
        curve = returns.groupby("step")["return"].agg(["min", "mean", "max"]).astype(float)
        ax.fill_between(
            curve.index,
            curve["min"],
            curve["max"],
            color=styles[arm]["color"],
            alpha=0.18,
            linewidth=0,
        )
        ax.plot(curve.index, curve["mean"], linewidth=1.2, **styles[arm])
    ax.set(title=title, xlabel="environment steps", ylabel=ylabel)
    ax.xaxis.set_major_formatter(lambda step, _: f"{step / 1000:g}k")


def by_stage(
    ax: Axes, tables: dict[str, DataFrame], styles: Styles, shift: float = 0, **marker: Any
) -> None:
    """Each arm's `mean` and `sd` in the three stages."""
    for arm, table in tables.items():
        places = np.arange(3) + (
            list(styles).index(arm) - (len(styles) - 1) / 2 + shift
        ) * 0.7 / len(styles)
        table = table.reindex(STAGES)
        ax.errorbar(
            places,
            table["mean"],
            table["sd"],
            fmt="o",
            capsize=2,
            color=styles[arm]["color"],
            **marker,
        )
    ax.set(xticks=range(3), xticklabels=STAGES, xlabel="stage", xlim=(-0.5, 2.5))


def shade_phases(ax: Axes, runs: list[Run], shades: dict[str, float]) -> None:
    """Grey behind each phase whose task is in `shades`, if all runs follow one schedule."""
    schedules = {(tuple(run.settings["env_ids"]), run.settings["phase_steps"]) for run in runs}
    if len(schedules) == 1:
        (order, length), total = (
            schedules.pop(),
            max(run.settings["total_timesteps"] for run in runs),
        )
        for phase, start in enumerate(range(0, total, length)):
            alpha = shades.get(order[phase % len(order)], 0)
            ax.axvspan(
                start, min(start + length, total), color="black", alpha=alpha, linewidth=0, zorder=0
            )


def all_evals(runs: list[Run]) -> DataFrame:
    return pd.concat([run.evals.assign(arm=run.arm) for run in runs], ignore_index=True)


def domain_figures(
    runs: list[Run], deltas: DataFrame, styles: Styles
) -> Iterator[tuple[str, str, Figure]]:
    env_ids, curves, evals = (
        sorted({run.env_id for run in runs}),
        gather(runs, "curve"),
        all_evals(runs),
    )
    figure = Figure((max(6.5, 4.2 * len(env_ids)), 6.5), layout="constrained")
    for (top, bottom), env_id in zip(
        figure.subplots(2, len(env_ids), squeeze=False).T, env_ids, strict=True
    ):
        band(top, curves[curves["env_id"] == env_id], styles, short(env_id), "training return")
        for pairs, shift, marker in (
            ("switch", -0.17, {}),
            ("same", 0.17, {"markerfacecolor": "white", "alpha": 0.6}),
        ):
            rows = deltas[(deltas["env_id"] == env_id) & (deltas["pairs"] == pairs)].set_index(
                "stage"
            )
            by_stage(bottom, dict(list(rows.groupby("arm"))), styles, shift, **marker)
        bottom.set(
            title="filled: across a switch; open: same domain",
            ylabel="|change in return|, mean and SD",
        )
    yield (
        "figure3",
        "The paper's Figure 3. The open points are the noise floor of the filled ones.",
        figure,
    )
    if len(evals):
        figure = Figure((12.6, 0.6 + 2.8 * len(env_ids)), layout="constrained")
        for axes, env_id in zip(
            figure.subplots(len(env_ids), 3, squeeze=False, sharey=True), env_ids, strict=True
        ):
            for ax, domain in zip(axes, ["original", "switched", "unseen"], strict=True):
                rows = evals[(evals["env_id"] == env_id) & (evals["domain"] == domain)]
                band(ax, rows, styles, f"{short(env_id)}, {domain}", "evaluation return")
        yield "domains", "Evaluation in the original, the switched and unseen domains.", figure


def task_figures(
    runs: list[Run], recovery: dict, styles: Styles
) -> Iterator[tuple[str, str, Figure]]:
    tasks, evals = (
        list(dict.fromkeys(task for run in runs for task in run.settings["env_ids"])),
        all_evals(runs),
    )
    figure = Figure((12.6, 6.5), layout="constrained")
    axes = figure.subplot_mosaic("AA;BC")
    title = "shaded from light to dark: " + ", ".join(map(short, tasks))
    band(axes["A"], gather(runs, "curve"), styles, textwrap.fill(title, 120), "training return")
    shade_phases(axes["A"], runs, {task: 0.15 * i / len(tasks) for i, task in enumerate(tasks)})
    for panel, over_seeds in ("B", "mean"), ("C", "max"):
        tables = {
            arm: table.dropna()
            for (arm, name), table in recovery.items()
            if name.endswith(over_seeds)
        }
        by_stage(
            axes[panel],
            {arm: DataFrame({"mean": t.mean(), "sd": t.std()}) for arm, t in tables.items()},
            styles,
        )
        axes[panel].set(
            title=f"{over_seeds} over seeds", ylabel="recovery, mean and SD over switches"
        )
    yield (
        "figure4",
        "The paper's Figure 4. Tasks are shaded if all arms follow one schedule.",
        figure,
    )
    if len(evals):
        figure = Figure((12.6, 0.6 + 2.2 * len(tasks)), layout="constrained")
        for ax, task in zip(
            figure.subplots(len(tasks), squeeze=False, sharey=True)[:, 0], tasks, strict=True
        ):
            band(ax, evals[evals["env_id"] == task], styles, short(task), "evaluation return")
            shade_phases(ax, runs, {task: 0.1})
        yield (
            "tasks",
            "Each task's score through the whole schedule. Its own phases are shaded.",
            figure,
        )


def draw(runs: list[Run], deltas: DataFrame, recovery: dict, out: Path) -> dict[str, str]:
    """Save the figures, and return the caption of each."""
    captions = {}
    for experiment, figures, data in (
        ("domain", domain_figures, deltas),
        ("task", task_figures, recovery),
    ):
        members = [run for run in runs if run.experiment == experiment]
        styles = arm_styles(members)
        for name, captions[name], figure in figures(members, data, styles) if members else ():
            lines = [figure.axes[0].plot([], [], **style)[0] for style in styles.values()]
            labels = [" " + textwrap.fill(arm, 70).replace("$", r"\$") for arm in styles]
            figure.legend(lines, labels, loc="outside lower center", ncols=2, frameon=False)
            figure.savefig(out / f"{name}.png", dpi=130, bbox_inches="tight")
            figure.savefig(
                out / f"{name}.pdf", metadata={"CreationDate": None}, bbox_inches="tight"
            )
    return captions


# ==== Write =======================================================================================
HEADLINES = {"late_return": "switch_gap", "average_performance": "forgetting"}
LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
}
LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "±": r"$\pm$",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
LATEX |= {character: "\\" + character for character in "&%$#_{}"}
NOTES = {
    "scores": "Mean ± SD over seeds, from the evaluations. An agent that learns nothing has no "
    "gap and forgets nothing, so read those columns with the returns beside them.",
    "iqm": "The mean of the middle half of an arm's scores over environments and seeds, with a "
    "95% bootstrap interval. With few seeds the interval is too narrow.",
    "comparisons": "Arm a minus arm b, with Welch's 95% interval. Holm's correction covers all "
    "of a pair's rows. The last column tests the spread between seeds: five seeds almost never "
    "show even a threefold difference in it, and ten usually do. "
    "A dash means too few seeds, or scores that do not vary.",
    "paper_tests": "These pool episodes or switches, which are not independent, so their p values "
    "overstate the evidence. Recovery subtracts one task's score from another's: "
    "an agent that learns less has less variance.",
}


def verdict(row: Series) -> str:
    """One comparison in words."""
    if min(row["n_a"], row["n_b"]) < 2:
        return f"differs by {row['difference']:+.3f}, but one seed is too few to tell"
    if pd.isna(row["p"]):
        return f"differs by {row['difference']:+.3f}; no score varies, so there is nothing to test"
    figures = f"{row['difference']:+.3f}, "
    figures += f"95% interval {row['ci_low']:+.3f} to {row['ci_high']:+.3f}"
    figures += f", corrected p {row['p_holm']:.2g}"
    if row["p_holm"] < 0.05:
        return f"is {'higher' if row['difference'] > 0 else 'lower'} ({figures})"
    return f"shows no clear difference ({figures}): too few seeds to tell its sign"


def summarise(
    runs: list[Run], scores: DataFrame, comparisons: DataFrame, recovery: dict
) -> list[str]:
    """Each arm's returns, then each comparison, then what could not be measured."""
    lines = []
    overall = scores[
        (scores["env_id"] == "all") | (scores["metric"].isin(["late_return", "switch_gap"]))
    ]
    for (arm, env_id), rows in overall.groupby(["arm", "env_id"]):
        means, seeds = rows.groupby("metric")["value"].mean(), rows["seed"].nunique()
        shown = [metric for pair in HEADLINES.items() for metric in pair if metric in means] or [
            "final_performance"
        ]
        figures = " and ".join(
            f"{metric.replace('_', ' ')} {means[metric]:.3f}" for metric in shown
        )
        place = "over all tasks" if env_id == "all" else f"on {short(env_id)}"
        lines.append(f"{arm} has {figures} {place} ({seeds} seed{'s' * (seeds > 1)}).")
    chosen = comparisons["metric"].isin(["late_return", "switch_gap"])
    chosen |= comparisons["metric"].isin(["average_performance", "forgetting"]) & (
        comparisons["env_id"] == "all"
    )
    for (a, b, env_id), rows in comparisons[chosen].groupby(["arm_a", "arm_b", "env_id"]):
        findings = " ".join(
            f"{row['metric'].replace('_', ' ').capitalize()} {verdict(row)}."
            for _, row in rows.iterrows()
        )
        lines.append(
            f"{a} against {b}{'' if env_id == 'all' else ' on ' + short(env_id)}: {findings}"
        )
    if comparisons.empty:
        lines.append("No two arms have scores on the same environment, so none are compared.")
    elif comparisons[["n_a", "n_b"]].min(axis=None) < 10:
        lines.append("With fewer than ten seeds in an arm, most differences in spread go unseen.")
    if bare := sorted({run.arm for run in runs if run.evals.empty}):
        lines.append(
            f"Runs without evaluations have training curves but no scores: {', '.join(bare)}."
        )
    switching = {
        run.arm for run in runs if "switch" in set(run.summaries.get("deltas", {}).get("pairs", ()))
    }
    if steady := {run.arm for run in runs if run.experiment == "domain"} - switching:
        lines.append(
            f"Figure 3D-F needs switches between episodes, which {len(steady)} of the arms lack."
        )
    for (arm, measure), table in recovery.items():
        if measure == "recovery_mean" and (empty := len(table) - len(table.dropna())):
            lines.append(
                f"Recovery leaves out {empty} of the {len(table)} switches of {arm}: "
                "a stage has no episode."
            )
    return lines


def score_table(scores: DataFrame) -> DataFrame:
    """A row for each arm and environment, a column for each metric."""
    cells = scores.groupby(["env_id", "arm", "metric"])["value"].agg(
        lambda x: f"{x.mean():.3f}" + (f" ± {x.std():.3f}" if len(x) > 1 else "")
    )
    table = cells.unstack()[scores["metric"].unique()]
    table.insert(0, "seeds", scores.groupby(["env_id", "arm"])["seed"].nunique())
    return table.reset_index()


def as_text(table: DataFrame) -> list[list[str]]:
    """The header and the rows, rounded for reading."""

    def cell(column: str, value: Any) -> str:
        if pd.isna(value):
            return "-"
        if isinstance(value, float):
            return format(
                value,
                ".2g"
                if column in ("p", "p_holm", "spread_p")
                else ".0f"
                if column == "df"
                else ".3f",
            )
        return short(value) if column == "env_id" else str(value)

    return [
        list(table),
        *([cell(column, x) for column, x in row.items()] for row in table.to_dict("records")),
    ]


def escape_markdown(text: str) -> str:
    text = " ".join(text.split())
    return re.sub(
        r"[\\`*\[\]<>|$~&#]|(?<![^\W_])_|_(?![^\W_])|^[-+](?= )|(?<=^\d)[.)](?= )", r"\\\g<0>", text
    )


def markdown_table(table: DataFrame) -> str:
    header, *rows = (
        "| " + " | ".join(x if x == "-" else escape_markdown(x) for x in row) + " |"
        for row in as_text(table)
    )
    return "\n".join([header, "|---" * table.shape[1] + "|", *rows])


def latex_table(table: DataFrame) -> str:
    header, *rows = (
        " & ".join(x.translate(str.maketrans(LATEX)) for x in row) + r" \\"
        for row in as_text(table)
    )
    lines = [
        rf"\begin{{tabular}}{{{'l' * table.shape[1]}}}",
        r"\hline",
        header,
        r"\hline",
        *rows,
        r"\hline",
    ]
    return "\n".join([*lines, "\\end{tabular}\n"])


def write_csv(table: DataFrame, path: Path) -> None:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    table.replace(r"^([=+\-@\t\r])", r"'\1", regex=True).to_csv(
        path, index=False, float_format="%.12g"
    )


def write_report(
    out: Path, summary: list[str], left_out: list[str], captions: dict, tables: dict
) -> None:
    parts = ["# Report", "\n".join(f"- {escape_markdown(line)}" for line in summary)]
    if left_out:
        parts += ["## Runs left out", "\n".join(f"- {escape_markdown(line)}" for line in left_out)]
    parts += [
        "## Figures",
        "Lines are means over seeds. Bands run from the worst seed to the best.",
    ]
    parts += [f"{caption}\n\n![{name}]({name}.png)" for name, caption in captions.items()]
    for name, (title, note, table) in tables.items():
        parts += [f"## {title}", NOTES[note], markdown_table(table)]
        (out / f"{name}.tex").write_text(latex_table(table), encoding="utf-8")
    (out / "report.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def analyze(args: Args) -> None:
    if missing := [path for path in args.paths if not path.is_dir()]:
        sys.exit(f"error: {missing[0]} is not a folder")
    runs, unusable = load_runs(args.paths)
    left_out = [f"{path}: {reason}" for path, reason in unusable]
    print("".join(f"left out {line}\n" for line in left_out), end="")
    if not runs:
        sys.exit(
            f"error: nothing to analyse: no finished run in "
            f"{', '.join(map(str, args.paths)) or 'any PATH'}"
        )
    scores = score_runs(runs)
    pairs = arm_pairs(runs, args.baseline)
    deltas = pool_deltas(gather(runs, "deltas"))
    recovery = recoveries(gather(runs, "stages"))
    comparisons = compare_arms(scores, pairs)
    tests = paper_tests(deltas, recovery, pairs)

    args.out.mkdir(parents=True, exist_ok=True)
    for name, table in ("scores", scores), ("comparisons", comparisons), ("paper_tests", tests):
        write_csv(table, args.out / f"{name}.csv")
    tables = {}
    for experiment in ("domain", "task"):
        rows = scores[scores["arm"].isin([run.arm for run in runs if run.experiment == experiment])]
        if len(rows):
            tables[f"{experiment}_scores"] = (
                f"Scores: {experiment} switch",
                "scores",
                score_table(rows),
            )
    tables["iqm"] = "Over all environments", "iqm", interquartile_means(scores)
    tables["comparisons"] = "Comparisons, with the seed as the unit", "comparisons", comparisons
    tables["paper_tests"] = "The paper's tests", "paper_tests", tests
    summary = summarise(runs, scores, comparisons, recovery)
    captions = draw(runs, deltas, recovery, args.out)
    write_report(
        args.out, summary, left_out, captions, {name: t for name, t in tables.items() if len(t[2])}
    )
    print(*summary, f"report: {args.out / 'report.md'}", sep="\n")


def main() -> None:
    try:
        analyze(tyro.cli(Args, description=__doc__))
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
