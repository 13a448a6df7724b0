"""From run folders to a report: which arms differ, with the seed as the unit.

    python analyze.py runs/

That writes report.md, figures, LaTeX tables and CSV files to report/. From Python, `evaluations`,
`scores` and `comparisons` give data frames. The sections are Load, Pack, Measure, Compare, the
paper's tests, Draw and Write.
"""

import hashlib
import io
import json
import math
import os
import re
import sys
import tempfile
import textwrap
import warnings
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, groupby, pairwise, product
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from pandas import DataFrame, Series
from scipy import special, stats

FORMAT = 1
DOMAINS = ["original", "switched", "unseen"]
STAGES = ["early", "middle", "late"]
MARGIN = 0.05


@dataclass
class Args:
    paths: tyro.conf.Positional[list[Path]]
    """run folders, or folders and zip files that hold them at any depth"""
    out: Path = Path("report")
    """where to write"""
    arm: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """ARM or ARM=TEXT: show only these arms, in this order and by these names; may be repeated"""
    baseline: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """an arm to compare the others with; may be repeated (default: fine-tuning, or the first)"""
    beside: tyro.conf.UseAppendAction[tuple[Path, ...]] = ()
    """a PATH whose arms stand in the tables and may be baselines, but get no verdict themselves"""
    primary: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """a metric, fixed beforehand, that gets a verdict; may be repeated (default: late_return
    and switch_gap, or average_performance and forgetting)"""
    margin: float = MARGIN
    """arms are equivalent if they are shown to be closer than this, in units of return"""
    label: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """ARM=TEXT, an arm's name in every figure, table and file; may be repeated"""
    pool: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """join arms that differ only in this flag, or in `script` or `task`; may be repeated"""
    until: int | None = None
    """score every run as if it had ended at this step"""
    width: Literal["column", "page"] = "column"
    """of the figure of a sequence"""
    paper: bool = False
    """make the paper's Figures 3 and 4 and its tests for other tasks than its own too"""
    pack: Path | None = None
    """also write the runs to this zip file, as slim folders that give the same report"""


# ==== Load ========================================================================================
# Runs that differ only in these flags belong to one arm.
NOT_SETTINGS = """seed env_id run_dir resume resume_edited cuda torch_deterministic track precision
    capture_video keep_checkpoints eval_episodes eval_env_ids init_from shortcuts""".split()
BEFORE_THE_FLAG = {"norm_adv": True, "norm_adv_eps": 1e-8, "view_size": 7, "task_steps": []}
BEFORE_THE_FLAG |= {"init_from": ""}
PRIVATE = {"program", "working_dir", "import_path", "files", "first_files", "modules"}
COPIED = ["config.json", "evals.csv", "heldout.csv", "metrics.csv"]  # into a slim folder
MARKS_OF_A_RUN = {"config.json", "evals.csv", "episodes.csv", "summaries.json", "checkpoint.pt"}
ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|gz|bz2|xz|zst|7z|rar)(\.|$)", re.IGNORECASE)
READ_ERRORS = (OSError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)

Files = dict[str, Callable[[], bytes]]  # a reader for each name in a folder
Row = dict[str, Any]  # of a table, by column
Score = tuple[str, str, float]  # an environment, a metric and its value


class LeftOut(NamedTuple):
    path: str
    reason: str


def shareable(config: dict[str, Any]) -> dict[str, Any]:
    """A run's record without the user's paths, and without the hash of any one of their files."""
    kept = {key: value for key, value in config.items() if key not in PRIVATE}
    if files := config.get("first_files", config.get("modules")):  # of a run without a fingerprint
        kept["fingerprint"] = {"modules": digest("".join(sorted(files.values())).encode())[:8]}
    if len(edits := "".join(config.get("edits", []))) > 8:
        kept["edits"] = [digest(edits.encode())[:8]]
    if config.get("source"):
        kept["source"] = shareable(config["source"])
    paths = config["args"].keys() & {"run_dir", "init_from"}
    kept["args"] = config["args"] | {x: PureWindowsPath(config["args"][x]).name for x in paths}
    return kept


def slim_file(name: str, data: bytes) -> bytes:
    if name.rpartition("/")[2] != "config.json":
        return data
    return json.dumps(shareable(json.loads(data)), indent=2).encode()


class Run:
    """A run's flags and schedule. `load_run` adds its logs, and `name_arms` its arm."""

    def __init__(self, path: str, slim: dict[str, bytes], until: int | None) -> None:
        self.path = path
        self.slim = slim  # the files that --pack keeps
        self.config = json.loads(slim["config.json"])
        if self.config["format"] > FORMAT:
            raise ValueError(f"format {self.config['format']} is newer than this analyze.py")
        self.flags = flags = BEFORE_THE_FLAG | self.config["args"]
        self.experiment = {"domain": "domain", "task": "task"}[self.config["experiment"]]
        self.is_imported = self.config.get("returns") == "training"  # from another library
        self.seed: int = flags["seed"]
        self.env_id: str = flags["env_id"] if self.experiment == "domain" else "all"

        self.total: int = until or flags["total_timesteps"]
        self.steps = [*range(0, flags["total_timesteps"], flags["phase_steps"])]  # of evaluations
        if self.total not in [*self.steps, flags["total_timesteps"]]:
            raise ValueError(f"none of its phases ends at --until {until}")
        self.steps = [step for step in self.steps if step < self.total] + [self.total]

        env_ids = flags["env_ids"] if self.experiment == "task" else [self.env_id]
        lengths = np.resize(flags["task_steps"] or flags["phase_steps"], len(env_ids))
        self.cycle = np.repeat(env_ids, lengths // flags["phase_steps"]).tolist()  # phase by phase
        self.is_stream = "schedule" in self.config  # its order follows from its seed
        self.cycle = self.config.get("schedule", self.cycle)
        self.tasks = list(dict.fromkeys(self.cycle[: len(self.steps) - 1]))  # that were trained
        self.is_sequence = len(set(self.cycle)) > 1

        self.prints = dict(self.config.get("fingerprint", {}))  # of each task; later, of its arm's
        self.modules = self.prints.pop("modules", "")
        self.settings = settings_of(self)  # all that makes an arm
        self.logs: dict[str, DataFrame] = {}  # and the summaries of episodes.csv
        self.minutes = np.nan  # of CPU time, where a sweep has noted them
        self.name = self.arm = ""  # its arm's own name, and the one that is shown
        self.rank = 0  # its arm's place among those of --arm
        self.timetables: set[Any] = set()  # of all the runs of its arm
        self.references: dict[str, list[Run]] = {}  # runs on each task alone
        self.is_reference = self.is_cut = self.is_beside = False

    @cached_property
    def by_task(self) -> DataFrame:
        return by_step(self, "evals", "env_id", ["return", "success"])

    def surveys(self) -> dict[int, list[str]]:
        """The steps at which a stream evaluates all the tasks that it has met, and those tasks."""
        period = math.ceil(len(self.cycle) / self.flags["surveys"])
        ends = [*range(period, len(self.steps) - 1, period), len(self.steps) - 1]
        return {self.steps[end]: list(dict.fromkeys(self.cycle[:end])) for end in ends}

    @cached_property
    def scores(self) -> list[Score]:
        return scores_of(self)


def find_in_zip(path: str, file: Any) -> Iterator[tuple[str, Files | str]]:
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


def find_runs(path: Path, seen: set[str]) -> Iterator[tuple[str, Files | str]]:
    """Each run folder's files, or what is wrong with a place. Nothing is visited twice."""
    if os.path.realpath(path) in seen:
        return
    seen.add(os.path.realpath(path))
    try:
        if path.is_dir():
            children = sorted(path.iterdir())
            if MARKS_OF_A_RUN & {child.name for child in children}:
                yield str(path), {child.name: child.read_bytes for child in children}
                children = [child for child in children if child.name != "wandb"]  # full of links
            for child in children:
                yield from find_runs(child, seen)
        elif path.parent.is_file():  # one folder of a zip
            yield from (x for x in find_runs(path.parent, set()) if Path(x[0]) == path)
        elif not path.exists():
            yield str(path), "a link that leads nowhere"
        elif ARCHIVE.search(path.name):
            yield from find_in_zip(str(path), path)
    except OSError as error:
        yield str(path), f"it cannot be read ({error})"


def read_log(name: str, data: bytes, numbers: list, texts: list, gaps: Any = ()) -> DataFrame:
    """The named columns, as a script or a spreadsheet saved them. Only `gaps` may hold NaN."""
    if b"\0" in data:
        raise ValueError(f"{name} holds zero bytes: it is damaged, or not UTF-8")
    separator = max(",;\t", key=data[:200].decode(errors="replace").count)
    decimal = "," if separator != "," and re.search(rb"\d,\d", data) else "."
    options = {"sep": separator, "decimal": decimal, "index_col": False, "skipinitialspace": True}
    options |= {"keep_default_na": False, "na_values": ["", "nan"], "low_memory": False}
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            table = pd.read_csv(io.BytesIO(data), **options)
    except (ValueError, pd.errors.ParserWarning) as error:
        raise ValueError(f"{name}: {error}") from error

    table = table.dropna(how="all").rename(columns=str.strip)
    for column in numbers + texts:
        if column not in table:
            raise ValueError(f"{name} has no column {column}: it must start with its header")
        cells = table[column]
        if column in texts:
            table[column] = cells.fillna("").astype(str).str.strip()
            invalid = table[column] == ""
        else:
            table[column] = pd.to_numeric(cells, errors="coerce").replace([np.inf, -np.inf], np.nan)
            invalid = table[column].isna()
        if invalid.any() and column not in gaps:
            raise ValueError(f"{name}, data row {invalid.idxmax() + 1} has no valid {column}")
    return table[numbers + texts].reset_index(drop=True)


def read_evaluations(run: Run, name: str) -> DataFrame:
    """A log that gets rows at each evaluation. Each row must stand once, where it is due."""
    numbers = ["step", "value"] if name == "metrics.csv" else ["step", "return", "success"]
    keys = ["name"] if name == "metrics.csv" else ["env_id", "domain"]
    gaps = ["success"] if run.is_imported else ["value"]
    table = read_log(name, run.slim[name], numbers, keys, gaps).query("step <= @run.total")

    rows = list(table[["step", *keys]].itertuples(index=False, name=None))
    due = {row for row in rows if row[0] in run.steps and (len(row) == 2 or row[2] in DOMAINS)}
    if name == "evals.csv" and run.is_stream:
        surveys = [(step, run.surveys().get(step, [])) for step, _, _ in rows]
        whole = run.total == run.flags["total_timesteps"]  # or its last step is no survey
        due |= {(step, x, "original") for step, met in surveys for x in met if whole}
    elif name == "evals.csv":  # --resume can turn evaluation off and on, so a whole step may lack
        domains = DOMAINS if run.experiment == "domain" and not run.is_imported else ["original"]
        due = set(product(set(table["step"]) & set(run.steps), run.cycle, domains))
    repeated = [row for row, n in Series(rows).value_counts().items() if n > 1]
    faults = {"lacks": due - set(rows), "should not have": set(rows) - due, "repeats": repeated}
    for fault, wrong in faults.items():
        if wrong:
            raise ValueError(f"{name} {fault} the row for step {', '.join(map(str, min(wrong)))}")
    return table


def ends_early(run: Run, last: float, longest: float) -> bool:
    """If a run did not count its episodes: whether its log lacks an end that none would span."""
    spanned = max(0.1 * run.total, run.flags.get("num_envs", 1) * longest)
    return run.config.get("episodes") is None and last < run.total - spanned


def read_summaries(run: Run, files: Files) -> dict[str, DataFrame]:
    """From episodes.csv, or from what --pack put in its place. A run may have neither."""
    total = run.total
    whole = run.flags["total_timesteps"]
    if "episodes.csv" in files:
        columns = ["step", "phase", "switched", "return", "length"]
        episodes = read_log("episodes.csv", files["episodes.csv"](), columns, [])
        steps = episodes["step"]
        into_phase = steps / run.flags["phase_steps"] - episodes["phase"]
        is_inside = steps.between(1, whole) & into_phase.between(0, 1)
        if not (steps.is_monotonic_increasing and is_inside.all()):
            raise ValueError("episodes.csv: a step is out of order, or outside its phase")
        count = run.config.get("episodes") or 0
        run.is_cut = len(steps) < count or ends_early(run, steps.max(), episodes["length"].max())
        return {} if run.is_cut else summarise_episodes(run, episodes[steps <= total])
    if "summaries.json" not in files:
        return {}

    saved = json.loads(files["summaries.json"]())
    tables = {name: DataFrame(saved[name])[SUMMARY_COLUMNS[name]] for name in saved}
    lengths = tables["curve"]["length"] / tables["curve"]["episodes"]
    run.is_cut = ends_early(run, tables["curve"]["step"].max(), lengths.max())
    if total < whole:
        tables.pop("deltas", None)  # its thirds cannot be cut anew
        tables["curve"] = tables["curve"][tables["curve"]["step"] <= total]
        if "stages" in tables:
            tables["stages"] = tables["stages"][: 3 * (len(run.steps) - 1)]
    return {} if run.is_cut else tables


def load_run(path: str, files: Files, until: int | None) -> Run:
    for name in ("config.json", "evals.csv"):
        if name not in files:
            raise ValueError(f"it has no {name}")
    if "outdated" in files:
        raise ValueError("a sweep found that its task has changed. To use it, delete `outdated`")
    run = Run(path, {x: slim_file(x, files[x]()) for x in COPIED if x in files}, until)

    logs = {name[:-4]: read_evaluations(run, name) for name in run.slim if name.endswith(".csv")}
    if run.total not in set(logs["evals"]["step"]):
        if "finished" not in files:
            raise ValueError("unfinished: --resume continues it, and --until scores a part of it")
        if run.flags.get("eval_episodes"):
            raise ValueError(f"evals.csv was cut: it lacks the evaluation at step {run.total}")

    if summaries := read_summaries(run, files):
        columns = {name: table.to_dict("list") for name, table in summaries.items()}
        run.slim["summaries.json"] = json.dumps(columns, separators=(",", ":")).encode()
    run.slim["finished"] = files.get("finished", bytes)()
    if run.total == run.flags["total_timesteps"]:
        run.minutes = pd.to_numeric(run.slim["finished"].decode("utf-8-sig"), errors="coerce")
    run.logs = {name: table for name, table in (logs | summaries).items() if len(table)}
    return run


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def settings_of(run: Run) -> dict[str, Any]:
    """The flags that can affect learning, and the code."""
    settings = {name: value for name, value in run.flags.items() if name not in NOT_SETTINGS}
    settings["exp_name"] = str(run.flags["exp_name"])
    settings |= {"experiment": run.experiment, "total_timesteps": run.total}
    settings["script"] = run.config["script_sha256"][:8]
    if edits := run.config.get("edits"):  # a run resumed with an edit is neither version's
        settings["script"] = digest("".join([run.config["script_sha256"], *edits]).encode())[:8]
    if run.modules:
        settings["files"] = run.modules
    if source := run.config.get("source"):  # `part_further` looks at which weights they were
        family = Run("", {"config.json": json.dumps(source).encode()}, None)
        mark = [family.settings, family.env_id, source["step"]]
        settings["source"] = digest(json.dumps(mark, sort_keys=True).encode())[:8]
    if run.flags.get("anneal_lr"):
        settings["anneal_lr"] = f"over {run.flags['total_timesteps']}"  # --until cannot undo that
    return settings


def read_runs(paths: Iterable[Any], until: int | None = None) -> tuple[list[Run], list[LeftOut]]:
    """The usable runs, and the others with the reason."""
    runs = []
    left_out = []
    seen: set[str] = set()
    for path in [Path(path).expanduser() for path in paths]:
        places = (path, path.parent)
        if not (path.is_dir() or any(x.suffix.lower() == ".zip" and x.is_file() for x in places)):
            raise FileNotFoundError(f"{path} is not a folder or a .zip file")
        for place, files in find_runs(path, seen):
            try:
                if isinstance(files, str):
                    raise ValueError(files)
                runs.append(load_run(place, files, until))
            except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
                reason = f"a JSON file is damaged, or not a run's ({type(error).__name__}: {error})"
                left_out.append(LeftOut(place, reason))
            except (ValueError, *READ_ERRORS) as error:
                left_out.append(LeftOut(place, str(error).strip()))
    return sorted(runs, key=lambda run: run.path), left_out


def grouped(runs: Iterable[Run], key: Callable[[Run], Any]) -> dict[Any, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return dict(sorted(groups.items()))


def varying_settings(runs: list[Run]) -> list[str]:
    keys = sorted({key for run in runs for key in run.settings})
    return [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]


def show_setting(run: Run, key: str) -> str:
    value = run.settings.get(key, "unset")
    return "+".join(map(str, value)) if isinstance(value, list) else str(value)


def part_further(alike: list[Run]) -> None:
    """What parts runs only beside each other."""
    versions = Counter(task for task, _ in {item for run in alike for item in run.prints.items()})
    has_both = len({run.flags.get("precision") for run in alike} - {"auto", None}) > 1
    starts = {(x.seed, x.config["source"]["sha256"]) for x in alike if x.config.get("source")}
    for run in alike:
        if source := run.config.get("source"):  # one arm, if each seed starts from its own seed
            shared = any(sha256 == source["sha256"] and x != run.seed for x, sha256 in starts)
            is_own = source["args"]["seed"] == run.seed and not shared
            if not is_own or sum(x == run.seed for x, _ in starts) > 1:
                run.settings["source"] = source["sha256"][:8]
        if contested := [run.prints[task] for task in sorted(run.prints) if versions[task] > 1]:
            run.settings["task"] = digest("".join(contested).encode())[:8]
        if has_both:  # both precisions were asked for, so they are to be compared
            run.settings["precision"] = run.config["precision"]
        if run.flags.get("shortcuts") is False:  # a flag of older runs
            run.settings["shortcuts"] = False


def forget_chance(runs: list[Run]) -> None:
    """Of a task that does not repeat itself only the source counts: it follows the first digest."""
    seen = defaultdict(list)
    for run in runs:
        for task, mark in run.prints.items():
            seen[task, json.dumps(run.settings, sort_keys=True)].append((run.seed, mark[:8]))
    for (task, _), found in seen.items():
        seeds, marks = map(set, zip(*found, strict=True))
        if "(random)" in marks or len(marks) == len(found) and len(seeds) > 2:
            for run in [run for run in runs if task in run.prints]:
                run.prints[task] = "(random)" + run.prints[task][8:]


def changed_tasks(a: Run, b: Run) -> list[str]:
    return sorted(x for x in a.prints.keys() & b.prints.keys() if a.prints[x] != b.prints[x])


def join_environments(alike: list[Run]) -> None:
    """One arm may train several environments, each with a module of its own."""
    versions = {(run.env_id, run.settings.get("files", "")) for run in alike}
    if len(dict(versions)) == len(versions) > 1 and any(files for _, files in versions):
        for run in alike:
            run.settings["files"] = digest(repr(sorted(versions)).encode())[:8]


def name_arms(runs: list[Run], pool: Sequence[str]) -> None:
    """An arm is named by its exp_name, and by the settings in which arms of that name differ."""
    forget_chance(runs)
    for step, unseen in [(join_environments, {"files": None}), (part_further, {})]:
        keys = {run: json.dumps(run.settings | unseen, sort_keys=True) for run in runs}
        for alike in grouped(runs, keys.__getitem__).values():
            step(alike)

    known = {key for run in runs for key in [*run.settings, *run.flags, "task"]}
    known -= {"exp_name", "experiment"}
    for key in [name.lstrip("-").replace("-", "_") for name in pool]:
        if key not in known:
            raise ValueError(f"--pool {key} is none of {', '.join(sorted(known))}")
        for run in runs:
            run.settings.pop(key, None)
            run.prints = {} if key == "task" else run.prints
            if key == "env_ids" and run.experiment == "task":  # references stay apart
                run.settings["tasks"] = "several" if run.is_sequence else "one"

    for exp_name, namesakes in grouped(runs, lambda run: run.settings["exp_name"]).items():
        varying = varying_settings(namesakes)
        for run in namesakes:
            marks = ", ".join(f"{key}={show_setting(run, key)}" for key in varying)
            run.name = run.arm = f"{exp_name} ({marks})" if marks else exp_name

    timetables: dict[str, set[Any]] = defaultdict(set)
    prints: dict[str, dict[str, str]] = defaultdict(dict)
    for run in runs:  # its steps, its tasks, and when it evaluates and switches, in any order
        tasks = run.tasks if run.experiment == "task" else []
        visits = frozenset((task, run.cycle.count(task)) for task in tasks)
        prints[run.name] |= run.prints
        run.prints = prints[run.name]
        run.timetables = timetables[run.name]
        run.timetables.add((run.total, frozenset(tasks), (run.steps[1], visits)))


def without_repeats(runs: list[Run], left_out: list[LeftOut]) -> list[Run]:
    """A run is a repeat if another of its arm and seed holds all its evaluations, and no less."""
    kept: list[Run] = []
    for twins in grouped(runs, lambda run: (run.name, run.env_id, run.seed)).values():
        twins.sort(key=lambda run: (-len(run.logs.get("evals", ())), -len(run.logs)))
        rows = [set(gather([run], "evals", "return").round(9).itertuples(False)) for run in twins]
        for i, run in enumerate(twins):
            first = next(j for j in range(i + 1) if rows[i] <= rows[j])
            if first == i:
                kept.append(run)
            else:
                left_out.append(LeftOut(run.path, f"a repeat of {twins[first].path}"))
    return kept


def can_be_reference(alone: Run, run: Run) -> bool:
    """Whether the two have the same encoder and settings. A method may add flags of its own."""
    free = "exp_name script files task env_ids tasks task_steps total_timesteps looks".split()
    is_alike = all(run.settings.get(k) == x for k, x in alone.settings.items() if k not in free)
    is_alike = is_alike and not changed_tasks(alone, run)
    return is_alike and alone.config["encoder"] == run.config["encoder"] and "evals" in alone.logs


def link_references(runs: list[Run]) -> None:
    """For forward transfer: the one arm that trains a task alone, or the one of the same code."""
    singles = grouped([run for run in runs if not run.is_sequence], lambda run: run.cycle[0])
    for run in [run for run in runs if run.is_sequence]:
        for task in dict.fromkeys(run.cycle):
            original = re.sub(r"@look=\d+", "@look=0", task)  # alone, any look is learned alike
            alike = [x for x in singles.get(original, []) if can_be_reference(x, run)]
            own = [x for x in alike if x.config["script_sha256"] == run.config["script_sha256"]]
            if len({x.name for x in own or alike}) == 1:
                run.references[task] = own or alike
                for reference in run.references[task]:
                    reference.is_reference = True


def label_arms(runs: list[Run], labels: Sequence[str], chosen: Sequence[str] = ()) -> list[Run]:
    """Apply --label and --arm. Both sides of ARM=TEXT may hold a `=`, so the longest arm wins."""
    arms = grouped(runs, lambda run: run.name)
    for i, text in enumerate([*labels, *chosen], start=1 - len(labels)):
        whole = f"{text}=" if i > 0 else text
        name = max((name for name in arms if whole.startswith(f"{name}=")), key=len, default="")
        if not name:
            wrong = f"--arm {text} is no arm" if i > 0 else f"--label {text} is not ARM=TEXT"
            raise ValueError(f"{wrong}. The arms are {list(arms)}")
        for run in arms[name]:
            run.arm = text[len(name) + 1 :].strip() or run.arm
            run.rank = max(i, 0)
    for run in runs:
        run.arm += " (training returns)" if run.is_imported else ""

    for (_, arm), members in grouped(runs, lambda run: (run.experiment, run.arm)).items():
        if len({run.name for run in members}) > 1:
            raise ValueError(f"two arms of one experiment get the name {arm}")
    return [run for run in runs if run.rank or not chosen]


def arms_of(runs: Iterable[Run]) -> list[list[Run]]:
    """The runs of each arm, in the order of --arm or else of their names."""
    return list(grouped(runs, lambda run: (run.rank, run.name)).values())


def gather(runs: list[Run], log: str, *columns: str) -> DataFrame:
    """One log of all the runs that have it. If none has, an empty table with those `columns`."""
    tables = []
    for run in runs:
        if log in run.logs:
            table = run.logs[log].assign(arm=run.arm, seed=run.seed, trained=run.env_id)
            tables.append(table.assign(env_id=table.get("env_id", run.env_id)))
    if not tables:
        return DataFrame(columns=["arm", "seed", "env_id", "step", *columns])
    return pd.concat(tables, ignore_index=True)


# ==== Pack ========================================================================================
def write_to_disk(path: Path, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file)


def pack(runs: list[Run], path: Path, add: bool = False) -> None:
    """Write slim folders, or `add` them. The same runs give the same bytes, and nothing is lost."""
    earlier = {}
    if path.exists():
        with zipfile.ZipFile(path) as old:
            earlier = {name: slim_file(name, old.read(name)) for name in old.namelist()}
    members = dict(earlier) if add else {}
    taken = {name.partition("/")[0] for name in members}
    for i, run in enumerate(runs):
        if all(run.slim != other.slim for other in runs[:i]):
            own = Path(os.path.abspath(run.path)).name
            names = (own if number == 1 else f"{own}-{number}" for number in count(1))
            taken.add(folder := next(name for name in names if name not in taken))
            members |= {f"{folder}/{name}": content for name, content in run.slim.items()}

    kept = {(name.rpartition("/")[2], content) for name, content in members.items()}
    for name, content in earlier.items():
        if (name.rpartition("/")[2], content) not in kept:
            raise ValueError(f"--pack would lose {name}: give {path} as a PATH, or another")

    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in sorted(members.items()):
            member = zipfile.ZipInfo(name)  # dated 1980
            member.external_attr = 0o644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.resolve().parent) as scratch:
        write_to_disk(Path(scratch, "draft"), data.getvalue())
        Path(scratch, "draft").replace(path.resolve())


# ==== Measure =====================================================================================
# Our own scores. Each is also taken from the success rate, with `success_` before its name.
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
HELDOUT = {"original": "heldout_return", "switched": "heldout_switched", "unseen": "heldout_unseen"}
LOWER_IS_BETTER = ("late_sd", "switch_gap", "unseen_gap", "forgetting")
HEADLINES = ("late_return", "average_performance")
PRIMARY = (*HEADLINES, "lifetime_return", "switch_gap", "forgetting")


class Visit(NamedTuple):
    """A stretch of consecutive phases on one task. Evaluation k is taken as phase k starts."""

    task: str
    start: int
    end: int


def visits_of(run: Run) -> list[Visit]:
    visits: list[Visit] = []
    for task, phases in groupby(np.resize(run.cycle, len(run.steps) - 1).tolist()):
        start = visits[-1].end if visits else 0
        visits.append(Visit(task, start, start + len(list(phases))))
    return visits


def by_step(run: Run, log: str, columns: Any, values: Any) -> DataFrame:
    """A row for each step that is due: NaN where evaluation was off."""
    return run.logs[log].pivot(index="step", columns=columns, values=values).reindex(run.steps)


def late(table: DataFrame) -> DataFrame:
    return table[3 * table.index > 2 * table.index[-1]]


def whole_mean(values: Iterable[float]) -> float:
    """A score that lacks one of its evaluations would be another score, so it is NaN."""
    return Series(values, dtype=float).mean(skipna=False)


def domain_scores(run: Run, values: str) -> list[Score]:
    score = by_step(run, "evals", "domain", values).reindex(columns=DOMAINS)
    last = late(score)
    metrics = {
        "final_return": score["original"].iloc[-1],
        "area": whole_mean(score["original"].iloc[1:]),
        "switched_area": whole_mean(score["switched"].iloc[1:]),
        "late_return": whole_mean(last["original"]),
        "late_sd": last["original"].std(skipna=False) if len(last) > 1 else None,
        "switch_gap": whole_mean(last["original"] - last["switched"]),
        "unseen_gap": whole_mean(last["original"] - last["unseen"]),
    }
    return [(run.env_id, metric, x) for metric, x in metrics.items() if x is not None]


def forward_transfer(run: Run, visits: list[Visit], values: str) -> float:
    """The share of what runs on their tasks alone leave to gain that these visits gain."""
    areas = []
    references = []
    for visit in visits:
        steps = np.array(run.steps[visit.start + 1 : visit.end + 1])
        areas.append(whole_mean(run.by_task[values, visit.task][steps]))
        curves = [x.by_task[values, x.cycle[0]] for x in run.references.get(visit.task, [])]
        into_visit = steps - run.steps[visit.start]
        references.append(whole_mean([x for curve in curves for x in curve.reindex(into_visit)]))
    reference = whole_mean(references)
    return (whole_mean(areas) - reference) / (1 - reference) if reference < 1 else np.nan


def surveyed(run: Run, values: str) -> dict[int, float]:
    """At each survey of a stream, the mean over all the tasks that it has met."""
    return {step: whole_mean(run.by_task[values].loc[step, x]) for step, x in run.surveys().items()}


def task_scores(run: Run, values: str) -> list[Score]:
    """The metrics that the schedule defines for each task, and their means over the tasks."""
    phases = len(run.steps) - 1
    found = []
    for task in sorted(run.tasks):
        score = run.by_task[values, task].to_numpy()
        visits = [visit for visit in visits_of(run) if visit.task == task]
        comebacks = [visit.start for visit in visits[1:]] + [phases]
        absences = [(x.end, back) for x, back in zip(visits, comebacks, strict=False)]
        terms = {
            "average_performance": list(score[len(run.cycle) :]),
            "final_performance": [score[phases]],
            "learned": [score[visit.end] for visit in visits],
            "forgetting": [score[left] - score[back] for left, back in absences if left < phases],
            "transfer": [score[visit.start] - score[0] for visit in visits[:1] if visit.start],
        }
        if run.is_stream:  # it evaluates a task in its visits, and in the surveys after them
            terms |= {"average_performance": [], "transfer": []}
            terms["forgetting"] = [score[x.end] - score[-1] for x in visits[-1:] if x.end < phases]
        elif run.references and visits:
            terms["forward_transfer"] = [forward_transfer(run, visits[:1], values)]
        if run.config.get("joint"):  # it has no visits
            terms = {name: x for name, x in terms.items() if name.endswith("_performance")}
        found += [(task, metric, whole_mean(parts)) for metric, parts in terms.items() if parts]

    for metric in METRICS:
        if parts := [value for _, name, value in found if name == metric]:
            found.append(("all", metric, whole_mean(parts)))
    if run.is_stream:
        found.append(("all", "lifetime_return", whole_mean(surveyed(run, values).values())))
    if run.is_stream and run.references and not run.config.get("joint"):
        firsts = visits_of(run)[: len(run.tasks)]  # pooled: an easy task leaves nothing to gain
        found.append(("all", "forward_transfer", forward_transfer(run, firsts, values)))
    return found


def evaluation_scores(run: Run, values: str) -> list[Score]:
    found = []
    if "evals" in run.logs:
        found += (domain_scores if run.experiment == "domain" else task_scores)(run, values)
    if "heldout" in run.logs:
        heldout = by_step(run, "heldout", ["env_id", "domain"], values)
        for (env_id, domain), score in late(heldout).items():
            # One seed of a domain arm has a run for each trained environment, so that is named too.
            where = env_id if run.experiment == "task" else f"{env_id} after {run.env_id}"
            due = score.dropna() if run.is_stream else score
            found.append((where, HELDOUT[domain], whole_mean(due)))
    return found


def scores_of(run: Run) -> list[Score]:
    """NaN stands for a score whose evaluations are missing."""
    found = evaluation_scores(run, "return")
    for env_id, metric, value in evaluation_scores(run, "success"):
        found.append((env_id, f"success_{metric}", value))
    if "metrics" in run.logs:
        for name, values in late(by_step(run, "metrics", "name", "value")).items():
            metric = f"own_{name}" if name in METRICS else name
            found.append((run.env_id, metric, whole_mean(values)))
    return [score for score in found if pd.notna(score[2]) or not run.is_imported]


def score_runs(runs: list[Run]) -> DataFrame:
    """scores.csv. The seed is the unit, so one that has several runs gets their mean."""
    keys = ["arm", "seed", "env_id", "metric"]
    rows = [(run.arm, run.seed, *score) for run in runs for score in run.scores]
    table = DataFrame(rows, columns=[*keys, "value"]).astype({"value": float}).dropna()
    return table.groupby(keys, sort=False, as_index=False)["value"].mean()


def task_effects(runs: list[Run]) -> DataFrame:
    """effects.csv: the mean change in each task's score over a visit to each task."""
    rows = []
    for run in runs:
        if run.is_sequence and "evals" in run.logs and not (run.is_stream or "joint" in run.config):
            for env_id, column in run.by_task["return"].items():
                score = column.to_numpy()
                for task, start, end in visits_of(run):
                    rows.append((run.arm, run.seed, task, env_id, score[end] - score[start]))
    keys = ["arm", "seed", "trained", "env_id"]
    table = DataFrame(rows, columns=[*keys, "change"])
    return table.groupby(keys, as_index=False)["change"].agg(whole_mean).dropna()


# ==== Compare =====================================================================================
Pair = tuple[Run, Run]  # a run of an arm (a), and one of its baseline (b)
ALPHA = 0.05
SEEDS_FOR_A_TIE = 20  # fewer often hold no example of a collapse that strikes one run in five
COMPARISON_COLUMNS = """arm_a arm_b env_id metric n_a n_b difference ci_low ci_high p p_holm
    prob_improvement sd_a sd_b spread_p primary verdict verdict_low verdict_high mean_a mean_b
    worst_a worst_b""".split()


def arm_pairs(runs: list[Run], baselines: Sequence[str]) -> list[Pair]:
    """Each arm with each baseline of its experiment. Arms on one task meet only each other."""
    arms = [members[0] for members in arms_of(runs)]
    chosen = set()
    for name in baselines:
        named = [run for run in arms if name in (run.name, run.arm)]
        named = named or [run for run in arms if name == run.settings["exp_name"]]
        if not named or len(named) > len({run.experiment for run in named}):
            known = [run.name for run in named or arms]
            raise ValueError(f"--baseline {name} must name one of the arms {known}")
        chosen |= {run.name for run in named}

    def kind(run: Run) -> tuple[str, str]:
        is_alone = run.experiment == "task" and not run.is_sequence
        return run.experiment, run.cycle[0] if is_alone else ""

    pairs = []
    for own in grouped(arms, kind).values():
        default = min(own, key=lambda x: (x.settings["exp_name"] != "fine-tuning", x.is_imported))
        for b in [run for run in own if run.name in chosen] or [default]:
            pairs += [(a, b) for a in own if a is not b and not a.is_beside]
    return pairs


def why_unlike(a: Run, b: Run, metric: str = "") -> str:
    """Two scores of one name measure different things if they cover other steps or tasks."""
    if a.is_imported != b.is_imported:
        return "one has training returns, and the other evaluations"
    if changed := changed_tasks(a, b):
        return f"the task differs ({', '.join(changed)}). If that is no matter, give --pool task"
    totals, tasks, windows = zip(*(zip(*x.timetables, strict=True) for x in (a, b)), strict=True)
    if set(totals[0]) != set(totals[1]):
        steps = " and ".join(str(max(own)) for own in totals)
        return f"they ran for {steps} steps. --until scores both at one step"
    if set(tasks[0]) != set(tasks[1]):
        return "they trained on different tasks"
    if set(windows[0]) != set(windows[1]) and "final_" not in metric:
        return "their phases or visits differ in length, so only final scores cover the same steps"
    return ""


def varies(*samples: Any) -> bool:
    """Whether any sample spreads beyond rounding. A test on constants gives a p of pure noise."""
    return any(len(sample) > 1 and np.ptp(sample) > 1e-9 for sample in samples)


def levene(a: np.ndarray, b: np.ndarray, center: str) -> tuple[float, float]:
    """F and p. Two values are always equally far from their centre, so it takes three."""
    distances = [abs(sample - getattr(np, center)(sample)) for sample in (a, b)]
    if min(len(a), len(b)) < 3 or not varies(*distances):
        return np.nan, np.nan
    return tuple(stats.levene(a, b, center=center))


def holm(p: Series) -> Series:
    """Holm's correction, over the rows that have a p."""
    ranked = p.dropna().sort_values()
    scaled = ranked * np.arange(len(ranked), 0, -1)
    return scaled.cummax().clip(upper=1).reindex(p.index)


def welch(a: np.ndarray, b: np.ndarray, alpha: float) -> tuple[float, float, float]:
    """The ends of the interval for mean(a) - mean(b), and p. Constant scores have no p."""
    seeds = min(len(a), len(b))
    if seeds > 1 and varies(a, b):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            test = stats.ttest_ind(a, b, equal_var=False)  # it warns if one side is constant
        return *test.confidence_interval(1 - alpha), test.pvalue
    difference = round(a.mean() - b.mean(), 9) if seeds > 2 else np.nan
    return difference, difference, np.nan


def verdict(low: float, high: float, seeds: int, margin: float) -> str:
    """The one rule, from the interval that decides and the seeds of the smaller arm."""
    if low > 0 or high < 0:
        return "differs"
    if -margin < low and high < margin and seeds >= SEEDS_FOR_A_TIE:
        return "equivalent"
    return "undecided"


def compare_seeds(a: np.ndarray, b: np.ndarray, metric: str) -> Row:
    """Welch's test, P(a > b) and the two spreads, from one value for each seed."""
    row: Row = dict(zip(["ci_low", "ci_high", "p"], welch(a, b, ALPHA), strict=True))
    row["difference"] = a.mean() - b.mean()
    row["prob_improvement"] = (np.sign((a[:, None] - b).round(12)).mean() + 1) / 2
    row["spread_p"] = levene(a, b, "median")[1]
    for side, values in {"a": Series(a), "b": Series(b)}.items():
        row |= {f"n_{side}": len(values), f"mean_{side}": values.mean(), f"sd_{side}": values.std()}
        if metric in METRICS:
            is_loss = metric.endswith(LOWER_IS_BETTER)
            row[f"worst_{side}"] = values.max() if is_loss else values.min()
    return row


def compare_arms(a: DataFrame, b: DataFrame, primary: Sequence[str], margin: float) -> list[Row]:
    """Two arms' scores. A primary metric counts over all tasks where it can, else in each place."""
    ours = dict(list(a.groupby(["env_id", "metric"], sort=False)["value"]))
    theirs = dict(list(b.groupby(["env_id", "metric"], sort=False)["value"]))
    shared = [key for key in ours if key in theirs]
    judged = [x for x in shared if x[1] in primary and (x[0] == "all" or ("all", x[1]) not in ours)]
    rows = []
    for env_id, metric in shared:
        first = ours[env_id, metric].to_numpy()
        second = theirs[env_id, metric].to_numpy()
        row = {"env_id": env_id, "metric": metric, "primary": (env_id, metric) in judged}
        if row["primary"]:
            low, high, _ = welch(first, second, ALPHA / len(judged))
            seeds = min(len(first), len(second))
            row["verdict"] = verdict(low, high, seeds, margin if metric in HAS_MARGIN else 0)
            row |= {"verdict_low": low, "verdict_high": high}
        rows.append(row | compare_seeds(first, second, metric))

    adjusted = holm(Series([row["p"] for row in rows], dtype=float))
    return [row | {"p_holm": p} for row, p in zip(rows, adjusted, strict=True)]


def compare(runs: list[Run], pairs: list[Pair], primary: Sequence[str], margin: float) -> DataFrame:
    """comparisons.csv, with the `experiment` of each row."""
    if not 1e-6 <= margin < math.inf:
        raise ValueError(f"--margin must be a finite number from 1e-6 up, not {margin}")
    arms = {name: score_runs(own) for name, own in grouped(runs, lambda run: run.name).items()}
    metrics = sorted({*PRIMARY, *(metric for own in arms.values() for metric in own["metric"])})
    if unknown := set(primary) - set(metrics):
        raise ValueError(f"--primary {min(unknown)} is not scored. The metrics are {metrics}")

    rows = []
    for a, b in pairs:
        judged = [metric for metric in primary or PRIMARY if not why_unlike(a, b, metric)]
        names = {"arm_a": a.arm, "arm_b": b.arm, "experiment": a.experiment}
        rows += [names | row for row in compare_arms(arms[a.name], arms[b.name], judged, margin)]
    return DataFrame(rows, columns=[*COMPARISON_COLUMNS, "experiment"]).astype({"primary": bool})


def normalised(table: DataFrame, column: str, headline: DataFrame) -> DataFrame:
    """In each environment, 1 is the best headline score of any run, and 0 is 0 or the worst."""
    ends = headline.groupby("env_id")["value"].agg(["min", "max"])
    floor = table["env_id"].map(ends["min"].clip(upper=0))
    span = table["env_id"].map(ends["max"]) - floor
    return table.assign(value=(table[column] - floor) / span.clip(lower=1e-9))


def bootstrap(table: DataFrame, whole_runs: bool, trim: float, draws: int) -> DataFrame:
    """For each `x`, one arm's trimmed mean over environments and seeds, in its 95% interval.

    A task run gives a score for every task, and those are redrawn together. In a domain switch
    each environment has runs of its own.
    """

    def statistic(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
        ranked = np.sort(np.concatenate(samples, axis))  # stats.trim_mean takes five times as long
        cut = int(trim * ranked.shape[-1])
        return ranked[..., cut : ranked.shape[-1] - cut].mean(axis)

    wide = table.pivot_table("value", "x", ["env_id", "seed"]).dropna()
    samples = [wide[env_id].to_numpy() for env_id in wide.columns.unique("env_id")]
    result = DataFrame({"low": np.nan, "mean": statistic(*samples), "high": np.nan}, wide.index)
    sizes = {sample.shape[1] for sample in samples}
    if len(wide) and min(sizes) > 1 and not (whole_runs and len(sizes) > 1):
        options = {"paired": whole_runs, "method": "percentile", "random_state": 0, "batch": 50}
        found = stats.bootstrap(samples, statistic, n_resamples=draws, axis=-1, **options)
        result["low"], result["high"] = found.confidence_interval
    return result


def headline_scores(runs: list[Run]) -> DataFrame:
    """Each run's return in each trained environment, if there are several arms and environments."""
    table = score_runs([run for run in runs if not run.is_imported])
    table = table[table["metric"].isin(HEADLINES) & (table["env_id"] != "all")]
    return table if min(table["arm"].nunique(), table["env_id"].nunique()) > 1 else table[:0]


# ==== The paper's tests ===========================================================================
Recoveries = dict[tuple[str, str], DataFrame]  # by arm and measure
PAPER_TASKS = {f"MiniGrid-{x}-v0" for x in ("Empty-8x8", "GoToDoor-8x8", "GoToObject-8x8-N2")}
SUMMARY_COLUMNS = {
    "curve": ["step", "return", "episodes", "length"],
    "stages": ["phase", "stage", "return", "episodes", "length"],
    "deltas": ["pairs", "stage", "n", "mean", "variance"],
}


def is_the_papers(run: Run) -> bool:
    tasks = set(run.cycle)
    is_ours = tasks == PAPER_TASKS if run.experiment == "task" else tasks <= PAPER_TASKS
    return is_ours and not run.is_imported


def summarise_episodes(run: Run, episodes: DataFrame) -> dict[str, DataFrame]:
    """What the paper's figures need of the large episodes.csv."""
    sums = {"return": ("return", "mean"), "episodes": ("step", "size"), "length": ("length", "sum")}
    bins = np.ceil(episodes["step"] / 1000) * 1000  # Figures 3A-C, each named by its last step
    summaries = {"curve": episodes.groupby(bins).agg(**sums).reset_index()}

    if run.experiment == "task":  # Figure 4: each third of each phase; NaN where no episode ended
        start = episodes["phase"] * run.flags["phase_steps"]
        length = np.minimum(run.flags["phase_steps"], run.total - start)
        stage = np.ceil(3 * (episodes["step"] - start) / length)
        every = pd.MultiIndex.from_product([range(len(run.steps) - 1), [1, 2, 3]])
        table = episodes.groupby([episodes["phase"], stage]).agg(**sums).reindex(every)
        summaries["stages"] = table.astype(float).reset_index(names=["phase", "stage"])
    elif run.flags.get("switch_every") != "step":
        summaries["deltas"] = return_deltas(episodes)
    return summaries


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


def pool_deltas(runs: list[Run]) -> DataFrame:
    """The count, mean and sample SD of all seeds' pairs together, from each seed's own."""
    keys = ["arm", "env_id", "pairs", "stage"]
    rows = []
    for key, seeds in gather(runs, "deltas", "pairs", "stage").groupby(keys):
        n = seeds["n"].sum()
        mean = np.average(seeds["mean"], weights=seeds["n"])
        squares = seeds["n"] * (seeds["variance"] + (seeds["mean"] - mean) ** 2)
        rows.append((*key, mean, math.sqrt(squares.sum() / (n - 1)) if n > 1 else np.nan, n))
    return DataFrame(rows, columns=[*keys, "mean", "sd", "n"])


def visit_stages(run: Run) -> DataFrame:
    """The thirds of each visit, on a clock that runs only while that visit's task is trained."""
    thirds = run.logs["stages"].fillna(0)
    sums = np.c_[thirds["return"] * thirds["episodes"], thirds["episodes"], thirds["length"]]
    clocks: dict[str, float] = defaultdict(float)
    rows = []
    for visit, (task, first, end) in enumerate(visits_of(run)):
        start = clocks[task]
        length = run.steps[end] - run.steps[first]
        clocks[task] += length
        for stage, part in enumerate(sums[3 * first : 3 * end].reshape(3, -1, 3).sum(1), start=1):
            rows.append((task, visit, stage, start, start + length * stage / 3, *part.tolist()))
    columns = ["env_id", "visit", "stage", "start", "step", "total", "episodes", "length"]
    table = DataFrame(rows, columns=columns).assign(arm=run.arm, seed=run.seed)
    return table.assign(**{"return": table["total"] / table["episodes"]})


def recoveries(runs: list[Run]) -> Recoveries:
    """Figures 4B and 4C: a row for each switch, a column for each stage, NaN if one is empty."""
    tables = {}
    for arm, own in grouped([x for x in runs if "stages" in x.logs], lambda run: run.arm).items():
        returns = pd.concat(map(visit_stages, own)).groupby(["visit", "stage"])["return"]
        for over_seeds in ("mean", "max"):
            level = returns.agg(over_seeds).unstack().set_axis(STAGES, axis=1)
            tables[arm, f"recovery_{over_seeds}"] = level.sub(level["late"].shift(), axis=0)[1:]
    return tables


def student(a: Series, b: Series) -> Row:
    """Student's t between two samples, each given by its `mean`, `sd` and `n`."""
    row = {"mean_a": a["mean"], "sd_a": a["sd"], "mean_b": b["mean"], "sd_b": b["sd"]}
    if min(a["n"], b["n"]) > 1 and max(a["sd"], b["sd"]) > 1e-9:
        statistic, p = stats.ttest_ind_from_stats(*a[["mean", "sd", "n"]], *b[["mean", "sd", "n"]])
        row |= {"statistic": statistic, "df": a["n"] + b["n"] - 2, "p": p}
    return row


def moments(table: DataFrame) -> DataFrame:
    return DataFrame({"mean": table.mean(), "sd": table.std(), "n": len(table)})


def stage_tests(recovery: DataFrame, measure: str) -> Iterator[Row]:
    """Figures 4B and 4C within one arm: each stage against the next, paired by switch."""
    for first, second in pairwise(STAGES):
        row = student(moments(recovery).loc[first], moments(recovery).loc[second])
        row |= {"statistic": np.nan, "df": np.nan, "p": np.nan}
        if varies(recovery[first] - recovery[second]):
            test = stats.ttest_rel(recovery[first], recovery[second])
            row |= {"statistic": test.statistic, "df": test.df, "p": test.pvalue}
        yield row | {"test": f"{measure}_stage_t", "stage": f"{first}-{second}"}


def delta_tests(deltas: DataFrame, a: str, b: str) -> Iterator[Row]:
    """Figures 3D-F between two arms."""
    across = deltas[deltas["pairs"] == "switch"].set_index(["arm", "env_id", "stage"])
    for env_id, stage in product(deltas["env_id"].unique(), STAGES):
        if (a, env_id, stage) in across.index and (b, env_id, stage) in across.index:
            row = student(across.loc[a, env_id, stage], across.loc[b, env_id, stage])
            yield row | {"test": "abs_delta_t", "env_id": env_id, "stage": stage}


def recovery_tests(a: DataFrame, b: DataFrame, measure: str) -> Iterator[Row]:
    """Figures 4B and 4C between two arms: their means, then their variances."""
    for stage in STAGES:
        row = student(moments(a).loc[stage], moments(b).loc[stage]) | {"stage": stage}
        yield row | {"test": f"{measure}_t"}
        statistic, p = levene(a[stage].to_numpy(), b[stage].to_numpy(), "mean")
        variances = {"statistic": statistic, "df": len(a) + len(b) - 2, "p": p}
        yield row | {"test": f"{measure}_levene"} | variances


def paper_tests(runs: list[Run], pairs: list[Pair]) -> DataFrame:
    """paper_tests.csv. Episodes and switches are not independent, so these p are too small."""
    deltas = pool_deltas(runs)
    complete = {key: x.dropna() for key, x in recoveries(runs).items() if len(x.dropna())}
    tests = [(arm, arm, stage_tests(table, measure)) for (arm, measure), table in complete.items()]
    for a, b in [pair for pair in pairs if not why_unlike(*pair)]:
        if a.experiment == "domain":
            tests.append((a.arm, b.arm, delta_tests(deltas, a.arm, b.arm)))
        for (arm, measure), table in complete.items():
            if a.experiment == "task" and arm == a.arm and (b.arm, measure) in complete:
                tests.append((arm, b.arm, recovery_tests(table, complete[b.arm, measure], measure)))
    rows = [{"arm_a": a, "arm_b": b, "env_id": "all"} | row for a, b, own in tests for row in own]
    columns = "arm_a arm_b test env_id stage mean_a sd_a mean_b sd_b statistic df p"
    return DataFrame(rows, columns=columns.split())


def fair_returns(bins: DataFrame) -> DataFrame:
    """One arm's training returns in one environment, in windows that are fair to all its seeds.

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
                rows += [(start, step, *x) for x in zip(seeds, total / episodes, strict=True)]
                opened = step
                window = np.zeros_like(window)
    return DataFrame(rows, columns=["start", "step", "seed", "return"])


def training_curves(runs: list[Run]) -> DataFrame:
    """Each seed's training return: in 1,000-step bins, or in the thirds of each visit."""
    bins = []
    for run in runs:
        if "stages" in run.logs:
            bins.append(visit_stages(run))
        elif "summaries.json" in run.slim:
            table = gather([run], "curve", "return", "episodes", "length")
            if table.empty:  # a seed that ends no episode must still hold the others back
                table.loc[0] = [run.arm, run.seed, run.env_id, 1000, 0, 0, 0]
            step = np.minimum(table["step"], run.total)
            bins.append(table.assign(step=step, start=step - 1 - (step - 1) % run.steps[1]))
    groups = pd.concat(bins).groupby(["arm", "env_id"])
    return pd.concat(fair_returns(x).assign(arm=arm, env_id=env_id) for (arm, env_id), x in groups)


# ==== Draw ========================================================================================
# Okabe and Ito's colours, which survive colour blindness.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
MARKERS = "os^D"  # a new one after each eight arms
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
CAPTIONS = {
    "domains": "Return in the original look, the switched one, and looks that were never trained.",
    "sequence": "The mean return over all tasks. The grey lines are the switches.",
    "tasks": "The return on each task. A fall outside its grey visits is forgetting.",
    "effects": "What a visit to one task (a row) does to the return on each task (a column).",
    "sweep": "The score against each flag that varies. Grey joins arms that differ in it alone.",
    "heldout": "Return in environments that were never trained: higher generalises better.",
    "iqm": "All environments, scaled. Left: the mean of the middle half. Right: higher is better.",
    "metrics": "metrics.csv. Dormant or saturated units can mean a loss of the ability to learn.",
    "figure3": "The paper's Figure 3. Only a filled point above its open one is due to the switch.",
    "figure4": "The paper's Figure 4. Recovery is the return after a switch minus that before it. "
    "It subtracts one task's score from another's, so an agent that learns less varies less in it.",
}
METHODS = {"ewc": "EWC", "l2": "L2", "shrink_perturb": "shrink and perturb"}


def short(name: str) -> str:
    """An environment or an arm, as a figure or a table shows it."""
    name = {"all": "all tasks", **METHODS}.get(name, name)
    return re.sub(r"(?<!\S)MiniGrid-|-v0(?![^\s@])", "", name)


def styles_of(runs: list[Run]) -> dict[str, Row]:
    """An arm has one colour and one marker in all the figures of its experiment."""
    arms = [own[0].arm for own in arms_of(runs)]
    return {x: {"color": COLOURS[i % 8], "marker": MARKERS[i // 8 % 4]} for i, x in enumerate(arms)}


def student_interval(values: Series) -> tuple[float, float]:
    mean = values.mean()
    reach = values.std() / len(values) ** 0.5 * special.stdtrit(len(values) - 1, 0.975)
    return mean - reach, mean + reach


def facets(titles: Sequence[str], columns: int, height: float) -> tuple[Figure, list[Axes]]:
    """Lettered panels: a column wide if there is one, and else a page."""
    columns = min(columns, len(titles))
    panels = DataFrame({"panel": range(len(titles))})
    grid = sns.FacetGrid(panels, col="panel", col_wrap=columns, sharex=False, sharey=False)
    rows = math.ceil(len(titles) / columns)
    grid.figure.set_size_inches(PAGE if len(titles) > 1 else COLUMN, rows * height)
    grid.figure.set_layout_engine("constrained")
    for i, (ax, title) in enumerate(zip(grid.axes, titles, strict=True)):
        ax.set_title(textwrap.fill(title, 90 // max(columns, 2)))
        if len(titles) > 1:
            letter = chr(ord("A") + i % 26) * (i // 26 + 1)
            ax.annotate(letter, (0, 1), (-20, 6), "axes fraction", "offset points", weight="bold")
    return grid.figure, list(grid.axes)


def bands(ax: Axes, runs: list[Run], rows: DataFrame, y: str, label: str, **options: Any) -> None:
    """Each arm's mean over seeds against steps. The wide band of a few seeds may run off."""
    keys = [key for key in ("arm", "seed", "start", "step") if key in rows]
    rows = rows.groupby(keys, as_index=False)[y].mean().dropna()
    options = {"errorbar": student_interval, "err_kws": {"linewidth": 0}} | options
    for arm, own in rows.groupby("arm"):
        style = styles_of(runs)[arm] | {"markeredgewidth": 0, "linewidth": 1}
        size = 3 if own["step"].nunique() < 3 or style["marker"] != "o" else 0
        sns.lineplot(own, x="step", y=y, ax=ax, legend=False, markersize=size, **style, **options)
    ax.set(xlabel="environment steps", ylabel=label)
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    if y == "return":
        return_axis(ax, rows[y])


def return_axis(ax: Axes, returns: Series) -> None:
    low = min([0, *returns])
    high = max([0.1, *returns])
    ax.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))


def with_legend(figure: Figure, runs: list[Run], rows: DataFrame, title: str) -> Figure:
    """Below the panels: what the bands are, and how many seeds each arm has in `rows`."""
    width, height = figure.get_size_inches()
    characters = int(14 * width)
    lines = []
    labels = []
    for arm in [arm for arm in styles_of(runs) if arm in set(rows["arm"])]:
        seeds = rows[rows["arm"] == arm].groupby("env_id")["seed"].nunique()
        number = "-".join(map(str, sorted({seeds.min(), seeds.max()})))
        lines.append(Line2D([], [], markersize=3, **styles_of(runs)[arm]))
        label = f" {short(arm)} ({number} seed{'' if number == '1' else 's'})"  # a first _ hides
        labels.append(textwrap.fill(label, characters - 7))
    if labels:
        columns = max(1, characters // (max(map(len, labels)) + 6))
        options = {"ncols": columns, "title": textwrap.fill(title, characters), "frameon": False}
        legend = figure.legend(lines, labels, loc="outside lower center", borderpad=0, **options)
        figure.set_figheight(height + legend.get_window_extent().height / figure.dpi)
    return figure


def by_stage(ax: Axes, runs: list[Run], arm: str, table: DataFrame, is_open: bool = False) -> None:
    """One arm's `mean` and `sd` in the three stages."""
    styles = styles_of(runs)
    rank = list(styles).index(arm) - (len(styles) - 1) / 2
    places = np.arange(3) + (rank + 0.4 * is_open) * 0.7 / len(styles)
    table = table.reindex(STAGES)[["mean", "sd"]].astype(float)
    style: Row = styles[arm] | {"markerfacecolor": "white" if is_open else None, "markersize": 3.5}
    ax.errorbar(places, table["mean"], table["sd"], linestyle="", elinewidth=0.9, **style)
    ax.set(xticks=range(3), xticklabels=STAGES, xlabel="stage", xlim=(-0.5, 2.5))


def tasks_of(runs: list[Run]) -> list[str]:
    return list(dict.fromkeys(task for run in runs for task in run.cycle))


def domains_figure(runs: list[Run], evals: DataFrame) -> Figure:
    conditions = list(product(sorted(set(evals["env_id"])), DOMAINS))
    figure, axes = facets([f"{short(env_id)}, {domain}" for env_id, domain in conditions], 3, 1.7)
    for ax, (env_id, domain) in zip(axes, conditions, strict=True):
        rows = evals[evals["env_id"] == env_id]
        bands(ax, runs, rows[rows["domain"] == domain], "return", "evaluation return")
        return_axis(ax, rows["return"])  # one scale for a row of panels
    return with_legend(figure, runs, evals, INTERVALS)


def overall(run: Run) -> DataFrame:
    """The rows whose mean at a step is the run's return over its tasks."""
    if not run.is_stream:
        return gather([run], "evals")
    means = DataFrame(surveyed(run, "return").items(), columns=["step", "return"])
    return means.assign(arm=run.arm, seed=run.seed, env_id="all")


def sequence_figure(runs: list[Run], width: float) -> Figure:
    figure, (ax,) = facets([""], 1, 2)
    figure.set_figwidth(width)
    longest = max(runs, key=lambda run: (len(run.tasks), run.total))
    alike = [run for run in runs if set(run.cycle) == set(longest.cycle) and "evals" in run.logs]
    evals = pd.concat(map(overall, alike))
    label = "return on the tasks met" if longest.is_stream else "mean return over the tasks"
    bands(ax, runs, evals, "return", label)
    for visit in visits_of(longest)[1:]:
        ax.axvline(longest.steps[visit.start], color="0.85", linewidth=0.6, zorder=0)
    ax.margins(x=0)
    return with_legend(figure, runs, evals, INTERVALS)


def tasks_figure(runs: list[Run], evals: DataFrame) -> Figure:
    longest = max(runs, key=lambda run: run.total)
    columns = 1 if len(visits_of(longest)) > 20 else 3
    figure, axes = facets([short(task) for task in tasks_of(runs)], columns, 1.5)
    has_one_schedule = len({(tuple(run.cycle), run.steps[1]) for run in runs}) == 1
    for ax, task in zip(axes, tasks_of(runs), strict=True):
        bands(ax, runs, evals[evals["env_id"] == task], "return", "evaluation return")
        ax.margins(x=0.01)
        for trained, start, end in visits_of(longest):
            if trained == task and has_one_schedule:
                ax.axvspan(longest.steps[start], longest.steps[end], color="0.9", lw=0, zorder=0)
    key = f"{INTERVALS}. Grey: the task is being trained" if has_one_schedule else INTERVALS
    return with_legend(figure, runs, evals, key)


def effects_figure(runs: list[Run], effects: DataFrame) -> Figure:
    tasks = tasks_of(runs)
    numbered = [f"{short(task)} ({i})" for i, task in enumerate(tasks, start=1)]
    means = effects.pivot_table("change", ["arm", "trained"], "env_id")
    limit = max(means.abs().max(axis=None), 0.1)
    arms = [arm for arm in styles_of(runs) if arm in means.index]
    columns = 3 if len(tasks) < 6 else 1
    figure, axes = facets([short(arm) for arm in arms], columns, 0.8 + 0.2 * len(tasks))
    for i, (ax, arm) in enumerate(zip(axes, arms, strict=True)):
        table = means.loc[arm].reindex(index=tasks, columns=tasks).astype(float)
        colours = {"cmap": "PRGn", "vmin": -limit, "vmax": limit, "cbar": False}
        sns.heatmap(table, ax=ax, annot=True, fmt="z.2f", annot_kws={"size": 6}, **colours)
        ax.set(xlabel="change in return on", ylabel="" if i % columns else "over a visit to")
        middles = np.arange(len(tasks)) + 0.5
        ax.set_xticks(middles, map(str, range(1, len(tasks) + 1)), rotation=0)
        ax.set_yticks(middles, [""] * len(tasks) if i % columns else numbered, rotation=0)
    return figure


def panel_figure(runs: list[Run], rows: DataFrame, y: str, label: str) -> Figure:
    """A panel for each `title` in the rows."""
    figure, axes = facets(sorted(set(rows["title"])), 3, 1.8)
    for ax, (_, own) in zip(axes, rows.groupby("title"), strict=True):
        bands(ax, runs, own, y, label)
    return with_legend(figure, runs, rows, INTERVALS)


def iqm_figure(runs: list[Run], evals: DataFrame, headline: DataFrame) -> Figure:
    evals = normalised(evals[evals["domain"] == "original"], "return", headline)
    levels = DataFrame({"x": np.linspace(0, 1, 101)})
    above = normalised(headline, "value", headline).merge(levels, how="cross")
    above["value"] = (above["value"] > above["x"]).astype(float)

    figure, (left, right) = facets(["interquartile mean", "performance profile"], 2, 2)
    for ax, rows, trim in [(left, evals.assign(x=evals["step"]).dropna(), 0.25), (right, above, 0)]:
        for arm, own in rows.groupby("arm"):
            curve = bootstrap(own, runs[0].experiment == "task", trim, draws=2000)
            colour = styles_of(runs)[arm]["color"]
            ax.plot(curve["mean"], color=colour, linewidth=1)
            ax.fill_between(curve.index, curve["low"], curve["high"], color=colour, alpha=0.2, lw=0)
    left.set(xlabel="environment steps", ylabel="scaled return")
    left.xaxis.set_major_formatter(EngFormatter(sep=""))
    right.set(xlabel=f"scaled {METRICS[headline['metric'].iloc[0]]}", ylabel="share above it")
    return with_legend(figure, runs, headline, "Bands: 95% bootstrap interval over seeds")


def sweep_rows(runs: list[Run], primary: Sequence[str]) -> DataFrame:
    """The scores of arms of one exp_name, once for each flag that varies among them."""
    tables = [DataFrame(columns=["env_id", "metric"])]
    for namesakes in grouped(runs, lambda run: run.settings["exp_name"]).values():
        for flag in set(varying_settings(namesakes)) - {"script", "files", "task"}:
            for own in grouped(namesakes, lambda run: run.name).values():
                family = json.dumps(own[0].settings | {flag: None}, sort_keys=True)
                marks = {"flag": flag, "tick": show_setting(own[0], flag), "family": family}
                tables.append(score_runs(own).assign(**marks))
    table = pd.concat(tables[1:] or tables)
    is_overall = (table["env_id"] == "all") | (runs[0].experiment == "domain")
    return table[table["metric"].isin([*HEADLINES, *primary]) & is_overall]


def sweep_figure(runs: list[Run], rows: DataFrame) -> Figure:
    panels = rows.groupby(["metric", "env_id", "flag"])
    figure, axes = facets([short(env_id) for (_, env_id, _), _ in panels], 2, 1.8)
    for ax, ((metric, _, flag), own) in zip(axes, panels, strict=True):
        ticks = own["tick"].drop_duplicates()
        ticks = ticks.iloc[pd.to_numeric(ticks, errors="coerce").to_numpy().argsort()].tolist()
        family, families = pd.factorize(own["family"])
        shift = 0.4 * ((family + 0.5) / len(families) - 0.5)
        own = own.assign(x=own["tick"].map(ticks.index) + shift).reset_index()
        common = {"x": "x", "y": "value", "ax": ax, "legend": False}
        sns.lineplot(own, style="family", dashes=False, color="0.75", errorbar=None, **common)
        for arm, seeds in own.groupby("arm"):
            style = styles_of(runs)[arm] | {"markersize": 4, "err_style": "bars"}
            sns.lineplot(seeds, errorbar=student_interval, **style, **common)
        ax.set_xticks(range(len(ticks)), [textwrap.fill(x, 36 // len(ticks) + 4) for x in ticks])
        ax.set(xlabel="--" + flag.replace("_", "-"), xlim=(-0.5, len(ticks) - 0.5))
        ax.set_ylabel(textwrap.fill(METRICS.get(metric, metric), 24))
    return with_legend(figure, runs, rows, INTERVALS)


def figure3(runs: list[Run], papers: list[Run]) -> Figure:
    env_ids = sorted({run.env_id for run in papers})
    curves = training_curves(papers).drop(columns="start")
    deltas = pool_deltas(papers).set_index("stage")
    figure, axes = facets(2 * [short(env_id) for env_id in env_ids], len(env_ids), 1.8)
    for env_id, top, bottom in zip(env_ids, axes, axes[len(env_ids) :], strict=False):
        rows = curves[curves["env_id"] == env_id]
        bands(top, runs, rows, "return", "training return", errorbar=("pi", 100))
        for (arm, pairs), table in deltas[deltas["env_id"] == env_id].groupby(["arm", "pairs"]):
            by_stage(bottom, runs, arm, table, is_open=pairs == "same")
        bottom.set(xlabel="stage", ylabel="|change in return|")
    key = "Bands: worst to best seed. Bars: SD. Filled: across a switch. Open: within a domain"
    return with_legend(figure, runs, gather(papers, "curve"), key)


def figure4(runs: list[Run], papers: list[Run]) -> Figure:
    tasks = tasks_of(papers)
    curves = training_curves(papers)
    titles = [*map(short, tasks), "mean over seeds", "max over seeds"]
    figure, axes = facets(titles, 1, 1.3)
    grid = figure.add_gridspec(len(tasks) + 1, 2)
    for i, (ax, task) in enumerate(zip(axes, tasks, strict=False)):
        ax.set_subplotspec(grid[i, :])
        rows = curves[curves["env_id"] == task]
        bands(ax, runs, rows, "return", "training return", style="start", dashes=False)
        ax.set(xlabel="steps on this task", xlim=(0, None))

    lower = dict(zip(["recovery_mean", "recovery_max"], axes[-2:], strict=True))
    for i, ax in enumerate(lower.values()):
        ax.set_subplotspec(grid[-1, i])
        ax.set(xlabel="stage", ylabel="recovery")
    for (arm, measure), table in recoveries(papers).items():
        by_stage(lower[measure], runs, arm, moments(table.dropna()))
    key = "Bands: 95% interval over seeds. Points: mean and SD over switches"
    return with_legend(figure, runs, gather(papers, "stages"), key)


def figures(runs: list[Run], args: Args) -> Iterator[tuple[str, Figure]]:
    """Those of one experiment that say something, with the ones that bear on the verdicts first."""
    kind = runs[0].experiment
    switching = [run for run in runs if run.is_sequence]
    if any("evals" in run.logs and len(run.tasks) > 1 for run in runs):
        yield "sequence", sequence_figure(runs, COLUMN if args.width == "column" else PAGE)
    if len(evals := gather([x for x in runs if not (x.is_stream and x.is_sequence)], "evals")):
        yield f"{kind}s", (domains_figure if kind == "domain" else tasks_figure)(runs, evals)
    if len(effects := task_effects(runs)):
        yield "effects", effects_figure(switching, effects)
    if len(swept := sweep_rows(runs, args.primary or PRIMARY)):
        yield f"{kind}_sweep", sweep_figure(runs, swept)

    if len(rows := gather(runs, "heldout", "domain").query("domain == 'original'")):
        rows["title"] = (rows["env_id"] + " after " + rows["trained"].map(short)).map(short)
        yield f"{kind}_heldout", panel_figure(runs, rows, "return", "held-out return")
    if len(headline := headline_scores(runs)):
        yield f"{kind}_iqm", iqm_figure(runs, evals[evals["arm"].isin(headline["arm"])], headline)
    rows = gather(runs, "metrics", "name").dropna()
    if rows["arm"].nunique() > 1 or set(rows["name"]) - {"dormant", "saturated", "weight_norm"}:
        rows["title"] = rows["env_id"].map(short) + ": " + rows["name"]
        yield f"{kind}_metrics", panel_figure(runs, rows, "value", "value")
    papers = [run for run in runs if is_the_papers(run) or args.paper and not run.is_imported]
    if any("curve" in run.logs for run in papers):
        name, make = ("figure3", figure3) if kind == "domain" else ("figure4", figure4)
        yield name, make(runs, papers)


def draw(runs: list[Run], args: Args) -> dict[str, bytes]:
    """Each figure as a PNG and a PDF file."""
    files = {}
    with plt.rc_context(PRINT_STYLE):
        for own in grouped(runs, lambda run: run.experiment).values():
            for name, figure in figures(own, args):
                for kind, metadata in {"png": None, "pdf": {"CreationDate": None}}.items():
                    file = io.BytesIO()
                    figure.savefig(file, format=kind, dpi=200, metadata=metadata)
                    figure.set_layout_engine("none")  # the PDF keeps that layout, which saves time
                    files[f"{name}.{kind}"] = file.getvalue()
                figure.clear()
                plt.close(figure)
    return files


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
TERMS = """An arm is the runs of one script with one set of flags. The return is an episode's total
reward, and "late" means the last third of training. A look is the labels under which objects are
shown. A visit is a stretch of training on one task, and a cycle visits each task once."""
RULE = """The difference is the first arm's mean over seeds minus the second's. Its interval is
wide enough that all of a pair's intervals hold together 95 times in 100. Two arms **differ** if it
leaves out 0. They are **equivalent** if it lies within ±{margin:g} and each has 20 seeds or more.
Otherwise the runs leave the question **undecided**."""
SCORES = """Mean ± SD over seeds. **Bold** is the best arm, and *italics* are those that these seeds
cannot tell from it. An agent that learns nothing also loses and forgets nothing."""
SEQUENCE = """Means over the tasks, marked as the scores are. Forward transfer is 0 if a task is
learned as fast as it is alone, and 1 if it is solved from the start; a stream's is in success.
An arm stores its weights and buffers. Minutes are of CPU time."""
TOLD = ["nothing", "the switches", "the task, in training", "the task, in tests too"]
SPREAD = "A p below 0.05 (Brown-Forsythe's) says that the two SDs differ. It takes about ten seeds."
BEST = "\x01"  # these begin a cell that is to be marked
TIED = "\x02"
IQM = """The mean of the middle half of an arm's returns over environments and seeds, with a 95%
bootstrap interval. Each environment is scaled so that the best run's score there is 1."""
PAPER = """`paper_tests.csv` has the paper's own tests. They pool episodes or switches, which are
not independent, so their p values overstate the evidence."""
MANIFEST = ".written"  # the hash of each file of ours in --out


def number(value: float, sign: str = "") -> str:
    """Three decimals, or three digits of a user's metric that is too small or large for that."""
    if pd.isna(value):
        return "-"
    is_plain = abs(value) < 1e-12 or 1e-5 <= abs(value) < 1e5
    return format(value, f"{sign}z.3f" if is_plain else f"{sign}.3g")


def within(value: float, low: float, high: float, sign: str = "") -> str:
    interval = f" ({number(low, sign)} to {number(high, sign)})" if pd.notna(low) else ""
    return number(value, sign) + interval


def mean_and_sd(values: Series) -> str:
    return number(values.mean()) + (f" ± {number(values.std())}" if len(values) > 1 else "")


def versus(row: Row, name: str) -> str:
    return f"{number(row[name + '_a'])} vs {number(row[name + '_b'])}"


def verdict_in_words(row: Row, margin: float) -> str:
    seeds = min(row["n_a"], row["n_b"])
    reach = max(-row["verdict_low"], row["verdict_high"])
    is_small = row["metric"] in HAS_MARGIN and reach < margin
    if row["verdict"] == "differs":
        words = "differs: higher" if row["difference"] > 0 else "differs: lower"
        return f"{words}, but by less than {margin:g}" if is_small else words
    if row["verdict"] == "equivalent":
        return "equivalent"
    if pd.isna(row["p"]):
        return "undecided: " + ("one seed is too few" if seeds == 1 else "no score varies")
    return f"undecided: a tie takes {SEEDS_FOR_A_TIE} seeds" if is_small else "undecided"


def verdict_tables(comparisons: DataFrame, margin: float) -> tuple[DataFrame, DataFrame]:
    """The verdicts, and the spread between seeds in the same rows."""
    verdicts = []
    spreads = []
    for row in comparisons[comparisons["primary"]].to_dict("records"):
        cells = {"Arms": f"{short(row['arm_a'])} vs {short(row['arm_b'])}"}
        cells["Where"] = short(row["env_id"])
        cells["Measure"] = METRICS.get(row["metric"], row["metric"])
        found = {"Seeds": f"{row['n_a']}, {row['n_b']}", "Scores": versus(row, "mean")}
        interval = (row["verdict_low"], row["verdict_high"])
        found["Difference"] = within(row["difference"], *interval, sign="+")
        verdicts.append(cells | found | {"Verdict": verdict_in_words(row, margin)})
        spread = {"Worst seed": versus(row, "worst"), "SD": versus(row, "sd")}
        spreads.append(cells | spread | {"p": number(row["spread_p"])})
    return DataFrame(verdicts), DataFrame(spreads)


def marked(values: Series, metric: str, rivals: list[Series]) -> str:
    """One arm's cell. It ties with the best if Welch's test, corrected for the rivals, says so."""
    sign = -1 if metric.endswith(LOWER_IS_BETTER) else 1
    best = max(rivals, key=lambda other: sign * other.mean())
    if metric not in METRICS or not varies([other.mean() for other in rivals]):
        return mean_and_sd(values)
    low, high, _ = welch(values.to_numpy(), best.to_numpy(), ALPHA / (len(rivals) - 1))
    mark = BEST if values.mean() == best.mean() else "" if low > 0 or high < 0 else TIED
    return mark + mean_and_sd(values)


def arm_rows(runs: list[Run], scores: DataFrame, columns: dict[str, str]) -> list[Row]:
    """A row for each arm that has scores in one place: the best first, unless --arm orders them."""
    groups = dict(list(scores.groupby(["arm", "metric"])["value"]))
    arms = [own for own in arms_of(runs) if any((own[0].arm, x) in groups for x in columns)]
    lead = next((x for x in columns if x in set(scores["metric"])), "")
    means = scores[scores["metric"] == lead].groupby("arm")["value"].mean()
    arms.sort(key=lambda own: (own[0].rank, -means.get(own[0].arm, -math.inf)))

    rows = []
    for own in arms:
        row = {"Arm": short(own[0].arm)}
        if any(other[0].timetables != own[0].timetables for other in arms):
            extents = {f"{x.total:,} steps on {', '.join(map(short, x.tasks))}" for x in own}
            row["Trained on"] = "; ".join(sorted(extents))
        row["Seeds"] = str(scores.loc[scores["arm"] == own[0].arm, "seed"].nunique())
        for metric in [metric for metric in columns if (own[0].arm, metric) in groups]:
            alike = [x[0].arm for x in arms if not why_unlike(own[0], x[0], metric)]
            rivals = [groups[arm, metric] for arm in alike if (arm, metric) in groups]
            row[columns[metric]] = marked(groups[own[0].arm, metric], metric, rivals)
        rows.append(row | {"Minutes": f"{Series([run.minutes for run in own]).mean():.1f}"})
    return rows


def score_table(runs: list[Run], primary: Sequence[str]) -> DataFrame:
    """A row for each environment and arm, a column for each of the main measures."""
    shown = [*HEADLINES, "final_return", "final_performance", *PRIMARY, *primary, "heldout_return"]
    columns = {metric: METRICS.get(metric, f"logged {metric}") for metric in shown}
    rows = []
    for env_id, scores in score_runs(runs).groupby("env_id"):
        if env_id != "all" or any(run.is_sequence for run in runs):  # or it repeats the one task
            rows += [{"Where": short(env_id)} | row for row in arm_rows(runs, scores, columns)]
    return DataFrame(rows).drop(columns="Minutes", errors="ignore").fillna("-")


def needs_of(run: Run) -> Row:
    """What a method keeps, and the most that its script's docstring says it is told."""
    told = ["nothing", *run.config.get("told", [])]
    most = max(told, key=lambda words: TOLD.index(words) if words in TOLD else len(TOLD))
    if run.config.get("release") == "edited" and most != TOLD[-1]:
        most = f"{most}, at least" if len(told) > 1 else "-"
    stored = f"{run.config['stored']:,} B" if "stored" in run.config else "-"
    return {"Stores": stored, "Told": most if "told" in run.config else "-"}


def sequence_table(runs: list[Run]) -> DataFrame:
    """A row for each arm over all its tasks, and one for each set of references."""
    runs = [run for run in runs if run.is_sequence]
    transfer = "success_forward_transfer" if runs[0].is_stream else "forward_transfer"
    columns = {"lifetime_return": "Lifetime return", "final_performance": "Final return"}
    columns |= {"success_final_performance": "Final success", "forgetting": "Forgetting"}
    columns |= {transfer: "Forward transfer"}
    rows = arm_rows(runs, score_runs(runs).query("env_id == 'all'"), columns)
    needs = {short(run.arm): needs_of(run) for run in runs}
    rows = [row | needs[row["Arm"]] for row in rows]

    whole = [run.references for run in runs if set(run.references) == set(run.cycle)]
    for references in {frozenset(x[0].name for x in own.values()): own for own in whole}.values():
        alone = [run for group in references.values() for run in group]
        scores = score_runs(alone).query("env_id != 'all' and metric.str.contains('final_perf')")
        seeds = scores.pivot_table("value", ["metric", "seed"], "env_id").dropna().mean(axis=1)
        row = {columns[name]: mean_and_sd(values) for name, values in seeds.groupby("metric")}
        name = f"{alone[0].settings['exp_name']}: each task by itself"
        rows.append({"Arm": name, "Seeds": str(len(seeds) // 2)} | row)
    table = DataFrame(rows, dtype=object).replace({"Minutes": {"nan": "-"}}).fillna("-")
    last = [*columns.values(), "Stores", "Told", "Minutes"]
    return table[sorted(table, key=lambda name: last.index(name) if name in last else -1)]


def iqm_table(runs: list[Run]) -> DataFrame:
    rows = []
    for experiment, own in grouped(runs, lambda run: run.experiment).items():
        headline = headline_scores(own)
        for arm, table in normalised(headline, "value", headline).assign(x=0).groupby("arm"):
            low, mean, high = bootstrap(table, experiment == "task", 0.25, 20_000).loc[0]
            environments = str(table["env_id"].nunique())
            rows.append((experiment, short(arm), environments, within(mean, low, high)))
    return DataFrame(rows, columns=["Switch", "Arm", "Environments", "Scaled return"])


def pair_notes(pairs: list[Pair], comparisons: DataFrame) -> Iterator[str]:
    """Why two arms have no verdict, and what else sets them apart."""
    judged = comparisons[comparisons["primary"]].groupby(["experiment", "arm_a", "arm_b"]).groups
    for a, b in pairs:
        if (a.experiment, a.arm, b.arm) not in judged:
            reason = why_unlike(a, b) or "they share no primary measure in any environment"
            yield f"{a.arm} and {b.arm} get no verdict: {reason}."
        elif reason := why_unlike(a, b):
            yield f"{a.arm} and {b.arm} lack some verdicts: {reason}."
        shared = (a.settings.keys() & b.settings.keys() | {"files"}) - {"exp_name", "script"}
        keys = [key for key in varying_settings([a, b]) if key in shared]  # a CNN has no --graph
        if others := [f"{x} ({show_setting(a, x)} against {show_setting(b, x)})" for x in keys]:
            yield f"{a.arm} and {b.arm} differ in {', '.join(others)}."
    if not pairs:
        yield "No two arms share an experiment and its tasks, so none are compared."


def reference_notes(runs: list[Run]) -> Iterator[str]:
    """Which runs forward transfer rests on, and who lacks it though others have it."""
    if references := sorted({run.arm for run in runs if run.is_reference}):
        use = "are the references for forward transfer, and get no verdict against different tasks"
        yield f"These arms train one task, so they {use}: {'; '.join(references)}."
        lacking = {run.arm for run in runs if run.is_sequence and not run.references}
        for arm in sorted(lacking):
            yield f"{arm} has no forward transfer: no single arm on one task has its settings."


def pretraining(config: dict[str, Any]) -> int:
    source = config.get("source")
    return source["step"] + pretraining(source) if source else 0


def run_notes(runs: list[Run], papers: Sequence[Run] = ()) -> Iterator[str]:
    """What was pooled, and what the runs lack."""
    for (arm, _, seed), own in grouped(runs, lambda x: (x.name, x.env_id, x.seed)).items():
        if len(own) > 1:
            finals = [x.logs["evals"].groupby("step")["return"].mean().iloc[-1] for x in own]
            listed = ", ".join(f"{x.path} ({y:.3f})" for x, y in zip(own, finals, strict=True))
            yield f"Runs of seed {seed} of {arm} differ, and count as their mean: {listed}."

    for arm, own in grouped([x for x in runs if x.config.get("source")], lambda x: x.arm).items():
        steps = " or ".join(f"{n:,}" for n in sorted({pretraining(run.config) for run in own}))
        yield f"{arm} starts from weights with {steps} steps of pretraining, which no curve shows."

    setups = [{"precision": x.config.get("precision")} | x.config.get("versions", {}) for x in runs]
    for name, values in DataFrame(setups, dtype=object).items():
        if len(counts := values.str.split("+").str[0].value_counts()) > 1:
            listed = ", ".join(f"{value} in {n}" for value, n in sorted(counts.items()))
            yield f"The runs differ in {name}, which can change their course: {listed}."

    gaps = defaultdict(list)
    for run in runs:
        who = f"{run.arm}, seed {run.seed}"
        if "evals" not in run.logs:
            gaps["No evaluations, so curves but no scores"].append(who)
        missing = {metric for _, metric, value in run.scores if pd.isna(value)}
        for metric in missing - {f"success_{metric}" for metric in missing}:
            lack = "runs on each task alone" if "forward_transfer" in metric else "evaluations"
            gaps[f"No {metric}, for want of {lack} or of finite values"].append(who)
        if "summaries.json" not in run.slim and (run.is_cut or run in papers):
            lack = "Rows are missing from" if run.is_cut else "No"
            gaps[f"{lack} episodes.csv, so not in the paper's figures and tests"].append(who)
    yield from (f"{gap}: {'; '.join(names)}." for gap, names in sorted(gaps.items()))

    for (arm, measure), table in recoveries(list(papers)).items():
        if measure == "recovery_mean" and (empty := len(table) - len(table.dropna())):
            yield f"Recovery leaves out {empty} of {arm}'s {len(table)} switches: a stage is empty."


def escape_markdown(text: str) -> str:
    anywhere = r"[\\`*\[\]<>|$~&#]"
    emphasis = r"(?<![^\W_])_|_(?![^\W_])"  # an underscore inside a word is harmless
    text = re.sub(f"{anywhere}|{emphasis}", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"^([-+](?= ))|^(\d+)([.)](?= ))", r"\2\\\1\3", text)  # these start a list


def cells_of(table: DataFrame, escape: Callable[[str], str], best: str, tied: str) -> DataFrame:
    def cell(text: str) -> str:
        form = {BEST: best, TIED: tied}.get(text[:1], "%s")
        return form % escape(" ".join(text.lstrip(BEST + TIED).split()))

    return table.map(cell).rename(columns=cell)


def markdown_table(table: DataFrame) -> str:
    cells = cells_of(table, escape_markdown, "**%s**", "*%s*")
    return cells.to_markdown(index=False, disable_numparse=True)


def latex_table(table: DataFrame) -> bytes:
    """A tabular that needs no package."""

    def escape(text: str) -> str:
        return re.sub(r"(?<![\w-])-(?=\d)", "$-$", text.translate(str.maketrans(LATEX)))

    text = cells_of(table, escape, r"\textbf{%s}", r"\emph{%s}").to_latex(index=False, escape=False)
    return re.sub(r"(?m)^\\(top|mid|bottom)rule$", r"\\hline", text).encode()


def csv_file(table: DataFrame) -> bytes:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    harmless = table.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    return harmless.to_csv(index=False, float_format="%.12g", lineterminator="\n").encode()


def make_report(args: Args, runs: list[Run], left_out: list[LeftOut]) -> tuple[dict, str]:
    """The content of each file, and what to print."""
    pairs = arm_pairs(runs, args.baseline)
    compared = compare(runs, pairs, args.primary, args.margin)
    papers = [run for run in runs if is_the_papers(run) or args.paper and not run.is_imported]
    tables = {"scores": score_runs(runs), "comparisons": compared[COMPARISON_COLUMNS]}
    tables |= {"paper_tests": paper_tests(papers, pairs), "effects": task_effects(runs)}
    files = {f"{name}.csv": csv_file(table) for name, table in tables.items() if len(table)}

    def section(name: str, title: str, table: DataFrame, note: str) -> list[str]:
        if table.empty:
            return []
        files[f"{name}.tex"] = latex_table(table)
        return [f"## {title}", markdown_table(table), note]

    verdicts, spreads = verdict_tables(compared, args.margin)
    lead = section("comparisons", "Verdicts", verdicts, RULE.format(margin=args.margin))
    if any(run.is_sequence and not is_the_papers(run) or run.references for run in runs):
        lead = section("sequence", "The sequence", sequence_table(runs), SEQUENCE) + lead
    scored = []
    for kind, own in grouped(runs, lambda run: run.experiment).items():
        table = score_table(own, args.primary)
        scored += section(f"{kind}_scores", f"Scores: {kind} switch", table, SCORES)
    notes = [*pair_notes(pairs, compared), *reference_notes(runs), *run_notes(runs, papers)]
    notes += [f"Every run is scored as if it had ended at step {args.until}."] if args.until else []
    remarks = [*notes, *(f"Left out: {path}: {reason}" for path, reason in left_out)]

    parts = ["# Report", *(lead or scored), TERMS]
    if remarks:
        parts += ["## Notes", "\n".join(f"- {escape_markdown(line)}" for line in remarks)]
    parts.append("## Figures")
    references = {run.cycle[0] for run in runs if run.is_reference}  # and arms beside them
    shown = [x for x in runs if x.is_sequence or x.env_id != "all" or x.cycle[0] not in references]
    for name, content in draw(shown, args).items():
        files[name] = content
        if name.endswith(".png"):
            parts += [f"![{name[:-4]}]({name})", CAPTIONS[name[:-4].rpartition("_")[2]]]
    parts += scored if lead else []
    parts += section("spread", "Spread between seeds", spreads, SPREAD)
    parts += section("iqm", "Over all environments", iqm_table(shown), IQM)
    parts += [PAPER] if "paper_tests.csv" in files else []
    files["report.md"] = ("\n\n".join(parts) + "\n").encode()
    return files, "\n\n".join([*(lead or scored)[1::3], "\n".join(notes)]).strip()


def write_report(out: Path, files: dict[str, bytes]) -> None:
    """Only whole files replace the earlier report, and a file that we did not write is kept."""
    out.mkdir(parents=True, exist_ok=True)
    manifest = out / MANIFEST
    earlier = manifest.read_text("utf-8", "replace") if manifest.exists() else ""
    ours = {x for x in out.iterdir() if f" {x.name}\n" in earlier and x.is_file()}
    ours = {x for x in ours if f"{digest(x.read_bytes())} {x.name}\n" in earlier}
    hashes = "".join(f"{digest(content)} {name}\n" for name, content in files.items())

    with tempfile.TemporaryDirectory(dir=out) as scratch:
        for name, content in (files | {MANIFEST: hashes.encode()}).items():
            write_to_disk(Path(scratch, name), content)

        kept = next(out / f"kept-{n}" for n in count(1) if not (out / f"kept-{n}").exists())
        for path in [out / name for name in files]:
            if os.path.lexists(path) and path not in ours:
                kept.mkdir(exist_ok=True)
                path.rename(kept / path.name)
                print(f"{path} is not as analyze.py wrote it, so it is now in {kept}")
        for name in [*files, MANIFEST]:
            Path(scratch, name).replace(out / name)
    for path in ours:
        if path.name not in files:
            path.unlink()


# ==== From Python, and from the command line ======================================================
def open_runs(args: Args, say: Callable[[str], None]) -> tuple[list[Run], list[Run], list[LeftOut]]:
    """The runs of the chosen arms, all that were read, and those that were left out."""
    found, left_out = read_runs([*args.paths, *args.beside], args.until)
    for run in found:
        run.is_beside = any(Path(run.path).is_relative_to(x.expanduser()) for x in args.beside)
    name_arms(found, args.pool if found else ())
    runs = without_repeats(found, left_out)
    for path, reason in left_out:
        say(f"left out {path}: {reason}")
    if not runs:
        raise ValueError(f"no finished run in {', '.join(map(str, args.paths)) or 'any PATH'}")
    link_references(runs)
    return label_arms(runs, args.label, args.arm), found, left_out


def load(*paths: Any, pool: Sequence[str] = (), until: int | None = None) -> list[Run]:
    """The runs in folders and zips, in arms. A warning names each that is left out or averaged."""
    pooled = (pool,) if isinstance(pool, str) else tuple(pool)
    runs, _, _ = open_runs(Args(list(paths), pool=pooled, until=until), warnings.warn)
    for note in run_notes(runs):
        warnings.warn(note, stacklevel=2)
    return runs


def evaluations(*paths: str | Path, **options: Any) -> DataFrame:
    """Every row of every evals.csv, with its `arm` and `seed`. The options are those of `load`."""
    return gather(load(*paths, **options), "evals").drop(columns="trained", errors="ignore")


def scores(*paths: str | Path, **options: Any) -> DataFrame:
    """The table of scores.csv. The options are those of `load`."""
    return score_runs(load(*paths, **options))


def comparisons(
    *paths: str | Path,
    baseline: str | None = None,
    primary: Sequence[str] = (),
    margin: float = MARGIN,
    **options: Any,
) -> DataFrame:
    """The table of comparisons.csv. Further options are those of `load`."""
    runs = load(*paths, **options)
    pairs = arm_pairs(runs, [baseline] if baseline else [])
    metrics = [primary] if isinstance(primary, str) else primary
    return compare(runs, pairs, metrics, margin)[COMPARISON_COLUMNS]


def analyze(args: Args) -> None:
    if args.pack and (args.pack.suffix.lower() != ".zip" or args.until):
        raise ValueError("--pack needs a name that ends in .zip, and whole runs: no --until")
    if args.until is not None and args.until < 1:
        raise ValueError("--until must be 1 or more")
    runs, found, left_out = open_runs(args, print)
    files, summary = make_report(args, runs, left_out)
    if args.pack:
        pack(found, args.pack.expanduser())
    write_report(args.out.expanduser(), files)
    print(summary, f"report: {args.out.expanduser() / 'report.md'}", sep="\n")


def main() -> None:
    args = tyro.cli(Args, description=(__doc__ or "").partition("\n\n")[0])
    plt.switch_backend("agg")
    try:
        analyze(args)
    except (ValueError, *READ_ERRORS) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
