"""Forward transfer, scores from success, and the table of a sequence."""

import pandas as pd
import pytest

import analyze
import benchmark
from madeup import domain_run, edit_config, report, task_run

# Two phases of A, then two of B.
SEQUENCE = {"A": [0, 0.4, 0.8, 0.5, 0.2], "B": [0, 0.1, 0.3, 0.7, 0.9]}
ALONE = {1: {"A": [0, 0.2, 0.8], "B": [0, 0.0, 0.2]}, 2: {"A": [0, 0.6, 0.8], "B": [0, 0.2, 0.4]}}


def add_sequence(root, name="method", **flags):
    return task_run(root, name, 1, SEQUENCE, task_steps=[60], **{"gamma": 0.9} | flags)


def add_alone(root, name="alone", tasks="AB", **flags):
    return [
        task_run(root, name, seed, {task: curves[task]}, **{"gamma": 0.9} | flags)
        for seed, curves in ALONE.items()
        for task in tasks
    ]


def transfers(result):
    return result.scores.query("metric == 'forward_transfer'").set_index("env_id")["value"]


def test_forward_transfer_is_the_share_gained_of_what_was_left(tmp_path):
    add_sequence(tmp_path, script="b", own_flag=3)
    add_alone(tmp_path)
    # A: 0.6 against 0.6. B: 0.8 against 0.2, which leaves 0.8 to gain.
    expected = {"A": 0, "B": 0.75, "all": 0.375}
    assert transfers(report(tmp_path)).to_dict() == pytest.approx(expected)


def test_a_stream_has_forward_transfer_though_a_task_alone_leaves_nothing_to_gain(tmp_path):
    edit_config(add_sequence(tmp_path, surveys=1), schedule=list("AABB"))
    task_run(tmp_path, "alone", 1, {"A": [0, 1, 1]}, gamma=0.9)
    task_run(tmp_path, "alone", 1, {"B": [0, 0, 0]}, gamma=0.9)
    # A mean of 0.7 against one of 0.5.
    assert transfers(report(tmp_path)).to_dict() == pytest.approx({"all": 0.4})


@pytest.mark.parametrize("fault", ["settings", "encoder", "two arms", "none"])
def test_unlike_or_ambiguous_runs_are_no_reference(tmp_path, fault):
    add_sequence(tmp_path)
    if fault == "settings":
        add_alone(tmp_path, gamma=0.5)
    elif fault == "encoder":
        for folder in add_alone(tmp_path):
            edit_config(folder, encoder="cnn", script_sha256="c" * 64, parameters=1)
    elif fault == "two arms":
        add_alone(tmp_path, script="b")
        add_alone(tmp_path, "other", script="c")
    assert transfers(report(tmp_path)).empty


def test_a_reference_of_the_same_code_comes_first(tmp_path):
    add_sequence(tmp_path)
    add_alone(tmp_path)
    task_run(tmp_path, "other", 1, {"B": [0, 0.9, 0.9]}, script="b", gamma=0.9)
    assert transfers(report(tmp_path))["B"] == pytest.approx(0.75)


@pytest.mark.parametrize("curve", [None, [0, 0.5], [0, 1, 1]], ids=["absent", "short", "perfect"])
def test_there_is_no_mean_over_fewer_tasks(tmp_path, curve):
    add_sequence(tmp_path)
    add_alone(tmp_path, tasks="A")
    if curve:
        task_run(tmp_path, "alone", 1, {"B": curve}, gamma=0.9)
    result = report(tmp_path)
    assert list(transfers(result).index) == ["A"]
    assert "No forward_transfer" in result.text


def test_the_benchmarks_table_and_a_report_that_compares_only_the_methods(tmp_path, capsys):
    (add_sequence(tmp_path, "fine") / "finished").write_text("2.5\n")
    add_sequence(tmp_path, "mine", gamma=0.5)
    add_alone(tmp_path)
    result = report(tmp_path, "--pack", tmp_path.with_suffix(".zip"))

    benchmark.run(benchmark.Args([tmp_path.with_suffix(".zip")], out=result.out))
    lines = (result.out / "benchmark" / "table.md").read_text("utf-8").splitlines()[2:]
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines] == [
        ["fine", "1", "0.550", "0.000", "0.600", "0.375", "-", "-", "2.5"],
        ["mine", "1", "0.550", "0.000", "0.600", "-", "-", "-", "-"],
        ["alone: each task by itself", "2", "0.550 ± 0.071", "0.000 ± 0.000", *"-----"],
    ]
    assert "has its network and flags: mine." in result.text
    assert set(result.comparisons["arm_a"] + " " + result.comparisons["arm_b"]) == {"mine fine"}
    assert report(tmp_path.with_suffix(".zip")).text == result.text

    capsys.readouterr()
    benchmark.run(benchmark.Args([tmp_path], column=("Forgetting",)))
    assert capsys.readouterr().out.splitlines()[0].split() == "| Arm | Forgetting |".split()


def test_the_effect_of_a_visit_to_one_task_on_each(tmp_path):
    add_sequence(tmp_path)
    table = benchmark.effects(analyze.load(tmp_path)).set_index(["trained", "env_id"])["change"]
    assert table.unstack().to_numpy().ravel() == pytest.approx([0.8, 0.3, -0.6, 0.6])


def test_forward_transfer_never_ties(tmp_path):
    for seed in range(1, 21):
        for name in "ab":
            curves = {task: [x + seed / 1e4 for x in xs] for task, xs in SEQUENCE.items()}
            task_run(tmp_path, name, seed, curves, task_steps=[60], gamma=0.9)
    add_alone(tmp_path)
    rows = analyze.comparisons(tmp_path, primary=["forward_transfer", "forgetting"])
    verdicts = rows[rows["primary"]].set_index("metric")["verdict"].to_dict()
    assert verdicts == {"forgetting": "equivalent", "forward_transfer": "undecided"}


def test_each_score_is_also_taken_from_success(tmp_path):
    for folder in domain_run(tmp_path), add_sequence(tmp_path):
        evals = pd.read_csv(folder / "evals.csv")
        evals.assign(success=evals["return"] / 2).to_csv(folder / "evals.csv", index=False)
    scores = analyze.scores(tmp_path)
    is_success = scores["metric"].str.startswith("success_")
    returns, successes = scores[~is_success], scores[is_success]
    assert list("success_" + returns["metric"]) == list(successes["metric"])
    assert list(returns["value"] / 2) == pytest.approx(list(successes["value"]))
