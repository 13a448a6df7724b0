"""From run folders to a report that says which methods differ, counting each seed once.

    python analyze.py runs/

That writes report.md, figures, LaTeX tables and CSV files to report/. An "arm" is one method: the
runs of one script with one set of flags. In Python, `evaluations`, `scores` and `comparisons` give
data frames.

The mathematics:  Statistics, Scores
The stages:       Arms, Score, Compare, The paper's tests, Draw, Write
The files:        Load, Pack, Commands
"""

import io
import json
import os
import re
import sys
import textwrap
import warnings
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from hashlib import sha256
from itertools import count, pairwise, product
from math import ceil, inf, nan
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import tyro
from matplotlib.pyplot import Axes, Figure, Line2D
from matplotlib.ticker import EngFormatter
from numpy import ndarray as Array
from pandas import DataFrame, Series
from scipy import special, stats

Row = dict[str, Any]  # a row of a table, or any other values by name
Repeated = tyro.conf.UseAppendAction[tuple[str, ...]]

ALPHA = 0.05
MARGIN = 0.05
SEEDS_FOR_A_TIE = 20  # fewer often hold no example of a collapse that strikes one run in five


@dataclass
class Args:
    paths: tyro.conf.Positional[list[Path]]
    """run folders, or folders and zip files that hold them at any depth"""
    out: Path = Path("report")
    """where to write"""
    arm: Repeated = ()
    """ARM or ARM=TEXT: show only these arms, in this order and by these names; may be repeated"""
    baseline: Repeated = ()
    """an arm to compare the others with; may be repeated (default: fine-tuning, or the first)"""
    beside: tyro.conf.UseAppendAction[tuple[Path, ...]] = ()
    """more runs, which stand in the tables and may be baselines, but get no verdict themselves"""
    primary: Repeated = ()
    """a metric that gets a verdict, in place of the usual ones; may be repeated"""
    column: Repeated = ()
    """a metric for the table of scores, in place of the usual ones; may be repeated"""
    margin: float = MARGIN
    """arms are equivalent if they are shown to be closer than this, in units of return"""
    label: Repeated = ()
    """ARM=TEXT, an arm's name in every figure, table and file; may be repeated"""
    pool: Repeated = ()
    """join arms that differ only in this flag, or in script, files or task; may be repeated"""
    until: int | None = None
    """score every run as if it had ended at this step"""
    width: Literal["column", "page"] = "column"
    """of the figure that shows the mean return over a sequence of tasks"""
    paper: bool = False
    """make the paper's Figures 3 and 4 and its tests, even for tasks that it does not use"""
    pack: Path | None = None
    """also write the runs to this zip file, without weights; it gives the same report"""


# ==== Statistics ==================================================================================
# A sample has one score for each seed.
def varies(*samples: Any) -> bool:
    """Whether any sample spreads beyond rounding. A test on constants gives a p of pure noise."""
    return any(len(sample) > 1 and np.ptp(sample) > 1e-9 for sample in samples)


def student_interval(sample: Series) -> tuple[float, float]:
    """The 95% interval of a mean."""
    reach = sample.sem() * special.stdtrit(len(sample) - 1, 0.975)
    return sample.mean() - reach, sample.mean() + reach


def t_test(a: Any, b: Any, alpha: float, paired: bool = False) -> tuple[float, float, float]:
    """The interval for mean(a) - mean(b), and p: Welch's, or seed by seed. Constants have no p."""
    seeds = min(len(a), len(b))
    has_spread = varies(a - b) if paired else varies(a, b)
    if seeds < 2 or not has_spread:
        difference = round(a.mean() - b.mean(), 9) if seeds > 2 else nan
        return difference, difference, nan

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # one is constant
        test = stats.ttest_rel(a, b) if paired else stats.ttest_ind(a, b, equal_var=False)
    return *test.confidence_interval(1 - alpha), test.pvalue


def verdict(low: float, high: float, seeds: int, margin: float) -> str:
    """The one rule, from the interval of a difference and the seeds of the smaller sample."""
    if low > 0 or high < 0:
        return "differs"
    if -margin < low and high < margin and seeds >= SEEDS_FOR_A_TIE:
        return "equivalent"
    return "undecided"


def holm(p: Series) -> Series:
    """Holm's correction, over the rows that have a p."""
    ranked = p.dropna().sort_values()
    scaled = ranked * np.arange(len(ranked), 0, -1)
    return scaled.cummax().clip(upper=1).reindex(p.index)


def chance_of_more(a: Array, b: Array) -> float:
    """The chance that a value of a exceeds one of b. A tie counts half."""
    gaps = (a[:, None] - b).round(12)
    return (np.sign(gaps).mean() + 1) / 2


def levene(a: Any, b: Any, center: str) -> tuple[float, float]:
    """F and p for two spreads. Two values are equally far from their centre, so it takes three."""
    distances = [abs(sample - getattr(np, center)(sample)) for sample in (a, b)]
    if min(len(a), len(b)) < 3 or not varies(*distances):
        return nan, nan
    return tuple(stats.levene(a, b, center=center))


def interquartile_mean(*samples: Array, axis: int = -1) -> Any:
    return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)


def iqm(samples: list[Array], together: bool) -> tuple[float, float, float]:
    """That mean and its 95% interval, from a sample for each task. `together` draws whole runs."""
    sizes = set(map(len, samples))
    if min(sizes) == 1 or (together and len(sizes) > 1):
        return interquartile_mean(*samples), nan, nan

    draws = stats.bootstrap(
        samples,
        interquartile_mean,
        paired=together,
        method="percentile",
        n_resamples=20_000,
        random_state=0,
    )
    return interquartile_mean(*samples), *draws.confidence_interval


# ==== Scores ======================================================================================
# A curve has one run's evaluations on one task, from before training and after each phase.
DOMAINS = ["original", "switched", "unseen"]
METRICS = {
    "final_return": "final return",
    "area": "mean return while learning",
    "switched_area": "mean return while learning, switched look",
    "late_return": "late return",
    "late_sd": "swings in late return (SD)",
    "switch_gap": "return lost under the switched look",
    "unseen_gap": "return lost under unseen looks",
    "average_performance": "mean return after the first cycle",
    "final_performance": "final return",
    "lifetime_return": "lifetime return",
    "learned": "return at the end of a visit",
    "forgetting": "return forgotten between visits",
    "transfer": "return gained before the first visit",
    "forward_transfer": "forward transfer in return",
    "heldout_return": "late return, never trained there",
    "heldout_switched": "late return, never trained there, switched look",
    "heldout_unseen": "late return, never trained there, unseen looks",
}
METRICS |= {f"success_{x}": words.replace("return", "success") for x, words in METRICS.items()}
HAS_MARGIN = [metric for metric in METRICS if "forward_transfer" not in metric]  # that is a ratio
LOWER_IS_BETTER = ("late_sd", "switch_gap", "unseen_gap", "forgetting")
HEADLINES = ("late_return", "average_performance")
PRIMARY = (*HEADLINES, "switch_gap", "forgetting")


class Visit(NamedTuple):
    """Phases in a row on one task. A curve's value is curve[start] before, and curve[end] after."""

    task: str
    start: int
    end: int


def sign_of(metric: str) -> int:
    return -1 if metric.endswith(LOWER_IS_BETTER) else 1


def whole_mean(values: Iterable[float]) -> float:
    """A score that lacks one of its evaluations would be another score, so it is NaN."""
    return Series(values, dtype=float).mean(skipna=False)


def late(curves: DataFrame) -> DataFrame:
    """The last third of training."""
    return curves[3 * curves.index > 2 * curves.index[-1]]


def domain_scores(curves: DataFrame) -> Row:
    """From a column for each look, and a row for each step."""
    last = late(curves)
    found = {
        "final_return": curves["original"].iloc[-1],
        "area": whole_mean(curves["original"].iloc[1:]),
        "switched_area": whole_mean(curves["switched"].iloc[1:]),
        "late_return": whole_mean(last["original"]),
        "late_sd": last["original"].std(skipna=False),
        "switch_gap": whole_mean(last["original"] - last["switched"]),
        "unseen_gap": whole_mean(last["original"] - last["unseen"]),
    }
    if len(last) == 1:
        del found["late_sd"]
    return found


def task_terms(curve: Array, visits: list[Visit], cycle: int) -> Row:
    """Each score of a task is the mean of its terms. One without terms is not defined."""
    phases = len(curve) - 1
    comebacks = [visit.start for visit in visits[1:]] + [phases]
    absences = zip([visit.end for visit in visits], comebacks, strict=True)
    first = visits[0].start
    return {
        "average_performance": curve[cycle:],
        "final_performance": curve[-1:],
        "learned": [curve[visit.end] for visit in visits],
        "forgetting": [curve[left] - curve[back] for left, back in absences if left < phases],
        "transfer": [curve[first] - curve[0]] if first > 0 else [],
    }


def stream_terms(curve: Array, visits: list[Visit]) -> Row:
    """Likewise on a stream, which evaluates a task only in its visits and now and then after."""
    left = visits[-1].end
    return {
        "final_performance": curve[-1:],
        "learned": [curve[visit.end] for visit in visits],
        "forgetting": [curve[left] - curve[-1]] if left < len(curve) - 1 else [],
    }


def forward_transfer(areas: list[tuple[float, float]]) -> float:
    """From each task's mean in its first visit, and its mean when it is learned alone."""
    area, alone = np.mean(areas, axis=0)
    return (area - alone) / (1 - alone) if alone < 1 else nan


# ==== Arms ========================================================================================
# Runs that differ only in these flags have the same settings.
NOT_SETTINGS = """seed env_id run_dir resume resume_edited cuda torch_deterministic track precision
    capture_video keep_checkpoints eval_episodes eval_env_ids init_from shortcuts
    wandb_project_name wandb_entity""".split()

# The inputs of a run. One belongs to the seed if at least so many seeds each have their own.
INPUTS = {"source": 2, "task": 3, "files": inf, "precision": inf}

# The settings in which a sequence may differ from the runs that learn each of its tasks alone.
FREE = {*"exp_name script files task env_ids tasks task_steps total_timesteps looks".split()}


@dataclass(frozen=True, eq=False)
class Run:
    path: str
    config: Row
    flags: Row
    settings: Row  # its code, and the flags that can affect learning
    inputs: dict[str, Row]  # for each of INPUTS, a digest for each place where it is used
    seed: int
    env_id: str  # "all" in a task switch
    steps: list[int]  # at which it is evaluated
    cycle: list[str]  # the task of each phase, until they repeat
    logs: dict[str, DataFrame]
    slim: dict[str, bytes]  # the files that --pack keeps
    is_beside: bool

    @property
    def is_stream(self) -> bool:
        """Its order of tasks follows from its seed."""
        return "schedule" in self.config

    @property
    def is_sequence(self) -> bool:
        return len(set(self.cycle)) > 1

    @property
    def only_task(self) -> str:
        """The task of a task script that never switches."""
        return self.cycle[0] if self.env_id == "all" and not self.is_sequence else ""

    @cached_property
    def visits(self) -> list[Visit]:
        tasks = np.resize(self.cycle, len(self.steps) - 1).tolist()
        starts = [i for i, task in enumerate(tasks) if i == 0 or task != tasks[i - 1]]
        return [Visit(tasks[start], start, end) for start, end in pairwise([*starts, len(tasks)])]

    @property
    def tasks(self) -> list[str]:
        """Those that were trained, in order."""
        return list(dict.fromkeys(visit.task for visit in self.visits))

    def curves(self, log: str, columns: Any, values: Any) -> DataFrame:
        """A row for each step that is due: NaN where evaluation was off."""
        table = self.logs[log].pivot(index="step", columns=columns, values=values)
        return table.reindex(self.steps)

    @cached_property
    def by_task(self) -> DataFrame:
        table = self.curves("evals", "env_id", ["return", "success"])
        return table.reindex(columns=[*product(["return", "success"], sorted(set(self.cycle)))])


@dataclass(frozen=True, eq=False)
class Arm:
    name: str  # by which flags refer to it
    label: str  # as it is shown
    settings: Row
    runs: list[Run]
    prints: Row  # the fingerprint of each task on which its runs agree
    references: dict[str, "Arm"]  # for each task of a sequence, the runs that learn it alone

    @property
    def experiment(self) -> str:
        return self.settings["experiment"]

    @property
    def is_imported(self) -> bool:
        return self.runs[0].config.get("returns") == "training"


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:8]


def grouped(things: Iterable[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for thing in things:
        groups[key(thing)].append(thing)
    return dict(sorted(groups.items()))


def runs_of(arms: list[Arm]) -> list[Run]:
    return [run for arm in arms for run in arm.runs]


def restricted(arms: list[Arm], keep: Callable[[Run], Any]) -> list[Arm]:
    """The arms with only some of their runs. One that has none is dropped."""
    parts = [replace(arm, runs=list(filter(keep, arm.runs))) for arm in arms]
    return [arm for arm in parts if arm.runs]


def as_key(settings: Any) -> str:
    return json.dumps(settings, sort_keys=True)


def is_contested(runs: list[Run], kind: str, place: str) -> bool:
    """Whether the runs disagree about an input, and not just since each seed has its own."""
    seen = {(run.seed, run.inputs[kind][place]) for run in runs if place in run.inputs[kind]}
    seeds = {seed for seed, _ in seen}
    values = {value for _, value in seen}
    is_by_seed = len(seen) == len(seeds) == len(values) >= INPUTS[kind]
    return len(values) > 1 and not is_by_seed


def arm_settings(run: Run, alike: list[Run], pool: set[str]) -> Row:
    """What makes an arm: a run's settings, and the inputs on which runs with those disagree."""
    settings = dict(run.settings)
    for kind, inputs in run.inputs.items():
        contested = [inputs[x] for x in sorted(inputs) if is_contested(alike, kind, x)]
        if contested:
            settings[kind] = contested[0] if len(contested) == 1 else digest("".join(contested))

    if "env_ids" in pool and run.env_id == "all":  # references stay apart
        settings["tasks"] = "several" if run.is_sequence else "one"
    return {key: value for key, value in settings.items() if key not in pool}


def varying(*settings: Row) -> list[str]:
    keys = sorted({key for own in settings for key in own})
    return [key for key in keys if len({repr(own.get(key)) for own in settings}) > 1]


def show_setting(settings: Row, key: str) -> str:
    value = settings.get(key, "unset")
    if not isinstance(value, list):
        return str(value)
    if len(value) > 3:
        return f"{len(value)} values #{digest(repr(value))[:6]}"
    return "+".join(map(str, value))


def name_of(settings: Row, everyone: Iterable[Row]) -> str:
    """Its --exp-name, and the settings in which the arms of that name differ."""
    name = settings["exp_name"]
    keys = varying(*(other for other in everyone if other["exp_name"] == name))
    marks = ", ".join(f"{key}={show_setting(settings, key)}" for key in keys)
    return f"{name} ({marks})" if marks else name


def agreed_prints(runs: list[Run]) -> Row:
    seen = {item for run in runs for item in run.inputs["task"].items()}
    versions = Counter(task for task, _ in seen)
    return {task: mark for task, mark in seen if versions[task] == 1}


def make_arms(runs: list[Run], pooled: Sequence[str] = ()) -> list[Arm]:
    """In the order of their names."""
    pool = {name.lstrip("-").replace("-", "_") for name in pooled}
    known = {key for run in runs for key in [*run.flags, *run.settings, *INPUTS]}
    known -= {"exp_name", "experiment"}
    for key in pool:
        require(key in known, f"--pool {key} is none of {sorted(known)}")

    settings: dict[Run, Row] = {}
    for alike in grouped(runs, lambda run: as_key(run.settings)).values():
        settings |= {run: arm_settings(run, alike, pool) for run in alike}
    groups = grouped(runs, lambda run: as_key(settings[run])).values()
    everyone = [settings[members[0]] for members in groups]

    arms = []
    for own, members in zip(everyone, groups, strict=True):
        name = name_of(own, everyone)
        members.sort(key=lambda run: (run.env_id, run.seed))
        prints = {} if "task" in pool else agreed_prints(members)
        arms.append(Arm(name, name, own, members, prints, references={}))
    return sorted(arms, key=lambda arm: arm.name)


def gather(arms: list[Arm], log: str, *columns: str) -> DataFrame:
    """One log of all the runs that have it. If none has, an empty table with those `columns`."""
    tables = []
    for arm in restricted(arms, lambda run: log in run.logs):
        for run in arm.runs:
            table = run.logs[log].assign(arm=arm.label, seed=run.seed, trained=run.env_id)
            tables.append(table.assign(env_id=table.get("env_id", run.env_id)))

    empty = DataFrame(columns=["arm", "seed", "env_id", "step", *columns])
    return pd.concat(tables or [empty], ignore_index=True)


def repeats_in(arm: Arm) -> dict[str, str]:
    """A run is a repeat if another of its arm and seed holds all its evaluations, and no less."""
    repeats = {}
    for twins in grouped(arm.runs, lambda run: (run.env_id, run.seed)).values():
        twins.sort(key=lambda run: (-len(run.logs.get("evals", ())), -len(run.logs)))
        logs = [run.logs.get("evals", DataFrame()) for run in twins]
        rows = [set(log.fillna(0).round(9).itertuples(False)) for log in logs]

        for run, own in zip(twins, rows, strict=True):
            first = twins[[own <= others for others in rows].index(True)]
            if first is not run:
                repeats[run.path] = f"a repeat of {first.path}"
    return repeats


def changed_tasks(a: Arm, b: Arm) -> list[str]:
    shared = a.prints.keys() & b.prints.keys()
    return sorted(task for task in shared if a.prints[task] != b.prints[task])


def references_of(arm: Arm, arms: list[Arm]) -> dict[str, Arm]:
    """For each task, the one arm that learns it alone: with this script, or as many weights."""
    if not arm.runs[0].is_sequence:
        return {}
    alike = [x for x in arms if set(varying(x.settings, arm.settings)) & {*x.settings} <= FREE]
    alike = [x for x in alike if not changed_tasks(x, arm)]

    references = {}
    for task in {task for run in arm.runs for task in run.cycle}:
        alone = re.sub(r"@look=\d+", "@look=0", task)  # alone, any look is learned alike
        for key in "script_sha256", "parameters":
            fitting = restricted(alike, partial(is_reference, alone, key, arm.runs[0]))
            if len(fitting) == 1:
                references[task] = fitting[0]
            if fitting:
                break
    return references


def is_reference(task: str, key: str, sequence: Run, run: Run) -> bool:
    is_alike = run.config.get(key) == sequence.config.get(key)
    return is_alike and run.only_task == task and "evals" in run.logs


def named(arms: list[Arm], text: str, problem: str) -> tuple[Arm, str]:
    """Splits ARM or ARM=TEXT. Both sides may hold a `=`, so the longest name wins."""
    fitting = [arm for arm in arms if f"{text}=".startswith(f"{arm.name}=")]
    require(fitting, f"{problem}. The arms are {[arm.name for arm in arms]}")
    arm = max(fitting, key=lambda arm: len(arm.name))
    return arm, text[len(arm.name) + 1 :].strip()


def label_arms(arms: list[Arm], labels: Sequence[str], chosen: Sequence[str] = ()) -> list[Arm]:
    """Apply --label and --arm."""
    texts = dict(named(arms, text, f"--label {text} is not ARM=TEXT") for text in labels)
    for arm, text in texts.items():
        require(text, f"--label {arm.name} is not ARM=TEXT")
    shown = dict(named(arms, text, f"--arm {text} is no arm") for text in chosen)

    labelled = []
    for arm in shown or arms:
        label = shown.get(arm) or texts.get(arm, arm.name)
        if arm.is_imported:
            label += " (training returns)"
        labelled.append(replace(arm, label=label))

    for (_, label), namesakes in grouped(labelled, lambda x: (x.experiment, x.label)).items():
        require(len(namesakes) == 1, f"two arms get the name {label}")
    return labelled


# ==== Score =======================================================================================
SCORE_COLUMNS = ["arm", "seed", "env_id", "metric", "value"]
HELDOUT = {"original": "heldout_return", "switched": "heldout_switched", "unseen": "heldout_unseen"}
Score = tuple[str, str, float]  # an environment, a metric and its value


def surveys_of(run: Run) -> dict[int, list[str]]:
    """The steps at which all the tasks are evaluated. A stream has those that it has met so far."""
    if not run.is_stream:
        return dict.fromkeys(run.steps, sorted(set(run.cycle)))
    phases = len(run.steps) - 1
    period = ceil(len(run.cycle) / run.flags["surveys"])
    ends = [*range(period, phases, period), phases]
    return {run.steps[end]: list(dict.fromkeys(run.cycle[:end])) for end in ends}


def overall(run: Run, values: str = "return") -> Series:
    """The mean over the tasks at each of those steps."""
    curves = run.by_task[values]
    return Series({step: whole_mean(curves.loc[step, x]) for step, x in surveys_of(run).items()})


def areas_of(arm: Arm, run: Run, visit: Visit, values: str) -> tuple[float, float]:
    """The mean in this visit, and in as many steps of the runs that learn its task alone."""
    steps = np.array(run.steps[visit.start + 1 : visit.end + 1])
    alone = []
    if visit.task in arm.references:
        for other in arm.references[visit.task].runs:
            curve = other.by_task[values, other.only_task]
            alone.extend(curve.reindex(steps - run.steps[visit.start]))
    return whole_mean(run.by_task[values, visit.task][steps]), whole_mean(alone)


def terms_of(arm: Arm, run: Run, task: str, values: str) -> Row:
    curve = run.by_task[values, task].to_numpy()
    visits = [visit for visit in run.visits if visit.task == task]
    if run.is_stream:
        terms = stream_terms(curve, visits)
    else:
        terms = task_terms(curve, visits, len(run.cycle))
        if arm.references:
            terms["forward_transfer"] = [forward_transfer([areas_of(arm, run, visits[0], values)])]

    if run.config.get("joint"):  # it trains all tasks at once, and so has no visits
        return {metric: terms[metric] for metric in terms if metric.endswith("_performance")}
    return terms


def task_scores(arm: Arm, run: Run, values: str) -> Iterator[Score]:
    """Each task's scores, and then their means over the tasks."""
    by_metric = defaultdict(list)
    for task in sorted(run.tasks):
        for metric, terms in terms_of(arm, run, task, values).items():
            if len(terms):
                by_metric[metric].append(whole_mean(terms))
                yield task, metric, by_metric[metric][-1]

    for metric in METRICS:
        if metric in by_metric:
            yield "all", metric, whole_mean(by_metric[metric])

    if run.is_stream:
        yield "all", "lifetime_return", whole_mean(overall(run, values))
        if arm.references and not run.config.get("joint"):
            firsts = run.visits[: len(run.tasks)]  # pooled: an easy task leaves nothing to gain
            areas = [areas_of(arm, run, visit, values) for visit in firsts]
            yield "all", "forward_transfer", forward_transfer(areas)


def evaluation_scores(arm: Arm, run: Run, values: str) -> Iterator[Score]:
    """From the evaluations' `values`, which are "return" or "success"."""
    if "evals" in run.logs and arm.experiment == "task":
        yield from task_scores(arm, run, values)
    elif "evals" in run.logs:
        curves = run.curves("evals", "domain", values).reindex(columns=DOMAINS)
        for metric, value in domain_scores(curves).items():
            yield run.env_id, metric, value

    if "heldout" in run.logs:
        curves = run.curves("heldout", ["env_id", "domain"], values)
        for (task, look), curve in late(curves).items():
            where = task if arm.experiment == "task" else f"{task} after {run.env_id}"
            yield where, HELDOUT[look], whole_mean(curve.dropna() if run.is_stream else curve)


def run_scores(arm: Arm, run: Run) -> Iterator[Score]:
    yield from evaluation_scores(arm, run, "return")
    for env_id, metric, value in evaluation_scores(arm, run, "success"):
        yield env_id, f"success_{metric}", value

    if "metrics" in run.logs:
        for name, curve in late(run.curves("metrics", "name", "value")).items():
            yield run.env_id, f"own_{name}" if name in METRICS else name, whole_mean(curve)


def score(arms: list[Arm]) -> DataFrame:
    """The table that the later stages read: SCORE_COLUMNS, and each arm's own `name`.

    The seed is the unit, so one with several runs gets their mean. A missing score is NaN.
    """
    rows = []
    for arm in arms:
        for run in arm.runs:
            rows += [(arm.name, arm.label, run.seed, *x) for x in run_scores(arm, run)]

    table = DataFrame(rows, columns=["name", *SCORE_COLUMNS]).astype({"value": float})
    return table.groupby(list(table)[:-1], sort=False, as_index=False)["value"].mean()


def scores_of(scores: DataFrame, *arms: Arm) -> DataFrame:
    """These arms' rows of scores.csv."""
    is_theirs = scores["name"].isin([arm.name for arm in arms])
    return scores.loc[is_theirs, SCORE_COLUMNS].dropna(ignore_index=True)


# ==== Compare =====================================================================================
Pair = tuple[Arm, Arm]  # an arm (a), and its baseline (b)
COMPARISON_COLUMNS = """arm_a arm_b env_id metric n_a n_b difference ci_low ci_high p p_holm
    prob_improvement sd_a sd_b spread_p primary verdict verdict_low verdict_high mean_a mean_b
    worst_a worst_b""".split()


def baselines_named(arms: list[Arm], name: str) -> list[Arm]:
    """A name may fit one arm of each experiment."""
    fitting = [arm for arm in arms if name in (arm.name, arm.label)]
    fitting = fitting or [arm for arm in arms if name == arm.settings["exp_name"]]
    is_clear = 0 < len(fitting) == len({arm.experiment for arm in fitting})
    require(is_clear, f"--baseline {name} must be one of {[x.name for x in fitting or arms]}")
    return fitting


def arm_pairs(arms: list[Arm], baselines: Sequence[str]) -> list[Pair]:
    """Each arm with each baseline of its experiment. Two references are not compared."""
    chosen = [arm for name in baselines for arm in baselines_named(arms, name)]
    references = {other.name for arm in arms for other in arm.references.values()}

    pairs = []
    for rivals in grouped(arms, lambda arm: (arm.experiment, arm.runs[0].only_task)).values():
        judged = [arm for arm in rivals if not all(run.is_beside for run in arm.runs)]
        rivals.sort(key=lambda arm: (arm.name != "fine-tuning", arm.is_imported, arm in judged))
        for b in [arm for arm in rivals if arm in chosen] or rivals[:1]:
            pairs += [(a, b) for a in judged if a is not b and {a.name, b.name} - references]
    return pairs


def why_unlike(a: Arm, b: Arm, metric: str = "") -> str:
    """Two scores of one name measure different things if they cover other steps or tasks."""

    def differ(key: Callable[[Run], Any]) -> bool:
        return set(map(key, a.runs)) != set(map(key, b.runs))

    if a.is_imported != b.is_imported:
        return "one has training returns, and the other evaluations"
    if changed := changed_tasks(a, b):
        return f"the task differs ({changed[0]}). If that does not matter, give --pool task"
    if differ(lambda run: run.steps[-1]):
        totals = f"{a.runs[0].steps[-1]} and {b.runs[0].steps[-1]}"
        return f"they ran for {totals} steps. --until scores both at one step"
    if a.experiment == "task" and differ(lambda run: frozenset(run.tasks)):
        return "they trained on different tasks"

    if "final_" in metric:
        return ""
    has_other_visits = a.experiment == "task" and differ(lambda run: tuple(sorted(run.cycle)))
    if has_other_visits or differ(lambda run: run.steps[1]):
        return "their phases or visits differ in length, so only final scores cover the same steps"
    if differ(lambda run: tuple(surveys_of(run))):
        return "they evaluate all tasks at different steps, so only final scores are alike"
    return ""


def compare_seeds(a: Array, b: Array, metric: str, paired: bool = False) -> Row:
    """The t-test, the chance that a run of a is the better, and the two spreads."""
    sign = sign_of(metric)
    low, high, p = t_test(a, b, ALPHA, paired)
    row = {
        "difference": a.mean() - b.mean(),
        "ci_low": low,
        "ci_high": high,
        "p": p,
        "prob_improvement": chance_of_more(sign * a, sign * b),
        "spread_p": levene(a, b, "median")[1],
    }

    for side, sample in ("a", a), ("b", b):
        row[f"n_{side}"] = len(sample)
        row[f"mean_{side}"] = sample.mean()
        row[f"sd_{side}"] = Series(sample).std()
        row[f"worst_{side}"] = sign * min(sign * sample) if metric in METRICS else nan
    return row


def samples_of(scores: DataFrame) -> dict[tuple[str, str], Array]:
    groups = scores.groupby(["env_id", "metric"], sort=False)["value"]
    return {key: values.to_numpy() for key, values in groups}


def compare_arms(
    a: DataFrame, b: DataFrame, primary: Any, margin: float, paired: bool
) -> list[Row]:
    """Two arms' scores. A primary metric counts over all tasks where it can, else in each place."""
    if paired:  # the seeds that both have, in one order
        keys = ["seed", "env_id", "metric"]
        a = a.merge(b[keys])
        b = a[keys].merge(b)
    ours = samples_of(a)
    theirs = samples_of(b)
    shared = [key for key in ours if key in theirs]
    judged = [
        (env_id, metric)
        for env_id, metric in shared
        if metric in primary and (env_id == "all" or ("all", metric) not in ours)
    ]

    rows = []
    for key in shared:
        env_id, metric = key
        row = compare_seeds(ours[key], theirs[key], metric, paired)
        row.update(env_id=env_id, metric=metric, primary=key in judged)
        if key in judged:
            low, high, _ = t_test(ours[key], theirs[key], ALPHA / len(judged), paired)
            seeds = min(row["n_a"], row["n_b"])
            row["verdict"] = verdict(low, high, seeds, margin if metric in HAS_MARGIN else 0)
            row.update(verdict_low=low, verdict_high=high)
        rows.append(row)

    adjusted = holm(Series([row["p"] for row in rows], dtype=float))
    return [row | {"p_holm": p} for row, p in zip(rows, adjusted, strict=True)]


def compare(scores: DataFrame, pairs: list[Pair], primary: Any, margin: float) -> DataFrame:
    """comparisons.csv, with the `experiment` of each row."""
    require(1e-6 <= margin < inf, f"--margin must be a finite number from 1e-6 up, not {margin}")
    metrics = sorted({*PRIMARY, *scores.dropna()["metric"]})
    for metric in primary:
        require(metric in metrics, f"--primary {metric} is not scored. The metrics are {metrics}")

    rows = []
    for a, b in pairs:
        paired = a.runs[0].is_stream and b.runs[0].is_stream  # the seed fixes the order and looks
        usual = ("lifetime_return", "final_performance") if paired else PRIMARY
        judged = [metric for metric in primary or usual if not why_unlike(a, b, metric)]
        for row in compare_arms(scores_of(scores, a), scores_of(scores, b), judged, margin, paired):
            rows.append(row | {"arm_a": a.label, "arm_b": b.label, "experiment": a.experiment})
    return DataFrame(rows, columns=[*COMPARISON_COLUMNS, "experiment"]).astype({"primary": bool})


# ==== The paper's tests ===========================================================================
PAPER_TASKS = {f"MiniGrid-{x}-v0" for x in ("Empty-8x8", "GoToDoor-8x8", "GoToObject-8x8-N2")}
PAPER_COLUMNS = "arm_a arm_b test env_id stage mean_a sd_a mean_b sd_b statistic df p".split()
STAGES = ["early", "middle", "late"]


def papers_of(arms: list[Arm], args: Args) -> list[Arm]:
    """The runs on the paper's own tasks, or all with --paper. They must be whole."""
    whole = [arm for arm in arms if not (arm.is_imported or args.until)]
    if args.paper:
        return whole
    return restricted(whole, lambda run: run.env_id in PAPER_TASKS or set(run.cycle) == PAPER_TASKS)


def summarise_episodes(episodes: DataFrame, config: Row) -> dict[str, DataFrame]:
    """What the paper's figures need of the large episodes.csv."""
    flags = config["args"]
    sums = {
        "return": ("return", "mean"),
        "episodes": ("step", "size"),
        "length": ("length", "sum"),
    }
    bins = np.ceil(episodes["step"] / 1000) * 1000  # Figures 3A-C, each named by its last step
    summaries = {"curve": episodes.groupby(bins).agg(**sums).reset_index()}

    if config["experiment"] == "task":  # Figure 4: each third of each phase
        start = episodes["phase"] * flags["phase_steps"]
        length = np.minimum(flags["phase_steps"], flags["total_timesteps"] - start)
        stage = np.ceil(3 * (episodes["step"] - start) / length)
        phases = ceil(flags["total_timesteps"] / flags["phase_steps"])
        every = pd.MultiIndex.from_product([range(phases), [1, 2, 3]])
        table = episodes.groupby([episodes["phase"], stage]).agg(**sums).reindex(every)
        summaries["stages"] = table.astype(float).reset_index(names=["phase", "stage"])
    elif flags.get("switch_every") != "step":
        summaries["deltas"] = return_deltas(episodes)
    return summaries


def return_deltas(episodes: DataFrame) -> DataFrame:
    """Figures 3D-F: |R(e) - R(e-1)| across a switch and within a domain, in thirds by count."""
    delta = np.abs(np.diff(episodes["return"]))
    changed = np.diff(episodes["switched"]) != 0

    rows = []
    for pairs, values in ("switch", delta[changed]), ("same", delta[~changed]):
        thirds = np.split(values, [len(values) // 3, 2 * len(values) // 3])
        for stage, third in zip(STAGES, thirds, strict=True):
            if len(third):
                rows.append((pairs, stage, len(third), third.mean(), third.var()))
    return DataFrame(rows, columns=["pairs", "stage", "n", "mean", "variance"])


def pool_deltas(arms: list[Arm]) -> DataFrame:
    """The count, mean and sample SD of all seeds' pairs together, from each seed's own."""
    keys = ["arm", "env_id", "pairs", "stage"]
    rows = []
    for key, seeds in gather(arms, "deltas", "pairs", "stage").groupby(keys):
        n = seeds["n"].sum()
        mean = np.average(seeds["mean"], weights=seeds["n"])
        squares = seeds["n"] * (seeds["variance"] + (seeds["mean"] - mean) ** 2)
        sd = np.sqrt(squares.sum() / (n - 1)) if n > 1 else nan
        rows.append((*key, mean, sd, n))
    return DataFrame(rows, columns=[*keys, "mean", "sd", "n"])


def visit_stages(arm: Arm) -> DataFrame:
    """The thirds of each visit, on a clock that runs only while that visit's task is trained."""
    rows = []
    for run in arm.runs:
        thirds = run.logs["stages"].fillna(0)
        sums = np.c_[thirds["return"] * thirds["episodes"], thirds["episodes"]]
        clocks: Counter[str] = Counter()

        for visit, (task, first, end) in enumerate(run.visits):
            start = clocks[task]
            length = run.steps[end] - run.steps[first]
            clocks[task] += length
            stages = sums[3 * first : 3 * end].reshape(3, -1, 2).sum(1)
            for stage, (total, episodes) in enumerate(stages, start=1):
                step = start + length * stage / 3
                rows.append((run.seed, task, visit, stage, start, step, total / (episodes or nan)))

    columns = "seed env_id visit stage start step return".split()
    return DataFrame(rows, columns=columns).assign(arm=arm.label)


def recoveries(arms: list[Arm]) -> dict[tuple[str, str], DataFrame]:
    """Figures 4B and 4C: a row for each switch, a column for each stage, NaN if one is empty."""
    tables = {}
    for arm in restricted(sorted(arms, key=lambda x: x.label), lambda run: "stages" in run.logs):
        returns = visit_stages(arm).groupby(["visit", "stage"])["return"]
        for over_seeds in "mean", "max":
            level = returns.agg(over_seeds).unstack().set_axis(STAGES, axis=1)
            before = level["late"].shift()
            tables[arm.label, f"recovery_{over_seeds}"] = level.sub(before, axis=0)[1:]
    return tables


def moments(table: DataFrame) -> DataFrame:
    """A row for each of the table's columns."""
    return DataFrame({"mean": table.mean(), "sd": table.std(), "n": len(table)})


def describe(a: Series, b: Series, **more: Any) -> Row:
    """Two samples, each given by its `mean`, `sd` and `n`."""
    return dict(mean_a=a["mean"], sd_a=a["sd"], mean_b=b["mean"], sd_b=b["sd"], **more)


def student(a: Series, b: Series, **more: Any) -> Row:
    row = describe(a, b, **more)
    if min(a["n"], b["n"]) > 1 and max(a["sd"], b["sd"]) > 1e-9:
        keys = ["mean", "sd", "n"]
        statistic, p = stats.ttest_ind_from_stats(*a[keys], *b[keys])
        row.update(statistic=statistic, df=a["n"] + b["n"] - 2, p=p)
    return row


def stage_tests(recovery: DataFrame, measure: str) -> Iterator[Row]:
    """Figures 4B and 4C within one arm: each stage against the next, paired by switch."""
    stages = moments(recovery).T
    for a, b in pairwise(STAGES):
        row = describe(stages[a], stages[b], test=f"{measure}_stage_t", stage=f"{a}-{b}")
        if varies(recovery[a] - recovery[b]):
            test = stats.ttest_rel(recovery[a], recovery[b])
            row.update(statistic=test.statistic, df=test.df, p=test.pvalue)
        yield row


def delta_tests(deltas: DataFrame, a: str, b: str) -> Iterator[Row]:
    """Figures 3D-F between two arms."""
    across = deltas.query("pairs == 'switch'").set_index(["arm", "env_id", "stage"])
    for env_id, stage in product(deltas["env_id"].unique(), STAGES):
        keys = [(a, env_id, stage), (b, env_id, stage)]
        if all(key in across.index for key in keys):
            samples = [across.loc[key] for key in keys]
            yield student(*samples, test="abs_delta_t", env_id=env_id, stage=stage)


def recovery_tests(a: DataFrame, b: DataFrame, measure: str) -> Iterator[Row]:
    """Figures 4B and 4C between two arms: their means, then their variances."""
    for stage in STAGES:
        row = student(moments(a).loc[stage], moments(b).loc[stage], stage=stage)
        yield dict(row, test=f"{measure}_t")

        statistic, p = levene(a[stage], b[stage], "mean")
        yield dict(row, test=f"{measure}_levene", statistic=statistic, df=len(a) + len(b) - 2, p=p)


def pair_tests(a: Arm, b: Arm, deltas: DataFrame, complete: Any) -> Iterator[Row]:
    if a.experiment == "domain":
        yield from delta_tests(deltas, a.label, b.label)
        return
    for measure in "recovery_mean", "recovery_max":
        keys = [(a.label, measure), (b.label, measure)]
        if all(key in complete for key in keys):
            yield from recovery_tests(complete[keys[0]], complete[keys[1]], measure)


def paper_tests(arms: list[Arm], pairs: list[Pair]) -> DataFrame:
    """paper_tests.csv. Episodes and switches are not independent, so these p are too small."""
    deltas = pool_deltas(arms)
    complete = {key: x.dropna() for key, x in recoveries(arms).items() if len(x.dropna())}

    rows = []
    for (arm, measure), table in complete.items():
        rows += [dict(row, arm_a=arm, arm_b=arm) for row in stage_tests(table, measure)]
    for a, b in pairs:
        if not why_unlike(a, b):
            tests = pair_tests(a, b, deltas, complete)
            rows += [dict(row, arm_a=a.label, arm_b=b.label) for row in tests]
    return DataFrame([{"env_id": "all"} | row for row in rows], columns=PAPER_COLUMNS)


def training_curves(arms: list[Arm]) -> DataFrame:
    """Each seed's training return: in bins of 1,000 steps, or in the thirds of each visit.

    Wins end early and failures late, so the few episodes that end in a bin can flatter an agent.
    A bin is left out unless, in every seed, its episodes account for half of its steps.
    """
    arms = restricted(arms, lambda run: "summaries.json" in run.slim)
    if arms[0].experiment == "task":
        return pd.concat(map(visit_stages, arms)).dropna()

    bins = gather(arms, "curve", "return", "length").query("length >= 500")
    seeds = Counter((arm.label, run.env_id) for arm in arms for run in arm.runs)
    due = [seeds[key] for key in zip(bins["arm"], bins["env_id"], strict=True)]
    present = bins.groupby(["arm", "env_id", "step"])["seed"].transform("size")
    return bins[present == due]


# ==== Draw ========================================================================================
# The colours of Okabe and Ito, then some of Tol's. They survive colour blindness.
COLOURS = """#0072B2 #D55E00 #009E73 #CC79A7 #E69F00 #56B4E9 #000000 #999999
    #882255 #332288 #999933 #661100""".split()
MOST_TASKS = 6  # a longer schedule gets no panel, and no row in a table, for each task
MOST_BANDS = 5  # with more arms, they would hide each other
WIDTHS = {"column": 3.25, "page": 6.75}  # of a two-column paper, in inches
PRINT_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # TrueType: conferences refuse Type 3
    "text.parse_math": False,  # a $ in a name is a dollar sign
}
CAPTIONS = {
    "domains": "The return in the original look, the switched one, and looks never trained on.",
    "sequence": "The mean return over the tasks. The grey lines are the switches.",
    "heatmap": "The return on each task over time. A row that darkens is a task being forgotten.",
    "tasks": "The return on each task. It is trained in the grey stretches.",
    "heldout": "The return in environments that were never trained on.",
    "metrics": "The logged metrics. Dormant or saturated units can mean that learning has stalled.",
    "figure3": "The paper's Figure 3. Only a filled point above its open one is due to the switch.",
    "figure4": "The paper's Figure 4. Recovery is the return after a switch minus that before it. "
    "It subtracts one task's score from another's, so an agent that learns less varies less in it.",
}


def short(env_id: str) -> str:
    return "all tasks" if env_id == "all" else re.sub(r"\bMiniGrid-(\S+?)-v0\b", r"\1", env_id)


def colours_of(arms: list[Arm]) -> Row:
    """Each arm has a colour of its own, in all the figures of its experiment."""
    palette = COLOURS if len(arms) <= len(COLOURS) else sns.color_palette("husl", len(arms))
    return {arm.label: palette[i] for i, arm in enumerate(arms)}


def facets(titles: Sequence[str], columns: int, height: float) -> tuple[Figure, list[Axes]]:
    """Lettered panels: a column wide if there is one, and else a page."""
    columns = min(columns, len(titles))
    rows = ceil(len(titles) / columns)
    width = WIDTHS["page" if len(titles) > 1 else "column"]
    figure = plt.figure(figsize=(width, rows * height), layout="constrained")

    for i, title in enumerate(titles):
        letter = chr(ord("A") + i % 26) * (i // 26 + 1)
        text = f"({letter}) {title}" if len(titles) > 1 else title
        ax = figure.add_subplot(rows, columns, i + 1)
        ax.set_title(textwrap.fill(text, 90 // max(columns, 2)))
    return figure, figure.axes


def bands(ax: Axes, arms: list[Arm], rows: DataFrame, y: str, label: str, **options: Any) -> None:
    """Each arm's mean over seeds against steps. The wide band of a few seeds may run off."""
    keys = [key for key in ("arm", "seed", "start", "step") if key in rows]
    rows = rows.groupby(keys, as_index=False)[y].mean().dropna()
    options.setdefault("errorbar", student_interval if len(arms) <= MOST_BANDS else None)

    for arm, own in rows.groupby("arm"):
        sns.lineplot(
            own,
            x="step",
            y=y,
            ax=ax,
            color=colours_of(arms)[arm],
            linewidth=1,
            marker="o" if own["step"].nunique() < 3 else "",
            markersize=3,
            err_kws={"linewidth": 0},
            legend=False,
            **options,
        )

    ax.set(xlabel="environment steps", ylabel=label)
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    if y == "return":
        low = min([0, *rows[y]])
        high = max([0.1, *rows[y]])
        room = 0.05 * (high - low)
        ax.set_ylim(low - room, high + room)


def with_legend(figure: Figure, arms: list[Arm], rows: DataFrame, title: str = "") -> Figure:
    """Below the panels: what the bands are, and how many seeds each arm has in `rows`."""
    characters = int(14 * figure.get_figwidth())
    usual = "Mean and 95% interval over seeds" if len(arms) <= MOST_BANDS else "Mean over seeds"
    seeds = rows.groupby(["arm", "env_id"])["seed"].nunique().groupby("arm").min()
    colours = {arm: colour for arm, colour in colours_of(arms).items() if arm in seeds}
    labels = [textwrap.fill(f" {arm} (n={seeds[arm]})", characters - 7) for arm in colours]
    longest = max(map(len, labels), default=0)

    legend = figure.legend(
        [Line2D([], [], color=colour) for colour in colours.values()],
        labels,
        title=textwrap.fill(title or usual, characters),
        ncols=max(1, characters // (longest + 6)),
        loc="outside lower center",
        frameon=False,
        borderpad=0,
    )
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)
    return figure


def by_stage(ax: Axes, arms: list[Arm], arm: str, table: DataFrame, is_open: bool = False) -> None:
    """One arm's `mean` and `sd` in the three stages."""
    colours = colours_of(arms)
    rank = list(colours).index(arm) - (len(arms) - 1) / 2
    table = table.reindex(STAGES)[["mean", "sd"]].astype(float)
    ax.errorbar(
        np.arange(3) + (rank + 0.4 * is_open) * 0.7 / len(arms),
        table["mean"],
        table["sd"],
        fmt="o",
        color=colours[arm],
        markerfacecolor="white" if is_open else None,
        markersize=3.5,
        linewidth=0.9,
    )
    ax.set(xticks=range(3), xticklabels=STAGES, xlabel="stage", xlim=(-0.5, 2.5))


def overall_curves(arms: list[Arm]) -> DataFrame:
    curves = {(arm.label, run.seed, "all"): overall(run) for arm in arms for run in arm.runs}
    return pd.concat(curves, names=["arm", "seed", "env_id", "step"]).reset_index(name="return")


def sequence_figure(arms: list[Arm], switching: list[Arm], width: float) -> Figure:
    longest = max(runs_of(switching), key=lambda run: (len(run.tasks), run.steps[-1]))
    rows = overall_curves(restricted(switching, lambda run: set(run.cycle) == set(longest.cycle)))

    figure, (ax,) = facets([""], 1, 2)
    figure.set_figwidth(width)
    bands(ax, arms, rows, "return", "mean return over the tasks")
    for visit in longest.visits[1:]:
        ax.axvline(longest.steps[visit.start], color="0.85", linewidth=0.6, zorder=0)
    return with_legend(figure, arms, rows)


def mean_by_task(arm: Arm) -> DataFrame:
    """Where seeds meet the tasks in other orders, column k is the k-th task met."""
    tables = [x.by_task["return"][x.tasks].set_axis(range(len(x.tasks)), axis=1) for x in arm.runs]
    means = pd.concat(tables).groupby("step").mean()
    return means.loc[[step for step in surveys_of(arm.runs[0]) if step > 0]]


def heatmap_figure(arms: list[Arm]) -> Figure:
    """Tasks against time."""
    figure, axes = facets([arm.label for arm in arms], 3, 1.7)
    returns = gather(arms, "evals")["return"]
    scale = {"vmin": min(0, returns.min()), "vmax": max(0.1, returns.max())}
    tasks, *other_orders = {tuple(run.tasks) for run in runs_of(arms)}

    for i, ax in enumerate(axes):
        means = mean_by_task(arms[i])
        edges = np.arange(means.shape[1] + 1) + 0.5
        mesh = ax.pcolormesh([0, *means.index], edges, means.T, rasterized=True, **scale)
        ax.set(xlabel="environment steps", ylabel="task, in the order met", ylim=edges[[-1, 0]])
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        ax.locator_params("y", integer=True)

        if len(tasks) <= 10 and not other_orders:
            names = ["" if i % 3 else short(task) for task in tasks]
            ax.set(yticks=edges[1:] - 0.5, yticklabels=names, ylabel="")

    figure.colorbar(mesh, ax=axes, label="mean return over seeds", aspect=15 * len(arms) ** 0.5)
    return figure


def panel_figure(arms: list[Arm], rows: DataFrame, title: Series, y: str, label: str) -> Figure:
    """A panel for each title. That of a task is grey where all the runs train it."""
    panels = dict(list(rows.groupby(title, sort=False)))
    run = arms[0].runs[0]
    is_shared = all((x.cycle, x.steps) == (run.cycle, run.steps) for x in runs_of(arms))
    visits = run.visits if is_shared and run.is_sequence else []

    figure, axes = facets(list(panels), 3, 1.7)
    for ax, own in zip(axes, panels.values(), strict=True):
        bands(ax, arms, own, y, label)
        for task, start, end in visits:
            if task == own["env_id"].iloc[0]:
                ax.axvspan(run.steps[start], run.steps[end], color="0.9", lw=0, zorder=0)
    return with_legend(figure, arms, rows)


def figure3(arms: list[Arm], papers: list[Arm]) -> Figure:
    env_ids = sorted({run.env_id for run in runs_of(papers)})
    curves = training_curves(papers)
    deltas = pool_deltas(papers).set_index("stage")

    figure, axes = facets(2 * [short(env_id) for env_id in env_ids], len(env_ids), 1.8)
    for i, env_id in enumerate(env_ids):
        top, bottom = axes[i :: len(env_ids)]
        rows = curves[curves["env_id"] == env_id]
        bands(top, arms, rows, "return", "training return", errorbar=("pi", 100))

        for (arm, pairs), table in deltas[deltas["env_id"] == env_id].groupby(["arm", "pairs"]):
            by_stage(bottom, arms, arm, table, is_open=pairs == "same")
        bottom.set_ylabel("|change in return|")

    key = "Bands: worst to best seed. Bars: SD. Filled: across a switch. Open: within a domain"
    return with_legend(figure, arms, gather(papers, "curve"), key)


def figure4(arms: list[Arm], papers: list[Arm]) -> Figure:
    tasks = list(dict.fromkeys(task for run in runs_of(papers) for task in run.tasks))
    curves = training_curves(papers)
    titles = [*map(short, tasks), "recovery: mean over seeds", "recovery: max over seeds"]

    figure, axes = facets(titles, 3, 1.7)
    for ax, task in zip(axes, tasks, strict=False):
        rows = curves[curves["env_id"] == task]
        bands(ax, arms, rows, "return", "training return", style="start", dashes=False)
        ax.set(xlabel="steps on this task", xlim=(0, None))

    for (arm, measure), table in recoveries(papers).items():
        ax = axes[-2 if measure == "recovery_mean" else -1]
        by_stage(ax, arms, arm, moments(table.dropna()))
        ax.set_ylabel("recovery")

    key = "Bands: 95% interval over seeds. Points: mean and SD over switches"
    return with_legend(figure, arms, gather(papers, "stages"), key)


def figures(arms: list[Arm], args: Args) -> Iterator[tuple[str, Figure]]:
    """Those of one experiment that say something. None has a panel for each of many tasks."""
    kind = arms[0].experiment
    if switching := restricted(arms, lambda run: "evals" in run.logs and len(run.tasks) > 1):
        yield "sequence", sequence_figure(arms, switching, WIDTHS[args.width])
        yield "heatmap", heatmap_figure(switching)

    rows = gather(restricted(arms, lambda run: len(run.tasks) <= MOST_TASKS), "evals")
    if len(rows):
        titles = rows["env_id"].map(short)
        if kind == "domain":
            titles += ", " + rows["domain"]
        yield f"{kind}s", panel_figure(arms, rows, titles, "return", "evaluation return")

    rows = gather(arms, "heldout", "domain").query("domain == 'original'")
    if len(rows):
        titles = rows["env_id"].map(short) + " after " + rows["trained"].map(short)
        yield f"{kind}_heldout", panel_figure(arms, rows, titles, "return", "held-out return")

    rows = gather(arms, "metrics", "name").dropna()
    if rows["arm"].nunique() > 1 or set(rows["name"]) - {"dormant", "saturated", "weight_norm"}:
        titles = rows["env_id"].map(short) + ": " + rows["name"]
        yield f"{kind}_metrics", panel_figure(arms, rows, titles, "value", "value")

    papers = papers_of(arms, args)
    if any("curve" in run.logs for run in runs_of(papers)):
        make = figure3 if kind == "domain" else figure4
        yield make.__name__, make(arms, papers)


def pictures_of(name: str, figure: Figure) -> dict[str, bytes]:
    """A PNG file and a PDF file."""
    files = {}
    for kind, metadata in ("png", None), ("pdf", {"CreationDate": None}):
        file = io.BytesIO()
        figure.savefig(file, format=kind, dpi=200, metadata=metadata)
        figure.set_layout_engine("none")  # the PDF keeps that layout, which saves time
        files[f"{name}.{kind}"] = file.getvalue()
    plt.close(figure)
    return files


def draw(arms: list[Arm], args: Args) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    with plt.rc_context(PRINT_STYLE):
        for own in grouped(arms, lambda arm: arm.experiment).values():
            for name, figure in figures(own, args):
                files |= pictures_of(name, figure)
    return files


# ==== Write =======================================================================================
LATEX = {
    **{x: f"\\{x}" for x in "&%$#_{}"},
    **{x: f"{{{x}}}" for x in "[]*"},
    "±": r"$\pm$",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
}
FITTED = r"""{\footnotesize\setlength{\tabcolsep}{4pt}\providecommand{\resizebox}[3]{#3}%%
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%s}}
"""
TERMS = """An arm is the runs of one script with one set of flags. The return is an episode's total
reward, and "late" means the last third of training. A look is the labels under which objects are
shown. A visit is a stretch of training on one task, and a cycle visits each task once."""
RULE = """The difference is the first arm's mean over seeds minus the second's. Its interval is
wide enough that all of a pair's intervals hold together 95 times in 100. Two arms **differ** if it
leaves out 0. They are **equivalent** if it lies within ±{margin:g} and each has 20 seeds or more.
Otherwise the runs leave the question **undecided**."""
SCORES = """Mean ± SD over seeds. **Bold** is the best arm, and *italics* are those that a
t-test cannot tell from it. An agent that learns nothing also loses and forgets nothing."""
IQM = """The mean of the middle half of an arm's returns over environments and seeds, with a 95%
bootstrap interval. Each environment is scaled so that the best run's score there is 1."""
PAPER = "The p values of paper_tests.csv are too small: they pool dependent episodes or switches."


@dataclass(frozen=True)
class Marked:
    """A cell of a table that stands out. The others are plain text."""

    text: str
    mark: Literal["best", "tied"]

    def __str__(self) -> str:
        return self.text


def number(value: float, sign: str = "") -> str:
    """Three decimals, or three digits of a user's metric that is too small or large for that."""
    if pd.isna(value):
        return "-"
    is_plain = abs(value) < 1e-12 or 1e-5 <= abs(value) < 1e5
    return format(value, f"{sign}z.3f" if is_plain else f"{sign}.3g")


def within(value: float, low: float, high: float, sign: str = "") -> str:
    interval = f" ({number(low, sign)} to {number(high, sign)})" if pd.notna(low) else ""
    return number(value, sign) + interval


def mean_and_sd(sample: Series) -> str:
    sd = f" ± {number(sample.std())}" if len(sample) > 1 else ""
    return number(sample.mean()) + sd


def verdict_in_words(row: Any, margin: float) -> str:
    is_small = row.metric in HAS_MARGIN and max(-row.verdict_low, row.verdict_high) < margin
    if row.verdict == "differs":
        words = "differs: higher" if row.difference > 0 else "differs: lower"
        return f"{words}, but by less than {margin:g}" if is_small else words

    if row.verdict == "equivalent":
        return row.verdict
    if min(row.n_a, row.n_b) == 1:
        return "undecided: one seed is too few"
    if pd.isna(row.p):
        return "undecided: no score varies"
    return f"undecided: a tie takes {SEEDS_FOR_A_TIE} seeds" if is_small else row.verdict


def verdict_table(comparisons: DataFrame, margin: float) -> DataFrame:
    return DataFrame(
        {
            "Arms": f"{row.arm_a} vs {row.arm_b}",
            "Where": short(row.env_id),
            "Measure": METRICS.get(row.metric, row.metric),
            "Seeds": f"{row.n_a}, {row.n_b}",
            "Scores": f"{number(row.mean_a)} vs {number(row.mean_b)}",
            "Difference": within(row.difference, row.verdict_low, row.verdict_high, sign="+"),
            "Verdict": verdict_in_words(row, margin),
        }
        for row in comparisons.query("primary").itertuples()
    )


def marked(sample: Series, metric: str, rivals: list[Series], paired: bool) -> str | Marked:
    """One arm's cell. It ties with the best if a t-test can be made, and finds no gap."""
    text = mean_and_sd(sample)
    if paired:
        rivals = [other for other in rivals if other.index.equals(sample.index)]  # the same seeds
    if metric not in METRICS or not varies([other.mean() for other in rivals]):
        return text

    best = max(rivals, key=lambda other: sign_of(metric) * other.mean())
    if sample.mean() == best.mean():
        return Marked(text, "best")
    low, high, _ = t_test(sample, best, ALPHA / (len(rivals) - 1), paired)
    return Marked(text, "tied") if low <= 0 <= high else text


def best_first(arms: list[Arm], scores: DataFrame, metrics: Iterable[str]) -> list[Arm]:
    """By the first metric that is scored. On a stream, among the arms with the same seeds."""
    lead = next((metric for metric in metrics if metric in set(scores["metric"])), "")
    means = sign_of(lead) * scores[scores["metric"] == lead].groupby("arm")["value"].mean()
    ranked = sorted(arms, key=lambda arm: -means.get(arm.label, -inf))
    return sorted(ranked, key=lambda arm: sorted(-run.seed for run in arm.runs if run.is_stream))


def arm_rows(arms: list[Arm], scores: DataFrame, columns: dict[str, str]) -> list[Row]:
    """A row for each arm that has one of these metrics, from the scores of one place."""
    samples = dict(list(scores.set_index("seed").sort_index().groupby(["arm", "metric"])["value"]))
    arms = [arm for arm in arms if any((arm.label, metric) in samples for metric in columns)]
    sizes = {arm: (arm.runs[0].steps[-1], len(arm.runs[0].tasks)) for arm in arms}

    rows = []
    for arm, (steps, tasks) in sizes.items():
        row: Row = {"Arm": arm.label}
        if len(set(sizes.values())) > 1:
            row.update(Steps=f"{steps:,}", Tasks=tasks)
        row["Seeds"] = scores.loc[scores["arm"] == arm.label, "seed"].nunique()

        for metric, title in columns.items():
            if (arm.label, metric) in samples:
                keys = [(x.label, metric) for x in arms if not why_unlike(arm, x, metric)]
                rivals = [samples[key] for key in keys if key in samples]
                paired = arm.runs[0].is_stream
                row[title] = marked(samples[arm.label, metric], metric, rivals, paired)
        rows.append(row)
    return rows


def score_table(arms: list[Arm], scores: DataFrame, args: Args) -> DataFrame:
    """A row for each environment and arm, and a column for each chosen metric."""
    runs = runs_of(arms)
    usual = ["lifetime_return", *HEADLINES, "final_return", "final_performance", *PRIMARY]
    transfer = "success_forward_transfer" if runs[0].is_stream else "forward_transfer"
    shown = args.column or [*usual, transfer, *args.primary, "heldout_return"]
    columns = {metric: METRICS.get(metric, f"logged {metric}") for metric in shown}

    hidden = {task for run in runs if len(run.tasks) > MOST_TASKS for task in run.tasks}
    if not any(run.is_sequence for run in runs):
        hidden.add("all")  # it would repeat a row

    rows = []
    for place in sorted(set(scores["env_id"]) - hidden, key=lambda x: (x != "all", x)):
        own = scores[scores["env_id"] == place]
        ordered = arms if args.arm else best_first(arms, own, columns)
        rows += [{"Where": short(place)} | row for row in arm_rows(ordered, own, columns)]
    return DataFrame(rows, dtype=object).fillna("-")


def iqm_table(scores: DataFrame, together: bool) -> DataFrame:
    """In each environment, 1 is the best score of any run, and 0 is 0 or the worst."""
    table = scores.sort_values("seed").query("metric in @HEADLINES and env_id != 'all'")
    if min(table["arm"].nunique(), table["env_id"].nunique()) < 2:
        return DataFrame()

    values = table.groupby("env_id")["value"]
    floor = values.transform("min").clip(upper=0)
    span = (values.transform("max") - floor).clip(lower=1e-9)
    table = table.assign(value=(table["value"] - floor) / span)

    rows = []
    for arm, own in table.groupby("arm"):
        samples = [x.to_numpy() for _, x in own.groupby("env_id")["value"]]
        rows.append((arm, len(samples), within(*iqm(samples, together))))
    return DataFrame(rows, columns=["Arm", "Environments", "Scaled return"])


def pair_notes(pairs: list[Pair], comparisons: DataFrame) -> Iterator[str]:
    """Why two arms have no verdict, and what else sets them apart."""
    if not pairs:
        yield "No arm has a baseline with the same experiment and tasks, so none are compared."

    judged = comparisons.query("primary").groupby(["experiment", "arm_a", "arm_b"]).groups
    for a, b in pairs:
        both = f"{a.label} and {b.label}"
        reason = why_unlike(a, b)
        if (a.experiment, a.label, b.label) not in judged:
            yield f"{both} get no verdict: {reason or 'no score is shared'}."
        elif reason:
            yield f"{both} lack some verdicts: {reason}."

        shared = a.settings.keys() & b.settings.keys() - {"exp_name", "script"}
        others = [
            f"{key} ({show_setting(a.settings, key)} against {show_setting(b.settings, key)})"
            for key in varying(a.settings, b.settings)
            if key in shared  # a CNN has no --graph
        ]
        if others:
            yield f"{both} differ in {', '.join(others)}."


def pretraining(config: Row) -> int:
    source = config.get("source")
    return source["step"] + pretraining(source) if source else 0


def arm_notes(arms: list[Arm]) -> Iterator[str]:
    """What was averaged, and what no curve shows."""
    for arm in arms:
        for (_, seed), twins in grouped(arm.runs, lambda run: (run.env_id, run.seed)).items():
            if len(twins) > 1:
                paths = ", ".join(run.path for run in twins)
                yield f"Runs of seed {seed} of {arm.name} differ, and count as their mean: {paths}."

        if counts := {pretraining(run.config) for run in arm.runs if run.config.get("source")}:
            steps = " or ".join(f"{n:,}" for n in sorted(counts))
            yield f"{arm.label} starts from {steps} steps of pretraining, which no curve shows."

    configs = [run.config for run in runs_of(arms)]
    setups = [{"precision": x.get("precision")} | x.get("versions", {}) for x in configs]
    for name, values in DataFrame(setups, dtype=object).items():
        seen = values.str.split("+").str[0].value_counts()
        if len(seen) > 1:
            listed = ", ".join(f"{value} in {n}" for value, n in sorted(seen.items()))
            yield f"The runs differ in {name}, which can change their course: {listed}."


def gap_notes(arms: list[Arm], scores: DataFrame, papers: list[Arm]) -> Iterator[str]:
    """What the runs lack."""
    gaps = defaultdict(set)
    for arm in arms:
        for run in arm.runs:
            who = f"{arm.label}, seed {run.seed}"
            if "evals" not in run.logs:
                gaps["No evaluations, so curves but no scores"].add(who)
            if "summaries.json" not in run.slim and run in runs_of(papers):
                gaps["No whole episodes.csv, so not in the paper's figures and tests"].add(who)

        if arm.runs[0].is_sequence and not arm.references and any(x.references for x in arms):
            gaps["No forward transfer: no arm on one task has its network and flags"].add(arm.label)

    ours = [arm.name for arm in arms if not arm.is_imported]
    for row in scores[scores["value"].isna() & scores["name"].isin(ours)].itertuples():
        if not row.metric.startswith("success_"):
            gap = f"No {row.metric}, because a value that it needs is missing"
            gaps[gap].add(f"{row.arm}, seed {row.seed}")

    for gap, names in sorted(gaps.items()):
        yield f"{gap}: {'; '.join(sorted(names))}."

    for (name, measure), table in recoveries(papers).items():
        empty = len(table) - len(table.dropna())
        if empty and measure == "recovery_mean":
            yield f"Recovery leaves out {empty} of {name}'s {len(table)} switches: a stage is bare."


def escape_markdown(text: str) -> str:
    anywhere = r"[\\`*\[\]<>|$~&#]"
    emphasis = r"(?<![^\W_])_|_(?![^\W_])"  # an underscore inside a word is harmless
    text = re.sub(f"{anywhere}|{emphasis}", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"^([-+](?= ))|^(\d+)([.)](?= ))", r"\2\\\1\3", text)  # these start a list


def escape_latex(text: str, width: int = 26) -> str:
    """A long text is folded."""
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    folded = r"\\".join(line.translate(str.maketrans(LATEX)) for line in lines)
    folded = re.sub(r"(?<![\w-])-(?=\d)", "$-$", folded)
    return r"\begin{tabular}[t]{@{}l@{}}" + folded + r"\end{tabular}" if lines[1:] else folded


def cells_of(table: DataFrame, escape: Callable[[str], str], **forms: str) -> DataFrame:
    """`forms` says how each mark is written."""

    def written(cell: object) -> str:
        text = escape(" ".join(str(cell).split()))
        return forms[cell.mark] % text if isinstance(cell, Marked) else text

    return table.map(written).rename(columns=written)


def markdown_table(table: DataFrame) -> str:
    cells = cells_of(table, escape_markdown, best="**%s**", tied="*%s*")
    return cells.to_markdown(index=False, disable_numparse=True)


def latex_table(table: DataFrame) -> bytes:
    """With the package graphicx, a table that is too wide shrinks."""
    cells = cells_of(table, escape_latex, best=r"\textbf{%s}", tied=r"\emph{%s}")
    cells.columns = [escape_latex(title, 14) for title in table]
    text = cells.to_latex(index=False).strip()
    text = re.sub(r"(?m)^\\(top|mid|bottom)rule$", r"\\hline", text)
    return (FITTED % text).encode()


def csv_file(table: DataFrame) -> bytes:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    harmless = table.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    return harmless.to_csv(index=False, float_format="%.12g", lineterminator="\n").encode()


def without_references(arms: list[Arm]) -> list[Arm]:
    tasks = {other.runs[0].only_task for arm in arms for other in arm.references.values()}
    return restricted(arms, lambda run: run.only_task not in tasks)


def sections(arms: list[Arm], scores: DataFrame, compared: DataFrame, args: Args) -> Iterator[Any]:
    """Each table of the report, with its file's name, its title and what it shows."""
    rule = RULE.format(margin=args.margin)
    yield verdict_table(compared, args.margin), "comparisons", "Verdicts", rule

    for kind, own in grouped(arms, lambda arm: arm.experiment).items():
        table = score_table(own, scores_of(scores, *own), args)
        yield table, f"{kind}_scores", f"Scores: {kind} switch", SCORES

        evaluated = [arm for arm in own if not arm.is_imported]
        table = iqm_table(scores_of(scores, *evaluated), together=kind == "task")
        yield table, f"{kind}_iqm", "Over all environments", IQM


def make_report(args: Args, arms: list[Arm], left_out: Row) -> tuple[dict[str, bytes], str]:
    """Score, compare and draw. Returns the content of each file, and what to print."""
    scores = score(arms)
    for metric in set(args.column) - set(scores.dropna()["metric"]):
        raise ValueError(f"--column {metric} is not scored. scores.csv lists the metrics")
    pairs = arm_pairs(arms, args.baseline)
    compared = compare(scores, pairs, args.primary, args.margin)
    papers = papers_of(arms, args)
    shown = without_references(arms)
    pictures = draw(shown, args)

    tables = {
        "scores.csv": scores_of(scores, *arms),
        "comparisons.csv": compared[COMPARISON_COLUMNS],
        "paper_tests.csv": paper_tests(papers, pairs),
    }
    files = {name: csv_file(table) for name, table in tables.items() if len(table)}

    parts = ["# Report"]
    for table, name, title, note in sections(shown, scores, compared, args):
        if len(table):
            files[f"{name}.tex"] = latex_table(table)
            parts += [f"## {title}", markdown_table(table), note]

    notes = [*pair_notes(pairs, compared), *arm_notes(arms), *gap_notes(arms, scores, papers)]
    if args.until:
        notes.append(f"Every run is scored as if it had ended at step {args.until}.")
    summary = "\n\n".join([*parts[2:3], "\n".join(notes)]).strip()  # the first table, and notes

    if "paper_tests.csv" in files:
        notes.append(PAPER)
    notes += [f"Left out: {path}: {reason}" for path, reason in left_out.items()]
    parts += ["## Notes", TERMS, "\n".join(f"- {escape_markdown(x)}" for x in notes)]

    parts.append("## Figures")
    for name in [name[:-4] for name in pictures if name.endswith(".png")]:
        parts += [f"![{name}]({name}.png)", CAPTIONS[name.rpartition("_")[2]]]
    files["report.md"] = ("\n\n".join(parts) + "\n").encode()
    return files | pictures, summary


def write_report(out: Path, files: dict[str, bytes]) -> None:
    """The earlier report goes. A file that is not as we wrote it stays, or moves out of the way."""

    def line(name: str, content: bytes) -> str:
        return f"{sha256(content).hexdigest()} {name}\n"

    out.mkdir(parents=True, exist_ok=True)
    manifest = out / ".written"  # a line for each file of ours
    earlier = manifest.read_text("utf-8", "replace") if manifest.exists() else ""
    kept = next(out / f"kept-{n}" for n in count(1) if not (out / f"kept-{n}").exists())

    for path in sorted(out.iterdir()):
        if path.is_file() and line(path.name, path.read_bytes()) in earlier:
            path.unlink()
        elif path.name in files:
            os.renames(path, kept / path.name)
            print(f"{path} is not as analyze.py wrote it, so it is now in {kept}")

    manifest.write_text("".join(map(line, files, files.values())), "utf-8")
    for name, content in files.items():
        (out / name).write_bytes(content)


# ==== Load ========================================================================================
UNLESS_STATED = {"view_size": 7, "task_steps": []}
BEFORE_THE_FLAG = UNLESS_STATED | {"norm_adv": True, "norm_adv_eps": 1e-8}  # in our own scripts
COPIED = ["config.json", "evals.csv", "heldout.csv", "metrics.csv"]  # into a slim folder
MARKS_OF_A_RUN = {"config.json", "evals.csv", "episodes.csv", "summaries.json", "checkpoint.pt"}
ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|gz|bz2|xz|zst|7z|rar)(\.|$)", re.IGNORECASE)
READ_ERRORS = (OSError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)

Files = dict[str, Callable[[], bytes]]  # a reader for each name in a folder
Found = Iterator[tuple[str, Files | str]]  # each run's path and files, or a path and its problem


def find_in_zip(path: str, file: Any) -> Found:
    try:
        with zipfile.ZipFile(file) as archive:
            folders: dict[str, Files] = defaultdict(dict)
            for member in archive.namelist():
                folder, _, name = f"{path}/{member}".replace("\\", "/").rpartition("/")
                folders[folder][name] = partial(archive.read, member)

            for folder, files in sorted(folders.items()):
                if MARKS_OF_A_RUN & set(files):
                    yield folder, files
                for name in filter(ARCHIVE.search, files):
                    yield from find_in_zip(f"{folder}/{name}", io.BytesIO(files[name]()))
    except READ_ERRORS as error:
        yield path, f"it cannot be read ({error}). Unpack an archive that is no zip"


def find_runs(path: Path, seen: set[str]) -> Found:
    """Nothing is visited twice."""
    if os.path.realpath(path) in seen:
        return
    seen.add(os.path.realpath(path))

    try:
        if path.is_dir():
            children = {child.name: child for child in sorted(path.iterdir())}
            if MARKS_OF_A_RUN & set(children):
                yield str(path), {name: child.read_bytes for name, child in children.items()}
                children.pop("wandb", None)  # full of links
            for child in children.values():
                yield from find_runs(child, seen)
        elif path.parent.is_file():  # one folder of a zip
            yield from (x for x in find_runs(path.parent, set()) if Path(x[0]) == path)
        elif not path.exists():
            yield str(path), "a link that leads nowhere"
        elif ARCHIVE.search(path.name):
            yield from find_in_zip(str(path), path)
    except OSError as error:
        yield str(path), f"it cannot be read ({error})"


def read_csv(name: str, data: bytes) -> DataFrame:
    """As a script or a spreadsheet saved it."""
    require(b"\0" not in data, f"{name} holds zero bytes: it is damaged, or not UTF-8")
    separator = max(",;\t", key=data[:200].decode(errors="replace").count)
    has_decimal_commas = separator != "," and re.search(rb"\d,\d", data)

    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            table = pd.read_csv(
                io.BytesIO(data),
                sep=separator,
                decimal="," if has_decimal_commas else ".",
                index_col=False,
                skipinitialspace=True,
                keep_default_na=False,
                na_values=["", "nan"],
                low_memory=False,
            )
    except (ValueError, pd.errors.ParserWarning) as error:
        raise ValueError(f"{name}: {error}") from error
    return table.dropna(how="all").rename(columns=str.strip)


def read_log(name: str, data: bytes, numbers: list, texts: list, gaps: Any = ()) -> DataFrame:
    """The named columns. Only `gaps` may hold NaN."""
    table = read_csv(name, data)
    for column in numbers + texts:
        require(column in table, f"{name} has no column {column}: it must start with its header")
        cells = table[column]
        if column in texts:
            table[column] = cells.fillna("").astype(str).str.strip()
            invalid = table[column] == ""
        else:
            table[column] = pd.to_numeric(cells, errors="coerce").replace([inf, -inf], nan)
            invalid = table[column].isna()

        if invalid.any() and column not in gaps:
            raise ValueError(f"{name}, data row {invalid.idxmax() + 1} has no valid {column}")
    return table[numbers + texts].reset_index(drop=True)


def read_evaluations(name: str, data: bytes, config: Row, steps: list[int]) -> DataFrame:
    """A log that gets rows at each evaluation. A row that is missing costs only its scores."""
    numbers = ["value"] if name == "metrics.csv" else ["return", "success"]
    keys = ["name"] if name == "metrics.csv" else ["env_id", "domain"]
    gaps = ["success"] if config.get("returns") == "training" else ["value"]
    table = read_log(name, data, ["step", *numbers], keys, gaps)
    table = table[table["step"] <= steps[-1]]

    is_wrong = table.duplicated(["step", *keys]) | ~table["step"].isin(steps)
    require(not is_wrong.any(), f"{name} repeats a row, or has one for an unknown step")
    require(set(table.get("domain", [])) <= set(DOMAINS), f"{name} has an unknown domain")
    return table


def read_summaries(files: Files, config: Row) -> dict[str, DataFrame]:
    """From episodes.csv, or from what --pack put in its place. A log that was cut gives none."""
    if "episodes.csv" not in files:
        saved = json.loads(files["summaries.json"]()) if "summaries.json" in files else {}
        return {name: DataFrame(columns) for name, columns in saved.items()}

    columns = "step phase switched return length".split()
    episodes = read_log("episodes.csv", files["episodes.csv"](), columns, [])
    steps = episodes["step"]
    into_phase = steps / config["args"]["phase_steps"] - episodes["phase"]
    is_inside = steps.between(1, config["args"]["total_timesteps"]) & into_phase.between(0, 1)
    is_sound = is_inside.all() and steps.is_monotonic_increasing
    require(is_sound, "episodes.csv: a step is out of order, or outside its phase")

    if len(episodes) < config.get("episodes", 0):
        return {}
    return summarise_episodes(episodes, config)


def flags_of(config: Row) -> Row:
    implied = UNLESS_STATED if config.get("encoder") == "other" else BEFORE_THE_FLAG
    return implied | config["args"]


def env_id_of(config: Row) -> str:
    require(config["experiment"] in ("domain", "task"), "its experiment is unknown")
    return config["args"]["env_id"] if config["experiment"] == "domain" else "all"


def steps_of(flags: Row, until: int | None) -> list[int]:
    steps = [*range(0, flags["total_timesteps"], flags["phase_steps"]), flags["total_timesteps"]]
    if until is None:
        return steps
    require(until in steps[1:], f"no phase of it ends at --until {until}")
    return [step for step in steps if step <= until]


def cycle_of(config: Row) -> list[str]:
    flags = flags_of(config)
    env_ids = flags["env_ids"] if config["experiment"] == "task" else [flags["env_id"]]
    lengths = np.resize(flags["task_steps"] or flags["phase_steps"], len(env_ids))
    return config.get("schedule", np.repeat(env_ids, lengths // flags["phase_steps"]).tolist())


def settings_of(config: Row, until: int | None = None) -> Row:
    flags = flags_of(config)
    settings = {name: value for name, value in flags.items() if name not in NOT_SETTINGS}
    settings["exp_name"] = str(flags["exp_name"])
    settings["experiment"] = config["experiment"]
    settings["total_timesteps"] = until or flags["total_timesteps"]
    if flags.get("anneal_lr"):
        settings["anneal_lr"] = f"over {flags['total_timesteps']}"  # --until cannot undo that

    code = config["script_sha256"]
    edits = "".join(config.get("edits", []))
    settings["script"] = digest(code + edits) if edits else code[:8]
    if source := config.get("source"):
        settings["source"] = digest(
            as_key([settings_of(source), env_id_of(source), source["step"]])
        )
    return settings


def inputs_of(config: Row) -> dict[str, Row]:
    prints = dict(config.get("fingerprint", {}))
    modules = prints.pop("modules", "")
    source = config.get("source")
    precision = config["args"].get("precision", "auto")  # the hardware's choice is not the user's
    return {
        "source": {"all": source["sha256"][:8]} if source else {},
        "task": {task: x[:8] for task, x in prints.items() if not x.startswith("(random)")},
        "files": {env_id_of(config): modules},
        "precision": {} if precision == "auto" else {"all": precision},
    }


def load_run(path: str, files: Files, until: int | None, is_beside: bool) -> Run:
    for name in "config.json", "evals.csv":
        require(name in files, f"it has no {name}")
    require("outdated" not in files, "its task has changed since. To use it, delete `outdated`")

    slim = {name: slim_file(name, files[name]()) for name in COPIED if name in files}
    config = json.loads(slim["config.json"])
    require(config["format"] <= 1, f"format {config['format']} is newer than ours")
    flags = flags_of(config)
    steps = steps_of(flags, until)

    logs = {x[:-4]: read_evaluations(x, slim[x], config, steps) for x in slim if x.endswith(".csv")}
    if steps[-1] not in set(logs["evals"]["step"]):
        require("finished" in files, "unfinished: --resume continues it, and --until scores a part")
        require(not flags.get("eval_episodes"), f"evals.csv was cut: it lacks step {steps[-1]}")

    summaries = {} if until else read_summaries(files, config)  # they cover the whole run
    if summaries:
        columns = {name: table.to_dict("list") for name, table in summaries.items()}
        slim["summaries.json"] = json.dumps(columns, separators=(",", ":")).encode()
    slim["finished"] = files.get("finished", bytes)()

    return Run(
        path,
        config,
        flags,
        settings_of(config, until),
        inputs_of(config),
        flags["seed"],
        env_id_of(config),
        steps,
        cycle_of(config),
        {name: table for name, table in (logs | summaries).items() if len(table)},
        slim,
        is_beside,
    )


def read_runs(paths: Any, until: int | None = None, beside: Any = ()) -> tuple[list[Run], Row]:
    """The usable runs, and why each other is not. A run under two paths belongs to the deeper."""
    runs = []
    left_out = {}
    seen: set[str] = set()
    for given in sorted([*paths, *beside], key=lambda x: -len(os.path.abspath(x))):
        path = Path(given).expanduser()
        if not (path.exists() or path.parent.is_file()):
            raise FileNotFoundError(f"{path} is not a folder or a .zip file")

        for place, files in find_runs(path, seen):
            try:
                if isinstance(files, str):
                    raise ValueError(files)
                runs.append(load_run(place, files, until, given not in paths))
            except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
                left_out[place] = f"a JSON file is damaged, or not a run's: {error!r}"
            except (ValueError, *READ_ERRORS) as error:
                left_out[place] = str(error).strip()
    return sorted(runs, key=lambda run: run.path), left_out


# ==== Pack ========================================================================================
PRIVATE = "program command working_dir import_path files first_files modules".split()


def shareable(config: Row) -> Row:
    """A run's record without the user's paths, and without the hash of any one of their files."""
    kept = {key: value for key, value in config.items() if key not in PRIVATE}
    if files := config.get("first_files", config.get("modules")):  # of a run without a fingerprint
        kept["fingerprint"] = {"modules": digest("".join(sorted(files.values())))}
    edits = "".join(config.get("edits", []))
    if len(edits) > 8:
        kept["edits"] = [digest(edits)]
    if config.get("source"):
        kept["source"] = shareable(config["source"])

    flags = config["args"]
    paths = flags.keys() & {"run_dir", "init_from"}
    kept["args"] = flags | {name: PureWindowsPath(flags[name]).name for name in paths}
    return kept


def slim_file(name: str, data: bytes) -> bytes:
    if name.rpartition("/")[2] != "config.json":
        return data
    return json.dumps(shareable(json.loads(data)), indent=2).encode()


def write_zip(path: Path, members: dict[str, bytes]) -> None:
    """The same members give the same bytes. The old file stays until the new one is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.partial", "wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in sorted(members.items()):
                member = zipfile.ZipInfo(name)  # dated 1980
                member.external_attr = 0o644 << 16
                archive.writestr(member, content, zipfile.ZIP_DEFLATED)
        os.fsync(file)
    os.replace(file.name, path)


def pack(runs: list[Run], path: Path, add: bool = False) -> None:
    """Write slim folders, or `add` them. Nothing that the zip holds is lost."""
    earlier = {}
    if path.exists():
        with zipfile.ZipFile(path) as old:
            earlier = {name: slim_file(name, old.read(name)) for name in old.namelist()}

    members = dict(earlier) if add else {}
    for i, run in enumerate(runs):
        if all(run.slim != other.slim for other in runs[:i]):
            own = Path(os.path.abspath(run.path)).name
            names = (own if n == 1 else f"{own}-{n}" for n in count(1))
            folder = next(name for name in names if f"{name}/config.json" not in members)
            members |= {f"{folder}/{name}": content for name, content in run.slim.items()}

    kept = {(Path(name).name, content) for name, content in members.items()}
    for name, content in earlier.items():
        is_kept = (Path(name).name, content) in kept
        require(is_kept, f"--pack would lose {name}: give {path} as a PATH, or another")
    write_zip(path.resolve(), members)


# ==== Commands ====================================================================================
def open_arms(args: Args, say: Callable[[str], None]) -> tuple[list[Arm], list[Run], Row]:
    """The chosen arms, all the runs that were read, and why others were left out."""
    runs, left_out = read_runs(args.paths, args.until, args.beside)
    arms = make_arms(runs, args.pool) if runs else []
    for arm in arms:
        left_out |= repeats_in(arm)

    for path, reason in left_out.items():
        say(f"left out {path}: {reason}")
    require(runs, f"no finished run in {', '.join(map(str, args.paths)) or 'any PATH'}")

    arms = restricted(arms, lambda run: run.path not in left_out)
    arms = [replace(arm, references=references_of(arm, arms)) for arm in arms]
    return label_arms(arms, args.label, args.arm), runs, left_out


def load(*paths: Any, pool: Sequence[str] = (), until: int | None = None) -> list[Arm]:
    """The arms in folders and zips. A warning names each run that is left out or averaged."""
    args = Args(list(paths), pool=tuple(np.atleast_1d(pool).tolist()), until=until)
    arms, _, _ = open_arms(args, warnings.warn)
    for note in arm_notes(arms):
        warnings.warn(note, stacklevel=2)
    return arms


def score_and_warn(arms: list[Arm]) -> DataFrame:
    table = score(arms)
    for note in gap_notes(arms, table, []):
        warnings.warn(note, stacklevel=3)
    return table


def evaluations(*paths: Any, **options: Any) -> DataFrame:
    """Every row of every evals.csv, with its `arm` and `seed`. The options are those of `load`."""
    return gather(load(*paths, **options), "evals").drop(columns="trained", errors="ignore")


def scores(*paths: Any, **options: Any) -> DataFrame:
    """The table of scores.csv. The options are those of `load`."""
    arms = load(*paths, **options)
    return scores_of(score_and_warn(arms), *arms)


def comparisons(
    *paths: Any, baseline: Any = None, primary: Any = (), margin: float = MARGIN, **options: Any
) -> DataFrame:
    """The table of comparisons.csv. Further options are those of `load`."""
    arms = load(*paths, **options)
    pairs = arm_pairs(arms, [baseline] if baseline else [])
    table = compare(score_and_warn(arms), pairs, np.atleast_1d(primary).tolist(), margin)
    return table[COMPARISON_COLUMNS]


def main() -> None:
    args = tyro.cli(Args, description=(__doc__ or "").partition("\n\n")[0])
    out = args.out.expanduser()
    plt.switch_backend("agg")

    try:
        if args.pack and (args.pack.suffix.lower() != ".zip" or args.until):
            raise ValueError("--pack needs a name that ends in .zip, and whole runs: no --until")
        arms, runs, left_out = open_arms(args, print)
        files, summary = make_report(args, arms, left_out)
        if args.pack:
            pack(runs, args.pack.expanduser())
        write_report(out, files)
    except (ValueError, *READ_ERRORS) as error:
        sys.exit(f"error: {error}")
    print(summary, f"report: {out / 'report.md'}", sep="\n")


if __name__ == "__main__":
    main()
