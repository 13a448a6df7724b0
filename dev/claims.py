"""Judge the claims of suites.py from a report's scores and comparisons."""

from typing import Any

from pandas import DataFrame, Series
from scipy import stats

from analyze import ALPHA, verdict
from sweep.suites import MARGIN, SUITES, Claim, design_of

NAMES = {
    "ppo_cnn_domain": "CNN",
    "ppo_gnn_domain": "GNN",
    "ppo_cnn_task": "CNN",
    "ppo_gnn_task": "GNN",
    "ppo_cnn_task_replay": "CNN with replay",
    "ppo_gnn_task_replay": "GNN with replay",
}
COLUMNS = """claim suite env_id metric arm against seeds planned value against_value estimate
    ci_low ci_high verdict holds""".split()
Row = dict[str, Any]


def name_of(arm: str) -> str:
    return NAMES.get(arm, arm)


def env_of(claim: Claim) -> str:
    entry = next(entry for entry in SUITES[claim.suite] if entry.label == claim.label)
    if entry.experiment == "task":
        return "all"
    flags = entry.flags.split()
    return flags[flags.index("--env-id") + 1]


def rows_of(table: DataFrame, **cells: str) -> DataFrame:
    return table[(table[list(cells)] == Series(cells)).all(axis=1)]


def against_a_level(values: Series, level: float) -> Row:
    """Student's 95% interval, under the rule that judges two arms."""
    gap = values.mean() - level
    reach = stats.t.isf(ALPHA / 2, len(values) - 1) * values.sem()
    return {
        "value": values.mean(),
        "against_value": level,
        "estimate": gap,
        "ci_low": gap - reach,
        "ci_high": gap + reach,
        "verdict": verdict(gap - reach, gap + reach, len(values), MARGIN),
    }


def between_means(values: Series, comparison: Series) -> Row:
    return {
        "value": values.mean(),
        "against_value": values.mean() - comparison["difference"],
        "estimate": comparison["difference"],
        "ci_low": comparison["verdict_low"],
        "ci_high": comparison["verdict_high"],
        "verdict": comparison["verdict"],
    }


def between_spreads(comparison: Series) -> Row:
    """Brown-Forsythe's test. Two SDs have no margin, so they never tie."""
    return {
        "value": comparison["sd_a"],
        "against_value": comparison["sd_b"],
        "estimate": comparison["sd_a"] - comparison["sd_b"],
        "verdict": "differs" if comparison["spread_p"] < ALPHA else "undecided",
    }


def holds(claim: Claim, found: Row) -> str:
    outcome = found["verdict"]
    if outcome == "undecided":
        return "open"
    if outcome == "differs":
        outcome = "higher" if found["value"] > found["against_value"] else "lower"
    return "yes" if outcome in claim.holds_if.split() else "no"


def judge(claim: Claim, scores: DataFrame, comparisons: DataFrame) -> Row:
    """A row of claims.csv. It has no figures until every planned seed is in."""
    where = {"env_id": env_of(claim), "metric": claim.metric}
    arms = [name_of(arm) for arm in (claim.arm, claim.against) if isinstance(arm, str)]
    samples = [rows_of(scores, arm=arm, **where) for arm in arms]
    planned = design_of(claim.suite).planned_seeds()
    if extra := {seed for sample in samples for seed in sample["seed"]} - set(planned):
        raise ValueError(f"seed {min(extra)} of {claim.suite} is not one that suites.py fixes")

    row: Row = {"claim": claim.text, "suite": claim.suite, **where}
    row["arm"] = arms[0]
    row["against"] = arms[1] if len(arms) > 1 else "level"
    row["seeds"] = min(map(len, samples))
    row["planned"] = len(planned)
    if row["seeds"] < row["planned"]:
        return row | {"verdict": "not run", "holds": "open"}

    values = samples[0]["value"]
    if isinstance(claim.against, str):
        comparison = rows_of(comparisons, arm_a=arms[0], arm_b=arms[1], **where).iloc[0]
        found = between_spreads(comparison) if claim.spread else between_means(values, comparison)
    else:
        found = against_a_level(values, claim.against)
    return row | found | {"holds": holds(claim, found)}


def table_row(claim: Claim, row: Row) -> list[str]:
    place = "all tasks" if row["env_id"] == "all" else row["env_id"].split("-")[1]
    measure = f"`{claim.metric}`, {place}"
    if claim.spread:
        measure = f"SD of {measure}"
    if row["verdict"] == "not run":
        pair = f"{row['arm']} against {name_of(str(claim.against))}"
        progress = f"{row['seeds']} of {row['planned']} seeds"
        return [claim.text, "not run", measure, pair, "", progress]

    scores = "{arm} {value:.3f}, {against} {against_value:.3f}".format_map(row)
    estimate = f"{row['estimate']:+z.3f}"
    if not claim.spread:
        estimate += " ({ci_low:+.3f} to {ci_high:+.3f})".format_map(row)
    outcome = f"{row['verdict']}, {row['seeds']} seeds"
    return [claim.text, f"**{row['holds']}**", measure, scores, estimate, outcome]


def markdown(judged: dict[Claim, Row]) -> str:
    header = ["Claim", "Holds", "Measure", "Scores", "Difference", "Verdict"]
    lines = [header, ["---"] * len(header)]
    lines += [table_row(claim, row) for claim, row in judged.items()]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
