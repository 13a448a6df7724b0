import json
import random
import sys

import pytest
import torch

from harness import (
    ROOT,
    TWO,
    Process,
    assert_refused,
    contents,
    run,
    scalars,
    table,
    tiny,
    train,
    weights,
)

SCRIPTS = ["ppo_gnn_domain"]
POSITIVE = "num-envs num-steps num-minibatches update-epochs phase-steps total-timesteps"
NUMBERS = "learning-rate clip-coef max-grad-norm ent-coef vf-coef gamma gae-lambda"
SHARED = [
    *(f"--{flag} {value}" for flag in POSITIVE.split() for value in (0, -1)),
    *(f"--{flag} {value}" for flag in NUMBERS.split() for value in ("nan", "inf", -0.5)),
    *["--learning-rate 0", "--gamma 1.01", "--seed -1", "--seed 4294967296", "--eval-episodes -1"],
    *["--phase-steps 7", "--resume", "--num-envs 131072", "--clip-coef 1e39"],
    *["--view-size 6", "--view-size 1", "--view-size 33", "--norm-adv-eps 0"],
    "--eval-env-ids MiniGrid-Empty-8x8-v0",
    "--eval-episodes 1000000000",
    "--num-envs 2000 --num-steps 100000",
    "--num-minibatches 1 --num-envs 1000 --num-steps 1000",
    "--num-minibatches 8 --num-envs 1 --num-steps 9",
]
DOMAIN = [
    "--switch-prob 1.5",
    "--switch-prob -0.1",
    "--switch-prob nan",
    "--switch-start -1",
]
DOMAIN += [f"--relabel {pairs}" for pairs in ("wall:tree", "wall", "wall:red", "empty:wall")]


@pytest.fixture
def refusal(monkeypatch, tmp_path):
    """The message with which a script refuses these flags, having made no folder."""

    def message(script, flags):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["script", *flags.split()])
        with pytest.raises(SystemExit, match="^error: ") as stop:
            script.main()
        assert not any(tmp_path.iterdir()) and stop.value.code.count("\n") <= 1
        return stop.value.code

    return message


@pytest.mark.parametrize("flags", SHARED)
def test_a_bad_setting_is_refused_by_name(script, refusal, flags):
    assert refusal(script, flags).split()[1] == flags.split()[0]


@pytest.mark.parametrize("flags", DOMAIN)
def test_a_bad_domain_setting_is_refused_by_name(domain_script, refusal, flags):
    assert refusal(domain_script, flags).split()[1] == flags.split()[0]


@pytest.mark.parametrize(
    ("env_id", "cause"),
    [
        ("MiniGrid-GoToObject-8x8-v0", "MiniGrid-GoToObject-8x8-N2"),
        ("CartPole-v1", "not built on MiniGrid"),
        ("no_such_envs:Room-v0", "No module named 'no_such_envs'"),
    ],
)
@pytest.mark.parametrize("script", TWO, indirect=True)
def test_a_bad_environment_is_refused(script, refusal, env_id, cause):
    flag = "--env-id" if script.EXPERIMENT == "domain" else "--env-ids"
    message = refusal(script, f"{flag} {env_id}")
    assert env_id in message and cause in message


@pytest.mark.parametrize("steps", ["28000", "14000 14000 56000"])
def test_visits_that_outlast_the_run_are_refused(task_script, refusal, steps):
    message = refusal(task_script, f"--task-steps {steps} --total-timesteps 70000")
    assert "--task-steps need --total-timesteps 84000" in message


def test_a_bad_task_list_is_refused(task_script, refusal):
    assert "--env-ids needs" in refusal(task_script, "--env-ids")
    message = refusal(
        task_script, "--env-ids MiniGrid-Empty-5x5-v0 MiniGrid-Dynamic-Obstacles-5x5-v0"
    )
    assert "'MiniGrid-Dynamic-Obstacles-5x5-v0': Discrete(3)" in message


def test_a_held_out_environment_needs_the_same_actions(script, refusal):
    message = refusal(script, "--eval-env-ids MiniGrid-Dynamic-Obstacles-5x5-v0")
    assert "same actions" in message and "Discrete(3)" in message


@pytest.mark.parametrize(("start", "switches"), [(128, True), (129, False)])
def test_switching_begins_with_the_first_phase_from_switch_start_on(tmp_path, start, switches):
    train(ROOT / "ppo_cnn_domain.py", tmp_path, "--switch-start", start)
    assert table(tmp_path, "episodes")["switched"].any() == switches


def test_a_run_dir_in_use_is_left_alone(script, finished_run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for folder, flags in (finished_run, []), (tmp_path, []), (tmp_path, ["--resume"]):
        before = contents(folder)
        assert_refused(
            run(script, *tiny(script), "--run-dir", folder, *flags), "--run-dir", "in use"
        )
        assert contents(folder) == before


def test_a_run_dir_that_cannot_be_written(script, tmp_path):
    (tmp_path / "file").touch()
    assert_refused(
        run(script, *tiny(script), "--run-dir", tmp_path / "file" / "run"),
        "--run-dir",
        "not writable",
    )


def test_two_launches_at_once_get_two_folders(script, tmp_path):
    launches = [
        Process(script, *tiny(script), "--total-timesteps", 32, cwd=tmp_path) for _ in range(2)
    ]
    assert [launch.result().code for launch in launches] == [0, 0]
    assert (
        len(list(tmp_path.glob(f"runs/MiniGrid-GoToDoor-5x5-v0__{script.__name__}__1__*/finished")))
        == 2
    )


def test_a_budget_that_is_no_multiple_of_a_rollout_is_met_exactly(script, tmp_path):
    train(script, tmp_path, "--phase-steps", 1000, "--total-timesteps", 100)
    assert [step for step, _ in scalars(tmp_path)["losses/entropy"]] == [32, 64, 96, 100]


def test_budgets_are_rounded_down_to_whole_steps_of_all_copies(script, tmp_path):
    train(script, tmp_path, "--num-envs", 3, "--total-timesteps", 100)
    assert table(tmp_path, "evals")["step"].unique().tolist() == [0, 63, 99]


def test_any_small_mix_of_sizes_trains_truly_or_is_refused(script, tmp_path):
    rng, outcomes = random.Random(script.__name__), set()
    for case in range(8):
        envs, steps, minibatches, phase, total = (rng.randint(1, top) for top in (4, 9, 5, 24, 50))
        sizes = f"--num-envs {envs} --num-steps {steps}"
        sizes += f" --num-minibatches {minibatches} --phase-steps {phase}"
        folder = tmp_path / str(case)
        result = run(
            script, *tiny(script), *sizes.split(), "--total-timesteps", total, "--run-dir", folder
        )
        outcomes.add(result.code)
        if result.code:
            assert_refused(result, "error: --")
            assert not folder.exists()
            continue
        phase, total = phase - phase % envs, total - total % envs
        starts = range(0, total, phase)
        ends = sorted(
            {
                *(
                    s
                    for start in starts
                    for s in range(start, start + phase, envs * steps)
                    if 0 < s < total
                ),
                total,
            }
        )
        assert [step for step, _ in scalars(folder)["losses/entropy"]] == ends, sizes
        assert table(folder, "evals")["step"].unique().tolist() == [*starts, total]
        assert json.loads((folder / "config.json").read_text())["args"]["total_timesteps"] == total
        assert torch.load(folder / "checkpoint.pt")["step"] == total
        assert all(tensor.isfinite().all() for tensor in weights(folder).values())
    assert outcomes == {0, 1}


def test_a_phase_may_end_on_a_rollout_of_one_step(script, tmp_path):
    train(
        script, tmp_path, *"--num-envs 1 --num-steps 8 --phase-steps 9 --total-timesteps 18".split()
    )
    assert [step for step, _ in scalars(tmp_path)["losses/entropy"]] == [8, 9, 17, 18]
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


@pytest.mark.parametrize("steps", ["100", "0", "14000 14000", "-14000"])
def test_a_bad_length_of_visit_is_refused(task_script, refusal, steps):
    assert "--task-steps" in refusal(task_script, f"--task-steps {steps}")
