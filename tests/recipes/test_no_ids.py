"""The input without ids, the graph of relations, and their baseline with random looks."""

from collections import Counter

import numpy as np
import pytest
import torch
import tyro

import recipe
from harness import ROOT, load, table, train
from sweep import tiers

THINGS = np.arange(2, 10)  # MiniGrid's types, from the wall to lava
KEY, DOOR, BALL, WALL = 5, 4, 6, 2


def made_up_views(rng, count, fullness):
    views = np.stack([rng.choice(THINGS, (count, 7, 7)), rng.integers(6, size=(count, 7, 7))], 3)
    views = np.concatenate([views, rng.integers(3, size=(count, 7, 7, 1))], 3)
    blank = rng.random((count, 7, 7)) > fullness
    views[blank] = np.outer(rng.integers(2, size=blank.sum()), [1, 0, 0])  # unseen, or empty
    return views.astype(np.uint8)


def relabelled(rng, views):
    types = np.r_[0, 1, rng.permutation(THINGS)]
    other = views.copy()
    other[..., 0] = types[views[..., 0]]
    other[..., 1] = rng.permutation(6)[views[..., 1]] * (views[..., 0] > 1)
    return other


def room(*things):
    """An empty view with each (x, y, type, colour). The carried cell is (3, 6)."""
    view = np.tile(np.uint8([1, 0, 0]), (1, 7, 7, 1))
    for x, y, kind, colour in things:
        view[0, x, y, :2] = kind, colour
    return view


@pytest.mark.parametrize("fullness", [0.1, 0.4, 1])  # the fuller ones overflow the last node
@pytest.mark.parametrize(
    ("names", "base"), [("relations", "ppo_gnn_domain"), ("no_ids+small_cnn", "ppo_cnn_domain")]
)
def test_a_relabelling_changes_no_bit_of_the_outputs(make, names, base, fullness):
    variant = make(f"{names}+idle_mask+self_imitation+count_bonus", base)
    agent = variant.Agent(variant.Args())
    rng = np.random.default_rng(0)
    views = made_up_views(rng, 50, fullness)
    logits, values = agent(views)
    assert len(values.unique()) == 50
    for _ in range(5):
        others = agent(relabelled(rng, views))
        assert others[0].equal(logits) and others[1].equal(values)


def test_training_in_another_look_gives_the_same_agent(make, tmp_path):
    variant = make("relations+idle_mask+self_imitation+count_bonus", "ppo_gnn_domain")
    for prob in 0, 1:
        flags = ["--switch-prob", prob, "--bonus-coef", 0]
        train(variant, tmp_path / str(prob), *flags)
    first, second = (variant.torch.load(tmp_path / x / "checkpoint.pt")["agent"] for x in "01")
    assert all(first[x].equal(second[x]) for x in first if x.startswith(("encoder", "mask")))
    assert table(tmp_path / "0", "evals").groupby("step")["return"].nunique().max() == 1


@pytest.mark.parametrize("typed_edges", [True, False])
def test_only_the_typed_edges_tell_which_door_a_key_fits(make, typed_edges):
    variant = make("relations", "ppo_gnn_domain")
    agent = variant.Agent(variant.Args(typed_edges=typed_edges))
    doors = [(1, 2, DOOR, 0), (5, 2, DOOR, 1)]
    left, right = (agent(room(*doors, (3, 6, KEY, colour)))[1] for colour in (0, 1))
    assert left.equal(right) != typed_edges
    key, ball = (agent(room((1, 1, kind, 3), (3, 6, KEY, 2)))[1] for kind in (KEY, BALL))
    assert key.equal(ball) != typed_edges


def members_of(variant, views, max_nodes):
    order = variant.Agent(variant.Args()).encoder.order
    cells = variant.to_planes(torch.as_tensor(views), "no_ids").flatten(2).mT[:, order]
    return variant.memberships(cells, max_nodes), order


def test_two_alike_are_two_nodes_and_three_are_one(make):
    variant = make("relations", "ppo_gnn_domain")
    view = room((0, 0, DOOR, 1), (6, 0, DOOR, 1), *[(x, 2, WALL, 5) for x in (0, 1, 5)])
    sizes = members_of(variant, view, 16)[0][0].sum(1)
    assert sorted(sizes[sizes > 0].tolist()) == [1] * 6 + [3, 40]


@pytest.mark.parametrize("max_nodes", [5, 49])
def test_every_cell_lies_in_one_node_and_only_the_last_mixes_looks(make, max_nodes):
    variant = make("relations", "ppo_gnn_domain")
    views = made_up_views(np.random.default_rng(0), 30, 0.7)
    members, order = members_of(variant, views, max_nodes)
    assert (members.sum(1) == 1).all()
    for view, nodes in zip(torch.as_tensor(views).flatten(1, 2), members.bool(), strict=True):
        assert all(len(view[order][node].unique(dim=0)) == 1 for node in nodes[:-1] if node.any())


def arm_of_the_stream(name, folder):
    arm = tiers.STREAM_ARMS[name]
    path = folder / f"{arm.encoder}.py"
    path.write_text(recipe.apply(arm.recipes, ROOT / f"ppo_{arm.encoder}_task.py", arm.without))
    variant = load(path)
    return variant, tyro.cli(variant.Args, args=arm.flags.split())


def test_the_streams_graph_and_its_narrow_cnn_are_of_one_size(tmp_path):
    sizes = []
    for name in "graph-no-ids", "narrow-cnn-no-ids":
        variant, args = arm_of_the_stream(name, tmp_path)
        sizes.append(sum(x.numel() for x in variant.Agent(args).encoder.parameters()))
    assert sizes[0] <= sizes[1] <= 1.1 * sizes[0]


def test_the_streams_graph_has_a_node_for_all_that_a_view_can_hold(tmp_path):
    """Four lie at the agent. Walls, empty cells and unseen ones need at most 2 + 2 + 1."""
    variant, args = arm_of_the_stream("graph-no-ids", tmp_path)
    for env_id in tiers.STREAM_IDS:
        env = variant.make_env(args, env_id)
        for seed in range(20):
            env.reset(seed=seed)
            looks = Counter(cell.encode() for cell in env.unwrapped.grid.grid if cell)
            del looks[WALL, 5, 0]
            assert 4 + 5 + sum(min(count, 2) for count in looks.values()) <= args.max_nodes

        views = np.array(variant.random_views(args, env_id, 300))
        assert not members_of(variant, views, 49)[0][:, args.max_nodes :].any()


def test_random_looks_are_new_in_each_episode_and_earn_no_bonus_for_that(make):
    variant = make("random_looks+count_bonus+touch_bonus", "ppo_cnn_domain")
    meetings, touches = np.zeros((2, 2**16), np.int32)
    env = variant.make_train_env(variant.Args(env_id="MiniGrid-Empty-5x5-v0@max_steps=1"), 0)
    env = variant.TouchBonus(variant.CountBonus(env, meetings, 1), touches, 1)
    env.reset(seed=0)
    shown = {(env.reset(), env.step(0))[1][0].tobytes() for _ in range(20)}
    assert len(shown) > 15
    assert meetings.max() == touches.max() == 20 == meetings.sum()
