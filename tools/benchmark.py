"""Print the benchmark's table: each method's scores, what it stores and what it is told.

    python tools/benchmark.py docs/results/stream/runs.zip runs/mine-stream

tools/reproduce.py does this for you after it has trained a tier.
"""

import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any

import pandas as pd
import tyro
from pandas import DataFrame, Series

sys.path.append(str(Path(__file__).resolve().parent.parent))
import analyze  # noqa: E402
from sweep.tiers import CEILING  # noqa: E402

COLUMNS = {
    "lifetime_return": "Lifetime return",
    "final_performance": "Final return",
    "success_final_performance": "Final success",
    "forgetting": "Forgetting",
}
BUDGET = 1_000_000  # bytes that a method on the stream may keep beyond fine-tuning's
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


def protocol_of(run: analyze.Run) -> dict[str, Any]:
    return {
        "tasks": sorted(set(run.cycle)),
        "steps": (run.total, run.steps[1], sorted(Counter(run.cycle).values())),
        "surveys": run.flags["surveys"],
        "view size": run.flags["view_size"],
        "pretraining": analyze.pretraining(run.config),
    }


def faults(runs: list[analyze.Run]) -> dict[str, str]:
    """For each arm that is off the stream's protocol, how. Fine-tuning sets the protocol."""
    runs = [run for run in runs if run.is_stream and run.is_sequence and run.name != CEILING]
    usual = next((run for run in runs if run.name == "fine-tuning"), None)
    if not usual:
        return {}
    found: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        own = protocol_of(run)
        found[run.arm] |= {f"other {x}" for x, due in protocol_of(usual).items() if own[x] != due}
        if "stored" not in run.config:
            found[run.arm].add("memory not counted")
        elif run.config["stored"] > usual.config.get("stored", inf) + BUDGET:
            found[run.arm].add("over the budget")
    return {arm: ", ".join(sorted(own)) for arm, own in found.items() if own}


def unranked(runs: list[analyze.Run]) -> dict[str, str]:
    """Why each of some arms of a stream stands below the ranking."""
    seeds = {own[0].arm: {run.seed for run in own} for own in analyze.arms_of(runs)}
    streams = [run for run in runs if run.is_stream]
    usual = seeds.get("fine-tuning")
    notes = {x.arm: "other seeds" for x in streams if usual and seeds[x.arm] != usual}
    notes |= {x.arm: "reference" for x in streams if x.config.get("joint") or x.name == CEILING}
    return notes | {arm: f"no verdict: {fault}" for arm, fault in faults(runs).items()}


def reference_rows(runs: list[analyze.Run]) -> list[dict[str, Any]]:
    """For each agent that has learned every task alone, its final scores."""
    whole = [run.references for run in runs if set(run.references) == set(run.cycle)]
    rows = []
    for references in {frozenset(x[0].name for x in own.values()): own for own in whole}.values():
        alone = [run for group in references.values() for run in group]
        scores = analyze.score_runs(alone).query("env_id != 'all' and metric in @COLUMNS")
        seeds = scores.pivot_table("value", ["metric", "seed"], "env_id").dropna().mean(axis=1)
        row = {COLUMNS[name]: analyze.marked(x, name, [x]) for name, x in seeds.groupby("metric")}
        row["Seeds"] = str(seeds.index.unique("seed").size)
        rows.append(row | {"Arm": f"{alone[0].settings['exp_name']}: each task by itself"})
    return rows


def table(runs: list[analyze.Run]) -> DataFrame:
    """A row for each method, with its means over the tasks."""
    runs = [run for run in runs if run.is_sequence]
    if not runs:
        raise ValueError("none of these runs trains on a sequence of tasks")
    transfer = "success_forward_transfer" if runs[0].is_stream else "forward_transfer"
    columns = COLUMNS | {transfer: "Forward transfer"}
    scores = analyze.score_runs(runs).query("env_id == 'all'")
    notes = unranked(runs)
    rows = analyze.arm_rows([run for run in runs if run.arm not in notes], scores, columns)
    for arm, note in sorted(notes.items(), key=lambda item: item[::-1]):
        alone = analyze.arm_rows([run for run in runs if run.arm == arm], scores, columns)
        rows += [row | {"Note": note} for row in alone]
    needs = {own[0].arm: needs_of(own) for own in analyze.arms_of(runs)}
    found = DataFrame([*(row | needs[row["Arm"]] for row in rows), *reference_rows(runs)])
    last = [*columns.values(), "Stores", "Told", "Minutes", "Note"]
    return found[sorted(found, key=lambda x: last.index(x) if x in last else -1)].fillna("-")


def effects(runs: list[analyze.Run]) -> DataFrame:
    """The mean change in each task's return over a visit to each task."""
    rows = []
    for run in runs:
        if run.is_sequence and "evals" in run.logs and not (run.is_stream or "joint" in run.config):
            for env_id, column in run.by_task["return"].items():
                score = column.to_numpy()
                for task, start, end in analyze.visits_of(run):
                    rows.append((run.arm, run.seed, task, env_id, score[end] - score[start]))
    keys = ["arm", "seed", "trained", "env_id"]
    changes = DataFrame(rows, columns=[*keys, "change"]).groupby(keys, as_index=False)["change"]
    return changes.agg(analyze.whole_mean).dropna()


def run(args: Args) -> None:
    runs, _, _ = analyze.open_runs(analyze.Args(args.paths), print)
    found = table(runs)
    if unknown := set(args.column) - set(found):
        raise ValueError(f"--column {min(unknown)} is none of {', '.join(found)}")
    found = found.filter(list(dict.fromkeys(["Arm", *(args.column or found), "Note"])))
    text = analyze.markdown_table(found)
    print(text)
    if args.out:
        files = {"table.md": f"{text}\n".encode(), "table.tex": analyze.latex_table(found)}
        if len(changes := effects(runs)):
            files["effects.csv"] = analyze.csv_file(changes)
        analyze.write_report(args.out.expanduser() / "benchmark", files)


def main() -> None:
    try:
        run(tyro.cli(Args, description=__doc__))
    except (ValueError, *analyze.READ_ERRORS) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
