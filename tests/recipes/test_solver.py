"""The parts of the solver: the mask, self-imitation, two bonuses and the encoder."""

import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from minigrid.core.constants import OBJECT_TO_IDX
from minigrid.core.grid import Grid
from minigrid.minigrid_env import MiniGridEnv

import recipe
from harness import ROOT, load, run, scalars, table, train, warnings_of, weights
from samples import random_views, rollout

ROOM = "MiniGrid-Empty-5x5-v0"
LEFT, RIGHT, FORWARD, PICK_UP = range(4)


def taught_mask(variant, wrap=lambda env: env):
    args = variant.Args(env_ids=(ROOM,), features="onehot", num_envs=4)
    agent = variant.Agent(args)
    optimizer = torch.optim.Adam(agent.parameters(), 0.01)
    envs = [wrap(variant.make_env(args, ROOM)) for _ in range(4)]
    batch, _ = rollout(variant, args, agent, envs, 100)
    before = agent.actor[0].weight.clone()
    for _ in range(5):
        agent.mask.learn(batch.views, batch.actions, optimizer)
    assert agent.actor[0].weight.equal(before)
    faces_a_wall = batch.views[:, 3, 5, 0] == OBJECT_TO_IDX["wall"]
    return agent(batch.views)[0].softmax(1), faces_a_wall


def test_the_mask_learns_what_is_idle_where_and_forbids_nothing(make):
    policy, faces_a_wall = taught_mask(make("idle_mask", "ppo_cnn_task"))
    assert policy[:, PICK_UP:].sum(1).max() < 0.15 and policy.min() > 0.02 / 7
    assert policy[faces_a_wall, FORWARD].max() < 0.05 < 0.25 < policy[~faces_a_wall, FORWARD].min()


def test_the_mask_knows_no_rule_of_minigrid(make):
    class Backwards(gym.ActionWrapper):
        def action(self, action):
            return 6 - action

    policy, _ = taught_mask(make("idle_mask", "ppo_cnn_task"), Backwards)
    assert policy[:, :4].sum(1).max() < 0.15


@pytest.mark.parametrize("names", ["idle_mask", "idle_mask+memory"])
def test_the_update_sees_the_policy_that_acted(make, tmp_path, names):
    variant = make(names, "ppo_cnn_domain")
    flags = "--num-minibatches 1 --learning-rate 0.01 --precision fp32 --keep-checkpoints"
    assert not warnings_of(train(variant, tmp_path / "run", *flags.split()))
    assert max(abs(kl) for _, kl in scalars(tmp_path / "run")["losses/approx_kl"]) < 1e-7
    first, last = (weights(tmp_path / "run", x) for x in ("checkpoints/0.pt", "checkpoint.pt"))
    assert not first["mask.output.bias"].equal(last["mask.output.bias"])


def test_a_win_is_kept_without_its_detours_and_a_failure_not_at_all(make):
    variant = make("self_imitation", "ppo_cnn_task")
    wins = []
    env = variant.NoteWins(variant.make_env(variant.Args(), ROOM), wins, gamma=0.5)
    env.reset(seed=0)
    for _ in range(100):
        env.step(LEFT)
    assert not wins

    start, _ = env.reset()
    for action in [PICK_UP, LEFT, RIGHT, FORWARD, FORWARD, FORWARD, RIGHT, FORWARD, FORWARD]:
        reward = env.step(action)[1]
    views, actions, returns = zip(*reversed(wins), strict=True)
    assert actions == (FORWARD, FORWARD, RIGHT, FORWARD, FORWARD) and (views[0] == start).all()
    assert returns == pytest.approx([reward / 2**k for k in (4, 3, 2, 1, 0)]) and reward > 0.9


def kept_of(variant, env_id, actions):
    """The actions that are kept of a win, and the return that is stored for its start."""
    wins = []
    env = variant.NoteWins(variant.make_env(variant.Args(), env_id), wins, gamma=0.9)
    env.reset(seed=0)
    for action in actions:
        env.step(action)
    return [action for _, action, _ in reversed(wins)], wins[-1][2]


@pytest.mark.parametrize("task", ["DoorKey-5x5", "MultiRoom-N2-S4", "Empty-16x16", "MemoryS7"])
def test_the_place_that_it_works_out_is_the_true_one(make, task):
    variant = make("self_imitation", "ppo_cnn_task")
    env = variant.NoteWins(variant.make_env(variant.Args(), f"MiniGrid-{task}-v0"), [], gamma=0.9)
    world = env.unwrapped
    rng = np.random.default_rng(0)
    for layout in range(10):
        env.reset(seed=layout)
        start, ahead, right = np.array(world.agent_pos), world.dir_vec, world.right_vec
        while not any(env.step(int(rng.choice([0, 1, 2, 2, 2, 3, 4, 5])))[2:4]):
            x, y, _ = env.pose
            assert tuple(start + x * right - y * ahead) == tuple(world.agent_pos)


@pytest.mark.parametrize("name", ["ppo_solver.py", "ppo_stream.py"])
def test_an_example_trains_with_the_world_hidden(name, tmp_path, monkeypatch):
    example = load(ROOT / "examples" / name)
    support = example.main.__code__.co_firstlineno

    def guarded(thing, attribute):
        caller = sys._getframe(1).f_code
        is_agents = caller.co_filename == example.__file__ and caller.co_firstlineno < support
        assert attribute == "spec" or not is_agents, f"{caller.co_name} reads {attribute}"
        return object.__getattribute__(thing, attribute)

    for kind in MiniGridEnv, Grid:
        monkeypatch.setattr(kind, "__getattribute__", guarded, raising=False)
    flags = "--env-ids MiniGrid-Unlock-v0 --total-timesteps 100 --phase-steps 100 --task-steps 100"
    flags += " --eval-episodes 0 --no-cuda" + (" --looks 1" if "stream" in name else "")
    monkeypatch.setattr("sys.argv", [name, *flags.split(), "--run-dir", str(tmp_path)])
    example.main()
    assert (tmp_path / "finished").exists()

    with pytest.raises(AssertionError, match="reads unwrapped"):  # so the guard works
        example.GridView(gym.make(ROOM).unwrapped, example.Args())


def test_equal_views_in_different_places_are_no_loop(make):
    shortest = [*[FORWARD] * 13, RIGHT, *[FORWARD] * 13]
    kept, _ = kept_of(make("self_imitation", "ppo_cnn_task"), "MiniGrid-Empty-16x16-v0", shortest)
    assert kept == shortest


@pytest.mark.parametrize("task", ["DoorKey-5x5", "RedBlueDoors-6x6", "Unlock", "Empty-8x8"])
def test_a_stored_return_can_be_reached(make, task):
    variant = make("self_imitation", "ppo_cnn_task")
    env_id = f"MiniGrid-{task}-v0@max_steps=3000"
    env = variant.make_env(variant.Args(), env_id)
    rng = np.random.default_rng(0)
    found = 0
    while found < 3:
        env.reset(seed=0)
        actions = []
        ends = ()
        while not any(ends):
            actions.append(int(rng.integers(6)))
            _, reward, *ends, _ = env.step(actions[-1])
        if reward > 0:
            found += 1
            kept, stored = kept_of(variant, env_id, actions)
            env.reset(seed=0)
            reached = sum(0.9**t * env.step(action)[1] for t, action in enumerate(kept))
            assert len(kept) < len(actions) and reached >= stored > 0


def test_a_win_whose_total_is_negative_is_kept(make):
    variant = make("self_imitation", "ppo_cnn_task")
    costly = gym.wrappers.TransformReward(gym.make(ROOM), lambda reward: reward - 0.5)
    inner = gym.wrappers.RecordEpisodeStatistics(variant.GridView(costly, variant.Args()))
    wins = []
    env = variant.NoteWins(inner, wins, gamma=1)
    env.reset(seed=0)
    for action in FORWARD, FORWARD, RIGHT, FORWARD, FORWARD:
        env.step(action)
    assert len(wins) == 5 and wins[-1][2] == pytest.approx(0.955 - 2.5)


def test_only_the_newest_steps_that_beat_the_critic_are_imitated(make):
    variant = make("self_imitation", "ppo_cnn_task")
    agent = variant.Agent(variant.Args(imitation_size=4))
    view = random_views(variant, count=1).numpy()[0]
    logits, (value,) = (x.detach() for x in agent(view[None]))

    agent.wins.add([(view, LEFT, 9.0)] * 3)
    agent.wins.add([(view, FORWARD, float(value) + 2)] * 5)
    expected = -2 * logits.log_softmax(1)[0, FORWARD] + 0.025 * 4
    assert agent.wins.loss(agent, 16).item() == pytest.approx(expected.item(), rel=1e-4)
    agent.wins.add([(view, FORWARD, float(value) - 1)] * 4)
    assert agent.wins.loss(agent, 16) == 0


@pytest.mark.parametrize(
    ("base", "flags"),
    [
        ("ppo_cnn_task", f"--env-ids {ROOM} MiniGrid-Empty-6x6-v0 --task-steps 1200 600"),
        ("ppo_cnn_domain", f"--env-id {ROOM} --switch-prob 1 --switch-start 1000"),
    ],
)
def test_the_wins_outlive_a_phase_and_never_a_switch(make, tmp_path, base, flags):
    variant = make("self_imitation", base)
    sizes = "--num-steps 150 --phase-steps 600 --view-size 3 --eval-episodes 0 --keep-checkpoints"
    train(variant, tmp_path / "run", *flags.split(), *sizes.split(), "--total-timesteps", 1800)
    written = [
        weights(tmp_path / "run", f"checkpoints/{x}.pt")["wins.written"] for x in (600, 1200)
    ]
    assert 0 < written[0] < written[1]

    agent = variant.load_agent(tmp_path / "run", "checkpoints/1200.pt")
    seen = []
    agent.wins.add = lambda _: seen.append(int(agent.wins.written)) or 1 / 0
    with pytest.raises(ZeroDivisionError):
        variant.train_phase(agent.args, agent, None, type("Run", (), {"step": 1200}))
    assert seen == [0]


def test_a_pair_of_cells_pays_once_in_an_episode(make):
    variant = make("touch_bonus", "ppo_cnn_domain")
    env = variant.TouchBonus(variant.make_env(variant.Args(), ROOM), np.zeros(2**16, int), coef=2)
    for episode in 1, 2:
        env.reset(seed=0)
        rewards = [env.step(LEFT)[1] for _ in range(100)]  # a wall twice, then the floor twice
        assert rewards == pytest.approx([2 / episode**0.5, 0, 2 / episode**0.5] + [0] * 97)


BONUSES = {
    "    # EDIT: one that shapes": "    env = gym.wrappers.TransformReward(env, lambda r: r + 0.3)",
    "            # EDIT: a reward bonus": "            reward += 0.3",
}


@pytest.mark.parametrize("mark", BONUSES)
def test_a_steady_bonus_at_an_edit_mark_of_the_solver_comes_to_nothing(tmp_path, mark):
    source = (ROOT / "examples" / "ppo_solver.py").read_text()
    assert source.count(mark) == 1
    (tmp_path / "mine.py").write_text(source.replace(mark, f"{BONUSES[mark]}\n{mark}"))
    mine = load(tmp_path / "mine.py")
    args = mine.Args(env_ids=(ROOM,), gamma=0, view_size=3)
    agent = mine.Agent(args)
    batch, _ = rollout(mine, args, agent, [mine.make_env(args, ROOM) for _ in range(20)], 150)
    assert batch.returns[:20].median() == pytest.approx(0.3, abs=0.03)
    assert batch.returns[-500:].median() == pytest.approx(0, abs=0.01)
    assert batch.returns[-1000:].max() > 0.1  # the task's own reward stays


@pytest.mark.parametrize("side", [3, 7, 9])
def test_the_regions_tell_every_cell_from_every_other(make, side):
    regions = make("projections", "ppo_gnn_task").regions(side)
    assert len(regions.unique(dim=0)) == side**2
    assert regions[side // 2 * side + side - 1].sum() == 1  # the carried cell


def test_the_solver_learns_a_task_with_a_key(tmp_path):
    script = tmp_path / "solver.py"
    script.write_text(recipe.apply("solver", ROOT / "ppo_gnn_task.py"))
    flags = "--env-ids MiniGrid-DoorKey-5x5-v0 --seed 101 --no-cuda --eval-episodes 16"
    flags += " --total-timesteps 12000 --phase-steps 12000"
    assert run(script, *flags.split(), "--run-dir", tmp_path / "run").code == 0
    first, last = table(tmp_path / "run", "evals")["return"]
    assert first < 0.3 and last > 0.8
