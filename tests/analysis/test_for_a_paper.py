"""The choice of arms, the tables' marks, and a report that has only what says something."""

import re

import pytest

import analyze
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


def test_a_table_is_sorted_and_marks_the_best_and_its_equals(methods):
    result = report(methods, paper=False)
    rows = rows_of(result.text.split("\n\n")[2])
    assert [(row[0], row[2], row[4]) for row in rows] == [
        ("mine", "**0.800 ± 0.020**", "**0.100 ± 0.020**"),
        ("EWC", "*0.790 ± 0.020*", "*0.110 ± 0.020*"),
        ("fine-tuning", "0.300 ± 0.020", "0.600 ± 0.020"),
    ]
    latex = (result.out / "sequence.tex").read_text()
    assert r"\textbf{0.800 $\pm$ 0.020}" in latex and r"\emph{0.790 $\pm$ 0.020}" in latex
    assert set(result.comparisons["arm_b"]) == {"fine-tuning"}


def test_arms_are_chosen_ordered_and_named_once(methods):
    flags = ["--arm", "fine-tuning=No method", "--arm", "mine=Ours"]
    result = report(methods, *flags, paper=False)
    assert [row[0] for row in rows_of(result.text.split("\n\n")[2])] == ["No method", "Ours"]
    assert set(result.scores["arm"]) == {"No method", "Ours"} and "EWC" not in result.text

    figures = drawn(methods, *flags[2:], *flags[:2], paper=False)
    assert [ax.get_title() for ax in figures.pop("effects").axes] == ["Ours", "No method"]
    for figure in figures.values():
        labels = [text.get_text().strip() for text in figure.legends[0].get_texts()]
        assert labels == ["Ours (3 seeds)", "No method (3 seeds)"]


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
    assert re.search(r"replay vs fine-tuning", result.text) and "each task by itself" in result.text
    assert "forward_transfer" in set(result.scores["metric"])


def test_the_papers_figures_and_tests_are_for_its_own_tasks(tmp_path):
    for name in "cnn", "gnn":
        domain_run(tmp_path, name)
    assert report(tmp_path, paper=False).paper_tests.empty
    assert "figure3" not in drawn(tmp_path, paper=False) and "figure3" in drawn(tmp_path)

    for name in "cnn", "gnn":
        domain_run(tmp_path, name, env_id="MiniGrid-Empty-8x8-v0")
    assert set(report(tmp_path, paper=False).paper_tests["env_id"]) == {"MiniGrid-Empty-8x8-v0"}
    assert drawn(tmp_path, paper=False)["figure3"].axes[0].get_title() == "Empty-8x8"


def test_a_trial_of_one_arm_writes_few_files(tmp_path):
    add_metrics(domain_run(tmp_path), {"dormant": [0.5] * 7})
    out = report(tmp_path, figures=True, paper=False).out
    names = {path.name for path in out.iterdir()} - {analyze.MANIFEST}
    assert names == {"report.md", "scores.csv", "domains.png", "domains.pdf", "domain_scores.tex"}
