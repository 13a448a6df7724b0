"""The hierarchical agent: what it may know, its map and its walks, its network, and its runs."""

import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from minigrid.core.grid import Grid
from minigrid.core.world_object import Ball, Floor, Wall
from minigrid.envs import EmptyEnv
from minigrid.minigrid_env import MiniGridEnv
from PIL import Image
from torch_geometric.nn import RGCNConv

import analyze
import ppo_gnn_domain
import recipe
from faults import at, kill
from harness import ROOT, assert_same_run, config, load, resume, run, table, train, warnings_of

PATH = ROOT / "examples" / "ppo_hierarchical.py"
ppo = load(PATH)
TINY = """--env-ids MiniGrid-DoorKey-6x6-v0@max_steps=30 BabyAI-GoToObj-v0 --num-envs 2
    --num-steps 8 --phase-steps 100 --total-timesteps 300 --eval-episodes 2 --no-cuda""".split()


@pytest.fixture
def register(monkeypatch):
    def call(maker):
        monkeypatch.setitem(gym.registry, "Own-v0", gym.envs.registration.EnvSpec("Own-v0", maker))
        return "Own-v0"

    return call


def navigator(env_id, **flags):
    return ppo.make_eval_env(ppo.Args(**flags), env_id, "original")


@torch.no_grad()
def wander(env, choices, seed=0, agent=None):
    """Yields the graph after each choice of an untrained agent, and ends with the episode."""
    agent = agent or ppo.Agent(env.args)
    rng = np.random.default_rng(seed)
    graph, _ = env.reset(seed=seed)
    for _ in range(choices):
        yield graph
        graph, _, *ends, _ = env.step(int(rng.gumbel(agent(graph[None])[0][0]).argmax()))
        if any(ends):
            return


def choose(env, graph, kind, action):
    node = np.flatnonzero(graph[1:, ppo.IDS.start] == ppo.OBJECT_TO_IDX[kind])[0] + 1
    return env.step(int(node * env.actions + action))


def true_place(env, start):
    """From the world: how far the agent is to the right of its start, and behind it."""
    (x, y), (dx, dy) = np.subtract(env.unwrapped.agent_pos, start[0]), start[1]
    return -x * dy + y * dx, -x * dx - y * dy


# ==== What it may know ============================================================================
def test_it_trains_with_the_world_hidden(monkeypatch):
    args = ppo.Args(env_ids=("BabyAI-PutNextLocal-v0",), num_envs=2)
    agent = ppo.Agent(args)
    envs = [ppo.Navigator(ppo.make_train_env(args, 0), args) for _ in range(2)]

    def guarded(thing, name):
        caller = sys._getframe(1).f_code
        is_agents = caller.co_filename == str(PATH) and caller.co_firstlineno < support
        assert not is_agents, f"{caller.co_name} reads {name}"
        return object.__getattribute__(thing, name)

    support = ppo.main.__code__.co_firstlineno
    for kind in MiniGridEnv, Grid:
        monkeypatch.setattr(kind, "__getattribute__", guarded, raising=False)
    views = [env.reset(seed=i)[0] for i, env in enumerate(envs)]
    ppo.collect_rollout(args, agent, envs, views, 999, np.random.default_rng(0))
    with pytest.raises(AssertionError, match="reads unwrapped"):
        ppo.GridView(envs[0].unwrapped, args)


@pytest.mark.parametrize("env_id", ["MiniGrid-KeyCorridorS3R3-v0", "BabyAI-PutNextLocal-v0"])
@pytest.mark.parametrize(("features", "is_alike"), [("relational", True), ("onehot", False)])
def test_without_ids_it_acts_exactly_alike_in_every_look(env_id, features, is_alike):
    args = ppo.Args(features=features)
    agent = ppo.Agent(args)
    outputs = []
    for prob in 0, 1:
        looked = ppo_gnn_domain.DomainSwitch(ppo.make_env(args, env_id), None, prob)
        graphs = np.array(list(wander(ppo.Navigator(looked, args), 30, agent=agent)))
        outputs.append(agent(graphs)[0])
    assert outputs[0].equal(outputs[1]) == is_alike


def test_a_noun_is_joined_to_the_things_that_it_names():
    text = "put the red ball next to a box, then open the grey door"
    named, words = ppo.read_mission(text)
    ball, box, door = (named[ppo.OBJECT_TO_IDX[x]].tolist() for x in ("ball", "box", "door"))
    assert (ball, box, door) == ([1, 0, 0, 0, 0, 0], [2] * 6, [0, 0, 0, 0, 0, 4])
    assert np.count_nonzero(words, axis=1).tolist() == [5, 6, 3]

    env = navigator("MiniGrid-GoToObject-6x6-N2-v0")
    *_, graph = wander(env, 1)
    for _ in range(3):
        graph, *_ = env.step(ppo.LEFT)
    (noun,) = np.flatnonzero(graph[:, ppo.ROLE] == ppo.NOUN)
    (thing,) = np.flatnonzero(ppo.edges_of(torch.as_tensor(graph)[None])[0, 3, noun])
    target = env.unwrapped.grid.get(*env.unwrapped.target_pos)
    assert graph[thing, ppo.IDS][:3].tolist() == list(target.encode())


# ==== The map and the walk ========================================================================
class Tiled(EmptyEnv):
    """A floor of tiles, which the agent cannot know to be free."""

    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        for x in range(2, width - 2):
            self.grid.vert_wall(x, 1, height - 2, Floor)


class Slippery(gym.ActionWrapper):
    def action(self, action):
        return 6 if self.np_random.random() < 0.2 else action


@pytest.mark.parametrize(
    "env_id", ["MiniGrid-MultiRoom-N6-v0", "MiniGrid-ObstructedMaze-2Dlhb-v1", "BabyAI-GoTo-v0"]
)
def test_the_agent_knows_where_it_is(env_id):
    env = navigator(env_id)
    for i, graph in enumerate(wander(env, 150)):
        start = (env.unwrapped.agent_pos, env.unwrapped.dir_vec) if i == 0 else start  # noqa: F821
        assert tuple(graph[0, ppo.PLACE]) == true_place(env, start)
    assert i > 5


def test_a_walk_takes_the_shortest_way():
    env = navigator("MiniGrid-Empty-8x8-v0")
    graph, _ = env.reset(seed=0)
    graph, *_ = env.step(ppo.FORWARD)
    while ppo.OBJECT_TO_IDX["goal"] not in graph[:, ppo.IDS.start]:
        graph, *_ = env.step(ppo.FORWARD if env.unwrapped.agent_pos[0] < 4 else ppo.RIGHT)
    _, reward, terminated, _, info = choose(env, graph, "goal", ppo.FORWARD)
    assert terminated and (info["steps"], info["episode"]["l"]) == (8, 12)  # 5 down, a turn, 2 on
    assert reward == pytest.approx(0.99**7 * info["episode"]["r"])


@pytest.mark.parametrize("maker", [lambda: Tiled(size=9), lambda: Slippery(EmptyEnv(size=7))])
def test_it_finds_the_goal_over_unknown_floors_and_when_moves_fail(register, maker):
    env = navigator(register(maker))
    ppo.check_moves(env.args, "Own-v0")
    for seed in range(5):
        graph, _ = env.reset(seed=seed)
        ended = False
        while not ended:
            kinds = graph[:, ppo.IDS.start] * graph[:, ppo.FACTS.start]  # those in reach
            wanted = [kinds == 8, graph[:, ppo.ROLE] == ppo.FRONTIER, kinds == 3]  # goal, floor
            node = np.concatenate([np.flatnonzero(x) for x in wanted])[0]
            graph, _, terminated, truncated, info = env.step(int(node * 7 + ppo.FORWARD))
            ended = terminated or truncated
        assert info["is_success"] and info["episode"]["l"] < 50


def test_a_walk_never_runs_into_what_has_moved_into_its_way():
    env = navigator("MiniGrid-Dynamic-Obstacles-8x8-v0")
    for seed in range(10):
        graph, _ = env.reset(seed=seed)
        for _ in range(20):
            nodes = np.flatnonzero(graph[:, ppo.ROLE] == ppo.FRONTIER)
            graph, reward, *_ = env.step(int(nodes[0] * 3 + 2) if len(nodes) else ppo.LEFT)
            assert reward == 0


@pytest.mark.parametrize(
    "maker",
    [
        lambda: gym.wrappers.TransformAction(EmptyEnv(size=6), lambda x: [1, 0, 2][x], None),
        lambda: gym.wrappers.TransformAction(EmptyEnv(size=6), lambda x: [2, 1, 0][x], None),
    ],
)
def test_other_moves_are_refused(register, maker):
    with pytest.raises(SystemExit, match="make solver"):
        ppo.check_moves(ppo.Args(), register(maker))


def test_a_world_that_is_too_full_gets_a_warning(register):
    class Crowded(EmptyEnv):
        def _gen_grid(self, width, height):
            super()._gen_grid(width, height)
            for i, (x, y) in enumerate(np.ndindex(5, 4)):
                self.put_obj(Ball(["red", "blue", "grey"][i % 3]), x + 2, y + 1)
            self.put_obj(Wall(), 1, 2)

    with pytest.warns(UserWarning, match="--max-nodes"):
        navigator(register(lambda: Crowded(size=10)), max_nodes=16).reset(seed=0)


# ==== The network and PPO =========================================================================
def test_the_messages_are_those_of_torch_geometrics_rgcn():
    ours = ppo.Messages()
    theirs = RGCNConv(ppo.WIDTH, ppo.WIDTH, ppo.EDGE_KINDS)
    own, received = ours.receive.weight.split([ppo.WIDTH, ppo.EDGE_KINDS * ppo.MESSAGE], dim=1)
    pairs = zip(received.split(ppo.MESSAGE, 1), ours.send.weight.split(ppo.MESSAGE), strict=True)
    weight = torch.stack([(receive @ send).T for receive, send in pairs])
    theirs.load_state_dict({"weight": weight, "root": own.T, "bias": ours.receive.bias})

    nodes = torch.randn(1, 9, ppo.WIDTH)
    edges = (torch.rand(1, ppo.EDGE_KINDS, 9, 9) < 0.2).float()
    kinds, targets, sources = edges[0].nonzero().T
    expected = theirs(nodes[0], torch.stack([sources, targets]), kinds)
    torch.testing.assert_close(ours(nodes, edges / edges.sum(3, True).clamp(min=1))[0], expected)


@pytest.mark.parametrize("edges", [True, False])
def test_a_graphs_outputs_do_not_depend_on_its_batch_and_every_weight_learns(edges):
    env = navigator("BabyAI-GoTo-v0", edges=edges)
    agent = ppo.Agent(env.args)
    graphs = np.array(list(wander(env, 40)))
    logits, values, effects = agent(graphs)
    torch.testing.assert_close(agent(graphs[:1])[:2], (logits[:1], values[:1]))

    (logits.softmax(1).square().sum() + values.sum() + effects.sum()).backward()
    assert all(weight.grad.any() for weight in agent.parameters())


def test_a_choice_is_discounted_by_its_length():
    rows = {
        "rewards": np.array([0, 9, 1.0]),
        "discounts": np.array([0.5**3, 0.5, 0]),
        "values": np.array([0.1, 0, 0.4]),
        "ended": np.array([False, False, True]),
    }
    found = ppo.gae(ppo.Args(num_envs=2, gae_lambda=0.8), rows, np.array([0.4, 2, 7]))
    assert found == pytest.approx([0.05 - 0.1 + 0.125 * 0.8 * 0.6, 10, 0.6])


@pytest.mark.parametrize("most", [1, 7, 50])
def test_a_budget_counts_the_environments_own_steps(most):
    args = ppo.Args(num_envs=3, num_steps=100)
    envs = [ppo.Navigator(ppo.make_train_env(args, 0), args) for _ in range(3)]
    views = [env.reset(seed=i)[0] for i, env in enumerate(envs)]
    *_, steps = ppo.collect_rollout(
        args, ppo.Agent(args), envs, views, most, np.random.default_rng(0)
    )
    assert steps == most == sum(env.unwrapped.step_count for env in envs)


# ==== Runs ========================================================================================
def test_a_run_is_resumed_exactly_scored_and_filmed(tmp_path):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    assert not warnings_of(resume(PATH, whole, *TINY))
    assert resume(PATH, cut, *TINY, prepare=at("log_evaluation", 3, kill)).code < 0
    assert resume(PATH, cut).code == 0
    assert_same_run(cut, whole)
    assert set(table(whole, "evals")["step"]) == {0, 100, 200, 300}
    assert "forgetting" in set(analyze.scores(whole)["metric"])

    options = ["--video", tmp_path / "gifs", "--each", tmp_path / "each.csv"]
    result = run(ROOT / "tools" / "evaluate.py", whole, *options)
    assert result.code == 0 and not result.err
    film = Image.open(tmp_path / "gifs" / "BabyAI-GoToObj-v0_original.gif")
    assert film.n_frames == table(tmp_path, "each")["length"][2] + 1

    train(ROOT / "ppo_cnn_task.py", tmp_path / "flat", *TINY)
    assert config(tmp_path / "flat")["fingerprint"] == config(whole)["fingerprint"]


def test_the_recipe_joint_gives_each_copy_its_own_task(tmp_path):
    script = tmp_path / "joint.py"
    script.write_text(recipe.apply("joint", PATH))
    assert resume(script, tmp_path / "run", *TINY, "--phase-steps", "300").code == 0
    episodes = table(tmp_path / "run", "episodes")
    assert set(episodes["phase"]) == {0} and set(episodes["env_id"]) == set(TINY[1:3])


def test_the_committed_agent_wins_a_level_that_it_never_trained_on(tmp_path):
    flags = ["--env-ids", "BabyAI-UnlockPickupDist-v0", "--episodes", "8", "--no-check"]
    flags += ["--out", tmp_path / "played.csv", "--video", tmp_path]
    assert run(ROOT / "tools" / "evaluate.py", ROOT / "examples" / "trained", *flags).code == 0
    assert table(tmp_path, "played")["success"][0] > 0.8 and list(tmp_path.glob("*.gif"))


def test_it_learns_to_read_a_mission(tmp_path):
    flags = "--env-ids MiniGrid-Fetch-6x6-N2-v0 --total-timesteps 8000 --seed 101".split()
    assert resume(PATH, tmp_path, *flags).code == 0
    before, after = table(tmp_path, "evals")["success"]
    assert before < 0.75 and after > 0.9
