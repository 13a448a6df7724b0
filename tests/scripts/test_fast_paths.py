"""No trick for speed may change a result."""

import copy
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from minigrid.core.grid import Grid
from minigrid.envs import EmptyEnv
from minigrid.minigrid_env import MiniGridEnv

import ppo_gnn_task
from samples import random_views

EMPTY = "MiniGrid-Empty-5x5-v0"


@pytest.mark.parametrize(("size", "steps"), [(7, 400), (3, 30), (9, 30)])
def test_fast_view_equals_minigrids_in_every_registered_environment_that_uses_it(size, steps):
    """One script stands for all four: test_sync.py shows that they share this code."""
    fast, seen = set(), set()
    for env_id, spec in gym.registry.items():
        if (
            not str(spec.entry_point).startswith("minigrid.") or "WFC" in env_id
        ):  # WFC needs another package
            continue
        ours, rng = (
            ppo_gnn_task.make_env(ppo_gnn_task.Args(view_size=size), env_id),
            np.random.default_rng(0),
        )
        if "gen_obs" not in vars(ours.unwrapped) or not ours.unwrapped.see_through_walls:
            continue
        fast.add(env_id)
        plain, ended = gym.make(env_id, disable_env_checker=True, agent_view_size=size), True
        for step in range(steps):
            if ended:
                view, expected, ended = ours.reset(seed=step)[0], plain.reset(seed=step)[0], False
            else:
                action = int(rng.choice([0, 1, 2, 2, 2, 2, 3, 3, 4, 5]) % plain.action_space.n)
                (view, *outcome, _), (expected, *expected_outcome, _) = (
                    ours.step(action),
                    plain.step(action),
                )
                assert outcome == expected_outcome
                ended = any(outcome[1:])
            assert view.dtype == np.uint8 and view.tobytes() == expected["image"].tobytes(), env_id
            seen |= {"carrying"} if plain.unwrapped.carrying else set()
            seen |= {"open door"} if ((view[..., 0] == 4) & (view[..., 2] == 0)).any() else set()
    assert fast >= set(ppo_gnn_task.Args().env_ids) and "MiniGrid-DoorKey-8x8-v0" not in fast
    assert size != 7 or seen == {"carrying", "open door"}


class Blind(EmptyEnv):
    def gen_obs(self):
        return super().gen_obs() | {"image": np.zeros((7, 7, 3), np.uint8)}


def test_a_users_environment_keeps_its_own_view(script, monkeypatch):
    monkeypatch.setitem(gym.registry, "Blind-v0", gym.envs.registration.EnvSpec("Blind-v0", Blind))
    assert not script.make_env(script.Args(), "Blind-v0").reset(seed=0)[0].any()


PATCHES = {
    (Grid, "encode"): lambda image: image // 2,
    (Grid, "slice"): lambda grid: grid.rotate_left(),
    (Grid, "rotate_left"): lambda grid: Grid(grid.width, grid.height),
    (Grid, "process_vis"): lambda mask: mask | True,
    (MiniGridEnv, "gen_obs"): lambda obs: obs | {"image": obs["image"] // 2},
    (MiniGridEnv, "get_view_exts"): lambda corners: tuple(x + 1 for x in corners),
}


@pytest.mark.parametrize(("owner", "name"), PATCHES)
def test_a_patch_on_minigrids_classes_reaches_the_agent(make, monkeypatch, owner, name):
    variant = make("fast_walls", "ppo_cnn_task")
    env_id = "MiniGrid-DoorKey-8x8-v0" if name == "process_vis" else EMPTY
    unpatched = variant.make_env(variant.Args(), env_id).reset(seed=0)[0]
    original = getattr(owner, name)
    patched = functools.wraps(original)(lambda *x, **y: PATCHES[owner, name](original(*x, **y)))
    monkeypatch.setattr(owner, name, patched)
    view = variant.make_env(variant.Args(), env_id).reset(seed=0)[0]
    assert (view == gym.make(env_id).reset(seed=0)[0]["image"]).all() and (view != unpatched).any()


def test_a_copy_of_an_environment_shows_its_own_world(script):
    env = script.make_env(script.Args(), EMPTY)
    env.reset(seed=0)
    assert (copy.deepcopy(env).step(1)[0] == env.step(1)[0]).all()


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
    monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native}, raising=False
    )
    assert script.device_and_precision(script.Args(cuda=False)) == ("cpu", expected)
    assert script.device_and_precision(script.Args(cuda=False, precision="fp32")) == ("cpu", "fp32")


def test_auto_precision_is_fp32_where_torch_cannot_tell(script, monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert script.device_and_precision(script.Args(cuda=False)) == ("cpu", "fp32")


@pytest.mark.parametrize(("hip", "expected"), [(None, "bf16"), ("6.2", "fp32")])
def test_auto_precision_does_not_take_rocms_word(script, monkeypatch, hip, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    args = script.Args(torch_deterministic=False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert script.device_and_precision(args) == ("cuda", expected)
    assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32


def test_one_thread_unless_omp_num_threads_is_set(script, monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    script.device_and_precision(script.Args(cuda=False))
    assert calls == []
    monkeypatch.delenv("OMP_NUM_THREADS")
    script.device_and_precision(script.Args(cuda=False))
    assert calls == [1]
