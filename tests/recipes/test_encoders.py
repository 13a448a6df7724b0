"""The objects, text and cells recipes, and the view of fast_walls."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from samples import random_views

FULL_ROOM = "BabyAI-GoToLocalS8N7-v0"


def size_of(agent):
    return sum(parameter.numel() for parameter in agent.parameters())


def members_of(variant, views, max_nodes):
    encoder = variant.Encoder(variant.Args(), channels=20)
    cells = variant.to_planes(views, "onehot").flatten(2).mT[:, encoder.order]
    return cells, variant.memberships(cells, max_nodes)


@pytest.mark.parametrize("max_nodes", [5, 49])
def test_every_cell_lies_in_one_node_and_only_the_last_node_mixes_looks(make, max_nodes):
    variant = make("objects", "ppo_gnn_domain")
    cells, members = members_of(variant, random_views(variant, FULL_ROOM), max_nodes)
    assert (members.sum(1) == 1).all()
    for view, nodes in zip(cells, members.bool(), strict=True):
        assert all(len(view[node].unique(dim=0)) == 1 for node in nodes[:-1] if node.any())
        assert nodes.any(1).sum() == min(max_nodes, 4 + len(view[4:].unique(dim=0)))


def test_relabelling_leaves_the_graph_of_objects_as_it_is(make):
    variant = make("objects", "ppo_gnn_domain")
    graphs = []
    for domain in variant.DOMAINS:
        env = variant.make_eval_env(variant.Args(), FULL_ROOM, domain)
        views = torch.as_tensor(np.array([env.reset(seed=seed)[0] for seed in range(20)]))
        graphs.append(members_of(variant, views, 12)[1])
    assert graphs[0].equal(graphs[1]) and graphs[0].equal(graphs[2])


def test_the_graph_of_objects_has_one_size_for_all_views(make):
    variant = make("objects", "ppo_gnn_domain")
    assert len({size_of(variant.Agent(variant.Args(view_size=x))) for x in (3, 7, 15)}) == 1


@pytest.mark.parametrize(("graph", "hears_others"), [("complete", True), ("none", False)])
def test_a_node_hears_the_others_only_along_edges(make, graph, hears_others):
    variant = make("objects", "ppo_gnn_domain")
    agent = variant.Agent(variant.Args(graph=graph))
    seen = []
    agent.encoder.graph_layer.register_forward_hook(lambda _, x, y: seen.extend([x[0], y]))
    agent(random_views(variant, FULL_ROOM, count=1))
    (gradient,) = torch.autograd.grad(seen[1][0, 0].square().sum(), seen[0])
    assert gradient[0, 1:].any() == hears_others


@pytest.mark.parametrize(
    ("names", "base"), [("objects+text", "ppo_gnn_domain"), ("small_cnn+text", "ppo_cnn_domain")]
)
def test_words_and_their_order_reach_the_policy(make, names, base):
    variant = make(names, base)
    agent = variant.Agent(variant.Args())
    view = random_views(variant, FULL_ROOM, count=1)[0, ..., :3].numpy()
    missions = ["put the key near the box", "put the box near the key", "frobnicate the größte"]
    views = np.array([np.dstack([view, variant.word_planes(x, 7)]) for x in missions])
    assert len(agent(views)[1].unique()) == 3
    with pytest.raises(SystemExit, match="--view-size"):
        variant.word_planes("word " * 50, 7)


@pytest.mark.parametrize("positions", [False, True])
def test_cells_without_positions_cannot_tell_left_from_right(make, positions):
    variant = make("cells", "ppo_gnn_domain")
    agent = variant.Agent(variant.Args(positions=positions))
    views = random_views(variant)
    assert torch.allclose(agent(views)[1], agent(views.flip(1))[1], atol=1e-5) != positions


@pytest.mark.parametrize(("size", "steps"), [(7, 60), (3, 10), (9, 10)])
def test_the_view_past_walls_is_minigrids_own(make, size, steps):
    variant = make("fast_walls", "ppo_cnn_task")
    rng = np.random.default_rng(0)
    hidden = 0
    for env_id, spec in gym.registry.items():
        if not str(spec.entry_point).startswith("minigrid.") or "WFC" in env_id:
            continue
        if "Carrying" in env_id:  # minigrid 3.0 draws the first view before it hands over the load
            continue
        env = variant.make_env(variant.Args(view_size=size), env_id)
        view, _ = env.reset(seed=0)
        for action in rng.choice([0, 1, 2, 2, 2, 3, 5], steps) % env.action_space.n:
            assert (view == variant.MiniGridEnv.gen_obs(env.unwrapped)["image"]).all(), env_id
            hidden += (view[..., 0] == 0).any()
            view, _, terminated, truncated, _ = env.step(int(action))
            if terminated or truncated:
                view, _ = env.reset()
    assert hidden > 50
