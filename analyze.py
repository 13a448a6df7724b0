"""From run folders to a report that says which methods differ, counting each seed once.

    python analyze.py runs/

That writes report.md, figures, LaTeX tables and CSV files to report/. An "arm" is the runs of one
script with one set of flags. In Python, `evaluations`, `scores` and `comparisons` give data frames.
"""

import hashlib
import io
import json
import os
import re
import sys
import textwrap
import warnings
import zipfile
import zlib
from collections import Counter, defaultdict, namedtuple
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import count, pairwise, product
from math import ceil, inf, nan
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import tyro
from matplotlib.pyplot import Axes, Figure, Line2D
from matplotlib.ticker import EngFormatter
from pandas import DataFrame, Series
from scipy import special, stats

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
    """more runs, which stand in the tables and may be baselines, but get no verdict themselves"""
    primary: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """a metric that gets a verdict, in place of the usual ones; may be repeated"""
    column: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """a metric for the table of scores, in place of the usual ones; may be repeated"""
    margin: float = MARGIN
    """arms are equivalent if they are shown to be closer than this, in units of return"""
    label: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """ARM=TEXT, an arm's name in every figure, table and file; may be repeated"""
    pool: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """join arms that differ only in this flag, or in script, files or task; may be repeated"""
    until: int | None = None
    """score every run as if it had ended at this step"""
    width: Literal["column", "page"] = "column"
    """of the figure that shows the mean return over a sequence of tasks"""
    paper: bool = False
    """make the paper's Figures 3 and 4 and its tests, even for tasks that it does not use"""
    pack: Path | None = None
    """also write the runs to this zip file, without weights; it gives the same report"""


# ==== Load ========================================================================================
# Runs that differ only in these flags belong to one arm.
NOT_SETTINGS = """seed env_id run_dir resume resume_edited cuda torch_deterministic track precision
    capture_video keep_checkpoints eval_episodes eval_env_ids init_from shortcuts
    wandb_project_name wandb_entity""".split()
UNLESS_STATED = {"view_size": 7, "task_steps": []}
BEFORE_THE_FLAG = UNLESS_STATED | {"norm_adv": True, "norm_adv_eps": 1e-8}  # in our own scripts
PRIVATE = {"program", "command", "working_dir", "import_path", "files", "first_files", "modules"}
COPIED = ["config.json", "evals.csv", "heldout.csv", "metrics.csv"]  # into a slim folder
MARKS_OF_A_RUN = {"config.json", "evals.csv", "episodes.csv", "summaries.json", "checkpoint.pt"}
ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|gz|bz2|xz|zst|7z|rar)(\.|$)", re.IGNORECASE)
READ_ERRORS = (OSError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)

Files = dict[str, Callable[[], bytes]]  # a reader for each name in a folder
Row = dict[str, Any]  # of a table, by column
Score = tuple[str, str, float]  # an environment, a metric and its value
LeftOut = dict[str, str]  # the reason for each path


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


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
    is_config = name.rpartition("/")[2] == "config.json"
    return json.dumps(shareable(json.loads(data)), indent=2).encode() if is_config else data


class Run:
    """A run's flags and schedule. `load_run` adds its logs, and `name_arms` its arm."""

    def __init__(self, path: str, slim: dict[str, bytes], until: int | None) -> None:
        self.path = path
        self.slim = slim  # the files that --pack keeps
        self.config = json.loads(slim["config.json"])
        require(self.config["format"] <= 1, f"format {self.config['format']} is newer than ours")
        implied = UNLESS_STATED if self.config.get("encoder") == "other" else BEFORE_THE_FLAG
        self.flags = flags = implied | self.config["args"]
        self.experiment = {"domain": "domain", "task": "task"}[self.config["experiment"]]
        self.is_imported = self.config.get("returns") == "training"  # from another library
        self.seed: int = flags["seed"]
        self.env_id: str = flags["env_id"] if self.experiment == "domain" else "all"
        self.total: int = flags["total_timesteps"] if until is None else until
        self.steps = [*range(0, last := flags["total_timesteps"], flags["phase_steps"])]
        require(until in [None, *self.steps[1:], last], f"no phase of it ends at --until {until}")
        self.steps = [step for step in self.steps if step < self.total] + [self.total]  # evaluated
        env_ids = flags["env_ids"] if self.experiment == "task" else [self.env_id]
        lengths = np.resize(flags["task_steps"] or flags["phase_steps"], len(env_ids))
        self.cycle = np.repeat(env_ids, lengths // flags["phase_steps"]).tolist()  # phase by phase
        self.is_stream = "schedule" in self.config  # its order follows from its seed
        self.cycle = self.config.get("schedule", self.cycle)
        self.tasks = list(dict.fromkeys(self.cycle[: len(self.steps) - 1]))  # that were trained
        self.is_sequence = len(set(self.cycle)) > 1
        self.only_task = self.cycle[0] if self.experiment == "task" and not self.is_sequence else ""

        self.prints = dict(self.config.get("fingerprint", {}))  # of each task
        self.modules = self.prints.pop("modules", "")
        self.settings = settings_of(self)  # all that makes an arm
        self.logs: dict[str, DataFrame] = {}  # and the summaries of episodes.csv
        self.name = self.arm = ""  # its arm's own name, and the one that is shown
        self.rank = 0  # its arm's place among those of --arm
        self.peers = [self]  # the runs of its arm
        self.references: dict[str, list[Run]] = {}  # runs on each task alone
        self.is_beside = False

    @cached_property
    def by_task(self) -> DataFrame:
        table = by_step(self, "evals", "env_id", ["return", "success"])
        return table.reindex(columns=[*product(["return", "success"], sorted(set(self.cycle)))])

    def surveys(self) -> dict[int, list[str]]:
        """The steps at which a stream evaluates all the tasks that it has met, and those tasks."""
        period = ceil(len(self.cycle) / self.flags["surveys"])
        ends = [*range(period, len(self.steps) - 1, period), len(self.steps) - 1]
        return {self.steps[end]: list(dict.fromkeys(self.cycle[:end])) for end in ends}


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
    require(b"\0" not in data, f"{name} holds zero bytes: it is damaged, or not UTF-8")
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


def read_evaluations(run: Run, name: str) -> DataFrame:
    """A log that gets rows at each evaluation. A row that is missing costs only its scores."""
    numbers = ["step", "value"] if name == "metrics.csv" else ["step", "return", "success"]
    keys = ["name"] if name == "metrics.csv" else ["env_id", "domain"]
    gaps = ["success"] if run.is_imported else ["value"]
    table = read_log(name, run.slim[name], numbers, keys, gaps).query("step <= @run.total")
    is_wrong = table.duplicated(["step", *keys]) | ~table["step"].isin(run.steps)
    require(not is_wrong.any(), f"{name} repeats a row, or has one for an unknown step")
    require(set(table.get("domain", [])) <= set(DOMAINS), f"{name} has an unknown domain")
    return table


def read_summaries(run: Run, files: Files) -> dict[str, DataFrame]:
    """From episodes.csv, or from what --pack put in its place. A log that was cut gives none."""
    if "episodes.csv" not in files:
        saved = json.loads(files["summaries.json"]()) if "summaries.json" in files else {}
        return {name: DataFrame(columns) for name, columns in saved.items()}
    columns = ["step", "phase", "switched", "return", "length"]
    episodes = read_log("episodes.csv", files["episodes.csv"](), columns, [])
    steps = episodes["step"]
    into_phase = steps / run.flags["phase_steps"] - episodes["phase"]
    is_inside = steps.between(1, run.total) & into_phase.between(0, 1) & ~(steps.diff() < 0)
    require(is_inside.all(), "episodes.csv: a step is out of order, or outside its phase")
    return summarise_episodes(run, episodes) if len(steps) >= run.config.get("episodes", 0) else {}


def load_run(path: str, files: Files | str, until: int | None) -> Run:
    if isinstance(files, str):
        raise ValueError(files)
    if missing := {"config.json", "evals.csv"} - files.keys():
        raise ValueError(f"it has no {min(missing)}")
    require("outdated" not in files, "its task has changed since. To use it, delete `outdated`")
    run = Run(path, {x: slim_file(x, files[x]()) for x in COPIED if x in files}, until)

    logs = {name[:-4]: read_evaluations(run, name) for name in run.slim if name.endswith(".csv")}
    if run.total not in set(logs["evals"]["step"]):
        require("finished" in files, "unfinished: --resume continues it, and --until scores a part")
        require(not run.flags.get("eval_episodes"), f"evals.csv was cut: it lacks step {run.total}")

    if summaries := {} if until else read_summaries(run, files):  # they cover the whole run
        columns = {name: table.to_dict("list") for name, table in summaries.items()}
        run.slim["summaries.json"] = json.dumps(columns, separators=(",", ":")).encode()
    run.slim["finished"] = files.get("finished", bytes)()
    run.logs = {name: table for name, table in (logs | summaries).items() if len(table)}
    return run


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def settings_of(run: Run) -> dict[str, Any]:
    """The flags that can affect learning, and the code."""
    settings = {name: value for name, value in run.flags.items() if name not in NOT_SETTINGS}
    settings["exp_name"] = str(run.flags["exp_name"])
    settings |= {"experiment": run.experiment, "total_timesteps": run.total}
    code = "".join([run.config["script_sha256"], *run.config.get("edits", [])])
    settings["script"] = digest(code.encode())[:8] if run.config.get("edits") else code[:8]
    if source := run.config.get("source"):  # `part_further` looks at which weights they were
        family = Run("", {"config.json": json.dumps(source).encode()}, None)
        mark = [family.settings, family.env_id, source["step"]]
        settings["source"] = digest(json.dumps(mark, sort_keys=True).encode())[:8]
    if run.flags.get("anneal_lr"):
        settings["anneal_lr"] = f"over {run.flags['total_timesteps']}"  # --until cannot undo that
    return settings


def read_runs(paths: Any, until: int | None = None, beside: Any = ()) -> tuple[list[Run], LeftOut]:
    """The usable runs, and the others. A run that lies under two paths belongs to the deeper."""
    runs = []
    left_out = {}
    seen: set[str] = set()
    for given in sorted([*paths, *beside], key=lambda x: -len(os.path.abspath(x))):
        path = Path(given).expanduser()
        if not (path.exists() or path.parent.is_file()):
            raise FileNotFoundError(f"{path} is not a folder or a .zip file")
        for place, files in find_runs(path, seen):
            try:
                runs.append(load_run(place, files, until))
                runs[-1].is_beside = given not in paths
            except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
                left_out[place] = f"a JSON file is damaged, or not a run's: {error!r}"
            except (ValueError, *READ_ERRORS) as error:
                left_out[place] = str(error).strip()
    return sorted(runs, key=lambda run: run.path), left_out


def grouped(runs: Iterable[Run], key: Callable[[Run], Any]) -> dict[Any, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return dict(sorted(groups.items()))


def varying_settings(*runs: Run) -> list[str]:
    keys = sorted({key for run in runs for key in run.settings})
    return [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]


def show_setting(run: Run, key: str) -> str:
    value = run.settings.get(key, "unset")
    if isinstance(value, list) and len(value) > 3:
        return f"{len(value)} values #{digest(repr(value).encode())[:6]}"
    return "+".join(map(str, value)) if isinstance(value, list) else str(value)


def part_further(alike: list[Run]) -> None:
    """Add the settings that count only where runs with the same flags differ in them."""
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
        if len({x.modules for x in alike if x.env_id == run.env_id}) > 1:
            run.settings["files"] = run.modules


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
    ours, theirs = ({k: x for run in arm.peers for k, x in run.prints.items()} for arm in (a, b))
    pairs = {task: sorted([ours[task], theirs[task]]) for task in ours.keys() & theirs.keys()}
    return sorted(task for task, (x, y) in pairs.items() if not y.startswith(x))  # older are longer


def name_arms(runs: list[Run], pool: Sequence[str]) -> None:
    """An arm is named by its exp_name, and by the settings in which arms of that name differ."""
    forget_chance(runs)
    for alike in grouped(runs, lambda run: json.dumps(run.settings, sort_keys=True)).values():
        part_further(alike)

    known = {x for run in runs for x in [*run.flags, *run.settings, "files", "task"]} - {"exp_name"}
    for key in [name.lstrip("-").replace("-", "_") for name in pool]:
        require(key in known - {"experiment"}, f"--pool {key} is none of {sorted(known)}")
        for run in runs:
            run.settings.pop(key, None)
            run.prints = {} if key == "task" else run.prints
            if key == "env_ids" and run.experiment == "task":  # references stay apart
                run.settings["tasks"] = "several" if run.is_sequence else "one"

    for exp_name, namesakes in grouped(runs, lambda run: run.settings["exp_name"]).items():
        varying = varying_settings(*namesakes)
        for run in namesakes:
            marks = ", ".join(f"{key}={show_setting(run, key)}" for key in varying)
            run.name = run.arm = f"{exp_name} ({marks})" if marks else exp_name
            run.peers = [other for other in namesakes if other.settings == run.settings]


def without_repeats(runs: list[Run], left_out: LeftOut) -> list[Run]:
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
                left_out[run.path] = f"a repeat of {twins[first].path}"
    return kept


def link_references(runs: list[Run]) -> None:
    """For forward transfer: the one arm that trains a task alone, with a sequence's network."""
    free = set("exp_name script files task env_ids tasks task_steps total_timesteps looks".split())
    for run in [run for run in runs if run.is_sequence]:
        alike = [x for x in runs if x.only_task]
        alike = [x for x in alike if set(varying_settings(x, run)) & {*x.settings} <= free]
        alike = [x for x in alike if "evals" in x.logs and not changed_tasks(x, run)]
        for task in dict.fromkeys(run.cycle):  # alone, any look is learned alike
            fit = [x for x in alike if x.only_task == re.sub(r"@look=\d+", "@look=0", task)]
            own = [x for x in fit if x.config["script_sha256"] == run.config["script_sha256"]]
            fit = [x for x in fit if x.config.get("parameters") == run.config.get("parameters")]
            if len({x.name for x in own or fit}) == 1:
                run.references[task] = own or fit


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
        require(len({x.name for x in members}) == 1, f"two arms get the name {arm}")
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
    empty = DataFrame(columns=["arm", "seed", "env_id", "step", *columns])
    return pd.concat(tables or [empty], ignore_index=True)


# ==== Pack ========================================================================================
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

    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path.resolve()}.partial", "wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in sorted(members.items()):
                member = zipfile.ZipInfo(name)  # dated 1980
                member.external_attr = 0o644 << 16
                archive.writestr(member, content, zipfile.ZIP_DEFLATED)
        os.fsync(file)
    os.replace(file.name, path.resolve())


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
PRIMARY = (*HEADLINES, "switch_gap", "forgetting")
Visit = namedtuple("Visit", "task start end")  # phases in a row on one task, counted from 0


def visits_of(run: Run) -> list[Visit]:
    tasks = np.resize(run.cycle, len(run.steps) - 1).tolist()
    starts = [i for i, task in enumerate(tasks) if i == 0 or task != tasks[i - 1]]
    return [Visit(tasks[start], start, end) for start, end in pairwise([*starts, len(tasks)])]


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
    for visit in visits:
        steps = np.array(run.steps[visit.start + 1 : visit.end + 1])
        curves = [x.by_task[values, x.only_task] for x in run.references.get(visit.task, [])]
        alone = [x for curve in curves for x in curve.reindex(steps - run.steps[visit.start])]
        areas.append((whole_mean(run.by_task[values, visit.task][steps]), whole_mean(alone)))
    area, reference = np.mean(areas, axis=0)
    return (area - reference) / (1 - reference) if reference < 1 else nan


def overall(run: Run, values: str = "return") -> Series:
    """The mean over the tasks at each evaluation. A stream has those that it has met so far."""
    met = run.surveys() if run.is_stream else dict.fromkeys(run.steps, sorted(set(run.cycle)))
    return Series({step: whole_mean(run.by_task[values].loc[step, x]) for step, x in met.items()})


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
        found.append(("all", "lifetime_return", whole_mean(overall(run, values))))
    if run.is_stream and run.references and not run.config.get("joint"):
        firsts = visits_of(run)[: len(run.tasks)]  # pooled: an easy task leaves nothing to gain
        found.append(("all", "forward_transfer", forward_transfer(run, firsts, values)))
    return found


@lru_cache(maxsize=4096)
def scores_of(run: Run) -> list[Score]:
    """NaN stands for a score whose evaluations are missing."""
    found = []
    for values, prefix in {"return": "", "success": "success_"}.items():
        measure = domain_scores if run.experiment == "domain" else task_scores
        own = measure(run, values) if "evals" in run.logs else []
        if "heldout" in run.logs:
            heldout = by_step(run, "heldout", ["env_id", "domain"], values)
            for (task, look), x in late(heldout).items():
                where = task if run.experiment == "task" else f"{task} after {run.env_id}"
                own.append((where, HELDOUT[look], whole_mean(x.dropna() if run.is_stream else x)))
        found += [(env_id, prefix + metric, value) for env_id, metric, value in own]
    if "metrics" in run.logs:
        for name, logged in late(by_step(run, "metrics", "name", "value")).items():
            metric = f"own_{name}" if name in METRICS else name
            found.append((run.env_id, metric, whole_mean(logged)))
    return [score for score in found if pd.notna(score[2]) or not run.is_imported]


def score_runs(runs: list[Run]) -> DataFrame:
    """scores.csv. The seed is the unit, so one that has several runs gets their mean."""
    keys = ["arm", "seed", "env_id", "metric"]
    rows = [(run.arm, run.seed, *score) for run in runs for score in scores_of(run)]
    table = DataFrame(rows, columns=[*keys, "value"]).astype({"value": float}).dropna()
    return table.groupby(keys, sort=False, as_index=False)["value"].mean()


# ==== Compare =====================================================================================
Pair = tuple[Run, Run]  # a run of an arm (a), and one of its baseline (b)
ALPHA = 0.05
SEEDS_FOR_A_TIE = 20  # fewer often hold no example of a collapse that strikes one run in five
COMPARISON_COLUMNS = """arm_a arm_b env_id metric n_a n_b difference ci_low ci_high p p_holm
    prob_improvement sd_a sd_b spread_p primary verdict verdict_low verdict_high mean_a mean_b
    worst_a worst_b""".split()


def arm_pairs(runs: list[Run], baselines: Sequence[str]) -> list[Pair]:
    """Each arm with each baseline of its experiment. Two references are not compared."""
    arms = [members[0] for members in arms_of(runs)]
    chosen = set()
    for name in baselines:
        named = [run for run in arms if name in (run.name, run.arm)]
        named = named or [run for run in arms if name == run.settings["exp_name"]]
        if not named or len(named) > len({run.experiment for run in named}):
            raise ValueError(f"--baseline {name} must be one of {[x.name for x in named or arms]}")
        chosen |= {run.name for run in named}

    references = {own[0].name for run in runs for own in run.references.values()}
    pairs = []
    for own in grouped(arms, lambda run: (run.experiment, run.only_task)).values():
        judged = [run for run in own if not all(x.is_beside for x in run.peers)]
        own.sort(key=lambda x: (x.name != "fine-tuning", x.is_imported, x in judged))
        for b in [run for run in own if run.name in chosen] or own[:1]:
            pairs += [(a, b) for a in judged if a is not b and {a.name, b.name} - references]
    return pairs


def why_unlike(a: Run, b: Run, metric: str = "") -> str:
    """Two scores of one name measure different things if they cover other steps or tasks."""

    def differ(key: Callable[[Run], Any]) -> bool:
        return set(map(key, a.peers)) != set(map(key, b.peers))

    if a.is_imported != b.is_imported:
        return "one has training returns, and the other evaluations"
    if changed := changed_tasks(a, b):
        return f"the task differs ({changed[0]}). If that does not matter, give --pool task"
    if differ(lambda run: run.total):
        return f"they ran for {a.total} and {b.total} steps. --until scores both at one step"
    if a.experiment == "task" and differ(lambda run: frozenset(run.tasks)):
        return "they trained on different tasks"
    visits = a.experiment == "task" and differ(lambda run: tuple(sorted(run.cycle)))
    if (visits or differ(lambda run: run.steps[1])) and "final_" not in metric:
        return "their phases or visits differ in length, so only final scores cover the same steps"
    return ""


def varies(*samples: Any) -> bool:
    """Whether any sample spreads beyond rounding. A test on constants gives a p of pure noise."""
    return any(len(sample) > 1 and np.ptp(sample) > 1e-9 for sample in samples)


def levene(a: np.ndarray, b: np.ndarray, center: str) -> tuple[float, float]:
    """F and p. Two values are always equally far from their centre, so it takes three."""
    distances = [abs(sample - getattr(np, center)(sample)) for sample in (a, b)]
    if min(len(a), len(b)) < 3 or not varies(*distances):
        return nan, nan
    return tuple(stats.levene(a, b, center=center))


def holm(p: Series) -> Series:
    """Holm's correction, over the rows that have a p."""
    ranked = p.dropna().sort_values()
    scaled = ranked * np.arange(len(ranked), 0, -1)
    return scaled.cummax().clip(upper=1).reindex(p.index)


def t_test(a: Any, b: Any, alpha: float, paired: bool = False) -> tuple[float, float, float]:
    """The interval for mean(a) - mean(b), and p: Welch's, or seed by seed. Constants have no p."""
    seeds = min(len(a), len(b))
    if seeds > 1 and (varies(a - b) if paired else varies(a, b)):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # one is constant
            test = stats.ttest_rel(a, b) if paired else stats.ttest_ind(a, b, equal_var=False)
        return *test.confidence_interval(1 - alpha), test.pvalue
    difference = round(a.mean() - b.mean(), 9) if seeds > 2 else nan
    return difference, difference, nan


def verdict(low: float, high: float, seeds: int, margin: float) -> str:
    """The one rule, from the interval that decides and the seeds of the smaller arm."""
    if low > 0 or high < 0:
        return "differs"
    if -margin < low and high < margin and seeds >= SEEDS_FOR_A_TIE:
        return "equivalent"
    return "undecided"


def compare_seeds(a: np.ndarray, b: np.ndarray, metric: str, paired: bool = False) -> Row:
    """The t-test, the chance that a run of a is the better, and the two spreads."""
    sign = -1 if metric.endswith(LOWER_IS_BETTER) else 1
    row: Row = dict(zip(["ci_low", "ci_high", "p"], t_test(a, b, ALPHA, paired), strict=True))
    row["difference"] = a.mean() - b.mean()
    row["prob_improvement"] = (sign * np.sign((a[:, None] - b).round(12)).mean() + 1) / 2
    row["spread_p"] = levene(a, b, "median")[1]
    for side, values in {"a": Series(a), "b": Series(b)}.items():
        row |= {f"n_{side}": len(values), f"mean_{side}": values.mean(), f"sd_{side}": values.std()}
        row[f"worst_{side}"] = sign * (sign * values).min() if metric in METRICS else nan
    return row


def compare_arms(a: DataFrame, b: DataFrame, primary: Any, margin: float, paired: bool) -> list:
    """Two arms' scores. A primary metric counts over all tasks where it can, else in each place."""
    if paired:  # the seeds that both have, in one order
        a = a.merge(b[["seed", "env_id", "metric"]])
        b = a[["seed", "env_id", "metric"]].merge(b)
    ours = {key: x["value"].to_numpy() for key, x in a.groupby(["env_id", "metric"], sort=False)}
    theirs = {key: x["value"].to_numpy() for key, x in b.groupby(["env_id", "metric"])}
    shared = [key for key in ours if key in theirs]
    judged = [x for x in shared if x[1] in primary and (x[0] == "all" or ("all", x[1]) not in ours)]
    rows = []
    for env_id, metric in shared:
        samples = (ours[env_id, metric], theirs[env_id, metric])
        row = {"env_id": env_id, "metric": metric, "primary": (env_id, metric) in judged}
        if row["primary"]:
            low, high, _ = t_test(*samples, ALPHA / len(judged), paired)
            seeds = min(map(len, samples))
            row["verdict"] = verdict(low, high, seeds, margin if metric in HAS_MARGIN else 0)
            row |= {"verdict_low": low, "verdict_high": high}
        rows.append(row | compare_seeds(*samples, metric, paired))

    adjusted = holm(Series([row["p"] for row in rows], dtype=float))
    return [row | {"p_holm": p} for row, p in zip(rows, adjusted, strict=True)]


def compare(runs: list[Run], pairs: list[Pair], primary: Sequence[str], margin: float) -> DataFrame:
    """comparisons.csv, with the `experiment` of each row."""
    require(1e-6 <= margin < inf, f"--margin must be a finite number from 1e-6 up, not {margin}")
    arm = {name: score_runs(own) for name, own in grouped(runs, lambda run: run.name).items()}
    metrics = sorted({*PRIMARY, *(metric for own in arm.values() for metric in own["metric"])})
    if unknown := set(primary) - set(metrics):
        raise ValueError(f"--primary {min(unknown)} is not scored. The metrics are {metrics}")

    rows = []
    for a, b in pairs:
        paired = a.is_stream and b.is_stream  # the seed fixes the order and the looks
        usual = ("lifetime_return", "final_performance") if paired else PRIMARY
        judged = [metric for metric in primary or usual if not why_unlike(a, b, metric)]
        names = {"arm_a": a.arm, "arm_b": b.arm, "experiment": a.experiment}
        rows += [names | x for x in compare_arms(arm[a.name], arm[b.name], judged, margin, paired)]
    return DataFrame(rows, columns=[*COMPARISON_COLUMNS, "experiment"]).astype({"primary": bool})


def iqm(samples: list[np.ndarray], together: bool) -> tuple[float, float, float]:
    """The interquartile mean and its 95% interval. One run's scores may be redrawn `together`."""

    def statistic(*samples: np.ndarray, axis: int = -1) -> Any:
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    sizes = set(map(len, samples))
    if min(sizes) == 1 or together and len(sizes) > 1:
        return statistic(*samples), nan, nan
    options = {"paired": together, "method": "percentile", "random_state": 0, "n_resamples": 20_000}
    return statistic(*samples), *stats.bootstrap(samples, statistic, **options).confidence_interval


# ==== The paper's tests ===========================================================================
PAPER_TASKS = {f"MiniGrid-{x}-v0" for x in ("Empty-8x8", "GoToDoor-8x8", "GoToObject-8x8-N2")}


def papers_of(runs: list[Run], args: Args) -> list[Run]:
    """The runs on the paper's own tasks, or all with --paper. They must be whole."""
    chosen = [x for x in runs if x.env_id in PAPER_TASKS or set(x.cycle) == PAPER_TASKS]
    return [run for run in (runs if args.paper else chosen) if not (run.is_imported or args.until)]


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
        filled = [(stage, x) for stage, x in zip(STAGES, thirds, strict=True) if len(x)]
        rows += [(pairs, stage, len(x), x.mean(), x.var()) for stage, x in filled]
    return DataFrame(rows, columns=["pairs", "stage", "n", "mean", "variance"])


def pool_deltas(runs: list[Run]) -> DataFrame:
    """The count, mean and sample SD of all seeds' pairs together, from each seed's own."""
    keys = ["arm", "env_id", "pairs", "stage"]
    rows = []
    for key, seeds in gather(runs, "deltas", "pairs", "stage").groupby(keys):
        n = seeds["n"].sum()
        mean = np.average(seeds["mean"], weights=seeds["n"])
        squares = seeds["n"] * (seeds["variance"] + (seeds["mean"] - mean) ** 2)
        rows.append((*key, mean, np.sqrt(squares.sum() / (n - 1)) if n > 1 else nan, n))
    return DataFrame(rows, columns=[*keys, "mean", "sd", "n"])


def visit_stages(run: Run) -> DataFrame:
    """The thirds of each visit, on a clock that runs only while that visit's task is trained."""
    thirds = run.logs["stages"].fillna(0)
    sums = np.c_[thirds["return"] * thirds["episodes"], thirds["episodes"]]
    clocks: dict[str, float] = defaultdict(float)
    rows = []
    for visit, (task, first, end) in enumerate(visits_of(run)):
        start = clocks[task]
        length = run.steps[end] - run.steps[first]
        clocks[task] += length
        for stage, (total, n) in enumerate(sums[3 * first : 3 * end].reshape(3, -1, 2).sum(1), 1):
            rows.append((task, visit, stage, start, start + length * stage / 3, total / (n or nan)))
    columns = ["env_id", "visit", "stage", "start", "step", "return"]
    return DataFrame(rows, columns=columns).assign(arm=run.arm, seed=run.seed)


def recoveries(runs: list[Run]) -> dict[tuple[str, str], DataFrame]:
    """Figures 4B and 4C: a row for each switch, a column for each stage, NaN if one is empty."""
    tables = {}
    for arm, own in grouped([x for x in runs if "stages" in x.logs], lambda run: run.arm).items():
        returns = pd.concat(map(visit_stages, own)).groupby(["visit", "stage"])["return"]
        for over_seeds in ("mean", "max"):
            level = returns.agg(over_seeds).unstack().set_axis(STAGES, axis=1)
            tables[arm, f"recovery_{over_seeds}"] = level.sub(level["late"].shift(), axis=0)[1:]
    return tables


def moments(table: DataFrame) -> DataFrame:
    return DataFrame({"mean": table.mean(), "sd": table.std(), "n": len(table)})


def student(a: Series, b: Series) -> Row:
    """Student's t between two samples, each given by its `mean`, `sd` and `n`."""
    row = {"mean_a": a["mean"], "sd_a": a["sd"], "mean_b": b["mean"], "sd_b": b["sd"]}
    if min(a["n"], b["n"]) > 1 and max(a["sd"], b["sd"]) > 1e-9:
        statistic, p = stats.ttest_ind_from_stats(*a[["mean", "sd", "n"]], *b[["mean", "sd", "n"]])
        row |= {"statistic": statistic, "df": a["n"] + b["n"] - 2, "p": p}
    return row


def stage_tests(recovery: DataFrame, measure: str) -> Iterator[Row]:
    """Figures 4B and 4C within one arm: each stage against the next, paired by switch."""
    for first, second in pairwise(STAGES):
        row = student(moments(recovery).loc[first], moments(recovery).loc[second])
        row |= {"statistic": nan, "df": nan, "p": nan}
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


def training_curves(runs: list[Run]) -> DataFrame:
    """Each seed's training return: in bins of 1,000 steps, or in the thirds of each visit.

    Wins end early and failures late, so the few episodes that end in a bin can flatter an agent.
    A bin is left out unless, in every seed, its episodes account for half of its steps.
    """
    runs = [run for run in runs if "summaries.json" in run.slim]
    if runs[0].experiment == "task":
        return pd.concat(map(visit_stages, runs)).dropna()
    bins = gather(runs, "curve", "return", "length").query("length >= 500")
    seeds = Counter((run.arm, run.env_id) for run in runs)
    due = [seeds[key] for key in zip(bins["arm"], bins["env_id"], strict=True)]
    return bins[bins.groupby(["arm", "env_id", "step"])["seed"].transform("size") == due]


# ==== Draw ========================================================================================
# The colours of Okabe and Ito, then some of Tol's. They survive colour blindness.
COLOURS = """#0072B2 #D55E00 #009E73 #CC79A7 #E69F00 #56B4E9 #000000 #999999
    #882255 #332288 #999933 #661100""".split()
MOST_TASKS = 6  # a longer schedule gets no panel, and no row in a table, for each task
MOST_BANDS = 5  # with more arms, they would hide each other
WIDTHS = {"column": 3.25, "page": 6.75}  # of a two-column paper, in inches
PRINT_STYLE: Any = {"font.size": 8, "axes.titlesize": 8, "xtick.labelsize": 7, "ytick.labelsize": 7}
PRINT_STYLE |= {"axes.spines.top": False, "axes.spines.right": False}
PRINT_STYLE |= {"pdf.fonttype": 42}  # TrueType: conferences refuse Type 3
PRINT_STYLE |= {"text.parse_math": False}  # a $ in a name is a dollar sign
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


def colours_of(runs: list[Run]) -> dict[str, Any]:
    """Each arm has a colour of its own, in all the figures of its experiment."""
    arms = [own[0].arm for own in arms_of(runs)]
    palette = COLOURS if len(arms) <= len(COLOURS) else sns.color_palette("husl", len(arms))
    return dict(zip(arms, palette, strict=False))


def student_interval(values: Series) -> tuple[float, float]:
    reach = values.std() / len(values) ** 0.5 * special.stdtrit(len(values) - 1, 0.975)
    return values.mean() - reach, values.mean() + reach


def facets(titles: Sequence[str], columns: int, height: float) -> tuple[Figure, list[Axes]]:
    """Lettered panels: a column wide if there is one, and else a page."""
    columns = min(columns, len(titles))
    rows = ceil(len(titles) / columns)
    size = (WIDTHS["page" if len(titles) > 1 else "column"], rows * height)
    figure = plt.figure(figsize=size, layout="constrained")
    for i, title in enumerate(titles):
        letter = f"({chr(ord('A') + i % 26) * (i // 26 + 1)}) " if len(titles) > 1 else ""
        ax = figure.add_subplot(rows, columns, i + 1)
        ax.set_title(textwrap.fill(letter + title, 90 // max(columns, 2)))
    return figure, figure.axes


def bands(ax: Axes, runs: list[Run], rows: DataFrame, y: str, label: str, **options: Any) -> None:
    """Each arm's mean over seeds against steps. The wide band of a few seeds may run off."""
    keys = [key for key in ("arm", "seed", "start", "step") if key in rows]
    rows = rows.groupby(keys, as_index=False)[y].mean().dropna()
    colours = colours_of(runs)
    options.setdefault("errorbar", student_interval if len(colours) <= MOST_BANDS else None)
    options |= {"legend": False, "linewidth": 1, "markersize": 3, "err_kws": {"linewidth": 0}}
    for arm, own in rows.groupby("arm"):
        marker = "o" if own["step"].nunique() < 3 else ""
        sns.lineplot(own, x="step", y=y, ax=ax, color=colours[arm], marker=marker, **options)
    ax.set(xlabel="environment steps", ylabel=label)
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    if y == "return":
        low, high = min([0, *rows[y]]), max([0.1, *rows[y]])
        ax.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))


def with_legend(figure: Figure, runs: list[Run], rows: DataFrame, title: str = "") -> Figure:
    """Below the panels: what the bands are, and how many seeds each arm has in `rows`."""
    characters = int(14 * figure.get_figwidth())
    colours = colours_of(runs)
    usual = "Mean and 95% interval over seeds" if len(colours) <= MOST_BANDS else "Mean over seeds"
    seeds = rows.groupby(["arm", "env_id"])["seed"].nunique().groupby("arm").min()
    arms = [arm for arm in colours if arm in seeds]
    lines = [Line2D([], [], color=colours[arm]) for arm in arms]
    labels = [textwrap.fill(f" {arm} (n={seeds[arm]})", characters - 7) for arm in arms]
    columns = max(1, characters // (max(map(len, labels), default=0) + 6))
    options = {"ncols": columns, "title": textwrap.fill(title or usual, characters), "borderpad": 0}
    legend = figure.legend(lines, labels, loc="outside lower center", frameon=False, **options)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)
    return figure


def by_stage(ax: Axes, runs: list[Run], arm: str, table: DataFrame, is_open: bool = False) -> None:
    """One arm's `mean` and `sd` in the three stages."""
    colours = colours_of(runs)
    rank = list(colours).index(arm) - (len(colours) - 1) / 2
    places = np.arange(3) + (rank + 0.4 * is_open) * 0.7 / len(colours)
    table = table.reindex(STAGES)[["mean", "sd"]].astype(float)
    style: Row = {"color": colours[arm], "markerfacecolor": "white" if is_open else None}
    ax.errorbar(places, table["mean"], table["sd"], fmt="o", markersize=3.5, linewidth=0.9, **style)
    ax.set(xticks=range(3), xticklabels=STAGES, xlabel="stage", xlim=(-0.5, 2.5))


def sequence_figure(runs: list[Run], switching: list[Run], width: float) -> Figure:
    longest = max(switching, key=lambda run: (len(run.tasks), run.total))
    alike = [run for run in switching if set(run.cycle) == set(longest.cycle)]
    curves = {(run.arm, run.seed, "all"): overall(run) for run in alike}
    rows = pd.concat(curves, names=["arm", "seed", "env_id", "step"]).reset_index(name="return")
    figure, (ax,) = facets([""], 1, 2)
    figure.set_figwidth(width)
    bands(ax, runs, rows, "return", "mean return over the tasks")
    for visit in visits_of(longest)[1:]:
        ax.axvline(longest.steps[visit.start], color="0.85", linewidth=0.6, zorder=0)
    return with_legend(figure, runs, rows)


def heatmap_figure(runs: list[Run]) -> Figure:
    """Tasks against time. Where seeds meet them in other orders, row k is the k-th task met."""
    arms = arms_of(runs)
    figure, axes = facets([own[0].arm for own in arms], 3, 1.7)
    returns = gather(runs, "evals")["return"]
    scale = {"vmin": min(0, returns.min()), "vmax": max(0.1, returns.max()), "rasterized": True}
    for i, (ax, own) in enumerate(zip(axes, arms, strict=True)):
        tables = [x.by_task["return"][x.tasks].set_axis(range(len(x.tasks)), axis=1) for x in own]
        means = pd.concat(tables).groupby("step").mean()
        means = means.loc[list(own[0].surveys())] if own[0].is_stream else means[1:]
        edges = np.arange(means.shape[1] + 1) + 0.5
        mesh = ax.pcolormesh([0, *means.index], edges, means.T, **scale)
        ax.set(xlabel="environment steps", ylabel="task, in the order met", ylim=edges[[-1, 0]])
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        ax.locator_params("y", integer=True)
        if len({tuple(run.tasks) for run in runs}) == 1 and len(own[0].tasks) <= 10:
            names = ["" if i % 3 else short(task) for task in own[0].tasks]
            ax.set(yticks=np.arange(len(names)) + 1, yticklabels=names, ylabel="")
    figure.colorbar(mesh, ax=axes, label="mean return over seeds", aspect=15 * len(arms) ** 0.5)
    return figure


def panel_figure(runs: list[Run], rows: DataFrame, title: Series, y: str, label: str) -> Figure:
    """A panel for each title. That of a task is grey where all the runs train it."""
    panels = dict(list(rows.groupby(title, sort=False)))
    figure, axes = facets(list(panels), 3, 1.7)
    has_one_schedule = len({(tuple(x.cycle), x.steps[1], x.total) for x in runs}) == 1
    for ax, own in zip(axes, panels.values(), strict=True):
        bands(ax, runs, own, y, label)
        for task, start, end in visits_of(runs[0]):
            if has_one_schedule and runs[0].is_sequence and task == own["env_id"].iloc[0]:
                ax.axvspan(runs[0].steps[start], runs[0].steps[end], color="0.9", lw=0, zorder=0)
    return with_legend(figure, runs, rows)


def figure3(runs: list[Run], papers: list[Run]) -> Figure:
    env_ids = sorted({run.env_id for run in papers})
    curves = training_curves(papers)
    deltas = pool_deltas(papers).set_index("stage")
    figure, axes = facets(2 * [short(env_id) for env_id in env_ids], len(env_ids), 1.8)
    for env_id, top, bottom in zip(env_ids, axes, axes[len(env_ids) :], strict=False):
        rows = curves[curves["env_id"] == env_id]
        bands(top, runs, rows, "return", "training return", errorbar=("pi", 100))
        for (arm, pairs), table in deltas[deltas["env_id"] == env_id].groupby(["arm", "pairs"]):
            by_stage(bottom, runs, arm, table, is_open=pairs == "same")
        bottom.set_ylabel("|change in return|")
    key = "Bands: worst to best seed. Bars: SD. Filled: across a switch. Open: within a domain"
    return with_legend(figure, runs, gather(papers, "curve"), key)


def figure4(runs: list[Run], papers: list[Run]) -> Figure:
    tasks = list(dict.fromkeys(task for run in papers for task in run.tasks))
    curves = training_curves(papers)
    titles = [*map(short, tasks), "recovery: mean over seeds", "recovery: max over seeds"]
    figure, axes = facets(titles, 3, 1.7)
    for ax, task in zip(axes, tasks, strict=False):
        rows = curves[curves["env_id"] == task]
        bands(ax, runs, rows, "return", "training return", style="start", dashes=False)
        ax.set(xlabel="steps on this task", xlim=(0, None))
    lower = dict(zip(["recovery_mean", "recovery_max"], axes[-2:], strict=True))
    for (arm, measure), table in recoveries(papers).items():
        by_stage(lower[measure], runs, arm, moments(table.dropna()))
        lower[measure].set_ylabel("recovery")
    key = "Bands: 95% interval over seeds. Points: mean and SD over switches"
    return with_legend(figure, runs, gather(papers, "stages"), key)


def figures(runs: list[Run], args: Args) -> Iterator[tuple[str, Figure]]:
    """Those of one experiment that say something. None has a panel for each of many tasks."""
    kind = runs[0].experiment
    if switching := [run for run in runs if "evals" in run.logs and len(run.tasks) > 1]:
        yield "sequence", sequence_figure(runs, switching, WIDTHS[args.width])
        yield "heatmap", heatmap_figure(switching)
    if len(rows := gather([run for run in runs if len(run.tasks) <= MOST_TASKS], "evals")):
        titles = rows["env_id"].map(short) + (", " + rows["domain"] if kind == "domain" else "")
        yield f"{kind}s", panel_figure(runs, rows, titles, "return", "evaluation return")
    if len(rows := gather(runs, "heldout", "domain").query("domain == 'original'")):
        titles = rows["env_id"].map(short) + " after " + rows["trained"].map(short)
        yield f"{kind}_heldout", panel_figure(runs, rows, titles, "return", "held-out return")
    rows = gather(runs, "metrics", "name").dropna()
    if rows["arm"].nunique() > 1 or set(rows["name"]) - {"dormant", "saturated", "weight_norm"}:
        titles = rows["env_id"].map(short) + ": " + rows["name"]
        yield f"{kind}_metrics", panel_figure(runs, rows, titles, "value", "value")
    if any("curve" in run.logs for run in papers_of(runs, args)):
        name, make = ("figure3", figure3) if kind == "domain" else ("figure4", figure4)
        yield name, make(runs, papers_of(runs, args))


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
                plt.close(figure)
    return files


# ==== Write =======================================================================================
LATEX = {x: f"\\{x}" for x in "&%$#_{}"} | {x: f"{{{x}}}" for x in "[]*"} | {"±": r"$\pm$"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}"}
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
BEST = "\x01"  # these begin a cell that is to be marked
TIED = "\x02"
IQM = """The mean of the middle half of an arm's returns over environments and seeds, with a 95%
bootstrap interval. Each environment is scaled so that the best run's score there is 1."""
PAPER = "The p values of paper_tests.csv are too small: they pool dependent episodes or switches."


def number(value: float, sign: str = "") -> str:
    """Three decimals, or three digits of a user's metric that is too small or large for that."""
    if pd.isna(value):
        return "-"
    is_plain = abs(value) < 1e-12 or 1e-5 <= abs(value) < 1e5
    return format(value, f"{sign}z.3f" if is_plain else f"{sign}.3g")


def within(value: float, low: float, high: float, sign: str = "") -> str:
    interval = f" ({number(low, sign)} to {number(high, sign)})" if pd.notna(low) else ""
    return number(value, sign) + interval


def verdict_in_words(row: Row, margin: float) -> str:
    seeds = min(row["n_a"], row["n_b"])
    reach = max(-row["verdict_low"], row["verdict_high"])
    is_small = row["metric"] in HAS_MARGIN and reach < margin
    if row["verdict"] == "differs":
        words = "differs: higher" if row["difference"] > 0 else "differs: lower"
        return f"{words}, but by less than {margin:g}" if is_small else words
    if row["verdict"] == "undecided" and pd.isna(row["p"]):
        return "undecided: " + ("one seed is too few" if seeds == 1 else "no score varies")
    is_open = row["verdict"] == "undecided" and is_small
    return f"undecided: a tie takes {SEEDS_FOR_A_TIE} seeds" if is_open else row["verdict"]


def verdict_table(comparisons: DataFrame, margin: float) -> DataFrame:
    rows = []
    for row in comparisons[comparisons["primary"]].to_dict("records"):
        cells = {"Arms": f"{row['arm_a']} vs {row['arm_b']}", "Where": short(row["env_id"])}
        cells["Measure"] = METRICS.get(row["metric"], row["metric"])
        cells["Seeds"] = f"{row['n_a']}, {row['n_b']}"
        cells["Scores"] = f"{number(row['mean_a'])} vs {number(row['mean_b'])}"
        interval = (row["verdict_low"], row["verdict_high"])
        cells["Difference"] = within(row["difference"], *interval, sign="+")
        rows.append(cells | {"Verdict": verdict_in_words(row, margin)})
    return DataFrame(rows)


def marked(values: Series, metric: str, rivals: list[Series], paired: bool = False) -> str:
    """One arm's cell. It ties with the best if a t-test can be made, and finds no gap."""
    text = number(values.mean()) + (f" ± {number(values.std())}" if len(values) > 1 else "")
    rivals = [x for x in rivals if not paired or set(x.index) == set(values.index)]  # same seeds
    sign = -1 if metric.endswith(LOWER_IS_BETTER) else 1
    best = max(rivals, key=lambda other: sign * other.mean())
    if metric not in METRICS or not varies([other.mean() for other in rivals]):
        return text
    low, high, _ = t_test(values.sort_index(), best.sort_index(), ALPHA / (len(rivals) - 1), paired)
    return (BEST if values.mean() == best.mean() else TIED if low <= 0 <= high else "") + text


def arm_rows(runs: list[Run], scores: DataFrame, columns: dict[str, str]) -> list[Row]:
    """A row for each arm: in --arm's order, or best first. On a stream, among the same seeds."""
    groups = dict(list(scores.set_index("seed").groupby(["arm", "metric"])["value"]))
    arms = [own for own in arms_of(runs) if any((own[0].arm, x) in groups for x in columns)]
    lead = next((x for x in columns if x in set(scores["metric"])), "")
    sign = -1 if lead.endswith(LOWER_IS_BETTER) else 1
    means = sign * scores[scores["metric"] == lead].groupby("arm")["value"].mean()
    arms.sort(key=lambda own: -means.get(own[0].arm, -inf))
    arms.sort(key=lambda own: (own[0].rank, sorted(-x.seed for x in own if x.is_stream)))
    rows = []
    for run, *_ in arms:
        row = {"Arm": run.arm}
        if len({(other[0].total, len(other[0].tasks)) for other in arms}) > 1:
            row |= {"Steps": f"{run.total:,}", "Tasks": str(len(run.tasks))}
        row["Seeds"] = str(scores.loc[scores["arm"] == run.arm, "seed"].nunique())
        for metric in [metric for metric in columns if (run.arm, metric) in groups]:
            alike = [x[0].arm for x in arms if not why_unlike(run, x[0], metric)]
            rivals = [groups[arm, metric] for arm in alike if (arm, metric) in groups]
            row[columns[metric]] = marked(groups[run.arm, metric], metric, rivals, run.is_stream)
        rows.append(row)
    return rows


def score_table(runs: list[Run], args: Args) -> DataFrame:
    """A row for each environment and arm, and a column for each chosen metric."""
    usual = ["lifetime_return", *HEADLINES, "final_return", "final_performance", *PRIMARY]
    shown = args.column or [*usual, "forward_transfer", *args.primary, "heldout_return"]
    columns = {metric: METRICS.get(metric, f"logged {metric}") for metric in shown}
    hidden = {task for run in runs if len(run.tasks) > MOST_TASKS for task in run.tasks}
    hidden |= set() if any(run.is_sequence for run in runs) else {"all"}  # it would repeat a row
    places = dict(list(score_runs(runs).groupby("env_id")))
    places = {x: places[x] for x in ["all", *places] if x in places.keys() - hidden}
    rows = [{"Where": short(x)} | row for x in places for row in arm_rows(runs, places[x], columns)]
    return DataFrame(rows).fillna("-")


def iqm_table(runs: list[Run]) -> DataFrame:
    """In each environment, 1 is the best score of any run, and 0 is 0 or the worst."""
    table = score_runs([run for run in runs if not run.is_imported]).sort_values("seed")
    table = table.query("metric in @HEADLINES and env_id != 'all'")
    if min(table["arm"].nunique(), table["env_id"].nunique()) < 2:
        return DataFrame()
    floor = table.groupby("env_id")["value"].transform("min").clip(upper=0)
    span = table.groupby("env_id")["value"].transform("max") - floor
    rows = []
    for arm, own in ((table["value"] - floor) / span.clip(lower=1e-9)).groupby(table["arm"]):
        samples = [x.to_numpy() for _, x in own.groupby(table["env_id"])]
        rows.append((arm, str(len(samples)), within(*iqm(samples, runs[0].experiment == "task"))))
    return DataFrame(rows, columns=["Arm", "Environments", "Scaled return"])


def pair_notes(pairs: list[Pair], comparisons: DataFrame) -> Iterator[str]:
    """Why two arms have no verdict, and what else sets them apart."""
    judged = comparisons[comparisons["primary"]].groupby(["experiment", "arm_a", "arm_b"]).groups
    for a, b in pairs:
        if (a.experiment, a.arm, b.arm) not in judged:
            yield f"{a.arm} and {b.arm} get no verdict: {why_unlike(a, b) or 'no score is shared'}."
        elif reason := why_unlike(a, b):
            yield f"{a.arm} and {b.arm} lack some verdicts: {reason}."
        shared = a.settings.keys() & b.settings.keys() - {"exp_name", "script"}
        keys = [key for key in varying_settings(a, b) if key in shared]  # a CNN has no --graph
        if others := [f"{x} ({show_setting(a, x)} against {show_setting(b, x)})" for x in keys]:
            yield f"{a.arm} and {b.arm} differ in {', '.join(others)}."
    if not pairs:
        yield "No arm has a baseline with the same experiment and tasks, so none are compared."


def pretraining(config: dict[str, Any]) -> int:
    source = config.get("source")
    return source["step"] + pretraining(source) if source else 0


def run_notes(runs: list[Run], papers: Sequence[Run] = ()) -> Iterator[str]:
    """What was pooled, and what the runs lack."""
    for (arm, _, seed), own in grouped(runs, lambda x: (x.name, x.env_id, x.seed)).items():
        if len(own) > 1:
            listed = ", ".join(run.path for run in own)
            yield f"Runs of seed {seed} of {arm} differ, and count as their mean: {listed}."

    for arm, own in grouped([x for x in runs if x.config.get("source")], lambda x: x.arm).items():
        steps = " or ".join(f"{n:,}" for n in sorted({pretraining(run.config) for run in own}))
        yield f"{arm} starts from weights with {steps} steps of pretraining, which no curve shows."

    setups = [{"precision": x.config.get("precision")} | x.config.get("versions", {}) for x in runs]
    for name, values in DataFrame(setups, dtype=object).items():
        if len(counts := values.str.split("+").str[0].value_counts()) > 1:
            listed = ", ".join(f"{value} in {n}" for value, n in sorted(counts.items()))
            yield f"The runs differ in {name}, which can change their course: {listed}."

    gaps: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        who = f"{run.arm}, seed {run.seed}"
        if "evals" not in run.logs:
            gaps["No evaluations, so curves but no scores"].add(who)
        for _, metric, value in scores_of(run):
            if pd.isna(value) and not metric.startswith("success_"):
                gaps[f"No {metric}, because a value that it needs is missing"].add(who)
        if run.is_sequence and not run.references and any(x.references for x in runs):
            gaps["No forward transfer: no arm on one task has its network and flags"].add(run.arm)
        if "summaries.json" not in run.slim and run in papers:
            gaps["No whole episodes.csv, so not in the paper's figures and tests"].add(who)
    yield from (f"{gap}: {'; '.join(sorted(names))}." for gap, names in sorted(gaps.items()))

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
    """Long cells are folded. With the package graphicx, a table that is too wide also shrinks."""

    def escape(text: str, width: int = 26) -> str:
        lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
        folded = r"\\".join(line.translate(str.maketrans(LATEX)) for line in lines)
        folded = re.sub(r"(?<![\w-])-(?=\d)", "$-$", folded)
        return r"\begin{tabular}[t]{@{}l@{}}" + folded + r"\end{tabular}" if lines[1:] else folded

    cells = cells_of(table, escape, r"\textbf{%s}", r"\emph{%s}")
    text = cells.set_axis([escape(x, 14) for x in table], axis=1).to_latex(index=False)
    return (FITTED % re.sub(r"(?m)^\\(top|mid|bottom)rule$", r"\\hline", text.strip())).encode()


def csv_file(table: DataFrame) -> bytes:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    harmless = table.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    return harmless.to_csv(index=False, float_format="%.12g", lineterminator="\n").encode()


def make_report(args: Args, runs: list[Run], left_out: LeftOut) -> tuple[dict[str, bytes], str]:
    """The content of each file, and what to print."""
    if unknown := set(args.column) - set(score_runs(runs)["metric"]):
        raise ValueError(f"--column {min(unknown)} is not scored. scores.csv lists the metrics")
    pairs = arm_pairs(runs, args.baseline)
    compared = compare(runs, pairs, args.primary, args.margin)
    papers = papers_of(runs, args)
    tables = {"scores": score_runs(runs), "comparisons": compared[COMPARISON_COLUMNS]}
    tables["paper_tests"] = paper_tests(papers, pairs)
    files = {f"{name}.csv": csv_file(table) for name, table in tables.items() if len(table)}

    references = {own[0].only_task for run in runs for own in run.references.values()}
    shown = [run for run in runs if run.only_task not in references]
    rule = RULE.format(margin=args.margin)
    sections = [("comparisons", "Verdicts", verdict_table(compared, args.margin), rule)]
    for kind, own in grouped(shown, lambda run: run.experiment).items():
        sections += [(f"{kind}_scores", f"Scores: {kind} switch", score_table(own, args), SCORES)]
        sections += [(f"{kind}_iqm", "Over all environments", iqm_table(own), IQM)]
    parts = ["# Report"]
    for name, title, table, note in [section for section in sections if len(section[2])]:
        files[f"{name}.tex"] = latex_table(table)
        parts += [f"## {title}", markdown_table(table), note]

    notes = [*pair_notes(pairs, compared), *run_notes(runs, papers)]
    notes += [f"Every run is scored as if it had ended at step {args.until}."] if args.until else []
    summary = "\n\n".join([*parts[2:3], "\n".join(notes)]).strip()  # the first table, and notes
    notes += [PAPER] if "paper_tests.csv" in files else []
    notes += [f"Left out: {path}: {reason}" for path, reason in left_out.items()]
    parts += ["## Notes", TERMS, "\n".join(f"- {escape_markdown(x)}" for x in notes), "## Figures"]
    files |= draw(shown, args)
    for name in [name[:-4] for name in files if name.endswith(".png")]:
        parts += [f"![{name}]({name}.png)", CAPTIONS[name.rpartition("_")[2]]]
    files["report.md"] = ("\n\n".join(parts) + "\n").encode()
    return files, summary


def write_report(out: Path, files: dict[str, bytes]) -> None:
    """The earlier report goes. A file that is not as we wrote it stays, or moves out of the way."""
    out.mkdir(parents=True, exist_ok=True)
    manifest = out / ".written"  # the hash of each file of ours
    earlier = manifest.read_text("utf-8", "replace") if manifest.exists() else ""
    kept = next(out / f"kept-{n}" for n in count(1) if not (out / f"kept-{n}").exists())
    for path in sorted(out.iterdir()):
        if path.is_file() and f"{digest(path.read_bytes())} {path.name}\n" in earlier:
            path.unlink()
        elif path.name in files:
            os.renames(path, kept / path.name)
            print(f"{path} is not as analyze.py wrote it, so it is now in {kept}")
    manifest.write_text("".join(f"{digest(x)} {name}\n" for name, x in files.items()), "utf-8")
    for name, content in files.items():
        (out / name).write_bytes(content)


# ==== From Python, and from the command line ======================================================
def open_runs(args: Args, say: Callable[[str], None]) -> tuple[list[Run], list[Run], LeftOut]:
    """The runs of the chosen arms, all that were read, and those that were left out."""
    found, left_out = read_runs(args.paths, args.until, args.beside)
    name_arms(found, args.pool if found else ())
    runs = without_repeats(found, left_out)
    for path, reason in left_out.items():
        say(f"left out {path}: {reason}")
    require(runs, f"no finished run in {', '.join(map(str, args.paths)) or 'any PATH'}")
    link_references(runs)
    return label_arms(runs, args.label, args.arm), found, left_out


def load(*paths: Any, pool: Sequence[str] = (), until: int | None = None) -> list[Run]:
    """The runs in folders and zips, in arms. A warning names each that is left out or averaged."""
    args = Args(list(paths), pool=tuple(np.atleast_1d(pool).tolist()), until=until)
    runs, _, _ = open_runs(args, warnings.warn)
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
    *paths: Any, baseline: Any = None, primary: Any = (), margin: float = MARGIN, **options: Any
) -> DataFrame:
    """The table of comparisons.csv. Further options are those of `load`."""
    runs = load(*paths, **options)
    pairs = arm_pairs(runs, [baseline] if baseline else [])
    return compare(runs, pairs, np.atleast_1d(primary).tolist(), margin)[COMPARISON_COLUMNS]


def main() -> None:
    args = tyro.cli(Args, description=(__doc__ or "").partition("\n\n")[0])
    plt.switch_backend("agg")
    try:
        if args.pack and (args.pack.suffix.lower() != ".zip" or args.until):
            raise ValueError("--pack needs a name that ends in .zip, and whole runs: no --until")
        runs, found, left_out = open_runs(args, print)
        files, summary = make_report(args, runs, left_out)
        if args.pack:
            pack(found, args.pack.expanduser())
        write_report(args.out.expanduser(), files)
    except (ValueError, *READ_ERRORS) as error:
        sys.exit(f"error: {error}")
    print(summary, f"report: {args.out.expanduser() / 'report.md'}", sep="\n")


if __name__ == "__main__":
    main()
