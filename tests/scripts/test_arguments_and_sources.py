"""Arguments inside an environment's id, and --init-from."""

import shutil

import pytest
import torch

import analyze
from faults import at, kill
from harness import (
    ROOT,
    SMALL_TASKS,
    assert_refused,
    assert_same_run,
    config,
    edited,
    run,
    table,
    tiny,
    train,
    weights,
)
from madeup import report

SCRIPTS = ["ppo_gnn_domain"]
ROOM = "MiniGrid-Empty-8x8-v0"


def test_an_id_passes_its_arguments_on(script):
    world = script.make_env(script.Args(), f"{ROOM}@size=5@agent_start_pos=(2,3)").unwrapped
    world.reset(seed=0)
    assert (world.width, world.agent_pos) == (5, (2, 3))


def test_two_sets_of_arguments_are_two_tasks_and_their_order_is_none(task_script, tmp_path):
    ids = [f"{ROOM}@max_steps=3@size=5", f"{ROOM}@max_steps=4@size=5"]
    train(task_script, tmp_path / "run", "--env-ids", *ids, "MiniGrid-Empty-8x8@size=5@max_steps=3")
    lengths = table(tmp_path / "run", "episodes").groupby("env_id")["length"].max()
    assert lengths.to_dict() == dict(zip(ids, [3, 4], strict=True))
    assert set(analyze.scores(tmp_path)["env_id"]) == {*ids, "all"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("@sise=5", "sise"),
        ("@size=open('ran','w')", "malformed"),
        ("@size=five", "malformed"),
        ("@size", "@size"),
        ("@size=1", "@size=1"),
    ],
)
def test_wrong_arguments_get_a_short_message(task_script, tmp_path, arguments, cause):
    result = run(task_script, "--env-ids", ROOM + arguments, cwd=tmp_path)
    assert_refused(result, cause)
    assert len(result.err.splitlines()) <= 2 and not list(tmp_path.iterdir())


def test_a_run_starts_from_the_weights_alone_and_resumes_without_them(script, copy, tmp_path):
    flags = [*tiny(script), "--init-from", copy, "--keep-checkpoints"]
    train(script, tmp_path / "whole", *flags)
    first = weights(tmp_path / "whole", "checkpoints/0.pt")
    torch.testing.assert_close(first, weights(copy), rtol=0, atol=0)
    steps = [
        torch.load(x / "checkpoint.pt")["kept"]["optimizer"]["state"][0] for x in tmp_path.iterdir()
    ]
    assert steps[0]["step"] == steps[1]["step"]

    assert run(script, *flags, "--run-dir", tmp_path / "cut", prepare=at("update", 4, kill)).code
    shutil.rmtree(copy)
    train(script, tmp_path / "cut", *flags, "--resume")
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert config(tmp_path / "cut")["source"] == config(tmp_path / "whole")["source"]


@pytest.mark.parametrize(
    ("source", "cause"), [(ROOT / "tests/fixtures/format1", "does not fit"), ("gone", "missing")]
)
def test_a_source_that_does_not_fit_gets_a_short_message(task_script, tmp_path, source, cause):
    result = run(task_script, "--init-from", source, cwd=tmp_path)
    assert_refused(result, cause)
    assert len(result.err.splitlines()) <= 8 and not list(tmp_path.iterdir())


def test_matching_seeds_of_one_source_are_one_arm(task_script, tmp_path):
    def arms(*names):
        return len(analyze.load(*(tmp_path / name for name in names)))

    brief = "--total-timesteps 64 --eval-episodes 1 --seed".split()
    for seed in 1, 2:
        train(task_script, tmp_path / f"a{seed}", *brief, seed)
        train(
            task_script, tmp_path / f"own{seed}", *brief, seed, "--init-from", tmp_path / "a{seed}"
        )
    train(task_script, tmp_path / "first2", *brief, 2, "--init-from", tmp_path / "a1")
    train(task_script, tmp_path / "b2", *brief, 2, "--gamma", 0.5)
    train(task_script, tmp_path / "other2", *brief, 2, "--init-from", tmp_path / "b2")

    assert arms("own1", "own2") == arms("own1", "first2") == 1
    assert arms("own1", "a2") == arms("own1", "other2") == arms("own2", "first2") == 2


def test_all_that_was_saved_is_taken_and_what_is_new_is_named(tmp_path):
    build = "        # EDIT: state that outlives"
    keep = "    # EDIT: what must be kept"
    buffer = (build, f"        self.scale = nn.Buffer(torch.zeros(1))\n{build}")
    mine = edited(
        "ppo_gnn_domain", tmp_path / "mine.py", buffer, (keep, f"    agent.scale += 1\n{keep}")
    )
    ours = ROOT / "ppo_gnn_domain.py"
    brief = ["--total-timesteps", 64, "--eval-episodes", 0]
    train(ours, tmp_path / "plain", *brief)

    result = train(mine, tmp_path / "first", *brief, "--init-from", tmp_path / "plain")
    assert "starting fresh: the optimiser, scale\n" in result.out
    train(
        mine,
        tmp_path / "runs" / "second",
        "--total-timesteps",
        64,
        "--init-from",
        tmp_path / "first",
    )
    assert weights(tmp_path / "runs" / "second")["scale"] == 2
    assert "128 steps of pretraining" in report(tmp_path / "runs").text
    assert_refused(run(ours, *tiny(ours), "--init-from", tmp_path / "first"), "no place for scale")


def test_a_source_that_never_trained_is_refused(task_script, tmp_path):
    flags = tiny(task_script)
    assert run(task_script, *flags, "--run-dir", tmp_path, prepare=at("update", 1, kill)).code
    assert_refused(run(task_script, *flags, "--init-from", tmp_path), "no step")


@pytest.mark.parametrize("name", ["task_id", "packnet", "replay"])
def test_what_belongs_to_a_task_never_goes_to_another(make, tmp_path, name):
    variant = make(name, "ppo_cnn_task")
    flags = ["--view-size", 3, "--eval-episodes", 0]
    train(variant, tmp_path / "first", *flags)
    flags += ["--init-from", tmp_path / "first", "--keep-checkpoints"]
    result = run(variant, *tiny(variant), *flags, "--env-ids", *reversed(SMALL_TASKS))
    assert_refused(result, "--env-ids")

    train(variant, tmp_path / "second", *flags)
    taken = weights(tmp_path / "second", "checkpoints/0.pt")
    torch.testing.assert_close(taken, weights(tmp_path / "first"), rtol=0, atol=0)
