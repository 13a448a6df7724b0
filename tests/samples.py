"""Real observations and rollouts for the tests to work on."""

import numpy as np
import torch


def random_views(script, env_id="MiniGrid-GoToObject-8x8-N2-v0", count=40, **flags):
    env, rng = script.make_env(script.Args(**flags), env_id), np.random.default_rng(0)
    views = [env.reset(seed=0)[0]]
    while len(views) < count:
        view, _, terminated, truncated, _ = env.step(int(rng.integers(env.action_space.n)))
        views.append(env.reset()[0] if terminated or truncated else view)
    return torch.as_tensor(np.array(views))


def rollout(script, args, agent, envs, steps):
    views = [env.reset(seed=i)[0] for i, env in enumerate(envs)]
    return script.collect_rollout(args, agent, envs, views, steps, np.random.default_rng(0))


def random_batch(script, views):
    """Old log-probabilities so far from uniform that both ends of the clip come into play."""
    size = len(views)
    return script.Rollout(
        views, torch.randint(7, (size,)), torch.randn(size) * 0.3 - 1.95, *torch.randn(2, size)
    )


def gradients(loss, module):
    return torch.autograd.grad(loss, list(module.parameters()))
