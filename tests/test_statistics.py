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
import error_rates
from madeup import domain_run, report, task_run


def metrics(result, env_id):
    return result.scores[result.scores["env_id"] == env_id].set_index("metric")["value"].to_dict()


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
    expected |= dict(sd_ratio=(0.25 / 0.07) ** 0.5)
    assert {name: row[name] for name in expected} == approx(expected)


def test_holm():
    adjusted = analyze.holm(pd.Series([0.04, np.nan, 0.01, 0.03, 0.6]))
    assert adjusted.tolist() == approx([0.09, np.nan, 0.04, 0.09, 0.6], nan_ok=True)
    assert analyze.holm(pd.Series([0.6, 0.7])).tolist() == [1, 1]


def test_with_no_true_difference_the_seed_level_test_rejects_5_percent_of_the_time():
    rng = np.random.default_rng(0)
    rows = [
        analyze.compare_seeds(rng.normal(0.5, 0.1, 5), rng.normal(0.5, 0.2, 6)) for _ in range(1500)
    ]
    rejected = np.array([row["p"] < 0.05 for row in rows])
    assert 0.035 < rejected.mean() < 0.065
    assert (rejected == [not row["ci_low"] < 0 < row["ci_high"] for row in rows]).all()


def test_interquartile_mean_and_its_stratified_bootstrap():
    def iqm(a, b):
        rows = [
            ("arm", env, "late_return", x) for env, values in (("A", a), ("B", b)) for x in values
        ]
        table = analyze.interquartile_means(
            pd.DataFrame(rows, columns=["arm", "env_id", "metric", "value"])
        )
        return table.loc[0, ["iqm", "ci_low", "ci_high"]].tolist()

    middle, low, high = iqm([0, 0.1, 0.2, 0.3], [0.4, 0.7, 0.8, 1])
    assert low < middle == approx(0.4) and middle < high
    assert iqm([0] * 4, [1] * 4) == [0.5] * 3  # no seed moves to another environment


def test_figure_3_bins_count_every_episode_that_ends_on_one_step():
    episodes = pd.DataFrame(
        {"step": [1000] * 8 + [1001, 2000], "return": [1] + [0] * 7 + [0.2, 0.4]}
    )
    assert analyze.binned_returns(episodes).values.ravel().tolist() == approx(
        [1000, 1 / 8, 2000, 0.3]
    )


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
    pooled = analyze.pool_deltas(analyze.gather(analyze.load_runs([tmp_path])[0], "deltas"))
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
    assert set(result.paper_tests["df"]) == {3} and "leaves out 1 of the 5 switches" in result.text


def compared(samples, **options):
    """`samples` maps (env_id, metric) to the scores of arm a and of arm b."""
    rows = [
        (arm, seed, *key, value)
        for key, arms in samples.items()
        for arm, values in zip("ab", arms, strict=True)
        for seed, value in enumerate(values)
    ]
    scores = pd.DataFrame(rows, columns=["arm", "seed", "env_id", "metric", "value"])
    return analyze.compare_arms(scores, [("a", "b")], **options)


NOISE = np.array([-0.02, 0.01, 0, 0.015, -0.005])


def test_both_tests_of_a_verdict_are_corrected_over_the_primary_rows_alone():
    near, far, noisy = (NOISE + 0.01, NOISE[:4] / 2), (NOISE + 0.2, NOISE), (9 * NOISE, NOISE)
    keys = [(env_id, "late_return") for env_id in "ABC"] + [("A", "area")]
    table = compared(dict(zip(keys, [near, far, noisy, far], strict=True)))
    assert list(table["verdict"]) == ["equivalent", "differs", "undecided", ""]

    a, b = near
    above = stats.ttest_ind(a + 0.05, b, equal_var=False, alternative="greater").pvalue
    below = stats.ttest_ind(a - 0.05, b, equal_var=False, alternative="less").pvalue
    assert table.loc[0, "p_equivalent"] == approx(3 * max(above, below))
    assert table.loc[1, "p_primary"] == approx(3 * stats.ttest_ind(*far, equal_var=False).pvalue)
    assert table.loc[1, "p_holm"] == approx(4 / 3 * table.loc[1, "p_primary"])
    assert list(table["seeds_needed"].notna()) == [False, False, True, False]


def test_a_sure_difference_within_the_margin_is_equivalent_in_units_of_return_only():
    small = (NOISE / 10 + 0.02, NOISE / 10)
    table = compared({("A", "area"): small, ("A", "dormant"): small}, primary=("area", "dormant"))
    assert list(table["verdict"]) == ["equivalent", "differs"]


def test_a_task_metric_is_primary_over_all_tasks_only():
    table = compared({(env_id, "forgetting"): (NOISE, NOISE) for env_id in ("A", "B", "all")})
    assert list(table["primary"]) == [False, False, True]


@pytest.mark.parametrize("sd_a, sd_b", [(0.05, 0.05), (0.1, 0.01)])
def test_the_seeds_that_are_asked_for_show_a_true_tie_four_times_in_five(sd_a, sd_b):
    n = analyze.seeds_for_a_tie(sd_a, sd_b, 0.05, 0.025)
    rng = np.random.default_rng(0)
    a, b = rng.normal(0, sd_a, (n, 4000)), rng.normal(0, sd_b, (n, 4000))
    low, high = stats.ttest_ind(a, b, equal_var=False).confidence_interval(0.95)
    assert 0.78 < np.mean((-0.05 < low) & (high < 0.05)) < 0.85


def test_the_interval_for_the_ratio_of_sds_covers_it():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        analyze.sd_ratio(rng.normal(0, 1.5, 30), rng.normal(0, 1, 20)) for _ in range(1000)
    )
    assert 0.93 < ((rows["sd_ratio_low"] < 1.5) & (1.5 < rows["sd_ratio_high"])).mean() < 0.98


def test_the_simulation_of_error_rates_sees_the_trap_of_rare_collapses():
    rates = error_rates.rates(*error_rates.CASES["one collapses, 0.16 apart"], seeds=5, trials=100)
    assert 0.25 < rates["equivalent"] < 0.6  # at most 1 - (1 - 0.8**5) ** 2 = 0.55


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
    rows = [(seed, f"task{task}", value) for (seed, task), value in np.ndenumerate(runs)]
    scores = pd.DataFrame(rows, columns=["seed", "env_id", "value"]).sample(frac=1, random_state=0)
    table = analyze.interquartile_means(scores.assign(arm="a", metric="average_performance"))

    every_draw = runs[list(product(range(5), repeat=5))].reshape(-1, 15)
    exact = np.percentile(stats.trim_mean(every_draw, 0.25, axis=1), [2.5, 97.5])
    assert exact == approx([0.263, 0.808], abs=5e-4)
    assert table.loc[0, ["ci_low", "ci_high"]].tolist() == approx(exact, abs=0.002)
