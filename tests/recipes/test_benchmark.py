"""The stream, and the baselines that see all tasks or are told theirs."""

import subprocess
import sys
from pathlib import Path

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
        analyze.scores(tmp_path / "runs")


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


def test_packnet_clips_only_the_gradients_of_weights_that_may_move(make, tmp_path, monkeypatch):
    variant = make("packnet", "ppo_cnn_task")
    clip, update = torch.nn.utils.clip_grad_norm_, variant.update
    agents, frozen = [], []

    def watched_clip(*arguments, **options):
        agent = agents[-1]
        if agent.begun > agent.pruned > 0:
            frozen.append(sum(x.grad[owners > 0].abs().sum() for x, owners in agent.with_owners()))
        return clip(*arguments, **options)

    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", watched_clip)
    monkeypatch.setattr(variant, "update", lambda *x: agents.append(x[1]) or update(*x))
    flags = [*tiny(variant), "--eval-episodes", "0", "--run-dir", str(tmp_path / "run")]
    monkeypatch.setattr("sys.argv", ["packnet", *flags])
    variant.main()
    assert frozen and not any(frozen)


def test_packnet_films_each_task_with_that_tasks_weights(make, tmp_path):
    variant = make("packnet", "ppo_cnn_task")
    train(variant, tmp_path / "run", "--precision", "bf16", "--eval-episodes", 0)
    agent = variant.load_agent(tmp_path / "run")
    agent.args.run_dir = str(tmp_path)
    passes = []
    with agent.register_forward_hook(lambda _, x, y: passes.append((x[0], y[1]))):
        with torch.autocast("cpu", enabled=False):  # as an edit may, for speed
            variant.record_videos(agent.args, agent)
    assert {views[0, 0, 0, -1] for views, _ in passes} == {0, 1, 2}
    assert all(values.equal(agent(views)[1]) for views, values in passes)


def test_packnet_keeps_a_batch_norms_statistics_after_the_first_task(make, tmp_path):
    path = tmp_path / "normed_task.py"
    norm = "self.encoder = nn.Sequential(nn.BatchNorm2d(planes.shape[1]), self.encoder)"
    source = Path(make("packnet", "ppo_cnn_task").__file__).read_text()
    path.write_text(source.replace("        size_lazy", f"        {norm}\n        size_lazy"))
    flags = "--total-timesteps 256 --eval-episodes 0 --keep-checkpoints".split()
    train(path, tmp_path / "run", *flags)
    saved = [weights(tmp_path / "run", f"checkpoints/{x}.pt") for x in (0, 64, 256)]
    start, first, last = (x["encoder.0.running_mean"] for x in saved)
    assert not start.equal(first) and first.equal(last)


@pytest.mark.parametrize(
    ("names", "is_blind"), [("sure_rehearsal", True), ("self_imitation", False)]
)
def test_sure_rehearsal_cannot_see_a_switch(make, tmp_path, names, is_blind):
    """One room under two ids: only a method that is told of the switch can act differently."""
    variant = make(names, "ppo_cnn_task")
    room = "MiniGrid-Empty-Random-5x5-v0"
    flags = "--phase-steps 256 --total-timesteps 512 --num-steps 64 --eval-episodes 0".split()
    for name, ids in {"one": [room], "two": [room, f"{room}@max_steps=100"]}.items():
        train(variant, tmp_path / name, *flags, "--env-ids", *ids)
    one, two = weights(tmp_path / "one"), weights(tmp_path / "two")
    assert one["wins.written"] > 0
    assert all(one[key].equal(two[key]) for key in one) == is_blind
    assert (config(tmp_path / "two")["told"] == []) == is_blind


def test_sure_rehearsal_shares_its_slots_and_keeps_the_surer_label(make):
    variant = make("sure_rehearsal", "ppo_cnn_task")
    choices = variant.Agent(variant.Args(rehearsal_size=900, view_size=3)).choices

    def saying(*policy):
        return lambda views: [torch.tensor([*policy, *[0] * 5]).log().expand(len(views), -1)]

    for rollout in range(3):
        choices.add(saying(0.6, 0.4), torch.full((5 + 50 * rollout, 3, 3, 3), rollout).byte())
    assert choices.views[:, 0, 0, 0].bincount().tolist() == pytest.approx([300] * 3, abs=50)
    for policy, kept in [((0.1, 0.9), 0.6), ((0.55, 0.45), 0.6), ((0.8, 0.2), 0.8)]:
        choices.ask_again(saying(*policy))
        assert choices.labels[:, 0].tolist() == pytest.approx([kept] * 900)

    def uniform(views):
        return [torch.zeros(len(views), 7)]

    kl = 0.8 * np.log(0.8 * 7) + 0.2 * np.log(0.2 * 7)
    assert choices.loss(uniform, 10, power=4).item() == pytest.approx(0.8**4 * kl, rel=1e-5)


def test_a_stream_counts_what_lies_outside_buffers_at_its_largest(tmp_path):
    source = (ROOT / "examples" / "ppo_stream.py").read_text()
    mark = "    # EDIT: what must be kept of this phase"
    hoard = """
    agent.notes = {"views": [np.zeros(100_000, np.uint8), torch.zeros(50_000)]}
    Agent.counts = list(range(10_000))
    globals()["HOARD"] = __import__("collections").deque([bytes(300_000)] * (phase == 0))
    slotted = dataclass(slots=True)(type("Slotted", (), {"__annotations__": {"data": bytes}}))
    globals()["_memory"] = slotted(bytes(8_000_000))
    run.kept["teacher"] = nn.ParameterList([torch.zeros(1000)])
"""
    stored = []
    for name, text in {"plain": source, "hoard": source.replace(mark, hoard + mark)}.items():
        (tmp_path / f"{name}.py").write_text(text)
        flags = [*tiny("task"), *SHORT_STREAM, "--total-timesteps", 128, "--looks", 1]
        flags += ["--env-ids", *SMALL_TASKS[:2], "--eval-episodes", 0]
        assert run(tmp_path / f"{name}.py", *flags, "--run-dir", tmp_path / name).code == 0
        stored.append(config(tmp_path / name)["stored"])
    assert stored[1] - stored[0] == pytest.approx(8_684_000, abs=200)
    assert not (tmp_path / "plain" / "warning.txt").exists()
    assert "The largest parts: _memory 8,000,0" in (tmp_path / "hoard" / "warning.txt").read_text()


def test_a_streams_metrics_see_every_task_met_so_far(tmp_path):
    source = (ROOT / "examples" / "ppo_stream.py").read_text()
    mark = "    # EDIT: a metric goes here"
    counted = source.replace(mark, f'    metrics["views"] = len(views)\n{mark}')
    (tmp_path / "my_task.py").write_text(counted)
    flags = [*tiny("task"), *SHORT_STREAM, "--total-timesteps", 128, "--looks", 1]
    train(tmp_path / "my_task.py", tmp_path / "run", *flags, "--env-ids", *SMALL_TASKS[:2])
    views = table(tmp_path / "run", "metrics").query("name == 'views'")["value"]
    assert (views.iloc[0], views.iloc[-1]) == (256, 512)
