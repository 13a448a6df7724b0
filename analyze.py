"""From run folders to a report: the paper's tests, and the same questions with the seed as unit.

`python analyze.py runs/` writes report.md, figures, LaTeX tables and CSV files to report/.
Tidy data frames go from each section to the next:

    Load      folders and zips -> runs, grouped into arms
    Pack      runs -> a zip of slim folders
    Measure   runs -> scores, and the paper's measures
    Compare   scores -> tests, verdicts and intervals
    Draw      the figures
    Write     the sentences, the tables and the files
"""

import hashlib
import io
import json
import math
import os
import pickle
import re
import sys
import tempfile
import textwrap
import warnings
import zipfile
import zlib
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from pandas import DataFrame, Series
from scipy import stats

FORMAT = 1
EXPERIMENTS = ["domain", "task"]
DOMAINS = ["original", "switched", "unseen"]
STAGES = ["early", "middle", "late"]
MARGIN = 0.05


@dataclass
class Args:
    paths: tyro.conf.Positional[list[Path]]
    """run folders, or folders and zip files that hold them at any depth"""
    out: Path = Path("report")
    """where to write"""
    baseline: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """an arm to compare the others with; may be repeated (default: the first arm by name)"""
    primary: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """a metric, fixed beforehand, that gets a verdict; may be repeated (default: late_return
    and switch_gap, or average_performance and forgetting)"""
    margin: float = MARGIN
    """arms are equivalent if they are shown to be closer than this, in units of return"""
    label: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """ARM=TEXT, an arm's name in every figure, table and file; may be repeated"""
    pack: Path | None = None
    """also write the runs to this zip file, as slim folders that give the same report"""


# ==== Load ========================================================================================
# Runs that differ only in these flags belong to one arm.
NOT_SETTINGS = {"seed", "env_id", "run_dir", "resume", "cuda", "torch_deterministic"}
NOT_SETTINGS |= {"track", "capture_video", "keep_checkpoints", "eval_episodes", "eval_env_ids"}
BEFORE_THE_FLAG = {"norm_adv": True, "shortcuts": True, "view_size": 7}  # what older runs did
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)

Place = Path | zipfile.Path  # on disk, or inside a zip file
Config = dict[str, Any]  # config.json
Summaries = dict[str, DataFrame]  # what the paper's figures need of the large episodes.csv


@dataclass
class Run:
    path: Place
    experiment: str
    seed: int
    env_id: str  # "all" in a task run
    settings: dict[str, Any]  # all that makes an arm
    evals: DataFrame
    summaries: Summaries
    arm: str = ""
    label: str = ""  # shown in place of the arm's name
    steps: list[int] = field(default_factory=list)  # at which evaluations are due
    heldout: DataFrame = field(default_factory=DataFrame)
    metrics: DataFrame = field(default_factory=DataFrame)


class LeftOut(NamedTuple):
    path: Place
    reason: str


def parse_csv(path: Place, texts: list[str]) -> DataFrame:
    """A log as a script wrote it, or as a spreadsheet saved it."""
    data = path.read_bytes()
    if b"\0" in data:
        raise ValueError(f"{path.name} holds zero bytes: it is damaged, or not UTF-8")
    header = io.BytesIO(data).readline().decode(errors="replace")
    separator = max(",;\t", key=header.count)
    if separator == ";":
        data = re.sub(rb"(?<=\d),(?=\d)", b".", data)  # decimal commas

    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            return pd.read_csv(
                io.BytesIO(data),
                sep=separator,
                dtype=dict.fromkeys(texts, object),
                keep_default_na=False,  # "NA" can be a name
                na_values=[""],
                index_col=False,
                skipinitialspace=True,
                low_memory=False,
            )
    except pd.errors.ParserWarning as error:
        raise ValueError(f"{path.name} has a row that is longer than its header") from error
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from error


def read_log(path: Place, numbers: list[str], texts: list[str]) -> DataFrame:
    """The named columns, or a ValueError that names the file and the cause."""
    table = parse_csv(path, texts).dropna(how="all")
    table = table.rename(columns=str.strip)
    for name in numbers + texts:
        if name not in table:
            raise ValueError(f"{path.name} has no column {name}: it must start with its header")
        if name in numbers:
            values = pd.to_numeric(table[name], errors="coerce")
            invalid = ~np.isfinite(values)
        else:
            values = table[name].fillna("").astype(str).str.strip()
            invalid = values == ""
        if invalid.any():
            row = invalid.idxmax()
            found = "" if pd.isna(table[name][row]) else table[name][row]
            raise ValueError(f"{path.name}, data row {row + 1}: '{found}' is no valid {name}")
        table[name] = values
    return table[numbers + texts].reset_index(drop=True)


class WithoutTensors(pickle.Unpickler):
    """Reads a checkpoint's plain values. It needs no torch, and calls nothing the file names."""

    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if name == "OrderedDict" else lambda *_: None

    def persistent_load(self, storage: Any) -> None:
        return None


class Progress(NamedTuple):
    step: int
    episode_bytes: int  # the size of episodes.csv at that step


def read_progress(folder: Place) -> Progress | None:
    """How far the run had come at its checkpoint. The analysis can do without one."""
    try:
        with (folder / "checkpoint.pt").open("rb") as file, zipfile.ZipFile(file) as archive:
            [name] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            saved = WithoutTensors(archive.open(name)).load()
        return Progress(int(saved["step"]), int(saved["logged"]["episodes"][0]))
    except Exception:  # a damaged pickle can raise anything
        return None


def due_steps(phase_steps: int, total: int) -> list[int]:
    return [*range(0, total, phase_steps), total]


def check_rows(name: str, found: pd.MultiIndex, due: pd.MultiIndex) -> None:
    problems = {
        "lacks": due.difference(found),
        "repeats": found[found.duplicated()],
        "should not have": found.difference(due),
    }
    for problem, rows in problems.items():
        if len(rows):
            raise ValueError(f"{name} {problem} the row for step {', '.join(map(str, rows[0]))}")


def check_evaluations(
    evals: DataFrame,
    env_ids: list[str],
    experiment: str,
    phase_steps: int,
    total: int,
    skipped: Container[int] = (),
) -> None:
    """An evaluation, at step 0 or at a phase's end, holds each condition exactly once."""
    steps = [step for step in due_steps(phase_steps, total) if step not in skipped]
    domains = DOMAINS if experiment == "domain" else ["original"]
    due = pd.MultiIndex.from_product([steps, sorted(set(env_ids)), domains])
    check_rows("evals.csv", pd.MultiIndex.from_frame(evals[["step", "env_id", "domain"]]), due)


def check_finished(folder: Place, evals: DataFrame, args: dict[str, Any]) -> None:
    total = args["total_timesteps"]
    if (evals["step"] == total).any():
        return
    if (folder / "finished").exists():
        if args.get("eval_episodes"):
            raise ValueError(f"evals.csv was cut: it lacks the last evaluation, at step {total}")
        return

    reason = "unfinished: --resume continues it"
    progress = read_progress(folder)
    if progress and 0 < progress.step < total:
        reason += f" from step {progress.step} of {total}, and"
        reason += f" --resume --total-timesteps {progress.step} ends it there"
    raise ValueError(reason)


def read_evaluations(path: Place) -> DataFrame:
    return read_log(path, ["step", "return", "success"], ["env_id", "domain"])


def check_optional_log(name: str, keys: DataFrame, steps: list[int]) -> None:
    """It may start late or stop early, but each row stands once, at an evaluation's step."""
    found = pd.MultiIndex.from_frame(keys)
    check_rows(name, found, found[keys["step"].isin(steps)])


def read_heldout(folder: Place, steps: list[int]) -> DataFrame:
    if not (folder / "heldout.csv").exists():
        return DataFrame()
    heldout = read_evaluations(folder / "heldout.csv")
    check_optional_log("heldout.csv", heldout[["step", "env_id", "domain"]], steps)
    if unknown := set(heldout["domain"]) - set(DOMAINS):
        raise ValueError(f"heldout.csv: '{min(unknown)}' is no valid domain")
    return heldout


def read_metrics(folder: Place, steps: list[int]) -> DataFrame:
    """A user's metric may be nan or inf. That costs it its score, and the run nothing."""
    if not (folder / "metrics.csv").exists():
        return DataFrame()
    metrics = read_log(folder / "metrics.csv", ["step"], ["name", "value"])
    check_optional_log("metrics.csv", metrics[["step", "name"]], steps)
    try:
        values = metrics["value"].map(float).astype(float)
    except ValueError as error:
        raise ValueError(f"metrics.csv: {error}") from error

    taken = metrics["name"].isin(METRICS)  # by one of our own scores
    names = metrics["name"].mask(taken, "own_" + metrics["name"])
    return metrics.assign(name=names, value=values.where(np.isfinite(values)))


def read_episodes(folder: Place, phase_steps: int, total: int) -> DataFrame:
    path = folder / "episodes.csv"
    episodes = read_log(path, ["step", "phase", "switched", "return", "length"], [])
    steps = episodes["step"]
    if not (steps.is_monotonic_increasing and steps.between(1, total).all()):
        raise ValueError("episodes.csv: its steps are out of order, or outside the run")
    if not (steps - episodes["phase"] * phase_steps).between(0, phase_steps).all():
        raise ValueError("episodes.csv: a step lies outside its phase")

    # A spreadsheet may add carriage returns and quotes, and drop the last line end.
    text = path.read_bytes().replace(b"\r\n", b"\n").replace(b'"', b"")
    size = len(text.rstrip()) + 1
    progress = read_progress(folder)
    if progress and size < progress.episode_bytes:
        raise ValueError(
            f"episodes.csv was cut or edited: it has {size} of the {progress.episode_bytes} bytes "
            "that the run wrote. Without that file, the run still gives its scores"
        )
    return episodes


def load_summaries(folder: Place, config: Config) -> Summaries:
    """From episodes.csv, or from what --pack put in its place. A run may have neither."""
    args = config["args"]
    if (folder / "episodes.csv").exists():
        episodes = read_episodes(folder, args["phase_steps"], args["total_timesteps"])
        return summarise_episodes(episodes, config)
    if not (folder / "summaries.json").exists():
        return {}
    try:
        saved = json.loads((folder / "summaries.json").read_bytes())
        return {name: DataFrame(saved[name])[SUMMARY_COLUMNS[name]] for name in saved}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"summaries.json is damaged ({error})") from error


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def arm_settings(config: Config) -> dict[str, Any]:
    """All that makes an arm: the flags that can affect learning, the code and the precision."""
    args = BEFORE_THE_FLAG | config["args"]
    settings = {name: value for name, value in args.items() if name not in NOT_SETTINGS}
    settings["exp_name"] = str(args["exp_name"])
    settings["experiment"] = config["experiment"]
    settings["precision"] = config.get("precision", args.get("precision"))
    settings["script"] = str(config["script_sha256"])
    if edits := config.get("edits"):  # a run resumed with an edit is neither version's
        settings["script"] = digest("".join([config["script_sha256"], *edits]))
    if modules := config.get("modules"):
        settings["modules"] = digest(json.dumps(modules, sort_keys=True))
    return settings


def load_run(path: Place) -> Run:
    if not (path / "config.json").exists():
        raise ValueError("it has no config.json")
    config = json.loads((path / "config.json").read_bytes())
    if config["format"] > FORMAT:
        raise ValueError(
            f"format {config['format']} is newer than this analyze.py, which reads format {FORMAT}"
        )
    args = config["args"]
    experiment = config["experiment"]
    env_ids = {"domain": [args.get("env_id")], "task": args.get("env_ids")}[experiment]
    phase_steps = args["phase_steps"]
    total = args["total_timesteps"]

    if not (path / "evals.csv").exists():
        raise ValueError("it has no evals.csv")
    evals = read_evaluations(path / "evals.csv")
    check_finished(path, evals, args)
    steps = due_steps(phase_steps, total)
    if len(evals):
        skipped = set(steps) - set(evals["step"])  # --resume can turn evaluation off and on
        check_evaluations(evals, env_ids, experiment, phase_steps, total, skipped)

    return Run(
        path=path,
        experiment=experiment,
        seed=int(args["seed"]),
        env_id=args["env_id"] if experiment == "domain" else "all",
        settings=arm_settings(config),
        evals=evals,
        summaries=load_summaries(path, config),
        steps=steps,
        heldout=read_heldout(path, steps),
        metrics=read_metrics(path, steps),
    )


def find_in_zip(path: Path) -> list[Place]:
    archive = zipfile.ZipFile(path)
    members = [name.rpartition("/") for name in archive.namelist()]
    folders = {folder + slash for folder, slash, name in members if marks_a_run(name)}
    return [zipfile.Path(archive, folder) for folder in sorted(folders)]


def marks_a_run(name: str) -> bool:
    return name in ("config.json", "episodes.csv", "evals.csv")


def find_runs(path: Path, seen: set[str]) -> Iterator[Place | LeftOut]:
    """The run folders under `path`. Links are followed, and nothing is visited twice."""
    if os.path.realpath(path) in seen:
        return
    seen.add(os.path.realpath(path))
    try:
        if path.is_dir():
            children = sorted(path.iterdir())
            if any(marks_a_run(child.name) for child in children):
                yield path
                children = [child for child in children if child.name != "wandb"]  # full of links
            for child in children:
                yield from find_runs(child, seen)
        elif not path.exists():
            yield LeftOut(path, "a link that leads nowhere")
        elif path.suffix.lower() == ".zip":
            yield from find_in_zip(path)
    except (OSError, *ZIP_ERRORS) as error:
        yield LeftOut(path, f"it cannot be read ({error})")


def try_to_load(path: Place) -> Run | LeftOut:
    try:
        return load_run(path)
    except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
        cause = f"{type(error).__name__}: {error}"
        return LeftOut(path, f"config.json is damaged, or not a run's ({cause})")
    except (OSError, ValueError, *ZIP_ERRORS) as error:
        return LeftOut(path, str(error).strip())


def identity(run: Run) -> str:
    return json.dumps([run.settings, run.env_id, run.seed], sort_keys=True)


def contents(run: Run) -> list[int]:
    """Of two runs of one seed, the one that holds more is kept."""
    return [len(run.evals), len(run.summaries), len(run.heldout), len(run.metrics)]


def load_runs(paths: list[Path]) -> tuple[list[Run], list[LeftOut]]:
    """The usable runs, and the others with the reason."""
    seen: set[str] = set()
    found = [place for path in paths for place in find_runs(path, seen)]
    loaded = [place if isinstance(place, LeftOut) else try_to_load(place) for place in found]
    left_out = [item for item in loaded if isinstance(item, LeftOut)]
    usable = [item for item in loaded if isinstance(item, Run)]

    kept: dict[str, Run] = {}
    usable.sort(key=lambda run: str(run.path))  # so that the order of the paths decides nothing
    for run in sorted(usable, key=contents, reverse=True):
        first = kept.setdefault(identity(run), run)
        if first is not run:
            left_out.append(LeftOut(run.path, f"a repeat of seed {run.seed} of {first.path}"))

    runs = list(kept.values())
    name_arms(runs)
    return sorted(runs, key=lambda run: (run.arm, run.env_id, run.seed)), left_out


def varying_settings(runs: list[Run]) -> list[str]:
    keys = sorted({key for run in runs for key in run.settings})
    return [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]


def show_setting(run: Run, key: str) -> str:
    value = run.settings.get(key, "unset")
    if key in ("script", "modules"):
        return value[:8]
    if isinstance(value, list):
        return "+".join(map(str, value))
    return str(value)


def name_arms(runs: list[Run]) -> None:
    """An arm is named by its exp_name, and by the settings in which arms of that name differ."""
    for exp_name in {run.settings["exp_name"] for run in runs}:
        namesakes = [run for run in runs if run.settings["exp_name"] == exp_name]
        keys = varying_settings(namesakes)
        for run in namesakes:
            marks = ", ".join(f"{key}={show_setting(run, key)}" for key in keys)
            run.arm = f"{exp_name} ({marks})" if marks else exp_name


def label_arms(runs: list[Run], labels: tuple[str, ...]) -> None:
    """Apply each ARM=TEXT. Both sides may hold an equals sign, so the longest arm wins."""
    for label in labels:
        arms = [arm for arm in arms_of(runs) if label.startswith(f"{arm}=")]
        if not arms:
            sys.exit(f"error: --label {label} is not ARM=TEXT. The arms are {arms_of(runs)}")
        arm = max(arms, key=len)
        for run in runs:
            if run.arm == arm:
                run.label = label.removeprefix(f"{arm}=").strip()

    for experiment in EXPERIMENTS:
        names = list(names_of(runs_of(runs, experiment)).values())
        if repeated := [name for name in names if names.count(name) > 1]:
            sys.exit(f"error: --label gives two arms of one experiment the name {repeated[0]}")


def runs_of(runs: list[Run], experiment: str) -> list[Run]:
    return [run for run in runs if run.experiment == experiment]


def arms_of(runs: list[Run]) -> list[str]:
    return sorted({run.arm for run in runs})


def names_of(runs: list[Run]) -> dict[str, str]:
    """What each arm is called in the report."""
    return {run.arm: run.label or run.arm for run in runs}


def stack(tables: list[DataFrame], *columns: str) -> DataFrame:
    """The rows of all tables. If there are none, an empty table that has the `columns`."""
    if filled := [table for table in tables if len(table)]:
        return pd.concat(filled, ignore_index=True)
    return DataFrame(columns=["arm", "env_id", "seed", *columns])


def gather(runs: list[Run], name: str) -> DataFrame:
    """One of the summaries, for all runs that have it."""
    tables = [
        run.summaries[name].assign(arm=run.arm, env_id=run.env_id, seed=run.seed)
        for run in runs
        if name in run.summaries
    ]
    return stack(tables, *SUMMARY_COLUMNS.get(name, []))


def all_evals(runs: list[Run]) -> DataFrame:
    tables = [run.evals.assign(arm=run.arm, seed=run.seed) for run in runs]
    return stack(tables, "step", "domain", "return", "success")


# ==== Pack ========================================================================================
COPIED = ["config.json", "evals.csv", "heldout.csv", "metrics.csv"]
SLIM_FILES = [*COPIED, "summaries.json", "finished"]


def slim_folder(run: Run) -> dict[str, bytes]:
    files = {name: (run.path / name).read_bytes() for name in COPIED if (run.path / name).exists()}
    if run.summaries:
        columns = {name: table.to_dict("list") for name, table in run.summaries.items()}
        files["summaries.json"] = json.dumps(columns, separators=(",", ":")).encode()
    return files | {"finished": b""}


def folder_names(runs: list[Run]) -> list[str]:
    """Each run keeps its folder's name. A second folder of that name gets a number."""
    own = [Path(os.path.abspath(str(run.path))).name for run in runs]
    names: list[str] = []
    for name in own:
        if name in names:
            numbered = (f"{name}-{number}" for number in count(2))
            name = next(other for other in numbered if other not in own + names)
        names.append(name)
    return names


def check_replaceable(path: Path, runs: list[Run]) -> None:
    """A pack may replace only an earlier pack, all of whose runs it holds again."""
    if not zipfile.is_zipfile(path):
        sys.exit(f"error: --pack would replace {path}, which is not a zip file")
    with zipfile.ZipFile(path) as archive:
        lost = [name for name in archive.namelist() if name.partition("/")[2] not in SLIM_FILES]
    if lost:
        sys.exit(f"error: --pack would lose {lost[0]} from {path}: choose another file")

    packed = {identity(run): contents(run) for run in runs}
    for old in map(try_to_load, find_in_zip(path)):
        if isinstance(old, LeftOut):
            sys.exit(f"error: --pack would lose {old.path} ({old.reason}): choose another file")
        if packed.get(identity(old), []) < contents(old):
            sys.exit(f"error: --pack would lose {old.path}: give {path} as a PATH too")


def pack(runs: list[Run], path: Path) -> None:
    """The same runs give the same bytes, and the file is replaced only by a whole one."""
    if path.exists():
        check_replaceable(path, runs)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    folders = dict(zip(folder_names(runs), runs, strict=True))

    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, "draft")
        with draft.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                for folder, run in sorted(folders.items()):
                    for name, data in slim_folder(run).items():
                        member = zipfile.ZipInfo(f"{folder}/{name}")  # dated 1980
                        member.external_attr = 0o644 << 16
                        archive.writestr(member, data, zipfile.ZIP_DEFLATED)
            file.flush()
            os.fsync(file)
        draft.replace(path)


# ==== Measure =====================================================================================
Scores = dict[str, dict[str, float]]  # by environment, then by metric
Recoveries = dict[tuple[str, str], DataFrame]  # by arm and measure

# Our own scores, all in units of return: 1 if more is better, and -1 if less is.
METRICS = {
    "final_return": 1,
    "area": 1,
    "switched_area": 1,
    "late_return": 1,
    "late_sd": -1,
    "switch_gap": -1,
    "unseen_gap": -1,
    "average_performance": 1,
    "final_performance": 1,
    "learned": 1,
    "forgetting": -1,
    "transfer": 1,
    "heldout_return": 1,
    "heldout_switched": 1,
    "heldout_unseen": 1,
}
HELDOUT = {"original": "heldout_return", "switched": "heldout_switched", "unseen": "heldout_unseen"}
HEADLINES = {"late_return": "switch_gap", "average_performance": "forgetting"}  # a return, its loss
PRIMARY = (*HEADLINES, *HEADLINES.values())
SUMMARY_COLUMNS = {
    "curve": ["step", "return", "episodes", "length"],
    "stages": ["phase", "stage", "return", "episodes", "length"],
    "deltas": ["pairs", "stage", "n", "mean", "variance"],
}


def summarise_episodes(episodes: DataFrame, config: Config) -> Summaries:
    args = config["args"]
    curve = binned_returns(episodes)
    sizes = episodes.groupby(bin_of(episodes))["length"].agg(episodes="size", length="sum")
    summaries = {"curve": curve.join(sizes, on="step")}
    if config["experiment"] == "task":
        summaries["stages"] = stage_returns(episodes, args["phase_steps"], args["total_timesteps"])
    elif args.get("switch_every") != "step":
        summaries["deltas"] = return_deltas(episodes)
    return summaries


def bin_of(episodes: DataFrame) -> Series:
    return np.ceil(episodes["step"] / 1000) * 1000


def binned_returns(episodes: DataFrame) -> DataFrame:
    """Figures 3A-C: the mean return in 1,000-step bins, each named by its last step."""
    return episodes["return"].groupby(bin_of(episodes)).mean().reset_index()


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
    """Figure 4: the mean return in each third of each phase; NaN where no episode ended."""
    start = episodes["phase"] * phase_steps
    steps = np.minimum(phase_steps, total - start)
    stage = np.ceil(3 * (episodes["step"] - start) / steps)
    groups = episodes.groupby([episodes["phase"], stage])
    table = DataFrame({"return": groups["return"].mean(), "episodes": groups.size()})
    if "length" in episodes:
        table["length"] = groups["length"].sum()

    phases = range(math.ceil(total / phase_steps))
    every = pd.MultiIndex.from_product([phases, [1, 2, 3]], names=["phase", "stage"])
    return table.reindex(every).astype(float).reset_index()


def fair_returns(bins: DataFrame) -> DataFrame:
    """One arm's training returns, in windows that are fair to all its seeds.

    Wins end early and failures late, so the few episodes that end in one bin can flatter an
    agent. A window takes in further bins of its phase until, in every seed, the episodes that
    ended in it account for half of its steps. `bins` has a bin's end as `step`, and its phase's
    beginning as `start`.
    """
    bins = bins.assign(total=bins["return"] * bins["episodes"])
    sums = bins.groupby(["start", "step", "seed"])[["total", "episodes", "length"]].sum()
    seeds = bins["seed"].unique()
    columns = pd.MultiIndex.from_product([sums.columns, seeds])
    sums = sums.unstack("seed").reindex(columns=columns).fillna(0)

    rows = []
    for start, phase in sums.groupby("start"):
        opened = start
        window = np.zeros((3, len(seeds)))
        for (_, step), values in zip(phase.index, phase.to_numpy(float), strict=True):
            window += values.reshape(window.shape)
            total, episodes, length = window
            if length.min() >= (step - opened) / 2:
                rows += [(step, *point) for point in zip(seeds, total / episodes, strict=True)]
                opened = step
                window = np.zeros_like(window)
    return DataFrame(rows, columns=["step", "seed", "return"])


def training_curves(runs: list[Run], name: str) -> DataFrame:
    """Each seed's training return, from the summary `curve` or `stages`."""
    examples = {run.arm: run for run in runs}
    curves = []
    for (arm, env_id), bins in gather(runs, name).groupby(["arm", "env_id"]):
        phase_steps = examples[arm].settings["phase_steps"]
        total = examples[arm].settings["total_timesteps"]
        if name == "curve":
            step = np.minimum(bins["step"], total)
            start = (step - 1) // phase_steps * phase_steps
        else:
            start = bins["phase"] * phase_steps
            step = start + bins["stage"] * np.minimum(phase_steps, total - start) / 3

        members = [run for run in runs if (run.arm, run.env_id) == (arm, env_id)]
        if bins["seed"].nunique() == sum(name in run.summaries for run in members):
            curve = fair_returns(bins.assign(start=start, step=step))
            curves.append(curve.assign(arm=arm, env_id=env_id))
    return stack(curves, "step", "return")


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


def evaluations_by(run: Run, column: str) -> DataFrame:
    """The returns, with a row for each step that is due: NaN where evaluation was off."""
    table = run.evals.pivot(index="step", columns=column, values="return")
    return table.reindex(run.steps or table.index)


def is_late(run: Run, steps: Any) -> Any:
    return 3 * steps > 2 * run.settings["total_timesteps"]


def whole_mean(values: Iterable[float]) -> float:
    """A score that lacks one of its evaluations would be another score, so it is NaN."""
    return Series(values, dtype=float).mean(skipna=False)


def domain_scores(run: Run) -> Scores:
    score = evaluations_by(run, "domain")
    trained = score[score.index > 0]
    late = score[is_late(run, score.index)]
    metrics = {
        "final_return": score["original"].iloc[-1],
        "area": whole_mean(trained["original"]),
        "switched_area": whole_mean(trained["switched"]),
        "late_return": whole_mean(late["original"]),
        "late_sd": late["original"].std(skipna=False),
        "switch_gap": whole_mean(late["original"] - late["switched"]),
        "unseen_gap": whole_mean(late["original"] - late["unseen"]),
    }
    return {run.env_id: metrics}


def one_task_scores(score: np.ndarray, task: str, order: list[str]) -> dict[str, float]:
    """The metrics that the schedule defines for a task. score[k] is taken as phase k starts."""
    phases = len(score) - 1
    visits = [phase for phase in range(phases) if order[phase % len(order)] == task]
    absences = pairwise([*visits, phases])
    terms = {
        "average_performance": list(score[len(order) :]),
        "final_performance": [score[phases]],
        "learned": [score[k + 1] for k in visits],
        "forgetting": [score[k + 1] - score[back] for k, back in absences if k + 1 < phases],
        "transfer": [score[k] - score[0] for k in visits[:1] if k > 0],
    }
    return {metric: whole_mean(values) for metric, values in terms.items() if values}


def task_scores(run: Run) -> Scores:
    scores = {
        task: one_task_scores(score.to_numpy(), task, run.settings["env_ids"])
        for task, score in evaluations_by(run, "env_id").items()
    }
    metrics = ["average_performance", "final_performance", "learned", "forgetting", "transfer"]
    scores["all"] = {
        metric: whole_mean([task[metric] for task in scores.values() if metric in task])
        for metric in metrics
    }
    undefined = dict.fromkeys(metrics, np.nan)
    return {task: undefined | defined for task, defined in scores.items()}


def heldout_place(run: Run, env_id: str) -> str:
    """One seed of a domain arm has a run for each trained environment, so that is named too."""
    return env_id if run.experiment == "task" else f"{env_id} after {run.env_id}"


def heldout_scores(run: Run) -> Scores:
    """The mean of the late evaluations, in each environment that was never trained."""
    late = [step for step in run.steps if is_late(run, step)]
    scores: Scores = {}
    for (env_id, domain), rows in run.heldout.groupby(["env_id", "domain"]):
        score = whole_mean(rows.set_index("step")["return"].reindex(late))
        scores.setdefault(heldout_place(run, env_id), {})[HELDOUT[domain]] = score
    return scores


def metric_scores(run: Run) -> Scores:
    """The mean of the late values of each name in metrics.csv, if that reaches the run's end."""
    if run.metrics["step"].max() < run.settings["total_timesteps"]:
        return {}
    late = run.metrics[is_late(run, run.metrics["step"])]
    return {run.env_id: late.groupby("name", sort=False)["value"].agg(whole_mean).to_dict()}


def score_runs(runs: list[Run]) -> DataFrame:
    """scores.csv. A metric that a run does not define has no row."""
    rows = []
    for run in runs:
        parts: list[tuple[str, dict[str, float]]] = []
        if len(run.evals):
            scorer = domain_scores if run.experiment == "domain" else task_scores
            parts += scorer(run).items()
        if len(run.heldout):
            parts += heldout_scores(run).items()
        if len(run.metrics):
            parts += metric_scores(run).items()

        for env_id, metrics in parts:
            for metric, value in metrics.items():
                if pd.notna(value):
                    rows.append((run.arm, run.seed, env_id, metric, value))
    return DataFrame(rows, columns=["arm", "seed", "env_id", "metric", "value"])


def task_effects(runs: list[Run]) -> DataFrame:
    """effects.csv: the mean change in each task's score over a phase of training on each task."""
    tables = []
    for run in runs_of(runs, "task"):
        if len(run.evals):
            changes = evaluations_by(run, "env_id").diff().iloc[1:]  # a row for each phase
            trained = np.resize(run.settings["env_ids"], len(changes))
            means = changes.groupby(trained).agg(whole_mean).reset_index(names="trained")
            table = means.melt("trained", var_name="env_id", value_name="change")
            tables.append(table.dropna().assign(arm=run.arm, seed=run.seed))
    return stack(tables, "trained", "change")[["arm", "seed", "trained", "env_id", "change"]]


# ==== Compare =====================================================================================
Pair = tuple[str, str]  # an arm (a) and its baseline (b)
Moments = tuple[float, float, int]  # a sample's mean, SD and size
Row = dict[str, Any]  # of a table, by column
ALPHA = 0.05
COMPARISON_COLUMNS = """arm_a arm_b env_id metric n_a n_b difference ci_low ci_high p p_holm
    prob_improvement sd_a sd_b spread_p sd_ratio sd_ratio_low sd_ratio_high""".split()


def arm_pairs(runs: list[Run], baselines: tuple[str, ...]) -> list[Pair]:
    """Each arm (a) with each baseline (b) of its experiment."""
    names = names_of(runs)
    if unknown := set(baselines) - {*names, *names.values()}:
        sys.exit(f"error: --baseline {min(unknown)} is not an arm. The arms are {arms_of(runs)}")
    pairs = []
    for experiment in EXPERIMENTS:
        arms = arms_of(runs_of(runs, experiment))
        chosen = [arm for arm in arms if arm in baselines or names[arm] in baselines]
        chosen = chosen or arms[:1]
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


def sd_ratio(a: np.ndarray, b: np.ndarray) -> Row:
    """SD(a) / SD(b) with Bonett's 95% interval, which, unlike F's, allows for heavy tails."""
    if not (varies(a) and varies(b)):
        return {}
    ratio = a.std(ddof=1) / b.std(ddof=1)
    n = np.array([len(a), len(b)])
    if n.min() < 3:
        return {"sd_ratio": ratio}

    fourth_powers = squares = 0.0
    for sample in (a, b):
        centre = np.median(sample)
        if len(sample) > 5:
            centre = stats.trim_mean(sample, 0.5 / math.sqrt(len(sample) - 4))
        fourth_powers += ((sample - centre) ** 4).sum()
        squares += ((sample - sample.mean()) ** 2).sum()
    kurtosis = n.sum() * fourth_powers / squares**2

    z = stats.norm.ppf(0.975)
    error = math.sqrt(((kurtosis - (n - 3) / n) / (n - 1)).sum())  # of the log variance ratio
    small_a, small_b = n / (n - z)  # corrections for small samples
    low, high = ratio * np.sqrt(small_a / small_b * np.exp([-z * error, z * error]))
    return {"sd_ratio": ratio, "sd_ratio_low": low, "sd_ratio_high": high}


def compare_seeds(a: np.ndarray, b: np.ndarray) -> Row:
    """Welch's test, P(a > b) and the two spreads, from one value for each seed."""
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
    return row | sd_ratio(a, b)


def equivalence_p(rows: DataFrame) -> Series:
    """Two one-sided Welch tests: the larger p, which is that of the nearer end of the margin."""
    variance_a = rows["sd_a"] ** 2 / rows["n_a"]  # of each arm's mean
    variance_b = rows["sd_b"] ** 2 / rows["n_b"]
    variance = variance_a + variance_b
    df = variance**2 / (variance_a**2 / (rows["n_a"] - 1) + variance_b**2 / (rows["n_b"] - 1))
    t = (rows["margin"] - rows["difference"].abs()) / variance**0.5
    return Series(stats.t.sf(t.astype(float), df.astype(float)), rows.index)


def seeds_for_a_tie(sd_a: float, sd_b: float, margin: float, alpha: float) -> int:
    """The seeds in each arm with which a true tie is called equivalent four times in five."""
    variance = sd_a**2 + sd_b**2

    def power(n: int) -> float:
        df = (n - 1) * variance**2 / (sd_a**4 + sd_b**4)
        room = margin / math.sqrt(variance / n) - stats.t.isf(alpha, df)
        return 2 * stats.t.cdf(room, df) - 1

    return bisect_left(range(10**9), 0.8, lo=2, key=power)


def is_primary(table: DataFrame, primary: tuple[str, ...], keys: list[str]) -> Series:
    """A primary metric counts over all tasks where it can, and else in each environment."""
    overall = table["env_id"] == "all"
    has_overall = overall.groupby([table[key] for key in [*keys, "metric"]]).transform("any")
    return table["metric"].isin(primary) & (overall | ~has_overall.astype(bool))


def judge(table: DataFrame, primary: tuple[str, ...], margin: float) -> DataFrame:
    """Add a verdict to each primary row. Both of its tests are corrected over a pair's rows."""
    pair = ["arm_a", "arm_b"]
    table = table.assign(primary=is_primary(table, primary, pair))
    table["margin"] = np.where(table["primary"] & table["metric"].isin(METRICS), margin, np.nan)

    tested = table[table["primary"] & table["p"].notna()]
    tested = tested.assign(p_tie=equivalence_p(tested))
    table["p_primary"] = tested.groupby(pair)["p"].transform(holm)
    table["p_equivalent"] = tested.groupby(pair)["p_tie"].transform(holm)

    holds = [table["p_equivalent"] < ALPHA, table["p_primary"] < ALPHA, table["primary"]]
    table["verdict"] = np.select(holds, ["equivalent", "differs", "undecided"], "")
    return table


def seeds_needed(table: DataFrame) -> Series:
    """For each undecided row, at the strictest level that Holm's correction can ask of it."""
    tests = table.groupby(["arm_a", "arm_b"])["p_equivalent"].transform("count")
    undecided = table[(table["verdict"] == "undecided") & table["p_equivalent"].notna()]
    needed = {
        index: seeds_for_a_tie(row["sd_a"], row["sd_b"], row["margin"], ALPHA / tests[index])
        for index, row in undecided.iterrows()
    }
    return Series(needed, table.index, dtype=float)


def compare_arms(
    scores: DataFrame, pairs: list[Pair], primary: tuple[str, ...] = PRIMARY, margin: float = MARGIN
) -> DataFrame:
    """comparisons.csv."""
    groups = scores.groupby(["arm", "env_id", "metric"], sort=False)["value"]
    samples = {key: values.to_numpy() for key, values in groups}
    rows = []
    for (a, b), (arm, env_id, metric) in product(pairs, samples):
        if arm == a and (b, env_id, metric) in samples:
            row = {"arm_a": a, "arm_b": b, "env_id": env_id, "metric": metric}
            rows.append(row | compare_seeds(samples[a, env_id, metric], samples[b, env_id, metric]))

    table = DataFrame(rows, columns=COMPARISON_COLUMNS)
    table["p_holm"] = table.groupby(["arm_a", "arm_b"])["p"].transform(holm)
    table = judge(table, primary, margin)
    return table.assign(seeds_needed=seeds_needed(table))


def mean_interval(values: Any) -> DataFrame:
    """The mean of each group of seeds, with Student's 95% interval."""
    table = values.agg(["mean", "sem", "count"]).astype(float)
    reach = table["sem"] * stats.t.ppf(0.975, table["count"] - 1)
    return table.assign(low=table["mean"] - reach, high=table["mean"] + reach)


def redraw(table: DataFrame, whole_runs: bool, draws: int) -> np.ndarray:
    """Bootstrap samples of one arm's scores, a row each. With a lone seed they are NaN.

    A task run gives a score for every task, and those are redrawn together. In a domain switch
    each environment has runs of its own.
    """
    if whole_runs:
        seeds = table["seed"] if "seed" in table else table.groupby("env_id").cumcount()
        by_run = table.assign(seed=seeds).pivot(index="seed", columns="env_id", values="value")
        strata = [by_run.dropna().to_numpy()]
    else:
        strata = [values.to_numpy() for _, values in table.groupby("env_id")["value"]]
    if min(map(len, strata)) < 2:
        return np.full((1, len(table)), np.nan)

    rng = np.random.default_rng(0)
    return np.hstack([rng.choice(runs, (draws, len(runs))).reshape(draws, -1) for runs in strata])


def iqm_interval(table: DataFrame, whole_runs: bool, draws: int) -> tuple[float, float, float]:
    """The mean of the middle half of the scores, and the ends of its 95% interval."""
    redrawn = stats.trim_mean(redraw(table, whole_runs, draws), 0.25, axis=1)
    low, high = np.percentile(redrawn, [2.5, 97.5])
    return stats.trim_mean(table["value"].to_numpy(), 0.25), low, high


def headline_scores(scores: DataFrame) -> DataFrame:
    """The return of each run in each trained environment."""
    return scores[scores["metric"].isin(HEADLINES) & (scores["env_id"] != "all")]


def interquartile_means(scores: DataFrame) -> DataFrame:
    """Each arm's IQM over environments and seeds."""
    rows = []
    for (arm, metric), table in headline_scores(scores).groupby(["arm", "metric"]):
        interval = iqm_interval(table, whole_runs=metric == "average_performance", draws=20_000)
        rows.append((arm, metric, table["env_id"].nunique(), *interval))
    return DataFrame(rows, columns=["arm", "metric", "environments", "iqm", "ci_low", "ci_high"])


def iqm_curve(evals: DataFrame, whole_runs: bool) -> DataFrame:
    """One arm's IQM at each step at which all its environments were evaluated."""
    points = {
        step: iqm_interval(rows.rename(columns={"return": "value"}), whole_runs, draws=2000)
        for step, rows in evals.groupby("step")
        if rows["env_id"].nunique() == evals["env_id"].nunique()
    }
    return DataFrame.from_dict(points, orient="index", columns=["mean", "low", "high"])


def performance_profile(table: DataFrame, whole_runs: bool, levels: np.ndarray) -> DataFrame:
    """The share of one arm's scores that lie above each level, with its 95% interval."""
    redrawn = redraw(table, whole_runs, draws=2000)
    points = []
    for level in levels:
        shares = np.heaviside(redrawn - level, 0).mean(axis=1)
        points.append([(table["value"] > level).mean(), *np.percentile(shares, [2.5, 97.5])])
    return DataFrame(points, levels, columns=["mean", "low", "high"])


# ==== Draw ========================================================================================
# Okabe and Ito's colours, which survive colour blindness.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
MARKERS = {"-": "o", "--": "s", ":": "^", "-.": "D"}  # for each kind of line
COLUMN = 3.25  # the widths of a two-column paper, in inches
PAGE = 6.75
PRINT_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # TrueType: conferences refuse Type 3
    "text.parse_math": False,  # a $ in a name is a dollar sign
}
INTERVALS = "Mean and 95% interval over seeds"
BOOTSTRAP = "Bands: 95% bootstrap interval over seeds"

Styles = dict[str, dict[str, Any]]  # for each arm


class Plot(NamedTuple):
    name: str
    caption: str
    figure: Figure


def arm_styles(runs: list[Run]) -> Styles:
    """A colour for each arm, by name within its experiment. After eight arms, the dashes change."""
    styles = {}
    for experiment in EXPERIMENTS:
        for i, arm in enumerate(arms_of(runs_of(runs, experiment))):
            styles[arm] = {"color": COLOURS[i % 8], "linestyle": list(MARKERS)[i // 8 % 4]}
    return styles


def short(env_id: str) -> str:
    return re.sub(r"(?<!\S)MiniGrid-|-v\d+(?!\S)", "", env_id)


def place(env_id: str) -> str:
    return "all tasks" if env_id == "all" else short(env_id)


def readable(metric: str) -> str:
    """Our own metrics in words. A user's keeps its name."""
    if metric not in METRICS:
        return metric
    return metric.replace("_sd", " SD").replace("_", " ").replace("heldout", "held-out")


def counted(number: Any, noun: str) -> str:
    return f"{number} {noun}" if str(number) == "1" else f"{number} {noun}s"


def tasks_of(runs: list[Run]) -> list[str]:
    return list(dict.fromkeys(task for run in runs for task in run.settings["env_ids"]))


def panels(number: int, columns: int = 3, height: float = 1.8) -> tuple[Figure, list[Axes]]:
    """A lettered grid, a column wide if it has one panel in a row, and else a page."""
    columns = min(columns, number)
    rows = math.ceil(number / columns)
    figure = Figure((COLUMN if columns == 1 else PAGE, rows * height), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(number)]
    if number > 1:
        for i, ax in enumerate(axes):
            letter(ax, chr(ord("A") + i % 26) * (i // 26 + 1))
    return figure, axes


def letter(ax: Axes, text: str) -> None:
    offset = {"xycoords": "axes fraction", "textcoords": "offset points", "xytext": (-14, 6)}
    ax.annotate(text, (0, 1), ha="right", weight="bold", size=9, **offset)  # type: ignore[arg-type]


def add_legend(
    figure: Figure, runs: list[Run], styles: Styles, rows: DataFrame, title: str
) -> None:
    """Below the panels: what the bands are, and how many seeds each arm has in `rows`."""
    points = [column for column in ("env_id", "step") if column in rows]
    lines = []
    labels = []
    for arm, own in rows.groupby("arm"):
        seeds = own.groupby(points)["seed"].nunique()
        number = "-".join(map(str, sorted({seeds.min(), seeds.max()})))
        style = styles[arm]
        lines.append(Line2D([], [], marker=MARKERS[style["linestyle"]], markersize=3, **style))
        labels.append(f" {names_of(runs)[arm]} ({counted(number, 'seed')})")  # a first _ would hide
    if not labels:
        return

    width, height = figure.get_size_inches()
    characters = int(14 * width)
    labels = [textwrap.fill(label, characters - 7, subsequent_indent=" ") for label in labels]
    columns = max(1, characters // (max(map(len, labels)) + 6))
    title = textwrap.fill(title, characters)
    options = {"ncols": columns, "title": title, "frameon": False, "borderpad": 0}
    legend = figure.legend(lines, labels, loc="outside lower center", **options)
    figure.set_figheight(height + legend.get_window_extent().height / figure.dpi)


def ribbon(ax: Axes, curve: DataFrame, style: dict[str, Any]) -> None:
    """A line through `mean`, in a band from `low` to `high`."""
    curve = curve.astype(float)
    ax.fill_between(curve.index, curve["low"], curve["high"], color=style["color"], alpha=0.2, lw=0)
    lone = curve["mean"].shift(1).isna() & curve["mean"].shift(-1).isna()  # these draw no line
    [line] = ax.plot(curve.index, curve["mean"], linewidth=1, **style)
    line.set(marker=MARKERS[style["linestyle"]], markersize=2, markevery=list(lone))


def name_axes(ax: Axes, title: str, ylabel: str) -> None:
    ax.set(title=textwrap.fill(title, 30), xlabel="environment steps", ylabel=ylabel)
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))


def return_axis(ax: Axes, returns: Series) -> None:
    """From 0 to the best return. The wide interval of a few seeds may run off it."""
    low = min([0, *returns])
    high = max([0.1, *returns])
    room = 0.05 * (high - low)
    ax.set_ylim(low - room, high + room)


def band(ax: Axes, rows: DataFrame, styles: Styles, title: str, ylabel: str) -> None:
    """Each arm's mean over seeds, in a band from the worst seed to the best, as in Figure 3."""
    for arm, own in rows.groupby("arm"):
        curve = own.groupby("step")["return"].agg(low="min", mean="mean", high="max")
        ribbon(ax, curve, styles[arm])
    name_axes(ax, title, ylabel)


def interval_band(
    ax: Axes, rows: DataFrame, styles: Styles, title: str, ylabel: str, column: str = "return"
) -> None:
    """Each arm's mean over seeds, in its 95% interval."""
    for arm, own in rows.groupby("arm"):
        ribbon(ax, mean_interval(own.groupby("step")[column]), styles[arm])
    name_axes(ax, title, ylabel)
    if column == "return":
        return_axis(ax, rows["return"])


def by_stage(
    ax: Axes, tables: dict[str, DataFrame], styles: Styles, shift: float = 0, **marker: Any
) -> None:
    """Each arm's `mean` and `sd` in the three stages."""
    for arm, table in tables.items():
        rank = list(styles).index(arm) - (len(styles) - 1) / 2
        places = np.arange(3) + (rank + shift) * 0.7 / len(styles)
        table = table.reindex(STAGES)[["mean", "sd"]].astype(float)
        ax.errorbar(places, table["mean"], table["sd"], **point_style(styles[arm]) | marker)
    ax.set(xticks=range(3), xticklabels=STAGES, xlabel="stage", xlim=(-0.5, 2.5))


def point_style(style: dict[str, Any]) -> dict[str, Any]:
    shape = MARKERS[style["linestyle"]]
    return {"fmt": shape, "color": style["color"], "markersize": 3.5, "elinewidth": 0.9}


def shade_phases(ax: Axes, runs: list[Run], shades: dict[str, float]) -> None:
    """Grey behind each phase whose task is in `shades`, if all runs follow one schedule."""
    schedules = {(tuple(run.settings["env_ids"]), run.settings["phase_steps"]) for run in runs}
    if len(schedules) != 1:
        return
    order, phase_steps = schedules.pop()
    total = max(run.settings["total_timesteps"] for run in runs)
    for phase, (start, end) in enumerate(pairwise(due_steps(phase_steps, total))):
        if alpha := shades.get(order[phase % len(order)]):
            ax.axvspan(start, end, color="black", alpha=alpha, linewidth=0, zorder=0)


def figure3(runs: list[Run], deltas: DataFrame, styles: Styles) -> Plot:
    env_ids = sorted({run.env_id for run in runs})
    curves = training_curves(runs, "curve")
    figure, axes = panels(2 * len(env_ids), columns=len(env_ids))
    for env_id, top, bottom in zip(env_ids, axes, axes[len(env_ids) :], strict=False):
        curve = curves[curves["env_id"] == env_id]
        band(top, curve, styles, short(env_id), "training return")
        return_axis(top, curve["return"])

        rows = deltas[deltas["env_id"] == env_id].set_index("stage")
        across = dict(list(rows[rows["pairs"] == "switch"].groupby("arm")))
        within = dict(list(rows[rows["pairs"] == "same"].groupby("arm")))
        by_stage(bottom, across, styles, -0.2)
        by_stage(bottom, within, styles, 0.2, markerfacecolor="white")
        bottom.set(title=short(env_id), ylabel="|change in return|")

    key = "Bands: worst to best seed. Bars: SD. Filled: across a switch. Open: within a domain"
    add_legend(figure, runs, styles, seeds_with(runs, "curve"), key)
    caption = "The paper's Figure 3. The open points are the noise floor of the filled ones."
    return Plot("figure3", f"{caption} {NOTES['windows']}", figure)


def seeds_with(runs: list[Run], summary: str) -> DataFrame:
    rows = [(run.arm, run.env_id, run.seed) for run in runs if summary in run.summaries]
    return DataFrame(rows, columns=["arm", "env_id", "seed"])


def domains_figure(runs: list[Run], evals: DataFrame, styles: Styles) -> Plot:
    conditions = list(product(sorted(set(evals["env_id"])), DOMAINS))
    figure, axes = panels(len(conditions), height=1.7)
    for ax, (env_id, domain) in zip(axes, conditions, strict=True):
        all_domains = evals[evals["env_id"] == env_id]
        rows = all_domains[all_domains["domain"] == domain]
        interval_band(ax, rows, styles, f"{short(env_id)}, {domain}", "evaluation return")
        return_axis(ax, all_domains["return"])  # one scale for a row of panels
    add_legend(figure, runs, styles, evals, INTERVALS)
    return Plot("domains", "Evaluation in the original, the switched and unseen domains.", figure)


def domain_figures(runs: list[Run], deltas: DataFrame, styles: Styles) -> Iterator[Plot]:
    if any(run.summaries for run in runs):
        yield figure3(runs, deltas, styles)
    if len(evals := all_evals(runs)):
        yield domains_figure(runs, evals, styles)


def visit_curves(runs: list[Run]) -> DataFrame:
    """The training returns by task, on a clock that runs only while that task is trained."""
    examples = {run.arm: run for run in runs}
    tables = []
    for arm, rows in training_curves(runs, "stages").groupby("arm"):
        order = examples[arm].settings["env_ids"]
        phase_steps = examples[arm].settings["phase_steps"]
        phase = np.ceil(rows["step"].to_numpy() / phase_steps).astype(int) - 1
        schedule = Series(np.resize(order, phase.max() + 1))
        visit = schedule.groupby(schedule).cumcount().to_numpy()[phase]
        clock = rows["step"] + (visit - phase) * phase_steps
        tables.append(rows.assign(env_id=schedule.to_numpy()[phase], step=clock, visit=visit))
    return stack(tables, "step", "return", "visit")


def figure4(runs: list[Run], recovery: Recoveries, styles: Styles) -> Plot:
    tasks = tasks_of(runs)
    curves = visit_curves(runs)
    figure = Figure((PAGE, 1.5 * len(tasks) + 1.7), layout="constrained")
    heights = [1] * len(tasks) + [1.2]
    grid = figure.add_gridspec(len(tasks) + 1, 2, height_ratios=heights)

    for i, task in enumerate(tasks):
        ax = figure.add_subplot(grid[i, :])
        rows = curves[curves["env_id"] == task]
        for arm, own in rows.groupby("arm"):
            curve = mean_interval(own.groupby("step")["return"])
            breaks = own.groupby("visit")["step"].max() + 0.1  # an empty point ends each stroke
            ribbon(ax, curve.reindex(curve.index.union(breaks)), styles[arm])
        name_axes(ax, short(task), "training return")
        ax.set(xlabel="steps on this task", xlim=(0, None))
        return_axis(ax, rows["return"])
        letter(ax, f"A{i + 1}")

    for i, over_seeds in enumerate(["mean", "max"]):
        ax = figure.add_subplot(grid[-1, i])
        tables = {
            arm: table.dropna().agg(["mean", "std"]).set_axis(["mean", "sd"]).T
            for (arm, measure), table in recovery.items()
            if measure == f"recovery_{over_seeds}"
        }
        by_stage(ax, tables, styles)
        ax.set(title=f"{over_seeds} over seeds", ylabel="recovery")
        letter(ax, "BC"[i])

    key = "A: mean and 95% interval over seeds. B, C: mean and SD over switches"
    add_legend(figure, runs, styles, seeds_with(runs, "stages"), key)
    caption = "The paper's Figure 4, with a row for each task. Each stroke is one visit: its "
    caption += "early, middle and late third."
    return Plot("figure4", f"{caption} {NOTES['windows']}", figure)


def tasks_figure(runs: list[Run], evals: DataFrame, styles: Styles) -> Plot:
    tasks = tasks_of(runs)
    figure, axes = panels(len(tasks), columns=1, height=1.6)
    figure.set_figwidth(PAGE)
    for ax, task in zip(axes, tasks, strict=True):
        interval_band(ax, evals[evals["env_id"] == task], styles, short(task), "evaluation return")
        shade_phases(ax, runs, {task: 0.1})
        ax.margins(x=0.01)
    add_legend(figure, runs, styles, evals, f"{INTERVALS}. Grey: the task is being trained")
    caption = "Each task's score through the whole schedule. Its own phases are shaded, if all "
    return Plot("tasks", caption + "arms follow one schedule.", figure)


def effects_figure(runs: list[Run], effects: DataFrame) -> Plot:
    tasks = tasks_of(runs)
    ticks = [short(task).replace("-", "\n", 1) for task in tasks]
    means = effects.groupby(["arm", "trained", "env_id"])["change"].mean()
    limit = max(means.abs().max(), 0.1)
    columns = 2 if len(tasks) < 5 else 1
    figure, axes = panels(effects["arm"].nunique(), columns, height=1.3 + 0.4 * len(tasks))
    if len(tasks) > 3:
        figure.set_figwidth(PAGE)

    for ax, (arm, rows) in zip(axes, effects.groupby("arm"), strict=True):
        table = means[arm].unstack().reindex(index=tasks, columns=tasks).to_numpy(float)
        image = ax.imshow(table, cmap="PRGn", vmin=-limit, vmax=limit, aspect="auto")
        for row, column in np.argwhere(np.isfinite(table)):
            change = table[row, column]
            colour = "white" if abs(change) > 0.6 * limit else "black"
            ax.text(column, row, f"{change:+z.2f}", ha="center", va="center", color=colour)
        title = f"{names_of(runs)[arm]} ({counted(rows['seed'].nunique(), 'seed')})"
        ax.set(title=textwrap.fill(title, 36), xlabel="evaluated on", ylabel="trained on")
        ax.set_xticks(range(len(tasks)), ticks, size=6.5)
        ax.set_yticks(range(len(tasks)), ticks, size=6.5)

    key = "mean change in return over a phase"
    figure.colorbar(image, ax=axes, location="bottom", label=key, aspect=30, fraction=0.06)
    caption = "What a phase of training on one task does to each task. The diagonal is "
    return Plot("effects", caption + "learning; the rest is transfer or forgetting.", figure)


def task_figures(runs: list[Run], recovery: Recoveries, styles: Styles) -> Iterator[Plot]:
    if any(run.summaries for run in runs):
        yield figure4(runs, recovery, styles)
    if len(evals := all_evals(runs)):
        yield tasks_figure(runs, evals, styles)
    if len(effects := task_effects(runs)):
        yield effects_figure(runs, effects)


def iqm_figure(runs: list[Run], styles: Styles) -> Iterator[Plot]:
    evals = all_evals(runs)
    evals = evals[evals["domain"] == "original"]
    if evals.empty:
        return
    figure, [ax] = panels(1, height=2)
    for arm, rows in evals.groupby("arm"):
        ribbon(ax, iqm_curve(rows, runs[0].experiment == "task"), styles[arm])
    name_axes(ax, "", "IQM of evaluation return")
    return_axis(ax, evals["return"])
    add_legend(figure, runs, styles, evals, BOOTSTRAP)
    yield Plot("iqm", "The interquartile mean over trained environments and seeds.", figure)


def profile_figure(runs: list[Run], scores: DataFrame, styles: Styles) -> Iterator[Plot]:
    scores = headline_scores(scores)
    if scores.empty:
        return
    metric = readable(scores["metric"].iloc[0])
    levels = np.linspace(min(0, scores["value"].min()), max(1, scores["value"].max()), 201)
    figure, [ax] = panels(1, height=2)
    for arm, rows in scores.groupby("arm"):
        ribbon(ax, performance_profile(rows, runs[0].experiment == "task", levels), styles[arm])
    ax.set(xlabel=metric, ylabel="share of scores above it")
    add_legend(figure, runs, styles, scores, BOOTSTRAP)
    caption = f"The performance profile of {metric}, over trained environments and seeds."
    yield Plot("profile", caption, figure)


def heldout_figure(runs: list[Run], styles: Styles) -> Iterator[Plot]:
    tables = []
    for run in runs:
        if len(run.heldout):
            places = [heldout_place(run, env_id) for env_id in run.heldout["env_id"]]
            tables.append(run.heldout.assign(arm=run.arm, seed=run.seed, env_id=places))
    heldout = stack(tables, "domain")
    heldout = heldout[heldout["domain"] == "original"]
    if heldout.empty:
        return

    figure, axes = panels(heldout["env_id"].nunique())
    for ax, (env_id, rows) in zip(axes, heldout.groupby("env_id"), strict=True):
        interval_band(ax, rows, styles, short(env_id), "held-out return")
    add_legend(figure, runs, styles, heldout, INTERVALS)
    yield Plot("heldout", "Generalisation: environments that were never trained.", figure)


def metrics_figure(runs: list[Run], styles: Styles) -> Iterator[Plot]:
    tables = [run.metrics.assign(arm=run.arm, seed=run.seed, env_id=run.env_id) for run in runs]
    metrics = stack(tables, "name", "value").dropna()
    if metrics.empty:
        return
    groups = metrics.groupby(["env_id", "name"])
    figure, axes = panels(groups.ngroups)
    for ax, ((env_id, name), rows) in zip(axes, groups, strict=True):
        interval_band(ax, rows, styles, place(env_id), textwrap.fill(name, 20), "value")
    add_legend(figure, runs, styles, metrics, INTERVALS)
    yield Plot("metrics", "The measures in metrics.csv.", figure)


def swept_flags(runs: list[Run]) -> dict[str, list[Run]]:
    """Each flag that varies among arms of one exp_name, with a run of each of those arms."""
    examples = list({run.arm: run for run in runs}.values())
    swept: dict[str, list[Run]] = {}
    for exp_name in sorted({run.settings["exp_name"] for run in runs}):
        namesakes = [run for run in examples if run.settings["exp_name"] == exp_name]
        for key in varying_settings(namesakes):
            if key not in ("script", "modules"):
                swept.setdefault(key, []).extend(namesakes)
    return swept


def flag_values(runs: list[Run], flag: str) -> list[str]:
    """In order: by size if they are numbers."""
    values = [run.settings.get(flag) for run in runs]
    if all(isinstance(value, int | float) for value in values):
        runs = sorted(runs, key=lambda run: run.settings[flag])
    return list(dict.fromkeys(show_setting(run, flag) for run in runs))


def against_flag(ax: Axes, runs: list[Run], flag: str, scores: DataFrame, styles: Styles) -> None:
    """A point for each arm. A grey line joins the arms that differ in nothing but `flag`."""
    ticks = flag_values(runs, flag)
    points = mean_interval(scores.groupby("arm")["value"])
    families: dict[str, list[Run]] = {}
    for run in runs:
        if run.arm in points.index:
            others = json.dumps(run.settings | {flag: None}, sort_keys=True)
            families.setdefault(others, []).append(run)

    for rank, family in enumerate(families.values()):
        shift = 0.4 * ((rank + 0.5) / len(families) - 0.5)
        places = {run.arm: ticks.index(show_setting(run, flag)) + shift for run in family}
        line = points.join(Series(places, name="x"), how="inner").sort_values("x")
        ax.plot(line["x"], line["mean"], color="0.75", linewidth=0.8)
        for arm, point in line.iterrows():
            reach = point["high"] - point["mean"]
            ax.errorbar(point["x"], point["mean"], reach, **point_style(styles[arm]))

    low, high = scores["value"].agg(["min", "max"])
    if varies(scores["value"]):  # the interval of two seeds would flatten the panel
        ax.set_ylim(*np.clip(ax.get_ylim(), low - (high - low), high + (high - low)))
    ax.set_xticks(range(len(ticks)), [textwrap.fill(tick, 36 // len(ticks) + 4) for tick in ticks])
    ax.set(xlabel="--" + flag.replace("_", "-"), xlim=(-0.5, len(ticks) - 0.5))


def sweep_figure(
    runs: list[Run], scores: DataFrame, styles: Styles, primary: tuple[str, ...]
) -> Iterator[Plot]:
    swept = swept_flags(runs)
    scores = scores[scores["arm"].isin({run.arm for arms in swept.values() for run in arms})]
    scores = scores[is_primary(scores, (*HEADLINES, *primary), ["arm"])]
    if scores.empty:
        return

    groups = scores.groupby(["metric", "env_id"], sort=False)
    columns = len(swept) if len(swept) in (2, 3) else 2
    figure, axes = panels(groups.ngroups * len(swept), columns)
    for ax, (((metric, env_id), rows), flag) in zip(axes, product(groups, swept), strict=True):
        against_flag(ax, swept[flag], flag, rows, styles)
        ax.set(title=textwrap.fill(place(env_id), 30), ylabel=textwrap.fill(readable(metric), 20))
    add_legend(figure, runs, styles, scores, INTERVALS)
    caption = "The score against each flag that varies. A grey line joins arms that differ in "
    yield Plot("sweep", caption + "that flag alone.", figure)


def all_figures(
    runs: list[Run], deltas: DataFrame, recovery: Recoveries, primary: tuple[str, ...]
) -> Iterator[Plot]:
    for experiment in EXPERIMENTS:
        members = runs_of(runs, experiment)
        styles = arm_styles(members)
        scores = score_runs(members)
        if experiment == "domain":
            yield from domain_figures(members, deltas, styles)
        else:
            yield from task_figures(members, recovery, styles)

        for name, caption, figure in chain(
            iqm_figure(members, styles),
            profile_figure(members, scores, styles),
            heldout_figure(members, styles),
            metrics_figure(members, styles),
            sweep_figure(members, scores, styles, primary),
        ):
            yield Plot(f"{experiment}_{name}", f"{experiment.title()} switch. {caption}", figure)


def draw(
    runs: list[Run],
    deltas: DataFrame,
    recovery: Recoveries,
    out: Path,
    primary: tuple[str, ...] = PRIMARY,
) -> dict[str, str]:
    """Save the figures, and return the caption of each."""
    captions = {}
    with matplotlib.rc_context(PRINT_STYLE):
        for name, caption, figure in all_figures(runs, deltas, recovery, primary):
            figure.savefig(out / f"{name}.png", dpi=200)
            figure.set_layout_engine("none")  # the PDF keeps that layout, which saves time
            figure.savefig(out / f"{name}.pdf", metadata={"CreationDate": None})
            captions[name] = caption
    return captions


# ==== Write =======================================================================================
LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "±": r"$\pm$",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
NOTES = {
    "scores": "Mean ± SD over seeds, from the evaluations. The best arm is in bold if it differs "
    "from all others in a primary measure. An agent that learns nothing has no gap and forgets "
    "nothing, so read those columns with the returns beside them.",
    "more": "Mean ± SD over seeds.",
    "heldout": "Mean ± SD over seeds of the late evaluations, in environments that were never "
    "trained. They count in no mean over trained tasks.",
    "metrics": "Mean ± SD over seeds of the late values.",
    "iqm": "The mean of the middle half of an arm's scores over environments and seeds, with a "
    "95% bootstrap interval. With few seeds the interval is too narrow.",
    "comparisons": "The first arm minus the second, with Welch's 95% interval. The verdict's "
    "tests, and p, are corrected over a pair's primary rows by Holm's method; the interval is "
    "not. A dash means too few seeds, or scores that do not vary. No verdict can allow for a "
    "collapse that none of the seeds shows: five seeds miss one in five a third of the time.",
    "spread": "The first arm's SD between seeds over the second's, with Bonett's 95% interval "
    "and Brown-Forsythe's p. Five seeds almost never show even a threefold difference, and ten "
    "usually do.",
    "exploratory": "These measures were not fixed beforehand, so they get no verdict. Holm's "
    "correction of p covers all of a pair's rows.",
    "paper_tests": "These pool episodes or switches, which are not independent, so their p values "
    "overstate the evidence. Recovery subtracts one task's score from another's: "
    "an agent that learns less has less variance.",
    "windows": "A point of a curve takes in further steps until, in every seed, the episodes "
    "that ended account for half of them.",
}
PAPER_TESTS = {"abs_delta_t": "change across a switch, t"} | {
    f"recovery_{over_seeds}_{test}": f"recovery ({over_seeds}), {words}"
    for over_seeds in ("mean", "max")
    for test, words in {"stage_t": "paired t", "t": "t", "levene": "Levene"}.items()
}
FIGURES = ["figure3", "domains", "figure4", "tasks", "effects"] + [
    f"{experiment}_{name}"
    for experiment in EXPERIMENTS
    for name in ("iqm", "profile", "heldout", "metrics", "sweep")
]
TITLES = {
    "comparisons": "Comparisons, with the seed as the unit",
    "spread": "Spread between seeds",
    "domain_scores": "Scores: domain switch",
    "task_scores": "Scores: task switch",
    "iqm": "Over all environments",
    "domain_heldout": "Generalisation: domain switch",
    "task_heldout": "Generalisation: task switch",
    "domain_metrics": "Logged metrics: domain switch",
    "task_metrics": "Logged metrics: task switch",
    "domain_more": "Further scores: domain switch",
    "task_more": "Further scores: task switch",
    "exploratory": "Exploratory comparisons",
    "paper_tests": "The paper's tests",
}


class Table(NamedTuple):
    title: str
    note: str  # a key of NOTES
    cells: DataFrame


class Bold(str):
    """A cell that is set in bold."""


def verdict(row: Series) -> str:
    """One comparison in words."""
    difference = f"{row['difference']:+.3f}"
    if min(row["n_a"], row["n_b"]) < 2:
        return f"is undecided ({difference}): one seed is too few to tell"
    if pd.isna(row["p"]):
        return f"is undecided ({difference}): no score varies, so there is nothing to test"

    figures = f"{difference}, 95% interval {row['ci_low']:+.3f} to {row['ci_high']:+.3f}"
    if row.get("verdict") == "equivalent":
        p = row["p_equivalent"]
        return f"is equivalent within {row['margin']:g} ({figures}, corrected p {p:.2g})"

    p = row["p_primary"] if row.get("primary") else row["p_holm"]
    figures += f", corrected p {p:.2g}"
    if p < ALPHA:
        return f"differs: it is {'higher' if row['difference'] > 0 else 'lower'} ({figures})"
    if pd.isna(row.get("seeds_needed")):
        return f"is undecided ({figures})"
    tie = f"{row['seeds_needed']:.0f} seeds in each arm would show a true tie four times in five"
    return f"is undecided ({figures}): {tie}"


def verdict_sentences(comparisons: DataFrame, names: dict[str, str]) -> Iterator[str]:
    for _, row in comparisons[comparisons["primary"]].iterrows():
        pair = f"{names[row['arm_a']]} against {names[row['arm_b']]}"
        sentence = f"{pair} on {place(row['env_id'])}: {readable(row['metric'])} {verdict(row)}."
        if pd.notna(row.get("sd_ratio_low")):
            sentence += f" The ratio of their SDs is {row['sd_ratio']:.2f}"
            sentence += f" (95% interval {row['sd_ratio_low']:.2f} to {row['sd_ratio_high']:.2f})."
        yield sentence


def score_sentences(scores: DataFrame, names: dict[str, str]) -> Iterator[str]:
    chosen = scores[is_primary(scores, (*PRIMARY, "final_performance"), ["arm"])]
    for (arm, env_id), rows in chosen.groupby(["arm", "env_id"]):
        if rows["metric"].isin(PRIMARY).any():  # a run shorter than one cycle has none of them
            rows = rows[rows["metric"].isin(PRIMARY)]
        means = rows.groupby("metric", sort=False)["value"].mean()
        figures = " and ".join(f"{readable(metric)} {mean:z.3f}" for metric, mean in means.items())
        seeds = counted(rows["seed"].nunique(), "seed")
        yield f"{names[arm]} has {figures} on {place(env_id)} ({seeds})."


def comparison_notes(runs: list[Run], comparisons: DataFrame) -> Iterator[str]:
    """What else sets two compared arms apart, and what the seeds cannot show."""
    names = names_of(runs)
    examples = {run.arm: run for run in runs}
    for (a, b), rows in comparisons.groupby(["arm_a", "arm_b"]):
        shared = examples[a].settings.keys() & examples[b].settings.keys()  # a CNN has no --graph
        differences = [
            f"{key} ({show_setting(examples[a], key)} against {show_setting(examples[b], key)})"
            for key in varying_settings([examples[a], examples[b]])
            if key in (shared | {"modules"}) - {"exp_name", "script"}
        ]
        if differences:
            yield f"{names[a]} and {names[b]} differ in {', '.join(differences)}."
        if not rows["primary"].any():
            yield f"{names[a]} against {names[b]} has no primary measure, and so no verdict."

    if comparisons.empty:
        yield "No two arms have scores on the same environment, so none are compared."
    elif comparisons[["n_a", "n_b"]].min(axis=None) < 10:
        yield "With fewer than ten seeds in an arm, most differences in spread go unseen."


def gaps_in(run: Run) -> Iterator[str]:
    """What a run that is analysed lacks."""
    total = run.settings["total_timesteps"]
    if run.evals.empty:
        yield "Runs without evaluations have training curves but no scores"
    elif run.evals["step"].nunique() < len(run.steps):
        yield "Runs that lack some evaluations have only the scores that need none of those"

    if "curve" not in run.summaries:
        yield "Runs without episodes.csv count in neither the paper's figures nor its tests"
    elif not (run.summaries["curve"]["step"] > 0.9 * total).any():
        yield "These runs log no episode in their last tenth, so episodes.csv may have been cut"

    if len(run.heldout):
        scores = [x for scores in heldout_scores(run).values() for x in scores.values()]
        if np.isnan(scores).any():
            yield "A held-out environment that lacks late evaluations has no score"
    if len(run.metrics):
        scored = Series(metric_scores(run).get(run.env_id), dtype=float).dropna()
        for name in sorted(set(run.metrics["name"]) - set(scored.index)):
            yield f"The metric {name} has no score where late values are missing or not finite"


def run_notes(runs: list[Run]) -> Iterator[str]:
    rows = []
    for run in runs:
        where = "" if run.env_id == "all" else f" on {short(run.env_id)}"
        rows += [(gap, (run.label or run.arm) + where, str(run.seed)) for gap in gaps_in(run)]
    for gap, table in DataFrame(rows, columns=["gap", "arm", "seed"]).groupby("gap"):
        seeds = table.groupby("arm")["seed"].agg(", ".join)
        listed = "; ".join(f"{arm}, seed {numbers}" for arm, numbers in seeds.items())
        yield f"{gap}: {listed}."


def paper_notes(runs: list[Run], recovery: Recoveries) -> Iterator[str]:
    """What the paper's measures could not use."""
    deltas = gather(runs, "deltas")
    switching = set(deltas["arm"][deltas["pairs"] == "switch"])
    logged = {run.arm for run in runs_of(runs, "domain") if run.summaries}
    if steady := logged - switching:
        yield f"Figure 3D-F needs switches between episodes, which {len(steady)} of the arms lack."

    for (arm, measure), table in recovery.items():
        if measure == "recovery_mean" and (empty := len(table) - len(table.dropna())):
            switches = f"{empty} of the {len(table)} switches of {names_of(runs)[arm]}"
            yield f"Recovery leaves out {switches}: a stage has no episode."


def summarise(
    runs: list[Run], scores: DataFrame, comparisons: DataFrame, recovery: Recoveries
) -> list[str]:
    """The verdicts, then each arm's returns, then what a reader should know about them."""
    if "verdict" not in comparisons:
        comparisons = judge(comparisons, PRIMARY, MARGIN)
    return [
        *verdict_sentences(comparisons, names_of(runs)),
        *score_sentences(scores, names_of(runs)),
        *comparison_notes(runs, comparisons),
        *run_notes(runs),
        *paper_notes(runs, recovery),
    ]


def number(value: float, sign: str = "") -> str:
    """Three decimals, or three digits of a user's metric that is too small or large for that."""
    plain = abs(value) < 1e-12 or 1e-4 <= abs(value) < 1e5
    return format(value, f"{sign}z.3f" if plain else f"{sign}.3g")


def mean_and_sd(values: Series) -> str:
    if len(values) < 2:
        return number(values.mean())
    return f"{number(values.mean())} ± {number(values.std())}"


def with_interval(table: DataFrame, columns: list[str], sign: str = "") -> list[str]:
    """Cells like 0.5 [0.4, 0.6], from the columns of a value and of its interval's ends."""
    cells = []
    for value, low, high in table[columns].to_numpy(float):
        cell = "-" if np.isnan(value) else number(value, sign)
        cells.append(cell if np.isnan(low) else f"{cell} [{number(low)}, {number(high)}]")
    return cells


def score_table(scores: DataFrame) -> DataFrame:
    """A row for each arm and environment, a column for each metric."""
    cells = scores.groupby(["env_id", "arm", "metric"])["value"].agg(mean_and_sd)
    table = cells.unstack()[scores["metric"].unique()]
    seeds = scores.groupby(["env_id", "arm"])["seed"].nunique()
    table.insert(0, "seeds", seeds, allow_duplicates=True)
    return table.reset_index(allow_duplicates=True)


def clear_winners(scores: DataFrame, comparisons: DataFrame) -> Iterator[tuple[str, str, str]]:
    """The environment, arm and metric wherever the best arm differs from every other."""
    for (env_id, metric), rows in scores.groupby(["env_id", "metric"]):
        samples = {arm: values.to_numpy() for arm, values in rows.groupby("arm")["value"]}
        best = (METRICS.get(metric, 0) * rows.groupby("arm")["value"].mean()).idxmax()
        own = comparisons[(comparisons["env_id"] == env_id) & (comparisons["metric"] == metric)]
        verdicts = own["verdict"][(own["arm_a"] == best) | (own["arm_b"] == best)]
        if metric in METRICS and set(verdicts) == {"differs"}:
            tests = [compare_seeds(samples[best], samples[arm]) for arm in samples if arm != best]
            if all(test.get("p", 1) < ALPHA for test in tests):
                yield env_id, best, metric


def readable_scores(scores: DataFrame, comparisons: DataFrame, names: dict[str, str]) -> DataFrame:
    metrics = list(scores["metric"].unique())
    table = score_table(scores).astype(object)
    table = table.set_axis(["Environment", "Arm", "Seeds", *range(len(metrics))], axis=1)
    for env_id, arm, metric in clear_winners(scores, comparisons):
        [row] = table.index[(table["Environment"] == env_id) & (table["Arm"] == arm)]
        table.at[row, metrics.index(metric)] = Bold(table.at[row, metrics.index(metric)])

    table["Environment"] = table["Environment"].map(place)
    table["Arm"] = table["Arm"].map(names)
    headers = [readable(metric) for metric in metrics]
    return table.rename(columns=dict(enumerate(headers)))


def score_tables(
    runs: list[Run], scores: DataFrame, comparisons: DataFrame
) -> Iterator[tuple[str, Table]]:
    """Each experiment's scores, parted into tables that are narrow enough for a page."""
    kinds = dict.fromkeys(METRICS, "more")
    kinds |= dict.fromkeys([*PRIMARY, *comparisons["metric"][comparisons["primary"]]], "scores")
    kinds |= dict.fromkeys(HELDOUT.values(), "heldout")
    for experiment in EXPERIMENTS:
        own = scores[scores["arm"].isin(arms_of(runs_of(runs, experiment)))]
        for kind, rows in own.groupby(own["metric"].map(kinds).fillna("metrics")):
            name = f"{experiment}_{kind}"
            cells = readable_scores(rows, comparisons, names_of(runs))
            yield name, Table(TITLES[name], kind, cells)


def pair_columns(table: DataFrame, names: dict[str, str]) -> DataFrame:
    pairs = [
        names[a] if a == b else f"{names[a]} vs {names[b]}"
        for a, b in zip(table["arm_a"], table["arm_b"], strict=True)
    ]
    return DataFrame({"Arms": pairs, "Environment": table["env_id"].map(place)})


def comparison_tables(comparisons: DataFrame, names: dict[str, str]) -> dict[str, DataFrame]:
    keys = pair_columns(comparisons, names).assign(Measure=comparisons["metric"].map(readable))
    difference = with_interval(comparisons, ["difference", "ci_low", "ci_high"], "+")
    ratio = with_interval(comparisons, ["sd_ratio", "sd_ratio_low", "sd_ratio_high"])

    verdicts = keys.assign(Difference=difference, p=comparisons["p_primary"])
    verdicts["Verdict"] = comparisons["verdict"]
    spread = keys.assign(**{"SD ratio": ratio}, p=comparisons["spread_p"])
    exploratory = keys.assign(Difference=difference, p=comparisons["p_holm"])
    exploratory["P(higher)"] = comparisons["prob_improvement"]
    return {
        "comparisons": verdicts[comparisons["primary"]],
        "spread": spread[comparisons["primary"]],
        "exploratory": exploratory[~comparisons["primary"]],
    }


def iqm_table(scores: DataFrame, names: dict[str, str]) -> DataFrame:
    table = interquartile_means(scores)
    columns = {
        "Arm": table["arm"].map(names),
        "Measure": table["metric"].map(readable),
        "Environments": table["environments"],
        "IQM": with_interval(table, ["iqm", "ci_low", "ci_high"]),
    }
    return DataFrame(columns)


def paper_table(tests: DataFrame, names: dict[str, str]) -> DataFrame:
    return pair_columns(tests, names).assign(
        Test=tests["test"].map(PAPER_TESTS),
        Stage=tests["stage"],
        Statistic=tests["statistic"],
        df=tests["df"],
        p=tests["p"],
    )


def report_tables(
    runs: list[Run], scores: DataFrame, comparisons: DataFrame, tests: DataFrame
) -> dict[str, Table]:
    """The tables that have rows, in the order of TITLES."""
    names = names_of(runs)
    others = comparison_tables(comparisons, names)
    others["iqm"] = iqm_table(scores, names)
    others["paper_tests"] = paper_table(tests, names)

    tables = dict(score_tables(runs, scores, comparisons))
    tables |= {name: Table(TITLES[name], name, rows) for name, rows in others.items() if len(rows)}
    return {name: tables[name] for name in TITLES if name in tables}


def as_text(table: DataFrame) -> list[list[str]]:
    """The header and the rows, rounded for reading."""
    formats = {"p": ".2g", "p_holm": ".2g", "spread_p": ".2g", "df": ".0f"}

    def cell(column: str, value: Any) -> str:
        if pd.isna(value):
            return "-"
        if isinstance(value, float):
            return format(value, formats.get(column, ".3f"))
        if column == "env_id":
            return short(value)
        return value if isinstance(value, str) else str(value)

    rows = table.astype(object).to_numpy()
    return [list(table), *(list(map(cell, table, row)) for row in rows)]


def escape_markdown(text: str) -> str:
    anywhere = r"[\\`*\[\]<>|$~&#]"
    emphasis = r"(?<![^\W_])_|_(?![^\W_])"  # an underscore inside a word is harmless
    text = re.sub(f"{anywhere}|{emphasis}", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"^([-+](?= ))|^(\d+)([.)](?= ))", r"\2\\\1\3", text)  # these start a list


def markdown_table(table: DataFrame) -> str:
    def cell(text: str) -> str:
        escaped = escape_markdown(text)
        return f"**{escaped}**" if isinstance(text, Bold) else escaped

    header, *rows = ("| " + " | ".join(map(cell, row)) + " |" for row in as_text(table))
    return "\n".join([header, "|---" * table.shape[1] + "|", *rows])


def latex_table(table: DataFrame) -> str:
    """A tabular that needs no package, with its numbers aligned to the right."""
    texts = as_text(table)

    def is_numeric(text: str) -> bool:
        return bool(re.fullmatch(r"-|[-+]?\d[-+\d.e,±\[\] ]*", text))

    def cell(text: str) -> str:
        escaped = " ".join(text.split()).translate(str.maketrans(LATEX))
        if is_numeric(text):
            escaped = re.sub(r"(?<!\w)-(?=\d)", "$-$", escaped)
        return rf"\textbf{{{escaped}}}" if isinstance(text, Bold) else escaped

    columns = zip(*texts, strict=True)
    alignment = "".join("r" if all(map(is_numeric, column[1:])) else "l" for column in columns)
    header, *rows = (" & ".join(map(cell, row)) + r" \\" for row in texts)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
    return "\n".join([*lines, "\\end{tabular}\n"])


def write_csv(table: DataFrame, path: Path) -> None:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    harmless = table.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    harmless.to_csv(path, index=False, float_format="%.12g")


def labelled(table: DataFrame, names: dict[str, str]) -> DataFrame:
    columns = [column for column in ("arm", "arm_a", "arm_b") if column in table]
    return table.assign(**{column: table[column].map(names) for column in columns})


def bullets(lines: list[str]) -> str:
    return "\n".join(f"- {escape_markdown(line)}" for line in lines)


def write_report(
    out: Path,
    summary: list[str],
    left_out: list[str],
    captions: dict[str, str],
    tables: dict[str, Table],
) -> None:
    parts = ["# Report", bullets(summary)]
    if left_out:
        parts += ["## Runs left out", bullets(left_out)]
    parts.append("## Figures")
    for name, caption in captions.items():
        parts += [caption, f"![{name}]({name}.png)"]
    for name, (title, note, cells) in tables.items():
        parts += [f"## {title}", NOTES[note], markdown_table(cells)]
        (out / f"{name}.tex").write_text(latex_table(cells), encoding="utf-8")
    (out / "report.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def files_of_report(out: Path) -> set[Path]:
    """The figures and tables that we wrote for the report in `out`, if it holds one."""
    if not (out / "report.md").exists():
        return set()
    lines = (out / "report.md").read_text(encoding="utf-8", errors="replace").splitlines()
    figures = [name for name in FIGURES if f"![{name}]({name}.png)" in lines]
    files = {out / f"{name}.{kind}" for name in figures for kind in ("png", "pdf")}
    return files | {out / f"{name}.tex" for name, title in TITLES.items() if f"## {title}" in lines}


# ==== Main ========================================================================================
def refuse_bad_flags(args: Args) -> None:
    for path in args.paths:
        if not (path.is_dir() or path.is_file() and path.suffix.lower() == ".zip"):
            sys.exit(f"error: {path} is not a folder or a .zip file")
    if not 1e-6 <= args.margin < math.inf:
        sys.exit(f"error: --margin must be a finite number from 1e-6 up, not {args.margin}")
    if args.pack and args.pack.suffix.lower() != ".zip":
        sys.exit(f"error: --pack {args.pack} must end in .zip")


def analyze(args: Args) -> None:
    refuse_bad_flags(args)
    runs, unusable = load_runs(args.paths)
    left_out = [f"{path}: {reason}" for path, reason in unusable]
    for line in left_out:
        print(f"left out {line}")
    if not runs:
        where = ", ".join(map(str, args.paths)) or "any PATH"
        sys.exit(f"error: nothing to analyse: no finished run in {where}")
    label_arms(runs, args.label)

    scores = score_runs(runs)
    deltas = pool_deltas(gather(runs, "deltas"))
    recovery = recoveries(gather(runs, "stages"))
    metrics = sorted({*scores["metric"], *PRIMARY})
    if unknown := set(args.primary) - set(metrics):
        sys.exit(f"error: --primary {min(unknown)} is not scored. The metrics are {metrics}")

    primary = args.primary or PRIMARY
    pairs = arm_pairs(runs, args.baseline)
    comparisons = compare_arms(scores, pairs, primary, args.margin)
    tests = paper_tests(deltas, recovery, pairs)
    summary = summarise(runs, scores, comparisons, recovery)

    if args.pack:
        pack(runs, args.pack)
    args.out.mkdir(parents=True, exist_ok=True)
    earlier = files_of_report(args.out)
    results = {"scores": scores, "comparisons": comparisons, "paper_tests": tests}
    for name, table in (results | {"effects": task_effects(runs)}).items():
        write_csv(labelled(table, names_of(runs)), args.out / f"{name}.csv")
    captions = draw(runs, deltas, recovery, args.out, primary)
    tables = report_tables(runs, scores, comparisons, tests)
    write_report(args.out, summary, left_out, captions, tables)
    for stale in earlier - files_of_report(args.out):
        stale.unlink(missing_ok=True)
    print(*summary, f"report: {args.out / 'report.md'}", sep="\n")


def main() -> None:
    try:
        analyze(tyro.cli(Args, description=__doc__))
    except (OSError, zipfile.BadZipFile) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
