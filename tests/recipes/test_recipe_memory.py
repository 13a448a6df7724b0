"""The memory recipe, held against an agent that is stepped by hand through whole episodes."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from minigrid.wrappers import ImgObsWrapper

import recipe
from harness import ROOT, load, run, table, warnings_of

CUE = "envs.cue:Cue-v0"


@pytest.fixture(scope="module")
def variant(tmp_path_factory):
    path = tmp_path_factory.mktemp("memory") / "ppo_gnn_domain_memory.py"
    path.write_text(recipe.apply("memory", ROOT / "ppo_gnn_domain.py"))
    (path.parent / "recipes").symlink_to(ROOT / "recipes")  # as in the repository's root
    return load(path)


class Diary(gym.Wrapper):
    """Keeps the views of each episode, its last one included."""

    def __init__(self, env):
        super().__init__(env)
        self.episodes = []

    def reset(self, **options):
        view, info = super().reset(**options)
        self.episodes.append([view])
        return view, info

    def step(self, action):
        result = super().step(action)
        self.episodes[-1].append(result[0])
        return result


@torch.no_grad()
def by_hand(agent, views):
    """The logits and the value at each view of one episode."""
    memory = None
    steps = []
    for view in views:
        logits, values, memory = agent(view[None], memory)
        steps.append((logits, values))
    return [torch.cat(column) for column in zip(*steps, strict=True)]


@pytest.fixture
def played(variant):
    """Two rollouts of 6 steps. One copy's episodes terminate, and two meet time limits."""
    args = variant.Args(env_id=CUE, switch_prob=0, num_envs=3, gamma=0.5, gae_lambda=0)
    agent = variant.Agent(args)
    agent.actor[-1].weight.data *= 100  # so that a wrong memory shows in the policy

    limited = [ImgObsWrapper(gym.make(CUE, max_episode_steps=limit)) for limit in (9, 4, 3)]
    envs = [Diary(gym.wrappers.RecordEpisodeStatistics(env)) for env in limited]
    views = [env.reset(seed=i)[0] for i, env in enumerate(envs)]
    memory = torch.zeros(3, 128)
    rng = np.random.default_rng(0)
    batches = [variant.collect_rollout(args, agent, envs, views, memory, 6, rng) for _ in range(2)]
    return args, agent, envs, [batch for batch, _ in batches]


def test_values_follow_each_episodes_own_memory_to_its_end(played):
    args, agent, envs, batches = played
    returns = torch.cat([batch.returns for batch in batches]).view(12, 3)
    advantages = torch.cat([batch.advantages for batch in batches]).view(12, 3)

    for i, env in enumerate(envs):
        episodes = [by_hand(agent, views)[1] for views in env.episodes]
        values = torch.cat([episode[:-1] for episode in episodes])
        torch.testing.assert_close(returns[:, i] - advantages[:, i], values)
        if i > 0:  # these earn nothing, so a target is the next view's value, at a time limit too
            next_values = torch.cat([episode[1:] for episode in episodes])
            torch.testing.assert_close(returns[:, i], args.gamma * next_values)


def test_the_ratio_is_1_in_a_rollout_that_starts_inside_episodes(variant, played):
    args, agent, envs, (_, batch) = played
    assert batch.memories[:3].any(1).tolist() == [True, True, False]

    frozen = torch.optim.SGD(agent.parameters(), lr=0)
    args.num_minibatches = 2
    losses = variant.update(args, agent, frozen, batch, np.random.default_rng(0))
    assert abs(losses["losses/old_approx_kl"]) < 1e-6
    assert abs(losses["losses/approx_kl"]) < 1e-7


def test_gradients_reach_back_to_the_episodes_start_and_no_further(played):
    _, agent, _, (batch, _) = played
    rows = torch.arange(18).view(6, 3).T.flatten()  # copy by copy
    views = batch.views[rows].float().requires_grad_()
    _, values, _ = agent(views, batch.memories[rows], batch.starts[rows])
    values.view(3, 6)[2, 5].backward()  # the last step of the third copy's second episode
    assert views.grad.view(3, 6, -1).any(2).nonzero().tolist() == [[2, 3], [2, 4], [2, 5]]


def test_it_learns_a_cue_that_the_plain_script_cannot(variant, tmp_path):
    plain = tmp_path / "plain.py"
    plain.write_text((ROOT / "ppo_gnn_domain.py").read_text())
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    flags = f"--env-id {CUE} --switch-prob 0 --view-size 3 --no-cuda --precision fp32 --seed 101"
    flags += " --num-envs 32 --num-steps 8 --phase-steps 10240 --total-timesteps 10240"
    flags += " --learning-rate 5e-4 --eval-episodes 100 --capture-video"

    success = {}
    for name, script in {"memory": variant, "plain": plain}.items():
        result = run(script, *flags.split(), "--run-dir", tmp_path / name)
        assert result.code == 0, result.err
        assert not warnings_of(result)
        evals = table(tmp_path / name, "evals")
        success[name] = evals[evals["domain"] == "original"]["success"].iloc[-1]
    assert success["memory"] > 0.85  # so evaluation carries the memory too
    assert success["plain"] < 0.7

    assert len(list((tmp_path / "memory").glob("*.gif"))) == 3
    metrics = table(tmp_path / "memory", "metrics")
    assert set(metrics["name"]) >= {"dormant", "saturated", "weight_norm"}
    assert np.isfinite(metrics["value"]).all()
