"""Print the benchmark's table: each method's scores, what it stores and what it is told.

    python tools/benchmark.py docs/results/stream/runs.zip runs/mine-stream

tools/reproduce.py does this for you after it has trained a tier.
"""

import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import tyro
from pandas import DataFrame, Series

sys.path.append(str(Path(__file__).resolve().parent.parent))
import analyze  # noqa: E402
from analyze import Arm  # noqa: E402
from stream import BUDGET, Stream  # noqa: E402
from sweep.tiers import CEILING, WALKER  # noqa: E402

COLUMNS = {
    "lifetime_return": "Lifetime return",
    "final_performance": "Final return",
    "success_final_performance": "Final success",
    "forgetting": "Forgetting",
}
TOLD = ["nothing", "the switches", "the task, in training", "the task, in tests too"]


@dataclass
class Args:
    paths: tyro.conf.Positional[list[Path]]
    """run folders, or folders and zip files that hold them"""
    column: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """show only this column, such as Forgetting or "Final return"; may be repeated"""
    out: Path | None = None
    """a report's folder. The files go to benchmark/ in it: table.md, table.tex and effects.csv"""


def needs_of(runs: list[analyze.Run]) -> dict[str, str]:
    """What a method keeps, what its script's `Told:` lines say that it is told, and its time."""
    config = max((run.config for run in runs), key=lambda config: config.get("stored", 0))
    told = ["nothing", *config.get("told", [])]
    most = max(told, key=lambda words: TOLD.index(words) if words in TOLD else len(TOLD))
    is_edited = config.get("edited") or config.get("release") == "edited"  # in older folders
    if is_edited and most != TOLD[-1]:
        most = f"{most}, at least" if len(told) > 1 else "-"
    noted = Series([run.slim["finished"].decode("utf-8-sig") for run in runs])
    minutes = pd.to_numeric(noted, errors="coerce").mean()
    return {
        "Stores": f"{config['stored']:,} B" if "stored" in config else "-",
        "Told": most if "told" in config else "-",
        "Minutes": f"{minutes:.1f}" if pd.notna(minutes) else "-",
    }


def schedule_of(run: analyze.Run) -> tuple[Any, ...]:
    """Its tasks, its steps and its surveys, whatever order its seed gives them."""
    visits = tuple(sorted(Counter(run.cycle).values()))
    return frozenset(run.cycle), (run.steps[-1], run.steps[1], visits), run.flags["surveys"]


def due_schedule(arms: list[Arm]) -> tuple[Any, ...]:
    """The benchmark's, if an arm keeps it. On a stream of the user's own, that of most arms."""
    usual = Stream()
    phases = Counter(usual.schedule())
    steps = (usual.total_timesteps, usual.phase_steps, tuple(sorted(phases.values())))
    published = (frozenset(phases), steps, usual.surveys)

    baseline_first = sorted(arms, key=lambda arm: arm.settings["exp_name"] != "fine-tuning")
    counts = Counter(schedule_of(arm.runs[0]) for arm in baseline_first)
    return published if published in counts else counts.most_common(1)[0][0]


def faults_of(run: analyze.Run, due: tuple[Any, ...]) -> list[str]:
    tasks, steps, surveys = schedule_of(run)
    rules = {
        "other tasks": tasks != due[0],
        "other steps": steps != due[1],
        "other surveys": surveys != due[2],
        "other view size": run.flags["view_size"] != 7,
        "pretraining": analyze.pretraining(run.config) > 0,
        "memory not counted": "stored" not in run.config,
        "over the budget": run.config.get("stored", 0) > BUDGET,
    }
    return [fault for fault, is_broken in rules.items() if is_broken]


def faults(arms: list[Arm]) -> dict[str, str]:
    """For each arm that breaks the stream's rules, how."""
    arms = analyze.restricted(arms, lambda run: run.is_stream and run.is_sequence)
    arms = [arm for arm in arms if arm.name != CEILING]
    if not arms:
        return {}
    due = due_schedule(arms)
    found = {arm.label: {x for run in arm.runs for x in faults_of(run, due)} for arm in arms}
    return {label: ", ".join(sorted(own)) for label, own in found.items() if own}


def unranked(arms: list[Arm]) -> dict[str, str]:
    """Why each of some arms of a stream stands below the ranking."""
    streams = [arm for arm in arms if arm.runs[0].is_stream]
    streams.sort(key=lambda arm: arm.settings["exp_name"] != "fine-tuning")
    seeds = {arm.label: frozenset(run.seed for run in arm.runs) for arm in streams}
    commonest = dict(Counter(seeds.values()).most_common(1))

    notes = {label: "other seeds" for label, own in seeds.items() if own not in commonest}
    for arm in streams:
        if arm.runs[0].config.get("joint") or arm.name in (CEILING, WALKER):
            notes[arm.label] = "reference"
    return notes | {label: f"no verdict: {fault}" for label, fault in faults(arms).items()}


def reference_rows(arms: list[Arm]) -> list[dict[str, Any]]:
    """For each agent that has learned every task alone, its final scores."""
    whole = [arm.references for arm in arms if set(arm.references) == set(arm.runs[0].cycle)]
    rows = []
    for references in {frozenset(x.name for x in own.values()): own for own in whole}.values():
        alone = list({(x.name, x.runs[0]): x for x in references.values()}.values())
        scores = analyze.score(alone).query("env_id != 'all' and metric in @COLUMNS")
        seeds = scores.pivot_table("value", ["metric", "seed"], "env_id").dropna().mean(axis=1)
        row = {COLUMNS[name]: analyze.mean_and_sd(x) for name, x in seeds.groupby("metric")}
        row["Seeds"] = seeds.index.unique("seed").size
        rows.append(row | {"Arm": f"{alone[0].settings['exp_name']}: each task by itself"})
    return rows


def table(arms: list[Arm]) -> DataFrame:
    """A row for each method, with its means over the tasks."""
    arms = analyze.restricted(arms, lambda run: run.is_sequence)
    if not arms:
        raise ValueError("none of these runs trains on a sequence of tasks")
    transfer = "success_forward_transfer" if arms[0].runs[0].is_stream else "forward_transfer"
    columns = COLUMNS | {transfer: "Forward transfer"}
    scores = analyze.score(arms).dropna().query("env_id == 'all'")

    notes = unranked(arms)
    ranked = analyze.best_first([x for x in arms if x.label not in notes], scores, columns)
    rows = analyze.arm_rows(ranked, scores, columns)
    for arm in sorted((x for x in arms if x.label in notes), key=lambda x: notes[x.label]):
        alone = analyze.arm_rows([arm], scores, columns)
        rows += [row | {"Note": notes[arm.label]} for row in alone]

    needs = {arm.label: needs_of(arm.runs) for arm in arms}
    rows = [row | needs[row["Arm"]] for row in rows] + reference_rows(arms)
    found = DataFrame(rows, dtype=object)
    last = [*columns.values(), "Stores", "Told", "Minutes", "Note"]
    return found[sorted(found, key=lambda x: last.index(x) if x in last else -1)].fillna("-")


def has_every_evaluation(run: analyze.Run) -> bool:
    return run.is_sequence and "evals" in run.logs and not (run.is_stream or "joint" in run.config)


def effects(arms: list[Arm]) -> DataFrame:
    """The mean change in each task's return over a visit to each task."""
    rows = []
    for arm in analyze.restricted(arms, has_every_evaluation):
        for run in arm.runs:
            for env_id, column in run.by_task["return"].items():
                score = column.to_numpy()
                for task, start, end in run.visits:
                    rows.append((arm.label, run.seed, task, env_id, score[end] - score[start]))
    keys = ["arm", "seed", "trained", "env_id"]
    changes = DataFrame(rows, columns=[*keys, "change"]).groupby(keys, as_index=False)["change"]
    return changes.agg(analyze.whole_mean).dropna()


def run(args: Args) -> None:
    arms, _, _ = analyze.open_arms(analyze.Args(args.paths), print)
    found = table(arms)
    if unknown := set(args.column) - set(found):
        raise ValueError(f"--column {min(unknown)} is none of {', '.join(found)}")
    found = found.filter(list(dict.fromkeys(["Arm", *(args.column or found), "Note"])))
    text = analyze.markdown_table(found)
    print(text)
    if args.out:
        files = {"table.md": f"{text}\n".encode(), "table.tex": analyze.latex_table(found)}
        if len(changes := effects(arms)):
            files["effects.csv"] = analyze.csv_file(changes)
        analyze.write_report(args.out.expanduser() / "benchmark", files)


def main() -> None:
    try:
        run(tyro.cli(Args, description=__doc__))
    except (ValueError, *analyze.READ_ERRORS) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
