"""The stream, and the baselines that see all tasks or are told theirs."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import analyze
import benchmark
from harness import (
    ROOT,
    SHORT_STREAM,
    SMALL_TASKS,
    assert_refused,
    config,
    run,
    table,
    tiny,
    train,
    weights,
)


def checked(variant, **flags):
    args = variant.Args(**flags)
    variant.check_args(args)
    return args


def test_the_order_and_the_looks_follow_from_the_seed_alone(make):
    def stream(names, seed):
        variant = make(names, "ppo_gnn_task")
        args = checked(variant, seed=seed, env_ids=("MiniGrid-DoorKey-5x5-v0", SMALL_TASKS[0]))
        views = [variant.make_env(args, x).reset(seed=0)[0].tobytes() for x in args.env_ids]
        return variant.schedule(args), views

    order, views = stream("stream", 1)
    assert len(set(order)) == len(set(views)) == 6 and len(order) == 18
    assert stream("stream+objects+reservoir", 1) == (order, views)
    other_order, other_views = stream("stream", 2)
    assert other_order != order and sorted(other_order) == sorted(order)
    assert [x == y for x, y in zip(views, other_views, strict=True)] == [True] * 2 + [False] * 4


@pytest.mark.parametrize("looks", [3, 30])
def test_evaluations_grow_as_visits_plus_tasks(make, looks):
    variant = make("stream", "ppo_cnn_task")
    args = checked(variant, looks=looks, env_ids=tuple(SMALL_TASKS), total_timesteps=36_000 * looks)
    steps = range(0, args.total_timesteps + 1, args.phase_steps)
    due = [variant.due_conditions(args, step) for step in steps]
    assert sum(map(len, due)) <= len(steps) + args.surveys * 3 * looks
    assert len(due[-1]) == 3 * looks


def test_a_streams_scores_are_those_of_its_surveys(make, tmp_path):
    variant = make("stream", "ppo_cnn_task")
    for seed in 1, 2:
        train(variant, tmp_path / "runs" / str(seed), *SHORT_STREAM, "--surveys", 3, "--seed", seed)
    scores = analyze.scores(tmp_path / "runs").query("env_id == 'all'")
    assert scores["arm"].nunique() == 1

    evals = table(tmp_path / "runs" / "2", "evals")
    order = config(tmp_path / "runs" / "2")["schedule"]
    assert [set(evals.query("step == @x")["env_id"]) for x in (192, 256)] == [
        {order[2]},
        set(order[:4]),
    ]
    returns = evals.set_index(["env_id", "step"])["return"]
    lost = [returns[x, 64 * (i + 1)] - returns[x, 384] for i, x in enumerate(order[:-1])]
    surveys = evals.groupby("step")["return"].mean()[[128, 256, 384]]
    own = scores.query("seed == 2").set_index("metric")["value"]
    assert own["lifetime_return"] == pytest.approx(surveys.mean()) and surveys.any()
    assert own["final_performance"] == pytest.approx(surveys[384])
    assert own["forgetting"] == pytest.approx(np.mean(lost))

    evals[:-1].to_csv(tmp_path / "runs" / "2" / "evals.csv", index=False)
    with pytest.warns(UserWarning, match="No lifetime_return"):
        analyze.load(tmp_path / "runs")


def test_after_a_reset_nothing_depends_on_the_task_before(make, tmp_path):
    variant = make("solver+reset", "ppo_gnn_task")
    flags = "--task-steps 128 --total-timesteps 256 --eval-episodes 0 --keep-checkpoints".split()
    earlier = {"a": "MiniGrid-Empty-5x5-v0", "b": "MiniGrid-DoorKey-5x5-v0"}
    for name, env_id in earlier.items():
        train(variant, tmp_path / name, "--env-ids", env_id, "MiniGrid-LavaGapS5-v0", *flags)
    for step, is_same in (128, False), (256, True):
        a, b = (weights(tmp_path / name, f"checkpoints/{step}.pt") for name in earlier)
        for key in "actor.0.weight", "meetings":
            assert a[key].equal(b[key]) == is_same
    assert all(a[key].equal(b[key]) for key in a)


def test_joint_gives_each_task_its_steps_in_every_part_of_the_run(make, tmp_path):
    variant = make("joint", "ppo_cnn_task")
    ids = [f"MiniGrid-Empty-8x8-v0@max_steps={steps}" for steps in (2, 4)]
    flags = "--num-envs 4 --task-steps 192 64 --total-timesteps 256".split()
    train(variant, tmp_path / "run", "--env-ids", *ids, *flags)
    episodes = table(tmp_path / "run", "episodes")
    steps = episodes.pivot_table("length", "phase", "env_id", "sum")
    assert steps[ids].to_numpy().tolist() == [[48, 16]] * 4
    assert episodes.groupby("env_id")["length"].max()[ids].tolist() == [2, 4]
    metrics = set(analyze.scores(tmp_path)["metric"])
    assert "final_performance" in metrics and not metrics & {"forgetting", "learned", "transfer"}


def test_joint_has_no_switch_at_which_a_memory_would_be_emptied(make):
    variant = make("joint+self_imitation", "ppo_cnn_task")
    args = variant.Args()
    assert len({variant.task_of(args, phase) for phase in range(6)}) == 1
    assert {variant.make_train_env(args, x).env_id for x in range(3)} == set(args.env_ids)


def test_the_tasks_number_picks_a_head_and_reaches_nothing_else(make):
    variant = make("task_id+text", "ppo_cnn_task")
    args = variant.Args()
    agent = variant.Agent(args)
    view = variant.make_env(args, args.env_ids[1]).reset(seed=0)[0]
    assert (view[..., -1] == 1).all()
    views = torch.as_tensor(view).repeat(3, 1, 1, 1)
    views[..., -1] = torch.arange(3)[:, None, None]
    codes = []
    with agent.encoder.register_forward_hook(lambda _, __, output: codes.append(output)):
        agent(views)
    assert len(codes[0].unique(dim=0)) == 1

    logits, values = agent(views)
    assert len(values.unique()) == 3
    (logits[1].square().sum() + values[1]).backward()
    assert agent.actor[-1].weight.grad.any(1).tolist() == [False] * 7 + [True] * 7 + [False] * 7
    assert agent.critic[-1].weight.grad.any(1).tolist() == [False, True, False]


def test_a_task_without_a_number_is_refused(make):
    variant = make("task_id", "ppo_cnn_task")
    result = run(variant, *tiny(variant), "--eval-env-ids", "MiniGrid-Empty-6x6-v0")
    assert_refused(result, "MiniGrid-Empty-6x6-v0 is not among")


def test_packnet_never_changes_an_earlier_tasks_outputs(make, tmp_path):
    variant = make("packnet+solver", "ppo_gnn_task")
    flags = "--task-steps 128 --total-timesteps 512 --keep-checkpoints --capture-video".split()
    train(variant, tmp_path / "run", *flags)
    assert len(list(tmp_path.glob("run/*.gif"))) == 3

    steps = range(0, 513, 64)
    agents = [variant.load_agent(tmp_path / "run", f"checkpoints/{x}.pt", False) for x in steps]
    every = [np.array(variant.random_views(agents[0].args, x, 20)) for x in SMALL_TASKS]
    for i, views in enumerate(every):
        outputs = [torch.column_stack(agent(views)) for agent in agents]
        end = 2 * (i + 1)
        assert not outputs[end - 1].equal(outputs[end - 2])
        assert not outputs[end].equal(outputs[end - 1])
        assert all(later.equal(outputs[end]) for later in outputs[end:])

    last = agents[-1]
    mixed = last(np.stack(every, 1).reshape(60, *every[0].shape[1:]))[0]
    torch.testing.assert_close(mixed[1::3], last(every[1])[0])
    shares = last.owners.long().bincount() / len(last.owners)
    assert shares.tolist() == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3], abs=0.01)

    command = [sys.executable, ROOT / "tools" / "evaluate.py", tmp_path / "run"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""


@pytest.mark.parametrize(
    ("names", "told"),
    [
        ("fast_walls", "nothing"),
        ("ewc", "the switches"),
        ("reservoir+l2", "the task, in training"),
        ("packnet", "the task, in tests too"),
    ],
)
def test_the_table_says_what_a_method_stores_and_is_told(make, tmp_path, names, told):
    train(make(names, "ppo_cnn_task"), tmp_path / "run", "--eval-episodes", 1)
    (row,) = benchmark.table(analyze.load(tmp_path / "run")).to_dict("records")
    saved = torch.load(tmp_path / "run" / "checkpoint.pt")["agent"].values()
    assert (row["Told"], row["Stores"]) == (told, f"{sum(x.nbytes for x in saved):,} B")


def test_a_stream_refuses_a_trained_task_as_held_out(make):
    variant = make("stream", "ppo_cnn_task")
    room = "MiniGrid-Empty-5x5-v0"
    variant.check_args(variant.Args(env_ids=(room,), eval_env_ids=(f"{room}@look=3",)))
    with pytest.raises(SystemExit, match="has a trained id"):
        variant.check_args(variant.Args(env_ids=(room,), eval_env_ids=(room,)))
