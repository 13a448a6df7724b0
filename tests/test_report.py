"""What analyze.py says and writes: sentences, tables, and the files in --out."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

import analyze
from madeup import add_heldout, add_metrics, domain_run, edit_config, report, task_run

ROOT = Path(analyze.__file__).parent
NOISE = [0, 0.02, 0.01]


def assert_no_nan(result):
    assert not re.search(r"\b(nan|inf|equal)\b", result.text, re.IGNORECASE)


def add_arm(root, name, original, switched, **flags):
    for seed, noise in enumerate(NOISE):
        scores = [[0, original + noise], [0, switched + noise / 2], [0, 0]]
        domain_run(root, name, seed, scores, **flags)


@pytest.fixture
def study(tmp_path):
    for seed in 1, 2, 3:
        for name in "cnn", "gnn":
            domain_run(tmp_path / "runs", name, seed)
            task_run(tmp_path / "runs", f"{name}_task", seed)
    return tmp_path / "runs"


def test_a_new_process_reads_a_real_run_and_never_imports_torch(tmp_path):
    code = "import sys, analyze; analyze.draw = lambda *_: {}; analyze.main()"
    code += "; assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, ROOT / "tests" / "fixtures", "--out", tmp_path]
    printed = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert printed.startswith("ppo_gnn_domain has late return 0.340 and switch gap -0.075")
    assert printed.splitlines()[0] in (tmp_path / "report.md").read_text(encoding="utf-8")


def test_baselines(study):
    domain_run(study, "mine")
    runs, _ = analyze.load_runs([study])
    assert analyze.arm_pairs(runs, ()) == [
        ("gnn", "cnn"),
        ("mine", "cnn"),
        ("gnn_task", "cnn_task"),
    ]
    table = report(study, "--baseline", "gnn", "--baseline", "gnn_task").comparisons
    pairs = set(zip(table["arm_a"], table["arm_b"], strict=True))
    assert pairs == {("cnn", "gnn"), ("mine", "gnn"), ("cnn_task", "gnn_task")}


REFUSED = {
    "--baseline nope": "--baseline nope is not an arm.*'gnn'",
    "--primary nope": "--primary nope is not scored.*'late_return'",
    "--label nope=A": "--label nope=A is not ARM=TEXT.*'gnn'",
    "--label gnn": "--label gnn is not ARM=TEXT",
    "--label gnn=cnn": "two arms of one experiment the name cnn",
    "--margin 0": "--margin must be",
    "--margin nan": "--margin must be",
    "--pack runs.tar": "must end in .zip",
    "typo": "typo is not a folder",
}


@pytest.mark.parametrize("flags", REFUSED)
def test_a_bad_flag_is_refused_before_anything_is_written(tmp_path, flags):
    for name in "cnn", "gnn":
        domain_run(tmp_path / "runs", name)
    with pytest.raises(SystemExit, match=REFUSED[flags]):
        report(tmp_path / "runs", *flags.split())
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_with_nothing_to_analyse_it_fails(tmp_path):
    with pytest.raises(SystemExit, match="nothing to analyse"):
        report(tmp_path)


THIN = {
    "one arm": ({"cnn": 2}, {}, "none are compared"),
    "one seed": ({"cnn": 1, "gnn": 2}, {}, "one seed is too few to tell"),
    "no evaluations": ({"cnn": 1, "gnn": 1}, {"eval_episodes": 0}, "curves but no scores"),
    "no episodes": ({"cnn": 1, "gnn": 1}, {"episodes": []}, "leaves out 5 of the 5 switches"),
    "no switches": ({"cnn": 1}, {"episodes": [(5, 0, 0.1), (9, 0, 0.2)]}, "needs switches"),
    "switches at every step": ({"cnn": 1}, {"switch_every": "step"}, "needs switches"),
}


@pytest.mark.parametrize("case", THIN)
def test_a_thin_study_gives_what_can_be_said(tmp_path, case):
    arms, options, sentence = THIN[case]
    for name, seeds in arms.items():
        for seed in range(seeds):
            domain_run(tmp_path, name, seed, **options)
            task_run(tmp_path, f"{name}_task", seed, **options)
    result = report(tmp_path)
    assert sentence in result.text and "left out" not in result.text
    assert_no_nan(result)


@pytest.mark.parametrize("score", [0, 0.1 + 0.2])
def test_scores_that_never_vary_get_a_note_and_no_test(tmp_path, score):
    episodes = [(step, step % 2, score) for step in range(1, 99)]
    for name in "cnn", "gnn":
        for seed in range(3):
            domain_run(tmp_path, name, seed, [[score] * 7] * 3, episodes)
    result = report(tmp_path)
    assert "nothing to test" in result.text
    assert result.comparisons[["p", "spread_p", "p_equivalent", "sd_ratio"]].isna().all(axis=None)
    assert set(result.comparisons["verdict"].dropna()) == {"undecided"}
    assert_no_nan(result)


def test_the_summary_leads_with_the_verdicts(tmp_path):
    add_arm(tmp_path, "cnn", 0.8, 0)
    add_arm(tmp_path, "gnn", 0.81, 0.8)
    first, second = report(tmp_path).text.splitlines()[2:4]
    assert first.startswith(
        "- gnn against cnn on Env: late return is equivalent within 0.05 (+0.01"
    )
    assert "switch gap differs: it is lower (-0.790" in second and "SDs is 1.00" in second

    first = report(tmp_path, "--margin", "0.01").text.splitlines()[2]
    assert re.search(r"late return is undecided .*: \d+ seeds in each arm would show", first)

    result = report(tmp_path, "--primary", "area", "--primary", "unseen_gap")
    assert list(result.comparisons.query("primary")["metric"]) == ["area", "unseen_gap"]
    assert "late return" in result.text.partition("## Exploratory")[2]


def test_only_a_best_arm_that_differs_from_all_others_is_bold(tmp_path):
    add_arm(tmp_path, "cnn", 0.8, 0)
    add_arm(tmp_path, "gnn", 0.81, 0.8)
    result = report(tmp_path)
    assert (result.out / "domain_scores.tex").read_text().splitlines()[:6] == [
        r"\begin{tabular}{llrrr}",
        r"\hline",
        r"Environment & Arm & Seeds & late return & switch gap \\",
        r"\hline",
        r"Env & cnn & 3 & 0.810 $\pm$ 0.010 & 0.805 $\pm$ 0.005 \\",
        r"Env & gnn & 3 & 0.820 $\pm$ 0.010 & \textbf{0.015 $\pm$ 0.005} \\",
    ]
    assert "| **0.015 ± 0.005** |" in result.text
    assert "& $-$0.790 {[}$-$0.801, $-$0.779{]} &" in (result.out / "comparisons.tex").read_text()

    add_arm(tmp_path, "twin", 0.81, 0.801)
    assert "**" not in report(tmp_path).text


def test_a_label_names_an_arm_everywhere_and_leaves_the_baseline(study):
    domain_run(study, "gnn", gamma=0.5)
    labels = ["cnn=Zebra", "cnn_task=Zebra", "gnn (gamma=0.5)=a=b", "gnn (gamma=unset)=Ant"]
    result = report(study, *(f"--label={label}" for label in [*labels, "gnn_task=Ant"]))
    assert set(result.scores["arm"]) == {"Zebra", "Ant", "a=b"}
    assert set(result.comparisons["arm_b"]) == {"Zebra"}
    for path in result.out.iterdir():
        assert not re.search("[cg]nn", path.read_text(encoding="utf-8")), path


def test_names_stay_text(tmp_path):
    for name in "=1+1", "_a|b $x^$", "12. <b>":
        add_metrics(domain_run(tmp_path, name), {"@a&b": [0.5] * 7, "seeds": [1] * 7})
    result = report(tmp_path)
    assert set(result.scores["arm"]) == {"'=1+1", "_a|b $x^$", "12. <b>"}
    assert "'@a&b" in set(result.scores["metric"])
    assert r"| \_a\|b \$x^\$ |" in result.text and r"- 12\. \<b\> has" in result.text
    latex = (result.out / "domain_metrics.tex").read_text()
    assert r"\_a\textbar{}b \$x\textasciicircum{}\$ &" in latex and r"& @a\&b & seeds" in latex


def test_the_report_says_what_else_sets_two_arms_apart(tmp_path):
    edit_config(domain_run(tmp_path, "cnn", gamma=0.99), precision="fp32")
    edit_config(domain_run(tmp_path, "gnn", gamma=0.99, graph="king", script="b"), precision="fp32")
    edit_config(domain_run(tmp_path, "mine", gamma=0.9, norm_adv=False), precision="bf16")
    notes = [line for line in report(tmp_path).text.splitlines() if "differ in" in line]
    assert notes == [
        "- mine and cnn differ in gamma (0.9 against 0.99), norm_adv (False against True), "
        "precision (bf16 against fp32)."
    ]


def test_any_name_in_metrics_csv_is_scored_and_compared_but_is_never_equivalent(tmp_path):
    for name in "cnn", "gnn":
        for seed, noise in enumerate(NOISE):
            late = [0.2, 0.4 + noise / 10]
            metrics = {"NA": [9] * 5 + late, "forgetting": [1e-6] * 7, "lost": [0] * 6 + ["nan"]}
            add_metrics(task_run(tmp_path, name, seed), metrics)
    runs, _ = analyze.load_runs([tmp_path])
    scores = analyze.score_runs(runs[:1]).query("env_id == 'all'").set_index("metric")["value"]
    assert scores["NA"] == approx(0.3) and scores["own_forgetting"] == approx(1e-6)
    assert "lost" not in scores

    text = report(tmp_path, "--primary", "NA").text
    assert "gnn against cnn on all tasks: NA is undecided (+0.000" in text
    assert "The metric lost has no score" in text and "| 1e-06 ± 0.000 |" in text


def test_held_out_tasks_stand_apart_from_the_trained_ones(tmp_path):
    folders = [task_run(tmp_path, seed=seed, eval_env_ids=["C"] * seed) for seed in range(4)]
    before = report(tmp_path)
    add_heldout(folders[1], C=[1, 1, 1, 1, 1, 0.2, 0.4])
    add_heldout(folders[2], C=[None] * 5 + [0.5, 0.7])  # starts late
    add_heldout(folders[3], C=[0] * 6 + [None])  # stops early
    after = report(tmp_path)

    held = after.scores["env_id"] == "C"
    assert after.scores[~held].values.tolist() == before.scores.values.tolist()
    assert after.scores[held].values.tolist() == [
        ["cnn_task", 1, "C", "heldout_return", approx(0.3)],
        ["cnn_task", 2, "C", "heldout_return", approx(0.6)],
    ]
    iqm = re.search(r"\| cnn_task \| average performance .*", before.text)[0]
    assert iqm in after.text and "has no score: cnn_task, seed 3." in after.text
    assert "| C | cnn_task | 2 | 0.450 ± 0.212 |" in after.text.partition("## Generalisation")[2]


def test_a_seed_counts_once_in_a_held_out_score_of_a_domain_switch(tmp_path):
    for env_id in "A", "B":
        add_heldout(domain_run(tmp_path, env_id=env_id), C=[0.5] * 7)
    scores = report(tmp_path).scores.query("metric == 'heldout_return'")
    assert list(scores["env_id"]) == ["C after A", "C after B"]


def test_a_reused_folder_loses_our_stale_files_and_nothing_else(tmp_path):
    domain_run(tmp_path / "runs")
    out = tmp_path / "runs-report"
    out.mkdir()
    captions = {"figure4": "", "mine": ""}
    table = analyze.Table("Scores: task switch", "scores", analyze.DataFrame({"a": [1]}))
    analyze.write_report(out, [], [], captions, {"task_scores": table})
    users = {"mine.png", "tasks.png", "spread.tex", "notes.txt"}
    for name in *users, "figure4.png", "figure4.pdf":
        (out / name).touch()

    report(tmp_path / "runs")
    left = {path.name for path in out.iterdir()}
    assert users | {"domain_scores.tex"} <= left
    assert not left & {"figure4.png", "figure4.pdf", "task_scores.tex"}
