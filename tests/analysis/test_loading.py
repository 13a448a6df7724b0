"""Which runs analyze.py takes, how it groups and packs them, and why it leaves some out."""

import shutil
import zipfile
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal
from pytest import approx

import analyze
from harness import FORMAT_1 as REAL
from madeup import (
    add_heldout,
    add_metrics,
    domain_run,
    edit_config,
    load_arms,
    load_runs,
    report,
    task_run,
)

pytestmark = pytest.mark.filterwarnings("error::pandas.errors.ParserWarning")


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def without_last_lines(count):
    return lambda data: b"".join(data.splitlines(True)[:-count])


def replacing(old, new, count=-1):
    return lambda data: data.replace(old, new, count)


def adding(row):
    return lambda data: data + row + b"\n"


def full_run(root, **options):
    folder = domain_run(root, **options)
    add_heldout(folder, Other=[0.5] * 7)
    add_metrics(folder, {"dormant": [0.25] * 7})
    return folder


def reason(root):
    [why] = load_runs(root)[1].values()
    return why


def seeds_by_arm(root):
    assert not load_runs(root)[1]
    return {arm.name: {run.seed for run in arm.runs} for arm in load_arms(root)}


def scores_of(folder):
    scores = analyze.score(load_arms(folder)).dropna()
    return scores.set_index(["env_id", "metric"])["value"].to_dict()


def test_other_settings_or_code_are_never_pooled(tmp_path):
    domain_run(tmp_path, seed=1, gamma=0.9, cuda=True)
    domain_run(tmp_path, seed=2, gamma=0.9, cuda=False, env_id="Other")
    domain_run(tmp_path, seed=3, gamma=0.5)
    domain_run(tmp_path, seed=4, gamma=0.9, script="b")
    edit_config(domain_run(tmp_path, seed=5, gamma=0.9), edits=["c" * 64])
    seeds = seeds_by_arm(tmp_path)
    assert seeds["cnn (gamma=0.9, script=aaaaaaaa)"] == {1, 2}
    assert seeds["cnn (gamma=0.5, script=aaaaaaaa)"] == {3}
    assert seeds["cnn (gamma=0.9, script=bbbbbbbb)"] == {4} and len(seeds) == 4


def test_runs_whose_own_modules_differ_are_never_pooled(tmp_path):
    domain_run(tmp_path, seed=0)
    for seed, modules in enumerate([{}, {"a": "1"}, {"a": "1"}, {"a": "2"}], start=1):
        edit_config(domain_run(tmp_path, seed=seed), modules=modules)
    assert sorted(seeds_by_arm(tmp_path).values(), key=min) == [{0, 1}, {2, 3}, {4}]


@pytest.mark.parametrize(
    ("prints", "arms"),
    [("aaa", 1), ("aab", 2), ("ab", 2), ("abc", 1), ("abca", 3)],
    ids=["same", "changed", "changed after one seed", "each seed's own", "three versions"],
)
def test_a_task_parts_seeds_unless_each_of_three_has_its_own(tmp_path, prints, arms):
    for seed, mark in enumerate(prints):
        edit_config(domain_run(tmp_path, seed=seed), fingerprint={"Env": mark * 8})
    assert len(load_arms(tmp_path)) == arms


def test_a_flag_that_an_old_run_lacks_means_what_it_did(tmp_path):
    domain_run(tmp_path, seed=1)
    domain_run(tmp_path, seed=2, norm_adv=True, shortcuts=True, view_size=7, eval_env_ids=["C"])
    domain_run(tmp_path, seed=3, norm_adv=False)
    assert seeds_by_arm(tmp_path) == {"cnn (norm_adv=True)": {1, 2}, "cnn (norm_adv=False)": {3}}


DAMAGE = {
    "cut evaluations": ("evals.csv", without_last_lines(3), "evals.csv was cut"),
    "header only": ("evals.csv", without_last_lines(21), "evals.csv was cut"),
    "repeated row": ("evals.csv", adding(b"0,Env,unseen,4,0,0"), "evals.csv repeats a row"),
    "stray row": ("evals.csv", adding(b"7,Env,unseen,4,0,0"), "unknown step"),
    "torn row": ("evals.csv", lambda data: data[:-8], "evals.csv, data row 21"),
    "empty text": ("evals.csv", replacing(b"unseen", b""), "row 3 has no valid domain"),
    "long first row": (
        "evals.csv",
        replacing(b",0\n", b",0,7\n", 1),
        "evals.csv: Length of header",
    ),
    "newer": ("config.json", replacing(b'"format": 1', b'"format": 2'), "format 2 is newer"),
    "cut config": ("config.json", lambda data: data[:30], "a JSON file is damaged"),
    "foreign config": ("config.json", lambda _: b"[]", "a JSON file is damaged, or not a run's"),
    "nameless": ("config.json", replacing(b"exp_name", b"name"), "a JSON file is damaged"),
    "lost column": ("episodes.csv", replacing(b"return", b"score"), "has no column return"),
    "text": ("episodes.csv", adding(b"180,5,Env,0,good,1"), "has no valid return"),
    "infinite": ("episodes.csv", adding(b"180,5,Env,0,inf,1"), "has no valid return"),
    "merged rows": ("episodes.csv", adding(b"180,5,En180,5,Env,0,0,1"), "Expected 6 fields"),
    "zero bytes": ("episodes.csv", adding(b"180,5,Env,0,0.\0\0,1"), "holds zero bytes"),
    "shuffled": ("episodes.csv", adding(b"1,0,Env,0,0,1"), "out of order"),
    "wrong phase": ("episodes.csv", adding(b"180,2,Env,0,0,1"), "outside its phase"),
    "empty": ("episodes.csv", lambda _: b"", "episodes.csv: No columns"),
    "repeated metric": ("metrics.csv", adding(b"180,dormant,1"), "metrics.csv repeats a row"),
    "held-out step": ("heldout.csv", adding(b"7,Other,original,4,0,0"), "unknown step"),
    "held-out domain": ("heldout.csv", replacing(b"original", b"x"), "unknown domain"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_run_is_left_out_with_the_reason(tmp_path, damage):
    name, change, expected = DAMAGE[damage]
    edit(full_run(tmp_path) / name, change)
    assert expected in reason(tmp_path)


def test_a_run_that_is_left_out_is_named_on_the_terminal_and_in_the_report(tmp_path, capsys):
    domain_run(tmp_path, seed=1)
    folder = domain_run(tmp_path, seed=2)
    (folder / "config.json").unlink()
    assert "001: it has no config.json" in report(tmp_path).text
    assert capsys.readouterr().out.startswith(f"left out {folder}: it has no config.json\n")


def test_a_row_that_is_lost_costs_the_scores_that_need_it_and_is_named(tmp_path):
    folder = domain_run(tmp_path)
    whole = scores_of(folder)
    edit(folder / "evals.csv", without_last_lines(1))
    assert scores_of(folder) == {key: x for key, x in whole.items() if "unseen" not in key[1]}
    assert "No unseen_gap, because" in report(tmp_path).text


def test_an_unfinished_run_is_left_out_unless_a_part_of_it_is_asked_for(tmp_path):
    folder = shutil.copytree(REAL, tmp_path / "run")
    (folder / "finished").unlink()
    edit(folder / "config.json", replacing(b'"total_timesteps": 512', b'"total_timesteps": 5120'))
    assert "unfinished: --resume continues it, and --until" in reason(tmp_path)
    assert_frame_equal(analyze.scores(folder, until=512), analyze.scores(REAL))


def test_a_run_without_its_episodes_keeps_its_scores(tmp_path):
    folder = shutil.copytree(REAL, tmp_path / "run")
    (folder / "episodes.csv").unlink()
    assert scores_of(folder) == scores_of(REAL)
    assert "No whole episodes.csv" in report(tmp_path).text


def test_a_run_whose_evaluations_stop_keeps_what_needs_no_more(tmp_path):
    scores = {"A": [0, 0.5, 0.4, None, None], "B": [0, 0.2, 0.6, None, None]}
    folder = task_run(tmp_path, scores=scores)
    edit(folder / "config.json", replacing(b'"eval_episodes": 4', b'"eval_episodes": 0'))
    kept = {"transfer": 0.2, "success_transfer": 0}
    assert scores_of(folder) == {(task, x): kept[x] for task in ("B", "all") for x in kept}
    result = report(tmp_path)
    assert "a value that it needs is missing" in result.text and len(result.paper_tests) == 4


def test_a_run_whose_evaluations_start_late_keeps_its_late_scores(tmp_path):
    scores = scores_of(domain_run(tmp_path, scores=[[None] * 4 + [0, 0.4, 0.8]] * 3))
    assert scores["Env", "late_return"] == approx(0.6) and ("Env", "area") not in scores


def test_links_are_followed_once_and_a_broken_one_is_named(tmp_path):
    (tmp_path / "runs").mkdir()
    folder = domain_run(tmp_path / "elsewhere")
    for name, target in {"a": folder, "b": folder, "loop": ".", "gone": "nowhere"}.items():
        (tmp_path / "runs" / name).symlink_to(target)
    runs, left_out = load_runs(tmp_path / "runs")
    assert [Path(run.path).name for run in runs] == ["a"]
    assert left_out == {str(tmp_path / "runs" / "gone"): "a link that leads nowhere"}


@pytest.mark.parametrize("episodes", [(0, 4), (4, 0)])
def test_of_two_runs_of_one_seed_the_one_with_evaluations_is_kept(tmp_path, episodes):
    for count in episodes:
        domain_run(tmp_path, eval_episodes=count)
    [run], _ = load_runs(tmp_path)
    assert len(run.logs["evals"]) == 21 and reason(tmp_path) == f"a repeat of {run.path}"


SPREADSHEETS = {
    "Windows": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n,,\r\n\r\n", 3).rstrip(),
    "trailing commas": lambda data: data.replace(b"\n", b",\n").replace(b",\n", b"\n", 1),
    "spaces": replacing(b",", b" , "),
    "tabs": replacing(b",", b"\t"),
    "semicolons": replacing(b",", b";"),
    "decimal commas": lambda data: data.replace(b",", b";").replace(b".", b","),
}


@pytest.mark.parametrize("form", SPREADSHEETS)
def test_a_trip_through_a_spreadsheet_changes_nothing(tmp_path, form):
    folder = full_run(tmp_path)
    [before] = load_arms(folder)
    for path in folder.glob("*.csv"):
        edit(path, SPREADSHEETS[form])
    [after] = load_arms(folder)
    assert_frame_equal(analyze.score([after]), analyze.score([before]))
    assert_frame_equal(after.runs[0].logs["deltas"], before.runs[0].logs["deltas"])


def packed(paths, target):
    analyze.pack(analyze.read_runs(paths)[0], target)
    return target.read_bytes()


def test_a_zip_gives_the_same_report_and_can_be_packed_into_itself(tmp_path):
    runs = tmp_path / "runs"
    for seed in 1, 2:
        for name in "cnn", "gnn":
            full_run(runs, name=name, seed=seed)
            task_run(runs, f"{name}_task", seed)
    task_run(runs, "silent", episodes=[])
    shutil.copytree(REAL, runs / "real")
    target = tmp_path / "slim.zip"
    from_folders = report(runs, "--pack", target).out
    first = target.read_bytes()
    from_zip = report(target, "--pack", target).out

    assert target.read_bytes() == first
    for path in from_folders.iterdir():
        assert path.read_bytes() == (from_zip / path.name).read_bytes(), path.name
    members = zipfile.ZipFile(target).infolist()
    assert {member.date_time for member in members} == {(1980, 1, 1, 0, 0, 0)}
    real = {member.filename for member in members if member.filename.startswith("real/")}
    assert real == {"real/config.json", "real/evals.csv", "real/summaries.json", "real/finished"}

    whole, slim = (load_arms(path) for path in (runs, target))
    for kind in "domain", "task":
        curves = [
            analyze.training_curves([x for x in arms if x.experiment == kind])
            for arms in (whole, slim)
        ]
        assert len(curves[0]) and curves[0].values.tolist() == curves[1].values.tolist()


def test_folders_of_one_name_all_get_into_the_zip(tmp_path):
    for seed in 1, 2, 3:
        domain_run(tmp_path / "runs" / str(seed), seed=seed)
    (tmp_path / "runs" / "3" / "000").rename(tmp_path / "runs" / "3" / "000-2")
    packed([tmp_path / "runs"], tmp_path / "slim.zip")
    runs, _ = load_runs(tmp_path / "slim.zip")
    assert {run.seed: Path(run.path).name for run in runs} == {1: "000", 2: "000-2", 3: "000-2-2"}


def test_a_zip_of_whole_folders_is_read_and_never_replaced(tmp_path):
    shutil.copytree(REAL, tmp_path / "runs" / "deep" / "run")
    target = Path(shutil.make_archive(tmp_path / "zips" / "whole", "zip", tmp_path / "runs"))
    assert seeds_by_arm(tmp_path / "zips") == {"ppo_gnn_domain": {1}}
    with pytest.raises(ValueError, match="--pack would lose"):
        packed([target], target)


def test_packing_loses_nothing(tmp_path, monkeypatch):
    first, second = (domain_run(tmp_path / "runs", seed=seed) for seed in (1, 2))
    target = tmp_path / "zips" / "slim.zip"
    before = packed([first], target)
    with pytest.raises(ValueError, match="would lose .*000.* as a PATH"):
        packed([second], target)

    def full_disk(_):
        raise OSError("no space")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(analyze.os, "fsync", full_disk)
        packed([second, target], target)
    assert target.read_bytes() == before
    assert packed([second, target], target) == packed([first, second], tmp_path / "other.zip")


def test_a_damaged_zip_is_named_and_kept(tmp_path):
    domain_run(tmp_path / "runs")
    target = tmp_path / "slim.zip"
    data = packed([tmp_path / "runs"], target)
    for damaged in data[:60] + bytes(20) + data[80:], data[:-30]:
        target.write_bytes(damaged)
        assert reason(target)
        with pytest.raises(SystemExit, match="error: "):
            report(tmp_path / "runs", "--pack", target)
        assert target.read_bytes() == damaged


def test_no_run_in_any_container_is_passed_over(tmp_path):
    domain_run(tmp_path / "runs")
    shutil.make_archive(tmp_path / "inner" / "runs", "zip", tmp_path / "runs")
    shutil.make_archive(tmp_path / "given" / "outer", "zip", tmp_path / "inner")
    shutil.make_archive(tmp_path / "given" / "other", "gztar", tmp_path / "runs")
    [run], [left_out] = load_runs(tmp_path / "given")
    assert "outer.zip/runs.zip" in run.path and left_out.endswith("other.tar.gz")


def test_precisions_that_the_hardware_chose_are_pooled_with_a_note(tmp_path):
    for name in "cnn", "gnn":
        for seed in range(6):
            folder = domain_run(tmp_path, name, seed, precision="auto")
            versions = {"minigrid": "3.0.0" if seed else "3.3.0"}
            edit_config(folder, precision=["fp32", "bf16"][seed % 2], versions=versions)
    assert seeds_by_arm(tmp_path) == {"cnn": set(range(6)), "gnn": set(range(6))}
    text = report(tmp_path).text
    assert "bf16 in 6, fp32 in 6" in text and "differ in minigrid" in text


def test_precisions_that_were_both_asked_for_are_compared(tmp_path):
    for precision in "fp32", "bf16":
        edit_config(domain_run(tmp_path, precision=precision), precision=precision)
    assert set(seeds_by_arm(tmp_path)) == {"cnn (precision=bf16)", "cnn (precision=fp32)"}


def test_two_runs_of_one_seed_that_differ_are_both_named(tmp_path):
    for score in 0.1, 0.9:
        domain_run(tmp_path, scores=[[0, score]] * 3)
    result = report(tmp_path)
    assert all(word in result.text for word in ("count as their mean", "000", "001"))
    assert result.scores.query("metric == 'final_return'")["value"].tolist() == [0.5]


def test_pool_joins_arms_that_differ_in_that_setting_alone(tmp_path):
    domain_run(tmp_path, seed=1, gamma=0.9)
    domain_run(tmp_path, seed=2, gamma=0.9, script="b")
    domain_run(tmp_path, seed=3, gamma=0.5)
    assert analyze.scores(tmp_path, pool="script")["arm"].nunique() == 2
    assert set(report(tmp_path, "--pool", "script", "--pool", "gamma").scores["arm"]) == {"cnn"}


def test_until_scores_a_run_as_if_it_had_ended_there(tmp_path):
    scores = {"A": [0, 0.8, 0.5, 0.9, 0.3], "B": [0.1, 0.3, 0.6, 0.2, 0.8]}
    task_run(tmp_path / "long", scores=scores)
    task_run(tmp_path / "short", scores={task: values[:4] for task, values in scores.items()})
    assert_frame_equal(
        report(tmp_path / "long", "--until", 90).scores, report(tmp_path / "short").scores
    )


def test_a_notebook_gets_data_frames_and_ordinary_exceptions(tmp_path):
    for name in "cnn", "gnn":
        for seed in 1, 2:
            domain_run(tmp_path / "runs", name, seed)
    path = str(tmp_path / "runs")
    assert len(analyze.evaluations(path)) == 4 * 21
    assert set(analyze.comparisons(path, baseline="gnn")["arm_a"]) == {"cnn"}
    with pytest.raises(FileNotFoundError):
        analyze.scores(tmp_path / "typo")
    with pytest.raises(ValueError, match="--baseline"):
        analyze.comparisons(path, baseline="typo")
