"""The stream for other libraries' agents, its ceiling, and the rules of its table."""

import shutil
from copy import deepcopy
from dataclasses import asdict
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import analyze
import benchmark
import ceiling
import reproduce
from harness import ROOT, config, load, table, train
from madeup import edit_config, load_arms
from stream import BUDGET, Stream
from sweep import tiers

SHORT = {"looks": 2, "task_steps": (64,), "phase_steps": 32, "total_timesteps": 256, "surveys": 2}
SHORT["env_ids"] = ("MiniGrid-Empty-Random-5x5@max_steps=9", "MiniGrid-DoorKey-5x5-v0@max_steps=5")
SHORT["eval_episodes"] = 2


@pytest.fixture(scope="module")
def ours():
    return load(ROOT / "examples" / "ppo_stream.py")


def take(env, steps=1):
    env.reset()
    for _ in range(steps):
        env.step(0)


def walk(folder, name="walker", seed=1, keeps=b"", **changes):
    rng = np.random.default_rng([seed, *name.encode()])
    stream = Stream(name, seed, run_dir=str(folder / f"{name}{seed}"), **SHORT | changes)
    for phase in stream.phases(lambda _: rng.integers(3), keeps):
        take(phase.make_env())
    return folder / f"{name}{seed}"


def test_the_module_the_script_and_the_tier_have_the_same_defaults(ours):
    shared = "env_ids looks task_steps total_timesteps phase_steps eval_episodes surveys".split()
    assert [asdict(Stream())[x] for x in shared] == [asdict(ours.Args())[x] for x in shared]
    assert Stream().env_ids == tiers.TIERS["stream"].schedule.env_ids


@pytest.mark.parametrize("seed", [1, 2])
def test_it_has_the_scripts_tasks_looks_and_evaluation_layouts(ours, seed):
    stream, args = Stream(seed=seed, eval_episodes=3), ours.Args(seed=seed, eval_episodes=3)
    ours.check_args(args)
    assert stream.schedule() == list(ours.schedule(args))

    def forward(views):
        seen.append(np.array(views))
        return [ours.torch.eye(7)[[2] * len(views)] * 1000]

    for task in stream.tasks()[::2]:
        seen, shown = [], []
        task = task.replace("max_steps=100", "max_steps=2")
        ours.play(forward, ours.make_eval_envs(args, task, "original"), seed)
        stream.score(lambda view, shown=shown: shown.append(view) or 2, task)
        if len(shown) == 6:  # no episode ended in lava
            assert np.array_equal(np.stack(seen, 1).reshape(6, 7, 7, 3), shown)
        assert np.array_equal(seen[0][0], shown[0])


def test_its_folder_has_the_rows_of_the_scripts_and_is_compared_with_it(ours, tmp_path):
    flags = [x for k, v in SHORT.items() for x in (f"--{k}".replace("_", "-"), *np.ravel([v]))]
    train(ours, tmp_path / "ours", *flags, "--exp-name", "fine-tuning")
    folders = [tmp_path / "ours", walk(tmp_path)]
    a, b = (table(x, "evals")[["step", "env_id", "episodes"]].to_numpy().tolist() for x in folders)
    assert sorted(a) == sorted(b)
    judged = analyze.comparisons(tmp_path).query("primary")
    assert set(judged["metric"]) == {"lifetime_return", "final_performance"}
    assert benchmark.faults(analyze.load(tmp_path)) == {}
    assert "norm_adv" not in analyze.load(folders[1])[0].settings  # ours alone have that flag


def begun(folder, **changes):
    stream = Stream(run_dir=str(folder), **SHORT | changes)
    phases = stream.phases(lambda _: 0)
    return stream, phases, next(phases)


WAYS_IN = {
    "the phase's": lambda stream, phase: phase.make_env(),
    "the stream's": lambda stream, phase: stream.make_env(phase.env_id),
    "a copy": lambda stream, phase: deepcopy(phase.make_env()),
    "a copy of the world": lambda stream, phase: deepcopy(phase.make_env().unwrapped),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_step_outside_an_evaluation_counts(tmp_path, way):
    stream, phases, phase = begun(tmp_path)
    take(phase.make_env(), 16)
    stream.score(lambda _: 0, phase.env_id)
    env = WAYS_IN[way](stream, phase)
    take(env, 16)
    with pytest.raises(SystemExit, match="a phase has 32 steps"):
        env.step(0)


def test_steps_before_the_first_phase_count_too(tmp_path):
    stream = Stream(run_dir=str(tmp_path), **SHORT)
    take(stream.make_env(stream.schedule()[0]), 33)
    with pytest.raises(SystemExit, match="a phase has 32 steps"):
        next(stream.phases(lambda _: 0))


def test_an_agent_that_stays_on_the_last_task_is_stopped(tmp_path):
    _, phases, phase = begun(tmp_path)
    env = phase.make_env()
    with pytest.raises(SystemExit, match="phase 2 trains .* Make new environments"):
        for _ in range(3):
            take(env)
            next(phases)


def test_an_agent_that_never_steps_the_phases_task_is_stopped(tmp_path):
    _, phases, _ = begun(tmp_path)
    take(gym.make("MiniGrid-Empty-5x5-v0"))
    with pytest.raises(SystemExit, match="took no step"):
        next(phases)
    assert not (tmp_path / "config.json").exists()


def test_two_runs_cannot_share_a_folder_and_a_stopped_one_starts_again(tmp_path):
    _, phases, _ = begun(tmp_path / "walker1")
    (tmp_path / "walker1" / "model.zip").touch()
    with pytest.raises(SystemExit, match="in use"):
        walk(tmp_path)
    phases.close()
    assert {"finished", "model.zip"} <= {path.name for path in walk(tmp_path).iterdir()}


def test_a_folder_in_use_is_refused(tmp_path):
    before = (walk(tmp_path) / "evals.csv").read_bytes()
    with pytest.raises(SystemExit, match="in use"):
        walk(tmp_path, looks=1)
    assert (tmp_path / "walker1" / "evals.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"keeps": bytes(BUDGET - 1000)}, None),
        ({"keeps": [bytes(BUDGET)]}, "over the budget"),
        ({"keeps": None}, "memory not counted"),
        ({"surveys": 1}, "other surveys"),
        ({"total_timesteps": 512}, "other steps"),
        ({"task_steps": (96, 32)}, "other steps"),
    ],
    ids=["within", "over", "uncounted", "surveys", "total", "visits"],
)
def test_a_row_off_the_protocol_is_marked_and_gets_no_verdict(tmp_path, changes, fault):
    walk(tmp_path, "fine-tuning")
    mine = walk(tmp_path, "mine", **changes)
    rows = benchmark.table(analyze.load(tmp_path)).set_index("Arm")
    assert rows.get("Note", {}).get("mine") == (fault and f"no verdict: {fault}")
    options = mock.Mock(beside=[], off_protocol=[])
    reproduce.withhold_verdicts(options, [str(tmp_path)])
    assert options.off_protocol == [str(mine)] * bool(fault)


def test_pretraining_is_off_the_protocol(tmp_path):
    source = config(walk(tmp_path, "fine-tuning")) | {"step": 64, "sha256": "a" * 64}
    edit_config(walk(tmp_path, "mine"), source=source)
    assert benchmark.faults(load_arms(tmp_path)) == {"mine": "pretraining"}


def test_the_rules_hold_whatever_the_arms_are_called(tmp_path, capsys):
    walk(tmp_path / "a", "fine-tuning")
    walk(tmp_path / "b", "fine-tuning", keeps={"teacher": bytes(50_000_000)}, eval_episodes=1)
    edit_config(tmp_path / "b" / "fine-tuning1", script_sha256="b" * 64)
    assert "The largest parts: teacher 50,000,0" in capsys.readouterr().err
    assert benchmark.faults(load_arms(tmp_path)) == {
        "fine-tuning (script=bbbbbbbb)": "over the budget"
    }


@pytest.mark.publishing
def test_the_budget_is_a_megabyte_above_the_published_fine_tuning(ours):
    runs, _ = analyze.read_runs([ROOT / "docs/results/stream/runs.zip"])
    stored = max(x.config["stored"] for x in runs if x.flags["exp_name"] == "fine-tuning")
    assert BUDGET == ours.BUDGET == stored + 1_000_000


def test_verdicts_are_paired_on_the_shared_seeds_and_other_seeds_are_not_ranked(tmp_path):
    for name, seeds in {"fine-tuning": (1, 2, 3, 10), "mine": (2, 10, 3, 4)}.items():
        for seed in seeds:
            walk(tmp_path, name, seed)
    scores = analyze.scores(tmp_path).query("env_id == 'all' and metric == 'lifetime_return'")
    both = scores.pivot(index="seed", columns="arm", values="value").dropna()
    test = stats.ttest_rel(both["mine"], both["fine-tuning"])
    row = analyze.comparisons(tmp_path).query("primary and metric == 'lifetime_return'").iloc[0]
    assert (row["n_a"], row["n_b"], row["p"]) == (3, 3, pytest.approx(test.pvalue))
    assert row["verdict_high"] == pytest.approx(test.confidence_interval(0.975).high)

    rows = benchmark.table(analyze.load(tmp_path))
    assert rows["Note"].tolist() == ["-", "other seeds"]
    assert "**" not in analyze.markdown_table(rows)


def test_the_report_sorts_a_streams_arms_among_those_with_the_same_seeds(tmp_path):
    for name, seeds in {"a": (1, 2, 3), "b": (1, 2, 3), "fewer": (1, 2)}.items():
        for seed in seeds:
            walk(tmp_path, name, seed)
    arms = analyze.load(tmp_path)
    scores = analyze.score(arms).query("env_id == 'all'")
    scores = scores.assign(value=scores["arm"].map({"a": 0.1, "b": 0.9, "fewer": 0.5}))
    ranked = analyze.best_first(arms, scores, ["lifetime_return"])
    assert [arm.name for arm in ranked] == ["b", "a", "fewer"]


def test_forward_transfer_needs_references_with_the_same_network(tmp_path):
    for i, env_id in enumerate(SHORT["env_ids"]):
        alone = walk(tmp_path, "alone", env_ids=(env_id,), looks=1, total_timesteps=64)
        edit_config(shutil.move(alone, tmp_path / str(i)), parameters=100)
    for name, parameters in {"same": 100, "larger": 1000}.items():
        edit_config(walk(tmp_path, name), parameters=parameters, script_sha256=name * 16)
    with pytest.warns(UserWarning, match="No forward transfer.*larger"):
        scores = analyze.scores(tmp_path)
    assert set(scores.query("metric == 'forward_transfer'")["arm"]) == {"same"}


@pytest.mark.parametrize(
    ("env_id", "steps"), [("MiniGrid-Empty-8x8-v0", 11), ("MiniGrid-DistShift1-v0", 13)]
)
def test_the_ceiling_takes_the_shortest_way(env_id, steps):
    world = gym.make(env_id, max_steps=100).unwrapped
    world.reset(seed=0)
    assert ceiling.best_return(world) == pytest.approx(1 - 0.9 * steps / 100)


def test_the_ceiling_fetches_the_key():
    """It faces the key. It picks that up, turns, unlocks, and walks two cells, a turn and two."""
    world = gym.make("MiniGrid-DoorKey-5x5-v0", max_steps=100).unwrapped
    for layout in range(200):
        world.reset(seed=layout)
        if (*world.agent_pos, world.agent_dir) == (1, 1, 1) and world.grid.get(1, 2):
            if world.grid.get(2, 1).type == "door":
                break
    assert ceiling.best_return(world) == pytest.approx(1 - 0.9 * 8 / 100)
