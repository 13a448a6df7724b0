"""Which runs analyze.py takes, how it groups and packs them, and why it leaves some out."""

import shutil
import zipfile
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal
from pytest import approx

import analyze
from madeup import add_heldout, add_metrics, domain_run, edit_config, report, task_run

REAL = Path(__file__).parent / "fixtures" / "format1"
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
    _, [left_out] = analyze.load_runs([root])
    return left_out.reason


def seeds_by_arm(root):
    runs, left_out = analyze.load_runs([root])
    assert not left_out
    return {arm: {run.seed for run in runs if run.arm == arm} for arm in analyze.arms_of(runs)}


def scores_of(folder):
    scores = analyze.score_runs([analyze.load_run(folder)])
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


def test_a_flag_that_an_old_run_lacks_means_what_it_did(tmp_path):
    domain_run(tmp_path, seed=1)
    domain_run(tmp_path, seed=2, norm_adv=True, shortcuts=True, view_size=7, eval_env_ids=["C"])
    domain_run(tmp_path, seed=3, norm_adv=False)
    assert seeds_by_arm(tmp_path) == {"cnn (norm_adv=True)": {1, 2}, "cnn (norm_adv=False)": {3}}


DAMAGE = {
    "cut evaluations": ("evals.csv", without_last_lines(3), "evals.csv was cut"),
    "header only": ("evals.csv", without_last_lines(21), "evals.csv was cut"),
    "lost row": ("evals.csv", without_last_lines(1), "evals.csv lacks the row"),
    "repeated row": ("evals.csv", adding(b"0,Env,unseen,4,0,0"), "evals.csv repeats the row"),
    "stray row": ("evals.csv", adding(b"7,Env,unseen,4,0,0"), "should not have the row"),
    "torn row": ("evals.csv", lambda data: data[:-8], "evals.csv, data row 21"),
    "empty text": ("evals.csv", replacing(b"unseen", b""), "row 3: '' is no valid domain"),
    "long first row": ("evals.csv", replacing(b",0\n", b",0,7\n", 1), "longer than its header"),
    "newer": ("config.json", replacing(b'"format": 1', b'"format": 2'), "format 2 is newer"),
    "cut config": ("config.json", lambda data: data[:30], "config.json is damaged"),
    "foreign config": ("config.json", lambda _: b"[]", "config.json is damaged, or not a run's"),
    "nameless": ("config.json", replacing(b"exp_name", b"name"), "config.json is damaged"),
    "lost column": ("episodes.csv", replacing(b"return", b"score"), "has no column return"),
    "text": ("episodes.csv", adding(b"180,5,Env,0,good,1"), "'good' is no valid return"),
    "infinite": ("episodes.csv", adding(b"180,5,Env,0,inf,1"), "'inf' is no valid return"),
    "merged rows": ("episodes.csv", adding(b"180,5,En180,5,Env,0,0,1"), "Expected 6 fields"),
    "zero bytes": ("episodes.csv", adding(b"180,5,Env,0,0.\0\0,1"), "holds zero bytes"),
    "shuffled": ("episodes.csv", adding(b"1,0,Env,0,0,1"), "out of order"),
    "wrong phase": ("episodes.csv", adding(b"180,2,Env,0,0,1"), "outside its phase"),
    "empty": ("episodes.csv", lambda _: b"", "episodes.csv: No columns"),
    "repeated metric": ("metrics.csv", adding(b"180,dormant,1"), "metrics.csv repeats the row"),
    "text as metric": ("metrics.csv", adding(b"180,mine,good"), "metrics.csv: could not convert"),
    "held-out step": ("heldout.csv", adding(b"7,Other,original,4,0,0"), "should not have"),
    "held-out domain": ("heldout.csv", replacing(b"original", b"x"), "'x' is no valid domain"),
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


@pytest.mark.parametrize("lines, line_end", [(1, b"\r\n"), (4, b"\r")])
def test_a_real_run_s_cut_episodes_are_noticed(tmp_path, lines, line_end):
    folder = shutil.copytree(REAL, tmp_path / "run")
    edit(folder / "episodes.csv", lambda data: data.replace(b"\n", line_end).rstrip())
    assert seeds_by_arm(tmp_path) == {"ppo_gnn_domain": {1}}
    edit(folder / "episodes.csv", without_last_lines(lines))
    assert "episodes.csv was cut" in reason(tmp_path)

    (folder / "episodes.csv").unlink()
    assert scores_of(folder) == scores_of(REAL)
    assert "Runs without episodes.csv" in report(tmp_path).text


def test_without_a_checkpoint_a_log_that_ends_early_is_named(tmp_path):
    for seed, last in (1, 6000), (2, 2000), (3, 0):
        episodes = [(step, 0, 0.5) for step in range(500, last + 1, 500)]
        domain_run(tmp_path, seed=seed, episodes=episodes, phase_steps=1000)
    assert "may have been cut: cnn on Env, seed 2, 3." in report(tmp_path).text


def test_an_unfinished_run_s_reason_names_the_way_back(tmp_path):
    folder = shutil.copytree(REAL, tmp_path / "run")
    (folder / "finished").unlink()
    edit(folder / "config.json", replacing(b'"total_timesteps": 512', b'"total_timesteps": 5120'))
    assert "--resume --total-timesteps 512 ends it there" in reason(tmp_path)
    edit(folder / "checkpoint.pt", lambda data: data[:999])
    assert reason(tmp_path) == "unfinished: --resume continues it"


def test_a_checkpoint_cannot_run_code(tmp_path):
    with zipfile.ZipFile(tmp_path / "checkpoint.pt", "w") as archive:
        archive.writestr("x/data.pkl", f"cos\nmkdir\n(V{tmp_path / 'made'}\ntR.")
    assert analyze.read_progress(tmp_path) is None and not (tmp_path / "made").exists()


def test_a_run_whose_evaluations_stop_keeps_what_needs_no_more(tmp_path):
    scores = {"A": [0, 0.5, 0.4, None, None], "B": [0, 0.2, 0.6, None, None]}
    folder = task_run(tmp_path, scores=scores)
    edit(folder / "config.json", replacing(b'"eval_episodes": 4', b'"eval_episodes": 0'))
    assert scores_of(folder) == {("B", "transfer"): 0.2, ("all", "transfer"): 0.2}
    result = report(tmp_path)
    assert "lack some evaluations" in result.text and len(result.paper_tests) == 4


def test_a_run_whose_evaluations_start_late_keeps_its_late_scores(tmp_path):
    scores = scores_of(domain_run(tmp_path, scores=[[None] * 4 + [0, 0.4, 0.8]] * 3))
    assert scores["Env", "late_return"] == approx(0.6) and ("Env", "area") not in scores


def test_links_are_followed_once_and_a_broken_one_is_named(tmp_path):
    (tmp_path / "runs").mkdir()
    folder = domain_run(tmp_path / "elsewhere")
    for name, target in {"a": folder, "b": folder, "loop": ".", "gone": "nowhere"}.items():
        (tmp_path / "runs" / name).symlink_to(target)
    runs, left_out = analyze.load_runs([tmp_path / "runs"])
    assert [run.path.name for run in runs] == ["a"]
    assert left_out == [(tmp_path / "runs" / "gone", "a link that leads nowhere")]


@pytest.mark.parametrize("episodes", [(0, 4), (4, 0)])
def test_of_two_runs_of_one_seed_the_one_with_evaluations_is_kept(tmp_path, episodes):
    for count in episodes:
        domain_run(tmp_path, eval_episodes=count)
    [run], [left_out] = analyze.load_runs([tmp_path])
    assert len(run.evals) == 21 and left_out.reason == f"a repeat of seed 1 of {run.path}"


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
    before = analyze.load_run(folder)
    for path in folder.glob("*.csv"):
        edit(path, SPREADSHEETS[form])
    after = analyze.load_run(folder)
    assert_frame_equal(analyze.score_runs([after]), analyze.score_runs([before]))
    assert_frame_equal(after.summaries["deltas"], before.summaries["deltas"])


def packed(paths, target):
    analyze.pack(analyze.load_runs(paths)[0], target)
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

    whole, slim = (analyze.load_runs([path])[0] for path in (runs, target))
    for name in "curve", "stages":
        curves = [analyze.training_curves(source, name) for source in (whole, slim)]
        assert len(curves[0]) and curves[0].values.tolist() == curves[1].values.tolist()


def test_folders_of_one_name_all_get_into_the_zip(tmp_path):
    for seed in 1, 2, 3:
        domain_run(tmp_path / "runs" / str(seed), seed=seed)
    (tmp_path / "runs" / "3" / "000").rename(tmp_path / "runs" / "3" / "000-2")
    packed([tmp_path / "runs"], tmp_path / "slim.zip")
    runs, _ = analyze.load_runs([tmp_path / "slim.zip"])
    assert {run.seed: run.path.name for run in runs} == {1: "000", 2: "000-3", 3: "000-2"}


def test_a_zip_of_whole_folders_is_read_and_never_replaced(tmp_path):
    shutil.copytree(REAL, tmp_path / "runs" / "deep" / "run")
    target = Path(shutil.make_archive(tmp_path / "zips" / "whole", "zip", tmp_path / "runs"))
    assert seeds_by_arm(tmp_path / "zips") == {"ppo_gnn_domain": {1}}
    with pytest.raises(SystemExit, match="--pack would lose"):
        packed([target], target)


def test_packing_loses_nothing(tmp_path, monkeypatch):
    first, second = (domain_run(tmp_path / "runs", seed=seed) for seed in (1, 2))
    target = tmp_path / "zips" / "slim.zip"
    before = packed([first], target)
    with pytest.raises(SystemExit, match="would lose .*000.* as a PATH too"):
        packed([second], target)

    def full_disk(_):
        raise OSError("no space")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(analyze.os, "fsync", full_disk)
        packed([second, target], target)
    assert target.read_bytes() == before and list(target.parent.iterdir()) == [target]
    assert packed([second, target], target) == packed([first, second], tmp_path / "other.zip")


def test_a_damaged_zip_is_named_and_kept(tmp_path):
    folder = domain_run(tmp_path / "runs")
    target = tmp_path / "slim.zip"
    data = packed([folder], target)
    target.write_bytes(data[:60] + bytes(20) + data[80:])  # inside the first member
    assert reason(target)
    with pytest.raises(SystemExit, match="--pack would lose"):
        packed([folder], target)

    target.write_bytes(data[:-30])
    assert "cannot be read" in reason(target)
    with pytest.raises(SystemExit, match="not a zip file"):
        packed([folder], target)
