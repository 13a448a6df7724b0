"""Make the published CSV files, figures and tables of claims from each suite's runs.zip.

python dev/publish.py
"""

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
import pictures  # noqa: E402
import tables  # noqa: E402
from claims import CLAIMS, Claim  # noqa: E402
from sweep.suites import MARGIN, SUITES, design_of  # noqa: E402
from sweep.tiers import OUTSIDE_ARMS  # noqa: E402

FIGURES = {  # each suite that gets CSV files, with its figures
    "paper": ("figure3.png", "figure4.png", "domains.png", "tasks.png"),
    "sequence": ("sequence.png",),
    "stream": ("sequence.png", "heatmap.png"),
} | dict.fromkeys("retraining sb3 graphs continual cells zoo map encoders".split(), ())
# In the page, a table follows "<!-- claims of paper, retraining -->".
CLAIMS_TABLE = re.compile(r"(?m)^(<!-- claims of (.*) -->\n\n)(?:\|.*\n)*")
TABLE = re.compile(r"(?m)^(<!-- table of (.*) -->\n\n)(?:\|.*\n)*")  # likewise, in any page


@dataclass
class Args:
    results: Path = ROOT / "docs" / "results"
    """holds SUITE/runs.zip, and gets the files. The page is this path with .md added"""


def references_of(arms: list[analyze.Arm]) -> set[str]:
    return {other.name for arm in arms for other in arm.references.values()}


def load_suite(suite: str, pack: Path) -> list[analyze.Arm]:
    """Refuses a zip from which the claims would silently miss runs."""

    def refuse(message: str) -> None:
        raise ValueError(message)

    arms, _, _ = analyze.open_arms(analyze.Args([pack]), refuse)
    known = {arm for x in CLAIMS if x.suite == suite for arm in (x.arm, x.against)}
    known |= {name for x in SUITES[suite] for name in re.findall(r"--exp-name (\S+)", x.flags)}
    known |= references_of(arms) | OUTSIDE_ARMS
    if strangers := [arm.name for arm in arms if arm.name not in known]:
        raise ValueError(f"{pack} holds {strangers[0]}, which is not an arm of {suite}")
    return analyze.label_arms(arms, [f"{x.name}={claims.name_of(x.name)}" for x in arms])


def episode_counts(arms: list[analyze.Arm]) -> DataFrame:
    """The paper's degrees of freedom imply these, so they hint at its unstated settings."""
    rows = []
    for arm in arms:
        for run in arm.runs:
            rows.append((arm.label, run.seed, run.env_id, int(run.logs["curve"]["episodes"].sum())))
    return DataFrame(rows, columns=["arm", "seed", "env_id", "episodes"])


def write_report(suite: str, pack: Path, out: Path) -> None:
    """A suite that is half done may lack a baseline or a primary metric."""
    arms = load_suite(suite, pack)
    scores = analyze.score(arms)
    names = {arm.name for arm in arms}
    pairs = analyze.arm_pairs(arms, [x for x in design_of(suite).baselines if x in names])
    primary = [x for x in design_of(suite).primary if x in set(scores.dropna()["metric"])]
    found = {
        "scores": analyze.scores_of(scores, *arms),
        "comparisons": analyze.compare(scores, pairs, primary, MARGIN)[analyze.COMPARISON_COLUMNS],
    }
    if any(claim.suite == suite for claim in CLAIMS):
        found["paper_tests"] = analyze.paper_tests(arms, pairs)
        found["episode_counts"] = episode_counts(arms)

    files = {f"{name}.csv": analyze.csv_file(table) for name, table in found.items() if len(table)}
    if FIGURES[suite]:
        drawn = analyze.draw(analyze.without_references(arms), analyze.Args([pack], width="page"))
        files |= {name: content for name, content in drawn.items() if name in FIGURES[suite]}
    out.mkdir()
    for name, content in files.items():
        (out / name).write_bytes(content)


def judge_suite(suite: str, report: Path) -> dict[Claim, claims.Row]:
    scores = DataFrame(columns=["arm", "seed", "env_id", "metric", "value"])
    comparisons = DataFrame()
    if report.exists():
        scores = pd.read_csv(report / "scores.csv")
    if (report / "comparisons.csv").exists():
        comparisons = pd.read_csv(report / "comparisons.csv")
    return {x: claims.judge(x, scores, comparisons) for x in CLAIMS if x.suite == suite}


def with_tables(page: str, judged: dict[Claim, claims.Row]) -> str:
    def table(match: re.Match[str]) -> str:
        chosen = [claim for claim in CLAIMS if claim.suite in match[2].split(", ")]
        return match[1] + claims.markdown({claim: judged[claim] for claim in chosen})

    return CLAIMS_TABLE.sub(table, page)


def write_tables(page: Path, results: Path) -> None:
    def table(match: re.Match[str]) -> str:
        return f"{match[1]}{analyze.markdown_table(tables.MAKERS[match[2]](results))}\n"

    page.write_text(TABLE.sub(table, page.read_text(encoding="utf-8")), encoding="utf-8")


def publish(results: Path, scratch: Path) -> None:
    """Nothing is written until every suite has been judged."""
    page = results.with_name(f"{results.name}.md")
    text = page.read_text(encoding="utf-8-sig")
    judged: dict[Claim, claims.Row] = {}
    for suite in FIGURES:
        if (results / suite / "runs.zip").exists():
            write_report(suite, results / suite / "runs.zip", scratch / suite)
        judged |= judge_suite(suite, scratch / suite)

    for file in scratch.glob("*/*"):
        shutil.copy(file, results / file.parent.name)
    rows = DataFrame([judged[claim] for claim in CLAIMS], columns=claims.COLUMNS)
    (results / "claims.csv").write_bytes(analyze.csv_file(rows))
    page.write_text(with_tables(text, judged), encoding="utf-8")
    for other in results.parent.glob("*.md"):
        write_tables(other, results)
    if all((results / suite).exists() for suite in ("tuning", "stream-tuning")):
        (results / "tuning.csv").write_bytes(analyze.csv_file(tables.tuning_grids(results)))
    if all((scratch / suite).exists() for suite in ("zoo", "stream", "encoders")):
        pictures.draw(results)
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
