"""How often analyze.py's verdicts and its interval for the ratio of SDs are wrong, by simulation.

`python tools/error_rates.py` prints the tables of docs/analysis.md.
"""

import math
import sys
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro
from pandas import DataFrame

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import analyze

METRICS = ("late_return", "switch_gap")  # two primary rows, here independent of each other
FALL = 0.8  # what a seed loses when it collapses


@dataclass
class Args:
    trials: int = 2000
    """simulated studies for each row"""


class Arm(NamedTuple):
    mean: float = 0.9  # of the seeds that do not collapse
    sd: float = 0.02
    collapse: float = 0  # the chance that a seed does

    def sample(self, seeds: int, rng: np.random.Generator) -> np.ndarray:
        collapsed = rng.random(seeds) < self.collapse
        return rng.normal(self.mean, self.sd, seeds) - FALL * collapsed

    def true_sd(self) -> float:
        return math.sqrt(self.sd**2 + FALL**2 * self.collapse * (1 - self.collapse))


CASES = {
    "normal with SD 0.1, a tie": (Arm(sd=0.1), Arm(sd=0.1)),
    "normal, a tie": (Arm(), Arm()),
    "normal, 0.05 apart": (Arm(mean=0.85), Arm()),
    "both collapse, a tie": (Arm(collapse=0.2), Arm(collapse=0.2)),
    "both collapse, 0.05 apart": (Arm(mean=0.85, collapse=0.2), Arm(collapse=0.2)),
    "one collapses, 0.16 apart": (Arm(collapse=0.2), Arm()),
}


def simulate(a: Arm, b: Arm, seeds: int, trials: int) -> DataFrame:
    """The rows of comparisons.csv for many studies. `arm_a` numbers the study."""
    rng = np.random.default_rng(0)
    rows = []
    for trial, metric in product(range(trials), METRICS):
        row = {"arm_a": trial, "arm_b": "b", "env_id": "Env", "metric": metric}
        rows.append(row | analyze.compare_seeds(a.sample(seeds, rng), b.sample(seeds, rng)))
    return analyze.judge(DataFrame(rows), METRICS, analyze.MARGIN)


def rates(a: Arm, b: Arm, seeds: int, trials: int) -> dict[str, float]:
    table = simulate(a, b, seeds, trials)
    ratio = a.true_sd() / b.true_sd()
    covered = (table["sd_ratio_low"] < ratio) & (ratio < table["sd_ratio_high"])

    def in_either_row(verdict: str) -> float:
        return (table["verdict"] == verdict).groupby(table["arm_a"]).any().mean()

    return {
        "equivalent": in_either_row("equivalent"),
        "differs": in_either_row("differs"),
        "SD ratio missed": 1 - covered.mean(),
    }


def ties_shown(arm: Arm, trials: int) -> tuple[int, float]:
    """The seeds that the report would ask for, and the share of true ties that they show."""
    alpha = analyze.ALPHA / len(METRICS)
    seeds = analyze.seeds_for_a_tie(arm.true_sd(), arm.true_sd(), analyze.MARGIN, alpha)
    return seeds, (simulate(arm, arm, seeds, trials)["verdict"] == "equivalent").mean()


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    if args.trials < 1:
        sys.exit("error: --trials must be at least 1")

    rows = []
    for (case, (a, b)), seeds in product(CASES.items(), [3, 5, 10]):
        shares = {name: f"{x:.1%}" for name, x in rates(a, b, seeds, args.trials).items()}
        rows.append({"Scores": case, "Seeds": seeds} | shares)
    print(analyze.markdown_table(DataFrame(rows)), end="\n\n")

    for case, arm in {"normal, SD 0.05": Arm(sd=0.05), "both collapse": Arm(collapse=0.2)}.items():
        seeds, share = ties_shown(arm, args.trials)
        print(f"{case}: the {seeds} seeds that are asked for show {share:.1%} of true ties")


if __name__ == "__main__":
    main()
