"""No trick for speed may change a result."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from minigrid.envs import EmptyEnv
from torch import nn

import ppo_gnn_task
from samples import gradients, random_batch, random_views


def repeating_views(script):
    return random_views(script, count=10)[torch.randint(10, (50,))]


def batch_sizes(agent):
    sizes = []
    agent.encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


def test_fast_view_equals_minigrids_in_every_registered_environment_that_uses_it():
    """One script stands for all four: test_sync.py shows that they share this code."""
    fast, seen = set(), set()
    for env_id, spec in gym.registry.items():
        if not str(spec.entry_point).startswith("minigrid.") or "WFC" in env_id:  # WFC needs another package
            continue
        ours, rng = ppo_gnn_task.make_env(ppo_gnn_task.Args(), env_id), np.random.default_rng(0)
        if "gen_obs" not in vars(ours.unwrapped):
            continue
        fast.add(env_id)
        plain, ended = gym.make(env_id, disable_env_checker=True), True
        for step in range(400):
            if ended:
                view, expected, ended = ours.reset(seed=step)[0], plain.reset(seed=step)[0], False
            else:
                action = int(rng.choice([0, 1, 2, 2, 2, 2, 3, 3, 4, 5]) % plain.action_space.n)
                (view, *outcome, _), (expected, *expected_outcome, _) = ours.step(action), plain.step(action)
                assert outcome == expected_outcome
                ended = any(outcome[1:])
            assert view.dtype == np.uint8 and view.tobytes() == expected["image"].tobytes(), env_id
            seen |= {"carrying"} if plain.unwrapped.carrying else set()
            seen |= {"open door"} if ((view[..., 0] == 4) & (view[..., 2] == 0)).any() else set()
    assert fast >= set(ppo_gnn_task.Args().env_ids) and "MiniGrid-DoorKey-8x8-v0" not in fast
    assert seen == {"carrying", "open door"}


class Blind(EmptyEnv):
    def gen_obs(self):
        return super().gen_obs() | {"image": np.zeros((7, 7, 3), np.uint8)}


def test_a_users_environment_keeps_its_own_view(script, monkeypatch):
    monkeypatch.setitem(gym.registry, "Blind-v0", gym.envs.registration.EnvSpec("Blind-v0", Blind))
    assert not script.make_env(script.Args(), "Blind-v0").reset(seed=0)[0].any()


def test_encoding_each_view_once_gives_the_plain_loss_and_gradients(script, monkeypatch):
    args, batch = script.Args(), random_batch(script, repeating_views(script))
    agent = script.Agent(args)
    sizes, (fast, _) = batch_sizes(agent), script.ppo_loss(args, agent, batch)
    monkeypatch.setattr(script, "forward_distinct", lambda agent, views: agent(views))
    plain, _ = script.ppo_loss(args, agent, batch)
    assert sizes == [16, 50]
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(gradients(fast, agent), gradients(plain, agent), atol=1e-5, rtol=1e-4)


class FunctionalDrop(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(128), FunctionalDrop()], ids=str)
def test_it_switches_itself_off_for_dropout_and_batch_norm(script, layer):
    agent = script.Agent(script.Args())
    agent.encoder = nn.Sequential(agent.encoder, layer)
    sizes, views = batch_sizes(agent), repeating_views(script)
    _, values = script.forward_distinct(agent.train(), views)
    assert sizes[-1] == 50
    if isinstance(layer, nn.BatchNorm1d):
        torch.testing.assert_close(values, agent(views)[1])
    else:
        assert len(values.unique()) == 50  # each repeat has its own mask


def test_known_views_get_the_networks_outputs_without_a_second_pass(script):
    agent, views, known = script.Agent(script.Args()), random_views(script, count=8), {}
    expected, sizes = torch.column_stack(agent(views)).detach().numpy(), batch_sizes(agent)
    script.consult(agent, list(views.numpy()), known)
    outputs = script.consult(agent, list(views.numpy()[::-1]), known)
    assert sizes == [8] and (np.column_stack(outputs) == expected[::-1]).all()


def test_bf16_is_the_encoders_alone_and_differs_only_by_rounding(script):
    agent, views, dtypes = script.Agent(script.Args()), random_views(script, count=8), []
    exact, agent.precision = agent(views)[1], "bf16"
    for part in agent.encoder, agent.actor, agent.critic:
        part.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    rounded = agent(views)[1]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32] and not rounded.equal(exact)
    torch.testing.assert_close(rounded, exact, atol=0.1, rtol=0)


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp32")])
def test_auto_precision_follows_the_hardware(script, monkeypatch, native, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert script.device_and_precision(script.Args(cuda=False)) == ("cpu", expected)
    assert script.device_and_precision(script.Args(cuda=False, precision="fp32")) == ("cpu", "fp32")


def test_one_thread_unless_omp_num_threads_is_set(script, monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    script.device_and_precision(script.Args(cuda=False))
    assert calls == []
    monkeypatch.delenv("OMP_NUM_THREADS")
    script.device_and_precision(script.Args(cuda=False))
    assert calls == [1]
