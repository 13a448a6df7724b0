"""Make the published CSV files, figures and tables of claims from each suite's runs.zip.

python dev/publish.py
"""

import contextlib
import io
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import tyro
from pandas import DataFrame

ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(ROOT), str(ROOT / "tools")]
import analyze  # noqa: E402
import claims  # noqa: E402
import headline  # noqa: E402
import tables  # noqa: E402
from sweep.suites import CLAIMS, MARGIN, SUITES, Claim, design_of, primary_metrics  # noqa: E402

TABLES = ("scores.csv", "comparisons.csv", "paper_tests.csv", "episode_counts.csv")
FIGURES = {
    "paper": ("figure3.png", "figure4.png", "domains.png", "tasks.png"),
    "retraining": ("domains.png",),
    "sb3": ("figure3.png",),
    "graphs": ("domains.png",),
    "continual": ("tasks.png",),
    "cells": (),
    "zoo": (),
    "encoders": ("domains.png",),
    "sequence": ("tasks.png",),
}
# In the page, a table follows "<!-- claims of paper, retraining -->".
CLAIMS_TABLE = re.compile(r"(?m)^(<!-- claims of (.*) -->\n\n)(?:\|.*\n)*")
PAGES = {
    "zoo": "standard-tasks.md",
    "encoders": "standard-tasks.md",
    "cells": "results.md",
    "invariance": "results.md",
    "precision": "performance.md",
    "tuning": "sequence.md",
    "sequence": "sequence.md",
}


@dataclass
class Args:
    results: Path = ROOT / "docs" / "results"
    """holds SUITE/runs.zip, and gets the files. The page is this path with .md added"""


def load_suite(suite: str, pack: Path) -> list[analyze.Run]:
    """Refuses a zip from which the claims would silently miss runs."""
    runs, left_out = analyze.read_runs([pack])
    analyze.name_arms(runs, ())
    analyze.link_references(runs)
    if left_out:
        path, reason = left_out[0]
        raise ValueError(f"{path}: {reason}")

    known = {arm for x in CLAIMS if x.suite == suite for arm in (x.arm, x.against)}
    known |= {name for x in SUITES[suite] for name in re.findall(r"--exp-name (\S+)", x.flags)}
    if strangers := [run.arm for run in runs if run.arm not in known and not run.is_reference]:
        raise ValueError(f"{pack} holds {strangers[0]}, which is not an arm of {suite}")
    return runs


def episode_counts(runs: list[analyze.Run]) -> DataFrame:
    """The paper's degrees of freedom imply these, so they hint at its unstated settings."""
    rows = []
    for run in runs:
        episodes = int(run.logs["curve"]["episodes"].sum())
        rows.append((claims.name_of(run.arm), run.seed, run.env_id, episodes))
    return DataFrame(rows, columns=["arm", "seed", "env_id", "episodes"])


def write_report(suite: str, pack: Path, out: Path) -> None:
    """A suite that is half done may lack a baseline or a primary metric."""
    runs = load_suite(suite, pack)
    arms = sorted({run.arm for run in runs})
    metrics = set(analyze.score_runs(runs)["metric"])
    args = analyze.Args(
        paths=[pack],
        out=out,
        baseline=tuple(arm for arm in design_of(suite).baselines if arm in arms),
        primary=tuple(metric for metric in primary_metrics(suite) if metric in metrics),
        margin=MARGIN,
        label=tuple(f"{arm}={claims.name_of(arm)}" for arm in arms),
    )
    with contextlib.redirect_stdout(io.StringIO()):
        analyze.analyze(args)
    (out / "episode_counts.csv").write_bytes(analyze.csv_file(episode_counts(runs)))


def judge_suite(suite: str, report: Path) -> dict[Claim, claims.Row]:
    scores = DataFrame(columns=["arm", "seed", "env_id", "metric", "value"])
    comparisons = DataFrame()
    if report.exists():
        scores = pd.read_csv(report / "scores.csv")
        comparisons = pd.read_csv(report / "comparisons.csv")
    return {x: claims.judge(x, scores, comparisons) for x in CLAIMS if x.suite == suite}


def with_tables(page: str, judged: dict[Claim, claims.Row]) -> str:
    def table(match: re.Match[str]) -> str:
        chosen = [claim for claim in CLAIMS if claim.suite in match[2].split(", ")]
        return match[1] + claims.markdown({claim: judged[claim] for claim in chosen})

    return CLAIMS_TABLE.sub(table, page)


def write_table(suite: str, results: Path, report: Path) -> None:
    """In its page, it follows "<!-- table of SUITE -->"."""
    table = analyze.markdown_table(tables.MAKERS[suite](results / suite, report))
    page = results.with_name(PAGES[suite])
    place = rf"(?m)^(<!-- table of {suite} -->\n\n)(?:\|.*\n)*"
    text = re.sub(place, lambda match: f"{match[1]}{table}\n", page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")


def publish(results: Path, scratch: Path) -> None:
    """Nothing is written until every suite has been judged."""
    page = results.with_name(f"{results.name}.md")
    text = page.read_text(encoding="utf-8-sig")
    judged: dict[Claim, claims.Row] = {}
    for suite in FIGURES:
        if (results / suite / "runs.zip").exists():
            write_report(suite, results / suite / "runs.zip", scratch / suite)
        judged |= judge_suite(suite, scratch / suite)

    for suite, figures in FIGURES.items():
        for name in figures + (TABLES[:2] if suite in PAGES else TABLES):
            if (scratch / suite / name).exists():
                shutil.copy(scratch / suite / name, results / suite)
    rows = DataFrame([judged[claim] for claim in CLAIMS], columns=claims.COLUMNS)
    (results / "claims.csv").write_bytes(analyze.csv_file(rows))
    page.write_text(with_tables(text, judged), encoding="utf-8")
    for suite in PAGES:
        if (results / suite / "runs.zip").exists():
            write_table(suite, results, scratch / suite)
    if all((scratch / suite).exists() for suite in ("paper", "sequence")):
        headline.draw(results)
    print(f"{(rows['verdict'] != 'not run').sum()} of {len(rows)} rows have a verdict in {page}")


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            publish(args.results.resolve(), Path(scratch))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
