"""The choice of arms, the tables' marks, and a report that has only what says something."""

import re

import pytest

from harness import ROOT
from madeup import add_metrics, domain_run, drawn, report, task_run

FINALS = {"ewc": 0.79, "fine-tuning": 0.3, "mine": 0.8}


@pytest.fixture
def methods(tmp_path):
    for name, final in FINALS.items():
        for seed, noise in enumerate([0, 0.02, -0.02]):
            curves = {"A": [0, 0.9, final + noise], "B": [0, 0.1, final + noise]}
            task_run(tmp_path, name, seed, curves)
    return tmp_path


def rows_of(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def scores_table(result):
    rows = rows_of(result.text.partition("## Scores")[2].split("\n\n")[1])
    return [row[1:] for row in rows if row[0] in ("all tasks", "Env")]


def test_a_table_is_sorted_and_marks_the_best_and_its_equals(methods):
    result = report(methods, "--column", "final_performance", "--column", "forgetting")
    assert [(name, *cells) for name, _, *cells in scores_table(result)] == [
        ("mine", "**0.800 ± 0.020**", "**0.100 ± 0.020**"),
        ("ewc", "*0.790 ± 0.020*", "*0.110 ± 0.020*"),
        ("fine-tuning", "0.300 ± 0.020", "0.600 ± 0.020"),
    ]
    latex = (result.out / "task_scores.tex").read_text()
    assert r"\textbf{0.800 $\pm$ 0.020}" in latex and r"\emph{0.790 $\pm$ 0.020}" in latex
    assert set(result.comparisons["arm_b"]) == {"fine-tuning"}


def test_arms_are_chosen_ordered_and_named_once(methods):
    flags = ["--arm", "fine-tuning=No method", "--arm", "mine=Ours"]
    result = report(methods, *flags, paper=False)
    assert [row[0] for row in scores_table(result)] == ["No method", "Ours"]
    assert set(result.scores["arm"]) == {"No method", "Ours"} and "ewc" not in result.text

    figures = drawn(methods, *flags[2:], *flags[:2], paper=False)
    assert [ax.get_title() for ax in figures.pop("heatmap").axes[:2]] == [
        "(A) Ours",
        "(B) No method",
    ]
    for figure in figures.values():
        labels = [text.get_text().strip() for text in figure.legends[0].get_texts()]
        assert labels == ["Ours (n=3)", "No method (n=3)"]


@pytest.mark.parametrize(("width", "inches"), [("column", 3.25), ("page", 6.75)])
def test_a_sequence_has_one_compact_figure(methods, width, inches):
    figure = drawn(methods, "--width", width, paper=False)["sequence"]
    assert figure.get_figwidth() == inches and figure.get_figheight() < 3
    *curves, switch = figure.axes[0].lines
    assert curves[-1].get_ydata() == pytest.approx([0, 0.5, 0.8])
    assert list(switch.get_xdata()) == [30, 30]


def test_chosen_arms_keep_the_published_references(tmp_path):
    zip_file = ROOT / "docs" / "results" / "sequence" / "runs.zip"
    result = report(tmp_path, zip_file, "--arm", "replay", "--arm", "fine-tuning", paper=False)
    assert re.search(r"replay vs fine-tuning", result.text)
    assert "forward_transfer" in set(result.scores["metric"])


def test_the_papers_figures_and_tests_are_for_its_own_tasks(tmp_path):
    for name in "cnn", "gnn":
        domain_run(tmp_path, name)
    assert report(tmp_path, paper=False).paper_tests.empty
    assert "figure3" not in drawn(tmp_path, paper=False) and "figure3" in drawn(tmp_path)

    for name in "cnn", "gnn":
        domain_run(tmp_path, name, env_id="MiniGrid-Empty-8x8-v0")
    assert set(report(tmp_path, paper=False).paper_tests["env_id"]) == {"MiniGrid-Empty-8x8-v0"}
    assert drawn(tmp_path, paper=False)["figure3"].axes[0].get_title() == "(A) Empty-8x8"


def test_a_trial_of_one_arm_writes_few_files(tmp_path):
    add_metrics(domain_run(tmp_path), {"dormant": [0.5] * 7})
    out = report(tmp_path, figures=True, paper=False).out
    names = {path.name for path in out.iterdir()} - {".written"}
    assert names == {"report.md", "scores.csv", "domains.png", "domains.pdf", "domain_scores.tex"}


def test_the_users_names_stay_as_they_are(tmp_path):
    names = ["MiniGrid-idea-v0", "all", "idea", "idea-v0", "l2"]
    for name in names:
        domain_run(tmp_path, name)
    assert sorted(row[0] for row in scores_table(report(tmp_path))) == names
    legend = drawn(tmp_path, paper=False)["domains"].legends[0]
    assert [text.get_text().split()[0] for text in legend.get_texts()] == names


def test_no_arm_is_marked_as_tied_without_a_test(tmp_path):
    domain_run(tmp_path, "lucky", scores=[[0, 0.77]] * 3)
    for seed in 1, 2, 3:
        domain_run(tmp_path, "poor", seed, [[0, 0.12 + seed / 200]] * 3)
    rows = scores_table(report(tmp_path, "--column", "late_return"))
    assert [row[2] for row in rows] == ["**0.770**", "0.130 ± 0.005"]


@pytest.mark.parametrize("name", ["a", "z"])
def test_runs_inside_the_folder_of_beside_get_their_verdicts(tmp_path, name):
    for seed in 1, 2:
        domain_run(tmp_path / "runs" / "mine", name, seed)
        for other in "baseline", "rival":
            domain_run(tmp_path / "runs" / "others", other, seed)
    rows = report(tmp_path / "runs" / "mine", "--beside", tmp_path / "runs").comparisons
    assert set(rows.query("primary")["arm_a"] + " " + rows.query("primary")["arm_b"]) == {
        f"{name} baseline"
    }


def test_no_report_grows_with_the_schedule(tmp_path):
    sizes = []
    for count in 10, 30:
        curves = {f"Task{i}": [i / 100] * (count + 1) for i in range(count)}
        for seed in 1, 2:
            task_run(tmp_path / str(count), "mine", seed, curves)
            task_run(tmp_path / str(count), "mine", seed, dict(reversed(curves.items())))
            task_run(tmp_path / str(count), "short", seed, {x: y[:-1] for x, y in curves.items()})
        sizes.append(len(report(tmp_path / str(count), paper=False).text))
    assert sizes[1] < 1.02 * sizes[0]
