"""A user's program that calls each function and class of analyze.py 1.0. It must keep working."""

import inspect
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from pytest import approx
from scipy import stats

import analyze
from madeup import domain_run, task_run

SIGNATURES = """
Args paths out baseline
Run path experiment seed env_id settings evals summaries arm
read_log path numbers texts
load_run path
check_evaluations evals env_ids experiment phase_steps total
load_runs paths
name_arms runs
gather runs name
binned_returns episodes
return_deltas episodes
pool_deltas deltas
stage_returns episodes phase_steps total
recoveries stages
domain_scores run
task_scores run
score_runs runs
arm_pairs runs baselines
varies samples
levene a b center
student a b
paper_tests deltas recovery pairs
compare_seeds a b
holm p
compare_arms scores pairs
interquartile_means scores
arm_styles runs
short env_id
band ax rows styles title ylabel
by_stage ax tables styles shift marker
shade_phases ax runs shades
all_evals runs
domain_figures runs deltas styles
task_figures runs recovery styles
draw runs deltas recovery out
verdict row
summarise runs scores comparisons recovery
score_table scores
as_text table
escape_markdown text
markdown_table table
latex_table table
write_csv table path
write_report out summary left_out captions tables
analyze args
main
"""
COLUMNS = {
    "scores": "arm,seed,env_id,metric,value",
    "comparisons": "arm_a,arm_b,env_id,metric,n_a,n_b,difference,ci_low,ci_high,p,p_holm,"
    "prob_improvement,sd_a,sd_b,spread_p",
    "paper_tests": "arm_a,arm_b,test,env_id,stage,mean_a,sd_a,mean_b,sd_b,statistic,df,p",
}
PAIRS = [("gnn", "cnn"), ("gnn_task", "cnn_task")]
A = np.array([0.2, 0.5, 0.9, 0.6])
B = np.array([0.1, 0.2, 0.4])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for seed in 1, 2, 3:
        for name in "cnn", "gnn":
            domain_run(root, name, seed)
            task_run(root, f"{name}_task", seed)
    return root


@pytest.fixture
def runs(root):
    return analyze.load_runs([root])[0]


@pytest.fixture
def deltas(runs):
    return analyze.pool_deltas(analyze.gather(runs, "deltas"))


@pytest.fixture
def recovery(runs):
    return analyze.recoveries(analyze.gather(runs, "stages"))


@pytest.mark.parametrize("line", SIGNATURES.strip().splitlines(), ids=lambda line: line.split()[0])
def test_parameters_keep_their_names_and_new_ones_are_optional(line):
    name, *released = line.split()
    parameters = inspect.signature(getattr(analyze, name)).parameters
    assert list(parameters)[: len(released)] == released
    for added in list(parameters.values())[len(released) :]:
        assert added.default is not added.empty


def test_constants():
    assert analyze.FORMAT == 1 and analyze.STAGES == ["early", "middle", "late"]
    assert "seed" in analyze.NOT_SETTINGS and analyze.COLOURS[0] == "#0072B2"
    assert analyze.HEADLINES["late_return"] == "switch_gap" and analyze.LATEX["&"] == r"\&"
    assert {"scores", "iqm", "comparisons", "paper_tests"} <= set(analyze.NOTES)
    assert analyze.Styles() == {}


def test_loading(root, tmp_path):
    evals = analyze.read_log(root / "000" / "evals.csv", ["step", "return"], ["env_id", "domain"])
    assert list(evals) == ["step", "return", "env_id", "domain"] and len(evals) == 21
    with pytest.raises(ValueError, match="no column nope"):
        analyze.read_log(root / "000" / "evals.csv", ["nope"], [])
    analyze.check_evaluations(evals, ["Env"], "domain", 30, 180)
    with pytest.raises(ValueError, match="lacks the row"):
        analyze.check_evaluations(evals[3:], ["Env"], "domain", 30, 180)

    run = analyze.load_run(root / "000")
    assert (run.path, run.experiment, run.seed, run.env_id) == (root / "000", "domain", 1, "Env")
    assert run.settings["phase_steps"] == 30 and run.arm == ""
    assert {"curve", "deltas"} <= set(run.summaries)
    analyze.name_arms([run])
    assert run.arm == "cnn"

    (tmp_path / "config.json").write_text("[]")
    runs, [(path, reason)] = analyze.load_runs([root, tmp_path])
    assert len(runs) == 12 and path == tmp_path and "config.json" in reason
    assert {"step", "return", "arm", "env_id", "seed"} <= set(analyze.gather(runs, "curve"))
    assert len(analyze.all_evals(runs).query("arm == 'cnn'")) == 3 * 21


def test_summaries_of_episodes(deltas, recovery):
    episodes = pd.DataFrame({"step": [500, 1000, 1500, 3000], "return": [0, 0.2, 0.6, 1]})
    episodes = episodes.assign(phase=0, switched=[0, 1, 0, 1])
    binned = analyze.binned_returns(episodes)
    assert binned.values.ravel() == approx([1000, 0.1, 2000, 0.6, 3000, 1])
    assert analyze.return_deltas(episodes)["mean"].tolist() == approx([0.2, 0.4, 0.4])
    assert analyze.stage_returns(episodes, 3000, 3000)["return"].tolist() == approx([0.1, 0.6, 1])
    assert list(deltas) == ["arm", "env_id", "pairs", "stage", "n", "mean", "sd"]
    assert recovery["gnn_task", "recovery_max"][analyze.STAGES].shape == (5, 3)


def test_scores_of_runs_that_the_user_built():
    def built(experiment, env_id, returns, **settings):
        rows = [(30 * k, *key, x) for key, xs in returns.items() for k, x in enumerate(xs)]
        evals = pd.DataFrame(rows, columns=["step", "env_id", "domain", "return"])
        settings |= {"total_timesteps": 90}
        return analyze.Run(Path("run"), experiment, 1, env_id, settings, evals, {}, "mine")

    returns = {"original": [0, 0.1, 0.2, 0.9], "switched": [0, 0, 0, 0.3], "unseen": [0] * 4}
    domain = built("domain", "Env", {("Env", name): xs for name, xs in returns.items()})
    assert analyze.domain_scores(domain)["Env"]["switch_gap"] == approx(0.6)
    returns = {("A", "original"): [0, 0.8, 0.5, 0.9], ("B", "original"): [0, 0, 0.6, 0.5]}
    task = built("task", "all", returns, env_ids=["A", "B"])
    assert analyze.task_scores(task)["all"]["forgetting"] == approx(0.2)
    assert np.isnan(analyze.task_scores(task)["A"]["transfer"])
    scores = analyze.score_runs([domain, task])
    assert ",".join(scores) == COLUMNS["scores"]
    assert scores.query("metric == 'area'")["value"].tolist() == approx([0.4])


def test_statistics():
    assert analyze.varies(A, [1, 1]) and not analyze.varies([1, 1])
    f, p = analyze.levene(A, B, "mean")
    assert (f, p) == approx(tuple(stats.levene(A, B, center="mean")))
    row = analyze.student((A.mean(), A.std(ddof=1), 4), (B.mean(), B.std(ddof=1), 3))
    assert row["p"] == approx(stats.ttest_ind(A, B).pvalue)
    assert analyze.compare_seeds(A, B)["p"] == approx(stats.ttest_ind(A, B, equal_var=False).pvalue)
    assert analyze.holm(pd.Series([0.04, 0.01])).tolist() == approx([0.04, 0.02])
    for metric in "late_return", "average_performance":
        scores = pd.DataFrame({"arm": "a", "env_id": "Env", "metric": metric, "value": A})
        assert analyze.interquartile_means(scores).loc[0, "iqm"] == approx(0.55)


def test_comparisons_and_their_sentences(runs, deltas, recovery):
    assert analyze.arm_pairs(runs, ()) == PAIRS
    assert analyze.arm_pairs(runs, ("gnn",))[0] == ("cnn", "gnn")
    assert ",".join(analyze.paper_tests(deltas, recovery, PAIRS)) == COLUMNS["paper_tests"]
    scores = analyze.score_runs(runs)
    comparisons = analyze.compare_arms(scores, PAIRS)
    assert ",".join(comparisons).startswith(COLUMNS["comparisons"])
    for table in comparisons, comparisons[COLUMNS["comparisons"].split(",")]:
        for _, row in table.iterrows():
            assert f"{row['difference']:+.3f}" in analyze.verdict(row)
        summary = analyze.summarise(runs, scores, table, recovery)
        assert any("gnn against cnn" in line for line in summary)
    table = analyze.score_table(scores[scores["arm"] == "cnn"])
    assert list(table)[:4] == ["env_id", "arm", "seeds", "final_return"]


def test_drawing_on_the_user_s_axes(runs):
    styles = analyze.arm_styles(runs)
    assert styles["gnn"] == {"color": "#D55E00", "linestyle": "-"}
    assert analyze.short("MiniGrid-Empty-8x8-v0") == "Empty-8x8"
    first, second, third = Figure().subplots(3)

    rows = pd.DataFrame({"arm": "gnn", "step": [1, 1, 2, 2], "return": [0, 0.4, 0.6, 1]})
    analyze.band(first, rows, styles, "title", "label")
    assert list(first.lines[0].get_ydata()) == approx([0.2, 0.8])
    assert set(first.collections[0].get_paths()[0].vertices[:, 1]) == {0, 0.4, 0.6, 1}
    assert (first.get_title(), first.get_ylabel()) == ("title", "label")

    table = pd.DataFrame({"mean": [1, 2, 3], "sd": 0.1}, index=analyze.STAGES)
    analyze.by_stage(second, {"gnn": table}, styles, 0.1, alpha=0.5)
    assert list(second.lines[0].get_ydata()) == [1, 2, 3]

    analyze.shade_phases(third, [run for run in runs if run.experiment == "task"], {"A": 0.1})
    assert sum(patch.get_alpha() == 0.1 for patch in third.patches) == 3


def test_figures(runs, deltas, recovery, tmp_path, monkeypatch):
    styles = analyze.arm_styles(runs)
    domain = [run for run in runs if run.experiment == "domain"]
    task = [run for run in runs if run.experiment == "task"]
    made = [*analyze.domain_figures(domain, deltas, styles)]
    made += analyze.task_figures(task, recovery, styles)
    names = {name for name, caption, figure in made if caption and figure.axes}
    assert names >= {"figure3", "domains", "figure4", "tasks"}

    monkeypatch.setattr(Figure, "savefig", lambda _, path, **__: Path(path).touch())
    assert set(analyze.draw(runs, deltas, recovery, tmp_path)) >= names
    assert (tmp_path / "figure3.png").exists() and (tmp_path / "tasks.pdf").exists()


def test_writing(tmp_path):
    table = pd.DataFrame({"arm": ["=a_b"], "value": [0.12345], "p": [np.nan]})
    assert analyze.as_text(table) == [["arm", "value", "p"], ["=a_b", "0.123", "-"]]
    assert analyze.escape_markdown("a|b") == r"a\|b"
    assert analyze.markdown_table(table).endswith("| =a_b | 0.123 | - |")
    assert r"=a\_b & 0.123 & - \\" in analyze.latex_table(table)
    analyze.write_csv(table, tmp_path / "table.csv")
    assert (tmp_path / "table.csv").read_text() == "arm,value,p\n'=a_b,0.12345,\n"

    tables = {"mine": ("My table", "scores", table)}
    analyze.write_report(tmp_path, ["One."], ["x: y"], {"plot": "A plot."}, tables)
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert all(part in text for part in ["- One.", "- x: y", "(plot.png)", "## My table"])
    assert (tmp_path / "mine.tex").read_text() == analyze.latex_table(table)


def test_the_whole_analysis_from_python_and_from_the_command_line(root, tmp_path, monkeypatch):
    monkeypatch.setattr(analyze, "draw", lambda *_: {})
    analyze.analyze(analyze.Args([root], tmp_path / "a", ("gnn",)))
    flags = ["--out", str(tmp_path / "b"), "--baseline", "gnn"]
    monkeypatch.setattr("sys.argv", ["analyze.py", str(root), *flags])
    analyze.main()
    for name, header in COLUMNS.items():
        text = (tmp_path / "a" / f"{name}.csv").read_text()
        assert text.startswith(header) and text == (tmp_path / "b" / f"{name}.csv").read_text()
    for name in "domain_scores", "task_scores", "iqm", "comparisons", "paper_tests":
        assert (tmp_path / "a" / f"{name}.tex").exists()
