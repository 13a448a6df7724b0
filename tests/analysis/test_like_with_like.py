"""A verdict or a row of a table never hides that two arms covered other steps or tasks."""

import shutil

import pytest

import analyze
from harness import FORMAT_1
from madeup import domain_run, edit_config, report, task_run

RISING = {"A": [0, 0.1, 0.2, 0.3, 0.8, 0.9, 0.9], "B": [0, 0, 0.1, 0.2, 0.7, 0.8, 0.9]}


def add_arm(root, name, curves=RISING, **flags):
    for seed in 1, 2, 3:
        noisy = {task: [x + seed / 1000 for x in xs] for task, xs in curves.items()}
        folder = task_run(root, name, seed, noisy, **flags)
        if name == "cnn":
            edit_config(folder, encoder="cnn")


def verdicts(result):
    rows = result.comparisons[result.comparisons["primary"]]
    return set(zip(rows["arm_a"], rows["arm_b"], rows["metric"], strict=True))


def test_other_visits_leave_a_verdict_only_on_the_final_score(tmp_path):
    add_arm(tmp_path, "a", task_steps=[30])
    add_arm(tmp_path, "b", task_steps=[90])
    assert not verdicts(report(tmp_path)) and "differ in length" in report(tmp_path).text
    result = report(tmp_path, "--primary", "final_performance", "--primary", "forgetting")
    assert verdicts(result) == {("b", "a", "final_performance")}


def test_another_order_of_the_same_visits_keeps_its_verdicts(tmp_path):
    add_arm(tmp_path, "a", task_steps=[30, 60])
    add_arm(tmp_path, "b", dict(reversed(RISING.items())), task_steps=[60, 30])
    assert len(verdicts(report(tmp_path))) == 2


def test_a_domain_switch_that_is_evaluated_at_other_steps_gets_none(tmp_path):
    domain_run(tmp_path, "a", scores=[[0.5] * 7] * 3)
    domain_run(tmp_path, "b", scores=[[0.5] * 4] * 3, phase_steps=60)
    assert not verdicts(report(tmp_path))


def test_streams_with_other_surveys_are_judged_by_their_final_scores_alone(tmp_path):
    for name, surveys in ("often", 6), ("once", 1):
        for seed in 1, 2, 3:
            folder = task_run(tmp_path, name, seed, RISING, surveys=surveys)
            edit_config(folder, schedule=list("AAABBB"))
    assert verdicts(report(tmp_path)) == {("once", "often", "final_performance")}


def test_pooling_does_not_hide_another_budget(tmp_path):
    add_arm(tmp_path, "a")
    add_arm(tmp_path, "b", {task: curve[:5] for task, curve in RISING.items()})
    assert not verdicts(report(tmp_path, "--pool", "total_timesteps"))


def test_an_arm_that_stopped_early_is_shown_with_its_steps_and_tasks(tmp_path):
    three = RISING | {"C": [0] * 7}
    add_arm(tmp_path, "whole", three, task_steps=[60])
    add_arm(tmp_path, "short", {task: curve[:5] for task, curve in three.items()}, task_steps=[60])
    add_arm(tmp_path, "alone", {"A": RISING["A"][:3]})
    result = report(tmp_path)
    rows = [x.replace(" ", "") for x in result.text.splitlines() if x.startswith("| all tasks")]
    assert "|whole|180|3|" in rows[0] and "|short|120|2|" in rows[1]
    assert set(result.scores.query("arm == 'short'")["env_id"]) == {"A", "B", "all"}
    assert not verdicts(result)


def test_two_encoders_on_one_task_keep_their_verdict_beside_a_sequence(tmp_path):
    add_arm(tmp_path, "sequence", task_steps=[90])
    for name in "cnn", "gnn":
        add_arm(tmp_path, name, {"A": RISING["A"]})
    assert verdicts(report(tmp_path)) == {("gnn", "cnn", "average_performance")}


@pytest.mark.filterwarnings("ignore:Runs of seed")
def test_references_stay_apart_whatever_is_pooled(tmp_path):
    add_arm(tmp_path, "mine", task_steps=[90])
    for task in "AB":
        add_arm(tmp_path, "mine", {task: RISING[task][:4]})
    everything = ["env_ids", "task_steps", "total_timesteps", "script"]
    apart, pooled = (analyze.scores(tmp_path, pool=pool) for pool in ([], everything))
    assert set(pooled["arm"]) == {"mine (tasks=one)", "mine (tasks=several)"}
    transfers = [x.query("metric == 'forward_transfer'")["value"].tolist() for x in (apart, pooled)]
    assert transfers[0] == transfers[1] != []


@pytest.mark.parametrize("kept", [slice(0, -1), slice(1, None)])
def test_a_cut_log_stays_out_of_the_papers_tests(tmp_path, kept):
    domain_run(tmp_path, "cnn")
    folder = domain_run(tmp_path, "gnn")
    header, *rows = (folder / "episodes.csv").read_text().splitlines(keepends=True)
    whole = report(tmp_path)
    (folder / "episodes.csv").write_text("".join([header, *rows[kept]]))
    cut = report(tmp_path)
    assert len(whole.paper_tests) and cut.paper_tests.empty and cut.scores.equals(whole.scores)
    assert "No whole episodes.csv" in cut.text


def test_a_released_log_whose_last_episodes_are_long_is_whole():
    assert "deltas" in analyze.load(FORMAT_1)[0].runs[0].logs


def test_one_folder_of_a_zip_is_a_path(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "runs" / "old")
    domain_run(tmp_path / "runs")
    report(tmp_path / "runs", "--pack", tmp_path / "x.zip")
    assert analyze.scores(tmp_path / "x.zip" / "old").equals(analyze.scores(FORMAT_1))
