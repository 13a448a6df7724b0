"""Every metric and test of analyze.py, against values worked out on paper or from a formula."""

import math
import statistics
from itertools import product

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import special, stats

import analyze
from madeup import domain_run, from_returns, load_arms, load_runs, report, task_run


def metrics(result, env_id):
    scores = from_returns(result.scores)
    return scores[scores["env_id"] == env_id].set_index("metric")["value"].to_dict()


def two_sided(t, df):
    return special.betainc(df / 2, 0.5, df / (df + t * t))


def pooled_t(a, b):
    squares = statistics.variance(a) * (len(a) - 1) + statistics.variance(b) * (len(b) - 1)
    return (np.mean(a) - np.mean(b)) / math.sqrt(
        squares / (len(a) + len(b) - 2) * (1 / len(a) + 1 / len(b))
    )


def spread_t(a, b, centre):
    """For two groups, Levene's F is the square of Student's t on the distances from the centre."""
    return pooled_t([abs(x - centre(a)) for x in a], [abs(x - centre(b)) for x in b])


def test_domain_metrics(tmp_path):
    original, switched = [0.9, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8], [0.9, 0, 0, 0, 0, 0.5, 0.4]
    domain_run(tmp_path, scores=[original, switched, [0.9, 0, 0, 0, 0, 0, 0.2]])
    late = dict(late_return=0.7, late_sd=0.02**0.5, switch_gap=0.25, unseen_gap=0.6)
    assert metrics(report(tmp_path), "Env") == approx(
        dict(final_return=0.8, area=0.4, switched_area=0.15) | late
    )


def test_task_metrics(tmp_path):
    task_run(
        tmp_path, scores={"A": [0, 0.8, 0.5, 0.9, 0.3, 1], "B": [0.1, 0.3, 0.6, 0.2, 0.8, 0.7]}
    )
    result = report(tmp_path)
    a = dict(
        average_performance=0.675, final_performance=1, learned=0.9, forgetting=(0.3 + 0.6) / 2
    )
    b = dict(
        average_performance=0.575,
        final_performance=0.7,
        learned=0.7,
        forgetting=(0.4 + 0.1) / 2,
        transfer=0.2,
    )
    both = dict(
        average_performance=0.625,
        final_performance=0.85,
        learned=0.8,
        forgetting=0.35,
        transfer=0.2,
    )
    assert [metrics(result, task) for task in ("A", "B", "all")] == [
        approx(a),
        approx(b),
        approx(both),
    ]


def test_a_task_list_run_once_through(tmp_path):
    task_run(
        tmp_path, scores={"A": [0, 0.9, 0.6, 0.2], "B": [0, 0.1, 0.8, 0.5], "C": [0.1, 0, 0.4, 0.8]}
    )
    result = report(tmp_path)
    expected = dict(
        average_performance=0.5,
        final_performance=0.5,
        learned=2.5 / 3,
        forgetting=0.5,
        transfer=0.2,
    )
    assert metrics(result, "all") == approx(expected) and "forgetting" not in metrics(result, "C")


def test_a_comparison_of_seeds(tmp_path):
    a, b = [0.2, 0.5, 0.9, 0.6], [0.1, 0.2, 0.4]
    for name, finals in ("gnn", a), ("cnn", b):
        for seed, final in enumerate(finals):
            domain_run(tmp_path, name, seed, [[0, final]] * 3)
    row = report(tmp_path).comparisons.set_index("metric").loc["final_return"].to_dict()
    va, vb, difference = 0.25 / 3 / 4, 0.07 / 3 / 3, 0.55 - 0.7 / 3  # each mean's variance
    error, df = (va + vb) ** 0.5, (va + vb) ** 2 / (va**2 / 3 + vb**2 / 2)
    p, margin = two_sided(difference / error, df), special.stdtrit(df, 0.975) * error
    expected = dict(
        arm_a="gnn", arm_b="cnn", env_id="Env", n_a=4, n_b=3, difference=difference, p=p
    )
    expected |= dict(
        ci_low=difference - margin, ci_high=difference + margin, prob_improvement=10.5 / 12
    )
    expected |= dict(sd_a=(0.25 / 3) ** 0.5, sd_b=(0.07 / 3) ** 0.5, p_holm=4 * p)  # 4 returns
    expected |= dict(spread_p=two_sided(spread_t(a, b, statistics.median), 5))
    expected |= dict(worst_a=0.2, worst_b=0.1)
    assert {name: row[name] for name in expected} == approx(expected)


def test_holm():
    adjusted = analyze.holm(pd.Series([0.04, np.nan, 0.01, 0.03, 0.6]))
    assert adjusted.tolist() == approx([0.09, np.nan, 0.04, 0.09, 0.6], nan_ok=True)
    assert analyze.holm(pd.Series([0.6, 0.7])).tolist() == [1, 1]


def test_with_no_true_difference_the_seed_level_test_rejects_5_percent_of_the_time():
    rng = np.random.default_rng(0)
    rows = [
        analyze.compare_seeds(rng.normal(0.5, 0.1, 5), rng.normal(0.5, 0.2, 6), "area")
        for _ in range(1500)
    ]
    rejected = np.array([row["p"] < 0.05 for row in rows])
    assert 0.035 < rejected.mean() < 0.065
    assert (rejected == [not row["ci_low"] < 0 < row["ci_high"] for row in rows]).all()


def test_interquartile_mean_and_its_stratified_bootstrap():
    def iqm(a, b):
        return list(analyze.iqm([np.array(a), np.array(b)], together=False))

    middle, low, high = iqm([0, 0.1, 0.2, 0.3], [0.4, 0.7, 0.8, 1])
    assert low < middle == approx(0.4) and middle < high
    assert iqm([0] * 4, [1] * 4) == [0.5] * 3  # no seed moves to another environment


def test_a_tasks_ceiling_does_not_set_the_iqm(tmp_path):
    for name, share in ("best", 1), ("half", 0.5):
        task_run(tmp_path, name, scores={"A": [0.96 * share] * 7, "B": [0.25 * share] * 7})
    table = analyze.iqm_table(analyze.scores(tmp_path), together=True)
    assert table["Scaled return"].tolist() == ["1.000", "0.500"]


def test_phases_in_a_row_on_one_task_are_one_visit(tmp_path):
    scores = {"A": [0, 1, 1, 1, 1, 0, 0, 0, 0], "B": [0] * 5 + [1] * 4}
    task_run(tmp_path / "listed", scores=scores, env_ids=list("AAAABBBB"))
    task_run(tmp_path / "counted", scores=scores, task_steps=[120])
    for name in "listed", "counted":
        assert metrics(report(tmp_path / name), "all")["forgetting"] == 1
        assert {len(x) for x in analyze.recoveries(load_arms(tmp_path / name)).values()} == {1}


def test_figure_3_bins_count_every_episode_that_ends_on_one_step(tmp_path):
    episodes = [(1000, 0, 1), *[(1000, 0, 0)] * 7, (1001, 0, 0.2), (2000, 0, 0.4)]
    domain_run(tmp_path, episodes=episodes, phase_steps=1000)
    curve = load_runs(tmp_path)[0][0].logs["curve"]
    assert curve[["step", "return"]].values.ravel() == approx([1000, 1 / 8, 2000, 0.3])


def test_figure_3_deltas_are_cut_by_count_and_pooled_over_seeds(tmp_path):
    def add(name, seed, returns):  # all on one step; the last pair has no switch
        switched = [0, 1, 0, 1, 0, 1, 0, 1, 1]
        domain_run(
            tmp_path, name, seed, episodes=list(zip([8] * 9, switched, returns, strict=True))
        )

    add("gnn", 1, [0, 0.1, 0.3, 0.6, 1, 0.5, 0.5, 0.2, 1])  # .1 .2 | .3 .4 | .5 0 .3, and .8
    add("gnn", 2, [0, 0.4, 0.4, 0.9, 0.8, 0.1, 0.3, 0.4, 1])  # .4 0 | .5 .1 | .7 .2 .1, and .6
    add("cnn", 1, [1, 0.1, 0.9, 0.2, 0.8, 0.3, 0.7, 0.4, 1])  # .9 .8 | .7 .6 | .5 .4 .3
    gnn = dict(
        early=[0.1, 0.2, 0.4, 0], middle=[0.3, 0.4, 0.5, 0.1], late=[0.5, 0, 0.3, 0.7, 0.2, 0.1]
    )
    cnn = dict(early=[0.9, 0.8], middle=[0.7, 0.6], late=[0.5, 0.4, 0.3])
    tests = report(tmp_path).paper_tests.set_index(["test", "stage"])
    for stage in analyze.STAGES:
        a, b = gnn[stage], cnn[stage]
        t, df = pooled_t(a, b), len(a) + len(b) - 2
        expected = [
            np.mean(a),
            statistics.stdev(a),
            np.mean(b),
            statistics.stdev(b),
            t,
            df,
            two_sided(t, df),
        ]
        assert tests.loc["abs_delta_t", stage]["mean_a":].tolist() == approx(expected)
    pooled = analyze.pool_deltas(load_arms(tmp_path))
    assert pooled.query("arm == 'gnn' and pairs == 'same'")[["n", "mean"]].values.ravel() == approx(
        [2, 0.7]
    )


@pytest.mark.parametrize("over_seeds", ["mean", "max"])
def test_figure_4_recoveries_and_their_tests(tmp_path, over_seeds):
    rng, recovery = np.random.default_rng(0), {}
    for name in "cnn", "gnn":
        returns = rng.random((2, 6, 3, 2))  # seed, phase, stage, and its first and last step
        steps = [start + offset for start in range(0, 180, 10) for offset in (1, 10)]
        for seed in 0, 1:
            task_run(
                tmp_path,
                name,
                seed,
                episodes=list(zip(steps, [0] * 36, returns[seed].ravel(), strict=True)),
            )
        level = getattr(np, over_seeds)(returns.mean(3), axis=0)
        recovery[name] = [
            [level[k, stage] - level[k - 1, 2] for k in range(1, 6)] for stage in range(3)
        ]
    tests = report(tmp_path).paper_tests.set_index(["arm_a", "test", "stage"])[
        ["mean_a", "statistic", "df", "p"]
    ]

    def check(arm, test, stage, sample, t, df, power=1):
        row = tests.loc[arm, f"recovery_{over_seeds}_{test}", stage].tolist()
        assert row == approx([np.mean(sample), t**power, df, two_sided(t, df)])

    for stage, a, b in zip(analyze.STAGES, recovery["gnn"], recovery["cnn"], strict=True):
        check("gnn", "t", stage, a, pooled_t(a, b), 8)
        check("gnn", "levene", stage, a, spread_t(a, b, statistics.mean), 8, power=2)
    for name, stages in recovery.items():
        for i, label in enumerate(["early-middle", "middle-late"]):
            gaps = np.subtract(stages[i], stages[i + 1])
            check(
                name, "stage_t", label, stages[i], gaps.mean() / statistics.stdev(gaps) * 5**0.5, 4
            )


def test_a_switch_with_an_empty_stage_is_left_out_and_counted(tmp_path):
    task_run(
        tmp_path, episodes=[(step, 0, step**2 % 7 / 7) for step in range(10, 181, 10) if step != 70]
    )
    result = report(tmp_path)
    assert (
        set(result.paper_tests["df"]) == {3}
        and "leaves out 1 of cnn_task's 5 switches" in result.text
    )


def compared(samples, primary=analyze.PRIMARY):
    """`samples` maps (env_id, metric) to the scores of arm a and of arm b."""
    arms = []
    for side in 0, 1:
        rows = [(*key, value) for key, both in samples.items() for value in both[side]]
        arms.append(pd.DataFrame(rows, columns=["env_id", "metric", "value"]))
    return pd.DataFrame(analyze.compare_arms(*arms, primary, margin=0.05, paired=False))


NOISE = np.array([-0.02, 0.01, 0, 0.015, -0.005])


def test_the_interval_that_decides_is_corrected_over_the_primary_rows_alone():
    many = np.tile(NOISE, 4)
    samples = [(many + 0.001, many), (NOISE + 0.2, NOISE), (NOISE, NOISE), (NOISE + 0.2, NOISE)]
    keys = [(env_id, "late_return") for env_id in "ABC"] + [("A", "area")]
    table = compared(dict(zip(keys, samples, strict=True)))
    assert list(table["verdict"].fillna("")) == ["equivalent", "differs", "undecided", ""]
    interval = stats.ttest_ind(*samples[1], equal_var=False).confidence_interval(1 - 0.05 / 3)
    assert table.loc[1, ["verdict_low", "verdict_high"]].tolist() == approx(list(interval))


def test_a_small_sure_difference_differs_and_only_returns_can_tie():
    many = np.tile(NOISE, 4) / 10
    samples = {("A", "forgetting"): (0 * many, many + 0.039), ("A", "dormant"): (many, many)}
    assert list(compared(samples, ("forgetting", "dormant"))["verdict"]) == ["differs", "undecided"]


def test_a_task_metric_is_primary_over_all_tasks_only():
    table = compared({(env_id, "forgetting"): (NOISE, NOISE) for env_id in ("A", "B", "all")})
    assert list(table["primary"]) == [False, False, True]


@pytest.mark.parametrize(
    ("seeds", "collapses", "verdict", "least", "most"),
    [
        (5, 0.2, "equivalent", 0, 0),
        (10, 0.2, "equivalent", 0, 0),
        (20, 0.2, "equivalent", 0, 0.05),
        (20, 0, "equivalent", 0.9, 1),
        (5, 0, "differs", 0, 0.05),
    ],
)
def test_the_rules_error_rates(seeds, collapses, verdict, least, most):
    """Scores have an SD of 0.03, and that share of one arm's runs loses 0.8."""
    rng = np.random.default_rng(0)
    verdicts = []
    for _ in range(400):
        a, b = rng.normal(0.9, 0.03, (2, seeds))
        low, high, _ = analyze.t_test(a - 0.8 * (rng.random(seeds) < collapses), b, 0.05 / 2)
        verdicts.append(analyze.verdict(low, high, seeds, margin=0.05))
    assert least <= verdicts.count(verdict) / len(verdicts) <= most


@pytest.mark.parametrize(
    ("gain", "collapses", "least", "most"), [(0, 0, 0, 0.04), (0, 0.2, 0, 0.04), (0.05, 0, 0.8, 1)]
)
def test_the_error_rates_of_paired_verdicts(gain, collapses, least, most):
    """One of two verdicts. Streams have an SD of 0.1, and runs on one stream of 0.025."""
    rng = np.random.default_rng(0)
    verdicts = []
    for _ in range(600):
        runs = rng.normal(0.6, 0.1, 10) + rng.normal(0, 0.025, (2, 10))
        a, b = runs - 0.3 * (rng.random((2, 10)) < collapses)
        low, high, _ = analyze.t_test(a + gain, b, 0.05 / 2, paired=True)
        verdicts.append(analyze.verdict(low, high, 10, margin=0.05))
    assert least <= verdicts.count("differs") / len(verdicts) <= most


def test_the_bootstrap_of_a_task_switch_redraws_whole_runs():
    runs = np.array(  # of a real study
        [
            [0.7184, 0.7961, 0.8508],
            [0.4478, 0.0357, 0.0922],
            [0.9041, 0.6012, 0.7309],
            [0.6664, 0.0234, 0.0434],
            [0.7433, 0.8826, 0.8831],
        ]
    )
    _, *interval = analyze.iqm(list(runs.T), together=True)

    every_draw = runs[list(product(range(5), repeat=5))].reshape(-1, 15)
    exact = np.percentile(stats.trim_mean(every_draw, 0.25, axis=1), [2.5, 97.5])
    assert exact == approx([0.263, 0.808], abs=5e-4)
    assert interval == approx(exact, abs=0.002)


@pytest.mark.parametrize(("seeds", "verdict"), [((20, 20), "equivalent"), ((20, 19), "undecided")])
def test_a_tie_takes_20_seeds_in_the_smaller_arm(tmp_path, seeds, verdict):
    for name, count in zip("ab", seeds, strict=True):
        for seed in range(count):
            domain_run(tmp_path, name, seed, [[0, 0.5 + seed / 1e4]] * 3, episodes=[])
    rows = analyze.comparisons(tmp_path, primary="late_return")
    assert rows["verdict"].dropna().tolist() == [verdict]


@pytest.mark.parametrize(("metric", "chance"), [("forgetting", 1), ("late_sd", 1), ("area", 0)])
def test_lower_is_an_improvement_where_a_score_is_a_loss(metric, chance):
    row = analyze.compare_seeds(np.zeros(3), np.array([0.1, 0.2, 0.3]), metric)
    assert row["prob_improvement"] == chance
