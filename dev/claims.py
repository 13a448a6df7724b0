"""The claims, each with the one measure that was fixed for it beforehand, and their judging."""

from typing import Any, NamedTuple

from pandas import DataFrame, Series
from scipy import stats

from analyze import ALPHA, verdict
from sweep.suites import ENVS, MARGIN, SUITES, design_of

NAMES = {
    "ppo_cnn_domain": "CNN",
    "ppo_gnn_domain": "GNN",
    "ppo_cnn_task": "CNN",
    "ppo_gnn_task": "GNN",
    "ppo_cnn_task_replay": "CNN with replay",
    "ppo_gnn_task_replay": "GNN with replay",
    "ppo_gnn_task_self_imitation": "GNN with self-imitation",
    "ppo_gnn_task_sure_rehearsal": "GNN with sure rehearsal",
}
COLUMNS = """claim suite env_id metric arm against seeds planned value against_value estimate
    ci_low ci_high verdict holds""".split()
Row = dict[str, Any]


# ==== The claims ==================================================================================
class Claim(NamedTuple):
    """`arm` is held against another arm or a fixed level, and should come out as `holds_if`."""

    text: str
    suite: str
    label: str  # of the entry whose runs judge it
    metric: str
    arm: str
    against: str | float
    holds_if: str  # one or more of: lower, equivalent, higher
    spread: bool = False  # compare the SDs between seeds, not the means


CNN_DOMAIN = "ppo_cnn_domain"
GNN_DOMAIN = "ppo_gnn_domain"
CNN_TASK = "ppo_cnn_task"
GNN_TASK = "ppo_gnn_task"
NO_HIGHER = "lower equivalent"
BLIND_CEILING = 0.25  # on GoToDoor, where only the mission says which of four doors pays


def domain_claims(suite: str) -> list[Claim]:
    def gnn_is_lower(text: str, label: str, metric: str) -> Claim:
        return Claim(text, suite, label, metric, GNN_DOMAIN, CNN_DOMAIN, "lower")

    def stalls(arm: str) -> Claim:
        text = "Neither converges on GoToDoor"
        return Claim(text, suite, "door", "late_return", arm, BLIND_CEILING, NO_HIGHER)

    return [
        *(gnn_is_lower("The GNN loses less under a domain switch", x, "switch_gap") for x in ENVS),
        gnn_is_lower("The CNN converges earlier on Empty", "empty", "area"),
        *(gnn_is_lower("The GNN is steadier late", x, "late_sd") for x in ENVS),
        stalls(CNN_DOMAIN),
        stalls(GNN_DOMAIN),
    ]


def retraining_claim(arm: str, text: str, holds_if: str) -> Claim:
    return Claim(text, "retraining", "empty-ids", "switch_gap", arm, 0, holds_if)


def task_claim(text: str, metric: str, holds_if: str, spread: bool = False) -> Claim:
    return Claim(text, "paper", "tasks", metric, GNN_TASK, CNN_TASK, holds_if, spread)


def graph_claim(readout: str) -> Claim:
    king = f"king-{readout}"
    none = f"none-{readout}"
    return Claim("Message passing helps", "graphs", king, "area", king, none, "higher")


def replay_claims(arm: str) -> list[Claim]:
    where = ("continual", "mission", "forgetting")
    return [
        Claim("Some forgetting is left", *where, arm, 0, "higher"),
        Claim("Replay lessens it", *where, f"{arm}_replay", arm, "lower"),
    ]


def rehearsal_claim(against: str, text: str) -> Claim:
    arm = f"{GNN_TASK}_sure_rehearsal"
    return Claim(text, "continual", "mission", "forgetting", arm, against, "lower")


CLAIMS = [
    *domain_claims("paper"),
    retraining_claim(GNN_DOMAIN, "The GNN needs no retraining", NO_HIGHER),
    retraining_claim(CNN_DOMAIN, "The CNN needs retraining", "higher"),
    task_claim("The two are comparable under task switches", "average_performance", "equivalent"),
    task_claim("The GNN varies less between runs", "average_performance", "lower", spread=True),
    task_claim("The GNN forgets less", "forgetting", "lower"),
    *domain_claims("sb3"),
    graph_claim("flatten"),
    graph_claim("mean"),
    *replay_claims(CNN_TASK),
    *replay_claims(GNN_TASK),
    rehearsal_claim(GNN_TASK, "Sure rehearsal lessens it"),
    rehearsal_claim(f"{GNN_TASK}_self_imitation", "It does more than its self-imitation"),
]


# ==== Judging =====================================================================================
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
    late = rows_of(scores, arm=arms[0], env_id=where["env_id"], metric="late_return")
    row["late_return"] = late["value"].mean()
    if isinstance(claim.against, str):
        comparison = rows_of(comparisons, arm_a=arms[0], arm_b=arms[1], **where).iloc[0]
        found = between_spreads(comparison) if claim.spread else between_means(values, comparison)
    else:
        found = against_a_level(values, claim.against)
    return row | found | {"holds": holds(claim, found)}


# ==== The manual's table ==========================================================================
MEASURES = {
    "switch_gap": "Return lost in the second look",
    "area": "Mean return while learning",
    "late_sd": "SD of the return late in training",
    "late_return": "Return late in training",
    "average_performance": "Mean return over the tasks",
    "forgetting": "Return lost on a task while others are trained",
}
ANSWERS = {"yes": "**yes**", "no": "**no**", "open": "undecided"}


def measured(claim: Claim, rows: DataFrame) -> str:
    """In words and two numbers. A claim about several tasks gets the means over them."""
    if claim.metric == "switch_gap" and claim.against == 0:
        kept = rows["late_return"].mean()
        after = kept - rows["value"].mean()
        return f"Trained in one look, it scores {kept:.2f} there and {after:.2f} in the second"

    scores = rows.groupby("arm", sort=False)["value"].mean().to_dict()
    if isinstance(claim.against, str):
        scores |= rows.groupby("against")["against_value"].mean().to_dict()
    words = "SD of the mean return between seeds" if claim.spread else MEASURES[claim.metric]
    return f"{words}: {', '.join(f'{arm} {x:z.3f}' for arm, x in scores.items())}"


def answer(rows: DataFrame) -> str:
    places = rows["env_id"].str.split("-").str[1].groupby(rows["holds"]).agg(" and ".join)
    return "; ".join(f"{ANSWERS[holds]} on {tasks}" for holds, tasks in places.items())


def table_row(claim: Claim, rows: DataFrame) -> list[str]:
    if (rows["verdict"] == "not run").any():
        return [claim.text, f"{rows['seeds'].min()} of {rows['planned'].max()} seeds", "not run"]
    is_clear = rows["holds"].nunique() == 1
    return [
        claim.text,
        measured(claim, rows),
        ANSWERS[rows["holds"].iloc[0]] if is_clear else answer(rows),
    ]


def markdown(judged: dict[Claim, Row]) -> str:
    """A row for each claim. claims.csv has one for each of its tasks, with the intervals."""
    header = ["The paper's claim", "What we measured", "Does it hold?"]
    lines = [header, ["---"] * len(header)]
    for text, claim in {claim.text: claim for claim in judged}.items():
        rows = DataFrame([row for x, row in judged.items() if x.text == text])
        lines.append(table_row(claim, rows))
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
