"""analyze.py on real and on messy folders: what it takes, what it leaves out, and what it says."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from PIL import Image

import analyze
from harness import NAMES, ROOT, train
from madeup import domain_run, report, task_run

CSV_FILES = ["scores.csv", "comparisons.csv", "paper_tests.csv"]


def csv_bytes(result):
    return [(result.out / name).read_bytes() for name in CSV_FILES]


def assert_no_nan(result):
    assert not re.search(r"\b(nan|inf|equal)\b", result.text, re.IGNORECASE)


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.fixture
def study(tmp_path):
    for seed in 1, 2, 3:
        for name in "cnn", "gnn":
            domain_run(tmp_path / "runs", name, seed)
            task_run(tmp_path / "runs", f"{name}_task", seed)
    return tmp_path / "runs"


def test_folders_that_the_four_scripts_wrote(tmp_path, capsys):
    for name in NAMES:
        for seed in 1, 2:
            train(ROOT / f"{name}.py", tmp_path / "runs" / name / str(seed), "--seed", seed)
    result, printed = report(tmp_path / "runs", figures=True), capsys.readouterr().out
    assert result.scores.groupby("arm")["seed"].nunique().to_dict() == dict.fromkeys(NAMES, 2)
    assert set(map(tuple, result.comparisons[["arm_a", "arm_b"]].values)) == {
        (NAMES[1], NAMES[0]),
        (NAMES[3], NAMES[2]),
    }
    for figure in "figure3", "domains", "figure4", "tasks":
        assert f"({figure}.png)" in result.text and Image.open(result.out / f"{figure}.png").width > 500
        assert (result.out / f"{figure}.pdf").read_bytes().startswith(b"%PDF")
    assert r"ppo\_gnn\_task" in (result.out / "task_scores.tex").read_text()
    assert result.text.startswith(f"# Report\n\n- {printed.splitlines()[0]}\n") and "left out" not in printed
    assert_no_nan(result)


def test_a_new_process_gives_the_same_files_and_never_imports_torch(study, tmp_path):
    code = "import sys, analyze; analyze.draw = lambda *_: {}; analyze.main(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, study, "--out", tmp_path / "again"], cwd=ROOT, check=True)
    assert csv_bytes(report(study)) == [(tmp_path / "again" / name).read_bytes() for name in CSV_FILES]


def test_other_settings_or_code_are_never_pooled(tmp_path):
    domain_run(tmp_path, seed=1, gamma=0.9, cuda=True)
    domain_run(tmp_path, seed=2, gamma=0.9, cuda=False, env_id="Other")
    domain_run(tmp_path, seed=3, gamma=0.5)
    domain_run(tmp_path, seed=4, gamma=0.9, script="b")
    edited = domain_run(tmp_path, seed=5, gamma=0.9) / "config.json"
    edited.write_text(json.dumps(json.loads(edited.read_text()) | {"edits": ["c" * 64]}))
    seeds = report(tmp_path).scores.groupby("arm")["seed"].agg(set).to_dict()
    assert seeds["cnn (gamma=0.9, script=aaaaaaaa)"] == {1, 2} and seeds["cnn (gamma=0.5, script=aaaaaaaa)"] == {3}
    assert seeds["cnn (gamma=0.9, script=bbbbbbbb)"] == {4} and len(seeds) == 4


def test_baselines(study):
    def pairs(*flags):
        return set(map(tuple, report(study, *flags).comparisons[["arm_a", "arm_b"]].values))

    domain_run(study, "mine")
    assert pairs() == {("gnn", "cnn"), ("mine", "cnn"), ("gnn_task", "cnn_task")}
    chosen = pairs("--baseline", "gnn", "--baseline", "gnn_task")
    assert chosen == {("cnn", "gnn"), ("mine", "gnn"), ("cnn_task", "gnn_task")}
    with pytest.raises(SystemExit, match="--baseline nope is not an arm.*'mine'"):
        pairs("--baseline", "nope")


def without_last_lines(data, count):
    return b"".join(data.splitlines(True)[:-count])


DAMAGE = {
    "unfinished": ("evals.csv", lambda data: without_last_lines(data, 3), "unfinished"),
    "lost row": ("evals.csv", lambda data: without_last_lines(data, 1), "evals.csv lacks the row"),
    "repeated row": ("evals.csv", lambda data: data + data.splitlines(True)[-1], "evals.csv repeats the row"),
    "torn row": ("evals.csv", lambda data: data[:-8], "evals.csv, data row 21"),
    "newer": ("config.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "format 2 is newer"),
    "cut config": ("config.json", lambda data: data[:30], "config.json is damaged"),
    "foreign config": ("config.json", lambda data: b"[]", "config.json is damaged, or not a run's"),
    "semicolons": ("episodes.csv", lambda data: data.replace(b",", b";"), "separated by commas"),
    "lost column": (
        "episodes.csv",
        lambda data: data.replace(b"return", b"score"),
        "episodes.csv has no column return",
    ),
    "text": ("episodes.csv", lambda data: data + b"180,5,Env,0,good,1\n", "'good' is no valid return"),
    "shuffled": ("episodes.csv", lambda data: data + b"1,0,Env,0,0,1\n", "out of order"),
    "empty": ("episodes.csv", lambda data: b"", "episodes.csv: No columns"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_run_is_left_out_by_name_with_the_reason(tmp_path, capsys, damage):
    name, change, reason = DAMAGE[damage]
    domain_run(tmp_path, seed=1)
    folder = domain_run(tmp_path, seed=2)
    edit(folder / name, change)
    result, printed = report(tmp_path), capsys.readouterr().out.splitlines()[0]
    assert set(result.scores["seed"]) == {1} and reason in result.text
    assert printed.startswith(f"left out {folder}: ") and reason in printed


def test_a_repeated_seed_counts_once(study):
    before = csv_bytes(report(study))
    shutil.copytree(study / "000", study / "copy")
    result = report(study)
    assert csv_bytes(result) == before and "copy: a repeat of seed 1" in result.text


def test_a_trip_through_a_spreadsheet_changes_nothing(study):
    before = csv_bytes(report(study))
    for path in study.glob("*/*.csv"):
        edit(path, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n,,,,,\r\n\r\n", 3).rstrip())
    assert csv_bytes(report(study)) == before


def test_with_nothing_to_analyse_it_fails(tmp_path):
    for folder, message in (tmp_path, "nothing to analyse"), (tmp_path / "typo", "is not a folder"):
        with pytest.raises(SystemExit, match=message):
            report(folder)


THIN = {
    "one arm": ({"cnn": 3}, {}, "none are compared"),
    "one seed": ({"cnn": 1, "gnn": 3}, {}, "one seed is too few to tell"),
    "unequal seeds": ({"cnn": 2, "gnn": 3}, {}, "fewer than ten seeds"),
    "no evaluations": ({"cnn": 2, "gnn": 2}, dict(eval_episodes=0), "training curves but no scores"),
    "no episodes": ({"cnn": 2, "gnn": 2}, dict(episodes=[]), "leaves out 5 of the 5 switches"),
    "no switches": ({"cnn": 2, "gnn": 2}, dict(episodes=[(5, 0, 0.1), (9, 0, 0.2)]), "needs switches between"),
    "switches at every step": ({"cnn": 2, "gnn": 2}, dict(switch_every="step"), "needs switches between"),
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
def test_scores_that_never_vary_get_a_sentence_and_no_p(tmp_path, score):
    for name in "cnn", "gnn":
        for seed in range(3):
            domain_run(tmp_path, name, seed, [[score] * 7] * 3, [(step, step % 2, score) for step in range(1, 99)])
    result = report(tmp_path)
    assert "nothing to test" in result.text and result.comparisons[["p", "spread_p"]].isna().all(axis=None)
    assert_no_nan(result)


def test_the_summary_tells_a_clear_difference_from_an_unclear_one(tmp_path):
    for seed, noise in enumerate([0, 0.02, 0.01]):
        domain_run(tmp_path, "cnn", seed, [[0, 0.8 + noise], [0, noise / 2], [0, 0]])
        domain_run(tmp_path, "gnn", seed, [[0, 0.81 + noise], [0, 0.8], [0, 0]])
    text = report(tmp_path).text
    assert "Late return shows no clear difference (+0.010" in text and "Switch gap is lower (-0.785" in text


def test_arm_names_stay_text(tmp_path):
    for name in "=1+1", "_a|b $x^$":
        domain_run(tmp_path, name)
    result = report(tmp_path, figures=True)  # as mathematics, $x^$ would stop the drawing
    assert set(result.scores["arm"]) == {"'=1+1", "_a|b $x^$"}
    assert r"| \_a\|b \$x^\$ |" in result.text
    assert r"\_a\textbar{}b \$x\textasciicircum{}\$ &" in (result.out / "comparisons.tex").read_text()


def test_every_arm_has_its_own_style_and_every_axis_a_label(study, monkeypatch, tmp_path):
    figures = []
    monkeypatch.setattr(analyze.Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    report(study, figures=True)
    assert all(ax.get_xlabel() and ax.get_ylabel() for figure in figures for ax in figure.axes)
    assert {tuple(line.get_color() for line in x.legends[0].get_lines()) for x in figures} == {("#0072B2", "#D55E00")}
