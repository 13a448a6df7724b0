"""A user's script, schedule and tuning on the benchmark's tiers."""

import re
import shutil
from argparse import Namespace
from functools import cache
from itertools import combinations
from pathlib import Path
from statistics import median

import pytest
from scipy import stats

import analyze
import recipe
import tables
from harness import ROOT
from madeup import report, task_run
from studies import launcher
from sweep import plan, tiers, tune
from sweep.grid import parse_axis
from sweep.suites import design_of

OWN = "--env-ids A-v0 B-v0@size=5 --task-steps 20000 30000"


@cache
def published(name):
    return analyze.load(ROOT / "docs" / "results" / name / "runs.zip")


@pytest.fixture
def command(tmp_path, monkeypatch):
    return launcher(tmp_path, monkeypatch)


@pytest.fixture
def planned(command, capsys):
    """From a command line to the command of each run, and that of the analysis."""

    def call(line):
        assert not command(f"--dry-run {line}", ROOT)
        *runs, analysis = capsys.readouterr().out.splitlines()
        return runs, analysis

    return call


@pytest.mark.parametrize("name", tiers.TIERS)
def test_a_script_joins_the_published_runs(planned, name):
    tier = tiers.TIERS[name]
    if name == "stream":
        Path("mine.py").write_text(recipe.apply("stream", ROOT / "ppo_gnn_task.py"))
    runs, analysis = planned(f"{name} --script mine.py -- --gamma 0.9")
    assert len(runs) == len({run.seed for run in analyze.runs_of(published(name))})
    assert all(f"mine.py {tier.schedule.flags()} --gamma 0.9 --seed" in run for run in runs)
    assert f"--beside {ROOT}/docs/results/{name}/runs.zip" in analysis
    assert f"--baseline fine-tuning --baseline {tier.best}" in analysis


@pytest.mark.parametrize("name", tiers.TIERS)
@pytest.mark.publishing
def test_the_best_published_arm_is_the_one_that_a_script_meets(name):
    tier = tiers.TIERS[name]
    scores = analyze.score(published(name))
    own = scores.query("env_id == 'all' and metric in @tier.measures and arm in @tier.arms.keys()")
    assert own.groupby("arm")["value"].mean().drop("joint").idxmax() == tier.best


@pytest.mark.parametrize("name", tiers.TIERS)
@pytest.mark.publishing
def test_every_arm_is_published_on_all_its_seeds(name):
    runs = {arm.name: arm.runs for arm in published(name)}
    seeds = {arm: [run.seed for run in runs[arm]] for arm in tiers.TIERS[name].arms}
    assert seeds == dict.fromkeys(seeds, design_of(name).planned_seeds())


@pytest.mark.parametrize("name", tiers.METHODS)
@pytest.mark.publishing
def test_a_methods_value_is_the_best_of_a_grid_that_reaches_beyond_it(name):
    method = tiers.METHODS[name]
    scores = analyze.score(published("tuning"))
    final = scores.query("env_id == 'all' and metric == 'final_performance'")
    means = final.groupby("arm")["value"].mean()
    assert max(method.tried, key=lambda value: means[f"{name}-{value}"]) == method.chosen
    assert min(method.tried) < method.chosen < max(method.tried)


@pytest.mark.publishing
def test_each_arm_of_the_stream_has_the_best_value_of_a_grid_that_reaches_beyond_it():
    for (name, flag), means in tables.tried_on_the_stream(ROOT / "docs" / "results").items():
        best = max(means, key=means.get)
        key = flag.removeprefix("--").replace("-", "_")
        assert [x.settings[key] for x in published("stream") if x.name == name] == [best]
        assert min(means) < best < max(means)


@pytest.mark.parametrize("measure", tiers.TIERS["stream"].measures)
@pytest.mark.publishing
def test_ten_seeds_find_the_gains_that_the_manual_says(measure):
    scores = analyze.score(published("stream")).query("env_id == 'all' and metric == @measure")
    seeds = scores.pivot(index="seed", columns="arm", values="value")
    methods = ["fine-tuning", "ewc", "packnet", "reservoir", "sure_rehearsal"]
    spread = median((seeds[a] - seeds[b]).std() for a, b in combinations(methods, 2))
    bar = stats.t.isf(0.05 / 4, 9)  # two verdicts, with two sides each
    powers = [stats.nct.sf(bar, 9, gain / spread * 10**0.5) for gain in (0.08, 0.05)]
    assert round(spread, 2) == 0.07 and powers == pytest.approx([3 / 4, 1 / 3], abs=0.04)


def test_a_sequence_of_ones_own_gets_its_references(planned):
    runs, analysis = planned(f"sequence --script mine.py --baseline ewc --seeds 1 -- {OWN} --x 1")
    mine, fine, ewc, first, second = runs
    assert all(f"{OWN} --total-timesteps 50000" in run for run in (mine, fine, ewc))
    assert ["--x 1" in run for run in runs] == [True] + [False] * 4
    assert "--env-ids A-v0 --task-steps 20000 --total-timesteps 20000" in first
    assert "--env-ids B-v0@size=5 --task-steps 30000 --total-timesteps 30000" in second
    assert "runs.zip" not in analysis and "--baseline fine-tuning --baseline ewc" in analysis


def test_without_a_script_the_runs_alone_stay_alone(planned):
    runs, _ = planned(f"sequence --seeds 1 -- {OWN}")
    assert all(run.count("--env-ids") == 1 for run in runs)
    assert sum(OWN in run for run in runs) == len(tiers.SEQUENCE_ARMS) == len(runs) - 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("paper --script mine.py", "not with paper"),
        ("sequence -- --env-ids A-v0", "need --task-steps"),
        ("sequence -- --task-steps 1 2", "one for each"),
        ("sequence -- --task-steps many", "many"),
        ("sequence --script mine.py --baseline best", "none of fine-tuning"),
        ("stream --script mine.py", "the recipe `stream`"),
        ("sequence --tune x=1,2", "--script"),
    ],
)
def test_bad_input(command, capsys, line, cause):
    assert command(line) == 2 and cause in capsys.readouterr().err


def test_a_flag_is_tuned_on_the_tasks_and_seeds_of_ours(planned):
    runs, _ = planned("sequence --script mine.py --tune my-coef=1,10")
    ours = tiers.tuning_entry("ewc", 1).flags.partition(" --exp-name")[0]
    tried = [run.partition(f"{ours} ")[2].partition(" --run-dir")[0] for run in runs]
    assert tried == [f"--my-coef {x} --seed {seed}" for seed in (101, 102) for x in (1, 10)]


def test_on_the_stream_a_flag_is_tuned_on_the_whole_schedule_that_was_asked_for(planned):
    shutil.copy(ROOT / "examples" / "ppo_stream.py", "mine.py")
    runs, analysis = planned(
        "stream --script mine.py --tune gamma=0.9,1 -- --total-timesteps 504000"
    )
    schedule = tiers.TIERS["stream"].schedule._replace(total_timesteps=504_000)
    assert len(runs) == 4 and all(schedule.flags() in run for run in runs)
    assert "--primary lifetime_return --primary final_performance" in analysis


def test_the_streams_baselines_were_tuned_as_a_script_is(planned):
    shutil.copy(ROOT / "examples" / "ppo_stream.py", "mine.py")
    runs, _ = planned("stream --script mine.py --tune learning-rate=0.001,0.003")
    baselines, _ = planned("stream-tuning --only fine-tuning-0.001 --only fine-tuning-0.003")

    def flags(run):
        return re.sub(r".*\.py | --exp-name \S+| --run-dir .*", "", run)

    assert len(runs) == 4 and list(map(flags, runs)) == list(map(flags, baselines))


@pytest.mark.parametrize("line", ["ewc.py", "mine.py -- --exp-name ewc"])
def test_a_script_may_be_called_like_a_published_arm(planned, line):
    shutil.copy("mine.py", "ewc.py")
    runs, _ = planned(f"sequence --seeds 1 --script {line}")
    assert re.findall(r"--exp-name (\S+)", runs[0]) == ["my-ewc"]


@pytest.mark.parametrize(("best", "is_edge"), [("0.1", True), ("1", False), ("1e1", True)])
def test_tuning_names_the_best_value_and_warns_at_an_edge(tmp_path, best, is_edge):
    axis = parse_axis("coef=1,1e1,0.1")
    curves = {x: {"A": [0, 0.9, 0.5], "B": [0, 0.9, 0.2 + 0.4 * (x == best)]} for x in axis.values}
    folders = {x: [task_run(tmp_path, scores=curves[x], coef=x)] for x in axis.values}
    text = tune.advice(axis, folders, ["final_performance"])
    assert f"best: --coef {best}" in text and f"{best}: 0.550" in text
    assert ("edge" in text) == is_edge


def test_published_arms_get_no_verdicts_of_their_own(tmp_path):
    for name in "fine-tuning", "replay", "ewc":
        task_run(tmp_path / "published", name)
    task_run(tmp_path / "trial", "mine")
    flags = "--beside", tmp_path / "published", "--baseline", "fine-tuning", "--baseline", "replay"
    result = report(tmp_path / "trial", *flags)
    pairs = set(result.comparisons["arm_a"] + " " + result.comparisons["arm_b"])
    assert pairs == {"mine fine-tuning", "mine replay"} and "ewc" in set(result.scores["arm"])


def test_a_sweep_names_a_run_by_the_weights_that_it_begins_with(tmp_path):
    (tmp_path / "seed3").mkdir()
    variant = plan.Variant("x", ["--init-from", f"{tmp_path}/seed{{seed}}"], "x.py", b"")
    options = Namespace(out=tmp_path, seeds=[3], resume_edited=False)
    folders = []
    for content in "weights", "others", "weights":
        (tmp_path / "seed3" / "checkpoint.pt").write_text(content)
        folders += [job.run_dir for job in plan.jobs_of(options, variant)]
    assert folders[0] == folders[2] != folders[1]
