"""What analyze.py says and writes: sentences, tables, and the files in --out."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

import analyze
from madeup import (
    add_heldout,
    add_metrics,
    domain_run,
    edit_config,
    from_returns,
    load_arms,
    report,
    task_run,
)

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
    command = [
        sys.executable,
        "-c",
        code,
        ROOT / "tests" / "fixtures" / "format1",
        "--out",
        tmp_path,
    ]
    printed = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert re.search(r"ppo_gnn_domain .* 0.340 .* -0.075", printed)
    assert printed.splitlines()[2] in (tmp_path / "report.md").read_text(encoding="utf-8")


def test_baselines(study):
    domain_run(study, "mine")
    assert [(a.name, b.name) for a, b in analyze.arm_pairs(load_arms(study), ())] == [
        ("gnn", "cnn"),
        ("mine", "cnn"),
        ("gnn_task", "cnn_task"),
    ]
    table = report(study, "--baseline", "gnn", "--baseline", "gnn_task").comparisons
    pairs = set(zip(table["arm_a"], table["arm_b"], strict=True))
    assert pairs == {("cnn", "gnn"), ("mine", "gnn"), ("cnn_task", "gnn_task")}


REFUSED = {
    "--baseline nope": "--baseline nope must be one.*'gnn'",
    "--primary nope": "--primary nope is not scored.*'late_return'",
    "--label nope=A": "--label nope=A is not ARM=TEXT.*'gnn'",
    "--label gnn": "--label gnn is not ARM=TEXT",
    "--label gnn=cnn": "two arms get the name cnn",
    "--arm nope": "--arm nope is no arm.*'gnn'",
    "--column nope": "--column nope is not scored",
    "--until 0": "no finished run",
    "--pool nope": "--pool nope is none of",
    "--until 7": "no finished run",
    "--margin 0": "--margin must be",
    "--margin nan": "--margin must be",
    "--pack runs.tar": "ends in .zip",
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
    with pytest.raises(SystemExit, match="no finished run"):
        report(tmp_path)


THIN = {
    "one arm": ({"cnn": 2}, {}, "none are compared"),
    "one seed": ({"cnn": 1, "gnn": 2}, {}, "one seed is too few"),
    "no evaluations": ({"cnn": 1, "gnn": 1}, {"eval_episodes": 0}, "curves but no scores"),
    "no episodes": (
        {"cnn": 1, "gnn": 1},
        {"episodes": []},
        "leaves out 5 of cnn_task's 5 switches",
    ),
    "switches at every step": ({"cnn": 1}, {"switch_every": "step"}, "none are compared"),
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
    assert "no score varies" in result.text
    assert result.comparisons[["p", "spread_p"]].isna().all(axis=None)
    assert set(result.comparisons["verdict"].dropna()) == {"undecided"}
    assert_no_nan(result)


def test_the_report_leads_with_one_table_of_verdicts(tmp_path):
    add_arm(tmp_path, "cnn", 0.8, 0)
    add_arm(tmp_path, "gnn", 0.81, 0.8)
    result = report(tmp_path)
    first, second = (re.sub(" +", " ", line) for line in result.text.splitlines()[6:8])
    assert first.startswith("| gnn vs cnn | Env | late return | 3, 3 | 0.820 vs 0.810 | +0.010 (")
    assert first.endswith("| undecided: a tie takes 20 seeds |")
    assert "-0.790 (-0.804 to -0.776) | differs: lower |" in second
    assert "$-$0.790 ($-$0.804 to $-$0.776)" in (result.out / "comparisons.tex").read_text()

    result = report(tmp_path, "--primary", "area", "--primary", "unseen_gap")
    assert list(result.comparisons.query("primary")["metric"]) == ["area", "unseen_gap"]


def test_unlike_runs_get_no_verdict_and_a_line_that_says_why(tmp_path):
    for seed in 1, 2, 3:
        domain_run(tmp_path, "cnn", seed)
        domain_run(tmp_path, "short", seed, [[0, 0.1, seed / 10]] * 3)
        task_run(tmp_path, "both", seed)
        task_run(tmp_path, "one", seed, {"A": [seed / 10] * 7})
    result = report(tmp_path)
    assert result.comparisons["verdict"].isna().all()
    assert "ran for 60 and 180 steps" in result.text and set(result.comparisons["arm_a"]) == {
        "short"
    }
    assert report(tmp_path, "--until", 60).comparisons["verdict"].notna().any()


def test_a_baseline_may_be_an_exp_name_where_that_is_unambiguous(tmp_path):
    domain_run(tmp_path, "cnn")
    domain_run(tmp_path, "gnn", gamma=0.9)
    assert set(report(tmp_path, "--baseline", "gnn", "--label", "gnn=G").comparisons["arm_b"]) == {
        "G"
    }
    domain_run(tmp_path, "gnn", gamma=0.5)
    with pytest.raises(SystemExit, match="gamma=0.5"):
        report(tmp_path, "--baseline", "gnn")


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
    assert r"| \_a\|b \$x^\$ " in result.text and r"12\. \<b\>" in result.text
    latex = (result.out / "domain_scores.tex").read_text()
    assert r"\_a\textbar{}b \$x\textasciicircum{}\$ &" in latex


def test_the_report_says_what_else_sets_two_arms_apart(tmp_path):
    edit_config(domain_run(tmp_path, "cnn", gamma=0.99), precision="fp32")
    edit_config(domain_run(tmp_path, "gnn", gamma=0.99, graph="king", script="b"), precision="fp32")
    edit_config(domain_run(tmp_path, "mine", gamma=0.9, norm_adv=False), precision="bf16")
    notes = [line for line in report(tmp_path).text.splitlines() if "differ in" in line]
    assert notes == [
        "- mine and cnn differ in gamma (0.9 against 0.99), norm_adv (False against True).",
        "- The runs differ in precision, which can change their course: bf16 in 1, fp32 in 2.",
    ]


def test_any_name_in_metrics_csv_is_scored_and_compared_but_is_never_equivalent(tmp_path):
    for name in "cnn", "gnn":
        for seed, noise in enumerate(NOISE):
            late = [0.2, 0.4 + noise / 10]
            metrics = {"NA": [9] * 5 + late, "forgetting": [1e-6] * 7, "lost": [0] * 6 + ["nan"]}
            add_metrics(task_run(tmp_path, name, seed), metrics)
    first = analyze.score(load_arms(tmp_path)).query("arm == 'cnn' and seed == 0").dropna()
    scores = first.query("env_id == 'all'").set_index("metric")["value"]
    assert scores["NA"] == approx(0.3) and scores["own_forgetting"] == approx(1e-6)
    assert "lost" not in scores

    text = report(tmp_path, "--primary", "NA").text
    assert (
        re.search(r"gnn vs cnn .* all tasks .* NA .* undecided +\|", text)
        and "No lost, because" in text
    )


def test_held_out_tasks_stand_apart_from_the_trained_ones(tmp_path):
    folders = [task_run(tmp_path, seed=seed, eval_env_ids=["C"] * seed) for seed in range(4)]
    before = report(tmp_path)
    add_heldout(folders[1], C=[1, 1, 1, 1, 1, 0.2, 0.4])
    add_heldout(folders[2], C=[None] * 5 + [0.5, 0.7])  # starts late
    add_heldout(folders[3], C=[0] * 6 + [None])  # stops early
    after = report(tmp_path)

    held = after.scores["env_id"] == "C"
    assert after.scores[~held].values.tolist() == before.scores.values.tolist()
    assert from_returns(after.scores[held]).values.tolist() == [
        ["cnn_task", 1, "C", "heldout_return", approx(0.3)],
        ["cnn_task", 2, "C", "heldout_return", approx(0.6)],
    ]
    assert "is missing: cnn_task, seed 3." in after.text and "0.450 ± 0.212" in after.text


def test_a_seed_counts_once_in_a_held_out_score_of_a_domain_switch(tmp_path):
    for env_id in "A", "B":
        add_heldout(domain_run(tmp_path, env_id=env_id), C=[0.5] * 7)
    scores = report(tmp_path).scores.query("metric == 'heldout_return'")
    assert list(scores["env_id"]) == ["C after A", "C after B"]


def test_a_reused_folder_loses_our_stale_files_and_none_of_the_users(tmp_path):
    folder = task_run(tmp_path / "runs")
    out = report(tmp_path / "runs").out
    for name in "report.md", "scores.csv", "tasks.png":
        (out / name).write_text("mine")
    (folder / "config.json").unlink()
    domain_run(tmp_path / "runs")

    assert report(tmp_path / "runs").text.startswith("# Report")
    mine = {str(x.relative_to(out)) for x in out.rglob("*.*") if x.read_bytes() == b"mine"}
    assert mine == {"kept-1/report.md", "kept-1/scores.csv", "tasks.png"}
    assert not (out / "task_scores.tex").exists()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    domain_run(tmp_path / "home" / "runs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(analyze, "draw", lambda *_: {})
    monkeypatch.setattr(sys, "argv", ["analyze.py", "~/runs", "--out=~/report", "--pack=~/x.zip"])
    analyze.main()
    assert {path.name for path in tmp_path.glob("*/*")} == {"runs", "report", "x.zip"}
